//! One route's part of the queue: what waits, what runs, and whether the route hangs.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use crate::cache::limit::Priority;

/// A route's time counts only after this many turns, so that a short queue keeps the plain order.
pub(super) const FREE_TURNS: u32 = 2;

/// A route hangs if several of its computes run, and none has given an answer for this long or for
/// eight times as long as usual.
pub(super) const HANGS_AFTER: Duration = Duration::from_secs(1);
/// The pause before a trial starts at half that time, and doubles up to this many times.
const MAX_DOUBLINGS: u32 = 4;

pub(super) struct Lane<T> {
    pub waiting: BTreeMap<Rank, T>,
    pub running: usize,
    /// The running computes that have not answered. A large body keeps its slot after its answer.
    pub unanswered: usize,
    pub usage: Usage,
    pub is_frequent: bool,
    pub has_given_value: bool,
    /// How long its recent values took.
    pub mean_time: Option<Duration>,
    pub last_arrival: Duration,
    /// When it last gave an answer, or else began to wait for several.
    pub last_progress: Duration,
    last_start: Duration,
    /// How many computes it has begun since it began to hang.
    pub trials: u32,
}

/// What a route has had while others waited.
#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    turns: u32,
    pub time: Duration,
}

/// The order within a lane. Lower goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    pub priority: Priority,
    pub waiters: Reverse<usize>,
    /// When it came, or last gained a waiter.
    pub arrival: Reverse<u64>,
    pub first_arrival: u64,
}

/// A route's claim to the next slot. Lower goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Load {
    pub running: usize,
    pub time: Duration,
}

impl Usage {
    pub(super) fn add(&mut self, time: Duration) {
        self.turns = self.turns.saturating_add(1);
        self.time += time;
    }

    pub(super) fn counted(self) -> Duration {
        if self.turns > FREE_TURNS { self.time } else { Duration::ZERO }
    }
}

impl<T> Lane<T> {
    pub(super) fn is_proven(&self) -> bool {
        self.is_frequent && self.has_given_value
    }

    /// The best rank among the items that had come by then.
    pub(super) fn best(&self, arrived_by: u64) -> Option<Rank> {
        self.waiting.keys().find(|rank| rank.first_arrival <= arrived_by).copied()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.running == 0 && self.waiting.is_empty()
    }

    pub(super) fn patience(&self) -> Duration {
        HANGS_AFTER.max(8 * self.mean_time.unwrap_or_default())
    }

    pub(super) fn hangs(&self, now: Duration) -> bool {
        self.unanswered >= 2 && now.saturating_sub(self.last_progress) > self.patience()
    }

    /// Whether the pause before a trial is over, if that has doubled so many times.
    pub(super) fn has_paused(&self, doublings: u32, now: Duration) -> bool {
        let pause = self.patience() / 2 * (1 << doublings.min(MAX_DOUBLINGS));
        now.saturating_sub(self.last_start) >= pause
    }

    pub(super) fn begin(&mut self, now: Duration) {
        // A start never makes the lane hang, since slots have already been taken for all its items.
        if self.unanswered < 2 {
            self.last_progress = now;
        }
        self.trials = if self.hangs(now) { self.trials.saturating_add(1) } else { 0 };
        self.last_start = now;
        self.running += 1;
        self.unanswered += 1;
    }

    pub(super) fn load(&self) -> Load {
        Load { running: self.running, time: self.usage.counted() }
    }
}

impl<T> Default for Lane<T> {
    fn default() -> Self {
        Self {
            waiting: BTreeMap::new(),
            running: 0,
            unanswered: 0,
            usage: Usage::default(),
            is_frequent: false,
            has_given_value: false,
            mean_time: None,
            last_arrival: Duration::ZERO,
            last_progress: Duration::ZERO,
            last_start: Duration::ZERO,
            trials: 0,
        }
    }
}
