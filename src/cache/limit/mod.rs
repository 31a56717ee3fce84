//! Caps on computes: `max_local_computes` in this process, and across the fleet `max_recomputes` or
//! the adaptive limit. One queue serves them all.

mod adaptive;
mod batch;
mod fleet;
mod meter;
mod order;
mod queue;
mod route;
mod rule;
mod source;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::runtime::{self, Handle};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub(crate) use self::batch::{BatchKey, BatchSlot};
use self::fleet::{FleetCap, FleetQueue, FleetSlot};
use self::meter::Meter;
pub(crate) use self::queue::Ticket;
use self::queue::{Dispatcher, Queue, Running};
pub(crate) use self::route::Route;
pub(crate) use self::source::{
    HeldSlot, ParentSlot, Precedence, SlotNews, SlotRequest, SlotSource,
};
use super::settings::Limits;
use super::stats::Stats;
use crate::store::{Answer, Call, Diagnosis, LimitRecord, Namespace, Store};

/// The most slots that one call to the store asks for.
const MAX_BATCH: usize = 256;

/// How often the queue looks for a change that nothing announces.
const RECHECK: Duration = Duration::from_millis(50);

/// A flight's claim to a slot. Lower goes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Priority {
    /// A running compute waits for this one.
    Nested,
    Miss,
    #[default]
    Refresh,
}

/// What decides a flight's place in the queue.
#[derive(Clone)]
pub(crate) struct Need {
    pub priority: Priority,
    pub route: Route,
    /// How many callers wait for the flight. The ticket follows this by itself, since interrupting
    /// a flight for each new waiter could cancel its call to the store again and again.
    pub waiters: watch::Receiver<usize>,
}

#[derive(Clone, Default)]
pub(crate) struct Shutdown {
    /// Counts the leases and slots that are held or being asked for. Closed when a shutdown begins.
    pub holds: TaskTracker,
    /// Cancelled when the shutdown's grace is over.
    pub deadline: CancellationToken,
}

pub(crate) struct Limiter {
    local: Arc<Semaphore>,
    fleet: Option<Arc<FleetCap>>,
    max_local_computes: usize,
    queue: Arc<Queue>,
    dispatchers: Mutex<HashMap<runtime::Id, Weak<Dispatcher>>>,
}

/// Permission to run one compute.
#[derive(Default)]
pub(crate) struct Slot {
    /// Dropped first, so that the next ticket is chosen with this compute counted as ended.
    running: Option<Running>,
    fleet: Option<Box<FleetSlot>>,
    _local: Option<OwnedSemaphorePermit>,
}

impl Slot {
    /// Says how the compute went. The report goes to the store with the call that frees the slot.
    fn report(&mut self, answer: Answer, duration: Duration, keys: usize) {
        let Some(running) = &mut self.running else { return };
        let report = running.report(answer, duration, keys);
        if let Some(slot) = &mut self.fleet {
            slot.set_report(report);
        }
    }

    /// Frees the slot in the store now. Dropping the slot does so in the background.
    pub(crate) async fn leave_fleet(&mut self) {
        self.running = None;
        if let Some(slot) = &mut self.fleet {
            slot.release().await;
        }
    }
}

impl Limiter {
    pub(super) fn new(
        store: &Store,
        namespace: &Namespace,
        limits: &Limits,
        shutdown: &Shutdown,
    ) -> Self {
        let queue = Queue::new(limits.adaptive_recomputes, Meter::new(namespace));
        Self {
            local: Arc::new(Semaphore::new(limits.max_local_computes.min(Semaphore::MAX_PERMITS))),
            fleet: FleetCap::new(store, namespace, limits, &queue, shutdown),
            max_local_computes: limits.max_local_computes,
            queue,
            dispatchers: Mutex::default(),
        }
    }

    /// Returns a slot if that needs neither the queue nor the store.
    pub(crate) fn try_slot(&self, route: &Route) -> Option<Slot> {
        if self.fleet.is_some() || self.queue.len() > 0 {
            return None;
        }
        let permit = self.local.clone().try_acquire_owned().ok()?;
        Some(Slot {
            running: Some(self.queue.begin(route)),
            _local: Some(permit),
            ..Slot::default()
        })
    }

    /// `max_waiters` bounds the misses in the queue, and this bounds the refreshes.
    pub(crate) fn has_room_for_refresh(&self) -> bool {
        self.queue.len() < self.max_local_computes
    }

    pub(crate) fn enqueue(&self, need: &Need) -> Ticket {
        self.queue.push(need, self.dispatcher())
    }

    /// The dispatcher of the current runtime.
    fn dispatcher(&self) -> Arc<Dispatcher> {
        let mut dispatchers = self.dispatchers.lock();
        dispatchers.retain(|_, dispatcher| dispatcher.strong_count() > 0);
        let current = dispatchers.entry(Handle::current().id()).or_default();
        let dispatcher = current.upgrade().unwrap_or_default();
        *current = Arc::downgrade(&dispatcher);
        dispatcher
    }

    /// Waits for the ticket's slot. The ticket keeps its place if this is cancelled.
    pub(crate) async fn slot(&self, ticket: &mut Ticket) -> Slot {
        let Ticket { position, dispatcher, granted } = ticket;
        tokio::select! {
            biased;
            never = position.follow_waiters() => never,
            slot = self.dispatch_until_granted(dispatcher, granted) => slot,
        }
    }

    async fn dispatch_until_granted(
        &self,
        dispatcher: &Arc<Dispatcher>,
        granted: &mut oneshot::Receiver<Slot>,
    ) -> Slot {
        loop {
            tokio::select! {
                biased;
                slot = &mut *granted => return slot.unwrap_or_default(),
                mut place = dispatcher.lock() => {
                    // Another thread may have granted the slot just before it gave up the lock.
                    if let Ok(slot) = granted.try_recv() {
                        return slot;
                    }
                    // Each ticket of this runtime holds one handle.
                    let tickets = Arc::strong_count(dispatcher);
                    self.dispatch(&mut place, tickets).await;
                }
            }
        }
    }

    /// Gets slots for up to so many tickets, with one call to the store. The dispatchers of other
    /// runtimes ask for the rest.
    async fn dispatch(&self, place: &mut FleetQueue, tickets: usize) {
        if self.local.available_permits() == 0 {
            self.queue.congest();
        }
        let first_permit = self.local.clone().acquire_owned().await.ok();
        let Some(fleet) = &self.fleet else {
            return self.queue.grant(first_permit, None, u64::MAX);
        };
        let Some(urgency) = self.queue.urgency() else {
            // Only routes that hang have tickets.
            place.withdraw();
            self.queue.congest();
            let _ = tokio::time::timeout(RECHECK, self.queue.overtaken.notified()).await;
            return;
        };
        let mut permits = Vec::from_iter(first_permit);
        let more = std::iter::from_fn(|| self.local.clone().try_acquire_owned().ok());
        let queue = self.queue.snapshot();
        let own = queue.ready.min(tickets);
        let wanted = own.min(MAX_BATCH);
        permits.extend(more.take(wanted.saturating_sub(1)));
        if queue.holds_some_back || permits.len() < wanted {
            self.queue.congest();
        }
        let slots = fleet.take(place, urgency, permits.len()).await;
        // With a distant store, new tickets come during every call, so the queue is never empty.
        let has_served_all = slots.len() >= own && !queue.holds_some_back;
        if has_served_all && self.local.available_permits() > 0 {
            self.queue.relieve();
        }
        for slot in slots {
            // The newest go first, so those tickets would also take the slots of the earlier ones.
            let arrived_by = if slot.is_from_store() { queue.arrivals } else { u64::MAX };
            self.queue.grant(permits.pop(), Some(slot), arrived_by);
        }
    }

    pub(super) fn read_into(&self, stats: &mut Stats) {
        self.queue.meter.read_into(stats);
    }

    #[cfg(test)]
    pub(super) fn len(&self) -> usize {
        let taken = self.max_local_computes - self.local.available_permits();
        taken + self.queue.len() + self.fleet.as_ref().map_or(0, |fleet| fleet.held())
    }
}

/// Adds the fleet's adaptive limit, if it has one, whatever the settings of this process are.
pub(super) async fn diagnose(store: &Store, namespace: &Namespace, diagnosis: &mut Diagnosis) {
    // `missing` already says why a key cannot be read.
    let record: Bytes = store.send(Call::Limit(namespace.clone())).await.unwrap_or_default();
    let Some(record) = LimitRecord::decode(&record) else { return };
    diagnosis.recompute_limit = Some(record.limit);
    if let Some(rule) = adaptive::decode_rule(&record) {
        let usual = rule.usual_durations().map(|(route, duration)| (route.to_owned(), duration));
        diagnosis.usual_durations = usual.collect();
    }
}
