//! A flight's decisions. Events and the time go in, and the next [`Phase`] and actions come out.
//! Nothing here awaits, locks, reads a clock or asks the store.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use super::event::{Action, Demand, Event, Finding, Reply};
use super::phase::{Phase, ReadCause};
use crate::config::Config;
use crate::engine::markers::Marker;
use crate::engine::outcome::Outcome;
use crate::engine::permit::{NoLease, Permit};
use crate::limit::Priority;
use crate::store::{OutcomeRecord, Validity, epoch_validity};

/// A slow store must not fail a request, so `wait` does not cover calls to the store. But calls that
/// have led nowhere for this long count as waiting, or they could go on for ever.
pub(crate) const STORE_ALLOWANCE: Duration = Duration::from_secs(2);

/// Once this many computes in a row were voided and left no value, waiting for more may be in vain.
const MAX_VOIDED: u8 = 2;

/// How often the acquire script may report a new entry that a read then does not find.
const MAX_CONTRADICTIONS: u8 = 3;
const CONTRADICTION_PAUSE: Duration = Duration::from_millis(20);

/// The longest pause between calls to a silent store.
const SILENCE_PAUSE: Duration = Duration::from_millis(50);

/// While messages work, a waiting flight asks the store this many times less often than `poll`.
const SLOW_POLL_FACTOR: u32 = 40;

pub(super) struct Flight {
    phase: Phase,
    slot: SlotState,
    demand: Option<Demand>,
    seen: Seen,
    config: Config,
    /// A refresh has no caller whose `wait` could run out, so it gives up at this time.
    refresh_deadline: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum SlotState {
    None,
    Requested,
    /// Requested, behind computes that have to end first.
    InLongQueue,
    Held,
}

/// What the store's replies have told the flight so far.
#[derive(Default)]
struct Seen {
    /// When the flight first and last asked for the lease.
    attempts: Option<Attempts>,
    /// The latest outcome record, which is empty if there was none. `None` before the first reply.
    outcome: Option<Bytes>,
    /// The lease of the process that the flight waits for.
    holder: Option<OtherHolder>,
    /// How many computes in a row were voided.
    voided: u8,
    /// The key's values cannot be stored, so there is no fill to wait for.
    is_not_storable: bool,
    contradictions: u8,
    silent_since: Option<Instant>,
}

#[derive(Clone, Copy)]
struct Attempts {
    first: Instant,
    last: Instant,
}

struct OtherHolder {
    epoch: Bytes,
    lease_end: Instant,
}

type Actions<V> = Vec<Action<V>>;

impl Flight {
    pub(super) fn new(config: &Config, demand: Demand, now: Instant) -> Self {
        Self {
            phase: Phase::Queued,
            slot: SlotState::Requested,
            demand: Some(demand),
            seen: Seen::default(),
            config: config.clone(),
            refresh_deadline: now + config.wait.max(config.lease),
        }
    }

    pub(super) fn phase(&self) -> Phase {
        self.phase
    }

    pub(super) fn demand(&self) -> Option<Demand> {
        self.demand
    }

    pub(super) fn has_slot(&self) -> bool {
        self.slot == SlotState::Held
    }

    pub(super) fn is_in_long_queue(&self) -> bool {
        self.slot == SlotState::InLongQueue
    }

    pub(super) fn has_seen_holder(&self) -> bool {
        self.seen.holder.is_some()
    }

    pub(super) fn seen_outcome(&self) -> Bytes {
        self.seen.outcome.clone().unwrap_or_default()
    }

    /// When the flight needs [`Event::Deadline`].
    pub(super) fn deadline(&self) -> Option<Instant> {
        let give_up = (self.is_idle() && self.is_refresh()).then_some(self.refresh_deadline);
        self.phase.deadline().into_iter().chain(give_up).min()
    }

    /// Whether the waiters' `wait` can run out now. It can while they wait for a compute or a slot,
    /// and not while they only wait for the store.
    pub(super) fn is_blocked(&self) -> bool {
        let is_computing = matches!(
            self.phase,
            Phase::Computing { .. } | Phase::Streaming { .. } | Phase::Filling
        );
        let is_going_round =
            self.seen.attempts.is_some_and(|sent| sent.last > sent.first + STORE_ALLOWANCE);
        is_computing || self.is_in_long_queue() || self.has_seen_holder() || is_going_round
    }

    /// An event that means nothing in the present phase is ignored.
    pub(super) fn handle<V>(&mut self, event: Event<V>, now: Instant) -> Actions<V> {
        match (self.phase, event) {
            (Phase::Ended, _) => Vec::new(),
            (_, Event::Demand(demand)) => {
                self.demand = demand;
                if self.is_idle() && !self.is_wanted(now) {
                    return self.end(None);
                }
                Vec::new()
            }

            (Phase::Queued, Event::SlotGranted) => {
                self.slot = SlotState::Held;
                self.acquire(now)
            }
            // Another process may have filled the key since the flight's caller read the store.
            (Phase::Queued, Event::QueueIsLong) => {
                self.slot = SlotState::InLongQueue;
                self.acquire(now)
            }
            (Phase::Queued | Phase::Waiting { .. }, Event::LeaseInDoubt) => self.acquire(now),
            (Phase::Queued | Phase::Waiting { .. } | Phase::Pausing { .. }, Event::Deadline) => {
                self.acquire(now)
            }

            (Phase::Acquiring, Event::SlotGranted) => {
                self.slot = SlotState::Held;
                Vec::new()
            }
            (Phase::Acquiring, Event::Replied(reply)) => self.on_reply(reply, now),

            (Phase::Waiting { .. }, Event::LeaseReleased) => {
                self.enter(Phase::Reading(ReadCause::Released))
            }

            (Phase::Reading(_), Event::Found(copy)) => self.end(Some(Outcome::Value(copy))),
            (Phase::Reading(cause), Event::Read(finding)) => self.on_read(cause, finding, now),

            (Phase::Starting(permit), Event::Started { longest_hold }) => {
                self.enter(Phase::Computing { permit, deadline: now + longest_hold })
            }
            (Phase::Starting(_), Event::Found(copy)) => self.end(Some(Outcome::Value(copy))),
            (Phase::Starting(_), Event::NoJob) => self.end(None),

            (Phase::Computing { permit, deadline }, Event::HeadArrived) => {
                self.enter(Phase::Streaming { permit, deadline })
            }
            (Phase::Computing { deadline, .. }, Event::GraceOver) => {
                let permit = Permit::NoLease(NoLease::ShutDown);
                self.let_go(Phase::Computing { permit, deadline })
            }
            (Phase::Streaming { deadline, .. }, Event::GraceOver) => {
                let permit = Permit::NoLease(NoLease::ShutDown);
                self.let_go(Phase::Streaming { permit, deadline })
            }
            (
                Phase::Computing { .. } | Phase::Streaming { .. },
                Event::Computed | Event::Deadline,
            ) => {
                self.phase = Phase::Filling;
                self.slot = SlotState::None;
                vec![Action::Fill]
            }

            (Phase::Filling, Event::Filled(outcome)) => self.end(Some(outcome)),
            _ => Vec::new(),
        }
    }

    fn on_reply<V>(&mut self, reply: Reply, now: Instant) -> Actions<V> {
        if !matches!(reply, Reply::Silent) {
            self.seen.silent_since = None;
        }
        if matches!(reply, Reply::Free | Reply::Busy { .. }) {
            // The store had no new outcome record, so any later one is from during this flight.
            self.seen.outcome.get_or_insert_default();
        }
        match reply {
            Reply::Won => {
                self.phase = Phase::Starting(Permit::Lease);
                if self.has_seen_holder() { vec![Action::CountTakeover] } else { Vec::new() }
            }
            Reply::Free => self.queue(now),
            Reply::ShutDown => self.compute_without_lease(NoLease::ShutDown, now),
            Reply::Busy { epoch, left } => self.on_busy(epoch, left, now),
            Reply::Changed => self.enter(Phase::Reading(ReadCause::Changed)),
            Reply::Ended { record, left, has_fallback } => {
                let is_new = self.seen.outcome.replace(record.clone()).is_some();
                let Some((outcome, linger)) = OutcomeRecord::decode(&record) else {
                    return self.acquire(now);
                };
                let applies_for = left.saturating_sub(linger);
                self.on_outcome(&FoundOutcome { outcome, is_new, applies_for, has_fallback }, now)
            }
            Reply::Silent if self.may_outwait_silence(now) => {
                self.let_go(Phase::Pausing { until: now + self.config.poll.min(SILENCE_PAUSE) })
            }
            Reply::Silent | Reply::Down => self.compute_without_lease(NoLease::StoreDown, now),
        }
    }

    fn on_busy<V>(&mut self, epoch: Bytes, left: Duration, now: Instant) -> Actions<V> {
        // The store said how long the lease had left at some time after the call was sent.
        let asked = self.seen.attempts.map_or(now, |sent| sent.last);
        if let Some(previous) = &self.seen.holder
            && epoch_validity(&previous.epoch, &epoch) == Validity::Invalidated
        {
            self.seen.voided = self.seen.voided.saturating_add(1);
        }
        self.seen.holder = Some(OtherHolder { epoch, lease_end: asked + left });

        if !self.is_refresh() && self.seen.is_not_storable {
            return self.compute_without_lease(NoLease::NotStorable, now);
        }
        if !self.is_refresh() && self.is_starved(now) {
            return self.compute_without_lease(NoLease::Voided, now);
        }
        if !self.is_wanted(now) {
            return self.end(None);
        }
        // At the poll, half of the lease is still left. That carries the flight through a pause of
        // the store. The extra millisecond lands past an expiry that the store has rounded down.
        let slow_poll = asked + (self.config.poll * SLOW_POLL_FACTOR).min(left / 2);
        let expiry = now + left + Duration::from_millis(1);
        let next_poll = slow_poll.max(now + self.config.poll).min(expiry);
        self.let_go(Phase::Waiting { next_poll })
    }

    fn on_outcome<V>(&mut self, found: &FoundOutcome, now: Instant) -> Actions<V> {
        let FoundOutcome { outcome, is_new, applies_for, has_fallback } = *found;
        let still_applies = !applies_for.is_zero();
        let config = &self.config;
        let mark = match outcome {
            OutcomeRecord::Unshareable if is_new || still_applies => {
                Some(Action::Mark(Marker::HitForPass, applies_for.min(config.effective_near_ttl())))
            }
            OutcomeRecord::Failed(_) if is_new || (has_fallback && still_applies) => {
                Some(Action::Mark(Marker::BackOff, applies_for.min(config.retry_after)))
            }
            OutcomeRecord::Declined { .. } if is_new => None,
            OutcomeRecord::Voided if is_new => {
                self.seen.voided = self.seen.voided.saturating_add(1);
                return self.acquire(now);
            }
            OutcomeRecord::HandedOver(handover) if is_new => {
                self.seen.voided = 0;
                return self.enter(Phase::Reading(ReadCause::HandedOver(handover)));
            }
            OutcomeRecord::NotStorable => {
                self.seen.is_not_storable = is_new || still_applies;
                // A refresh would only be dropped again, so refreshes are spaced as after a failure.
                let age = config.pass_for.saturating_sub(applies_for);
                let pause = config.retry_after.saturating_sub(age);
                if !self.is_refresh() || pause.is_zero() {
                    return self.acquire(now);
                }
                Some(Action::Mark(Marker::BackOff, pause))
            }
            _ => return self.acquire(now),
        };
        let mut actions = Vec::from_iter(mark);
        actions.extend(self.end(Some(outcome.into())));
        actions
    }

    fn on_read<V>(&mut self, cause: ReadCause, finding: Finding, now: Instant) -> Actions<V> {
        if finding == Finding::NewValue {
            // A compute has got through, so the voided ones before it no longer count.
            self.seen.voided = 0;
        }
        if matches!(finding, Finding::NewValue | Finding::NoValue) {
            self.seen.contradictions = 0;
            return self.acquire(now);
        }
        if cause != ReadCause::Changed {
            return self.acquire(now);
        }
        self.seen.contradictions = self.seen.contradictions.saturating_add(1);
        if self.seen.contradictions < MAX_CONTRADICTIONS {
            return self.enter(Phase::Pausing { until: now + CONTRADICTION_PAUSE });
        }
        if finding == Finding::Unanswered {
            return self.compute_without_lease(NoLease::StoreDown, now);
        }
        let mut actions = vec![Action::WarnOfContradiction];
        actions.extend(self.compute_without_lease(NoLease::Contradiction, now));
        actions
    }

    /// Half of `wait` leaves time for a compute of the flight's own.
    fn is_starved(&self, now: Instant) -> bool {
        let (Some(sent), Some(demand)) = (self.seen.attempts, self.demand) else { return false };
        self.seen.voided >= MAX_VOIDED && now >= sent.first + demand.timeouts.wait / 2
    }

    /// A store that has only paused still has the holder's lease, so the flight waits for that lease
    /// to end. It gives up after half of `wait`, which leaves time for a compute of its own.
    fn may_outwait_silence(&mut self, now: Instant) -> bool {
        let since = *self.seen.silent_since.get_or_insert(now);
        let (Some(holder), Some(demand)) = (&self.seen.holder, self.demand) else { return false };
        now < holder.lease_end && now < since + demand.timeouts.wait / 2
    }

    /// The reason may no longer hold when a slot comes, so a flight that has to queue asks again then.
    fn compute_without_lease<V>(&mut self, reason: NoLease, now: Instant) -> Actions<V> {
        if !self.has_slot() {
            return self.queue(now);
        }
        self.enter(Phase::Starting(Permit::NoLease(reason)))
    }

    fn queue<V>(&mut self, now: Instant) -> Actions<V> {
        if !self.is_wanted(now) {
            return self.end(None);
        }
        if self.slot != SlotState::InLongQueue {
            self.slot = SlotState::Requested;
        }
        self.enter(Phase::Queued)
    }

    fn acquire<V>(&mut self, now: Instant) -> Actions<V> {
        if !self.is_wanted(now) {
            return self.end(None);
        }
        let first = self.seen.attempts.map_or(now, |sent| sent.first);
        self.seen.attempts = Some(Attempts { first, last: now });
        self.enter(Phase::Acquiring)
    }

    fn enter<V>(&mut self, phase: Phase) -> Actions<V> {
        self.phase = phase;
        Vec::new()
    }

    /// Enters a phase that needs neither the lease nor a slot.
    fn let_go<V>(&mut self, phase: Phase) -> Actions<V> {
        let mut actions = Vec::new();
        if let Phase::Starting(Permit::Lease)
        | Phase::Computing { permit: Permit::Lease, .. }
        | Phase::Streaming { permit: Permit::Lease, .. } = self.phase
        {
            actions.push(Action::ReleaseLease);
        }
        if self.slot != SlotState::None {
            actions.push(Action::FreeSlot);
        }
        self.slot = SlotState::None;
        self.phase = phase;
        actions
    }

    fn end<V>(&mut self, outcome: Option<Outcome<V>>) -> Actions<V> {
        let mut actions = self.let_go(Phase::Ended);
        actions.push(Action::Answer(outcome));
        actions
    }

    /// Whether the flight has neither a call nor a compute under way.
    fn is_idle(&self) -> bool {
        matches!(self.phase, Phase::Queued | Phase::Waiting { .. } | Phase::Pausing { .. })
    }

    fn is_refresh(&self) -> bool {
        self.demand.is_some_and(|demand| demand.priority == Priority::Refresh)
    }

    fn is_wanted(&self, now: Instant) -> bool {
        self.demand.is_some() && (!self.is_refresh() || now < self.refresh_deadline)
    }
}

/// Another process's outcome record.
#[derive(Clone, Copy)]
struct FoundOutcome {
    outcome: OutcomeRecord,
    /// A record that was written during this flight always applies.
    is_new: bool,
    /// An older record applies until its `retry_after` or `pass_for` has run out.
    applies_for: Duration,
    has_fallback: bool,
}
