//! This process's queue for slots, and a place in it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, oneshot, watch};
use tokio::time::Instant;

use super::fleet::{FleetQueue, FleetSlot};
use super::meter::Meter;
use super::order::{Order, Place, Turn, Urgency};
use super::{Need, Priority, Route, Slot};
use crate::store::{Answer, Report};

/// What waits and what runs in this process.
pub(super) struct Queue {
    order: Mutex<Order<Waiting>>,
    created: Instant,
    /// Whether the queue waits for computes to end, and not just for the store to answer.
    congested: AtomicBool,
    /// A `watch` channel would wake the tickets in a random order, which the simulation could not repeat.
    became_congested: Notify,
    /// Notified when a more urgent ticket comes to the head of the queue.
    pub overtaken: Notify,
    pub meter: Meter,
}

/// The queue at one moment.
pub(super) struct Snapshot {
    /// How many tickets could have a slot.
    pub ready: usize,
    /// Whether a route that hangs has tickets beside those.
    pub holds_some_back: bool,
    /// Counts up with each ticket.
    pub arrivals: u64,
}

struct Waiting {
    route: Route,
    grant: oneshot::Sender<Slot>,
}

/// The queued flights take turns at getting slots for the head of the queue. No task of its own does
/// that, because such a task would be lost with its runtime. Each runtime has a dispatcher while one of
/// its flights has a ticket: a current-thread runtime can go idle with the lock held.
pub(super) type Dispatcher = tokio::sync::Mutex<FleetQueue>;

/// A place in this process's queue, given up when dropped.
pub(crate) struct Ticket {
    pub(super) position: Position,
    pub(super) dispatcher: Arc<Dispatcher>,
    pub(super) granted: oneshot::Receiver<Slot>,
}

pub(super) struct Position {
    queue: Arc<Queue>,
    place: Place,
    waiters: watch::Receiver<usize>,
    issued: Instant,
}

/// Counts a compute as one of its route's, until it is dropped.
pub(super) struct Running {
    queue: Arc<Queue>,
    route: Route,
    turn: Option<Turn>,
    since: Instant,
}

impl Queue {
    pub(super) fn new(is_adaptive: bool, meter: Meter) -> Arc<Self> {
        let order =
            if is_adaptive { Order::holding_back_hanging_routes() } else { Order::default() };
        Arc::new(Self {
            order: Mutex::new(order),
            created: Instant::now(),
            congested: AtomicBool::new(false),
            became_congested: Notify::new(),
            overtaken: Notify::new(),
            meter,
        })
    }

    pub(super) fn len(&self) -> usize {
        self.order.lock().len()
    }

    pub(super) fn snapshot(&self) -> Snapshot {
        let order = self.order.lock();
        let ready = order.ready(self.now());
        Snapshot { ready, holds_some_back: ready < order.len(), arrivals: order.arrivals() }
    }

    pub(super) fn urgency(&self) -> Option<Urgency> {
        self.order.lock().urgency(self.now())
    }

    pub(super) fn is_congested(&self) -> bool {
        self.congested.load(SeqCst)
    }

    /// Notes that the tickets have to wait for other computes to end.
    pub(super) fn congest(&self) {
        let order = self.order.lock();
        if order.len() > 0 {
            self.set_congested(true);
        }
    }

    /// Notes that the tickets only wait for the store to answer.
    pub(super) fn relieve(&self) {
        let _order = self.order.lock();
        self.set_congested(false);
    }

    pub(super) fn push(self: &Arc<Self>, need: &Need, dispatcher: Arc<Dispatcher>) -> Ticket {
        let (grant, granted) = oneshot::channel();
        let waiting = Waiting { route: need.route.clone(), grant };
        let mut waiters = need.waiters.clone();
        let count = *waiters.borrow_and_update();
        let place =
            self.change(|order, now| order.push(&need.route, need.priority, count, waiting, now));
        let position = Position { queue: self.clone(), place, waiters, issued: Instant::now() };
        Ticket { position, dispatcher, granted }
    }

    /// Counts a compute that did not have to queue.
    pub(super) fn begin(self: &Arc<Self>, route: &Route) -> Running {
        let turn = self.order.lock().begin(route, self.now());
        self.running(route.clone(), turn)
    }

    /// Gives a slot to the ticket that is next among the first so many [`Snapshot::arrivals`].
    pub(super) fn grant(
        self: &Arc<Self>,
        local: Option<OwnedSemaphorePermit>,
        fleet: Option<FleetSlot>,
        arrived_by: u64,
    ) {
        let next = self.change(|order, now| order.pop_among(arrived_by, now));
        let Some((waiting, turn)) = next else { return };
        let fleet = fleet.map(Box::new);
        let running = Some(self.running(waiting.route, turn));
        let _ = waiting.grant.send(Slot { _local: local, fleet, running });
    }

    fn running(self: &Arc<Self>, route: Route, turn: Turn) -> Running {
        Running { queue: self.clone(), route, turn: Some(turn), since: Instant::now() }
    }

    fn change<T>(&self, change: impl FnOnce(&mut Order<Waiting>, Duration) -> T) -> T {
        let now = self.now();
        let mut order = self.order.lock();
        // Only a dispatcher that waits has to be told.
        let is_congested = self.is_congested();
        let before = if is_congested { order.urgency(now) } else { None };
        let result = change(&mut order, now);
        if is_congested
            && let Some(after) = order.urgency(now)
            && before.is_none_or(|before| after.is_well_ahead_of(before))
        {
            self.overtaken.notify_one();
        }
        if order.len() == 0 {
            self.set_congested(false);
        }
        self.meter.set_queued(order.len());
        result
    }

    fn set_congested(&self, is_congested: bool) {
        if self.congested.swap(is_congested, SeqCst) == is_congested {
            return;
        }
        self.meter.set_holding(is_congested);
        if is_congested {
            self.became_congested.notify_waiters();
        }
    }

    fn now(&self) -> Duration {
        self.created.elapsed()
    }
}

impl Ticket {
    pub(crate) fn priority(&self) -> Priority {
        self.position.place.priority()
    }

    /// Resolves once it is clear that the ticket has to wait for other computes to end.
    pub(crate) fn congestion(&self) -> impl Future<Output = ()> + use<> {
        let queue = self.position.queue.clone();
        async move {
            loop {
                let changed = queue.became_congested.notified();
                if queue.is_congested() {
                    return;
                }
                changed.await;
            }
        }
    }
}

impl Position {
    /// Moves the ticket whenever its flight gains or loses a waiter.
    pub(super) async fn follow_waiters<Never>(&mut self) -> Never {
        while self.waiters.changed().await.is_ok() {
            let count = *self.waiters.borrow_and_update();
            self.queue.change(|order, _| order.update(&mut self.place, count));
        }
        std::future::pending().await
    }
}

impl Drop for Position {
    fn drop(&mut self) {
        self.queue.change(|order, _| order.remove(&self.place));
        self.queue.meter.count_wait(self.issued.elapsed());
    }
}

impl Running {
    pub(super) fn report(&mut self, answer: Answer, duration: Duration, keys: usize) -> Report {
        if let Some(turn) = &mut self.turn {
            self.queue.order.lock().note_answer(turn, answer, duration, self.queue.now());
        }
        Report { route: self.route.name_for(keys), answer, duration, held: self.since.elapsed() }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(turn) = self.turn.take() {
            self.queue.change(|order, _| order.end(turn, self.since.elapsed()));
        }
    }
}
