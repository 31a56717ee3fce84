//! The [`Admission`] behind its lock, and the tickets and slots that requests hold.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::Instant;

use super::admission::{Admission, Bounds, OriginOutcome};
use super::lanes::Lanes;
use super::meter::Meter;
use super::order::{Kind, Place, Priority};
use crate::config::Config;
use crate::route::Route;
use crate::store::Namespace;

/// A queued request is sent the id of its slot.
pub(super) type Queued = oneshot::Sender<u64>;

/// What decides a request's place in the queue.
#[derive(Clone)]
pub(crate) struct Need {
    pub priority: Priority,
    pub kind: Kind,
    pub route: Route,
    /// How many callers wait for a flight. The ticket follows this by itself, since interrupting
    /// the flight for each new waiter could cancel its call to the store again and again.
    pub waiters: Option<watch::Receiver<usize>>,
}

pub(super) struct Queue {
    state: Mutex<State>,
    created: Instant,
    pub meter: Meter,
    /// A `watch` channel would wake the tickets in a random order, which the simulation could not repeat.
    became_long: Notify,
    /// Notified when the next exchange or tick is due sooner than it was.
    pub is_due_sooner: Notify,
}

struct State {
    admission: Admission<Queued>,
    lanes: Lanes,
    due: Option<Duration>,
    /// Whether requests wait for others to end, and not just for the store's answer.
    is_long: bool,
}

impl Queue {
    pub(super) fn new(namespace: &Namespace, config: &Config) -> Arc<Self> {
        let admission = Admission::new(&Bounds {
            max_local_computes: config.max_local_computes,
            max_recomputes: config.max_recomputes,
            is_adaptive: config.adaptive_recomputes,
            lease: config.lease,
        });
        let meter = Meter::new(namespace);
        meter.set(admission.limit(), 0, false);
        Arc::new(Self {
            state: Mutex::new(State {
                admission,
                lanes: Lanes::default(),
                due: None,
                is_long: false,
            }),
            created: Instant::now(),
            meter,
            became_long: Notify::new(),
            is_due_sooner: Notify::new(),
        })
    }

    pub(super) fn instant(&self, time: Duration) -> Instant {
        self.created + time
    }

    /// Makes a change, and starts the requests that may run afterwards.
    pub(super) fn update<T>(
        &self,
        change: impl FnOnce(&mut Admission<Queued>, Duration) -> T,
    ) -> T {
        self.update_state(|state, now| change(&mut state.admission, now))
    }

    fn update_state<T>(&self, change: impl FnOnce(&mut State, Duration) -> T) -> T {
        let mut state = self.state.lock();
        let now = self.created.elapsed();
        state.admission.expire_shares(now);
        let changed = change(&mut state, now);
        start_all(&mut state.admission, now);

        let due = state.admission.next_due();
        if due.is_some_and(|due| state.due.is_none_or(|planned| due < planned)) {
            self.is_due_sooner.notify_waiters();
        }
        state.due = due;
        let is_long = state.admission.is_holding_back();
        if is_long && !state.is_long {
            self.became_long.notify_waiters();
        }
        state.is_long = is_long;
        self.meter.set(state.admission.limit(), state.admission.order.queued(|_| true), is_long);
        changed
    }

    pub(super) fn try_slot(self: &Arc<Self>, need: &Need) -> Option<Slot> {
        let (grant, mut granted) = oneshot::channel();
        self.update_state(|state, now| {
            let place = state.push(need, grant, now);
            start_all(&mut state.admission, now);
            state.admission.order.remove(&place);
        });
        granted.try_recv().ok().map(|id| Slot { queue: self.clone(), id })
    }

    pub(super) fn push(self: &Arc<Self>, need: &Need) -> Ticket {
        let (grant, granted) = oneshot::channel();
        let place = self.update_state(|state, now| state.push(need, grant, now));
        let waiters = need.waiters.clone();
        Ticket { queue: self.clone(), place, granted, waiters, since: Instant::now() }
    }

    pub(super) fn queued(&self, is_counted: impl Fn(Kind) -> bool) -> usize {
        self.state.lock().admission.order.queued(is_counted)
    }
}

impl State {
    fn push(&mut self, need: &Need, grant: Queued, now: Duration) -> Place {
        let order = &mut self.admission.order;
        let lane = self.lanes.name(&need.route, need.kind, order, now);
        let mut place = order.push(&lane, need.kind, need.priority, grant, now);
        if let Some(waiters) = &need.waiters {
            order.update(&mut place, *waiters.borrow());
        }
        place
    }
}

fn start_all(admission: &mut Admission<Queued>, now: Duration) {
    while let Some((grant, id)) = admission.pop(now) {
        if grant.send(id).is_err() {
            admission.end(id, now);
        }
    }
}

/// A place in the queue. Dropping it gives up that place, or the slot that it has been granted.
pub(crate) struct Ticket {
    queue: Arc<Queue>,
    place: Place,
    granted: oneshot::Receiver<u64>,
    waiters: Option<watch::Receiver<usize>>,
    since: Instant,
}

impl Ticket {
    pub(crate) fn priority(&self) -> Priority {
        self.place.rank.priority
    }

    /// Resolves once it is clear that the ticket has to wait for other requests to end.
    pub(crate) fn queue_is_long(&self) -> impl Future<Output = ()> + use<> {
        let queue = self.queue.clone();
        async move {
            let became_long = queue.became_long.notified();
            if !queue.state.lock().is_long {
                became_long.await;
            }
        }
    }

    /// The ticket keeps its place if this is cancelled.
    pub(crate) async fn slot(&mut self) -> Slot {
        loop {
            let waiters = async {
                let waiters = self.waiters.as_mut()?;
                waiters.changed().await.ok()?;
                Some(*waiters.borrow_and_update())
            };
            tokio::select! {
                biased;
                // The sender is dropped only with this ticket.
                id = &mut self.granted => {
                    return Slot { queue: self.queue.clone(), id: id.unwrap_or_default() };
                }
                Some(waiters) = waiters => {
                    self.queue.update(|admission, _| admission.order.update(&mut self.place, waiters));
                }
            }
        }
    }

    /// Takes a slot now, whatever the limits say.
    pub(crate) fn force(mut self) -> Option<Slot> {
        self.queue.update(|admission, now| {
            if let Some((grant, id)) = admission.start_queued(&self.place, now) {
                let _ = grant.send(id);
            }
        });
        self.granted.try_recv().ok().map(|id| Slot { queue: self.queue.clone(), id })
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.queue.update(|admission, now| {
            admission.order.remove(&self.place);
            if let Ok(id) = self.granted.try_recv() {
                admission.end(id, now);
            }
        });
        self.queue.meter.count_wait(self.since.elapsed());
    }
}

/// Permission to have one request at the origin.
pub(crate) struct Slot {
    queue: Arc<Queue>,
    id: u64,
}

impl Slot {
    /// The request goes to the origin now, for so many keys.
    pub(crate) fn begin(&self, keys: usize) {
        self.queue.state.lock().admission.begin(self.id, keys, self.queue.created.elapsed());
    }

    pub(crate) fn note_outcome(&self, outcome: OriginOutcome) {
        let mut state = self.queue.state.lock();
        state.admission.note_outcome(self.id, outcome, self.queue.created.elapsed());
    }

    /// Gives the slot back, for a request that says nothing about the origin.
    pub(crate) fn cancel(&self) {
        self.queue.update(|admission, now| admission.end(self.id, now));
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.queue.update(|admission, now| admission.abandon(self.id, now));
    }
}
