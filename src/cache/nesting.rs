//! A compute, as the calls that are nested inside it see it.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::compute::JobContext;
use super::engine::Engine;
use super::flight::Permit;
use super::inputs::{Follows, Inputs};
use super::limit::ParentSlot;
use super::near::{EntryCopy, Moment};
use crate::store::{Digest, Namespace, Store, is_epoch_tag};

pub(crate) struct RunningCompute {
    cache: CacheIdentity,
    pub variant: Digest,
    parent: Option<Arc<RunningCompute>>,
    /// The slot that nested calls of the same cache may borrow.
    slot: Option<ParentSlot>,
    /// This compute, or one around it, replaces a value that is still being served. It can therefore
    /// afford to wait for inputs that are marked stale.
    pub is_refresh: bool,
    /// The longest time-out of this compute and those around it. What they read has to last that long.
    pub longest_timeout: Duration,
    /// Why the compute may run. The simulation checks that the reason is true.
    pub permit: Permit,
    reads: Mutex<Reads>,
}

/// Tells one cache from others.
#[derive(Clone)]
pub(crate) struct CacheIdentity {
    /// Differs for each cache that was built, with its own flights and near copies.
    pub id: usize,
    pub namespace: Namespace,
    pub store: Store,
    pub tracks_dependencies: bool,
}

#[derive(Default)]
struct Reads {
    /// What is noted of each read, for the compute's entry or for its parent.
    follows: Follows,
    entry_follows: Follows,
    inputs: Inputs,
    /// For each cache that the compute has read.
    first_reads: Vec<FirstRead>,
}

/// When a compute first read a cache. That is after the compute began, so a copy that was valid after
/// this moment had not been invalidated before the compute.
#[derive(Clone, Copy)]
struct FirstRead {
    cache_id: usize,
    at: Moment,
    has_sent_heartbeat: bool,
}

tokio::task_local! {
    static RUNNING: Arc<RunningCompute>;
}

impl RunningCompute {
    pub(super) fn new(context: &JobContext, variant: Digest, permit: Permit) -> Arc<Self> {
        let borrowable = context.slot_source.parent.as_ref();
        let cache = CacheIdentity::clone(&context.cache);
        let own = if cache.tracks_dependencies { Follows::TagsAndKeys } else { Follows::Nothing };
        // If the result is not stored, the compute is a mere part of its parent.
        let of_parent = context.parent.as_ref().map(|parent| parent.follows(&cache));
        let follows = own.max(of_parent.unwrap_or_default());
        let slot = match permit {
            Permit::Lease | Permit::NoLease(_) => Some(ParentSlot::new(borrowable)),
            Permit::Alone(_) => borrowable.cloned(),
        };
        let parent_timeout = context.parent.as_ref().map(|parent| parent.longest_timeout);
        Arc::new(Self {
            cache,
            longest_timeout: context.timeouts.compute.max(parent_timeout.unwrap_or_default()),
            variant,
            parent: context.parent.clone(),
            slot,
            is_refresh: context.is_refresh
                || context.parent.as_ref().is_some_and(|parent| parent.is_refresh),
            permit,
            reads: Mutex::new(Reads { follows, entry_follows: own, ..Reads::default() }),
        })
    }

    /// The compute that the present task runs inside.
    pub(super) fn current() -> Option<Arc<Self>> {
        RUNNING.try_with(Arc::clone).ok()
    }

    #[inline]
    pub(super) fn is_running() -> bool {
        RUNNING.try_with(|_| ()).is_ok()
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

    pub(super) fn is_of(&self, cache: &CacheIdentity, variant: Digest) -> bool {
        self.variant == variant && self.cache.shares_entries_with(cache)
    }

    /// This compute and those around it that belong to that cache, the nearest first.
    fn enclosing(&self, cache_id: usize) -> impl Iterator<Item = &Self> {
        let all = std::iter::successors(Some(self), |compute| compute.parent.as_deref());
        all.filter(move |compute| compute.cache.id == cache_id)
    }
}

/// What the compute reads.
impl RunningCompute {
    /// What the compute's result takes over from entries of that cache.
    pub(super) fn follows(&self, cache: &CacheIdentity) -> Follows {
        if self.cache.shares_entries_with(cache) {
            self.reads.lock().follows
        } else {
            Follows::Nothing
        }
    }

    pub(super) fn inputs(&self) -> Inputs {
        self.reads.lock().inputs.clone()
    }

    /// The part of the inputs that the compute's own entry takes over.
    pub(super) fn inputs_of_entry(&self) -> Inputs {
        let reads = self.reads.lock();
        let mut inputs = Inputs::default();
        inputs.add(&reads.inputs, reads.entry_follows);
        inputs
    }

    /// Adds inputs that come from that cache.
    pub(super) fn add_inputs(&self, cache: &CacheIdentity, inputs: &Inputs) {
        let follows = self.follows(cache);
        self.reads.lock().inputs.add(inputs, follows);
    }

    /// Adds the tags of this compute's result, for the compute around this one.
    pub(super) fn add_own_tags(&self, tags: &[Digest]) {
        self.reads.lock().inputs.tags.extend(tags.iter().filter(|tag| !is_epoch_tag(tag)));
    }

    pub(super) fn note_read(&self, engine: &Engine, copy: &EntryCopy) {
        let is_confirmed = engine.near.was_valid_after(copy, self.first_read(engine).at);
        let inputs = Inputs::of_copy(copy, self.follows(&engine.identity), is_confirmed);
        self.add_inputs(&engine.identity, &inputs);
    }

    /// Whether the compute may use this near copy. The result may be kept for a whole lifetime, so it is
    /// not enough that the copy is trusted for `near_ttl`. One heartbeat usually settles that for all
    /// the copies that the compute reads.
    pub(super) async fn may_use(&self, engine: &Engine, copy: &EntryCopy) -> bool {
        let near = &engine.near;
        let first_read = self.first_read(engine);
        if near.was_valid_after(copy, first_read.at) {
            return true;
        }
        if first_read.has_sent_heartbeat || !near.try_to_prove(copy).await {
            return false;
        }
        let first_reads = &mut self.reads.lock().first_reads;
        if let Some(first) = first_reads.iter_mut().find(|first| first.cache_id == engine.id()) {
            first.has_sent_heartbeat = true;
        }
        near.was_valid_after(copy, first_read.at)
    }

    /// Has to be called before the compute asks that cache for anything.
    pub(super) fn begin_read(&self, engine: &Engine) {
        self.first_read(engine);
    }

    fn first_read(&self, engine: &Engine) -> FirstRead {
        let first_reads = &mut self.reads.lock().first_reads;
        if let Some(first) = first_reads.iter().find(|first| first.cache_id == engine.id()) {
            return *first;
        }
        let first = FirstRead {
            cache_id: engine.id(),
            at: engine.near.log.now(),
            has_sent_heartbeat: false,
        };
        first_reads.push(first);
        first
    }
}

impl CacheIdentity {
    pub(super) fn shares_entries_with(&self, other: &Self) -> bool {
        self.namespace == other.namespace && self.store.is(&other.store)
    }
}
