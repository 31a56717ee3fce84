//! Gives each thread its own handles to the copies that it hits most.
//!
//! A hit in the map writes to a shard's lock and to reference counts, and all threads that hit one
//! key wait for those cache lines. A hit through a [`Handle`] writes only to its thread's memory. A
//! handle leads to the map's own copy, whose validity is checked on every hit, and goes when that
//! copy leaves the map.

use std::any::Any;
use std::hash::BuildHasher;
use std::ops::Deref;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use quick_cache::DefaultHashBuilder;
use tokio::time::Instant;

use crate::coherence::EntryCopy;
use crate::store::Entry;
use crate::stripe::{STRIPES, stripe};

/// What a copy or a handle costs beside its bytes: its structures, its place in the map, the allocator's share.
pub(super) const OVERHEAD: usize = 1300;

/// Parsed headers take several times their stored size.
pub(super) const PARSED_FACTOR: usize = 3;

/// How many keys a thread can have handles for.
const COUNTERS: usize = 32;

/// A multiple of [`COUNTERS`], so that all names of a bucket have the same counter.
const BUCKETS: usize = 1024;

/// A key is hot in a thread that hits it this often in one [`PERIOD`]. Tests make most keys hot.
const HOT: u64 = if cfg!(test) { 2 } else { 32 };

/// The first hit of each period goes to the map, which would otherwise evict the copy as unused.
const PERIOD: Duration = Duration::from_millis(100);

const _: () = assert!(STRIPES <= u64::BITS as usize, "each stripe needs a bit in `holders`");

/// The copy that a near hit has found.
pub(crate) enum NearHit {
    Shared(Arc<EntryCopy>),
    Hot(Arc<Handle>),
}

impl NearHit {
    /// For a hot key, returns a parsed form of the entry that only this thread uses.
    pub(crate) fn parsed_for_thread<T: Any + Send + Sync>(
        &self,
        parse: fn(&Entry) -> Option<T>,
    ) -> Option<&T> {
        let Self::Hot(handle) = self else { return None };
        let boxed = || parse(&handle.copy.content.entry).map(|parsed| Box::new(parsed) as _);
        handle.parsed.get_or_init(boxed).as_ref()?.downcast_ref()
    }
}

impl Deref for NearHit {
    type Target = Arc<EntryCopy>;

    fn deref(&self) -> &Arc<EntryCopy> {
        match self {
            Self::Shared(copy) => copy,
            Self::Hot(handle) => &handle.copy,
        }
    }
}

pub(crate) struct Handle {
    copy: Arc<EntryCopy>,
    parsed: OnceLock<Option<Box<dyn Any + Send + Sync>>>,
    /// Gets this handle's size back.
    room: Arc<AtomicUsize>,
}

impl Handle {
    /// The copy itself counts against the map.
    fn size(copy: &EntryCopy) -> usize {
        OVERHEAD + PARSED_FACTOR * copy.head().meta.len()
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.room.fetch_add(Self::size(&self.copy), SeqCst);
    }
}

/// Counts one key's hits in one thread.
#[derive(Default)]
struct HitCounter {
    hash: u64,
    /// The hits in this period.
    hits: u64,
    period_end: Option<Instant>,
    handle: Option<Arc<Handle>>,
}

impl HitCounter {
    /// Starts a period for the key, unless another key is hot and may be about to start its next.
    fn start_period(&mut self, hash: u64, now: Instant) {
        if self.hash != hash {
            if self.hits >= HOT && self.period_end.is_some_and(|end| now < end + PERIOD) {
                return;
            }
            self.hash = hash;
            self.handle = None;
        }
        self.hits = 0;
        self.period_end = Some(now + PERIOD);
    }
}

#[derive(Default)]
#[repr(align(128))]
struct Stripe(Mutex<[HitCounter; COUNTERS]>);

pub(super) struct HotKeys {
    /// Each is made on its thread's first hit.
    stripes: [OnceLock<Box<Stripe>>; STRIPES],
    /// For each bucket of names, a bit for each stripe that may have a handle. A bit changes only
    /// under its stripe's lock.
    holders: Box<[AtomicU64]>,
    /// The bytes that are left for handles.
    room: Arc<AtomicUsize>,
    hasher: DefaultHashBuilder,
}

impl HotKeys {
    pub(super) fn new(size: usize) -> Self {
        Self {
            stripes: [const { OnceLock::new() }; STRIPES],
            holders: (0..BUCKETS).map(|_| AtomicU64::new(0)).collect(),
            room: Arc::new(AtomicUsize::new(size)),
            hasher: DefaultHashBuilder::default(),
        }
    }

    /// Counts a hit, and returns this thread's handle if the key is hot. `in_map` returns the map's copy.
    ///
    /// `in_map` runs under the stripe's lock and after the bit is set, because of this race:
    ///
    /// 1. This thread takes the copy from the map.
    /// 2. Another replaces the copy, and finds no handle to [`forget`](Self::forget).
    /// 3. This thread keeps a handle to the old copy.
    #[inline]
    pub(super) fn hit(
        &self,
        name: &[u8],
        now: Instant,
        in_map: impl FnOnce() -> Option<Arc<EntryCopy>>,
    ) -> Option<Arc<Handle>> {
        let hash = self.hasher.hash_one(name);
        let stripe = stripe();
        let mut counters = self.stripes[stripe].get_or_init(Box::default).0.lock();
        let counter = &mut counters[hash as usize % COUNTERS];
        if counter.period_end.is_none_or(|end| now >= end) {
            counter.start_period(hash, now);
            return None;
        }
        if counter.hash != hash {
            return None;
        }
        counter.hits += 1;
        if counter.handle.is_none() && counter.hits.is_multiple_of(HOT) {
            self.holders[bucket(hash)].fetch_or(1 << stripe, SeqCst);
            counter.handle = self.new_handle(in_map()?);
        }
        counter.handle.as_ref().filter(|handle| *handle.copy.target.name == *name).cloned()
    }

    #[cold]
    fn new_handle(&self, copy: Arc<EntryCopy>) -> Option<Arc<Handle>> {
        let size = Handle::size(&copy);
        self.room.fetch_update(SeqCst, SeqCst, |room| room.checked_sub(size)).ok()?;
        Some(Arc::new(Handle { copy, parsed: OnceLock::new(), room: self.room.clone() }))
    }

    /// Drops every thread's handle for `name`. Call this after its copy has left the map, and
    /// without holding a lock of the map.
    pub(super) fn forget(&self, name: &[u8]) {
        self.forget_bucket(bucket(self.hasher.hash_one(name)));
    }

    /// Like [`forget`](Self::forget), for all names. Keys that are still hot get new handles.
    pub(super) fn forget_all(&self) {
        for bucket in 0..BUCKETS {
            self.forget_bucket(bucket);
        }
    }

    fn forget_bucket(&self, index: usize) {
        let holders = self.holders[index].load(SeqCst);
        if holders == 0 {
            return;
        }
        for stripe in (0..STRIPES).filter(|stripe| holders & (1 << stripe) != 0) {
            let Some(counters) = self.stripes[stripe].get() else { continue };
            let mut counters = counters.0.lock();
            let counter = &mut counters[index % COUNTERS];
            let is_in_bucket = bucket(counter.hash) == index;
            let handle = counter.handle.take_if(|_| is_in_bucket);
            self.holders[index].fetch_and(!(1 << stripe), SeqCst);
            // A large value takes long to free, and the stripe's thread must not wait for that.
            drop(counters);
            drop(handle);
        }
    }
}

fn bucket(hash: u64) -> usize {
    hash as usize % BUCKETS
}
