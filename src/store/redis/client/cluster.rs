//! Routes commands to the primaries of a Redis Cluster.
//!
//! The `redis` crate's cluster client is one connection with one state, so it cannot tell which
//! shard is in trouble. Here each primary is a [`Node`] with a health of its own.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{FutureExt, select_ok};
use parking_lot::Mutex;
use redis::{ErrorKind, Pipeline, RedisError, RedisResult, Value};
use tokio::sync::{Notify, watch};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::activity::Activity;
use super::address::Endpoint;
use super::dial::{back_off, within_limit};
use super::node::{Context, Lane, Node, Replies};
use super::supervisor::{Locator, Supervisor};
use crate::store::{Health, StoreError, StoreErrorKind};

/// How often a command follows a redirect, or waits for its slot to finish moving.
const MAX_REDIRECTS: u32 = 12;

/// How often the slots are loaded while all is well.
const RELOAD: Duration = Duration::from_secs(30);

/// The name in the log while no node has been reached.
const WHOLE_CLUSTER: &str = "cluster";

/// Each range's last slot and primary, in order.
type SlotMap = Arc<[(u16, Arc<Node>)]>;

/// A node and the task that keeps it connected.
type SupervisedNode = (Arc<Node>, AbortOnDropHandle<()>);

/// A range of slots as `CLUSTER SLOTS` gives it, with the primary first.
struct Shard {
    slots: std::ops::RangeInclusive<u16>,
    nodes: Vec<Endpoint>,
}

pub(super) struct Cluster {
    context: Arc<Context>,
    /// `None` until the first attempt to load the slots has ended.
    slots: watch::Sender<Option<Result<SlotMap, StoreError>>>,
    nodes: Mutex<HashMap<Endpoint, SupervisedNode>>,
    /// Every node that the cluster last named, replicas too.
    known: Mutex<Vec<Endpoint>>,
    activity: Activity,
    reload: Notify,
}

fn slot_of(key: &str) -> u16 {
    let tag = key.split_once('{').and_then(|(_, rest)| rest.split_once('}')).map(|(tag, _)| tag);
    let hashed = tag.filter(|tag| !tag.is_empty()).unwrap_or(key);
    crc16::State::<crc16::XMODEM>::calculate(hashed.as_bytes()) % 16384
}

fn owner(slots: &SlotMap, key: &str) -> Option<Arc<Node>> {
    let slot = slot_of(key);
    let index = slots.partition_point(|(last, _)| *last < slot);
    slots.get(index).or(slots.last()).map(|(_, node)| node.clone())
}

impl Cluster {
    pub(super) fn new(context: Arc<Context>) -> Self {
        let (nodes, known, reload) = Default::default();
        Self {
            context,
            slots: watch::Sender::new(None),
            nodes,
            known,
            activity: Activity::new(),
            reload,
        }
    }

    pub(super) fn health(&self, key: &str) -> Health {
        match &*self.slots.borrow() {
            Some(Ok(slots)) => owner(slots, key).map_or(Health::Unreachable, |node| node.health()),
            Some(Err(_)) => Health::Unreachable,
            None => Health::Healthy,
        }
    }

    pub(super) async fn primaries(&self) -> Result<Vec<Arc<Node>>, StoreError> {
        let mut all: Vec<_> = self.slot_map().await?.iter().map(|(_, node)| node.clone()).collect();
        all.sort_by_key(Arc::as_ptr);
        all.dedup_by_key(|node| Arc::as_ptr(node));
        Ok(all)
    }

    pub(super) async fn primary_of(&self, key: &str) -> Result<Arc<Node>, StoreError> {
        let no_owner = || StoreError::new(StoreErrorKind::NotSent, "the cluster has no slots");
        owner(&self.slot_map().await?, key).ok_or_else(no_owner)
    }

    pub(super) async fn send(
        &self,
        key: &str,
        lane: Lane,
        commands: &Pipeline,
    ) -> Result<Replies, StoreError> {
        let node = self.primary_of(key).await?;
        let mut replies = node.send(lane, commands).await.inspect_err(|error| {
            if error.kind == StoreErrorKind::Unanswered {
                self.reload.notify_one();
            }
        })?;
        // While a slot moves, each command may be sent to another node than the next.
        for (command, value) in commands.cmd_iter().zip(&mut replies.values) {
            if matches!(value, Value::ServerError(_)) {
                replies.was_resent |=
                    Box::pin(self.redirect(node.clone(), lane, command, value)).await?;
            }
        }
        Ok(replies)
    }

    /// Sends `command` again until `value` is no longer a redirect. Returns whether it may have run twice.
    async fn redirect(
        &self,
        home: Arc<Node>,
        lane: Lane,
        command: &redis::Cmd,
        value: &mut Value,
    ) -> Result<bool, StoreError> {
        let mut was_resent = false;
        for attempt in 0..MAX_REDIRECTS {
            let Value::ServerError(error) = &*value else { return Ok(was_resent) };
            let named =
                error.details().and_then(|details| details.split(' ').nth(1)?.rsplit_once(':'));
            let named =
                named.and_then(|(host, port)| Some(endpoint(host, port.parse().ok()?, &home.name)));
            let mut commands = redis::pipe();
            let node = match (error.code(), named) {
                ("MOVED", Some(named)) => {
                    self.reload.notify_one();
                    self.node(&named, None)
                }
                ("ASK", Some(named)) => {
                    commands.cmd("ASKING");
                    self.node(&named, None)
                }
                ("TRYAGAIN", _) => {
                    sleep(Duration::from_millis(5 << attempt.min(3))).await;
                    home.clone()
                }
                _ => return Ok(was_resent),
            };
            let mut replies = node.send(lane, commands.add_command(command.clone())).await?;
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
            () = self.activity.silence(self.context.timeout, || {}) => self.fail(silent.clone()),
        }
        self.slots.borrow().clone().unwrap_or(Err(silent))
    }

    /// Once the slots are known they stay in use, and each node's own health decides.
    fn fail(&self, error: StoreError) {
        self.slots.send_if_modified(|slots| {
            let is_unknown = !matches!(slots, Some(Ok(_)));
            if is_unknown {
                self.context.health.set(WHOLE_CLUSTER, Health::Unreachable, &error.cause);
                *slots = Some(Err(error));
            }
            is_unknown
        });
    }

    /// Keeps the slots up to date until it is aborted.
    pub(super) async fn run(&self) {
        let mut failures = 0;
        loop {
            match within_limit(self.load()).await {
                Ok(shards) => self.apply(shards),
                Err(error) => {
                    self.fail(StoreError::new(StoreErrorKind::NotSent, self.context.cause(&error)))
                }
            }
            sleep(back_off(failures)).await;
            // A node in trouble may soon be replaced, and only the other nodes can say by which.
            failures = if self.context.health.worst() == Health::Healthy {
                0
            } else {
                failures.saturating_add(1)
            };
            let in_trouble = async {
                while self.context.health.worst() == Health::Healthy {
                    sleep(back_off(4)).await;
                }
            };
            let _ = tokio::time::timeout(RELOAD, async {
                tokio::select! {
                    () = self.reload.notified() => {}
                    () = in_trouble => {}
                }
            })
            .await;
        }
    }

    /// Asks a healthy primary. Without one, asks the URL's nodes and all that were learnt since.
    async fn load(&self) -> RedisResult<Vec<Shard>> {
        let mut question = redis::pipe();
        question.cmd("CLUSTER").arg("SLOTS");
        if let Some((_, node)) = self.healthy_node()
            && let Ok(replies) = node.send(Lane::Control, &question).await
        {
            return shards(replies.values, &node.name);
        }
        let mut all = self.known.lock().clone();
        all.extend(
            self.context
                .dialer
                .address
                .nodes
                .iter()
                .filter(|it| !self.known.lock().contains(it))
                .cloned(),
        );
        let ask = async |endpoint: &Endpoint| {
            let connection =
                self.context.dialer.data(endpoint, &self.activity, &self.activity).await?;
            shards(connection.send(&question).await?, &endpoint.to_string())
        };
        Ok(select_ok(all.iter().map(|endpoint| ask(endpoint).boxed())).await?.0)
    }

    pub(super) fn healthy_node(&self) -> Option<(Endpoint, Arc<Node>)> {
        let nodes = self.nodes.lock();
        let healthy = nodes.iter().filter(|(_, (node, _))| node.health() != Health::Unreachable);
        let healthy: Vec<_> =
            healthy.map(|(endpoint, (node, _))| (endpoint.clone(), node.clone())).collect();
        fastrand::choice(healthy)
    }

    fn apply(&self, mut shards: Vec<Shard>) {
        shards.sort_by_key(|shard| *shard.slots.end());
        let owners = shards
            .iter()
            .map(|shard| (*shard.slots.end(), self.node(&shard.nodes[0], Some(&shards))));
        self.slots.send_replace(Some(Ok(owners.collect())));
        let is_primary =
            |endpoint: &Endpoint| shards.iter().any(|shard| shard.nodes[0] == *endpoint);
        let gone: Vec<_> =
            self.nodes.lock().extract_if(|endpoint, _| !is_primary(endpoint)).collect();
        for (_, (node, supervisor)) in gone {
            drop(supervisor);
            node.retire();
        }
        self.context.health.set(WHOLE_CLUSTER, Health::Healthy, "");
        let known: std::collections::HashSet<_> =
            shards.into_iter().flat_map(|shard| shard.nodes).collect();
        *self.known.lock() = known.into_iter().collect();
    }

    /// Returns the node at `endpoint`, and starts it if it is new.
    fn node(&self, endpoint: &Endpoint, shards: Option<&[Shard]>) -> Arc<Node> {
        let mut nodes = self.nodes.lock();
        let (node, _) = nodes.entry(endpoint.clone()).or_insert_with(|| {
            let node = Node::new(&self.context, endpoint.to_string());
            let (locator, server) = (Locator::Fixed(endpoint.clone()), watch::Sender::new(None));
            let supervisor = Supervisor { node: node.clone(), locator, server };
            (node, AbortOnDropHandle::new(tokio::spawn(async move { supervisor.run().await })))
        });
        if let Some(shards) = shards {
            let is_own = |key: &str| {
                let slot = slot_of(key);
                shards
                    .iter()
                    .any(|shard| shard.slots.contains(&slot) && shard.nodes[0] == *endpoint)
            };
            let mut probe_key = node.probe_key.lock();
            if !is_own(&probe_key) {
                let prefix = self.context.probe.key;
                let own =
                    (0..200_000).map(|index| format!("{prefix}:{index}")).find(|key| is_own(key));
                *probe_key = own.unwrap_or_else(|| prefix.to_owned());
            }
        }
        node.clone()
    }
}

/// A node that does not know its own address names no host, and means the one that was asked.
fn endpoint(host: &str, port: u16, asked: &str) -> Endpoint {
    let asked = asked.rsplit_once(':').map_or(asked, |(host, _)| host);
    Endpoint::Tcp(if matches!(host, "" | "?") { asked } else { host }.to_owned(), port)
}

fn shards(mut replies: Vec<Value>, asked: &str) -> RedisResult<Vec<Shard>> {
    let node = |node: &Value| match node.as_sequence()? {
        [Value::BulkString(host), Value::Int(port), ..] => {
            Some(endpoint(str::from_utf8(host).ok()?, (*port).try_into().ok()?, asked))
        }
        [Value::Nil, Value::Int(port), ..] => Some(endpoint("", (*port).try_into().ok()?, asked)),
        _ => None,
    };
    let shard = |shard: &Value| match shard.as_sequence()? {
        [Value::Int(first), Value::Int(last), primary, replicas @ ..] => Some(Shard {
            slots: (*first).try_into().ok()?..=(*last).try_into().ok()?,
            nodes: [node(primary)?].into_iter().chain(replicas.iter().filter_map(node)).collect(),
        }),
        _ => None,
    };
    let reply = replies.pop().unwrap_or(Value::Nil).extract_error()?;
    let shards: Vec<_> = reply.as_sequence().unwrap_or_default().iter().filter_map(shard).collect();
    let none = || RedisError::from((ErrorKind::InvalidClientConfig, "the cluster has no slots"));
    if shards.is_empty() { Err(none()) } else { Ok(shards) }
}
