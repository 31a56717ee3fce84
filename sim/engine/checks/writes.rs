//! Promise 3: a write wins, through every level.

use std::time::Duration;

use super::super::history::{Answer, Method, Request, ServedAs, Strength, Version, When, Write};
use super::super::item::Scope;
use super::super::ledger::Fill;
use super::super::scenario::{CALL_TIMEOUT, LATENCY, MESSAGE_DELAY, NEAR_TTL, REPLICA_LAG};
use super::Facts;
use super::tally::{Check, Tally};

/// What a write that has returned means for something later.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Force {
    /// It need not be known yet.
    NotYet,
    Excused,
    Binding(Check),
}

impl Facts<'_> {
    pub(super) fn check_writes(&self, tally: &mut Tally) {
        for request in &self.history.requests {
            let Answer::Value(version, served_as) = request.answer else { continue };
            let version = &self.history.versions[version];
            let asked = self.asked_at(request, version);
            for write in self.history.writes.iter().filter(|write| write.returned < asked) {
                self.check_answer(request, version, served_as, write, tally);
            }
            if request.method == Method::Refresh {
                self.check_refresh(request, version, tally);
            }
        }
        for fill in &self.ledger.fills {
            let version = &self.history.versions[fill.version];
            self.check_inputs(fill, version, tally);
            if self.scenario.has_replica_lag && version.compute.is_some() {
                self.check_replica_lag(fill, version, tally);
            }
        }
    }

    /// A nested call may get a value that was computed for the same outer call. It then counts as asked
    /// when that call's compute began.
    fn asked_at(&self, request: &Request, answer: &Version) -> When {
        let computed_for = answer.compute.map(|compute| &self.history.requests[compute.request]);
        match (self.outermost(request), computed_for.and_then(|other| self.outermost(other))) {
            (Some(own), Some(other)) if own.id == other.id && self.scenario.track_dependencies => {
                own.began
            }
            _ => request.began,
        }
    }

    /// The outermost compute that the request is nested in.
    fn outermost(&self, request: &Request) -> Option<&Version> {
        let around = &self.history.versions[request.nested_in?];
        let its_request = around.compute.map(|compute| &self.history.requests[compute.request]);
        its_request.and_then(|request| self.outermost(request)).or(Some(around))
    }

    fn check_answer(
        &self,
        request: &Request,
        version: &Version,
        served_as: ServedAs,
        write: &Write,
        tally: &mut Tally,
    ) {
        let is_direct = write.scope.covers(request.item);
        if !self.applies_to(write.scope, version) {
            return;
        }
        let is_soft = write.strength == Strength::MarkStale;
        if is_soft && self.may_serve_marked(version, served_as) {
            return;
        }
        // A caller takes the third marked entry that it meets, and a failover can bring an old one back.
        let restart = self.ledger.failover.map_or(When::NEVER, |failover| failover.restarted);
        if is_soft && (request.began..request.ended).contains(&restart) {
            return tally.excuse(Check::MarkHolds);
        }
        let check = match self.force(write, request) {
            Force::NotYet => return,
            Force::Excused => return tally.excuse(Check::WriteWins),
            Force::Binding(_) if is_soft => Check::MarkHolds,
            Force::Binding(_) if !is_direct => Check::DependencyWins,
            Force::Binding(check) => check,
        };
        // A later compute may read an input that is marked stale, or that the store cannot confirm.
        // That is the matter of `check_inputs`.
        let may_read_old_input = is_soft || self.history.has_trouble_before(version.ended);
        let is_bound = version.began < write.began || !may_read_old_input;
        let is_old = is_bound && self.has_data_from_before(version, write);
        tally.expect(check, !is_old, || format!("{request:?} got {version:?} after {write:?}"));
    }

    fn applies_to(&self, scope: Scope, version: &Version) -> bool {
        scope.covers(version.item)
            || (self.scenario.track_dependencies && scope.reaches(version.item))
    }

    fn may_serve_marked(&self, version: &Version, served_as: ServedAs) -> bool {
        match served_as {
            ServedAs::Fresh => false,
            _ if self.scenario.serve_marked_stale => true,
            ServedAs::FreshOrStale => false,
            ServedAs::Fallback | ServedAs::Unknown => !version.lifetime.if_error.is_zero(),
        }
    }

    /// Whether the write has replaced data that went into the version, as far as the cache follows it.
    fn has_data_from_before(&self, version: &Version, write: &Write) -> bool {
        if version.began < write.began && write.scope.covers(version.item) {
            return true;
        }
        self.scenario.track_dependencies
            && self.inputs(version).any(|input| self.is_read_from_before(input, write))
    }

    fn is_read_from_before(&self, input: &Request, write: &Write) -> bool {
        if let Some(version) = input.value() {
            return self.has_data_from_before(&self.history.versions[version], write);
        }
        // A result also depends on a key that gave it nothing, if the store could note that.
        write.scope == Scope::Resource(input.item)
            && input.ended < write.began
            && !self.history.is_blind(input.process, input.began.at, input.ended.at)
    }

    fn inputs(&self, version: &Version) -> impl Iterator<Item = &Request> {
        version.inputs.iter().map(|request| &self.history.requests[*request])
    }

    fn force(&self, write: &Write, request: &Request) -> Force {
        let process = request.process;
        let check = match self.after_failover(write, request.began, request.ended) {
            Force::Binding(check) => check,
            other => return other,
        };
        if write.process == process {
            return Force::Binding(check);
        }
        let trust = self.scenario.trust(process);
        let is_overdue = write.returned.at + trust <= request.began.at;
        let has_caught_up = self.history.catch_ups.iter().any(|call| {
            call.process == process && write.returned < call.began && call.returned < request.began
        });
        if !write.is_ok || !(is_overdue || has_caught_up) {
            return Force::NotYet;
        }
        // A process that cannot ask the store serves its near copies, and trusts them anew.
        let since = request.began.minus(trust + CALL_TIMEOUT);
        let since = since.saturating_sub(self.history.pauses(process, since, request.began.at));
        if !has_caught_up && self.history.is_blind(process, since, request.ended.at) {
            return Force::Excused;
        }
        Force::Binding(if is_overdue { check } else { Check::CaughtUp })
    }

    /// A write that a failover has lost holds again once it has been replayed. That needs a counter in
    /// the replica, time for the write's message to be heard, and no other write that raises the count
    /// again before a process has looked at it.
    fn after_failover(&self, write: &Write, began: When, ended: When) -> Force {
        let ledger = self.ledger;
        let Some(failover) = ledger.failover.filter(|failover| failover.restarted < ended) else {
            return Force::Binding(Check::WriteWins);
        };
        let on_shard = || ledger.invalidations.iter().filter(|made| made.shard == failover.shard);
        let is_lost = on_shard().any(|made| {
            made.process == write.process
                && (write.began..write.returned).contains(&made.when)
                && (failover.saved..failover.restarted).contains(&made.when)
        });
        if !is_lost {
            return Force::Binding(Check::WriteWins);
        }
        let restart = failover.restarted;
        let first_look = ledger.heartbeats.iter().find(|when| when.at > restart.at + LATENCY);
        let first_look = first_look.map_or(When::NEVER.at, |when| when.at);
        let is_hidden = on_shard()
            .any(|made| !made.is_replay && made.when > restart && made.when.at <= first_look);
        let has_counter = ledger.heartbeats.first().is_some_and(|first| *first < failover.saved);
        let was_heard = write.returned.at + MESSAGE_DELAY < restart.at;
        let is_replayed = began.at > first_look + 10 * LATENCY + NEAR_TTL;
        if has_counter && was_heard && !is_hidden && is_replayed {
            return Force::Binding(Check::ReplayWins);
        }
        Force::Excused
    }

    fn check_refresh(&self, request: &Request, version: &Version, tally: &mut Tally) {
        let has_lost_mark = self.ledger.failover.is_some_and(|failover| {
            failover.saved < request.ended && request.began < failover.restarted
        });
        if has_lost_mark {
            return tally.excuse(Check::RefreshIsNew);
        }
        let details = || format!("{request:?} got {version:?}");
        tally.expect(Check::RefreshIsNew, request.began < version.began, details);
    }

    /// A result is not stored as fresh if an input was outdated when its compute began.
    fn check_inputs(&self, fill: &Fill, version: &Version, tally: &mut Tally) {
        for write in self.writes_before(version) {
            let mut inputs = version.item.inputs().iter();
            if !inputs.any(|input| write.scope.reaches(*input)) {
                continue;
            }
            if self.after_failover(write, version.began, fill.when) == Force::Excused {
                tally.excuse(Check::OutdatedInput);
                continue;
            }
            let holds = fill.fresh.is_zero() || !self.has_outdated_input(version, write);
            let details = || format!("{fill:?} of {version:?} after {write:?}");
            tally.expect(Check::OutdatedInput, holds, details);
        }
    }

    fn has_outdated_input(&self, version: &Version, write: &Write) -> bool {
        let inputs = self.inputs(version).filter_map(Request::value);
        inputs.map(|input| &self.history.versions[input]).any(|input| {
            if input.began < write.began {
                return self.has_data_from_before(input, write);
            }
            write.returned < input.began && self.has_outdated_input(input, write)
        })
    }

    /// The writes that the store had taken when the version's compute began.
    fn writes_before(&self, version: &Version) -> impl Iterator<Item = &Write> {
        self.history.writes.iter().filter(|write| write.is_ok && write.returned < version.began)
    }

    fn check_replica_lag(&self, fill: &Fill, version: &Version, tally: &mut Tally) {
        let history = self.history;
        let mut in_lag = self.writes_before(version).filter(|write| {
            version.began.at < write.began.at + REPLICA_LAG && self.follows(version, write.scope)
        });
        let Some(write) = in_lag.next() else { return };
        let is_troubled = history.is_troubled(write.process, write.began.at, write.returned.at)
            || history.is_troubled(version.process, write.began.at, fill.when.at);
        if is_troubled {
            return tally.excuse(Check::ReplicaLag);
        }
        // A later write starts the lag anew. One that failed may have been replayed at any time.
        let noted_by = |write: &Write| {
            let is_settled = write.is_ok && !history.has_trouble_before(fill.when);
            if is_settled { write.returned.min(fill.when) } else { fill.when }
        };
        let related = history
            .writes
            .iter()
            .filter(|write| write.began < fill.when && write.scope.reaches(version.item));
        let last_write = related.map(noted_by).max().unwrap_or(write.returned);
        let allowed = (last_write.at + REPLICA_LAG).saturating_sub(fill.when.at) + FILL_DELAY;
        let details = || format!("{fill:?} of {version:?} after {write:?}");
        tally.expect(Check::ReplicaLag, fill.fresh <= allowed, details);
    }

    /// Whether an invalidation of the scope would reach this very version.
    fn follows(&self, version: &Version, scope: Scope) -> bool {
        let mut inputs = self.inputs(version).filter_map(Request::value);
        scope.covers(version.item)
            || (self.scenario.track_dependencies
                && inputs.any(|input| self.follows(&self.history.versions[input], scope)))
    }
}

/// How long it takes from asking for the last write until the fill reaches the store.
const FILL_DELAY: Duration = LATENCY.saturating_mul(6);
