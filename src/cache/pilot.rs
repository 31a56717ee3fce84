//! The task behind a flight: it wins the lease, or waits for the process that did.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;
use tracing::Instrument;

use super::budget::{Slot, Ticket};
use super::engine::Engine;
use super::flight::{End, Flight, Need};
use super::holder::{self, Lease};
use super::lookup::Look;
use super::near::Note;
use super::snapshot::{Freshness, Snapshot};
use super::stats::Event;
use crate::store::{Attempt, Intent, Outcome, Watch};

/// After this many attempts that led nowhere, the waiters' `wait` applies.
const PATIENT_ATTEMPTS: u32 = 4;

pub(super) struct Pilot {
    engine: Arc<Engine>,
    flight: Arc<Flight>,
    look: Look,
    /// `None` until the store has said which record, if any, predates this flight.
    seen_outcome: Option<Bytes>,
    /// Another holder was seen, so what it leaves is meant for this flight.
    waited: bool,
    watch: Option<Watch>,
    ticket: Option<Ticket>,
    slot: Option<Slot>,
}

impl Pilot {
    pub(super) fn spawn(engine: Arc<Engine>, flight: Arc<Flight>, look: Look) {
        let span = tracing::debug_span!("flight", key = %flight.target.key.variant);
        let (seen_outcome, watch, ticket, slot) = (None, None, None, None);
        let mut pilot =
            Self { engine, flight, look, seen_outcome, waited: false, watch, ticket, slot };
        let flying = async move {
            let end = pilot.fly().await;
            pilot.flight.end(&pilot.engine.flights, end);
        };
        tokio::spawn(flying.instrument(span));
    }

    async fn fly(&mut self) -> End {
        let mut attempts = 0_u32;
        while let Some(need) = self.flight.need() {
            attempts = attempts.saturating_add(1);
            if attempts == PATIENT_ATTEMPTS {
                self.flight.block();
            }
            if self.slot.is_none() {
                self.slot = self.engine.budget.slot_at_once(need);
            }
            let closing = self.engine.shutdown.holds.is_closed();
            let intent = if self.slot.is_some() && !closing { Intent::Take } else { Intent::Ask };
            let seen = (self.look.seen.clone(), self.seen_outcome.clone().unwrap_or_default());
            let target = &self.flight.target;
            let attempt = Lease::try_take(&self.engine, target, intent, seen, self.waited);

            let end = match attempt.await {
                Ok(Ok(lease)) => return self.hold(Some(lease)).await,
                Ok(Err(Attempt::Changed)) => self.read_again().await,
                Ok(Err(Attempt::Ended { record, left })) => self.weigh_outcome(record, left),
                Ok(Err(Attempt::Busy { left })) => self.await_holder(left).await,
                Ok(Err(Attempt::Crowded)) => Some(End::Pass { marked: false }),
                _ if self.slot.is_none() => self.await_slot(need).await,
                _ => return self.compute_alone().await,
            };
            if let Some(end) = end {
                return end;
            }
        }
        End::LookAgain
    }

    async fn hold(&mut self, lease: Option<Lease>) -> End {
        if self.waited && lease.is_some() {
            self.engine.counters.count(Event::Takeover);
        }
        (self.watch, self.ticket) = (None, None);
        // The origin must not be asked to confirm a copy that an invalidation has just ended.
        let copy = self.look.copy.take().filter(|copy| {
            !copy.is_invalidated(&self.engine.stamps)
                && (copy.local || lease.as_ref().is_none_or(|lease| lease.continues(copy)))
        });
        holder::hold(&self.engine, &self.flight, lease, self.slot.take(), copy).await
    }

    /// Without a lease, one compute for each process is the best there is.
    async fn compute_alone(&mut self) -> End {
        let own = self.engine.own_copy(&self.flight.target).filter(|own| {
            own.freshness(Instant::now()) == Freshness::Fresh
                && self.look.copy.as_ref().is_none_or(|known| !known.is_same_fill(own))
                && (own.local || !self.look.answered)
        });
        match own {
            Some(just_computed) => End::Value(just_computed),
            None => self.hold(None).await,
        }
    }

    async fn read_again(&mut self) -> Option<End> {
        let look = self.engine.read(&self.flight.target).await;
        if !look.answered || look.seen == self.look.seen {
            return None;
        }
        self.flight.set_copy(look.copy.clone());
        let known = std::mem::replace(&mut self.look, look).copy;
        // This process's own copy is no news, though the store has another under the key.
        let is_news = |copy: &&Arc<Snapshot>| known.is_none_or(|known| !known.is_same_fill(copy));
        let copy = self.look.copy.as_ref().filter(is_news)?;
        // What the flight waited for is its answer, even if the lifetime was shorter than a poll.
        let awaited =
            self.waited && !copy.marked_stale && copy.value.entry.head.lifetime.is_shareable();
        (awaited || copy.freshness(Instant::now()) <= Freshness::Stale)
            .then(|| End::Value(copy.clone()))
    }

    /// A record from before the flight binds it only while the record's own time runs.
    fn weigh_outcome(&mut self, record: Bytes, left: Duration) -> Option<End> {
        let is_news = self.seen_outcome.replace(record.clone()).is_some();
        let (outcome, linger) = Outcome::decode(&record)?;
        let Engine { near, limits, .. } = &*self.engine;
        let (variant, binding) = (self.flight.target.key.variant, left.saturating_sub(linger));
        let has_fallback = (self.look.copy.as_ref())
            .is_some_and(|copy| copy.freshness(Instant::now()) <= Freshness::Fallback);
        match outcome {
            Outcome::Unshareable if is_news || !binding.is_zero() => {
                near.note(variant, Note::Pass, binding.min(limits.trust()));
                Some(End::Pass { marked: true })
            }
            Outcome::Failed(failure) if is_news || (has_fallback && !binding.is_zero()) => {
                near.note(variant, Note::BackOff, binding.min(limits.retry_after));
                Some(End::Failed(failure))
            }
            Outcome::Declined if is_news => Some(End::Declined),
            _ => None,
        }
    }

    async fn await_holder(&mut self, lease_left: Duration) -> Option<End> {
        (self.waited, self.slot, self.ticket) = (true, None, None);
        self.seen_outcome.get_or_insert_default();
        let heard = self.news(self.engine.limits.poll, lease_left).await;
        if heard { self.read_again().await } else { None }
    }

    /// The lease stays free meanwhile, for any process that gets a slot sooner.
    async fn await_slot(&mut self, need: Need) -> Option<End> {
        let mut ticket = (self.ticket.take().filter(|ticket| ticket.rank() == need.rank()))
            .unwrap_or_else(|| self.engine.budget.queue(need.rank()));
        self.seen_outcome.get_or_insert_default();
        let interruption = async {
            self.engine.budget.congestion().await;
            // Thousands of keys may be queued, so each polls only a few times within `wait`.
            let poll = self.engine.limits.poll.max(self.engine.limits.wait / 8);
            self.news(poll, Duration::MAX).await
        };
        tokio::select! {
            biased;
            slot = ticket.slot() => self.slot = slot,
            _ = interruption => self.ticket = Some(ticket),
        }
        None
    }

    /// Waits for a message about the key (`true`), the next poll, or a change among the seats.
    async fn news(&mut self, poll: Duration, at_most: Duration) -> bool {
        self.flight.block();
        let key = &self.flight.target.key;
        let watch = self.watch.get_or_insert_with(|| self.engine.store.hub().watch(key.lease()));
        tokio::select! {
            biased;
            heard = watch.message_or_poll(poll, at_most) => heard,
            () = self.flight.nudge.notified() => false,
        }
    }
}

impl Drop for Pilot {
    /// Frees the waiters if the task was dropped with its runtime.
    fn drop(&mut self) {
        self.flight.end(&self.engine.flights, End::LookAgain);
    }
}
