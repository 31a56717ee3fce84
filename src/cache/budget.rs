//! The slots that cap computes: `max_local_computes` here, and `max_recomputes` across the fleet.

use std::collections::BTreeMap;
use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, oneshot, watch};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::engine::Shutdown;
use super::flight::Need;
use super::settings::Limits;
use crate::lock::Term;
use crate::store::{Call, Namespace, Rank, Store, Token, Undo, Watch};

pub(super) struct Budget {
    store: Store,
    namespace: Namespace,
    cap: Option<usize>,
    lease: Duration,
    poll: Duration,
    local: Arc<Semaphore>,
    /// Keeps `max_recomputes` within this process when the store cannot.
    capped: Arc<Semaphore>,
    queue: Mutex<Queue>,
    longest_queue: usize,
    /// The queue waits for computes to end, and not just for the store to answer.
    congested: watch::Sender<bool>,
    /// A miss went ahead of the refresh for which this process stands in the fleet's queue.
    promoted: Notify,
    shutdown: Shutdown,
}

#[derive(Default)]
struct Queue {
    tickets: BTreeMap<(Rank, u64), oneshot::Sender<Slot>>,
    issued: u64,
    dispatching: bool,
}

/// Leave to run one compute. An empty one is on loan from the compute that waits for it.
#[derive(Default)]
pub(super) struct Slot {
    _permits: [Option<OwnedSemaphorePermit>; 2],
    fleet: Option<FleetSlot>,
}

struct FleetSlot {
    renewal: AbortOnDropHandle<()>,
    release: Undo,
    tracked: TaskTrackerToken,
}

impl Slot {
    pub(super) async fn leave_fleet(&mut self) {
        if let Some(FleetSlot { renewal, release, tracked }) = self.fleet.take() {
            drop(renewal);
            let _ = release.run().await;
            drop(tracked);
        }
    }
}

/// A place in this process's queue, given up when dropped.
pub(super) struct Ticket {
    budget: Arc<Budget>,
    place: (Rank, u64),
    granted: oneshot::Receiver<Slot>,
}

impl Ticket {
    pub(super) fn rank(&self) -> Rank {
        self.place.0
    }

    pub(super) async fn slot(&mut self) -> Option<Slot> {
        (&mut self.granted).await.ok()
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.budget.queue.lock().tickets.remove(&self.place);
    }
}

impl Budget {
    pub(super) fn new(
        store: &Store,
        namespace: &Namespace,
        limits: &Limits,
        shutdown: &Shutdown,
    ) -> Arc<Self> {
        let semaphore =
            |permits: usize| Arc::new(Semaphore::new(permits.min(Semaphore::MAX_PERMITS)));
        Arc::new(Self {
            store: store.clone(),
            namespace: namespace.clone(),
            cap: limits.max_recomputes,
            lease: limits.lease,
            poll: limits.poll,
            local: semaphore(limits.max_local_computes),
            capped: semaphore(limits.max_recomputes.unwrap_or(usize::MAX)),
            queue: Mutex::default(),
            longest_queue: limits.max_local_computes,
            congested: watch::Sender::new(false),
            promoted: Notify::new(),
            shutdown: shutdown.clone(),
        })
    }

    /// A slot that needs neither the queue nor the store.
    pub(super) fn slot_at_once(&self, need: Need) -> Option<Slot> {
        if need == Need::Nested {
            return Some(Slot::default());
        }
        if self.cap.is_some() || self.queue.lock().dispatching {
            return None;
        }
        let permit = self.local.clone().try_acquire_owned().ok()?;
        Some(Slot { _permits: [Some(permit), None], fleet: None })
    }

    /// Misses are bounded by `max_waiters`, and refreshes by this.
    pub(super) fn has_room_for_refresh(&self) -> bool {
        self.queue.lock().tickets.len() < self.longest_queue
    }

    pub(super) async fn congestion(&self) {
        let _ = self.congested.subscribe().wait_for(|congested| *congested).await;
    }

    fn set_congested(&self, now: bool) {
        self.congested.send_if_modified(|congested| std::mem::replace(congested, now) != now);
    }

    async fn permit(&self, of: &Arc<Semaphore>) -> Option<OwnedSemaphorePermit> {
        if of.available_permits() == 0 {
            self.set_congested(true);
        }
        of.clone().acquire_owned().await.ok()
    }

    pub(super) fn queue(self: &Arc<Self>, rank: Rank) -> Ticket {
        let (grant, granted) = oneshot::channel();
        let mut queue = self.queue.lock();
        queue.issued += 1;
        let place = (rank, queue.issued);
        if queue.tickets.keys().next().is_some_and(|first| place < *first) {
            self.promoted.notify_one();
        }
        queue.tickets.insert(place, grant);
        if !std::mem::replace(&mut queue.dispatching, true) {
            self.set_congested(false);
            tokio::spawn(self.clone().dispatch());
        }
        Ticket { budget: self.clone(), place, granted }
    }

    /// A process stands in the fleet's queue once, however many flights it has, so processes
    /// take turns.
    async fn dispatch(self: Arc<Self>) {
        let mut watch = None;
        while self.first_rank().is_some() {
            let local = self.permit(&self.local).await;
            let Continue(fleet) = self.fleet_slot(&mut watch).await else { return };
            let capped = self.permit(&self.capped).await;
            if let Some((_, grant)) = self.queue.lock().tickets.pop_first() {
                let _ = grant.send(Slot { _permits: [local, capped], fleet });
            }
        }
    }

    /// If the queue is empty, the dispatcher must end: the next ticket starts a new one.
    fn first_rank(&self) -> Option<Rank> {
        let mut queue = self.queue.lock();
        queue.dispatching = !queue.tickets.is_empty();
        queue.tickets.keys().next().map(|place| place.0)
    }

    /// Continues without a slot if there is no cap or no store, and breaks if the queue emptied.
    async fn fleet_slot(&self, watch: &mut Option<Watch>) -> ControlFlow<(), Option<FleetSlot>> {
        let Shutdown { holds, deadline } = &self.shutdown;
        let Some(cap) = self.cap.filter(|_| !deadline.is_cancelled()) else {
            return Continue(None);
        };
        let tracked = holds.token();
        let (token, namespace) = (Token::new(), self.namespace.clone());
        let mut release =
            self.store.undo_with(Call::FreeSlot { namespace: namespace.clone(), token });
        let take = move |rank, length| Call::TakeSlot {
            namespace: namespace.clone(),
            token,
            rank,
            cap,
            length,
        };
        while let Some(rank) = self.first_rank() {
            let sent = Instant::now();
            match self.store.ask(take(rank, self.lease)).await {
                Ok(true) => {
                    let (store, lease) = (self.store.clone(), self.lease);
                    let renewal = AbortOnDropHandle::new(tokio::spawn(async move {
                        let renewal = |length| take(Rank::Running, length);
                        Term::until(sent + lease).keep(&store, lease, None, renewal).await;
                    }));
                    return Continue(Some(FleetSlot { renewal, release, tracked }));
                }
                Ok(false) => {
                    let watch =
                        watch.get_or_insert_with(|| self.store.hub().watch(self.namespace.slots()));
                    self.set_congested(true);
                    tokio::select! {
                        biased;
                        () = deadline.cancelled() => {
                            let _ = release.run().await;
                            return Continue(None);
                        }
                        () = self.promoted.notified() => {}
                        _ = watch.message_or_poll(self.poll, self.lease / 3) => {}
                    }
                }
                Err(fault) => {
                    release.disarm_unless_in_doubt(&fault);
                    return Continue(None);
                }
            }
        }
        let _ = release.run().await;
        Break(())
    }
}
