//! A compute, as the calls that are nested inside it see it.

use std::sync::Arc;

use super::compute::JobContext;
use super::flight::Permit;
use super::limit::ParentSlot;
use crate::store::Digest;

pub(crate) struct RunningCompute {
    cache_id: usize,
    variant: Digest,
    parent: Option<Arc<RunningCompute>>,
    /// The slot that nested calls of the same cache may borrow.
    slot: Option<ParentSlot>,
}

tokio::task_local! {
    static RUNNING: Arc<RunningCompute>;
}

impl RunningCompute {
    pub(super) fn new(context: &JobContext, variant: Digest, permit: Permit) -> Arc<Self> {
        let borrowable = context.slot_source.parent.as_ref();
        let slot = match permit {
            Permit::Lease | Permit::NoLease(_) => Some(ParentSlot::new(borrowable)),
            // Such a compute has no slot, so it can lend only what it may borrow.
            Permit::Alone(_) => borrowable.cloned(),
        };
        Arc::new(Self { cache_id: context.cache_id, variant, parent: context.parent.clone(), slot })
    }

    /// The compute that the present task runs inside.
    pub(super) fn current() -> Option<Arc<Self>> {
        RUNNING.try_with(Arc::clone).ok()
    }

    /// Runs `work` as a part of this compute.
    pub(super) fn around<F: Future>(self: Arc<Self>, work: F) -> impl Future<Output = F::Output> {
        RUNNING.scope(self, work)
    }

    /// The slot that a call of that cache may borrow.
    pub(super) fn lendable_slot(&self, cache_id: usize) -> Option<ParentSlot> {
        self.enclosing(cache_id).next()?.slot.clone()
    }

    /// Whether this or an enclosing compute is of that very key, so that a call would wait for itself.
    pub(super) fn computes(&self, cache_id: usize, variant: Digest) -> bool {
        self.enclosing(cache_id).any(|compute| compute.variant == variant)
    }

    /// This compute and those around it that belong to that cache, the nearest first.
    fn enclosing(&self, cache_id: usize) -> impl Iterator<Item = &Self> {
        let all = std::iter::successors(Some(self), |compute| compute.parent.as_deref());
        all.filter(move |compute| compute.cache_id == cache_id)
    }
}
