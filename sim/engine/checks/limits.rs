//! Promises 6 and 7: everything ends and is given back, and overload lifts no protection.

use std::collections::BTreeSet;
use std::time::Duration;

use super::super::history::{Answer, Compute, Method, Request, Version, When};
use super::super::item::Item;
use super::super::scenario::{
    COMPUTE_TIMEOUT, LATENCY, LEASE, MAX_BODY_TIME, QUICK_COMPUTE, Theme, WAIT,
};
use super::Facts;
use super::tally::{Check, Tally};
use crate::engine::Permit;

impl Facts<'_> {
    pub(super) fn check_limits(&self, tally: &mut Tally) {
        // In the shadow, a request takes as long as the origin does.
        let is_bounded = |request: &&Request| !self.scenario.is_shadow(request.process);
        for request in self.history.requests.iter().filter(is_bounded) {
            self.check_duration(request, tally);
        }
        self.check_returns(tally);
        self.check_shares(tally);
        let limited = self.history.computes().filter(|(version, compute)| {
            matches!(compute.permit, Some(Permit::Lease | Permit::NoLease(_) | Permit::Check))
                && !self.scenario.is_shadow(version.process)
        });
        let limited: Vec<_> = limited.collect();
        for (index, (version, compute)) in limited.iter().enumerate() {
            let earlier = limited[..index].iter().copied();
            let running: Vec<_> =
                earlier.filter(|(_, other)| other.held_until > version.began).collect();
            self.check_turns(version, *compute, &running, tally);
            self.check_caps(version, *compute, &running, tally);
        }
    }

    fn check_duration(&self, request: &Request, tally: &mut Tally) {
        let took = request.ended.minus(request.began.at);
        let paused = self.history.pauses(request.process, request.began.at, request.ended.at);
        let mut bound = WAIT + COMPUTE_TIMEOUT + 2 * LEASE + paused;
        if request.method == Method::Http {
            bound += MAX_BODY_TIME + QUICK_COMPUTE;
        }
        tally.expect(Check::InTime, took <= bound, || format!("{request:?}"));

        if self.scenario.theme == Theme::BusyKey && request.answer != Answer::Cancelled {
            // A caller may wait for one compute in its own process and two elsewhere, and then for
            // its own. Each step takes a few calls, and a slow poll if a message is lost.
            let bound = 4 * (QUICK_COMPUTE + 10 * LATENCY) + LEASE;
            let is_answered = request.answer != Answer::Error && took <= bound;
            tally.expect(Check::BusyKey, is_answered, || format!("{request:?}"));
        }
    }

    /// A process that can reach the store leaves nothing to run out, and holds nothing after a shutdown.
    fn check_returns(&self, tally: &mut Tally) {
        let history = self.history;
        for lease in self.ledger.leases.iter().filter(|lease| !lease.is_repeat) {
            if history.is_troubled(lease.process, lease.won.at, lease.released.at) {
                tally.excuse(Check::GivenBack);
                continue;
            }
            let shutdown = history.shutdown.as_ref().filter(|call| call.process == lease.process);
            let due = shutdown.map_or(When::NEVER.at, |call| call.returned.at + 6 * LATENCY);
            tally.expect(Check::GivenBack, lease.released.at < due, || format!("{lease:?}"));
        }
        for ((process, _), share) in &self.ledger.shares {
            if history.is_troubled(*process, Duration::ZERO, Duration::MAX) {
                tally.excuse(Check::GivenBack);
            } else {
                tally.expect(Check::GivenBack, share.slots == 0, || format!("{share:?}"));
            }
        }
    }

    fn check_shares(&self, tally: &mut Tally) {
        for grant in &self.ledger.grants {
            if self.history.has_trouble_before(grant.when) {
                tally.excuse(Check::Shares);
            } else {
                let fits = grant.slots + grant.of_others <= grant.limit;
                tally.expect(Check::Shares, fits, || format!("{grant:?}"));
            }
        }
    }

    fn check_turns(
        &self,
        version: &Version,
        compute: Compute,
        running: &[(&Version, Compute)],
        tally: &mut Tally,
    ) {
        // After a shutdown's grace, a compute goes on without its slot.
        if self.history.is_shut_down(version.process, version.began) {
            return tally.excuse(Check::TwoPerKey);
        }
        let of_key = running.iter().filter(|(other, others)| {
            other.process == version.process
                && others.variant == compute.variant
                && others.is_check == compute.is_check
        });
        let most = if compute.is_check { 1 } else { 2 };
        tally.expect(Check::TwoPerKey, of_key.count() < most, || format!("{version:?}"));
    }

    /// A nested compute may run on its parent's slot, so only the outermost count.
    fn check_caps(
        &self,
        version: &Version,
        compute: Compute,
        running: &[(&Version, Compute)],
        tally: &mut Tally,
    ) {
        let history = self.history;
        let has_slot = |version: &Version, compute: Compute, when| {
            !history.requests[compute.request].is_nested
                && !history.is_shut_down(version.process, when)
        };
        if !self.scenario.has_cap() || !has_slot(version, compute, version.began) {
            return;
        }
        let others =
            running.iter().filter(|(other, others)| has_slot(other, *others, version.began));
        let all: Vec<_> = others.map(|(other, _)| *other).chain([version]).collect();
        // A value may borrow the slot of a page in its process.
        let slots_of = |process| {
            let own = all.iter().filter(|it| it.process == process);
            let pages = own.clone().filter(|it| matches!(it.item, Item::Page { .. })).count();
            pages.max(own.count() - pages)
        };
        let processes = BTreeSet::from_iter(all.iter().map(|it| it.process));
        let in_fleet: usize = processes.into_iter().map(slots_of).sum();
        let details = || format!("{version:?} began, and took {in_fleet} slots in all");
        let caps = [self.scenario.max_recomputes, self.scenario.max_local_computes];
        for cap in caps.into_iter().flatten() {
            tally.expect(Check::Cap, slots_of(version.process) <= cap, details);
        }
        match self.scenario.max_recomputes {
            // A process that cannot reach the store keeps to its last part of the cap.
            Some(_) if history.has_trouble_before(version.began) => tally.excuse(Check::Cap),
            Some(cap) => tally.expect(Check::Cap, in_fleet <= cap, details),
            None => {}
        }
    }
}
