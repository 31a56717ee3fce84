//! The near cache: this process's copies, and its notes on recent outcomes.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use quick_cache::sync::{Cache, DefaultLifecycle};
use quick_cache::{DefaultHashBuilder, OptionsBuilder, Weighter};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::hot::Hot;
use super::settings::Limits;
use super::snapshot::Snapshot;
use crate::Error;
use crate::store::Digest;

/// What a copy costs beside its bytes: its structures, its place in the map, the allocator's share.
const OVERHEAD: usize = 1300;

/// Parsed headers take several times their stored size.
const PARSED_FACTOR: usize = 3;

const MAX_NOTES: usize = 10_000;

const SWEEP_PAUSE: Duration = Duration::from_secs(20);

#[derive(Clone)]
struct BySize;

impl Weighter<Arc<[u8]>, Arc<Snapshot>> for BySize {
    fn weight(&self, name: &Arc<[u8]>, copy: &Arc<Snapshot>) -> u64 {
        let entry = &copy.value.entry;
        let parsed = PARSED_FACTOR * entry.head.meta.len() + Digest::LEN * entry.head.tags.len();
        (OVERHEAD + name.len() + entry.encoded.len() + parsed) as u64
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Note {
    /// The last answer was unshareable: do not wait for the next.
    Pass,
    /// The last compute failed: serve stale, and do not try yet.
    BackOff,
}

type Copies = Cache<Arc<[u8]>, Arc<Snapshot>, BySize>;
type Notes = Cache<Digest, (Note, Instant)>;

pub(super) struct Near {
    pub hot: Arc<Hot>,
    copies: Arc<Copies>,
    notes: Arc<Notes>,
    sweeper: Mutex<Option<AbortOnDropHandle<()>>>,
}

impl Near {
    pub(super) fn new(limits: &Limits) -> Result<Self, Error> {
        // An entry has to fit in one shard, and the shards come in powers of two.
        let shards = 1 << (limits.near_size / (2 * limits.max_body)).clamp(1, 64).ilog2();
        let options = OptionsBuilder::new()
            .shards(shards)
            .weight_capacity(limits.near_size as u64)
            .estimated_items_capacity((limits.near_size / 4096).clamp(64 * shards, 1 << 20))
            .build()
            .map_err(|error| Error::invalid("near_size", error))?;
        let (hasher, lifecycle) = (DefaultHashBuilder::default(), DefaultLifecycle::default());
        let copies = Arc::new(Cache::with_options(options, BySize, hasher, lifecycle));
        Ok(Self {
            hot: Arc::default(),
            copies,
            notes: Arc::new(Cache::new(MAX_NOTES)),
            sweeper: Mutex::default(),
        })
    }

    pub(super) fn get(&self, name: &[u8]) -> Option<Arc<Snapshot>> {
        self.copies.get(name)
    }

    /// Keeps the copy, unless a slow reply brought it after a later one.
    pub(super) fn put(&self, copy: &Arc<Snapshot>) {
        let held = self.copies.peek(&copy.target.name);
        if held.is_none_or(|held| held.vouched <= copy.vouched) {
            self.replace(copy);
        }
    }

    pub(super) fn replace(&self, copy: &Arc<Snapshot>) {
        self.copies.insert(copy.target.name.clone(), copy.clone());
        self.keep_sweeping();
    }

    pub(super) fn remove_older(&self, name: &[u8], tick: u64) {
        self.copies.remove_if(name, |held| held.vouched < tick);
    }

    pub(super) fn note(&self, variant: Digest, note: Note, time: Duration) {
        self.notes.insert(variant, (note, Instant::now() + time));
        self.keep_sweeping();
    }

    pub(super) fn has_note(&self, variant: Digest, note: Note) -> bool {
        self.notes.get(&variant).is_some_and(|held| held.0 == note && Instant::now() < held.1)
    }

    pub(super) fn forget_note(&self, variant: Digest) {
        self.notes.remove(&variant);
    }

    fn keep_sweeping(&self) {
        let mut sweeper = self.sweeper.lock();
        if sweeper.as_ref().is_none_or(AbortOnDropHandle::is_finished) {
            let task =
                tokio::spawn(sweep(self.hot.clone(), self.copies.clone(), self.notes.clone()));
            *sweeper = Some(AbortOnDropHandle::new(task));
        }
    }

    #[cfg(test)]
    pub(super) fn len(&self) -> usize {
        self.copies.len() + self.notes.len()
    }
}

/// Gives the memory of what has run out back, and ends when nothing is left.
async fn sweep(hot: Arc<Hot>, copies: Arc<Copies>, notes: Arc<Notes>) {
    loop {
        tokio::time::sleep(SWEEP_PAUSE).await;
        let now = Instant::now();
        hot.clear();
        copies.retain(|_, copy| copy.age(now) < copy.value.entry.head.lifetime.kept);
        notes.retain(|_, (_, end)| now < *end);
        if copies.is_empty() && notes.is_empty() {
            return;
        }
    }
}
