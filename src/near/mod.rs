//! The near cache: this process's copies of entries, and how it keeps them in step with the store.

mod copies;
mod hot_keys;

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use quick_cache::sync::Cache;
use tokio::time::Instant;

use self::copies::Copies;
pub(crate) use self::hot_keys::NearHit;
use crate::coherence::{
    Backlog, Coherence, EntriesInUse, Failovers, Heartbeats, History, InvalidationLog,
    KnownGeneration, LostWrites, Subscriptions,
};
use crate::coherence::{CopyStatus, EntryCopy, Moment, Trust};
use crate::config::Config;
use crate::engine::ReadResult;
use crate::error::Error;
use crate::shared_calls::SharedCalls;
use crate::stats::Counters;
use crate::store::{Digest, Namespace, Store};
use crate::upkeep::Upkeep;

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
    pub coherence: Arc<Coherence>,
    /// Copies from before this sequence number have to be checked in the store, whatever else holds.
    pub floor: AtomicU64,
    pub heartbeats: Heartbeats,
    pub history: Arc<History>,
    pub lost_writes: LostWrites,
    pub failovers: Failovers,
    pub in_use: EntriesInUse,
    pub created: Instant,
    pub counters: Arc<Counters>,
    pub generation: KnownGeneration,
    pub store: Store,
    pub namespace: Namespace,
    pub max_lifetime: Duration,
    /// `near_ttl`, or zero if the near cache is off.
    pub ttl: Duration,
    copies: Copies,
    markers: Cache<Digest, (Marker, Instant)>,
    pub reads: SharedCalls<Digest, (), ReadResult>,
    sweeper: Mutex<Upkeep>,
    pub subscriptions: Subscriptions,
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
