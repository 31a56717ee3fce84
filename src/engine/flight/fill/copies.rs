//! Makes the copies that a fill gives to its waiters and to the near cache.

use std::sync::Arc;
use std::time::Duration;

use super::basis::{Fill, Verdict};
use super::plan::PlannedEntry;
use crate::coherence::{Age, CopyStatus, EntryCopy, Moment, Trusted, doubt};
use crate::engine::draft::Draft;
use crate::engine::parts::Parts;
use crate::engine::permit::Permit;
use crate::store::{Head, Validity};

impl Fill {
    /// The copy of a value whose body is still streaming. It is valid only for the callers who
    /// arrived before the compute began, until it is [confirmed](Self::confirm).
    pub(crate) fn streaming_copy(&self, head: Draft) -> Arc<EntryCopy> {
        let entry = &self.entries(self.head(&head, self.inputs()), head)[0];
        let began = self.valid_as_of();
        let copy = self.copy(entry, &Verdict::Known(Validity::Current), self.began);
        Arc::new(EntryCopy {
            validated_at: began.sequence,
            trusted: Trusted::Until(began.at),
            ..(*copy).clone()
        })
    }

    /// Makes a streaming copy valid for every caller who has arrived so far, or else refuses it to all
    /// who are not yet covered. Without the store, what this process has heard decides.
    pub(crate) async fn confirm(&self, copy: &EntryCopy) -> Arc<EntryCopy> {
        let Parts { coherence, .. } = &*self.parts;
        let sent = coherence.log.now();
        // Some callers wait for a new value rather than take one that is marked stale. So after a soft
        // invalidation too, newcomers wait for the fill, and can then decide.
        let heard = coherence.log.since(copy.validated_at, &copy.target, Some(copy.head()));
        let is_outdated = copy.status == CopyStatus::Refused
            || heard != Validity::Current
            || self.is_outdated_in_store(copy.head()).await;
        if is_outdated {
            let mut refused = copy.clone();
            refused.refuse(self.valid_as_of().at);
            return Arc::new(refused);
        }
        Arc::new(EntryCopy { validated_at: sent.sequence, ..copy.clone() })
    }

    async fn is_outdated_in_store(&self, head: &Head) -> bool {
        let Parts { config, coherence, .. } = &*self.parts;
        match self.check_without_lease(head).await {
            Verdict::Known(validity) => validity != Validity::Current,
            // The store works but cannot tell, so the value is trusted only as long as a near copy.
            Verdict::NoBaseline => {
                coherence.is_store_healthy(&self.target, &head.tags)
                    && self.valid_as_of().at.elapsed() >= config.effective_near_ttl()
            }
            Verdict::Failed(_) => false,
        }
    }

    pub(super) fn copy(
        &self,
        entry: &PlannedEntry,
        verdict: &Verdict,
        sent: Moment,
    ) -> Arc<EntryCopy> {
        let Parts { config, coherence, .. } = &*self.parts;
        let PlannedEntry { target, content } = entry;
        let head = &content.entry.head;
        let began = self.valid_as_of();
        let mut copy = EntryCopy {
            target: target.clone(),
            content: content.clone(),
            status: CopyStatus::Local,
            validated_at: began.sequence,
            generation_read_at: coherence.generations.read_at(head),
            had_no_lease: self
                .compute
                .as_ref()
                .is_some_and(|compute| compute.permit != Permit::Lease),
            trusted: coherence.offline_trust(),
            age: Age::new(sent.at, Duration::ZERO, head),
            checked_through: Default::default(),
            marked_stale: *verdict == Verdict::Known(Validity::MarkedStale),
        };
        match verdict {
            Verdict::Known(Validity::Invalidated) => {
                copy.refuse(began.at);
            }
            Verdict::Known(_) => {
                copy.status = CopyStatus::Confirmed;
                copy.validated_at = sent.sequence;
                copy.trusted = Trusted::Until(sent.at + config.effective_near_ttl());
            }
            // The store came back during the compute, and may have taken an invalidation that
            // this process did not hear.
            Verdict::NoBaseline if coherence.is_store_healthy(target, &head.tags) => {
                copy.trusted = Trusted::Until(began.at + config.effective_near_ttl());
            }
            Verdict::NoBaseline | Verdict::Failed(_) => {}
        }
        if copy.status == CopyStatus::Local {
            copy.age.lapse_by(doubt::end_for_new_value());
        }
        Arc::new(copy)
    }
}
