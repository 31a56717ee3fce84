//! Promise 1: every compute has the lease, or a reason to go without that is true.
//!
//! The ledger has checked that leases exclude each other. So computes of one key can overlap only
//! where the earlier one's lease was voided, or where a check here was excused or found a true reason.

use std::time::Duration;

use super::super::history::{Compute, Method, NoticeKind, Outcome, Strength, Version, When};
use super::super::item::{Item, Scope};
use super::super::ledger::Lease;
use super::super::scenario::{
    CALL_TIMEOUT, COMPUTE_TIMEOUT, LATENCY, LEASE, LINGER, MESSAGE_DELAY, Mode, PASS_FOR, WAIT,
};
use super::super::shards::Topology;
use super::Facts;
use super::tally::{Check, Tally};
use crate::engine::{Alone, NoLease, Permit};

/// The longest time from a flight's decision to the start of its compute, which is a few calls.
const START_DELAY: Duration = CALL_TIMEOUT.saturating_mul(4);

const ALL_REASONS: [Permit; 8] = [
    Permit::NoLease(NoLease::StoreDown),
    Permit::NoLease(NoLease::NotStorable),
    Permit::NoLease(NoLease::Voided),
    Permit::NoLease(NoLease::Contradiction),
    Permit::NoLease(NoLease::ShutDown),
    Permit::Alone(Alone::HitForPass),
    Permit::Alone(Alone::NoProgress),
    Permit::Alone(Alone::PassAfterWait),
];

/// Whether the network's earlier faults may stand in for what a reason claims. They can void a
/// compute or keep a value from being stored, and leave no other trace.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Faults {
    Ignored,
    Allowed,
}

impl Facts<'_> {
    pub(super) fn check_computes(&self, tally: &mut Tally) {
        let leases = self.ledger.leases.iter();
        let mut unused: Vec<_> = leases.filter(|lease| !lease.is_forced).collect();
        for (version, compute) in self.history.computes() {
            let details = || format!("{version:?}");
            let is_true = |reason| self.is_true(reason, version, compute, Faults::Ignored);
            let may_be_true = |reason| self.is_true(reason, version, compute, Faults::Allowed);
            let is_shadow = self.scenario.is_shadow(version.process);
            match compute.permit {
                _ if compute.is_check => {
                    tally.expect(Check::TrueReason, is_true(Permit::Check), details);
                }
                Some(Permit::Lease) if self.has_outlived_flight(version) => {
                    tally.excuse(Check::HasLease);
                }
                None if is_shadow => tally.excuse(Check::HasLease),
                Some(Permit::Lease) => {
                    let lease = self.take_lease(&mut unused, version, compute);
                    tally.expect(Check::HasLease, lease.is_some(), details);
                    if let Some(lease) = lease {
                        self.check_renewals(lease, version, compute, tally);
                        self.check_need(lease, version, tally);
                    }
                }
                Some(reason) if !is_true(reason) && may_be_true(reason) => {
                    tally.excuse(Check::TrueReason);
                }
                Some(reason) => tally.expect(Check::TrueReason, is_true(reason), details),
                None if ALL_REASONS.into_iter().any(may_be_true) => tally.excuse(Check::HasLease),
                None => {
                    let lease = self.take_lease(&mut unused, version, compute);
                    tally.expect(Check::HasLease, lease.is_some(), details);
                }
            }
        }
    }

    /// Finds a lease that was won before the compute, and not given up during it. Of several, the
    /// one that was released first leaves the most for later computes.
    fn take_lease<'a>(
        &self,
        unused: &mut Vec<&'a Lease>,
        version: &Version,
        compute: Compute,
    ) -> Option<&'a Lease> {
        let is_shut_down = self.history.is_shut_down(version.process, compute.held_until);
        let fits = |lease: &Lease| {
            let is_given_up =
                is_shut_down && self.history.is_shut_down(lease.process, lease.released);
            lease.process == version.process
                && lease.key.variant == compute.variant
                && lease.won < version.began
                && (compute.held_until < lease.released || is_given_up)
        };
        let candidates = unused.iter().enumerate().filter(|(_, lease)| fits(lease));
        let (index, _) = candidates.min_by_key(|(_, lease)| lease.released)?;
        Some(unused.remove(index))
    }

    fn check_renewals(
        &self,
        lease: &Lease,
        version: &Version,
        compute: Compute,
        tally: &mut Tally,
    ) {
        let end = lease.expired.unwrap_or(Duration::MAX).min(compute.held_until.at);
        if self.history.is_troubled(lease.process, end.saturating_sub(LEASE), end) {
            return tally.excuse(Check::KeepsLease);
        }
        let has_lasted = end == compute.held_until.at;
        tally.expect(Check::KeepsLease, has_lasted, || format!("{version:?} had {lease:?}"));
    }

    /// No process takes the lease while the store has a valid value in the first half of its lifetime.
    fn check_need(&self, lease: &Lease, version: &Version, tally: &mut Tally) {
        let history = self.history;
        let last_fill = self.ledger.fills.iter().rfind(|fill| {
            let stored = &history.versions[fill.version];
            fill.when < lease.won
                && stored.item == version.item
                && self.may_affect(stored, version.process)
        });
        let Some(fill) = last_fill else { return };
        let stored = &history.versions[fill.version];
        let is_plain = !version.item.is_page() && version.item.inputs().is_empty();
        if !is_plain || stored.compute.is_none() || history.has_trouble_before(lease.won) {
            return tally.excuse(Check::NoNeedlessCompute);
        }
        let since = stored.began.minus(LEASE);
        let mut writes = history
            .writes
            .iter()
            .filter(|write| write.scope.covers(version.item) && write.began < lease.won);
        let is_written = writes.clone().any(|write| write.returned.at >= since);
        let is_evicted = self.is_evicted(since, lease.won);
        let is_young = lease.won.at + 3 * LATENCY < fill.when.at + fill.fresh / 2;
        let holds = !is_young || is_written || is_evicted;
        // With shards, a process can take until its next read of the generation to learn of a clear.
        if !holds && self.has_shards() && writes.any(|write| write.scope == Scope::All) {
            return tally.excuse(Check::NoNeedlessCompute);
        }
        tally.expect(Check::NoNeedlessCompute, holds, || format!("{version:?} after {fill:?}"));
    }

    fn has_shards(&self) -> bool {
        self.scenario.topology != Topology::OneServer
    }

    fn is_evicted(&self, since: Duration, by: When) -> bool {
        self.ledger.evictions.iter().any(|when| when.at >= since && *when < by)
    }

    fn is_true(&self, reason: Permit, version: &Version, compute: Compute, faults: Faults) -> bool {
        let history = self.history;
        let is_rough = faults == Faults::Allowed && history.has_trouble_before(version.began);
        // On a rough network, the record of a result can reach the store at any later time.
        let results = |result, since| {
            self.results(version, result, if is_rough { Duration::ZERO } else { since })
        };
        let process = version.process;
        let began = version.began;
        let request = &history.requests[compute.request];
        // The keys of a batch wait for each other, and for the batch's previous run.
        let decided = if request.method == Method::Batch { request.began } else { began };
        let since = decided.minus(START_DELAY);
        let since = since.saturating_sub(history.pauses(process, since, began.at));
        let was_told = |kind| history.was_told(process, compute.variant, kind, since, began);

        match reason {
            Permit::Lease | Permit::Alone(Alone::Disabled) => false,
            Permit::Check => matches!(self.scenario.modes[process], Mode::VerifyHits(_)),
            Permit::Alone(Alone::Shadow) => self.scenario.is_shadow(process),
            Permit::NoLease(NoLease::StoreDown) => was_told(NoticeKind::NoReply),
            Permit::NoLease(NoLease::NotStorable) => {
                // While the shard with the tags or the generation is down, no value can be stored.
                let is_shard_down = self.has_shards() && is_rough;
                let recently = decided.minus(PASS_FOR + LINGER + WAIT + COMPUTE_TIMEOUT);
                was_told(NoticeKind::LeaseIsHeld)
                    && (is_shard_down || results(Outcome::Oversize, recently) > 0)
            }
            Permit::NoLease(NoLease::Voided) => {
                // The flight may have begun as a refresh, and so after its request had ended.
                let has_waited = history.requests.iter().any(|first| {
                    first.process == process
                        && first.item.has_resource_of(version.item)
                        && first.began.at + WAIT / 2 <= began.at
                        && first.ended.at + 2 * WAIT >= began.at
                });
                has_waited
                    && was_told(NoticeKind::LeaseIsHeld)
                    && self.voided_attempts(version, compute, is_rough) >= 2
            }
            // The simulated store never contradicts itself, but a read and a script can fall on
            // different sides of a failover.
            Permit::NoLease(NoLease::Contradiction) => self
                .ledger
                .failover
                .is_some_and(|failover| (since..=began.at).contains(&failover.restarted.at)),
            Permit::NoLease(NoLease::ShutDown) => history.is_shut_down(process, began),
            Permit::Alone(Alone::HitForPass) => {
                results(Outcome::Private, decided.minus(PASS_FOR + LINGER)) > 0
            }
            Permit::Alone(Alone::NoProgress) => {
                let declined = results(Outcome::Declined, request.began.minus(LINGER));
                // A caller can hear of one compute twice: from the flight that ran it, and then from a
                // second flight of its process, which was waiting for the first one's lease.
                let since = request.began.minus(WAIT);
                let has_second_flight = history.was_told(
                    process,
                    compute.variant,
                    NoticeKind::LeaseIsHeld,
                    since,
                    began,
                );
                declined >= 2 || (declined == 1 && has_second_flight)
            }
            Permit::Alone(Alone::PassAfterWait) => {
                self.scenario.pass_after_wait && began.at >= request.began.at + WAIT
            }
        }
    }

    /// How many computes of the same resource have had that result, between `since` and this one.
    fn results(&self, later: &Version, result: Outcome, since: Duration) -> usize {
        let counts = |version: &&Version| {
            version.item.has_resource_of(later.item)
                && self.may_affect(version, later.process)
                && version.result == result
                && version.began < later.began
                && version.ended.at >= since
        };
        self.history.versions.iter().filter(counts).count()
    }

    /// How many earlier leases and lease-less computes of the key were made useless.
    fn voided_attempts(&self, later: &Version, compute: Compute, is_rough: bool) -> usize {
        let leases = self.ledger.leases.iter().filter(|lease| lease.key.variant == compute.variant);
        let without_lease = self.history.computes().filter(|(_, earlier)| {
            earlier.variant == compute.variant && earlier.permit != Some(Permit::Lease)
        });
        let starts = leases.map(|lease| lease.won).chain(without_lease.map(|(run, _)| run.began));
        starts
            .filter(|start| *start < later.began)
            .filter(|start| is_rough || self.is_voided(later.item, *start, later.began))
            .count()
    }

    fn is_voided(&self, item: Item, start: When, by: When) -> bool {
        let since = start.minus(START_DELAY + MESSAGE_DELAY);
        let is_written = self.history.writes.iter().any(|write| {
            // A process can take until its next read of the generation to learn of a clear.
            let is_late_enough = write.returned.at >= since || write.scope == Scope::All;
            write.strength == Strength::Invalidate
                && write.scope.reaches(item)
                && write.began < by
                && is_late_enough
        });
        is_written || self.is_evicted(since, by)
    }
}
