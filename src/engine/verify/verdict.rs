//! Compares one run with its entry, and reports what two runs have shown.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use crate::coherence::{EntryCopy, Named};
use crate::engine::compute::{AnyJob, JobContext};
use crate::engine::job::Output;
use crate::engine::outcome::Outcome;
use crate::engine::parts::Parts;
use crate::engine::replicas::Sharing;
use crate::engine::sample::{Compare, Sample};
use crate::engine::suspects::{SecondRun, Suspect, Verifier, claims_to_be_current};
use crate::route::Route;
use crate::stats::{Counters, Event};
use crate::store::{Invalidation, Tag};

/// A log line names no more tags than this.
const MAX_LOGGED_TAGS: usize = 32;

/// One run's comparison with the copy that its caller has hit.
pub(crate) struct Check {
    verifier: Arc<Verifier>,
    copy: Arc<EntryCopy>,
    job: Arc<dyn AnyJob>,
    compare: Compare,
    /// The job no longer knows it once it has run.
    route: Route,
    began: Instant,
    /// Set if this is the second run.
    first: Option<Arc<Suspect>>,
    second_run: Option<SecondRun>,
}

impl Check {
    /// Has to be called before the job runs. Returns `None` for a copy that cannot be held to account.
    pub(crate) fn begin(
        verifier: &Arc<Verifier>,
        copy: &Arc<EntryCopy>,
        job: Arc<dyn AnyJob>,
        compare: Compare,
        second_run: Option<SecondRun>,
    ) -> Option<Self> {
        let began = Instant::now();
        if !claims_to_be_current(copy, began) {
            return None;
        }
        Some(Self {
            verifier: verifier.clone(),
            copy: copy.clone(),
            route: job.route(&copy.target),
            job,
            compare,
            began,
            first: verifier.take_suspect(copy, began),
            second_run,
        })
    }

    pub(crate) async fn conclude(self, outcome: Outcome) {
        let Some(sample) = sample_of(outcome, self.job.context()) else { return };
        if let Some(first) = &self.first {
            return self.judge(first, &sample).await;
        }
        let Some(differences) = (self.compare)(&Sample::of_copy(&self.copy), &sample) else {
            return;
        };
        if differences.is_empty() {
            return self.counters().count(Event::VerifiedSame);
        }
        tracing::debug!(
            namespace = self.counters().namespace(),
            key = %self.copy.target.key.variant,
            differs = differences.join(", "),
            "a run differs from its entry; a hit after 1 s will give a second run"
        );
        let entry_id = self.copy.content.entry.id();
        let suspect = Suspect {
            entry_id,
            sample,
            differences,
            began: self.began,
            ended: Instant::now(),
            second_run: self.second_run,
        };
        self.verifier.add_suspect(&self.copy, suspect);
    }

    /// Like [`conclude`](Self::conclude), for a body that may still stream.
    pub(crate) async fn conclude_when_whole(self, output: Output) {
        if let Some(outcome) = output.whole().await {
            self.conclude(outcome).await;
        }
    }

    async fn judge(&self, first: &Suspect, second: &Sample) {
        let Some(between_runs) = (self.compare)(&first.sample, second) else { return };
        if self.may_be_explained(first).await {
            return;
        }
        if between_runs.is_empty() {
            self.heal(&first.differences).await;
        } else {
            self.report_unstable(&between_runs, second);
        }
    }

    /// Whether a write that was properly invalidated may account for the difference. The store is
    /// asked, since the invalidation's message may be late or lost. Without an answer, it may.
    async fn may_be_explained(&self, first: &Suspect) -> bool {
        let parts = self.parts();
        let EntryCopy { target, .. } = &*self.copy;
        let asked = parts.coherence.log.now();
        // On a cluster, a read would make do with a generation from a moment ago.
        let generation = parts.coherence.generations.get(Duration::ZERO, Duration::ZERO).await;
        if generation.is_none_or(|known| known.asked.sequence < asked.sequence) {
            return true;
        }
        let Ok(read) = parts.reader.read_store(target).await else { return true };
        let is_still_current = read.copy.is_some_and(|stored| {
            stored.is_same_fill(&self.copy) && claims_to_be_current(&stored, Instant::now())
        });
        if !is_still_current {
            return true;
        }
        let lagging =
            parts.replicas_caught_up(target, self.copy.head(), first.began, Sharing::Fleet);
        lagging.await.is_some()
    }

    async fn heal(&self, differences: &[String]) {
        let key = &self.copy.target.key;
        let tags = self.copy.head().named_tags();
        let tags: Vec<_> = tags.iter().take(MAX_LOGGED_TAGS).map(Tag::describe).collect();
        tracing::warn!(
            namespace = key.namespace.as_str(),
            layer = self.counters().name(),
            route = &**self.route.name(),
            key = %key.variant,
            age = %format_args!("{:.1?}", self.copy.age(Instant::now())),
            tags = %format_args!("[{}]", tags.join(", ")),
            differs = differences.join(", "),
            "a hit was outdated: the origin answers otherwise, and no invalidation explains it. A \
             write may lack a key or tag, or the key may lack what the answer depends on. The entry \
             is invalidated"
        );
        // The invalidator logs a failure, and replays.
        let _ = self
            .parts()
            .invalidator
            .send(vec![Named::from(Invalidation::Resource(key.resource))])
            .await;
        self.counters().count(Event::VerifiedOutdated);
    }

    fn report_unstable(&self, differences: &[String], second: &Sample) {
        let counters = self.counters();
        if counters.is_first_remark(&self.route, "unstable answer") {
            let from_entry = (self.compare)(&Sample::of_copy(&self.copy), second);
            let cause = if from_entry.is_some_and(|differences| differences.is_empty()) {
                "something of the caller's that is not in the key, since one run gave the entry's answer"
            } else {
                "a clock, something of the caller's that is not in the key, or frequent writes that \
                 lack a key or tag"
            };
            tracing::warn!(
                namespace = counters.namespace(),
                layer = counters.name(),
                route = &**self.route.name(),
                key = %self.copy.target.key.variant,
                differs = differences.join(", "),
                likely_cause = cause,
                "an answer is unstable: two runs differ from each other. The entry stays. This is \
                 logged once for each route"
            );
        }
        counters.count(Event::VerifiedUnstable);
    }

    fn parts(&self) -> &Parts {
        &self.job.context().cache
    }

    fn counters(&self) -> &Counters {
        &self.job.context().counters
    }
}

/// Returns `None` if the run shows nothing: it has failed, or has read inputs that may be old.
fn sample_of(outcome: Outcome, context: &JobContext) -> Option<Sample> {
    if context.running.get()?.doubts().any() {
        return None;
    }
    match outcome {
        Outcome::Value(draft) => {
            let body = match &draft.body[..] {
                [whole] => whole.clone(),
                pieces => Bytes::from(pieces.concat()),
            };
            Some(Sample::Storable { meta: draft.meta, body })
        }
        Outcome::Failed(..) => None,
        _ => Some(Sample::Unstorable { status: context.findings().unstorable_status()? }),
    }
}
