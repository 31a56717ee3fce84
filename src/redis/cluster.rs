//! Routes commands to the primaries of a Redis Cluster.
//!
//! The `redis` crate's cluster client is one connection with one state, so it cannot tell which
//! shard is in trouble. Here each primary is a [`Node`] with a health of its own.

use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::future::{FutureExt, select_ok};
use parking_lot::Mutex;
use redis::{Pipeline, RedisResult, Value};
use tokio::sync::{Notify, watch};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::activity::Activity;
use super::address::Endpoint;
use super::dial::{back_off, within_limit};
use super::error::{StoreError, StoreErrorKind};
use super::health::Health;
use super::node::{Context, Node, Replies, Traffic};
use super::slots::{self, SLOTS, Shard, slot_of};
use super::supervisor::{Locator, Supervisor};

/// How often a command follows a redirect, or waits for its slot to finish moving.
const MAX_REDIRECTS: u32 = 12;

/// How often the slots are loaded while all is well.
const RELOAD: Duration = Duration::from_secs(30);

/// The name in the log for trouble that is no single node's.
const WHOLE_CLUSTER: &str = "cluster";

/// In the order of the slots. A cluster that has lost a shard may leave gaps.
type SlotMap = Arc<[Served]>;

struct Served {
    slots: RangeInclusive<u16>,
    primary: Arc<Node>,
}

struct SupervisedNode {
    node: Arc<Node>,
    /// Keeps the node connected.
    task: AbortOnDropHandle<()>,
}

#[derive(Clone)]
pub(super) struct Primary {
    pub endpoint: Endpoint,
    pub node: Arc<Node>,
}

pub(super) struct Cluster {
    context: Arc<Context>,
    /// `None` until the first attempt to load the slots has ended.
    slots: watch::Sender<Option<Result<SlotMap, StoreError>>>,
    nodes: Mutex<HashMap<Endpoint, SupervisedNode>>,
    /// Every node that the cluster last named, replicas too.
    known: Mutex<HashSet<Endpoint>>,
    activity: Activity,
    reload: Notify,
}

fn owner<'a>(map: &'a SlotMap, key: &str) -> Option<&'a Arc<Node>> {
    let slot = slot_of(key);
    let served = map.get(map.partition_point(|served| *served.slots.end() < slot))?;
    if served.slots.contains(&slot) { Some(&served.primary) } else { None }
}

/// Fails if some slots have no primary.
fn check_coverage(map: &SlotMap) -> Result<(), StoreError> {
    let served: usize = map.iter().map(|served| served.slots.len()).sum();
    match usize::from(SLOTS).saturating_sub(served) {
        0 => Ok(()),
        lost => Err(StoreError::new(
            StoreErrorKind::NotSent,
            format!("{lost} hash slots of the cluster have no primary"),
        )),
    }
}

fn no_primary() -> StoreError {
    StoreError::new(StoreErrorKind::NotSent, "the key's hash slot has no primary")
}

impl Cluster {
    pub(super) fn new(context: Arc<Context>) -> Self {
        Self {
            context,
            slots: watch::Sender::new(None),
            nodes: Mutex::default(),
            known: Mutex::default(),
            activity: Activity::new(),
            reload: Notify::new(),
        }
    }

    pub(super) fn health(&self, key: &str) -> Health {
        match &*self.slots.borrow() {
            Some(Ok(map)) => owner(map, key).map_or(Health::Unreachable, |node| node.health()),
            Some(Err(_)) => Health::Unreachable,
            None => Health::Healthy,
        }
    }

    pub(super) async fn check_coverage(&self) -> Result<(), StoreError> {
        check_coverage(&self.slot_map().await?)
    }

    pub(super) async fn primaries(&self) -> Result<Vec<Arc<Node>>, StoreError> {
        let map = self.slot_map().await?;
        let mut all: Vec<_> = map.iter().map(|served| served.primary.clone()).collect();
        all.sort_by_key(Arc::as_ptr);
        all.dedup_by_key(|node| Arc::as_ptr(node));
        Ok(all)
    }

    pub(super) async fn primary_of(&self, key: &str) -> Result<Arc<Node>, StoreError> {
        owner(&self.slot_map().await?, key).cloned().ok_or_else(no_primary)
    }

    pub(super) async fn send(
        &self,
        key: &str,
        traffic: Traffic,
        commands: &Pipeline,
    ) -> Result<Replies, StoreError> {
        let node = self.primary_of(key).await?;
        let sent = node.send(traffic, commands).await;
        if sent.as_ref().is_err_and(|error| error.kind == StoreErrorKind::Unanswered) {
            self.reload.notify_one();
        }
        let mut replies = sent?;
        // While a slot moves, each command may be sent to another node than the next.
        for (command, value) in commands.cmd_iter().zip(&mut replies.values) {
            if matches!(value, Value::ServerError(_)) {
                replies.was_resent |=
                    Box::pin(self.redirect(&node, traffic, command, value)).await?;
            }
        }
        Ok(replies)
    }

    /// Sends `command` again until `value` is no longer a redirect. Returns whether it may have run twice.
    async fn redirect(
        &self,
        home: &Arc<Node>,
        traffic: Traffic,
        command: &redis::Cmd,
        value: &mut Value,
    ) -> Result<bool, StoreError> {
        let mut was_resent = false;
        for attempt in 0..MAX_REDIRECTS {
            let Value::ServerError(error) = &*value else { return Ok(was_resent) };
            if slots::is_unserved(error.code(), error.details()) {
                self.reload.notify_one();
                return Err(StoreError { kind: StoreErrorKind::Refused, ..no_primary() });
            }
            let mut commands = redis::pipe();
            let node = match (error.code(), slots::redirect_target(error, &home.name)) {
                ("MOVED", Some(target)) => {
                    self.reload.notify_one();
                    self.node(&target)
                }
                ("ASK", Some(target)) => {
                    commands.cmd("ASKING");
                    self.node(&target)
                }
                ("TRYAGAIN", _) => {
                    sleep(Duration::from_millis(5 << attempt.min(3))).await;
                    home.clone()
                }
                _ => return Ok(was_resent),
            };
            commands.add_command(command.clone());
            let mut replies = node.send(traffic, &commands).await?;
            was_resent |= replies.was_resent;
            *value = replies.values.pop().ok_or_else(StoreError::odd_reply)?;
        }
        Err(StoreError::new(StoreErrorKind::Refused, "the key's slot is moving to another node"))
    }

    async fn slot_map(&self) -> Result<SlotMap, StoreError> {
        if let Some(loaded) = &*self.slots.borrow() {
            return loaded.clone();
        }
        let mut slots = self.slots.subscribe();
        let silent = self.context.silence_error(StoreErrorKind::NotSent);
        tokio::select! {
            biased;
            _ = slots.wait_for(Option::is_some) => {}
            () = self.activity.silence(self.context.timeout) => self.fail(silent.clone()),
        }
        self.slots.borrow().clone().unwrap_or(Err(silent))
    }

    /// Once the slots are known they stay in use, and each node's own health decides.
    fn fail(&self, error: StoreError) {
        self.slots.send_if_modified(|slots| {
            if matches!(slots, Some(Ok(_))) {
                return false;
            }
            self.context.health.set(WHOLE_CLUSTER, Health::Unreachable, &error.cause);
            *slots = Some(Err(error));
            true
        });
    }

    /// Keeps the slots up to date until it is aborted.
    pub(super) async fn run(&self) {
        let mut failures = 0;
        loop {
            match within_limit(self.load()).await {
                Ok(shards) => self.apply(shards),
                Err(error) => {
                    self.fail(StoreError::new(StoreErrorKind::NotSent, self.context.cause(&error)));
                }
            }
            sleep(back_off(failures)).await;
            failures = if self.is_healthy() { 0 } else { failures.saturating_add(1) };
            tokio::select! {
                () = sleep(RELOAD) => {}
                () = self.reload.notified() => {}
                // A node in trouble may soon be replaced, and only the other nodes can say by which.
                () = self.trouble() => {}
            }
        }
    }

    fn is_healthy(&self) -> bool {
        self.context.health.worst() == Health::Healthy
    }

    async fn trouble(&self) {
        while self.is_healthy() {
            sleep(back_off(4)).await;
        }
    }

    /// Asks a healthy primary. Without one, asks the URL's nodes and all that were learnt since.
    async fn load(&self) -> RedisResult<Vec<Shard>> {
        let mut question = redis::pipe();
        question.cmd("CLUSTER").arg("SLOTS");
        if let Some(Primary { node, .. }) = self.healthy_primary()
            && let Ok(replies) = node.send(Traffic::Control, &question).await
        {
            return slots::shards(replies.values, &node.name);
        }
        let dialer = &self.context.dialer;
        let mut all = self.known.lock().clone();
        all.extend(dialer.address.nodes.iter().cloned());
        let ask = async |endpoint: &Endpoint| {
            let connection = dialer.data(endpoint, &self.activity, &self.activity).await?;
            slots::shards(connection.send(&question).await?, &endpoint.to_string())
        };
        let (shards, _slower) = select_ok(all.iter().map(|endpoint| ask(endpoint).boxed())).await?;
        Ok(shards)
    }

    /// One at random, of those that answer.
    pub(super) fn healthy_primary(&self) -> Option<Primary> {
        let mut healthy = Vec::new();
        for (endpoint, SupervisedNode { node, .. }) in &*self.nodes.lock() {
            if node.health() != Health::Unreachable {
                healthy.push(Primary { endpoint: endpoint.clone(), node: node.clone() });
            }
        }
        fastrand::choice(healthy)
    }

    fn apply(&self, mut shards: Vec<Shard>) {
        shards.sort_by_key(|shard| *shard.slots.end());
        let serve = |shard: &Shard| Served {
            slots: shard.slots.clone(),
            primary: self.node(&shard.primary),
        };
        let map: SlotMap = shards.iter().map(serve).collect();
        for served in &*map {
            self.choose_probe_key(&served.primary, &map);
        }
        // This comes before the old nodes leave the log, which would else say that all works again.
        let coverage = check_coverage(&map);
        if let Err(gap) = &coverage {
            self.context.health.set(WHOLE_CLUSTER, Health::Unreachable, &gap.cause);
        }
        self.slots.send_replace(Some(Ok(map)));
        self.retire_all_but(&shards);
        if coverage.is_ok() {
            self.context.health.set(WHOLE_CLUSTER, Health::Healthy, "");
        }

        let mut known = HashSet::new();
        for shard in shards {
            known.insert(shard.primary);
            known.extend(shard.replicas);
        }
        *self.known.lock() = known;
    }

    fn retire_all_but(&self, shards: &[Shard]) {
        let is_primary =
            |endpoint: &Endpoint| shards.iter().any(|shard| shard.primary == *endpoint);
        let gone: Vec<_> =
            self.nodes.lock().extract_if(|endpoint, _| !is_primary(endpoint)).collect();
        for (_, SupervisedNode { node, task }) in gone {
            drop(task);
            node.retire();
            // Its successor may have been connected before the slots named it.
            self.context.connects.fetch_add(1, SeqCst);
        }
    }

    /// Gives the node a probe key in one of its own slots.
    fn choose_probe_key(&self, node: &Arc<Node>, map: &SlotMap) {
        let is_own = |key: &String| owner(map, key).is_some_and(|owner| Arc::ptr_eq(owner, node));
        if is_own(&node.probe_key()) {
            return;
        }
        let mut candidates =
            (0..200_000).map(|index| format!("{}:{index}", self.context.probe.key));
        if let Some(own) = candidates.find(is_own) {
            node.set_probe_key(own);
        }
    }

    /// Returns the node at `endpoint`, and starts it if it is new.
    fn node(&self, endpoint: &Endpoint) -> Arc<Node> {
        let mut nodes = self.nodes.lock();
        let supervised = nodes.entry(endpoint.clone()).or_insert_with(|| {
            let node = Node::new(&self.context, endpoint.to_string());
            let supervisor = Supervisor::new(node.clone(), Locator::Fixed(endpoint.clone()));
            let task = tokio::spawn(async move { supervisor.run().await });
            SupervisedNode { node, task: AbortOnDropHandle::new(task) }
        });
        supervised.node.clone()
    }
}
