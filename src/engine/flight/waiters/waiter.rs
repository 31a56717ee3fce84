//! One caller's side of a flight.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, OptionFuture};
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep_until};

use super::{HandedCompute, Place, Progress, QueuedJob, State, Waiters};
use crate::coherence::{EntryCopy, Trust};
use crate::engine::compute::AnyJob;
use crate::engine::outcome::{Outcome, SharedOutcome};
use crate::stats::Level;

/// How a caller's wait has ended. `None` means that there is no outcome to tell.
pub(crate) enum Waited {
    /// The flight ran this caller's job. It has no outcome yet if the value is streaming.
    AsHolder(Option<SharedOutcome>),
    AsWaiter(Option<SharedOutcome>),
    /// The soft time-out has passed, and the flight has a stale copy.
    SoftTimedOut,
    TimedOut,
}

/// When a caller stops waiting.
#[derive(Clone, Copy)]
pub(crate) struct Deadlines {
    /// It does not apply to the holder, whose compute has its own time-out.
    pub hard: Instant,
    pub soft: Option<Instant>,
    /// How long the flight's task may go without running.
    pub stall: Duration,
}

impl Deadlines {
    fn next_after(&self, now: Instant) -> Option<Instant> {
        self.soft.into_iter().chain([self.hard]).filter(|deadline| *deadline > now).min()
    }
}

/// One caller's place in a flight. Dropping it takes the caller's job back.
pub(crate) struct Waiter {
    waiters: Arc<Waiters>,
    place: Place,
    /// How many callers were waiting in this process when this one came, itself included.
    pub waiting_in_process: usize,
}

impl Waiter {
    pub(in crate::engine::flight) fn join(waiters: &Arc<Waiters>, job: Arc<dyn AnyJob>) -> Self {
        let counted = job.context().counters.raise(Level::Waiters);
        let waiting_in_process = counted.level;
        let precedence = job.context().slot_source.precedence();
        let runtime = Handle::current().id();
        let place = waiters.request(|state| {
            state.arrivals += 1;
            let place = Place::Caller { precedence, arrival: state.arrivals };
            state.jobs.insert(place, QueuedJob { job, runtime, _counted: Some(counted) });
            place
        });
        Self { waiters: waiters.clone(), place, waiting_in_process }
    }

    pub(crate) fn stale(&self) -> Option<Arc<EntryCopy>> {
        self.waiters.state.lock().stale.clone()
    }

    /// The key's epoch from before the compute that the flight last ran or waited for.
    pub(crate) fn epoch(&self) -> Option<bytes::Bytes> {
        self.waiters.state.lock().epoch.clone()
    }

    pub(crate) fn flight_started(&self) -> Instant {
        self.waiters.started.at
    }

    pub(crate) fn has_started_flight(&self) -> bool {
        matches!(self.place, Place::Caller { arrival: 1, .. })
    }

    /// Returns the compute of this caller's job, if the flight has handed it over.
    pub(crate) fn take_compute(&self) -> Option<HandedCompute> {
        let mut state = self.waiters.state.lock();
        if self.is_holder(&state) { state.compute.take() } else { None }
    }

    /// Takes the job back, unless the flight has started it. Returns whether it did.
    pub(crate) fn leave(&self) -> bool {
        let mut state = self.waiters.state.lock();
        let queued = state.jobs.remove(&self.place);
        self.waiters.publish_count(&state);
        let is_holder = self.is_holder(&state);
        drop(state);
        if queued.is_some() {
            self.waiters.requests.notify_waiters();
        }
        !is_holder
    }

    /// Leaves the job in the flight as a refresh, so that the compute still runs without this caller.
    pub(crate) fn detach(self) {
        self.waiters.request(|state| {
            if state.holder.is_none()
                && !state.jobs.contains_key(&Place::Background)
                && let Some(QueuedJob { job, runtime, .. }) = state.jobs.remove(&self.place)
            {
                state.jobs.insert(Place::Background, QueuedJob { job, runtime, _counted: None });
            }
        });
    }

    /// `trust` says whether this waiter may have a streaming value. This is no `async fn`, whose future
    /// would hold each argument twice.
    pub(crate) fn wait(
        &self,
        deadlines: Deadlines,
        trust: impl Fn(&EntryCopy) -> Trust,
    ) -> impl Future<Output = Waited> {
        // A runtime that runs this caller runs its other tasks too.
        let mut stall_check: Option<BoxFuture<'_, ()>> = None;
        if self.waiters.runtime != Handle::current().id() {
            stall_check = Some(Box::pin(self.waiters.runner.stop_if_stalled(deadlines.stall)));
        }
        async move {
            loop {
                let news = self.waiters.news.notified();
                let next_deadline = {
                    let now = Instant::now();
                    if let Some(waited) = self.look(&deadlines, now, &trust) {
                        return waited;
                    }
                    deadlines.next_after(now)
                };
                tokio::select! {
                    biased;
                    () = news => {}
                    Some(()) = OptionFuture::from(stall_check.as_mut()) => stall_check = None,
                    Some(()) = OptionFuture::from(next_deadline.map(sleep_until)) => {}
                }
            }
        }
    }

    /// Returns `None` if the caller has to go on waiting.
    fn look(
        &self,
        deadlines: &Deadlines,
        now: Instant,
        trust: impl Fn(&EntryCopy) -> Trust,
    ) -> Option<Waited> {
        let mut state = self.waiters.state.lock();
        let is_holder = self.is_holder(&state);
        match state.progress.clone() {
            _ if is_holder && state.compute.is_some() => return Some(Waited::AsHolder(None)),
            Progress::Ended(outcome) if is_holder => return Some(Waited::AsHolder(outcome)),
            Progress::Ended(outcome) => return Some(Waited::AsWaiter(outcome)),
            Progress::Streaming(_) if is_holder => return Some(Waited::AsHolder(None)),
            _ if is_holder && state.is_holder_released => return Some(Waited::AsHolder(None)),
            Progress::Streaming(None) => return Some(Waited::AsWaiter(Some(Outcome::Unshareable))),
            Progress::Streaming(Some(stream)) => match trust(&stream) {
                Trust::Valid => return Some(Waited::AsWaiter(Some(Outcome::Value(stream)))),
                Trust::Invalidated => return Some(Waited::AsWaiter(None)),
                Trust::Unconfirmed => {
                    state.needs_confirmation = true;
                    self.waiters.requests.notify_waiters();
                }
            },
            Progress::Asking | Progress::Blocked => {}
        }
        let has_fallback = || state.stale.as_ref().is_some_and(|stale| stale.is_fallback());
        if deadlines.soft.is_some_and(|soft| now >= soft) && has_fallback() {
            return Some(Waited::SoftTimedOut);
        }
        let is_overdue = now >= deadlines.hard && matches!(state.progress, Progress::Blocked);
        drop(state);
        (is_overdue && self.leave()).then_some(Waited::TimedOut)
    }

    fn is_holder(&self, state: &State) -> bool {
        state.holder.is_some_and(|holder| holder.place == self.place)
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        if self.leave() {
            return;
        }
        // A compute holds the user's closure, whose destructor must not run under the lock.
        let untaken = self.waiters.request(|state| {
            if let Some(holder) = &mut state.holder {
                holder.place = Place::Background;
            }
            state.compute.take()
        });
        drop(untaken);
    }
}
