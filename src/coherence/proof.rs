//! Proves that this process has missed no invalidation, so that its near copies need no checks.
//!
//! The store numbers a namespace's invalidations, and announces each with its number. A heartbeat
//! reads the latest number. Once this process has heard every number up to that one, it has heard
//! every invalidation that returned before the heartbeat was sent. Messages may come in any order.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::heard::Heard;
use super::log::{InvalidationLog, Moment};
use crate::store::{Announcement, Count, CounterId};

/// Channels belong to a server and not to a database, so the counters of other databases are heard
/// too. No more than this many counters are followed.
const MAX_COUNTERS: usize = 256;

/// The most heartbeats that wait for their messages.
const MAX_PENDING: usize = 1024;

pub(super) struct Proof {
    /// The proof covers the copies that were validated after this sequence number.
    since: AtomicU64,
    /// It holds until this many nanoseconds after `origin`.
    until: AtomicU64,
    /// Copies from before this sequence number may have missed an invalidation, as far as is known.
    gap: AtomicU64,
    origin: Instant,
    ttl: Duration,
    state: Mutex<State>,
    /// Notified when a heartbeat's messages have all been heard, or are given up.
    pub settled: Notify,
}

#[derive(Default)]
struct State {
    counters: HashMap<CounterId, Heard>,
    /// The heartbeats whose counts are ahead of the messages, the oldest first.
    pending: VecDeque<Beat>,
    /// The last heartbeat that was answered.
    latest: Option<Beat>,
    /// When the latest heartbeat was sent whose messages have all been heard or given up.
    settled: u64,
    /// When a message was last found to be lost.
    lost_at: u64,
    /// When the subscription last began anew, unless a heartbeat has since shown that it missed nothing.
    resubscribed_at: u64,
    was_subscribed: bool,
}

/// An answered heartbeat.
#[derive(Clone)]
pub(super) struct Beat {
    pub sent: Moment,
    pub answered: Moment,
    /// The value of each counter. Behind a proxy that spreads keys over shards, there is none.
    pub counts: Vec<Count>,
    /// The store's number of connections at the reply.
    pub connects: u64,
    pub is_subscribed: bool,
}

/// Why near copies are checked one by one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum NoProof {
    NoCounter,
    NotSubscribed,
    MessageLost,
}

impl NoProof {
    pub(super) fn explanation(self) -> &'static str {
        match self {
            Self::NoCounter => {
                "a proxy spreads the keys over shards, so nothing counts invalidations"
            }
            Self::NotSubscribed => "the subscription to invalidations does not work",
            Self::MessageLost => "a message was lost",
        }
    }
}

impl Beat {
    fn has_counts(&self) -> bool {
        !self.counts.is_empty()
    }

    pub(super) fn obstacle(&self) -> Option<NoProof> {
        if !self.has_counts() {
            Some(NoProof::NoCounter)
        } else if !self.is_subscribed {
            Some(NoProof::NotSubscribed)
        } else {
            None
        }
    }
}

impl Proof {
    pub(super) fn new(ttl: Duration) -> Self {
        Self {
            since: AtomicU64::new(u64::MAX),
            until: AtomicU64::new(0),
            gap: AtomicU64::new(0),
            origin: Instant::now(),
            ttl,
            state: Mutex::default(),
            settled: Notify::new(),
        }
    }

    /// Whether every invalidation of a copy that was validated then has been heard, up to `ttl` before `now`.
    pub(super) fn covers(&self, validated_at: u64, now: Instant) -> bool {
        self.nanos(now) < self.until.load(SeqCst) && validated_at > self.since()
    }

    /// Whether every invalidation of such a copy has been heard that returned before `moment`.
    pub(super) fn covers_until(&self, validated_at: u64, moment: u64) -> bool {
        let state = self.state.lock();
        state.settled >= moment && validated_at > self.since()
    }

    /// The latest time before which every invalidation of such a copy has been heard.
    pub(super) fn proven_at(&self, validated_at: u64) -> Option<Instant> {
        if validated_at <= self.since() {
            return None;
        }
        let until = Duration::from_nanos(self.until.load(SeqCst));
        Some(self.origin + until.saturating_sub(self.ttl))
    }

    /// Has the copies from before this sequence number checked in the store once more.
    pub(super) fn end_proof_before(&self, sequence: u64) {
        let _state = self.state.lock();
        self.since.fetch_max(sequence, SeqCst);
    }

    pub(super) fn since(&self) -> u64 {
        self.since.load(SeqCst)
    }

    /// Whether there is reason to think that such a copy has missed an invalidation.
    pub(super) fn has_gap_after(&self, validated_at: u64) -> bool {
        validated_at < self.gap.load(SeqCst)
    }

    pub(super) fn is_settled(&self, beat: &Beat) -> bool {
        self.state.lock().settled >= beat.sent.sequence
    }

    /// The invalidations must be in the log by now.
    pub(super) fn hear(&self, announcement: &Announcement) {
        let (Some(count), Some(numbers)) = (announcement.count, announcement.numbers()) else {
            return;
        };
        let state = &mut *self.state.lock();
        if state.counters.len() >= MAX_COUNTERS {
            state.counters.retain(|_, heard| heard.is_followed());
        }
        state.counters.entry(count.counter()).or_default().add(numbers);
        self.settle(state);
    }

    /// Messages may have been missed since the last subscription ended.
    pub(super) fn note_subscription(&self, log: &InvalidationLog) {
        let state = &mut *self.state.lock();
        if std::mem::replace(&mut state.was_subscribed, true) {
            state.resubscribed_at = log.now().sequence;
            self.settle(state);
        }
    }

    /// Returns whether a message was found to be lost.
    pub(super) fn note_heartbeat(&self, beat: &Beat) -> bool {
        let state = &mut *self.state.lock();
        let previous = state.latest.replace(beat.clone());
        let has_reconnected = previous.as_ref().is_none_or(|last| last.connects != beat.connects);
        // After a reconnect the store may have lost writes, and given their numbers to others.
        let is_new_to_us = |count: &Count| match state.counters.get(&count.counter()) {
            Some(heard) => !heard.is_followed() || (has_reconnected && heard.is_beyond(*count)),
            None => true,
        };
        let has_new_counter = beat.counts.iter().any(is_new_to_us);
        let is_overdue = |oldest: &Beat| beat.sent.at >= oldest.answered.at + self.ttl / 2;
        let is_lost =
            state.pending.front().is_some_and(is_overdue) || state.pending.len() >= MAX_PENDING;

        if is_lost || has_new_counter {
            self.start_over(state, beat);
            if previous.is_some() {
                state.lost_at = beat.answered.sequence;
            }
        } else if has_reconnected || !beat.has_counts() || self.since() == u64::MAX {
            self.prove_from(beat);
        }
        state.pending.push_back(beat.clone());
        self.settle(state);
        is_lost
    }

    /// Takes the messages that the heartbeat still waits for as lost.
    pub(super) fn give_up_on(&self, beat: &Beat) {
        let state = &mut *self.state.lock();
        if state.settled >= beat.sent.sequence {
            return;
        }
        let latest = state.latest.clone().unwrap_or_else(|| beat.clone());
        self.start_over(state, &latest);
        state.lost_at = latest.answered.sequence;
        state.pending.push_back(latest);
        self.settle(state);
    }

    /// Follows the counters from the heartbeat's counts on. Older copies are no longer covered.
    fn start_over(&self, state: &mut State, beat: &Beat) {
        self.prove_from(beat);
        state.pending.clear();
        let mut before = std::mem::take(&mut state.counters);
        for count in &beat.counts {
            let mut heard = before.remove(&count.counter()).unwrap_or_default();
            heard.restart_at(*count);
            state.counters.insert(count.counter(), heard);
        }
    }

    /// A read that was sent after the reply has seen every invalidation that the reply counts.
    fn prove_from(&self, beat: &Beat) {
        let since = if beat.has_counts() { beat.answered.sequence } else { u64::MAX };
        self.since.store(since, SeqCst);
    }

    /// Extends the proof to the heartbeats whose messages have all been heard.
    fn settle(&self, state: &mut State) {
        let counters = &state.counters;
        let has_heard =
            |count: &Count| counters.get(&count.counter()).is_some_and(|heard| heard.has(*count));
        while let Some(beat) = state.pending.pop_front_if(|beat| beat.counts.iter().all(has_heard))
        {
            state.settled = state.settled.max(beat.sent.sequence);
            if beat.has_counts() && beat.sent.sequence > state.resubscribed_at {
                state.resubscribed_at = 0;
            }
            if beat.obstacle().is_none() {
                self.until.fetch_max(self.nanos(beat.sent.at + self.ttl), SeqCst);
            }
            self.settled.notify_waiters();
        }
        let unheard = state.pending.back().map_or(0, |beat| beat.answered.sequence);
        self.gap.store(state.lost_at.max(state.resubscribed_at).max(unheard), SeqCst);
    }

    fn nanos(&self, time: Instant) -> u64 {
        time.saturating_duration_since(self.origin).as_nanos() as u64
    }
}
