//! A probe: the limit is lowered for one round, to see whether computes then get faster.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::history::Lesson;
use super::round::Round;
use super::{FLOOR, LATER_GROWTH, Phase, ROOM, Rule, TARGET};

/// The round that a probe is compared with.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Before {
    /// The limit to restore if the load turns out not to be the cause.
    limit: usize,
    pub running: f64,
    slowdown: f64,
    had_excess_failures: bool,
    /// Whether a first probe has found the computes no better.
    is_repeated: bool,
}

impl Before {
    /// A few computes without a failure do not show that the failures have stopped.
    pub(super) fn can_compare_with(&self, round: &Round) -> bool {
        !self.had_excess_failures || round.failures.are_known() || round.is_overdue
    }
}

impl Rule {
    /// Returns the limit for the probe. `limit` is the one to restore.
    pub(super) fn begin_probe(&mut self, limit: usize, round: &Round) -> f64 {
        self.phase = Phase::Probing(Before {
            limit,
            running: round.running,
            slowdown: round.slowdown,
            had_excess_failures: round.failures.are_excessive(),
            is_repeated: false,
        });
        round.running / round.slowdown.clamp(2.0, 4.0)
    }

    /// Returns the next limit, which may be that of a further probe.
    pub(super) fn end_probe(&mut self, before: Before, round: &Round, now: Duration) -> f64 {
        let can_go_lower = self.limit > FLOOR;
        // The origin is down, or still far beyond its capacity. Neither is ever usual.
        if round.is_failing() && can_go_lower {
            return round.running / 4.0;
        }
        if !round.has_successes {
            self.phase = Phase::Down { running: before.running };
            return FLOOR as f64;
        }

        // A full pool refuses computes at any limit above its size. So failures become usual only
        // after a second look, at half the number of computes that succeed at once.
        let still_fails = before.had_excess_failures && round.failures.persist();
        if can_go_lower && still_fails && !before.is_repeated {
            let running = round.running;
            self.phase = Phase::Probing(Before { running, is_repeated: true, ..before });
            return running.min(round.succeeding) / 2.0;
        }

        let speedup = before.slowdown / round.slowdown;
        let relief = (before.running / round.running).max(1.0);
        // On a saturated origin, durations are in proportion to the computes that run.
        let may_be_saturated = speedup > relief.powf(0.75).max(TARGET);
        let is_as_usual = round.slowdown.ln().abs() < ROOM.ln().max(1.5 * round.error);
        let is_slow = round.slowdown_less(1.0) > TARGET;
        let usual_was_wrong = may_be_saturated && !is_as_usual;
        let has_helped_in_part = is_slow && speedup > TARGET;
        if can_go_lower && (usual_was_wrong || has_helped_in_part) {
            self.history.learn(round, Lesson::OnlyImprovements);
            let relearnt = Round { slowdown: round.slowdown.max(1.0), ..*round };
            let limit = (round.running * TARGET).round() as usize;
            return self.begin_probe(limit, &relearnt);
        }
        // Requests that go around the cache keep the origin slow for a while after a cut. So longer
        // durations become usual only after a second look.
        if can_go_lower && is_slow && !before.is_repeated {
            let slowdown = before.slowdown.max(round.slowdown);
            self.phase = Phase::Probing(Before { slowdown, is_repeated: true, ..before });
            return round.running / 2.0;
        }

        self.history.learn(round, Lesson::Everything);
        // If the very first probe was a false alarm, the capacity is still unknown.
        let steps = if self.last_probe.is_zero() { LATER_GROWTH.len() } else { 1 };
        // A probe that found the usual durations on a saturated origin has not confirmed them.
        if !may_be_saturated || !can_go_lower {
            self.rounds_since_probe = 0;
            self.last_probe = now;
        }
        if before.had_excess_failures && !still_fails {
            // The errors came with the load, so the limit stays just below where they began.
            self.pause(now);
            return (before.running * 0.9).min(before.running - 1.0).floor().max(round.running);
        }
        if speedup < TARGET {
            // The load was not the cause.
            self.phase = Phase::Growing { steps, previous: before.limit };
            return before.limit as f64;
        }
        // Under a load far below the limit, a passing hiccup looks just like the origin's capacity.
        let was_light = before.running <= before.limit as f64 / 8.0;
        self.phase = if was_light { Phase::Starting { steps: 0 } } else { Phase::Steady };
        TARGET * (before.running / speedup).max(round.running)
    }
}
