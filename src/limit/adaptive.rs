//! One process's part in finding the adaptive limit. It reports its requests, and runs the rule while
//! it is the leader or is without the store. It does no I/O and reads no clock.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::rule::{AIM, MAX_ROUND, Report, Request, RouteReport, Rule, TRIVIAL};
use crate::store::{self, Decision, Share};

/// How often a process that is not the leader fetches the rule, in case it loses the store. It also
/// does so when the limit changes.
const RULE_REFRESH: Duration = Duration::from_secs(5);

/// Bounds a report, however many routes there are.
const MAX_SAMPLES: usize = 4 * MAX_ROUND;
const MIN_SAMPLES_OF_ROUTE: usize = 4;

/// A round whose requests have all ended, and that still cannot be judged after this long, takes new ones.
const LONGEST_ROUND: Duration = Duration::from_secs(5);

/// The rounds' numbers stay below this, so that Lua counts them exactly.
const ROUNDS: u64 = 1 << 40;

#[derive(Default)]
pub(super) struct Adaptive {
    /// The fleet's rule as this process last had it.
    rule: Rule,
    rule_fetched_at: Option<Duration>,
    /// The rule for this process alone, while the store is away.
    alone: Option<Rule>,
    decision: Option<Decision>,
    /// The rule's usual duration of each route.
    usual: HashMap<String, Duration>,
    round: RoundLog,
    /// A probe is compared with the round before it, whose requests may have ended since.
    last_round: RoundLog,
}

#[derive(Default)]
struct RoundLog {
    number: u64,
    began: Duration,
    has_queued: bool,
    samples: Vec<Sample>,
}

/// One of the first requests of its route in the round.
struct Sample {
    id: u64,
    route: Arc<str>,
    began: Duration,
    demand: usize,
    took: Option<Duration>,
    has_failed: bool,
    is_extra: bool,
}

impl Sample {
    fn is_trivial(&self) -> bool {
        self.took.is_some_and(|took| took < TRIVIAL)
    }

    /// Whether it has ended, and the leader has had time to hear of that.
    fn has_ended_by(&self, now: Duration) -> bool {
        self.took.is_some_and(|took| self.began + took + Duration::from_secs(1) < now)
    }
}

/// What the queue knows of a route's recent requests.
#[derive(Clone, Copy, Default)]
pub(super) struct Pace {
    pub patience: Option<Duration>,
    pub last_end: Option<Duration>,
}

impl Adaptive {
    pub(super) fn note_queue(&mut self, now: Duration) {
        let RoundLog { number, began, ref samples, .. } = self.round;
        if now > began + LONGEST_ROUND && samples.iter().all(|sample| sample.has_ended_by(now)) {
            self.round = RoundLog { number, began: now, ..RoundLog::default() };
        }
        self.round.has_queued = true;
    }

    pub(super) fn began(
        &mut self,
        id: u64,
        route: &Arc<str>,
        demand: usize,
        processes: usize,
        is_extra: bool,
        now: Duration,
    ) {
        let processes = if self.alone.is_some() { 1 } else { processes };
        let quota = (2 * MAX_ROUND / processes).clamp(MIN_SAMPLES_OF_ROUTE, MAX_ROUND);
        let samples = &mut self.round.samples;
        if samples.len() < MAX_SAMPLES
            && samples.iter().filter(|it| it.route == *route && it.is_extra == is_extra).count()
                < quota
        {
            let route = route.clone();
            samples.push(Sample {
                id,
                route,
                began: now,
                demand,
                took: None,
                has_failed: false,
                is_extra,
            });
        }
    }

    pub(super) fn ended(&mut self, id: u64, has_failed: bool, now: Duration) {
        let mut samples = self.round.samples.iter_mut().chain(&mut self.last_round.samples);
        if let Some(sample) = samples.find(|it| it.id == id && it.took.is_none()) {
            sample.took = Some(now.saturating_sub(sample.began));
            sample.has_failed = has_failed;
        }
        // Static files and health checks must leave room for the requests that tell something.
        let samples = &mut self.round.samples;
        if samples.iter().filter(|sample| sample.is_trivial()).count() > MAX_SAMPLES / 2 {
            samples.retain(|sample| sample.id != id);
        }
    }

    /// For a request whose duration says nothing about the origin.
    pub(super) fn forget(&mut self, id: u64) {
        for round in [&mut self.round, &mut self.last_round] {
            round.samples.retain(|sample| sample.id != id || sample.took.is_some());
        }
    }

    /// Whether a request has been answered about as quickly as its route's are while the origin has room.
    pub(super) fn is_prompt(&self, route: &str, took: Duration, mean: Duration) -> bool {
        took.max(mean).div_f64(AIM) <= *self.usual.get(route).unwrap_or(&mean)
    }

    /// What the next exchange carries.
    pub(super) fn message(
        &mut self,
        running: usize,
        pace: impl Fn(&str) -> Pace,
        now: Duration,
    ) -> store::Adaptive {
        let wants_rule = self.rule_fetched_at.is_none_or(|at| now >= at + RULE_REFRESH);
        if wants_rule && !self.rule.is_new() {
            self.rule_fetched_at = Some(now);
        }
        // A report from without the store is of none of the fleet's rounds.
        let reports =
            [&self.round, &self.last_round].map(|round| round.report(running, &pace, now));
        let report = if self.alone.is_some() { Bytes::new() } else { encode(&reports) };
        store::Adaptive {
            report,
            known_round: self.rule.round,
            wants_rule,
            decision: self.decision.take(),
        }
    }

    /// Returns whether there is a decision to send.
    pub(super) fn answered(&mut self, share: &Share, now: Duration) -> bool {
        if let Some(rule) = decode_rule(&share.rule) {
            self.rule = rule;
            self.note_usual();
        }
        if share.limit != self.rule.limit() {
            self.rule_fetched_at = None;
        }
        if self.alone.take().is_some() || self.round.number != share.round {
            self.begin_round(share.round, now);
        }
        if share.reports.is_empty() {
            return false;
        }
        if self.rule.round == share.round {
            let reports = share
                .reports
                .iter()
                .flat_map(|report| rmp_serde::from_slice::<[Report; 2]>(report));
            if !self.rule.review(&reports.flatten().collect::<Vec<_>>()) {
                return false;
            }
            self.note_usual();
        } else {
            // The store has lost its rule, or has junk in its place.
            self.rule.round = self.rule.round.max(share.round.saturating_add(1));
        }
        self.rule.round = (self.rule.round % ROUNDS).max(1);
        let rule = encode(&self.rule);
        self.decision = Some(Decision { round: self.rule.round, limit: self.rule.limit(), rule });
        true
    }

    pub(super) fn go_alone(&mut self, share: usize, now: Duration) {
        self.begin_round(self.rule.round, now);
        self.alone = Some(self.rule.alone(share));
    }

    /// Returns this process's limit, if it is without the store.
    pub(super) fn review_alone(
        &mut self,
        running: usize,
        pace: impl Fn(&str) -> Pace,
        now: Duration,
    ) -> Option<usize> {
        let rule = self.alone.as_mut()?;
        if rule.review(&[self.round.report(running, pace, now)]) {
            self.round = RoundLog { number: rule.round, began: now, ..RoundLog::default() };
        }
        Some(rule.limit())
    }

    fn begin_round(&mut self, number: u64, now: Duration) {
        let next = RoundLog { number, began: now, ..RoundLog::default() };
        self.last_round = std::mem::replace(&mut self.round, next);
    }

    fn note_usual(&mut self) {
        let usual =
            self.rule.usual_durations().map(|(route, duration)| (route.to_owned(), duration));
        self.usual = usual.collect();
    }
}

impl RoundLog {
    fn report(&self, running: usize, pace: impl Fn(&str) -> Pace, now: Duration) -> Report {
        let demand = self.samples.iter().map(|sample| sample.demand).sum::<usize>() as f64;
        let mut report = Report {
            round: self.number,
            has_queued: self.has_queued,
            running: running as f64,
            demand: demand / self.samples.len().max(1) as f64,
            ..Report::default()
        };
        for Sample { route, began, took, has_failed, is_extra, .. } in &self.samples {
            let route = report.routes.entry(route.clone()).or_insert_with(|| {
                let Pace { patience, last_end } = pace(route);
                let is_answering = last_end.is_some_and(|end| end >= self.began);
                RouteReport { patience, is_answering, requests: Vec::new() }
            });
            let age = now.saturating_sub(*began);
            route.requests.push(Request {
                age,
                took: *took,
                has_failed: *has_failed,
                is_extra: *is_extra,
            });
        }
        report
    }
}

fn encode(value: &impl serde::Serialize) -> Bytes {
    rmp_serde::to_vec(value).unwrap_or_default().into()
}

pub(super) fn decode_rule(stored: &[u8]) -> Option<Rule> {
    rmp_serde::from_slice(stored).ok()
}
