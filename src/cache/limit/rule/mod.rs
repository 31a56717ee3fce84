//! The rule of `adaptive_recomputes`: reports of computes go in, and a limit comes out. It does no
//! I/O and reads no clock.
//!
//! The rule works in rounds. At the end of each, it compares the round's computes with what is usual
//! for their routes:
//!
//! | The computes were | The limit |
//! |---|---|
//! | As fast as usual | Grows, if computes had to queue. |
//! | A little slower | Stays. The origin is busy, and has no long queue of its own. |
//! | Much slower, or failed more often | Is halved or more for one round, as a *probe*. |
//!
//! A probe shows whether the load was the cause. If computes get faster, the limit settles a little
//! above the point where they began to slow down. If they do not, the queries have changed: what the
//! probe measured becomes usual, and the limit is restored. Nothing else raises a usual duration, so
//! it cannot drift up with an overload. A limit that stays for long is probed too, in case the usual
//! durations were learnt under overload.
//!
//! A sudden rise in failures becomes usual only if it goes on at a much lower limit.

mod failures;
mod history;
#[cfg(test)]
mod light_load_tests;
mod mean;
#[cfg(test)]
mod model;
mod probe;
mod round;
#[cfg(test)]
mod scenario;
#[cfg(test)]
mod tests;

use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::history::{History, Lesson};
use self::probe::Before;
use self::round::Round;
use crate::store::{Occupancy, TimedReport};

/// The first limit. It is low, because the first round has to show what is usual, also on a small
/// origin. Otherwise the limit would grow from an overload that it takes for normal.
const START: usize = 4;
const FLOOR: usize = 2;
const HIGHEST: usize = 1 << 20;

/// Below this slowdown the origin has room.
const ROOM: f64 = 1.2;
/// Below this slowdown the origin shows no sign of its capacity, so the limit may grow in large steps.
const IDLE: f64 = 1.1;
/// The slowdown that the limit aims at. Some is needed, or the origin would idle between computes.
const TARGET: f64 = 1.35;
/// Above this slowdown the origin is overloaded.
const OVERLOAD: f64 = 1.6;

/// The factors by which the limit grows in consecutive rounds: at the start, and once it has met
/// the origin's capacity.
const FIRST_GROWTH: [f64; 4] = [2.5, 3.5, 3.5, 3.0];
const LATER_GROWTH: [f64; 4] = [1.15, 1.25, 1.5, 2.0];

/// The rounds with a queue between two probes that nothing else calls for.
const ROUNDS_BETWEEN_PROBES: u32 = 16;
const TIME_BETWEEN_PROBES: Duration = Duration::from_secs(8);

/// The least time without a report after which the slots count as stuck.
const STUCK_AFTER: Duration = Duration::from_millis(200);
/// However long they have been stuck, the origin is tried this often, since it may be sound again.
const LONGEST_PATIENCE: Duration = Duration::from_secs(3);

/// The longest time between two updates while computes queue.
const LONGEST_GAP: Duration = Duration::from_millis(250);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Rule {
    limit: usize,
    phase: Phase,
    history: History,
    /// The rounds with a queue since the last probe, and when that ended.
    rounds_since_probe: u32,
    last_probe: Duration,
    /// No compute has ended for much longer than they take. If the origin is overloaded, they will
    /// all end at once, so only some of their slots are given out again before the round is judged.
    is_late: bool,
    /// When a compute last ended, or the limit last changed.
    last_event: Duration,
    last_update: Duration,
    /// How often the limit was raised for stuck slots since a compute last ended.
    times_stuck: u32,
    /// Set while this process is without the store and others load the same origin. A probe then
    /// proves nothing, so the limit is simply cut, down to this floor.
    floor_of_share: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Phase {
    /// The origin has not slowed down yet. The limit has grown `steps` times.
    Starting {
        steps: usize,
    },
    /// The limit has grown in each of the last `steps` rounds, last of all from `previous`.
    Growing {
        steps: usize,
        previous: usize,
    },
    Steady,
    /// The origin has answered a higher limit with errors, so the next try waits.
    Paused {
        until: Duration,
    },
    Probing(Before),
    /// Every compute fails, even at the floor. Before that, `running` ran at once.
    Down {
        running: f64,
    },
}

impl Default for Rule {
    fn default() -> Self {
        Self {
            limit: START,
            phase: Phase::Starting { steps: 0 },
            history: History::default(),
            rounds_since_probe: ROUNDS_BETWEEN_PROBES - 2,
            last_probe: Duration::ZERO,
            is_late: false,
            last_event: Duration::ZERO,
            last_update: Duration::ZERO,
            times_stuck: 0,
            floor_of_share: None,
        }
    }
}

impl Rule {
    /// How many computes may run now.
    pub(crate) fn limit(&self) -> usize {
        if self.is_late { self.limit.div_ceil(3).max(FLOOR).min(self.limit) } else { self.limit }
    }

    /// Goes on from a limit that the fleet has reached since this copy of the rule was made.
    pub(crate) fn with_limit(mut self, limit: usize) -> Self {
        if limit != self.limit() {
            self.limit = limit.clamp(1, HIGHEST);
            self.phase = Phase::Steady;
            self.is_late = false;
        }
        self
    }

    pub(crate) fn usual_durations(&self) -> impl Iterator<Item = (&str, Duration)> {
        self.history.usual_durations()
    }

    /// Whether a rule that was read from the store is safe to go on from.
    pub(crate) fn is_sound(&self) -> bool {
        (1..=HIGHEST).contains(&self.limit) && self.history.is_sound()
    }

    /// The rule with which one of `processes` goes on alone, by a clock of its own.
    pub(crate) fn share(&self, processes: usize, now: Duration) -> Self {
        let mut share = self.clone();
        if let Phase::Probing(before) = self.phase {
            share.limit = self.limit.max(before.running as usize);
        }
        if !matches!(self.phase, Phase::Starting { .. }) {
            share.phase = Phase::Steady;
        }
        share.limit = share.limit.div_ceil(processes.max(1));
        if processes > 1 {
            share.floor_of_share = Some(share.limit.div_ceil(4));
        }
        share.last_probe = now;
        share.restart_clock(now);
        share
    }

    /// Takes in the reports since the last call, and changes the limit if a round is complete.
    pub(crate) fn update(
        &mut self,
        reports: &[TimedReport],
        slots: Occupancy,
        ceiling: usize,
        now: Duration,
    ) {
        // While computes queue, updates come often. So after a gap, the silence so far was idleness.
        if now.saturating_sub(self.last_update) > LONGEST_GAP {
            self.last_event = self.last_event.max(now);
        }
        self.last_update = now;
        // Another server's clock has taken over.
        if now < self.last_event {
            self.phase = Phase::Steady;
            self.last_probe = now;
            self.restart_clock(now);
        }
        for report in reports {
            self.history.add(report, self.limit());
            self.last_event = self.last_event.max(report.ended.min(now));
            self.times_stuck = 0;
        }
        self.limit = self.limit.min(ceiling);
        let round = self.history.round(self.limit, now);
        let silence = now - self.last_event;
        if let Some(round) = round.filter(|round| self.is_complete(round)) {
            self.end_round(&round, slots, ceiling, now);
        } else if slots.has_queue && silence >= self.patience() {
            self.add_slot_beside(slots.running, now);
        } else if slots.has_queue && self.times_stuck == 0 && !self.is_probing() {
            let typical = self.history.typical();
            self.is_late |= !typical.is_zero() && silence > STUCK_AFTER.max(2 * typical);
        }
        self.limit = self.limit.min(ceiling).min(HIGHEST);
    }

    fn is_probing(&self) -> bool {
        matches!(self.phase, Phase::Probing(_) | Phase::Down { .. })
    }

    fn restart_clock(&mut self, now: Duration) {
        self.history.restart_at(now);
        self.last_event = now;
    }

    /// The computes that end first are the fast ones. So a round may show overload early, but
    /// anything else only once the slow computes have had time to end.
    fn is_complete(&self, round: &Round) -> bool {
        let has_waited = round.is_representative || round.is_overdue;
        let is_known = round.is_precise || round.is_failing();
        match self.phase {
            Phase::Probing(before) => has_waited && is_known && before.can_compare_with(round),
            Phase::Down { .. } => has_waited || round.has_successes,
            _ if round.failures.are_excessive() => true,
            _ if round.slowdown_less(3.0) > OVERLOAD => round.is_substantial,
            _ if round.is_pressed && self.has_room(round) => has_waited,
            _ => has_waited && is_known,
        }
    }

    /// While the limit grows in large steps, an overload is large too, so doubt does not stop it.
    fn has_room(&self, round: &Round) -> bool {
        let slowdown = match self.phase {
            Phase::Starting { .. } => round.slowdown_less(1.5).max(round.slowdown / 1.6),
            _ if round.is_precise => round.slowdown,
            _ => round.slowdown_less(-1.0),
        };
        slowdown < ROOM && !round.is_failing() && !round.failures.are_excessive()
    }

    fn end_round(&mut self, round: &Round, slots: Occupancy, ceiling: usize, now: Duration) {
        self.is_late = false;
        let is_calm = !round.is_pressed && !slots.has_queue && !self.is_probing();
        // With so few computes at once, a cut could not make them faster.
        let is_light = round.running <= FLOOR as f64 && self.floor_of_share.is_none();
        // When a burst is over, its slowest computes are the last to end.
        let is_tail = (slots.running as f64) < round.running / 2.0
            && round.slowdown > ROOM
            && !round.failures.are_excessive();
        if is_calm && is_light && round.has_successes {
            self.history.learn(round, Lesson::Everything);
        }
        if is_calm && (is_light || is_tail) {
            return self.history.continue_at(now);
        }
        let is_small_step = !round.is_representative && !self.is_probing();
        let wanted = self.decide(round, now);
        let floor = self.floor_of_share.unwrap_or(FLOOR);
        let limit = (wanted.round() as usize).max(floor).min(ceiling);
        // A few more slots beside long computes must not keep those from being counted.
        let has_grown_a_little = is_small_step && limit > self.limit;
        let stays = limit == self.limit && !self.is_probing();
        if stays || has_grown_a_little {
            self.history.continue_at(now);
        } else {
            self.restart_clock(now);
        }
        self.limit = limit;
    }

    /// Returns the next limit.
    fn decide(&mut self, round: &Round, now: Duration) -> f64 {
        let limit = self.limit as f64;
        match self.phase {
            Phase::Probing(before) => return self.end_probe(before, round, now),
            Phase::Down { running } if round.has_successes => {
                self.phase = Phase::Starting { steps: 2 };
                return running / 2.0;
            }
            Phase::Down { .. } => return limit,
            _ => {}
        }
        let has_room = self.has_room(round);
        // The first usual durations rest on so few computes that they may well be too short.
        let is_early = matches!(self.phase, Phase::Starting { steps: 0..3 }) && round.is_pressed;
        let lesson =
            if is_early && has_room { Lesson::Everything } else { Lesson::OnlyImprovements };
        self.history.learn(round, lesson);

        if round.slowdown_less(1.0) > OVERLOAD || round.failures.are_excessive() {
            return self.cut(round, now);
        }
        if !round.is_pressed {
            return limit;
        }
        self.rounds_since_probe = self.rounds_since_probe.saturating_add(1);
        if matches!(self.phase, Phase::Paused { until } if now < until) {
            return limit;
        }
        if has_room {
            return self.grow(round);
        }
        let is_settled = self.phase == Phase::Steady && self.floor_of_share.is_none();
        let is_due = self.rounds_since_probe >= ROUNDS_BETWEEN_PROBES
            && now.saturating_sub(self.last_probe) >= TIME_BETWEEN_PROBES;
        if is_settled && is_due {
            return self.begin_probe(self.limit, round);
        }
        self.phase = Phase::Steady;
        limit
    }

    fn grow(&mut self, round: &Round) -> f64 {
        let limit = self.limit as f64;
        if !round.is_representative {
            // Most slots are held by computes that have not reported, and that may be overloaded.
            return limit + round.reported_running.max(1.0);
        }
        let factor = match self.phase {
            Phase::Starting { steps } if round.slowdown_less(2.0) < IDLE => {
                self.phase = Phase::Starting { steps: (steps + 1).min(FIRST_GROWTH.len()) };
                FIRST_GROWTH[steps.min(FIRST_GROWTH.len() - 1)]
            }
            phase => {
                let steps = if let Phase::Growing { steps, .. } = phase { steps } else { 0 };
                let steps = steps.min(LATER_GROWTH.len() - 1);
                self.phase = Phase::Growing { steps: steps + 1, previous: self.limit };
                LATER_GROWTH[steps]
            }
        };
        (limit * factor).max(limit + 1.0)
    }

    fn cut(&mut self, round: &Round, now: Duration) -> f64 {
        if let Phase::Growing { previous, .. } = self.phase
            && round.failures.are_excessive()
            && round.running > previous as f64
        {
            self.pause(now);
            return previous as f64;
        }
        if self.floor_of_share.is_some() {
            self.phase = Phase::Steady;
            return (round.running * (TARGET / round.slowdown).min(0.8)).floor();
        }
        self.begin_probe(self.limit, round)
    }

    fn pause(&mut self, now: Duration) {
        self.phase = Phase::Paused { until: now + 2 * self.history.longest_round() };
    }

    /// How long the slots may be held with no compute ending. It doubles each time, since the whole
    /// origin may be frozen.
    fn patience(&self) -> Duration {
        let expected = match self.phase {
            // The computes that began before the probe have to end first.
            Phase::Probing(_) => self.history.longest_round(),
            _ => self.history.quickest().map_or(5 * STUCK_AFTER, |quickest| 8 * quickest),
        };
        let first = expected.max(STUCK_AFTER);
        (first * (1 << self.times_stuck.min(10))).min(first.max(LONGEST_PATIENCE))
    }

    /// A route that hangs can end up with every slot, and then no report would ever come. One more
    /// slot lets the other routes show how the origin is.
    fn add_slot_beside(&mut self, running: usize, now: Duration) {
        if let Phase::Probing(_) = self.phase {
            self.phase = Phase::Steady;
            self.last_probe = now;
        }
        self.limit = self.limit.max(running + 1);
        self.is_late = false;
        self.times_stuck = self.times_stuck.saturating_add(1);
        self.last_event = now;
    }
}
