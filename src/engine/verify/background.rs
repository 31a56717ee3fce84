//! The runs of `verify_hits`. Each takes a slot if one is spare, but no lease, since it stores nothing.

use std::sync::Arc;

use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};
use tracing::{Instrument, Span};

use super::verdict::Check;
use crate::coherence::EntryCopy;
use crate::config::Timeouts;
use crate::engine::compute::{AnyJob, JobContext, SharedJob};
use crate::engine::handle::Engine;
use crate::engine::job::Job;
use crate::engine::permit::Permit;
use crate::limit::{Need, Priority, SlotNews, SlotRequest};
use crate::store::Target;

impl Engine {
    /// Whether the caller, who has had a hit, should [`check`](Self::check) it. `draw` is uniform in [0, 1).
    #[inline]
    pub(crate) fn wants_check(
        &self,
        copy: &EntryCopy,
        now: Instant,
        draw: impl FnOnce() -> f64,
    ) -> bool {
        self.verifier.as_ref().is_some_and(|verifier| verifier.wants_run(copy, now, draw()))
    }

    /// Runs the job in the background and compares its result with `copy`, unless the key has such a run.
    pub(crate) fn check<J: Job>(
        &self,
        copy: &Arc<EntryCopy>,
        timeouts: Timeouts,
        job: impl FnOnce() -> J,
    ) {
        let Some(verifier) = self.verifier.clone() else { return };
        if self.parts.shutdown.holds.is_closed() {
            return;
        }
        let Some(turn) = verifier.claim(copy.target.key.variant) else { return };
        let span = tracing::info_span!(parent: None, "check", namespace = self.namespace.as_str());
        span.follows_from(Span::current());
        let mut job = job();
        let second_run = job.prepare_check();
        let context = self.context(&job, None, timeouts, span.clone());
        let job = SharedJob::new(job, context);
        let Some(check) = Check::begin(&verifier, copy, job.clone(), J::COMPARE, second_run) else {
            return;
        };
        let run = run(check, copy.target.clone(), job);
        let with_turn = async move {
            run.await;
            drop(turn);
        };
        tokio::spawn(with_turn.instrument(span));
    }
}

async fn run(check: Check, target: Arc<Target>, job: Arc<dyn AnyJob>) {
    let JobContext { cache, slot_source, timeouts, .. } = job.context();
    let route = job.route(&target);
    let need = Need { priority: Priority::Check, kind: job.kind(), route, waiters: None };
    let mut slot = SlotRequest::new(Arc::new(Semaphore::new(1)), slot_source.clone(), need);
    // A process that only has hits may first have to ask the store for a share of the limit.
    let news = timeout(cache.config.lease, slot.news(&cache.limiter)).await;
    if !matches!(news, Ok(SlotNews::Granted)) {
        return slot.give_back();
    }
    slot.begin();
    let output = job.clone().run(target, None, Permit::Check).await;
    let outcome = timeout(timeouts.compute, output.whole()).await.ok().flatten();
    if let Some(slot) = slot.take() {
        slot.note_outcome(outcome.as_ref().map(|outcome| outcome.at_origin()));
    }
    if let Some(outcome) = outcome {
        check.conclude(outcome).await;
    }
}
