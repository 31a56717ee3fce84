//! A copy of an entry in this process, and what is known about it.

use std::any::{Any, TypeId};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::time::Instant;

use super::doubt;
use crate::error::LONGEST;
use crate::store::{Entry, Head, Target};

/// What a job needs to read a streaming body from its first byte.
pub(crate) type LiveBody = Arc<dyn Any + Send + Sync>;

/// An entry, with room for a job to keep its parsed form.
pub(crate) struct Content {
    pub entry: Entry,
    /// The body, if it is still streaming. The entry's own is then empty.
    pub live_body: Option<LiveBody>,
    parsed: OnceLock<Option<Box<dyn Any + Send + Sync>>>,
    /// The value, for the callers who share it.
    pub decoded: OnceLock<Option<Arc<dyn Any + Send + Sync>>>,
    /// The first type that was found to have the value's shape, so that its hits need no check.
    pub checked_type: OnceLock<TypeId>,
    /// The last heartbeat that told the store of a hit on this entry, or zero.
    pub(super) named_in_round: AtomicU64,
    /// Whether this process has had a hit on the entry.
    pub(super) was_hit: AtomicBool,
}

impl Content {
    pub(crate) fn new(entry: Entry, live_body: Option<LiveBody>) -> Arc<Self> {
        Arc::new(Self {
            entry,
            live_body,
            parsed: OnceLock::new(),
            decoded: OnceLock::new(),
            checked_type: OnceLock::new(),
            named_in_round: AtomicU64::new(0),
            was_hit: AtomicBool::new(false),
        })
    }

    pub(crate) fn is_decoded(&self) -> bool {
        self.decoded.get().is_some_and(Option::is_some)
    }

    pub(crate) fn parsed<T: Any + Send + Sync>(
        &self,
        parse: fn(&Entry) -> Option<T>,
    ) -> Option<&T> {
        let boxed = || parse(&self.entry).map(|parsed| Box::new(parsed) as _);
        self.parsed.get_or_init(boxed).as_ref()?.downcast_ref()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Freshness {
    Fresh,
    /// May be served while a refresh runs.
    Stale,
    /// May be served in place of a failure.
    StaleIfError,
    /// May only be revalidated.
    Expired,
}

/// What the store has said about a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CopyStatus {
    /// The store confirmed that no invalidation covers the entry.
    Confirmed,
    /// The store was unavailable or full, so only this process has the entry.
    Local,
    /// An invalidation came during the compute, or the lease was lost.
    Refused,
    /// The store cannot say whether an invalidation was missed. The copy may only stand in for a
    /// failure.
    Fallback,
}

/// Which callers may have a copy without asking the store, by when they arrive.
#[derive(Clone, Copy)]
pub(crate) enum Trusted {
    /// Those before this time. Later ones need the heartbeat's proof.
    Until(Instant),
    /// Those before this start of the copy's compute, and no others. The store has refused the copy.
    BeforeCompute(Instant),
}

/// The latest invalidation that is known not to cover a copy. A copy that is made from another may
/// have another `validated_at`, so it starts anew.
#[derive(Default)]
pub(crate) struct CheckedThrough(AtomicU64);

impl CheckedThrough {
    pub(super) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    pub(super) fn set(&self, sequence: u64) {
        self.0.store(sequence, Relaxed);
    }
}

impl Clone for CheckedThrough {
    fn clone(&self) -> Self {
        Self::default()
    }
}

#[derive(Clone)]
pub(crate) struct EntryCopy {
    pub target: Arc<Target>,
    pub content: Arc<Content>,
    pub status: CopyStatus,
    /// No invalidation with a lower sequence number covers the entry. This is when the command
    /// that confirmed the entry was sent or, without such a command, when its compute began.
    pub validated_at: u64,
    /// No clear with a lower sequence number covers the entry. On a cluster another shard says so, and
    /// if that shard did not answer, this is well before `validated_at`.
    pub generation_read_at: u64,
    /// The entry comes from a compute of this process that had no lease, so the store never had it.
    pub had_no_lease: bool,
    pub trusted: Trusted,
    pub age: Age,
    pub marked_stale: bool,
    pub checked_through: CheckedThrough,
}

/// How old an entry was at one moment.
#[derive(Clone, Copy)]
pub(crate) struct Age {
    pub known_at: Instant,
    pub then: Duration,
    /// Worked out once, since each hit asks several times and clock arithmetic is slow.
    fresh_until: Instant,
    /// Set if the entry is in [`doubt`].
    lapses_at: Option<Instant>,
}

impl Age {
    pub(crate) fn new(known_at: Instant, then: Duration, head: &Head) -> Self {
        // A lifetime comes from the store, and junk there must not overflow the clock.
        let fresh_until = known_at + head.lifetime.fresh.saturating_sub(then).min(LONGEST);
        Self { known_at, then, fresh_until, lapses_at: head.is_in_doubt.then_some(fresh_until) }
    }

    /// Puts the entry in [`doubt`], to lapse by `end`.
    pub(crate) fn lapse_by(&mut self, end: Instant) {
        self.lapses_at = Some(self.lapses_at.map_or(end, |earlier| earlier.min(end)));
        self.fresh_until = self.fresh_until.min(end);
    }
}

impl EntryCopy {
    pub(crate) fn head(&self) -> &Head {
        &self.content.entry.head
    }

    pub(crate) fn age(&self, now: Instant) -> Duration {
        self.age.then.saturating_add(now.saturating_duration_since(self.age.known_at))
    }

    /// The heartbeats vouch for the copy only if their proof began before this sequence number.
    pub(super) fn fully_checked_at(&self) -> u64 {
        self.validated_at.min(self.generation_read_at)
    }

    #[inline]
    pub(crate) fn freshness(&self, now: Instant) -> Freshness {
        let Age { known_at, fresh_until, .. } = self.age;
        let is_young = now < fresh_until && known_at < fresh_until;
        if is_young && !self.marked_stale && self.status != CopyStatus::Fallback {
            return Freshness::Fresh;
        }
        self.staleness(now)
    }

    fn staleness(&self, now: Instant) -> Freshness {
        let age = self.age(now);
        let lifetime = &self.head().lifetime;
        if lifetime.must_revalidate && self.has_lapsed(now) {
            Freshness::Expired
        } else if age < lifetime.servable && self.status != CopyStatus::Fallback {
            Freshness::Stale
        } else if age < lifetime.on_error {
            Freshness::StaleIfError
        } else {
            Freshness::Expired
        }
    }

    /// Whether the entry was too old to be served at `time`, which may be before this copy was read.
    /// The lifetime of a body that still streams has not begun.
    pub(crate) fn had_expired_by(&self, time: Instant) -> bool {
        let age = self.age(time).saturating_sub(self.age.known_at.saturating_duration_since(time));
        self.content.live_body.is_none() && age > self.head().lifetime.servable
    }

    /// Whether the copy may hold data that a write has replaced, and is no longer fresh.
    pub(crate) fn is_outdated(&self, now: Instant) -> bool {
        self.marked_stale
            || self.has_lapsed(now)
            || (self.head().is_provisional && now.max(self.age.known_at) >= self.age.fresh_until)
    }

    /// Notes that the entry may have been invalidated at any time after `since`.
    pub(crate) fn doubt(&mut self, since: Instant) {
        self.age.lapse_by(doubt::end_for_entry(&self.content.entry, since));
    }

    /// Returns `None` unless the entry is in [`doubt`].
    pub(crate) fn lapses_at(&self) -> Option<Instant> {
        self.age.lapses_at
    }

    pub(crate) fn has_lapsed(&self, now: Instant) -> bool {
        self.age.lapses_at.is_some_and(|end| now.max(self.age.known_at) >= end)
    }

    /// Whether hearing every invalidation is enough to know that the copy is valid. A stale entry may
    /// have been replaced or removed without one.
    pub(super) fn is_provable(&self, now: Instant) -> bool {
        self.status == CopyStatus::Confirmed
            && self.content.live_body.is_none()
            && self.freshness(now) == Freshness::Fresh
    }

    /// Whether the copy may be served now in place of a failure.
    pub(crate) fn is_fallback(&self) -> bool {
        self.freshness(Instant::now()) <= Freshness::StaleIfError
    }

    /// Whether a caller who is served this copy should start a refresh.
    pub(crate) fn needs_refresh(&self, now: Instant) -> bool {
        self.is_due(now, fastrand::f64)
    }

    /// Like [`needs_refresh`](Self::needs_refresh). `draw` is uniform in [0, 1), for early refresh.
    pub(crate) fn is_due(&self, now: Instant, draw: impl FnOnce() -> f64) -> bool {
        if self.freshness(now) != Freshness::Fresh {
            return true;
        }
        let Head { lifetime, compute_time, .. } = self.head();
        !compute_time.is_zero() && lifetime.is_due_early(self.age(now), *compute_time, 1.0 - draw())
    }

    /// Keeps the copy for the callers who arrived before its compute began.
    pub(crate) fn refuse(&mut self, compute_began: Instant) {
        self.status = CopyStatus::Refused;
        self.trusted = Trusted::BeforeCompute(compute_began);
    }

    pub(crate) fn fresh_until(&self) -> Instant {
        self.age.fresh_until
    }

    pub(crate) fn is_same_fill(&self, other: &Self) -> bool {
        self.content.entry.has_id(&other.content.entry.encoded)
    }
}
