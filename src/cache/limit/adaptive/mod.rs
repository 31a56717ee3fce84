//! One process's part in `adaptive_recomputes`: it runs the rule on the reviews that the store hands
//! it, and goes on with its share of the limit while the store is unavailable.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::rule::Rule;
use crate::store::{
    Adaptive, Decision, FleetState, LimitRecord, Occupancy, Report, Review, TimedReport, Token,
};

/// The fleet runs the rule at most this often.
const REVIEW_PAUSE: Duration = Duration::from_millis(20);

/// The store remembers the limit for a day, so a process remembers the fleet's size about as long.
const FLEET_SIZE_HALF_LIFE: Duration = Duration::from_secs(24 * 3600);

pub(super) struct AdaptiveLimit {
    process: Token,
    ceiling: usize,
    created: Instant,
    state: Mutex<State>,
}

struct State {
    /// The fleet's rule, when this process last ran it.
    rule: Rule,
    /// What the store last said.
    limit: usize,
    fleet_size: FleetSize,
    /// Goes to the store with the next call.
    decision: Option<Decision>,
    /// The rule for this process alone, since the store last failed to give a slot.
    share: Option<Rule>,
}

/// The most processes that the store has lately counted. Its present count is too low if the fleet
/// has had few misses, or if the store has lost its keys.
struct FleetSize {
    peak: usize,
    heard: Instant,
}

impl FleetSize {
    fn new(peak: usize) -> Self {
        Self { peak, heard: Instant::now() }
    }

    fn processes(&self) -> usize {
        let halvings = self.heard.elapsed().div_duration_f64(FLEET_SIZE_HALF_LIFE);
        let processes = self.peak as f64 / halvings.exp2();
        (processes.round() as usize).max(1)
    }
}

/// When a decision has to reach the store.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Due {
    /// It changes the limit.
    Now,
    WithNextCall,
}

/// Reads the rule's state in a record. Returns `None` for junk, or for a form of another version.
pub(super) fn decode_rule(record: &LimitRecord) -> Option<Rule> {
    rmp_serde::from_slice(&record.state).ok().filter(Rule::is_sound)
}

impl AdaptiveLimit {
    pub(super) fn new(ceiling: usize) -> Self {
        let rule = Rule::default();
        let fleet_size = FleetSize::new(1);
        let state = State { limit: rule.limit(), rule, fleet_size, decision: None, share: None };
        Self { process: Token::new(), ceiling, created: Instant::now(), state: Mutex::new(state) }
    }

    /// The fleet's limit, or without the store this process's share.
    pub(super) fn limit(&self) -> usize {
        let state = self.state.lock();
        state.share.as_ref().map_or(state.limit, Rule::limit).min(self.ceiling)
    }

    /// What is left of the fleet's limit if each process has so many slots that the store does not
    /// know of.
    pub(super) fn limit_beside(&self, unknown_slots: usize) -> usize {
        let state = self.state.lock();
        let in_fleet = unknown_slots.saturating_mul(state.fleet_size.processes());
        state.limit.min(self.ceiling).saturating_sub(in_fleet)
    }

    pub(super) fn for_call(&self) -> Box<Adaptive> {
        let mut state = self.state.lock();
        Box::new(Adaptive {
            process: self.process,
            last_limit: state.limit,
            review_pause: REVIEW_PAUSE,
            decision: state.decision.take(),
        })
    }

    /// Takes in what the store said in reply to a call.
    pub(super) fn hear(&self, fleet: FleetState) -> Due {
        let mut state = self.state.lock();
        state.limit = fleet.limit.max(1);
        if fleet.processes >= state.fleet_size.processes() {
            state.fleet_size = FleetSize::new(fleet.processes);
        }
        match fleet.review {
            Some(review) => state.review(&review, self.ceiling),
            None => Due::WithNextCall,
        }
    }

    /// Whether this process goes on alone, since the store has failed to give it a slot.
    pub(super) fn has_share(&self) -> bool {
        self.state.lock().share.is_some()
    }

    /// Notes that the store hands out slots again.
    pub(super) fn rejoin(&self) {
        self.state.lock().share = None;
    }

    /// Runs the rule for this process alone, and returns its share.
    pub(super) fn update_share(&self, report: Option<Report>, slots: Occupancy) -> usize {
        // The rule takes a time of zero for none.
        let now = self.created.elapsed() + Duration::from_secs(1);
        let State { rule, limit, fleet_size, share, .. } = &mut *self.state.lock();
        let processes = fleet_size.processes();
        let share =
            share.get_or_insert_with(|| rule.clone().with_limit(*limit).share(processes, now));
        let report = report.map(|report| TimedReport { report, ended: now, slots });
        share.update(report.as_slice(), slots, self.ceiling, now);
        share.limit()
    }
}

impl State {
    fn review(&mut self, review: &Review, ceiling: usize) -> Due {
        let stored = review.record.as_ref().and_then(decode_rule);
        // If the store has lost the rule, the fleet goes on from what this process knows.
        self.rule = stored.unwrap_or_else(|| self.rule.clone().with_limit(self.limit));
        self.rule.update(&review.reports, review.slots, ceiling, review.now);
        let Ok(state) = rmp_serde::to_vec(&self.rule) else { return Due::WithNextCall };
        let limit = self.rule.limit();
        self.decision = Some(Decision {
            replaces: review.record.as_ref().map_or(0, |record| record.version),
            reviewed_at: review.now,
            record: LimitRecord { version: fastrand::u64(1..1 << 60), limit, state: state.into() },
        });
        if limit == self.limit { Due::WithNextCall } else { Due::Now }
    }
}

#[cfg(test)]
mod tests;
