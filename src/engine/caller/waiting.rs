//! A caller's time in a flight: its deadlines, and what it makes of the flight's outcome.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{Either, ready};
use tokio::time::{Instant, timeout};

use super::{Caller, Fetched, Whose};
use crate::coherence::{CopyStatus, EntryCopy, Trust};
use crate::engine::flight::{Deadlines, STORE_ALLOWANCE, Waited, Waiter};
use crate::engine::job::{FetchError, Job, Source, Unstored};
use crate::engine::outcome::{Outcome, SharedOutcome};
use crate::engine::parts::Parts;
use crate::engine::permit::Alone;
use crate::stats::{Event, Timer};

/// A flight on another runtime counts as stalled after no less than this, however short `wait` is.
const SHORTEST_STALL: Duration = Duration::from_millis(100);

impl<J: Job> Caller<'_, J> {
    /// Waits in a flight. Returns `None` if the caller has to start again. Thousands may wait, so
    /// all that is not waiting is boxed.
    pub(super) async fn take_part(&mut self, waiter: Waiter) -> Option<Fetched<J>> {
        let Parts { config, .. } = &*self.engine.parts;
        let counters = &self.engine.counters;
        let began = Instant::now();
        let mut waited = self.wait(&waiter, self.job.context.timeouts.soft).await;
        self.has_waited = true;
        if matches!(waited, Waited::SoftTimedOut) {
            let fallback = self.fallback(waiter.stale(), FetchError::TimedOut, Whose::Others);
            if let Some(output) = Box::pin(fallback).await {
                waiter.detach();
                return Some(Ok(output));
            }
            waited = Box::pin(self.wait(&waiter, None)).await;
        }
        let was_admitted = waiter.waiting_in_process <= config.max_waiters;
        if was_admitted && !matches!(waited, Waited::AsHolder(_)) {
            counters.time(Timer::Wait, began.elapsed());
        }
        let stale = waiter.stale();
        self.awaited_epoch = waiter.epoch().map(Box::new);
        drop(waiter);
        Box::pin(self.after_flight(waited, stale, began.elapsed())).await
    }

    pub(super) fn wait(
        &self,
        waiter: &Waiter,
        soft_timeout: Option<Duration>,
    ) -> impl Future<Output = Waited> {
        let Parts { config, coherence, .. } = &*self.engine.parts;
        let arrived = self.arrived;
        let wait = self.job.context.timeouts.wait;
        let deadlines = Deadlines {
            hard: arrived.at + wait,
            // It counts from the flight's start, so later callers of a slow compute do not wait at all.
            soft: soft_timeout.map(|soft| waiter.flight_started().min(arrived.at) + soft),
            stall: (wait / 2).min(config.lease).max(SHORTEST_STALL),
        };
        // Flights that only ask the store do not let `wait` run out, but they cannot go on for ever.
        let is_going_round = self.has_waited && Instant::now() >= deadlines.hard + STORE_ALLOWANCE;
        let is_one_too_many = waiter.waiting_in_process > config.max_waiters;
        if (is_going_round || is_one_too_many) && waiter.leave() {
            return Either::Left(ready(Waited::TimedOut));
        }
        Either::Right(waiter.wait(deadlines, |stream| coherence.trust(stream, self.arrived)))
    }

    async fn after_flight(
        &mut self,
        waited: Waited,
        stale: Option<Arc<EntryCopy>>,
        time: Duration,
    ) -> Option<Fetched<J>> {
        let Parts { config, coherence, near, reader, .. } = &*self.engine.parts;
        let error = match waited {
            Waited::AsHolder(outcome) => return Some(self.finish_as_holder(outcome, stale).await),
            Waited::AsWaiter(outcome) => match outcome? {
                Outcome::Value(copy) => {
                    // A value that is only provisional is the best that a compute can give now.
                    let is_too_old = copy.marked_stale && self.rejected.is_too_old(&copy);
                    if is_too_old || coherence.trust(&copy, self.arrived) != Trust::Valid {
                        return None;
                    }
                    // The flight may hear of another process's value late, and gain waiters until then.
                    if copy.had_expired_by(self.arrived.at) {
                        return None;
                    }
                    return self.serve(&copy, Source::Flight).map(Ok);
                }
                Outcome::Failed(_, failure) => FetchError::HolderFailed(failure),
                Outcome::NotStorable | Outcome::Voided => return None,
                Outcome::Declined { .. } => {
                    self.setbacks += 1;
                    return None;
                }
                Outcome::Unshareable => {
                    let stale = stale.filter(|stale| !coherence.is_invalidated(stale));
                    let copy = near.unconfirmed_copy(&self.target.name).or(stale);
                    return Some(self.compute_alone(Alone::HitForPass, copy).await);
                }
            },
            Waited::TimedOut | Waited::SoftTimedOut => {
                // A queued flight hears of a fill only by message, which may have been lost.
                if time > config.poll
                    && let Some(copy) = reader.read_shared(&self.target).await.copy
                    && let Some(source) = self.servable(&copy, Source::Flight)
                {
                    return self.serve(&copy, source).map(Ok);
                }
                FetchError::Refused
            }
        };
        if let Some(output) = self.fallback(stale, error, Whose::Others).await {
            return Some(Ok(output));
        }
        if matches!(error, FetchError::Refused) && config.pass_after_wait {
            return Some(self.compute_alone(Alone::PassAfterWait, None).await);
        }
        Some(Err(error))
    }

    async fn finish_as_holder(
        &mut self,
        outcome: Option<SharedOutcome>,
        stale: Option<Arc<EntryCopy>>,
    ) -> Fetched<J> {
        let has_entry = matches!(outcome, Some(Outcome::Value(_)));
        let unstored = match outcome {
            Some(Outcome::Value(copy)) => {
                self.note_read(&copy);
                if copy.content.live_body.is_some() {
                    Some(Unstored::Oversize)
                } else if copy.status == CopyStatus::Refused {
                    Some(Unstored::Voided)
                } else {
                    None
                }
            }
            Some(Outcome::Failed(_, failure)) => {
                let error = FetchError::HolderFailed(failure);
                if let Some(output) = self.fallback(stale, error, Whose::Own).await {
                    return Ok(output);
                }
                Some(Unstored::Rejected)
            }
            Some(Outcome::Declined { .. }) => Some(Unstored::Rejected),
            Some(Outcome::Unshareable | Outcome::NotStorable | Outcome::Voided) => None,
            None => {
                // A flight that was stopped as stalled has left its compute running.
                let _ =
                    timeout(self.job.context.timeouts.compute, self.job.finished.notified()).await;
                None
            }
        };
        if !has_entry {
            self.note_absence(self.awaited_epoch.as_deref().cloned()).await;
        }
        self.finish(Event::Computed, unstored)
    }
}
