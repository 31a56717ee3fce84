//! Caps on computes: `max_local_computes` in this process, and `max_recomputes` across the fleet.

mod batch;
mod fleet;
mod source;

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, oneshot, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub(crate) use self::batch::{BatchKey, BatchSlot};
use self::fleet::{FleetCap, FleetQueue, FleetSlot};
pub(crate) use self::source::{
    HeldSlot, ParentSlot, Precedence, SlotNews, SlotRequest, SlotSource,
};
use super::settings::Limits;
use crate::store::{Namespace, Store};

/// The most slots that one call to the store asks for.
const MAX_BATCH: usize = 256;

/// A flight's claim to a slot. Lower goes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Priority {
    /// A running compute waits for this one.
    Nested,
    Miss,
    #[default]
    Refresh,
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
    fleet: Option<FleetCap>,
    max_queued_refreshes: usize,
    /// The queue exists only while some flight has a ticket.
    queue: Mutex<Weak<Queue>>,
}

/// Permission to run one compute.
#[derive(Default)]
pub(crate) struct Slot {
    _local: Option<OwnedSemaphorePermit>,
    fleet: Option<FleetSlot>,
}

impl Slot {
    /// Frees the slot in the store now. Dropping the slot does so in the background.
    pub(crate) async fn leave_fleet(&mut self) {
        if let Some(slot) = &mut self.fleet {
            slot.release().await;
        }
    }
}

#[derive(Default)]
struct Queue {
    tickets: Mutex<Tickets>,
    /// The queued flights take turns at getting slots for the head of the queue. No task of its
    /// own does that, because such a task would be lost with its runtime.
    dispatcher: tokio::sync::Mutex<FleetQueue>,
    /// Whether the queue waits for computes to end, and not just for the store to answer.
    congested: watch::Sender<bool>,
    /// Notified when a miss goes ahead of the refresh at the head of the queue.
    overtaken: Notify,
}

#[derive(Default)]
struct Tickets {
    waiting: BTreeMap<(Priority, u64), oneshot::Sender<Slot>>,
    issued: u64,
}

impl Queue {
    fn set_congested(&self, now: bool) {
        self.congested.send_if_modified(|congested| std::mem::replace(congested, now) != now);
    }

    async fn acquire(&self, semaphore: &Arc<Semaphore>) -> Option<OwnedSemaphorePermit> {
        if semaphore.available_permits() == 0 {
            self.set_congested(true);
        }
        semaphore.clone().acquire_owned().await.ok()
    }

    fn grant(&self, slot: Slot) {
        let mut tickets = self.tickets.lock();
        if let Some((_, grant)) = tickets.waiting.pop_first() {
            let _ = grant.send(slot);
        }
        if tickets.waiting.is_empty() {
            self.set_congested(false);
        }
    }
}

/// A place in this process's queue, given up when dropped.
pub(crate) struct Ticket {
    queue: Arc<Queue>,
    place: (Priority, u64),
    granted: oneshot::Receiver<Slot>,
}

impl Ticket {
    pub(crate) fn priority(&self) -> Priority {
        self.place.0
    }

    /// Resolves once it is clear that the ticket has to wait for other computes to end.
    pub(crate) fn congestion(&self) -> impl Future<Output = ()> + use<> {
        let mut congested = self.queue.congested.subscribe();
        async move { drop(congested.wait_for(|congested| *congested).await) }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.queue.tickets.lock().waiting.remove(&self.place);
    }
}

fn semaphore(permits: usize) -> Arc<Semaphore> {
    Arc::new(Semaphore::new(permits.min(Semaphore::MAX_PERMITS)))
}

impl Limiter {
    pub(super) fn new(
        store: &Store,
        namespace: &Namespace,
        limits: &Limits,
        shutdown: &Shutdown,
    ) -> Self {
        Self {
            local: semaphore(limits.max_local_computes),
            fleet: FleetCap::new(store, namespace, limits, shutdown),
            max_queued_refreshes: limits.max_local_computes,
            queue: Mutex::default(),
        }
    }

    /// Returns a slot if that needs neither the queue nor the store.
    pub(crate) fn try_slot(&self) -> Option<Slot> {
        if self.fleet.is_some() || self.queued() > 0 {
            return None;
        }
        Some(Slot { _local: Some(self.local.clone().try_acquire_owned().ok()?), ..Slot::default() })
    }

    /// `max_waiters` bounds the misses in the queue, and this bounds the refreshes.
    pub(crate) fn has_room_for_refresh(&self) -> bool {
        self.queued() < self.max_queued_refreshes
    }

    fn queued(&self) -> usize {
        let queue = self.queue.lock().upgrade();
        queue.map_or(0, |queue| queue.tickets.lock().waiting.len())
    }

    pub(crate) fn enqueue(&self, priority: Priority) -> Ticket {
        let (mut current, (grant, granted)) = (self.queue.lock(), oneshot::channel());
        let queue = current.upgrade().unwrap_or_default();
        *current = Arc::downgrade(&queue);
        let mut tickets = queue.tickets.lock();
        tickets.issued += 1;
        let place = (priority, tickets.issued);
        if tickets.waiting.keys().next().is_some_and(|first| place < *first) {
            queue.overtaken.notify_one();
        }
        tickets.waiting.insert(place, grant);
        drop(tickets);
        Ticket { queue, place, granted }
    }

    /// Waits for the ticket's slot. The ticket keeps its place if this is cancelled.
    pub(crate) async fn slot(&self, ticket: &mut Ticket) -> Slot {
        loop {
            tokio::select! {
                biased;
                slot = &mut ticket.granted => return slot.unwrap_or_default(),
                mut place = ticket.queue.dispatcher.lock() => {
                    // Another thread may have granted the slot just before it gave up the lock.
                    if let Ok(slot) = ticket.granted.try_recv() {
                        return slot;
                    }
                    self.dispatch(&ticket.queue, &mut place).await;
                }
            }
        }
    }

    /// Gets slots for as many tickets as possible, with one call to the store.
    async fn dispatch(&self, queue: &Queue, place: &mut FleetQueue) {
        let mut permits = Vec::from_iter(queue.acquire(&self.local).await);
        let Some(fleet) = &self.fleet else {
            return queue.grant(Slot { _local: permits.pop(), ..Slot::default() });
        };
        let (priority, wanted) = {
            let waiting = &queue.tickets.lock().waiting;
            (waiting.keys().next().map(|place| place.0).unwrap_or_default(), waiting.len())
        };
        let more = std::iter::from_fn(|| self.local.clone().try_acquire_owned().ok());
        permits.extend(more.take(wanted.min(MAX_BATCH).saturating_sub(1)));
        for mut slot in fleet.take(queue, place, priority, permits.len()).await {
            slot.count_locally(fleet, queue).await;
            queue.grant(Slot { _local: permits.pop(), fleet: Some(slot) });
        }
    }
}
