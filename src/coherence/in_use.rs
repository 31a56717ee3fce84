//! Tells the store which entries are in use. Near hits never reach the store, so the hottest entry
//! would otherwise look like the coldest, both to Redis's LRU policy and to `max_variants`.
//!
//! Each heartbeat names a bounded number of entries. They are the first to be hit after the last
//! heartbeat, which favours the hottest, and then they rest so that others get their turn.
//!
//! A variant's first hit is reported at once, since new variants could push it out before a heartbeat.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use parking_lot::Mutex;
use quick_cache::sync::Cache;
use tokio::runtime::Handle;
use tokio::time::Instant;

use super::copy::{CopyStatus, EntryCopy};
use crate::store::{Digest, InUse, Store};

/// How many entries a heartbeat names. On a cluster each of them costs a call.
const MOST_ON_ONE_SERVER: usize = 128;
const MOST_ON_SHARDS: usize = 2;

/// For how many heartbeats an entry rests after it was named.
const REST: u64 = 2;

const MAX_REMEMBERED_VARIANTS: usize = 10_000;

pub(crate) struct EntriesInUse {
    store: Store,
    /// The number of the next heartbeat.
    round: AtomicU64,
    /// How many more entries that heartbeat can name.
    room: AtomicUsize,
    named: Mutex<Vec<InUse>>,
    /// Cleared if the store's user may not run TOUCH.
    may_touch: Arc<AtomicBool>,
    /// The id of the entry with which each variant was reported. Without a near copy, each hit
    /// would look like the first.
    reported_variants: Cache<Digest, Bytes>,
}

impl EntriesInUse {
    pub(super) fn new(store: &Store) -> Self {
        Self {
            store: store.clone(),
            round: AtomicU64::new(REST),
            room: AtomicUsize::new(MOST_ON_SHARDS),
            named: Mutex::default(),
            may_touch: Arc::new(AtomicBool::new(true)),
            reported_variants: Cache::new(MAX_REMEMBERED_VARIANTS),
        }
    }

    /// Most hits only read here, and write to no memory that other threads use.
    #[inline]
    pub(crate) fn note_use(&self, copy: &EntryCopy) {
        if !copy.content.was_hit.load(Relaxed) {
            self.note_first_hit(copy);
        }
        let Self { round, room, .. } = self;
        if copy.content.named_in_round.load(Relaxed) + REST <= round.load(Relaxed)
            && room.load(Relaxed) > 0
        {
            self.name_as_used(copy);
        }
    }

    #[cold]
    fn note_first_hit(&self, copy: &EntryCopy) {
        let key = &copy.target.key;
        if copy.content.was_hit.swap(true, Relaxed)
            || key.variant == key.family
            || copy.status != CopyStatus::Confirmed
        {
            return;
        }
        let Ok(runtime) = Handle::try_current() else { return };
        let reported = &self.reported_variants;
        let entry = &copy.content.entry;
        if reported.get(&key.variant).is_some_and(|id| entry.has_id(&id)) {
            return;
        }
        reported.insert(key.variant, entry.id());
        let left = copy.head().lifetime.kept.saturating_sub(copy.age(Instant::now()));
        let promoted = vec![InUse { key: key.clone(), promote_for: Some(left) }];
        let store = self.store.clone();
        runtime.spawn(async move { store.touch(promoted).await });
    }

    #[cold]
    fn name_as_used(&self, copy: &EntryCopy) {
        let round = self.round.load(Relaxed);
        let last_named = copy.content.named_in_round.swap(round, Relaxed);
        let is_of_use = self.may_touch.load(Relaxed) && copy.status == CopyStatus::Confirmed;
        if last_named == round || !is_of_use {
            return;
        }
        let mut named = self.named.lock();
        if let Some(room) = self.room.load(Relaxed).checked_sub(1) {
            self.room.store(room, Relaxed);
            named.push(InUse { key: copy.target.key.clone(), promote_for: None });
        }
    }

    pub(super) fn touch(&self) {
        let most = if self.store.is_one_server() { MOST_ON_ONE_SERVER } else { MOST_ON_SHARDS };
        let mut named = self.named.lock();
        let all = std::mem::take(&mut *named);
        self.room.store(most, Relaxed);
        self.round.fetch_add(1, Relaxed);
        drop(named);
        if all.is_empty() {
            return;
        }
        let store = self.store.clone();
        let may_touch = self.may_touch.clone();
        tokio::spawn(async move {
            if store.touch(all).await == Ok(false) {
                may_touch.store(false, Relaxed);
            }
        });
    }
}
