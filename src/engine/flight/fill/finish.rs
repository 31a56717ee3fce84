//! The steps of a fill, in their order.

use super::basis::{Fill, Verdict};
use crate::engine::flight::lease::Lease;
use crate::engine::markers::Marker;
use crate::engine::outcome::{Outcome, SharedOutcome};
use crate::engine::parts::Parts;
use crate::stats::Event;
use crate::store::Validity;

pub(crate) struct Filled {
    /// What to tell the waiters.
    pub outcome: SharedOutcome,
    pub verdict: Verdict,
    pub has_removed_entry: bool,
}

impl Fill {
    pub(crate) async fn finish(self, lease: Option<Lease>, outcome: Outcome) -> Filled {
        let Parts { counters, coherence, near, .. } = &*self.parts;
        let plan = self.plan(outcome, lease.is_some()).await;
        if let Some(value) = plan.stored().first() {
            coherence.failovers.watch(value.content.entry.head.lifetime.kept);
        }
        let sent = coherence.log.now();
        let token = lease.as_ref().map(|lease| lease.token);
        let verdict = self.write(lease, &plan).await;
        let copies: Vec<_> =
            plan.entries.iter().map(|entry| self.copy(entry, &verdict, sent)).collect();

        if verdict == Verdict::Known(Validity::Invalidated) && !plan.stored().is_empty() {
            counters.count(Event::RefusedFill);
            if let Some(token) = token.filter(|_| self.compute.is_some()) {
                self.hand_over(&plan, token);
            }
        }
        if plan.removes_entry() {
            near.remove_older(&self.target.name, coherence.log.now().sequence);
        }
        for copy in &copies[..plan.stored().len()] {
            if !coherence.is_invalidated(copy) {
                near.insert(copy);
            }
        }
        if let Some(compute) = &self.compute
            && matches!(plan.no_fill, None | Some(Outcome::NotStorable))
        {
            for copy in &copies {
                compute.remember(copy, self.valid_as_of());
            }
        }
        let is_recorded = token.is_some() && matches!(verdict, Verdict::Known(_));
        let has_removed_entry = is_recorded && plan.removes_entry();
        let outcome = match (plan.no_fill, copies.into_iter().next()) {
            (None | Some(Outcome::NotStorable), Some(value)) => Outcome::Value(value),
            (no_fill, _) => no_fill.unwrap_or(Outcome::Voided),
        };
        self.mark(&outcome, is_recorded);
        Filled { outcome, verdict, has_removed_entry }
    }

    /// Remembers what the outcome means for the key's next callers in this process.
    fn mark(&self, outcome: &SharedOutcome, is_recorded: bool) {
        let Parts { config, markers, .. } = &*self.parts;
        let variant = self.target.key.variant;
        match outcome {
            // The compute has waited for newer inputs and got none, so another would get none either.
            Outcome::Value(copy)
                if copy.head().lifetime.fresh.is_zero()
                    && copy.head().is_provisional
                    && self.has_waited_for_inputs() =>
            {
                markers.set(variant, Marker::BackOff, config.retry_after);
            }
            Outcome::Value(_) => markers.remove(variant),
            // Another process can clear the store's record, so the store is soon asked again.
            Outcome::Unshareable if is_recorded => {
                markers.set(
                    variant,
                    Marker::HitForPass,
                    config.pass_for.min(config.effective_near_ttl()),
                );
            }
            Outcome::Unshareable => markers.set(variant, Marker::HitForPass, config.pass_for),
            Outcome::Failed(..) | Outcome::NotStorable => {
                markers.set(variant, Marker::BackOff, config.retry_after);
            }
            Outcome::Declined { .. } | Outcome::Voided => {}
        }
    }

    fn has_waited_for_inputs(&self) -> bool {
        !self.parts.config.serve_marked_stale
            || self.compute.as_ref().is_some_and(|compute| compute.is_refresh)
    }
}
