//! In the shadow, each caller has the origin to itself. What it stores is held to the other checks.

use super::super::history::{Answer, Method, Outcome, Request, RequestId, Version};
use super::super::scenario::{COMPUTE_TIMEOUT, LATENCY};
use super::Facts;
use super::tally::{Check, Tally};

/// The calls that may come before a caller's compute: reads of an index and an entry, and the lease.
const CALLS_PER_MISS: u32 = 12;

impl Facts<'_> {
    pub(super) fn check_shadow(&self, tally: &mut Tally) {
        for (id, request) in self.history.requests.iter().enumerate() {
            if self.scenario.is_shadow(request.process) && request.answer != Answer::Cancelled {
                self.check_shadowed(id, request, tally);
            }
        }
    }

    fn check_shadowed(&self, id: RequestId, request: &Request, tally: &mut Tally) {
        let own = self.history.computes().filter(|(_, compute)| compute.request == id);
        let own: Vec<_> = own.map(|(version, _)| version).collect();
        let details = || format!("{request:?} had {own:?}");
        let is_own = match (request.answer, &own[..]) {
            (Answer::Nothing, []) => request.method == Method::Get,
            (Answer::Nothing, [version]) => version.result == Outcome::Declined,
            (Answer::Value(answer, _), [version]) => answer == version.id,
            // A batch fails as a whole, but may take several runs.
            (Answer::Error, [version]) => {
                version.result == Outcome::Failed || request.method == Method::Batch
            }
            _ => false,
        };
        tally.expect(Check::OwnAnswer, is_own, details);

        let Some(version) = own.first() else { return };
        if self.history.is_troubled(request.process, request.began.at, version.began.at) {
            return tally.excuse(Check::NoWait);
        }
        let waited = version.began.minus(request.began.at);
        tally.expect(Check::NoWait, waited <= CALLS_PER_MISS * 2 * LATENCY, details);
    }

    /// In the shadow a compute goes on for its caller after its time-out, when its flight has failed.
    pub(super) fn has_outlived_flight(&self, version: &Version) -> bool {
        // The time-out of a batch starts while its keys gather.
        let timeout = COMPUTE_TIMEOUT - CALLS_PER_MISS * 2 * LATENCY;
        self.scenario.is_shadow(version.process) && version.ended.at >= version.began.at + timeout
    }
}
