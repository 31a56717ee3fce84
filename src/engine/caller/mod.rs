//! The driver: takes one caller's job from the near cache to the store to a flight, until the job
//! has its output.

mod nested;
mod shadow;
#[cfg(test)]
mod tests;
mod waiting;

use std::panic::resume_unwind;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use tokio::time::Instant;
use tracing::instrument::WithSubscriber;
use tracing::{Instrument, Level, Span};

use super::compute::{AnyJob, JobContext, SharedJob};
use super::flight::{Miss, Waiter};
use super::handle::Engine;
use super::job::{FetchError, Job, MarkedStale, Output, Read, Selector, Source, Unstored};
use super::markers::Marker;
use super::nesting::RunningCompute;
use super::outcome::Outcome;
use super::parts::Parts;
use super::permit::{Alone, Permit};
use super::reads::ReadResult;
use super::rejected::Rejected;
use crate::coherence::{EntryCopy, Freshness, Moment};
use crate::config::Timeouts;
use crate::limit::{OriginOutcome, Slot};
use crate::stats::Event;
use crate::store::Target;

/// An origin that keeps changing its `Vary` could lead a caller round in circles.
pub(super) const MAX_REDIRECTS: u8 = 4;

/// After this many computes that were of no use to a caller, the caller runs its own.
const MAX_SETBACKS: u8 = 2;

pub(crate) struct Caller<'a, J: Job> {
    engine: &'a Engine,
    job: Arc<SharedJob<J>>,
    target: Arc<Target>,
    arrived: Moment,
    /// The key's epoch from before the last compute that this caller waited for. The box keeps waiters small.
    awaited_epoch: Option<Box<Bytes>>,
    /// The copy to serve is from the [memo](super::memo).
    has_recalled: bool,
    rejected: Rejected,
    has_waited: bool,
    redirects: u8,
    setbacks: u8,
}

/// What a caller does next.
pub(crate) enum Step {
    LookUp,
    Serve(Arc<EntryCopy>, Source),
    Wait(Waiter),
    /// The caller computes for itself, and may revalidate the copy.
    Compute(Alone, Option<Arc<EntryCopy>>),
    Fail(FetchError),
}

impl Step {
    pub(crate) fn servable_copy(&self) -> Option<&EntryCopy> {
        match self {
            Self::Serve(copy, _) => Some(copy),
            _ => None,
        }
    }
}

/// Whose compute a stale copy stands in for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Whose {
    Own,
    Others,
}

pub(super) type Fetched<J> = Result<<J as Job>::Output, FetchError>;

impl<'a, J: Job> Caller<'a, J> {
    pub(crate) fn new(
        engine: &'a Engine,
        target: Arc<Target>,
        job: J,
        mut timeouts: Timeouts,
    ) -> Box<Self> {
        if engine.config.shadow {
            timeouts.wait = Duration::ZERO;
        }
        let context = engine.context(&job, RunningCompute::current(), timeouts, Span::current());
        let mut marked_stale = engine.marked_stale();
        if let Some(parent) = &context.parent {
            parent.begin_read(&engine.parts);
            // Built from a stale input, the parent's result would only have to be refreshed again.
            if parent.is_refresh {
                marked_stale = MarkedStale::Fallback;
            }
        }
        if job.is_refresh() {
            marked_stale = MarkedStale::Refused;
        }
        Box::new(Self {
            engine,
            job: SharedJob::new(job, context),
            target,
            arrived: engine.parts.coherence.log.now(),
            awaited_epoch: None,
            has_recalled: false,
            rejected: Rejected::new(marked_stale),
            has_waited: false,
            redirects: 0,
            setbacks: 0,
        })
    }

    pub(super) fn fetch(self: Box<Self>) -> impl Future<Output = Fetched<J>> {
        self.resume(Step::LookUp)
    }

    /// Looks at the near cache and the store, and joins the key's flight if neither has the value.
    pub(crate) async fn next_step(&mut self) -> Step {
        let Parts { config, near, reader, markers, .. } = &*self.engine.parts;
        let flights = &self.engine.flights;
        let variant = self.target.key.variant;
        let parent = self.job.context.parent.clone();
        let parent = parent.as_deref();
        if !config.enabled {
            return Step::Compute(Alone::Disabled, None);
        }
        if parent.is_some_and(|parent| parent.computes(self.engine.parts.id(), variant)) {
            return Step::Fail(FetchError::Cycle);
        }
        if self.setbacks >= MAX_SETBACKS || self.redirects > MAX_REDIRECTS {
            return Step::Compute(Alone::NoProgress, None);
        }
        if let Some(copy) = self.engine.trusted_copy(&self.target, parent).await
            && let Some(source) = self.servable(&copy, Source::Near)
        {
            return Step::Serve(copy, source);
        }
        if let Some(copy) = parent.and_then(|parent| self.recall(parent)) {
            self.has_recalled = true;
            return Step::Serve(copy, Source::Flight);
        }
        if markers.get(variant) == Some(Marker::HitForPass) {
            return Step::Compute(Alone::HitForPass, near.unconfirmed_copy(&self.target.name));
        }
        let computes_alone = self.job.job.lock().computes_alone(&self.target);
        let marked_stale = self.rejected.marked_stale;
        if !computes_alone
            && let Some(waiter) =
                flights.join(&self.target, self.arrived, marked_stale, self.job.clone())
        {
            return Step::Wait(waiter);
        }

        let is_explained = tracing::enabled!(Level::DEBUG);
        let held = if is_explained { near.any_copy(&self.target.name) } else { None };
        let mut read = reader.read_shared(&self.target).await;
        let source = if self.has_waited { Source::Flight } else { Source::Store };
        if let Some(copy) = &read.copy
            && let Some(source) = self.servable(copy, source)
        {
            return Step::Serve(copy.clone(), source);
        }
        if computes_alone {
            return Step::Compute(Alone::HitForPass, read.copy);
        }
        let explanation = is_explained.then(|| self.explain_miss(read.clone(), held));
        read.invalid = None;
        let turned_down = read.copy.clone();
        read.copy.take_if(|copy| !self.rejected.allows_as_fallback(copy));
        let miss = Miss { read, turned_down };
        let waiter = flights.join_or_start(&self.target, self.arrived, miss, self.job.clone());
        if let Some(explanation) = explanation.filter(|_| waiter.has_started_flight()) {
            tokio::spawn(explanation.in_current_span().with_current_subscriber());
        }
        Step::Wait(waiter)
    }

    /// The future logs why the read was a miss. It may ask the store, so the caller does not await it.
    fn explain_miss(
        &self,
        read: ReadResult,
        held: Option<Arc<EntryCopy>>,
    ) -> BoxFuture<'static, ()> {
        let parts = self.engine.parts.clone();
        let target = self.target.clone();
        let route = self.job.route(&target);
        let is_unreadable =
            read.copy.as_ref().is_some_and(|copy| self.rejected.is_unreadable(copy));
        let selector = if is_unreadable {
            Some(Selector::Shape)
        } else {
            self.job.job.lock().selector(&target)
        };
        Box::pin(async move { parts.log_miss(&target, &route, read, held, selector).await })
    }

    /// Takes that step, and further ones until the job has its output.
    pub(crate) async fn resume(mut self: Box<Self>, mut step: Step) -> Fetched<J> {
        if self.engine.config.shadow {
            return Box::pin(self.shadow(step)).await;
        }
        let error = loop {
            let fetched = match step {
                Step::LookUp => {
                    self.has_recalled = false;
                    step = Box::pin(self.next_step()).await;
                    continue;
                }
                Step::Serve(copy, source) => match self.serve(&copy, source) {
                    Some(output) => {
                        self.follow_up(&copy, source);
                        return Ok(output);
                    }
                    None => None,
                },
                Step::Wait(waiter) => self.take_part(waiter).await,
                Step::Compute(why, copy) => Some(Box::pin(self.compute_alone(why, copy)).await),
                Step::Fail(error) => Some(Err(error)),
            };
            match fetched {
                Some(Ok(output)) => return Ok(output),
                Some(Err(error)) => break error,
                None => step = Step::LookUp,
            }
        };
        if !matches!(error, FetchError::Cycle) {
            Box::pin(self.note_absence(self.awaited_epoch.as_deref().cloned())).await;
        }
        self.note_own_inputs();
        match error {
            FetchError::HolderFailed(_) => self.engine.counters.count(Event::Collapsed),
            FetchError::Refused => self.engine.counters.count_refusal(),
            FetchError::Cycle => self.engine.counters.count(Event::Refused),
            FetchError::TimedOut => {}
        }
        Err(error)
    }

    /// Gives the job of a caller who has had a hit to a refresh or a check, if one is due.
    fn follow_up(self, copy: &Arc<EntryCopy>, source: Source) {
        if source == Source::Flight {
            return;
        }
        // A flight that this caller has just left may still hold the job for a moment.
        let Some(shared) = Arc::into_inner(self.job) else { return };
        let job = shared.job.into_inner();
        let now = Instant::now();
        if job.needs_refresh(copy, now) {
            self.engine.refresh(copy, shared.context.timeouts, || job);
        } else if self.engine.wants_check(copy, now, || job.draw_for_check())
            && !job.computes_alone(&copy.target)
        {
            self.engine.check(copy, shared.context.timeouts, || job);
        }
    }

    /// Runs the job for this caller alone, in the caller's task. It may revalidate `copy`.
    async fn compute_alone(&mut self, why: Alone, copy: Option<Arc<EntryCopy>>) -> Fetched<J> {
        let Parts { store, markers, .. } = &*self.engine.parts;
        let counters = &self.engine.counters;
        let key = self.target.key.clone();
        if why != Alone::Disabled {
            self.note_absence(None).await;
        }
        let slot = match self.admit_alone().await {
            Ok(slot) => slot,
            Err(error) => return self.fallback(copy, error, Whose::Others).await.ok_or(error),
        };
        let output =
            self.job.clone().run(self.target.clone(), copy.clone(), Permit::Alone(why)).await;
        if let Some(slot) = slot {
            match &output {
                _ if self.job.context.findings().is_taken_over() => slot.cancel(),
                Output::Ended(outcome) => slot.note_outcome(outcome.at_origin()),
                Output::Streaming(_) => slot.note_outcome(OriginOutcome::Value),
            }
        }
        if why == Alone::Disabled {
            return self.finish(Event::BypassDisabled, None);
        }
        match output {
            Output::Ended(Outcome::Failed(kind, failure)) => {
                counters.count_failure(kind, failure.status, key.variant);
                let error = FetchError::HolderFailed(failure);
                if let Some(output) = self.fallback(copy, error, Whose::Own).await {
                    return Ok(output);
                }
            }
            // The answers can be shared again, so hit-for-pass ends early.
            Output::Ended(Outcome::Value(draft))
                if draft.lifetime.is_shareable() && self.setbacks == 0 =>
            {
                markers.remove(key.variant);
                let store = store.clone();
                tokio::spawn(async move { store.clear_outcome(key).await });
            }
            _ => {}
        }
        self.finish(Event::BypassUnshareable, None)
    }

    /// A key of a batch runs on the batch's slot.
    async fn admit_alone(&self) -> Result<Option<Slot>, FetchError> {
        let JobContext { slot_source, timeouts, .. } = &self.job.context;
        if !self.engine.counts_all_requests() || slot_source.batch.is_some() {
            return Ok(None);
        }
        let route = self.job.route(&self.target);
        self.engine.admit_read(J::KIND, route, self.arrived.at + timeouts.wait).await
    }

    /// Returns what this caller's own compute left, or raises its panic again.
    fn finish(&self, event: Event, unstored: Option<Unstored>) -> Fetched<J> {
        if !self.job.context.findings().is_taken_over() {
            self.engine.counters.count(event);
        }
        self.own_output(unstored)
    }

    /// Like [`finish`](Self::finish), for a caller who has been counted.
    fn own_output(&self, unstored: Option<Unstored>) -> Fetched<J> {
        self.note_own_inputs();
        let computed = *self.job.computed.lock().take().ok_or(FetchError::TimedOut)?;
        let computed = computed.unwrap_or_else(|panic| resume_unwind(panic));
        Ok(self.job.job.lock().finish(computed, unstored))
    }

    /// Answers from a stale copy in place of a failure. `stale` may be from long before this caller
    /// arrived, so it is checked again.
    async fn fallback(
        &mut self,
        stale: Option<Arc<EntryCopy>>,
        cause: FetchError,
        whose: Whose,
    ) -> Option<J::Output> {
        let stale = stale.filter(|stale| stale.is_fallback())?;
        let copy = self.check_again(stale).await?;
        if !copy.is_fallback() || !self.rejected.allows_as_fallback(&copy) {
            return None;
        }
        let mut output = self.serve(&copy, Source::Fallback)?;
        let own = self.job.computed.lock().take_if(|_| whose == Whose::Own);
        self.job.job.lock().note_fallback(&mut output, cause, own.and_then(|own| own.ok()));
        Some(output)
    }

    /// Returns the present copy of the entry. Without the store, `stale` does unless it is known to
    /// be invalidated.
    async fn check_again(&self, stale: Arc<EntryCopy>) -> Option<Arc<EntryCopy>> {
        let Parts { coherence, near, reader, .. } = &*self.engine.parts;
        if let Some(copy) = near.valid_copy(&stale.target.name, Instant::now()) {
            return Some(copy);
        }
        let read = reader.read_shared(&stale.target).await;
        if read.copy.is_some() || read.answered {
            return read.copy;
        }
        coherence.while_offline(&stale)
    }

    /// If the copy may be served without waiting for a compute, returns as what.
    fn servable(&mut self, copy: &EntryCopy, source: Source) -> Option<Source> {
        let freshness = copy.freshness(Instant::now());
        if freshness == Freshness::Expired || self.rejected.is_unreadable(copy) {
            return None;
        }
        // A Vary index holds nothing that could be out of date.
        let is_index = self.job.job.lock().only_redirects(copy);
        let mut is_too_old = || match source {
            // The store may have replaced a near copy, which is then not one of its older entries.
            Source::Near => self.rejected.marked_stale.turns_down(copy, Instant::now()),
            _ => self.rejected.is_too_old(copy),
        };
        if is_index || (freshness <= Freshness::Stale && !is_too_old()) {
            return Some(source);
        }
        let is_backing_off =
            self.engine.parts.markers.get(copy.target.key.variant) == Some(Marker::BackOff);
        (is_backing_off && self.rejected.allows_as_fallback(copy)).then_some(Source::Fallback)
    }

    /// Has the job read the copy. If that gives no output, notes where to go on.
    fn serve(&mut self, copy: &Arc<EntryCopy>, source: Source) -> Option<J::Output> {
        let read = self.job.job.lock().read(copy, source);
        match read {
            Read::Output(output) => {
                self.engine.count_hit(copy, source, Instant::now());
                self.note_read(copy);
                return Some(output);
            }
            Read::Redirect(target) => {
                self.engine.note_use(copy);
                self.target = target;
                self.redirects += 1;
            }
            Read::Unreadable => {
                // The first such entry counts as absent, so that one compute replaces it.
                if self.rejected.has_unreadable() {
                    self.setbacks += 1;
                }
                self.rejected.set_unreadable(copy);
            }
        }
        None
    }
}
