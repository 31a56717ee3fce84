//! The callers who wait in a flight, and what the flight's task has told them.

pub(super) mod waiter;

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::runtime::{self, Handle};
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::event::Demand;
use super::runner::Runner;
use crate::coherence::{Coherence, EntryCopy, Freshness, Moment, Trust};
use crate::engine::compute::AnyJob;
use crate::engine::job::MarkedStale;
use crate::engine::outcome::SharedOutcome;
use crate::limit::{Kind, Need, Precedence, Priority, SlotSource};
use crate::stats::Raised;
use crate::store::{Target, Validity};

/// The waiters of one flight.
pub(super) struct Waiters {
    pub target: Arc<Target>,
    /// When the first caller arrived. It may have waited in other flights since.
    pub first_arrival: Instant,
    pub started: Moment,
    pub runner: Runner,
    /// The runtime of the flight's task.
    runtime: runtime::Id,
    /// The entry that the flight was started to replace.
    replaces: Option<Arc<EntryCopy>>,
    state: Mutex<State>,
    /// Notified when the task has news for the waiters.
    news: Notify,
    /// Notified when the waiters have changed anything that the task may wait for.
    requests: Notify,
    /// How many jobs wait, for the flight's place in the queue for slots.
    count: watch::Sender<usize>,
}

#[derive(Default)]
struct State {
    /// The jobs that have not been started, in the order in which they would be.
    jobs: BTreeMap<Place, QueuedJob>,
    arrivals: u64,
    progress: Progress,
    /// The job that the flight has started.
    holder: Option<HolderJob>,
    /// Under `shadow`, the compute that the holder's caller has yet to take.
    compute: Option<HandedCompute>,
    /// The holder's caller may have its streaming value, though the waiters may not yet.
    is_holder_released: bool,
    /// The last copy that the flight saw, which was too old to serve.
    stale: Option<Arc<EntryCopy>>,
    epoch: Option<Bytes>,
    /// The task should find out whether the lease is free.
    doubts_lease: bool,
    /// A waiter came too late to have the stream unless the store confirms it.
    needs_confirmation: bool,
}

/// A compute for its own caller to run. It returns whether its value is whole, and does not stream.
pub(crate) type HandedCompute = BoxFuture<'static, bool>;

/// What the waiters need to know of the flight's phase.
#[derive(Clone, Default)]
enum Progress {
    /// The flight only waits for the store, so `wait` does not run out.
    #[default]
    Asking,
    /// The flight waits for a compute or a slot.
    Blocked,
    /// The value is streaming. It is `None` if only the holder's caller may have it.
    Streaming(Option<Arc<EntryCopy>>),
    Ended(Option<SharedOutcome>),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Place {
    Caller {
        precedence: Precedence,
        arrival: u64,
    },
    /// The job that no caller waits for. It runs only if there is no other.
    Background,
}

struct QueuedJob {
    job: Arc<dyn AnyJob>,
    /// Where its caller waits.
    runtime: runtime::Id,
    /// Counts the caller among this process's waiters.
    _counted: Option<Raised>,
}

#[derive(Clone, Copy)]
struct HolderJob {
    /// `Background` once its caller has left.
    place: Place,
    began: Moment,
}

/// The job that a flight would start next.
pub(super) struct NextJob {
    pub demand: Demand,
    pub source: SlotSource,
}

impl Waiters {
    pub(super) fn new(
        target: &Arc<Target>,
        first_arrival: Instant,
        started: Moment,
        stale: Option<Arc<EntryCopy>>,
        replaces: Option<Arc<EntryCopy>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            target: target.clone(),
            first_arrival,
            started,
            runner: Runner::default(),
            runtime: Handle::current().id(),
            replaces,
            state: Mutex::new(State { stale, ..State::default() }),
            news: Notify::new(),
            requests: Notify::new(),
            count: watch::Sender::default(),
        })
    }

    pub(super) fn add_background_job(&self, job: Arc<dyn AnyJob>) {
        let queued = QueuedJob { job, runtime: self.runtime, _counted: None };
        self.state.lock().jobs.insert(Place::Background, queued);
    }

    /// Whether the entry that the flight replaces may still be served without waiting.
    pub(super) fn has_servable_entry(&self, marked_stale: MarkedStale) -> bool {
        let Some(copy) = &self.replaces else { return false };
        let now = Instant::now();
        !marked_stale.turns_down(copy, now) && copy.freshness(now) <= Freshness::Stale
    }

    /// Whether the flight can still have an answer for a caller who arrived at that moment. It cannot
    /// if its compute began before both the caller and an invalidation.
    pub(super) fn is_joinable(&self, coherence: &Coherence, arrived: Moment) -> bool {
        let state = self.state.lock();
        if let Progress::Streaming(Some(stream)) = &state.progress {
            return coherence.trust(stream, arrived) != Trust::Invalidated;
        }
        match state.holder {
            Some(HolderJob { began, .. }) if began.sequence < arrived.sequence => {
                coherence.log.since(began.sequence, &self.target, None) != Validity::Invalidated
            }
            _ => true,
        }
    }

    /// Has the task find out whether the lease is free, unless it knows.
    pub(super) fn doubt_lease(&self) {
        self.request(|state| state.doubts_lease = true);
    }

    fn request<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let changed = change(&mut state);
        self.publish_count(&state);
        drop(state);
        self.requests.notify_waiters();
        changed
    }

    fn publish_count(&self, state: &State) {
        let now = state.jobs.len();
        self.count.send_if_modified(|count| std::mem::replace(count, now) != now);
    }
}

/// The task's side.
impl Waiters {
    pub(super) fn next_job(&self) -> Option<NextJob> {
        let state = self.state.lock();
        let (place, queued) = state.jobs.first_key_value()?;
        let context = queued.job.context();
        let priority = match place {
            Place::Background => Priority::Refresh,
            Place::Caller { .. } => context.slot_source.priority(),
        };
        let demand = Demand { priority, timeouts: context.timeouts };
        Some(NextJob { demand, source: context.slot_source.clone() })
    }

    /// What the flight asks of the queue for slots.
    pub(super) fn need(&self, priority: Priority) -> Need {
        let first = self.state.lock().jobs.values().next().map(|queued| queued.job.clone());
        let kind = first.as_ref().map_or(Kind::Value, |job| job.kind());
        let route = first.map(|job| job.route(&self.target)).unwrap_or_default();
        Need { priority, kind, route, waiters: Some(self.count.subscribe()) }
    }

    /// Takes the first job that can run on a slot from `source`, and returns when its compute began.
    /// The job's caller need not be polled for the job to run.
    pub(super) fn take_job(
        &self,
        coherence: &Coherence,
        source: &SlotSource,
    ) -> Option<(Arc<dyn AnyJob>, Moment)> {
        let mut state = self.state.lock();
        if self.has_only_guests(&state) {
            return None;
        }
        let fits = |_: &Place, queued: &mut QueuedJob| queued.job.context().slot_source == *source;
        let (place, queued) = state.jobs.extract_if(.., fits).next()?;
        let began = coherence.log.now();
        state.holder = Some(HolderJob { place, began });
        Some((queued.job, began))
    }

    /// Whether callers wait, and all of them are on other runtimes than the flight. Nothing then keeps
    /// the flight's runtime from going idle with a caller's compute, which cannot be run again. So
    /// the flight ends, and those callers start one of their own.
    fn has_only_guests(&self, state: &State) -> bool {
        let callers = state.jobs.range(..Place::Background);
        let mut runtimes = callers.map(|(_, queued)| queued.runtime).peekable();
        runtimes.peek().is_some() && runtimes.all(|runtime| runtime != self.runtime)
    }

    /// Resolves at the next change by a waiter. It must be made before the state is looked at.
    pub(super) fn next_request(&self) -> impl Future<Output = ()> {
        self.requests.notified()
    }

    pub(super) async fn lease_is_doubted(&self) {
        self.until(|state| std::mem::take(&mut state.doubts_lease)).await;
    }

    pub(super) async fn confirmation_is_needed(&self) {
        self.until(|state| std::mem::take(&mut state.needs_confirmation)).await;
    }

    pub(super) async fn all_callers_have_left(&self) {
        self.until(|state| {
            let holder = state.holder.as_ref().map(|holder| &holder.place);
            let mut places = holder.into_iter().chain(state.jobs.keys());
            places.all(|place| *place == Place::Background)
        })
        .await;
    }

    async fn until(&self, holds: impl Fn(&mut State) -> bool) {
        loop {
            let changed = self.next_request();
            if holds(&mut self.state.lock()) {
                return;
            }
            changed.await;
        }
    }

    pub(super) fn set_stale(&self, copy: Option<Arc<EntryCopy>>) {
        // A copy may hold a user's value, whose destructor must not run under the lock.
        let replaced = std::mem::replace(&mut self.state.lock().stale, copy);
        drop(replaced);
    }

    pub(super) fn set_epoch(&self, epoch: Bytes) {
        self.state.lock().epoch = Some(epoch);
    }

    pub(super) fn set_blocked(&self, is_blocked: bool) {
        let mut state = self.state.lock();
        match state.progress {
            Progress::Asking if is_blocked => {
                state.progress = Progress::Blocked;
                self.news.notify_waiters();
            }
            Progress::Blocked if !is_blocked => state.progress = Progress::Asking,
            _ => {}
        }
    }

    pub(super) fn set_stream(&self, stream: Option<Arc<EntryCopy>>) {
        self.state.lock().progress = Progress::Streaming(stream);
        self.news.notify_waiters();
    }

    /// Has the holder's caller run the compute. If that caller has left, the compute is dropped.
    pub(super) fn hand_to_holder(&self, compute: HandedCompute) {
        let mut state = self.state.lock();
        if state.holder.is_some_and(|holder| holder.place != Place::Background) {
            state.compute = Some(compute);
            self.news.notify_waiters();
        }
    }

    pub(super) fn release_holder(&self) {
        self.state.lock().is_holder_released = true;
        self.news.notify_waiters();
    }

    /// Only the first call counts.
    pub(super) fn answer(&self, outcome: Option<SharedOutcome>) {
        let mut state = self.state.lock();
        if matches!(state.progress, Progress::Ended(_)) {
            return;
        }
        state.progress = Progress::Ended(outcome);
        // A job may hold a user's value, whose destructor must not run under the lock.
        let jobs = std::mem::take(&mut state.jobs);
        drop(state);
        drop(jobs);
        self.news.notify_waiters();
    }
}
