//! A compute, as the calls that are nested inside it see it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;

use super::inputs::{Doubts, Follows, Inputs};
use super::memo::{Memo, Recalled};
use super::parts::Parts;
use super::permit::Permit;
use crate::coherence::{EntryCopy, Moment};
use crate::limit::ParentSlot;
use crate::store::{Digest, Invalidation, Tag};

pub(crate) struct RunningCompute {
    cache: Arc<Parts>,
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
    /// Only that of the [outermost](Self::outermost) compute is used.
    memo: Memo,
    /// A body may still stream, and read more.
    has_returned: AtomicBool,
}

/// Where the call that a compute is for was made.
pub(super) struct CallSite<'a> {
    pub cache: &'a Arc<Parts>,
    pub parent: Option<&'a Arc<RunningCompute>>,
    pub parent_slot: Option<&'a ParentSlot>,
    pub timeout: Duration,
    pub is_refresh: bool,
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
    pub(super) fn new(call: &CallSite<'_>, variant: Digest, permit: Permit) -> Arc<Self> {
        let cache = call.cache.clone();
        // Under `shadow`, the run of a batch may be inside the compute of a hit, and fill other keys.
        let is_followed = cache.config.track_dependencies && permit != Permit::Check;
        let own = if is_followed { Follows::TagsAndKeys } else { Follows::Nothing };
        // If the result is not stored, the compute is a mere part of its parent.
        let of_parent = call.parent.map(|parent| parent.follows(&cache));
        let follows = own.max(of_parent.unwrap_or_default());
        let slot = match permit {
            Permit::Lease | Permit::NoLease(_) | Permit::Check => {
                Some(ParentSlot::new(call.parent_slot))
            }
            Permit::Alone(_) => call.parent_slot.cloned(),
        };
        let parent_timeout = call.parent.map(|parent| parent.longest_timeout);
        Arc::new(Self {
            cache,
            longest_timeout: call.timeout.max(parent_timeout.unwrap_or_default()),
            variant,
            parent: call.parent.cloned(),
            slot,
            is_refresh: call.is_refresh || call.parent.is_some_and(|parent| parent.is_refresh),
            permit,
            reads: Mutex::new(Reads { follows, entry_follows: own, ..Reads::default() }),
            memo: Memo::default(),
            has_returned: AtomicBool::new(false),
        })
    }

    /// The compute that the present task runs inside.
    pub(crate) fn current() -> Option<Arc<Self>> {
        RUNNING.try_with(Arc::clone).ok()
    }

    #[inline]
    pub(super) fn is_running() -> bool {
        RUNNING.try_with(|_| ()).is_ok()
    }

    /// Runs `work` as a part of this compute.
    pub(crate) fn around<F: Future>(self: Arc<Self>, work: F) -> impl Future<Output = F::Output> {
        RUNNING.scope(self, work)
    }

    /// The slot that a call of that cache may borrow.
    pub(crate) fn lendable_slot(&self, cache_id: usize) -> Option<ParentSlot> {
        self.enclosing(cache_id).next()?.slot.clone()
    }

    /// Whether this or an enclosing compute is of that cache.
    pub(super) fn is_inside(&self, cache_id: usize) -> bool {
        self.enclosing(cache_id).next().is_some()
    }

    /// Whether this or an enclosing compute is of that very key, so that a call would wait for itself.
    pub(super) fn computes(&self, cache_id: usize, variant: Digest) -> bool {
        self.enclosing(cache_id).any(|compute| compute.variant == variant)
    }

    pub(crate) fn is_of(&self, cache: &Parts, variant: Digest) -> bool {
        self.variant == variant && self.cache.shares_entries_with(cache)
    }

    /// This compute and those around it that belong to that cache, the nearest first.
    fn enclosing(&self, cache_id: usize) -> impl Iterator<Item = &Self> {
        self.outwards().filter(move |compute| compute.cache.id() == cache_id)
    }

    fn outwards(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |compute| compute.parent.as_deref())
    }
}

/// The memo.
impl RunningCompute {
    /// This compute and those around it, up to the first of another cache.
    fn sharing_memo(&self) -> impl Iterator<Item = &Self> {
        self.outwards().take_while(|compute| compute.cache.id() == self.cache.id())
    }

    fn outermost(&self) -> &Self {
        self.sharing_memo().last().unwrap_or(self)
    }

    /// Keeps this compute's result for the other calls of the compute around it.
    pub(super) fn remember(&self, copy: &Arc<EntryCopy>, valid_as_of: Moment) {
        let outermost = self.outermost();
        // Only dependencies keep a result of an old value from being stored.
        if self.cache.config.track_dependencies && !std::ptr::eq(self, outermost) {
            outermost.memo.remember(copy, valid_as_of);
        }
    }

    /// Returns what another nested call has computed for this key, if it is `usable`.
    pub(super) fn recall(
        &self,
        cache: &Parts,
        variant: Digest,
        usable: impl FnOnce(&EntryCopy) -> bool,
    ) -> Option<Arc<EntryCopy>> {
        // The waiters of a streaming body have been admitted already.
        let has_returned = |compute: &Self| compute.has_returned.load(SeqCst);
        if self.cache.id() != cache.id() || self.sharing_memo().any(has_returned) {
            return None;
        }
        let remembered = self.outermost().memo.recall(variant)?;
        if !usable(&remembered.copy) {
            return None;
        }
        let inputs = Inputs::of_memo(Recalled::of(&remembered));
        for compute in self.sharing_memo() {
            compute.add_inputs(cache, &inputs);
        }
        Some(remembered.copy)
    }

    /// Keeps the computes around the present task from recalling what this invalidation covers.
    pub(crate) fn note_write(what: Invalidation) {
        let Some(running) = Self::current() else { return };
        for compute in running.outwards() {
            compute.memo.note_write(what);
        }
    }

    pub(super) fn note_return(&self) {
        self.has_returned.store(true, SeqCst);
    }

    /// Set if the compute has recalled a value.
    pub(super) fn recalled(&self) -> Option<Recalled> {
        self.reads.lock().inputs.recalled
    }
}

/// What the compute reads.
impl RunningCompute {
    /// What the compute's result takes over from entries of that cache.
    pub(super) fn follows(&self, cache: &Parts) -> Follows {
        if self.cache.shares_entries_with(cache) {
            self.reads.lock().follows
        } else {
            Follows::Nothing
        }
    }

    pub(crate) fn inputs(&self) -> Inputs {
        self.reads.lock().inputs.clone()
    }

    pub(super) fn doubts(&self) -> Doubts {
        self.reads.lock().inputs.doubts
    }

    /// The part of the inputs that the compute's own entry takes over.
    pub(super) fn inputs_of_entry(&self) -> Inputs {
        let reads = self.reads.lock();
        let mut inputs = Inputs::default();
        inputs.add(&reads.inputs, reads.entry_follows);
        inputs
    }

    /// Adds inputs that come from that cache.
    pub(crate) fn add_inputs(&self, cache: &Parts, inputs: &Inputs) {
        let follows = self.follows(cache);
        self.reads.lock().inputs.add(inputs, follows);
    }

    /// Adds the tags of this compute's result, for the compute around this one.
    pub(crate) fn add_own_tags(&self, tags: &[Tag]) {
        self.reads.lock().inputs.tags.extend(tags.iter().cloned());
    }

    pub(super) fn note_read(&self, cache: &Parts, copy: &EntryCopy) {
        let is_confirmed = cache.coherence.was_valid_after(copy, self.first_read(cache).at);
        self.note_input(cache, copy, is_confirmed);
    }

    pub(super) fn note_input(&self, cache: &Parts, copy: &EntryCopy, is_confirmed: bool) {
        let inputs = Inputs::of_copy(copy, self.follows(cache), is_confirmed);
        self.add_inputs(cache, &inputs);
    }

    /// Makes the result depend on a key that gives the compute no entry, so that a later `set` or
    /// invalidation of the key reaches it. `epoch` must be from before the key was looked at.
    pub(super) fn note_absence(&self, cache: &Parts, resource: Digest, epoch: Option<&[u8]>) {
        let mut inputs = Inputs::default();
        // Without an epoch, this process's own invalidations of the key still reach the result.
        inputs.add_resource(resource, epoch.unwrap_or_default());
        inputs.doubts.is_unconfirmed = epoch.is_none();
        self.add_inputs(cache, &inputs);
    }

    pub(super) fn follows_keys_of(&self, cache: &Parts) -> bool {
        self.follows(cache) == Follows::TagsAndKeys
    }

    /// Whether the compute may use this near copy. The result may be kept for a whole lifetime, so it is
    /// not enough that the copy is trusted for `near_ttl`. One heartbeat usually settles that for all
    /// the copies that the compute reads.
    pub(super) async fn may_use(&self, cache: &Parts, copy: &EntryCopy) -> bool {
        let coherence = &cache.coherence;
        let first_read = self.first_read(cache);
        if coherence.was_valid_after(copy, first_read.at) {
            return true;
        }
        if first_read.has_sent_heartbeat || !coherence.try_to_prove(copy).await {
            return false;
        }
        let first_reads = &mut self.reads.lock().first_reads;
        if let Some(first) = first_reads.iter_mut().find(|first| first.cache_id == cache.id()) {
            first.has_sent_heartbeat = true;
        }
        coherence.was_valid_after(copy, first_read.at)
    }

    /// Has to be called before the compute asks that cache for anything.
    pub(super) fn begin_read(&self, cache: &Parts) {
        self.first_read(cache);
    }

    fn first_read(&self, cache: &Parts) -> FirstRead {
        let first_reads = &mut self.reads.lock().first_reads;
        if let Some(first) = first_reads.iter().find(|first| first.cache_id == cache.id()) {
            return *first;
        }
        let first = FirstRead {
            cache_id: cache.id(),
            at: cache.coherence.log.now(),
            has_sent_heartbeat: false,
        };
        first_reads.push(first);
        first
    }
}
