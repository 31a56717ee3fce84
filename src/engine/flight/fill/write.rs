//! Sends a fill to the store, which also releases the lease.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join;

use super::basis::{Fill, Verdict};
use super::plan::{Plan, PlannedEntry};
use crate::engine::flight::lease::{Baseline, Lease};
use crate::engine::outcome::Outcome;
use crate::engine::parts::Parts;
use crate::store::{
    Call, Finish, Head, Health, OutcomeRecord, Scope, StoreError, Token, Validity, Write,
};

impl Fill {
    pub(super) async fn write(&self, lease: Option<Lease>, plan: &Plan) -> Verdict {
        let head = plan.entries.first().map(|value| &value.content.entry.head);
        let (Some(mut lease), Some(baseline)) = (lease, &self.baseline) else {
            return match head {
                Some(head) => self.check_without_lease(head).await,
                None => Verdict::NoBaseline,
            };
        };
        let finish = self.finish_call(lease.token, baseline, plan);
        let checked = match head {
            Some(head) => self.check(head).await,
            None => Verdict::Known(Validity::Current),
        };
        let verdict = match checked {
            Verdict::Known(Validity::Invalidated) | Verdict::NoBaseline => {
                self.release_without_fill(lease, baseline, &checked).await;
                return checked;
            }
            Verdict::Known(checked) => match self.send(finish.clone(), head).await {
                Ok(written) => Verdict::Known(written.max(checked)),
                Err(error) => Verdict::Failed(error),
            },
            Verdict::Failed(_) => checked,
        };
        match &verdict {
            // If Redis has only paused, other processes still wait for this fill. It is safe to send
            // late, since it needs the lease, and readers check the tags.
            Verdict::Failed(error) if error.is_silence => {
                lease.release.replace(Call::Finish(finish));
            }
            Verdict::Failed(_) => {}
            Verdict::Known(_) | Verdict::NoBaseline => lease.release.disarm(),
        }
        verdict
    }

    /// Sends the fill, and finds out whether the namespace was cleared during the compute.
    async fn send(&self, mut finish: Finish, head: Option<&Head>) -> Result<Validity, StoreError> {
        let Parts { store, coherence, .. } = &*self.parts;
        let check = head.and_then(|head| coherence.generations.check_for_fill(head));
        finish.generation = check.clone();
        let sent = coherence.log.now();
        let written = store.finish(finish);
        let Some(check) = check else {
            let (written, cleared) = join(written, self.check_cleared(head)).await;
            return Ok(written?.max(cleared));
        };
        let written = written.await?;
        if written != Validity::Invalidated {
            coherence.generations.note(check.expected, sent, check.keep);
        }
        Ok(written)
    }

    fn finish_call(&self, token: Token, baseline: &Baseline, plan: &Plan) -> Finish {
        let write = |PlannedEntry { target, content }: &PlannedEntry| Write {
            variant: target.key.variant,
            encoded: content.entry.encoded.clone(),
            keep: content.entry.head.lifetime.kept,
        };
        let outcome = plan.no_fill.as_ref().and_then(Outcome::to_record);
        let config = &self.parts.config;
        let epoch_margin = if config.track_dependencies {
            let longest = self.compute.as_ref().map(|compute| compute.longest_timeout);
            config.horizon(config.compute_timeout.max(longest.unwrap_or_default()))
        } else {
            Duration::ZERO
        };
        let mut writes = plan.stored().iter().map(write);
        let value = writes.next();
        Finish {
            key: self.target.key.clone(),
            token,
            epoch: baseline.epoch.clone(),
            value,
            indexes: writes.collect(),
            epoch_margin,
            max_variants: config.max_variants,
            remove_entry: plan.removes_entry(),
            outcome: outcome.map(|outcome| self.record(outcome, token)),
            generation: None,
        }
    }

    /// Tells the other processes why there is no fill.
    async fn release_without_fill(&self, mut lease: Lease, baseline: &Baseline, why: &Verdict) {
        let store = &self.parts.store;
        // While the shard with the tags or the generation is down, no holder can fill. So each
        // process computes for itself, as for a value that is too large. One failed call does not
        // show that the shard is down.
        let is_other_shard_down = store.health(Scope::Key(&self.target.key)) == Health::Healthy
            && store.health(Scope::All) != Health::Healthy;
        let outcome = match why {
            Verdict::Known(_) => Some(OutcomeRecord::Voided),
            _ if is_other_shard_down => Some(OutcomeRecord::NotStorable),
            _ => None,
        };
        lease.release.replace(Call::Finish(Finish {
            outcome: outcome.map(|outcome| self.record(outcome, lease.token)),
            ..Finish::without_value(self.target.key.clone(), lease.token, baseline.epoch.clone())
        }));
        lease.release().await;
    }

    /// Returns the outcome's record, and how long the store keeps it.
    fn record(&self, outcome: OutcomeRecord, token: Token) -> (Bytes, Duration) {
        let config = &self.parts.config;
        let applies_for = match outcome {
            OutcomeRecord::Failed(_) => config.retry_after,
            OutcomeRecord::Unshareable | OutcomeRecord::NotStorable => config.pass_for,
            OutcomeRecord::Declined { .. }
            | OutcomeRecord::Voided
            | OutcomeRecord::HandedOver(_) => Duration::ZERO,
        };
        (outcome.encode(&token, config.linger()), applies_for + config.linger())
    }
}
