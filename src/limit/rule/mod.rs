//! The adaptive limit's rule. It does no I/O and reads no clock.
//!
//! Each limit is judged by a [`round`] of requests, against what is [`usual`] for their routes:
//!
//! - **As quick as usual**: the origin has room, so the limit stays well ahead of the use.
//! - **Somewhat slower**: the origin is busy and not overloaded, so the limit stays.
//! - **Much slower, or failing more**: the next round is a *probe*, with less load. If that helps,
//!   the limit settles a little above the origin's capacity. Otherwise the load was not the cause: the
//!   probe becomes usual, and the limit returns.
//!
//! A limit that stays while requests queue is probed now and then too, since the usual durations may
//! have been learnt under load.

mod round;
mod usual;

use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::round::Round;
pub(super) use self::round::{Report, Request, RouteReport, TRIVIAL};
use self::usual::{Slowdown, Usual};
use crate::store::MAX_LIMIT;

pub(super) const START: usize = 4;
const FLOOR: f64 = 2.0;

/// How many requests of one route a round has at most.
pub(super) const MAX_ROUND: usize = 32;
const MIN_ROUND: usize = 16;

/// The factors by which a round is slower than usual.
const BUSY: f64 = 1.2;
const SURE_RELIEF: f64 = 1.1;
pub(super) const AIM: f64 = 1.5;
const OVERLOADED: f64 = 2.0;

/// A probe has between a half and a quarter of the load.
const DEEPEST_CUT: f64 = 4.0;
const ROUNDS_BETWEEN_PROBES: u32 = 20;

/// How far the limit stays ahead of the use, as a share of it: until the origin has been shown to slow
/// down, afterwards, and just after it has failed under load. The last doubles with each good round.
const FIRST_HEADROOM: f64 = 5.0;
const HEADROOM: f64 = 0.7;
const LEAST_HEADROOM: f64 = 0.002;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Rule {
    pub round: u64,
    limit: f64,
    headroom: f64,
    /// The use in the last round that was not overloaded.
    last_good: f64,
    usual: Usual,
    probe: Option<Probe>,
    rounds_since_probe: u32,
    /// Set while the process is without the store. Its own cuts are then too small a part of the
    /// fleet's load to show whether they help, so it makes no probes and stays above this.
    floor_alone: Option<f64>,
}

/// The round that led to a probe.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Probe {
    limit: f64,
    used: f64,
    was_slow: bool,
}

impl Default for Rule {
    fn default() -> Self {
        Self {
            round: 0,
            limit: START as f64,
            headroom: FIRST_HEADROOM,
            last_good: 0.0,
            usual: Usual::default(),
            probe: None,
            rounds_since_probe: ROUNDS_BETWEEN_PROBES / 2,
            floor_alone: None,
        }
    }
}

impl Rule {
    pub(super) fn limit(&self) -> usize {
        (self.limit as usize).clamp(1, MAX_LIMIT)
    }

    pub(super) fn is_new(&self) -> bool {
        self.usual.is_empty()
    }

    pub(super) fn usual_durations(&self) -> impl Iterator<Item = (&str, Duration)> {
        self.usual.means()
    }

    /// The rule for one process that has lost the store, and goes on from `share`.
    pub(super) fn alone(&self, share: usize) -> Self {
        let limit = share as f64;
        let floor_alone = Some((limit / DEEPEST_CUT).ceil());
        Self { limit, last_good: 0.0, probe: None, floor_alone, ..self.clone() }
    }

    /// Begins the next round if the reports say enough about this one. Returns whether it did.
    pub(super) fn review(&mut self, reports: &[Report]) -> bool {
        let has_queued =
            reports.iter().any(|report| report.round == self.round && report.has_queued);
        let is_ramping_up = has_queued && !self.has_slowed_down() && self.probe.is_none();
        let least = if is_ramping_up || self.is_new() { START } else { MIN_ROUND };
        let size = self.limit().clamp(least, MAX_ROUND);
        let round = Round::of(reports, self.round, size, self.probe.is_none());
        let last_round = self.round.wrapping_sub(1);
        let before = || Round::of(reports, last_round, MAX_ROUND, false);
        let is_over = round.is_over(least);
        let is_plainly_overloaded =
            || round.len() >= MIN_ROUND / 2 && self.usual.slowdown(&round).sure > OVERLOADED;
        if !is_over && (self.probe.is_some() || !is_plainly_overloaded()) {
            return false;
        }
        let limit = match self.probe.take() {
            Some(probe) => self.after_probe(&probe, &before(), &round),
            None => self.after_round(&round),
        };
        self.limit = limit.max(self.floor_alone.unwrap_or(FLOOR));
        self.round = self.round.wrapping_add(1);
        true
    }

    fn has_slowed_down(&self) -> bool {
        self.headroom < FIRST_HEADROOM
    }

    fn after_round(&mut self, round: &Round) -> f64 {
        let used = round.demand.min(self.limit);
        let Slowdown { mut likely, sure: slowdown } = self.usual.slowdown(round);
        // Where routes are many, a round may miss all that are known. It must not pass for a quick one.
        if likely == 0.0 && !self.is_new() && round.routes.len() > START {
            likely = 2.0 * OVERLOADED;
        }
        let is_quick = likely <= BUSY || (slowdown <= 1.0 && likely <= OVERLOADED);
        let is_overloaded = slowdown > OVERLOADED || self.usual.fails_less_than(round);
        if likely <= OVERLOADED {
            self.usual.learn_new(round);
        }
        if is_overloaded && self.floor_alone.is_some() {
            return used * AIM / slowdown.max(OVERLOADED);
        }
        let urgency = if likely > OVERLOADED { 4 } else { 1 };
        self.rounds_since_probe = self.rounds_since_probe.saturating_add(urgency);
        let is_probe_due = (slowdown > BUSY && !self.has_slowed_down())
            || (!is_quick && self.rounds_since_probe > ROUNDS_BETWEEN_PROBES);
        if is_overloaded || (is_probe_due && round.has_queued && self.floor_alone.is_none()) {
            let used = used.max(round.running.min(self.limit));
            self.probe = Some(Probe { limit: self.limit, used, was_slow: slowdown > OVERLOADED });
            return used / (slowdown * likely).sqrt().clamp(2.0, DEEPEST_CUT);
        }
        self.last_good = used;
        // To learn only the quick rounds would lower what is usual, round by round.
        let is_usual =
            if round.has_queued { is_quick && !self.has_slowed_down() } else { slowdown <= 1.0 };
        if is_usual {
            self.usual.learn(round);
        }
        if !is_quick || round.values() < START - 1 {
            if self.has_slowed_down() {
                self.headroom = self.headroom.min(HEADROOM);
            }
            return self.limit;
        }
        let limit = self.limit.max(used * (1.0 + self.headroom));
        if round.has_queued {
            self.headroom = FIRST_HEADROOM.min(2.0 * self.headroom);
        }
        limit
    }

    fn after_probe(&mut self, probe: &Probe, before: &Round, round: &Round) -> f64 {
        self.rounds_since_probe = 0;
        self.usual.learn_new(round);
        let with_less_load = Usual::of(round);
        let relief = with_less_load.slowdown(before);
        let fails_less = with_less_load.fails_less_than(before);
        if fails_less && !probe.was_slow {
            self.headroom = LEAST_HEADROOM;
            let was_good = self.last_good < probe.used;
            return if was_good { self.last_good.floor().max(self.limit) } else { self.limit };
        }
        if (1.0 / BUSY..=BUSY).contains(&relief.likely) && !fails_less {
            self.usual.replace(round);
        }
        if relief.sure <= SURE_RELIEF && !fails_less {
            return probe.limit;
        }
        self.headroom = self.headroom.min(HEADROOM);
        let remaining = self.usual.slowdown(round);
        if remaining.likely < 1.0 / BUSY {
            // The usual durations were learnt under load, and so may these have been.
            self.usual.replace(round);
            self.rounds_since_probe = ROUNDS_BETWEEN_PROBES;
        } else if remaining.likely <= BUSY {
            self.usual.learn(round);
        }
        let slowdown = self.usual.slowdown(before).likely.max(relief.likely);
        (probe.used * (AIM / slowdown).min(1.0)).max(self.limit)
    }
}
