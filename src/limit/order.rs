//! The order of one process's queue. It does no I/O and reads no clock.
//!
//! Writes and nested calls go first, and refreshes last. Within each of those, the next slot goes to the
//! *lane* with the fewest requests running, and then with the least time used. A lane is a route's computes, its other reads
//! or its writes. Within a lane it goes to the key with the most waiters, and then to the newest,
//! since the oldest caller of a long queue is the likeliest to have gone.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

/// A request is overdue once it has run this many times as long as its lane's recent ones.
const OVERDUE_FACTOR: u32 = 8;

/// A request's claim to a slot. Lower goes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Priority {
    /// A write, or a call that a running compute waits for.
    First,
    /// A miss, or a read that cannot be cached.
    Read,
    #[default]
    Refresh,
    /// A run that only verifies a hit. It takes a spare slot or none, and never queues.
    Check,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// The compute of a response.
    Page,
    Value,
    /// A read that cannot be cached.
    Uncached,
    UncachedValue,
    Write,
}

impl Kind {
    pub(super) fn is_compute(self) -> bool {
        matches!(self, Self::Page | Self::Value)
    }

    pub(super) fn is_value(self) -> bool {
        matches!(self, Self::Value | Self::UncachedValue)
    }

    /// The kind of such a compute that is for one caller alone.
    pub(crate) fn uncached(self) -> Self {
        if self.is_value() { Self::UncachedValue } else { Self::Uncached }
    }
}

/// The order within a lane. Lower goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    pub priority: Priority,
    pub waiters: Reverse<usize>,
    /// When it came, or last gained a waiter.
    pub arrival: Reverse<u64>,
}

/// Where a request waits.
#[derive(Clone, Debug)]
pub(super) struct Place {
    pub lane: Arc<str>,
    pub rank: Rank,
}

pub(super) struct Lane<T> {
    pub kind: Kind,
    pub waiting: BTreeMap<Rank, T>,
    pub running: usize,
    /// How long its recent requests took.
    pub mean: Option<Duration>,
    pub last_end: Option<Duration>,
    /// When it last gave an answer, or else began to run a request.
    pub silent_since: Duration,
    /// When it last got a slot, or else began to wait for one.
    pub last_turn: Duration,
    /// The time that it has had slots for. A process with a small share seldom has a request of any
    /// lane running, so this decides between equals.
    pub time_used: Duration,
}

impl<T> Lane<T> {
    pub(super) fn new(kind: Kind) -> Self {
        Self {
            kind,
            waiting: BTreeMap::new(),
            running: 0,
            mean: None,
            last_end: None,
            silent_since: Duration::ZERO,
            last_turn: Duration::ZERO,
            time_used: Duration::ZERO,
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.running == 0 && self.waiting.is_empty()
    }

    pub(super) fn patience(&self) -> Option<Duration> {
        Some(self.mean?.saturating_mul(OVERDUE_FACTOR))
    }
}

pub(super) struct Order<T> {
    pub lanes: BTreeMap<Arc<str>, Lane<T>>,
    arrivals: u64,
    /// The `time_used` of the lane that was served last.
    time_served: Duration,
}

impl<T> Default for Order<T> {
    fn default() -> Self {
        Self { lanes: BTreeMap::new(), arrivals: 0, time_served: Duration::ZERO }
    }
}

impl<T> Order<T> {
    pub(super) fn lane(&mut self, name: &Arc<str>, kind: Kind) -> &mut Lane<T> {
        self.lanes.entry(name.clone()).or_insert_with(|| Lane::new(kind))
    }

    pub(super) fn push(
        &mut self,
        name: &Arc<str>,
        kind: Kind,
        priority: Priority,
        item: T,
        now: Duration,
    ) -> Place {
        self.arrivals += 1;
        let rank = Rank { priority, waiters: Reverse(1), arrival: Reverse(self.arrivals) };
        let time_served = self.time_served;
        let lane = self.lane(name, kind);
        if lane.waiting.is_empty() {
            lane.last_turn = now;
            // A lane saves up nothing while it does not wait.
            lane.time_used = lane.time_used.max(time_served);
        }
        lane.waiting.insert(rank, item);
        Place { lane: name.clone(), rank }
    }

    /// Moves a request that still waits. It counts as new if it has gained a waiter.
    pub(super) fn update(&mut self, place: &mut Place, waiters: usize) {
        let Some(lane) = self.lanes.get_mut(&place.lane) else { return };
        let Some(item) = lane.waiting.remove(&place.rank) else { return };
        if waiters > place.rank.waiters.0 {
            self.arrivals += 1;
            place.rank.arrival = Reverse(self.arrivals);
        }
        place.rank.waiters = Reverse(waiters);
        lane.waiting.insert(place.rank, item);
    }

    pub(super) fn remove(&mut self, place: &Place) -> Option<T> {
        self.lanes.get_mut(&place.lane)?.waiting.remove(&place.rank)
    }

    /// The first of the requests that head their lanes and `may_start`.
    pub(super) fn next(&self, may_start: impl Fn(&Lane<T>, Priority) -> bool) -> Option<Place> {
        let claims = self.lanes.iter().filter_map(|(name, lane)| {
            let rank = *lane.waiting.keys().next()?;
            let claim = (rank.priority, lane.running, lane.time_used, rank);
            may_start(lane, rank.priority).then_some((claim, name))
        });
        let ((.., rank), name) = claims.min_by_key(|(claim, _)| *claim)?;
        Some(Place { lane: name.clone(), rank })
    }

    pub(super) fn note_start(&mut self, name: &Arc<str>, kind: Kind, now: Duration) {
        let lane = self.lane(name, kind);
        if lane.running == 0 {
            lane.silent_since = now;
        }
        lane.running += 1;
        lane.last_turn = now;
        self.time_served = lane.time_used;
    }

    pub(super) fn queued(&self, is_counted: impl Fn(Kind) -> bool) -> usize {
        let lanes = self.lanes.values().filter(|lane| is_counted(lane.kind));
        lanes.map(|lane| lane.waiting.len()).sum()
    }
}
