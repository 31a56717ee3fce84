//! What is usual for each route, and how the present round compares with that.
//!
//! Durations have long tails, so all means are of their logarithms.

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::failures::{Failures, NEGLIGIBLE};
use super::mean::{MEMORY, Mean};
use super::round::Round;
use crate::store::{Answer, TimedReport};

const MAX_ROUTES: usize = 48;
/// How many names are remembered that have come up only once.
const MAX_CANDIDATES: usize = 32;
/// A route with this many computes is replaced by another only after [`FORGET_AFTER`] without one.
const ESTABLISHED: u32 = 8;
const FORGET_AFTER: Duration = Duration::from_secs(600);

/// Stands for the routes that are not in the table.
const OTHER: &str = "(other)";
/// Stands for answers such as 404, which often cost much less than their route's pages.
const DECLINED: &str = "(not found)";

/// Added to each duration, in seconds. Differences below it are the scheduler's, and not the origin's.
const GRAIN: f64 = 0.001;
/// A round has at least this many computes, unless fewer can run at once.
const FEWEST: f64 = 8.0;
/// The standard error at which a round's slowdown is known well enough.
const PRECISION: f64 = 0.125;
/// In seconds.
const SHORTEST_ROUND: f64 = 0.1;
/// With this many computes a round may be less precise, and with ten times as many it has to do.
const PLENTY: f64 = 100.0;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct History {
    routes: Vec<Route>,
    /// Checksums of the names that have come up once. A name enters `routes` the second time, so
    /// that invented ones do not.
    candidates: VecDeque<u16>,
    /// The variance of log durations within a route.
    variance: Mean,
    /// The duration of the compute that a slot is typically busy with, in seconds.
    typical: Mean,
    /// When the limit last changed. Computes that began earlier say nothing about it.
    changed: Duration,
    /// When the round began, or its first compute if that was later.
    opened: Duration,
    /// Whether the round follows another under the same limit, and so counts that one's late computes.
    is_continued: bool,
    last_ended: Duration,
    slots: SlotTally,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Route {
    name: String,
    log_duration: Mean,
    failure_share: Mean,
    computes: u32,
    last_seen: Duration,
    tally: Tally,
}

/// A route's computes in this round. The sums are of the successful ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Tally {
    successes: f64,
    logs: f64,
    squared_logs: f64,
    failures: f64,
    failed_seconds: f64,
}

/// Sums over all computes of this round.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct SlotTally {
    computes: f64,
    held_seconds: f64,
    running: f64,
    with_queue: f64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Lesson {
    /// The round may have been under overload.
    OnlyImprovements,
    Everything,
}

impl Route {
    fn usual(&self) -> Option<Duration> {
        let seconds = (self.log_duration.value.exp() - GRAIN).max(0.0);
        Duration::try_from_secs_f64(seconds).ok().filter(|_| self.log_duration.weight > 0.0)
    }

    /// The mean log duration in this round.
    fn measured(&self, variance: f64, cut_off_after: Option<f64>) -> Option<f64> {
        // A few computes of unrelated routes say nothing.
        let fewest = if self.name == OTHER { 4.0 } else { 1.0 };
        if self.tally.successes < fewest {
            return None;
        }
        let mean = self.tally.logs / self.tally.successes;
        // The computes that still run are the longer ones: by the variance, for log-normal durations.
        let unfinished = cut_off_after.map_or(0.0, |seconds| (1.3 * mean.exp() / seconds).min(1.0));
        Some(mean + unfinished * variance.min(1.5))
    }
}

impl History {
    pub(super) fn usual_durations(&self) -> impl Iterator<Item = (&str, Duration)> {
        self.routes.iter().filter_map(|route| Some((route.name.as_str(), route.usual()?)))
    }

    pub(super) fn quickest(&self) -> Option<Duration> {
        self.usual_durations().map(|(_, usual)| usual).min()
    }

    /// The duration of the compute that a slot is typically busy with.
    pub(super) fn typical(&self) -> Duration {
        Duration::from_secs_f64(self.typical.value.clamp(0.0, 3600.0))
    }

    /// After this long, a round no longer waits for the computes that still run.
    pub(super) fn longest_round(&self) -> Duration {
        (3 * self.typical()).max(Duration::from_secs(1))
    }

    pub(super) fn is_sound(&self) -> bool {
        let is_sound = |route: &Route| route.log_duration.value.abs() < 20.0;
        self.routes.len() <= MAX_ROUTES
            && self.routes.iter().all(is_sound)
            && (self.typical.value + self.variance.value).is_finite()
    }

    /// Begins a round under a new limit.
    pub(super) fn restart_at(&mut self, now: Duration) {
        self.continue_at(now);
        self.changed = now;
        self.is_continued = false;
    }

    /// Begins another round under the same limit.
    pub(super) fn continue_at(&mut self, now: Duration) {
        self.opened = now;
        self.is_continued = true;
        self.slots = SlotTally::default();
        for route in &mut self.routes {
            route.tally = Tally::default();
        }
    }

    pub(super) fn add(&mut self, timed: &TimedReport, limit: usize) {
        let report = &timed.report;
        let seconds = report.duration.as_secs_f64();
        if report.answer != Answer::Failure {
            // Each compute counts by its time, and the mean is of two computes for each slot.
            let memory = 2.0 * self.typical.value * timed.slots.running.max(4) as f64;
            self.typical.weight = self.typical.weight.min(memory);
            self.typical.add(seconds, seconds + GRAIN);
        }
        let index = self.route_of(timed);
        let route = &mut self.routes[index];
        route.computes = route.computes.saturating_add(1);
        route.last_seen = timed.ended;
        // A time in which nothing ran is no part of the round.
        let idle = timed.began().saturating_sub(self.last_ended.max(self.opened));
        if timed.slots.running <= 1 || idle > self.longest_round() {
            self.opened += idle;
        }
        self.last_ended = timed.ended;
        if timed.began() < self.changed {
            return;
        }
        if !self.is_continued && (self.slots.computes == 0.0 || timed.began() < self.opened) {
            self.opened = timed.began();
        }
        self.slots.computes += 1.0;
        self.slots.held_seconds += report.held.as_secs_f64();
        self.slots.running += timed.slots.running as f64;
        // A process can also queue under a lower cap of its own, which a higher limit would not help.
        let is_near_limit = timed.slots.running >= limit / 2;
        self.slots.with_queue += f64::from(timed.slots.has_queue && is_near_limit);
        let tally = &mut self.routes[index].tally;
        if report.answer == Answer::Failure {
            tally.failures += 1.0;
            tally.failed_seconds += seconds;
        } else {
            let log = (seconds + GRAIN).ln();
            tally.successes += 1.0;
            tally.logs += log;
            tally.squared_logs += log * log;
        }
    }

    /// Returns the index of the route that the report counts for.
    fn route_of(&mut self, timed: &TimedReport) -> usize {
        let report = &timed.report;
        let name = if report.answer == Answer::Declined { DECLINED } else { &report.route };
        if let Some(index) = self.position(name) {
            return index;
        }
        let checksum = crc16::State::<crc16::XMODEM>::calculate(name.as_bytes());
        if !self.candidates.contains(&checksum) {
            self.candidates.push_front(checksum);
            self.candidates.truncate(MAX_CANDIDATES);
        } else if self.make_room(timed.ended) {
            return self.insert(name);
        }
        self.position(OTHER).unwrap_or_else(|| self.insert(OTHER))
    }

    fn position(&self, name: &str) -> Option<usize> {
        self.routes.iter().position(|route| route.name == name)
    }

    fn insert(&mut self, name: &str) -> usize {
        self.routes.push(Route { name: name.to_owned(), ..Route::default() });
        self.routes.len() - 1
    }

    fn make_room(&mut self, now: Duration) -> bool {
        if self.routes.len() < MAX_ROUTES {
            return true;
        }
        let may_go = |route: &Route| {
            let is_forgotten = now.saturating_sub(route.last_seen) > FORGET_AFTER;
            route.name != OTHER && (route.computes < ESTABLISHED || is_forgotten)
        };
        let replaceable = self.routes.iter().enumerate().filter(|(_, route)| may_go(route));
        let Some((index, _)) = replaceable.min_by_key(|(_, route)| route.last_seen) else {
            return false;
        };
        self.routes.swap_remove(index);
        true
    }

    /// The variance within routes, with this round's computes taken in.
    fn variance(&self) -> Mean {
        let mut variance = Mean { weight: self.variance.weight.min(MEMORY), ..self.variance };
        for Route { tally, name, .. } in &self.routes {
            if tally.successes >= if name == OTHER { 4.0 } else { 2.0 } {
                let squares = tally.squared_logs - tally.logs * tally.logs / tally.successes;
                let freedom = tally.successes - 1.0;
                variance.add(squares.max(0.0) / freedom, freedom);
            }
        }
        variance
    }

    /// Returns `None` while the round has too few computes to say anything.
    pub(super) fn round(&self, limit: usize, now: Duration) -> Option<Round> {
        let computes = self.slots.computes;
        if computes < (limit as f64 / 2.0).clamp(4.0, FEWEST) {
            return None;
        }
        let length = now.saturating_sub(self.opened);
        let seconds = length.as_secs_f64();
        let cut_off_after = (!self.is_continued).then_some(seconds.max(GRAIN));
        let variance = self.variance().value;

        let mut time = 0.0;
        let mut weighted_logs = 0.0;
        let mut weighted_variance = 0.0;
        let mut usual_variance = 0.0;
        for route in self.routes.iter().filter(|route| route.log_duration.weight > 0.0) {
            let Some(measured) = route.measured(variance, cut_off_after) else { continue };
            let usual = route.log_duration;
            // A usual duration from one or two computes may be far off.
            let trust = usual.weight / (usual.weight + 10.0 * variance);
            let weight = route.tally.successes * usual.value.exp() * trust;
            time += weight;
            weighted_logs += weight * (measured - usual.value);
            weighted_variance += weight * weight * variance / route.tally.successes;
            usual_variance += weight * weight * variance / usual.weight;
        }
        let time = time.max(f64::MIN_POSITIVE);
        // More computes in this round cannot reduce the error of the usual durations.
        let error = weighted_variance.sqrt() / time;

        let is_pressed = self.slots.with_queue >= computes / 4.0;
        let mean_running = (self.slots.running / computes).clamp(1.0, limit as f64);
        let failures = self.failures(mean_running);
        let running =
            if is_pressed && !failures.are_excessive() { limit as f64 } else { mean_running };
        let is_covered = self.slots.held_seconds >= 0.5 * mean_running * seconds;
        let is_overdue = length >= self.longest_round();
        // One late wake-up must not pass for a round, least of all when durations vary.
        let is_noisy = error > PRECISION / 2.0 || self.variance.weight == 0.0;
        let shortest = if is_noisy { 2.0 * SHORTEST_ROUND } else { SHORTEST_ROUND };
        let tolerance = if computes >= 10.0 * PLENTY {
            f64::INFINITY
        } else if computes >= PLENTY || is_overdue {
            1.6 * PRECISION
        } else if computes >= FEWEST.max(running / 2.0) {
            PRECISION
        } else {
            f64::NEG_INFINITY
        };
        Some(Round {
            slowdown: (weighted_logs / time).exp(),
            error: (weighted_variance + usual_variance).sqrt() / time,
            running,
            succeeding: self.successful_seconds() / seconds.max(GRAIN),
            failures,
            has_successes: self.routes.iter().any(|route| route.tally.successes > 0.0),
            mostly_fails: self.mostly_fails(),
            is_pressed,
            is_substantial: computes >= running / 4.0 && seconds >= SHORTEST_ROUND,
            is_representative: is_covered && computes >= running / 2.0 && seconds >= shortest,
            is_overdue,
            reported_running: self.slots.held_seconds / seconds.max(GRAIN),
            is_precise: error <= tolerance,
            cut_off_after,
        })
    }

    /// A route that has never succeeded is broken, whatever the load.
    fn working_routes(&self) -> impl Iterator<Item = &Route> {
        self.routes.iter().filter(|route| route.log_duration.weight + route.tally.successes > 0.0)
    }

    fn failures(&self, running: f64) -> Failures {
        let mut failures = Failures::default();
        for Route { tally, failure_share, .. } in self.working_routes() {
            failures.add_route(tally.successes, tally.failures, *failure_share);
        }
        if !self.is_continued {
            failures.allow_for_unfinished(running);
        }
        failures
    }

    /// About how long the round's successful computes took together.
    fn successful_seconds(&self) -> f64 {
        let tallies = self.routes.iter().map(|route| route.tally);
        let successful = tallies.filter(|tally| tally.successes > 0.0);
        successful.map(|tally| tally.successes * (tally.logs / tally.successes).exp()).sum()
    }

    fn mostly_fails(&self) -> bool {
        let tallies = self.routes.iter().map(|route| route.tally);
        let mixed = tallies.filter(|tally| tally.successes > 0.0);
        mixed.map(|tally| tally.failed_seconds).sum::<f64>() > self.slots.held_seconds / 2.0
    }

    pub(super) fn learn(&mut self, round: &Round, lesson: Lesson) {
        self.variance = self.variance();
        let variance = self.variance.value;
        // Even under load, a round shows how the routes compare with each other.
        let due_to_load = match lesson {
            Lesson::OnlyImprovements => round.slowdown.ln().max(0.0),
            Lesson::Everything => 0.0,
        };
        for route in &mut self.routes {
            let Tally { successes, failures, .. } = route.tally;
            if let Some(measured) = route.measured(variance, round.cut_off_after) {
                if lesson == Lesson::Everything {
                    route.log_duration.weight = route.log_duration.weight.min(2.0 * successes);
                }
                route.log_duration.add_or_replace(measured - due_to_load, successes, variance);
            }
            let computes = successes + failures;
            let is_harmless = round.has_successes && !round.failures.are_excessive();
            if computes > 0.0 && (lesson == Lesson::Everything || is_harmless) {
                let share = failures / computes;
                let usual = route.failure_share.value;
                // A few failures in each round must not add up to a share that hides an overload.
                if lesson == Lesson::Everything || share <= usual || usual > NEGLIGIBLE {
                    route.failure_share.add_or_replace(
                        share,
                        computes,
                        (share + usual) / 2.0 + 0.01,
                    );
                }
            }
        }
    }
}
