//! The copies by name, within `near_size`. Every change passes through here, so that no thread keeps
//! a handle to a copy that has left.

use std::sync::Arc;

use quick_cache::sync::Cache;
use quick_cache::{DefaultHashBuilder, Lifecycle, OptionsBuilder, Weighter};
use smallvec::SmallVec;
use tokio::time::Instant;

use super::hot_keys::{HotKeys, NearHit, OVERHEAD, PARSED_FACTOR};
use crate::coherence::EntryCopy;
use crate::config::Config;
use crate::error::Error;
use crate::store::Digest;

/// A decoded value is taken to be this many times its stored size.
const DECODED_FACTOR: usize = 3;

/// `near_size` is divided by this to give the room for the handles of hot keys.
const HOT_KEYS_DIVISOR: usize = 32;

#[derive(Clone)]
struct Weighed {
    copy: Arc<EntryCopy>,
    /// In bytes. The map needs a size that does not change while it holds the copy.
    size: u64,
}

impl Weighed {
    fn new(copy: &Arc<EntryCopy>) -> Self {
        let entry = &copy.content.entry;
        let digests = entry.head.tags.len() + 2 * entry.head.dependencies.len();
        let parsed = PARSED_FACTOR * entry.head.meta.len() + Digest::LEN * digests;
        let decoded = if copy.content.is_decoded() { DECODED_FACTOR * entry.body.len() } else { 0 };
        let size = OVERHEAD + copy.target.name.len() + entry.encoded.len() + parsed + decoded;
        Self { copy: copy.clone(), size: size as u64 }
    }
}

#[derive(Clone)]
struct BySize;

impl Weighter<Arc<[u8]>, Weighed> for BySize {
    fn weight(&self, _: &Arc<[u8]>, held: &Weighed) -> u64 {
        held.size
    }
}

type Evicted = SmallVec<[Arc<EntryCopy>; 2]>;

/// Hands the copies that a change has evicted to its caller.
#[derive(Clone)]
struct ReportEvicted;

impl Lifecycle<Arc<[u8]>, Weighed> for ReportEvicted {
    type RequestState = Evicted;

    fn on_evict(&self, evicted: &mut Evicted, _: Arc<[u8]>, held: Weighed) {
        evicted.push(held.copy);
    }
}

pub(super) struct Copies {
    map: Cache<Arc<[u8]>, Weighed, BySize, DefaultHashBuilder, ReportEvicted>,
    hot_keys: HotKeys,
}

impl Copies {
    pub(super) fn new(config: &Config) -> Result<Self, Error> {
        let for_hot_keys = config.near_size / HOT_KEYS_DIVISOR;
        // An entry has to fit in one shard, and the shards come in powers of two.
        let shards = 1 << (config.near_size / (2 * config.max_body)).clamp(1, 64).ilog2();
        let options = OptionsBuilder::new()
            .shards(shards)
            .weight_capacity((config.near_size - for_hot_keys) as u64)
            .estimated_items_capacity((config.near_size / 4096).clamp(64 * shards, 1 << 20))
            .build()
            .map_err(|error| Error::invalid("near_size", error))?;
        Ok(Self {
            map: Cache::with_options(options, BySize, DefaultHashBuilder::default(), ReportEvicted),
            hot_keys: HotKeys::new(for_hot_keys),
        })
    }

    /// Like [`get`](Self::get), but threads that hit the same key do not contend.
    #[inline]
    pub(super) fn hit(&self, name: &[u8], now: Instant) -> Option<NearHit> {
        match self.hot_keys.hit(name, now, || self.peek(name)) {
            Some(handle) => Some(NearHit::Hot(handle)),
            None => self.get(name).map(NearHit::Shared),
        }
    }

    pub(super) fn get(&self, name: &[u8]) -> Option<Arc<EntryCopy>> {
        self.map.get(name).map(|held| held.copy)
    }

    /// Like [`get`](Self::get), but does not count as a use.
    pub(super) fn peek(&self, name: &[u8]) -> Option<Arc<EntryCopy>> {
        self.map.peek(name).map(|held| held.copy)
    }

    pub(super) fn insert(&self, copy: &Arc<EntryCopy>) {
        let mut evicted = Evicted::new();
        self.map.insert_with_lifecycle(copy.target.name.clone(), Weighed::new(copy), &mut evicted);
        self.forget(copy, evicted);
    }

    /// Weighs a copy anew, unless its name has left the map.
    pub(super) fn reweigh(&self, copy: &Arc<EntryCopy>) {
        let mut evicted = Evicted::new();
        let name = copy.target.name.clone();
        let _ = self.map.replace_with_lifecycle(name, Weighed::new(copy), true, &mut evicted);
        self.forget(copy, evicted);
    }

    pub(super) fn remove_if(&self, name: &[u8], is_unwanted: impl FnOnce(&EntryCopy) -> bool) {
        if self.map.remove_if(name, |held| is_unwanted(&held.copy)).is_some() {
            self.hot_keys.forget(name);
        }
    }

    /// Also frees the handles of keys that are no longer hot.
    pub(super) fn retain(&self, is_wanted: impl Fn(&EntryCopy) -> bool) {
        self.map.retain(|_, held| is_wanted(&held.copy));
        self.hot_keys.forget_all();
    }

    pub(super) fn is_empty(&self) -> bool {
        self.map.is_empty()
    }

    #[cfg(test)]
    pub(super) fn len(&self) -> usize {
        self.map.len()
    }

    fn forget(&self, replacement: &EntryCopy, evicted: Evicted) {
        self.hot_keys.forget(&replacement.target.name);
        for copy in evicted {
            self.hot_keys.forget(&copy.target.name);
        }
    }
}
