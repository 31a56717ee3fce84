//! Orders the invalidations that this process hears against its reads and computes.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use parking_lot::RwLock;
use tokio::time::Instant;

use super::copy::EntryCopy;
use crate::store::{Digest, Head, Invalidation, Target, Validity};

/// Tests use few buckets, so that they collide.
const BUCKETS: usize = if cfg!(test) { 16 } else { 1 << 16 };

/// The log remembers at least this many invalidations, and at most twice as many.
const REMEMBERED: usize = 100_000;

/// A copy with more tags and dependencies than this remembers up to where it has been checked.
const FEW: usize = 4;

/// A point in this process's history. The sequence number orders events that the clock cannot.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Moment {
    pub sequence: u64,
    pub at: Instant,
}

impl Moment {
    /// A moment after all that has happened so far. It takes no number, so threads share no counter.
    pub(crate) fn latest(at: Instant) -> Self {
        Self { sequence: u64::MAX, at }
    }
}

pub(crate) struct InvalidationLog {
    next_sequence: AtomicU64,
    /// The latest sequence number of all invalidations that hash to each bucket. Most hits are
    /// cleared by this alone, without a lock.
    buckets: Box<[AtomicU64]>,
    /// The sequence number of the latest invalidation.
    latest: AtomicU64,
    recent: RwLock<Recent>,
}

#[derive(Default)]
struct Recent {
    newer: HashMap<Invalidation, u64>,
    older: HashMap<Invalidation, u64>,
    /// Invalidations up to this sequence number have been forgotten.
    forgotten: u64,
    /// When the latest invalidation was heard.
    latest_time: Option<Instant>,
}

impl InvalidationLog {
    pub(crate) fn new() -> Self {
        let buckets = (0..BUCKETS).map(|_| AtomicU64::new(0)).collect();
        Self {
            next_sequence: AtomicU64::new(1),
            buckets,
            latest: AtomicU64::new(0),
            recent: RwLock::default(),
        }
    }

    pub(crate) fn now(&self) -> Moment {
        Moment { sequence: self.next_sequence.fetch_add(1, SeqCst), at: Instant::now() }
    }

    pub(crate) fn record(&self, what: Invalidation) {
        let recent = &mut *self.recent.write();
        if recent.newer.len() >= REMEMBERED {
            recent.forgotten = recent.older.values().copied().fold(recent.forgotten, u64::max);
            recent.older = std::mem::take(&mut recent.newer);
        }
        let sequence = self.next_sequence.fetch_add(1, SeqCst);
        recent.newer.insert(what, sequence);
        recent.latest_time = Some(Instant::now());
        self.bucket(what).store(sequence, SeqCst);
        self.latest.store(sequence, SeqCst);
    }

    /// What the invalidations after `sequence` mean for an entry of `target`. Without the entry's
    /// head, its tags and dependencies are left out.
    pub(crate) fn since(&self, sequence: u64, target: &Target, head: Option<&Head>) -> Validity {
        target.validity(head, |what| self.has_since(sequence, what))
    }

    /// If any invalidation has ever covered such an entry, returns a time by which it was heard.
    pub(crate) fn latest_time_if_covering(&self, target: &Target, head: &Head) -> Option<Instant> {
        let is_covered = self.since(0, target, Some(head)) != Validity::Current;
        self.recent.read().latest_time.filter(|_| is_covered)
    }

    /// What the invalidations since the copy was validated mean for it.
    #[inline]
    pub(super) fn since_copy(&self, copy: &EntryCopy) -> Validity {
        let latest = self.latest.load(SeqCst);
        if latest <= copy.validated_at || latest == copy.checked_through.get() {
            return Validity::Current;
        }
        let head = copy.head();
        let validity = self.since(copy.validated_at, &copy.target, Some(head));
        if validity == Validity::Current && head.tags.len() + head.dependencies.len() > FEW {
            copy.checked_through.set(latest);
        }
        validity
    }

    #[inline]
    pub(super) fn has_since(&self, sequence: u64, what: Invalidation) -> bool {
        self.bucket(what).load(SeqCst) > sequence && self.latest_of(what) > sequence
    }

    /// Unlike [`has_since`](Self::has_since), this does not count what the log may have forgotten.
    pub(crate) fn has_heard_since(&self, sequence: u64, what: Invalidation) -> bool {
        let Recent { newer, older, .. } = &*self.recent.read();
        newer.get(&what).or(older.get(&what)).is_some_and(|heard| *heard > sequence)
    }

    #[cold]
    fn latest_of(&self, what: Invalidation) -> u64 {
        let Recent { newer, older, forgotten, .. } = &*self.recent.read();
        *newer.get(&what).or(older.get(&what)).unwrap_or(forgotten)
    }

    /// A soft invalidation shares the bucket of the hard one, so a hit reads one cache line for both.
    fn bucket(&self, what: Invalidation) -> &AtomicU64 {
        let Digest([a, b, ..]) = what.digest();
        &self.buckets[usize::from(u16::from_le_bytes([a, b])) % BUCKETS]
    }
}
