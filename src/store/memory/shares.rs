//! The memory store's counterpart of `exchange.lua`.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;

use crate::store::{Claim, Decision, Exchange, LIMIT_TTL, Share};

/// The shares of one limit.
#[derive(Clone, Default)]
pub(crate) struct Shares {
    processes: BTreeMap<String, Process>,
    leader: String,
    decision: Option<Decision>,
    last_call: Duration,
}

#[derive(Clone)]
struct Process {
    expiry: Duration,
    held: usize,
    demand: usize,
    report: Bytes,
}

impl Shares {
    /// Also says whether the other processes should be told to call soon.
    pub(crate) fn exchange(&mut self, call: &Exchange, now: Duration) -> (Share, bool) {
        if now > self.last_call + LIMIT_TTL {
            self.decision = None;
        }
        self.last_call = now;
        self.processes.retain(|_, process| process.expiry > now);
        let was_tight = self.is_tight();
        let name = call.process.to_string();
        self.processes.remove(&name);
        let mut share = self.consult_rule(call, &name);

        let Claim { holding, demand, wanted } = call.claim;
        let free = share.limit.saturating_sub(self.held(now));
        let spare = if self.is_tight() { 0 } else { wanted };
        let report = call.adaptive.as_ref().map(|it| it.report.clone()).unwrap_or_default();
        let mut own = Process { expiry: now + call.length, held: holding, demand, report };
        self.processes.insert(name.clone(), own.clone());
        let turn = (now.as_millis() / call.turn.as_millis()) as usize;
        share.slots = self.fair_share(&name, share.limit, turn).max(spare).min(free);
        own.held = holding.max(share.slots);
        self.processes.insert(name.clone(), own);

        share.processes = self.processes.len();
        share.is_tight = self.is_tight();
        if call.adaptive.is_some() && self.leader == name {
            share.reports = self.processes.values().map(|it| it.report.clone()).collect();
        }
        if call.claim == Claim::default() {
            self.processes.remove(&name);
        }
        let is_news = share.is_tight && !was_tight;
        (share, is_news)
    }

    /// Returns the parts of a share that come from the rule.
    fn consult_rule(&mut self, call: &Exchange, name: &str) -> Share {
        let mut share = Share { limit: call.limit, ..Share::default() };
        let Some(adaptive) = &call.adaptive else { return share };
        if !self.processes.contains_key(&self.leader) {
            self.leader = name.to_owned();
        }
        let is_leader = self.leader == name;
        let round = self.decision.as_ref().map_or(0, |decision| decision.round);
        if is_leader && adaptive.decision.as_ref().is_some_and(|decision| decision.round > round) {
            self.decision.clone_from(&adaptive.decision);
        }
        if let Some(decision) = &self.decision {
            share.limit = decision.limit;
            share.round = decision.round;
            if (is_leader || adaptive.wants_rule) && adaptive.known_round != decision.round {
                share.rule = decision.rule.clone();
            }
        }
        share
    }

    /// Those who need less than an equal part get what they need, and the others share the rest.
    fn fair_share(&self, name: &str, limit: usize, turn: usize) -> usize {
        let mut demands: Vec<_> = self.processes.values().map(|process| process.demand).collect();
        demands.sort_unstable_by(|a, b| b.cmp(a));
        let mut left = limit;
        while let Some(least) = demands.last().copied().filter(|it| *it <= left / demands.len()) {
            left -= least;
            demands.pop();
        }
        let Some(part) = left.checked_div(demands.len()) else {
            return self.processes[name].demand;
        };
        let mut hungry = self.processes.iter().filter(|(_, process)| process.demand > part);
        let Some(place) = hungry.position(|(other, _)| other == name) else {
            return self.processes[name].demand;
        };
        let remainder = left % demands.len();
        part + usize::from((place + turn * remainder) % demands.len() < remainder)
    }

    fn is_tight(&self) -> bool {
        self.processes.values().any(|process| process.demand > process.held)
    }

    pub(crate) fn held(&self, now: Duration) -> usize {
        self.processes.values().filter(|it| it.expiry > now).map(|it| it.held).sum()
    }

    pub(crate) fn rule(&self) -> Bytes {
        self.decision.as_ref().map(|decision| decision.rule.clone()).unwrap_or_default()
    }
}
