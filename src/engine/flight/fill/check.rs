//! Asks whether an invalidation has come during the compute.

use std::time::Duration;

use futures_util::future::join;

use super::basis::{Fill, Verdict};
use crate::engine::parts::Parts;
use crate::store::{Epoch, Head, Validity};

impl Fill {
    /// Checks for the invalidations that do not void a lease: those of tags, of dependencies and of
    /// the canonical URL, and those that the store has yet to take.
    pub(super) async fn check(&self, head: &Head) -> Verdict {
        let Parts { config, coherence, reader, .. } = &*self.parts;
        let target = &self.target;
        if !self.baseline.as_ref().is_some_and(|baseline| baseline.covers(target, head)) {
            return Verdict::NoBaseline;
        }
        if self.recalled().is_some_and(|recalled| recalled.generation != head.generation) {
            return Verdict::Known(Validity::Invalidated);
        }
        let heard = coherence.log.since(self.valid_as_of().sequence, target, Some(head));
        let unsent = coherence.backlog.validity(target, head).min(heard);
        if unsent == Validity::Invalidated {
            return Verdict::Known(unsent);
        }
        match reader
            .check_tags_and_dependencies(target, head, head.lifetime.kept + config.lease)
            .await
        {
            Ok(Validity::Invalidated) if heard != Validity::Invalidated => {
                reader.forget_ended_dependencies(head).await;
                Verdict::Known(Validity::Invalidated)
            }
            // Callers take a marked value for no older than its compute, which this one is.
            Ok(checked)
                if unsent.max(checked) == Validity::MarkedStale && self.has_older_input() =>
            {
                Verdict::Known(Validity::Invalidated)
            }
            Ok(checked) => Verdict::Known(unsent.max(checked)),
            Err(error) => Verdict::Failed(error),
        }
    }

    pub(super) async fn check_without_lease(&self, head: &Head) -> Verdict {
        let checked = self.check(head).await;
        let Verdict::Known(checked) = checked else { return checked };
        let epoch = self.parts.store.read_epoch(self.target.key.clone());
        match join(epoch, self.check_cleared(Some(head))).await {
            (Ok(Epoch(epoch)), cleared) => {
                Verdict::Known(checked.max(head.validity(&epoch)).max(cleared))
            }
            (Err(error), _) => Verdict::Failed(error),
        }
    }

    /// Checks whether the namespace was cleared during the compute, and makes the generation last as
    /// long as the entry. Readers of the store check for themselves, so this can share the fill's
    /// round trip.
    pub(super) async fn check_cleared(&self, head: Option<&Head>) -> Validity {
        let Some(head) = head else { return Validity::Current };
        match self.parts.coherence.generations.get(Duration::ZERO, head.lifetime.kept).await {
            Some(known) if known.generation.admits(head) => Validity::Current,
            _ => Validity::Invalidated,
        }
    }
}
