//! The near cache: this process's copies of entries, and how it keeps them in step with the store.

mod backlog;
mod catch_up;
mod coherence;
mod copies;
mod copy;
mod failovers;
mod generation;
mod heard;
mod heartbeat;
mod history;
mod hot_keys;
mod in_use;
mod log;
mod lost_writes;
mod reads;
mod subscriptions;
mod upkeep;
mod validity;

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use quick_cache::sync::Cache;
use tokio::time::Instant;

use self::backlog::Backlog;
pub(crate) use self::backlog::Queued;
use self::coherence::Coherence;
use self::copies::Copies;
pub(crate) use self::copy::{Age, Content, CopyStatus, EntryCopy, Freshness, LiveBody};
use self::failovers::Failovers;
use self::generation::KnownGeneration;
use self::heartbeat::Heartbeats;
use self::history::History;
pub(crate) use self::hot_keys::NearHit;
use self::in_use::EntriesInUse;
use self::log::InvalidationLog;
pub(crate) use self::log::Moment;
use self::lost_writes::LostWrites;
pub(crate) use self::reads::ReadResult;
use self::subscriptions::Subscriptions;
use self::upkeep::Upkeep;
pub(crate) use self::validity::Trust;
use super::settings::Config;
use super::shared_calls::SharedCalls;
use super::stats::Counters;
use crate::Error;
use crate::store::{Digest, Namespace, Store};

const MAX_MARKERS: usize = 10_000;

const SWEEP_PAUSE: Duration = Duration::from_secs(20);

/// What the last compute of a key means for the callers after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Marker {
    /// The answer was unshareable, so callers do not wait for each other.
    HitForPass,
    /// The compute failed, so a stale copy is served with no new attempt.
    BackOff,
}

pub(crate) struct NearCache {
    pub log: Arc<InvalidationLog>,
    pub backlog: Backlog,
    coherence: Arc<Coherence>,
    /// Copies from before this sequence number have to be checked in the store, whatever else holds.
    floor: AtomicU64,
    heartbeats: Heartbeats,
    history: Arc<History>,
    lost_writes: LostWrites,
    failovers: Failovers,
    in_use: EntriesInUse,
    created: Instant,
    counters: Arc<Counters>,
    generation: KnownGeneration,
    store: Store,
    namespace: Namespace,
    max_lifetime: Duration,
    /// `near_ttl`, or zero if the near cache is off.
    ttl: Duration,
    copies: Copies,
    markers: Cache<Digest, (Marker, Instant)>,
    reads: SharedCalls<Digest, (), ReadResult>,
    sweeper: Mutex<Upkeep>,
    subscriptions: Subscriptions,
}

impl NearCache {
    pub(super) fn new(
        store: &Store,
        namespace: &Namespace,
        config: &Config,
        counters: &Arc<Counters>,
    ) -> Result<Self, Error> {
        let copies = Copies::new(config)?;
        let log = Arc::new(InvalidationLog::new());
        let coherence = Arc::new(Coherence::new(config.effective_near_ttl()));
        let history = Arc::new(History::default());
        let heartbeats = Heartbeats::new(config.effective_near_ttl());
        let subscribed = heartbeats.subscribed.clone();
        Ok(Self {
            subscriptions: Subscriptions::new(
                store, namespace, &log, &coherence, &history, subscribed,
            ),
            floor: AtomicU64::new(0),
            history,
            lost_writes: LostWrites::default(),
            failovers: Failovers::default(),
            in_use: EntriesInUse::default(),
            created: Instant::now(),
            counters: counters.clone(),
            log,
            coherence,
            heartbeats,
            generation: KnownGeneration::default(),
            backlog: Backlog::default(),
            store: store.clone(),
            namespace: namespace.clone(),
            ttl: config.effective_near_ttl(),
            max_lifetime: config.max_lifetime,
            copies,
            markers: Cache::new(MAX_MARKERS),
            reads: SharedCalls::default(),
            sweeper: Mutex::new(Upkeep::new(SWEEP_PAUSE)),
        })
    }

    /// Returns the copy if a caller who arrives now may have it without asking the store.
    pub(crate) fn valid_copy(&self, name: &[u8], now: Instant) -> Option<Arc<EntryCopy>> {
        self.copies.get(name).filter(|copy| self.trust(copy, Moment::latest(now)) == Trust::Valid)
    }

    /// Like [`valid_copy`](Self::valid_copy), for a caller who only answers from the copy.
    #[inline]
    pub(crate) fn valid_hit(&self, name: &[u8], now: Instant) -> Option<NearHit> {
        let hit = self.copies.hit(name, now)?;
        (self.trust(&hit, Moment::latest(now)) == Trust::Valid).then_some(hit)
    }

    /// Returns the copy unless it is known to be invalidated.
    pub(crate) fn unconfirmed_copy(&self, name: &[u8]) -> Option<Arc<EntryCopy>> {
        self.copies.get(name).filter(|copy| !self.is_invalidated(copy))
    }

    /// Keeps the copy. A slow reply may bring one that is older than the copy held, which then stays.
    pub(crate) fn insert(self: &Arc<Self>, copy: &Arc<EntryCopy>) {
        let held = self.copies.peek(&copy.target.name);
        let is_older = held.is_some_and(|held| held.validated_at > copy.validated_at);
        if copy.status == CopyStatus::Local || !is_older {
            self.copies.insert(copy);
            self.keep_sweeping();
            self.keep_beating(Some(copy));
        }
    }

    /// Counts a value that was decoded from the copy against the near cache's size.
    pub(crate) fn reweigh(&self, copy: &EntryCopy) {
        let held = self.copies.peek(&copy.target.name);
        if let Some(held) = held.filter(|held| held.is_same_fill(copy)) {
            self.copies.reweigh(&held);
        }
    }

    pub(crate) fn remove_older(&self, name: &[u8], sequence: u64) {
        self.copies.remove_if(name, |held| held.validated_at < sequence);
    }

    pub(crate) fn set_marker(self: &Arc<Self>, variant: Digest, marker: Marker, time: Duration) {
        self.markers.insert(variant, (marker, Instant::now() + time));
        self.keep_sweeping();
    }

    pub(crate) fn marker(&self, variant: Digest) -> Option<Marker> {
        self.markers
            .get(&variant)
            .filter(|(_, end)| Instant::now() < *end)
            .map(|(marker, _)| marker)
    }

    pub(crate) fn remove_marker(&self, variant: Digest) {
        self.markers.remove(&variant);
    }

    fn keep_sweeping(self: &Arc<Self>) {
        self.sweeper.lock().keep_running(|| sweep(Arc::downgrade(self)));
    }

    #[cfg(test)]
    pub(super) fn len(&self) -> usize {
        self.copies.len() + self.markers.len() + self.reads.len()
    }
}

/// Frees the memory of expired copies and markers, and ends when none is left.
async fn sweep(near: Weak<NearCache>) {
    loop {
        tokio::time::sleep(SWEEP_PAUSE).await;
        let Some(near) = near.upgrade() else { return };
        near.sweeper.lock().note_round();
        let now = Instant::now();
        near.copies.retain(|copy| copy.age(now) < copy.head().lifetime.kept);
        near.markers.retain(|_, (_, end)| now < *end);
        if near.copies.is_empty() && near.markers.is_empty() {
            return;
        }
    }
}
