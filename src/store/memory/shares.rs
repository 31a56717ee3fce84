//! The memory store's counterpart of `exchange.lua`.

use std::time::Duration;

use bytes::Bytes;

use crate::store::shares::{Claim, Decision, Exchange, LIMIT_TTL, Share};
use crate::store::token::Token;

/// The shares of one limit.
#[derive(Clone, Default)]
pub(crate) struct Shares {
    /// In the order in which they came.
    processes: Vec<Process>,
    leader: Option<Token>,
    decision: Option<Decision>,
    last_call: Duration,
}

#[derive(Clone)]
struct Process {
    name: Token,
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
        self.processes.retain(|process| process.expiry > now);
        let was_tight = self.is_tight();
        let name = call.process;
        let place = self.processes.iter().take_while(|process| process.name != name).count();
        self.processes.retain(|process| process.name != name);
        let mut share = self.consult_rule(call);

        let Claim { holding, demand, wanted } = call.claim;
        let free = share.limit.saturating_sub(self.held(now));
        let spare = if self.is_tight() { 0 } else { wanted };
        let report = call.adaptive.as_ref().map(|it| it.report.clone()).unwrap_or_default();
        let own = Process { name, expiry: now + call.length, held: holding, demand, report };
        self.processes.insert(place, own);
        let turn = (now.as_millis() / call.turn.as_millis() * 40503 % 65521) as usize;
        share.slots = self.fair_share(place, share.limit, turn).max(spare).min(free);
        self.processes[place].held = holding.max(share.slots);

        share.processes = self.processes.len();
        share.is_tight = self.is_tight();
        if call.adaptive.is_some() && self.leader == Some(name) {
            share.reports = self.processes.iter().map(|it| it.report.clone()).collect();
        }
        if call.claim == Claim::default() {
            self.processes.remove(place);
        }
        let is_news = share.is_tight && !was_tight;
        (share, is_news)
    }

    /// Returns the parts of a share that come from the rule.
    fn consult_rule(&mut self, call: &Exchange) -> Share {
        let mut share = Share { limit: call.limit, ..Share::default() };
        let Some(adaptive) = &call.adaptive else { return share };
        let is_leader = !self.processes.iter().any(|other| Some(other.name) == self.leader);
        if is_leader {
            self.leader = Some(call.process);
        }
        let round = self.decision.as_ref().map_or(0, |decision| decision.round);
        if is_leader && adaptive.decision.as_ref().is_some_and(|decision| decision.round != round) {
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
    fn fair_share(&self, place: usize, limit: usize, turn: usize) -> usize {
        let mut demands: Vec<_> = self.processes.iter().map(|process| process.demand).collect();
        demands.sort_unstable_by(|a, b| b.cmp(a));
        let mut left = limit;
        while let Some(least) = demands.last().copied().filter(|it| *it <= left / demands.len()) {
            left -= least;
            demands.pop();
        }
        let demand = self.processes[place].demand;
        let Some(part) = left.checked_div(demands.len()).filter(|part| demand > *part) else {
            return demand;
        };
        let place = self.processes[..place].iter().filter(|other| other.demand > part).count();
        let remainder = left % demands.len();
        part + usize::from((place + turn * remainder) % demands.len() < remainder)
    }

    fn is_tight(&self) -> bool {
        self.processes.iter().any(|process| process.demand > process.held)
    }

    pub(crate) fn held(&self, now: Duration) -> usize {
        self.processes.iter().filter(|it| it.expiry > now).map(|it| it.held).sum()
    }

    pub(crate) fn rule(&self) -> Bytes {
        self.decision.as_ref().map(|decision| decision.rule.clone()).unwrap_or_default()
    }
}
