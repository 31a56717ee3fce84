//! What a caller inside a compute takes from that compute, and what it adds to its inputs.

use std::sync::Arc;

use bytes::Bytes;
use tokio::time::Instant;

use super::Caller;
use crate::coherence::{EntryCopy, Freshness};
use crate::engine::compute::JobContext;
use crate::engine::job::Job;
use crate::engine::nesting::RunningCompute;

impl<J: Job> Caller<'_, J> {
    pub(super) fn recall(&self, parent: &RunningCompute) -> Option<Arc<EntryCopy>> {
        parent.recall(&self.engine.parts, self.target.key.variant, |copy| {
            copy.freshness(Instant::now()) <= Freshness::Stale && !self.rejected.is_unreadable(copy)
        })
    }

    pub(super) fn note_read(&self, copy: &EntryCopy) {
        let Some(parent) = &self.job.context.parent else { return };
        if self.has_recalled {
            // The parent's fill confirms the copy, as one of its dependencies.
            parent.note_input(&self.engine.parts, copy, true);
        } else {
            parent.note_read(&self.engine.parts, copy);
        }
    }

    /// Makes the compute around this caller depend on the key, when the answer comes from no entry.
    /// If a compute of the key has begun already, `earlier` is the epoch from before that.
    pub(super) async fn note_absence(&self, earlier: Option<Bytes>) {
        let parent = self.job.context.parent.as_ref();
        let Some(parent) = parent.filter(|parent| parent.follows_keys_of(&self.engine.parts))
        else {
            return;
        };
        let present = self.engine.epoch_for(parent, &self.target).await;
        parent.note_absence(
            &self.engine.parts,
            self.target.key.resource,
            earlier.or(present).as_deref(),
        );
    }

    /// Passes on what this caller's own compute has read, to the compute around the caller.
    pub(super) fn note_own_inputs(&self) {
        let JobContext { parent, running, cache, .. } = &self.job.context;
        if let (Some(parent), Some(own)) = (parent, running.get()) {
            parent.add_inputs(cache, &own.inputs());
        }
    }
}
