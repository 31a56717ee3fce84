//! Delays, drops and repeats calls, delays and drops messages, rolls the store back, and pauses or
//! crashes the processes behind it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use parking_lot::{Mutex, MutexGuard};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::history::History;
use super::{LEASE, chance, ms, up_to};
use crate::store::memory::State;
use crate::store::{
    AcquireReply, Backend, Call, Counts, Health, Hub, Listeners, Reply, Scope, StoreError,
    StoreErrorKind,
};

/// The longest that a call or a reply takes when all is well.
pub(super) const LATENCY: Duration = ms(10);
const TIMEOUT: Duration = ms(50);

pub(super) struct Network {
    pub history: Mutex<History>,
    store: Mutex<State>,
    machines: Mutex<Vec<Machine>>,
    /// Otherwise only messages are lost, and no promise has an excuse.
    rough: bool,
    /// The share of messages that are lost, in percent.
    loss: u8,
    /// The store then answers as a cluster does: no call uses keys of two hash slots.
    is_sharded: bool,
    /// Counts the store's restarts, each of which gives every process new connections.
    restarts: AtomicU64,
}

struct Machine {
    hub: Arc<Hub>,
    paused_until: Instant,
    /// To the store, a crash is a cut that lasts.
    cut_until: Instant,
    /// The messages on their way. Like a connection, this keeps their order.
    inbox: VecDeque<(String, Bytes, u64)>,
}

impl Network {
    pub(super) fn new(rough: bool, loss: u8, is_sharded: bool) -> Arc<Self> {
        let (history, machines) = (Mutex::new(History::new()), Mutex::default());
        Arc::new(Self {
            history,
            store: Mutex::new(State::new(1 << 20)),
            machines,
            rough,
            loss,
            is_sharded,
            restarts: AtomicU64::new(0),
        })
    }

    pub(super) fn join(self: &Arc<Self>) -> Node {
        let (mut machines, hub, now) =
            (self.machines.lock(), Arc::new(Hub::direct()), Instant::now());
        machines.push(Machine {
            hub: hub.clone(),
            paused_until: now,
            cut_until: now,
            inbox: VecDeque::new(),
        });
        Node { id: machines.len() - 1, network: self.clone(), hub }
    }

    pub(super) fn live_records(&self) -> usize {
        self.store.lock().live_records()
    }

    /// Saves the store, and restarts it from that snapshot some time later.
    pub(super) async fn roll_back(&self, after: Duration) {
        let (snapshot, leases) = (self.store.lock().clone(), self.history.lock().save());
        sleep(after).await;
        *self.store.lock() = snapshot;
        self.history.lock().restore(leases);
        self.restarts.fetch_add(1, SeqCst);
        self.machines.lock().iter_mut().for_each(|machine| machine.inbox.clear());
    }

    fn apply(self: &Arc<Self>, call: Call) -> Result<Reply, StoreError> {
        if self.is_sharded && matches!(call, Call::Heartbeat(_)) {
            return Ok(Reply::Counts(Counts { counts: Vec::new(), listeners: Listeners::Unknown }));
        }
        let mut store = self.store.lock();
        let mut reply = store.apply(call.clone())?;
        match &mut reply {
            Reply::Found(found) if self.is_sharded => found.generation = None,
            Reply::Acquire(AcquireReply::Won { tags, generation, .. }) if self.is_sharded => {
                *tags = None;
                *generation = None;
            }
            _ => {}
        }
        self.history.lock().observe(&call, &reply);
        for (channel, message) in store.outbox.drain(..) {
            for (id, machine) in self.machines.lock().iter_mut().enumerate() {
                if chance(self.loss) || machine.cut_until > Instant::now() {
                    continue;
                }
                machine.inbox.push_back((
                    channel.clone(),
                    message.clone(),
                    self.restarts.load(SeqCst),
                ));
                let (network, hub) = (self.clone(), machine.hub.clone());
                tokio::spawn(async move {
                    sleep(up_to(4 * LATENCY)).await;
                    let first = network.machines.lock()[id].inbox.pop_front();
                    first.inspect(|(channel, message, feed)| {
                        hub.deliver(channel, message, Some(*feed))
                    });
                });
            }
        }
        Ok(reply)
    }
}

/// One process's end of the network.
#[derive(Clone)]
pub(super) struct Node {
    pub id: usize,
    network: Arc<Network>,
    hub: Arc<Hub>,
}

impl Node {
    pub(super) fn history(&self) -> MutexGuard<'_, History> {
        self.network.history.lock()
    }

    pub(super) fn suffer(&self) {
        let (machine, now) = (&mut self.network.machines.lock()[self.id], Instant::now());
        match fastrand::u8(..10) {
            _ if !self.network.rough => {}
            0 => machine.cut_until = now + ms(20_000),
            1..4 => machine.cut_until = now + up_to(2 * LEASE),
            _ => {
                let pause = up_to(3 * LEASE);
                machine.paused_until = machine.paused_until.max(now + pause);
                self.history().paused(self.id, pause);
            }
        }
    }

    /// A paused process sends nothing, hears no reply and ends no compute.
    pub(super) async fn awake(&self) {
        let until = self.network.machines.lock()[self.id].paused_until;
        if until > Instant::now() {
            sleep_until(until).await;
        }
    }

    fn is_cut(&self) -> bool {
        self.network.machines.lock()[self.id].cut_until > Instant::now()
    }

    fn goes_wrong(&self) -> bool {
        self.network.rough && chance(2)
    }

    /// In a task of its own, since a call runs whether or not its caller still waits.
    async fn travel(self, call: Call) -> Option<Result<Reply, StoreError>> {
        sleep(up_to(if self.goes_wrong() { 2 * LEASE } else { LATENCY })).await;
        if self.goes_wrong() || self.is_cut() {
            return None;
        }
        if chance(3) {
            let _ = self.network.apply(call.clone());
        }
        let reply = self.network.apply(call.clone());
        if self.goes_wrong() {
            tokio::spawn(async move {
                sleep(up_to(2 * LEASE)).await;
                self.network.apply(call)
            });
            return None;
        }
        sleep(up_to(LATENCY)).await;
        Some(reply)
    }
}

impl Backend for Node {
    fn call(&self, call: Call) -> BoxFuture<'_, Result<Reply, StoreError>> {
        Box::pin(async move {
            self.awake().await;
            let reply = timeout(TIMEOUT, tokio::spawn(self.clone().travel(call))).await;
            self.awake().await;
            reply.ok().and_then(Result::unwrap).unwrap_or_else(|| {
                self.history().faulted(self.id);
                Err(StoreError::silence(StoreErrorKind::Unanswered, "simulated"))
            })
        })
    }

    fn hub(&self) -> &Arc<Hub> {
        &self.hub
    }

    fn connects(&self) -> u64 {
        self.network.restarts.load(SeqCst)
    }

    fn is_one_server(&self) -> bool {
        !self.network.is_sharded
    }

    fn health(&self, _: Scope<'_>) -> Health {
        if !self.is_cut() {
            return Health::Healthy;
        }
        self.history().faulted(self.id);
        Health::Unreachable
    }
}
