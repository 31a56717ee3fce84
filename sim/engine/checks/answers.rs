//! Each answer by itself: it is the right one, young enough, and no error without a cause.

use std::time::Duration;

use super::super::history::{Answer, Method, Outcome, Request, RequestId, ServedAs, Version};
use super::super::scenario::{
    CALL_TIMEOUT, COMPUTE_TIMEOUT, LATENCY, LINGER, MAX_BODY_TIME, RETRY_AFTER, WAIT,
};
use super::Facts;
use super::tally::{Check, Tally};

/// The calls that lie between the end of a compute and the reply to its fill.
const CALLS_PER_FILL: u32 = 4;

impl Facts<'_> {
    pub(super) fn check_answers(&self, tally: &mut Tally) {
        for (id, request) in self.history.requests.iter().enumerate() {
            match request.answer {
                Answer::Value(version, served_as) => {
                    let version = &self.history.versions[version];
                    check_recipient(id, request, version, tally);
                    let is_own = self.scenario.is_same_build(request.process, version.process);
                    tally.expect(Check::OwnVersion, is_own, || {
                        format!("{request:?} got {version:?}")
                    });
                    self.check_age(request, version, served_as, tally);
                }
                Answer::Corrupt => {
                    tally.expect(Check::RightAnswer, false, || format!("{request:?}"))
                }
                Answer::Error => self.check_error(request, tally),
                Answer::Nothing if request.method == Method::Batch => {
                    let was_left_out = self.history.computes().any(|(version, compute)| {
                        compute.request == id && version.result == Outcome::Declined
                    });
                    tally.expect(Check::RightAnswer, was_left_out, || format!("{request:?}"));
                }
                Answer::Nothing | Answer::Cancelled => {}
            }
        }
    }

    fn check_age(&self, request: &Request, version: &Version, served: ServedAs, tally: &mut Tally) {
        if request.began < version.ended {
            return;
        }
        let lifetime = version.lifetime;
        let allowed = lifetime.fresh
            + match served {
                ServedAs::Fresh => Duration::ZERO,
                ServedAs::FreshOrStale => lifetime.while_revalidating,
                ServedAs::Fallback | ServedAs::Unknown => {
                    lifetime.while_revalidating.max(lifetime.if_error)
                }
            };
        let age = request.began.minus(self.start_of_lifetime(version));
        let details = || format!("{request:?} got {version:?} at the age of {age:?}");
        tally.expect(Check::Age, age <= allowed, details);
    }

    /// A lifetime starts with the fill. The callers who come until its reply still share the value.
    fn start_of_lifetime(&self, version: &Version) -> Duration {
        let ended = version.ended.at;
        let mut filled = ended + CALLS_PER_FILL * 2 * LATENCY;
        if self.history.is_troubled(version.process, ended, filled) {
            filled = ended + (CALLS_PER_FILL + 1) * CALL_TIMEOUT;
        }
        let fills = self.ledger.fills.iter().filter(|fill| fill.version == version.id);
        let filled = fills.map(|fill| fill.when.at + CALL_TIMEOUT).fold(filled, Duration::max);
        filled + self.history.pauses(version.process, ended, filled + WAIT)
    }

    fn check_error(&self, request: &Request, tally: &mut Tally) {
        let history = self.history;
        // The record of a failure may reach the store late.
        let since = if history.has_trouble_before(request.ended) {
            Duration::ZERO
        } else {
            request.began.minus(RETRY_AFTER + CALLS_PER_FILL * 2 * LATENCY + LINGER)
        };
        let is_cause = |version: &Version| {
            let is_related = version.item.has_resource_of(request.item)
                || (request.method == Method::Batch && version.item.inputs().is_empty());
            // A body that stalls for `max_body_time` fails if a stale copy could stand in.
            let may_have_stalled = version.item.is_page()
                && version.result == Outcome::Oversize
                && version.ended.at >= version.began.at + MAX_BODY_TIME;
            let has_failed = version.result == Outcome::Failed || self.has_outlived_flight(version);
            is_related
                && self.may_affect(version, request.process)
                && (has_failed || may_have_stalled)
                && version.began < request.ended
                && version.ended.at >= since
        };
        let has_waited_in_vain = request.ended.at >= request.began.at + WAIT;
        let has_cause = has_waited_in_vain || history.versions.iter().any(is_cause);
        // The keys of a batch can use up `compute_timeout` while they wait for a slot.
        let has_timed_out = |batch: &Request| {
            batch.method == Method::Batch
                && batch.began.at + COMPUTE_TIMEOUT <= request.ended.at
                && batch.ended.at + COMPUTE_TIMEOUT >= since
        };
        if !has_cause
            && self.scenario.has_cap()
            && !request.item.is_page()
            && history.requests.iter().any(has_timed_out)
        {
            return tally.excuse(Check::ErrorHasCause);
        }
        tally.expect(Check::ErrorHasCause, has_cause, || format!("{request:?}"));
    }
}

fn check_recipient(id: RequestId, request: &Request, version: &Version, tally: &mut Tally) {
    let details = || format!("{request:?} got {version:?}");
    let is_right =
        version.item == request.item && version.result != Outcome::Failed && !version.is_check();
    tally.expect(Check::RightAnswer, is_right, details);
    if matches!(version.result, Outcome::Private | Outcome::Declined) {
        let is_own = version.compute.is_some_and(|compute| compute.request == id);
        tally.expect(Check::Private, is_own, details);
    }
}
