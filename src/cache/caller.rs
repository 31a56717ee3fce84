//! One caller's way through the engine. Both doors, the layer and `get_or_compute`, use it.

use std::sync::Arc;

use tokio::sync::OwnedSemaphorePermit;
use tokio::time::Instant;
use tracing::Instrument;

use super::engine::Engine;
use super::flight::{End, Seat, Wake};
use super::name::Target;
use super::near::Note;
use super::permit::{Permit, is_computing, parents_slot};
use super::snapshot::{Freshness, Snapshot};
use super::stamps::Moment;
use super::stats::{Event, Level, Timer};
use crate::store::Failure;

/// Flights that end with nothing for a caller do not use up its `wait` before this many.
const PATIENT_FLIGHTS: u32 = 4;

/// Where a copy came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Near,
    Store,
    /// From a compute that the caller waited for.
    Flight,
    /// In place of a failure or of a wait that ran out.
    Fallback,
}

impl Source {
    pub(crate) fn event(self, copy: &Snapshot, now: Instant) -> Event {
        match self {
            Self::Flight => Event::Collapsed,
            _ if copy.freshness(now) != Freshness::Fresh => Event::Stale,
            Self::Near => Event::NearHit,
            Self::Store | Self::Fallback => Event::Hit,
        }
    }
}

/// What a caller is to do next.
pub(crate) enum Turn {
    Serve(Arc<Snapshot>, Source),
    Compute(Permit),
    /// Run its own, and share nothing. It may revalidate `copy`.
    Pass {
        marked: bool,
        copy: Option<Arc<Snapshot>>,
    },
    Failed(Failure),
    Refused,
    Cycle,
}

pub(crate) struct Caller {
    engine: Arc<Engine>,
    arrived: Moment,
    /// Kept for as long as this caller's own compute may run on it.
    loan: Option<OwnedSemaphorePermit>,
    flights: u32,
    /// Computes that ended with nothing that this caller could use, through no fault of theirs.
    setbacks: u8,
    unreadable: Option<Arc<Snapshot>>,
}

impl Caller {
    pub(crate) fn new(engine: Arc<Engine>) -> Self {
        Self {
            arrived: engine.stamps.now(),
            engine,
            loan: None,
            flights: 0,
            setbacks: 0,
            unreadable: None,
        }
    }

    /// From now on this copy counts as absent, so one protected compute replaces it.
    pub(crate) fn reject(&mut self, copy: Arc<Snapshot>) {
        self.setbacks += u8::from(self.unreadable.replace(copy).is_some());
    }

    /// Gives a copy that may be served, if there is one, and never waits for a compute.
    pub(crate) async fn peek(&self, target: &Arc<Target>) -> Option<(Arc<Snapshot>, Source)> {
        match self.near_answer(target) {
            Some(answer) => Some(answer),
            None => self.answer_from(self.engine.look_up(target).await.copy?, Source::Store),
        }
    }

    pub(crate) async fn next(&mut self, target: &Arc<Target>) -> Turn {
        if is_computing(&self.engine, target.key.variant) {
            return Turn::Cycle;
        }
        loop {
            if self.setbacks >= 2 {
                return Turn::Pass { marked: false, copy: None };
            }
            let seat = match self.board(target).await {
                Ok(seat) => seat,
                Err(turn) => return turn,
            };
            let wake = self.wait(&seat).await;
            let copy = seat.flight.copy();
            drop(seat);
            let otherwise = match wake {
                Wake::Permit(permit) => return Turn::Compute(permit),
                Wake::Ended(End::Value(copy)) if !self.can_read(&copy) => {
                    self.setbacks += 1;
                    continue;
                }
                Wake::Ended(End::Value(copy)) if copy.admits(self.arrived, &self.engine.stamps) => {
                    return Turn::Serve(copy, Source::Flight);
                }
                Wake::Ended(End::Value(_) | End::LookAgain) => continue,
                Wake::Ended(End::Declined) => {
                    self.setbacks += 1;
                    continue;
                }
                Wake::Ended(End::Pass { marked }) => return self.pass(target, marked, copy),
                Wake::Ended(End::Failed(failure)) => Turn::Failed(failure),
                Wake::TimedOut if self.engine.limits.pass_after_wait => {
                    Turn::Pass { marked: false, copy: None }
                }
                Wake::TimedOut => Turn::Refused,
            };
            let fallback = self.fallback(copy).await;
            return fallback.map_or(otherwise, |copy| Turn::Serve(copy, Source::Fallback));
        }
    }

    /// Gives a copy that may stand in for a failure. `held` may be from long before this caller
    /// arrived, so it only says that looking is worthwhile.
    pub(crate) async fn fallback(&self, held: Option<Arc<Snapshot>>) -> Option<Arc<Snapshot>> {
        let usable = |copy: &Arc<Snapshot>| {
            self.can_read(copy) && copy.freshness(Instant::now()) <= Freshness::Fallback
        };
        let held = held.filter(usable)?;
        if let Some(copy) = self.engine.trusted_copy(&held.target.name, Instant::now()) {
            return Some(copy).filter(usable);
        }
        let look = self.engine.look_up(&held.target).await;
        let unchecked =
            (!look.answered && !held.is_invalidated(&self.engine.stamps)).then_some(held);
        look.copy.or(unchecked).filter(usable)
    }

    /// Takes a seat, unless there is no need to.
    async fn board(&self, target: &Arc<Target>) -> Result<Seat, Turn> {
        let engine = &self.engine;
        if let Some((copy, source)) = self.near_answer(target) {
            return Err(Turn::Serve(copy, source));
        }
        if engine.near.has_note(target.key.variant, Note::Pass) {
            return Err(self.pass(target, true, None));
        }
        if let Some(seat) = engine.join_waiters(target) {
            return Ok(seat);
        }
        let mut look = engine.look_up(target).await;
        let source = if self.flights == 0 { Source::Store } else { Source::Flight };
        if let Some((copy, source)) =
            look.copy.clone().and_then(|copy| self.answer_from(copy, source))
        {
            return Err(Turn::Serve(copy, source));
        }
        look.copy.take_if(|copy| !self.can_read(copy));
        Ok(engine.join_or_start(target, look))
    }

    async fn wait(&mut self, seat: &Seat) -> Wake {
        let Engine { counters, limits, .. } = &*self.engine;
        let (began, deadline) = (Instant::now(), self.arrived.at + limits.wait);
        self.flights += 1;
        let waiting = counters.raise(Level::Waiters);
        if waiting.level > limits.max_waiters
            || (self.flights > PATIENT_FLIGHTS && began >= deadline)
        {
            return Wake::TimedOut;
        }
        let wake = match parents_slot(&self.engine) {
            Some(slot) => Box::pin(seat.wait_borrowing(deadline, slot, &mut self.loan)).await,
            None => seat.wait(deadline).await,
        };
        if !matches!(wake, Wake::Permit(_)) {
            counters.time(Timer::Wait, began.elapsed());
        }
        wake
    }

    fn near_answer(&self, target: &Target) -> Option<(Arc<Snapshot>, Source)> {
        self.answer_from(self.engine.trusted_copy(&target.name, Instant::now())?, Source::Near)
    }

    fn answer_from(&self, copy: Arc<Snapshot>, source: Source) -> Option<(Arc<Snapshot>, Source)> {
        let backing_off = || self.engine.near.has_note(copy.target.key.variant, Note::BackOff);
        match copy.freshness(Instant::now()) {
            _ if !self.can_read(&copy) => None,
            Freshness::Fresh | Freshness::Stale => Some((copy, source)),
            Freshness::Fallback if backing_off() => Some((copy, Source::Fallback)),
            Freshness::Fallback | Freshness::Spent => None,
        }
    }

    fn pass(&self, target: &Target, marked: bool, seen: Option<Arc<Snapshot>>) -> Turn {
        let copy = self.engine.near.get(&target.name).or(seen);
        Turn::Pass { marked, copy: copy.filter(|copy| !copy.is_invalidated(&self.engine.stamps)) }
    }

    fn can_read(&self, copy: &Snapshot) -> bool {
        self.unreadable.as_ref().is_none_or(|unreadable| !unreadable.is_same_fill(copy))
    }
}

impl Engine {
    /// Refreshes `copy` in the background, unless that is under way or has just failed. `prepare`
    /// runs only if it is not, and gives what to do with the permit if this process wins it.
    pub(crate) fn refresh<F>(self: &Arc<Self>, copy: &Arc<Snapshot>, prepare: impl FnOnce() -> F)
    where
        F: FnOnce(Permit) + Send + 'static,
    {
        if self.near.has_note(copy.target.key.variant, Note::BackOff)
            || !self.budget.has_room_for_refresh()
        {
            return;
        }
        let Some(seat) = self.start_unless_flying(copy) else { return };
        let span =
            tracing::info_span!(parent: None, "refresh", namespace = self.namespace.as_str());
        span.follows_from(tracing::Span::current());
        let (compute, deadline) =
            (prepare(), Instant::now() + self.limits.wait.max(self.limits.lease));
        let waiting = async move {
            if let Wake::Permit(permit) = seat.wait(deadline).await {
                compute(permit);
            }
        };
        tokio::spawn(waiting.instrument(span));
    }
}
