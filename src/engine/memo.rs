//! The values that the calls nested in one compute have computed so far.
//!
//! While writes keep voiding the fills, a value that several others are built from would be computed
//! for each of them, and so twice as often on each level further down. With the memo it is computed once.
//!
//! A value from the memo may have been invalidated. Its reader depends on it, so the store then refuses
//! the reader's fill too, and that result is only for the callers who could have had the old value.

use std::cmp::min_by_key;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::coherence::{EntryCopy, Moment};
use crate::store::{Digest, GenerationId, Invalidation, TagPosition, Validity};

/// The most that one memo holds.
const MAX_BYTES: usize = 64 << 20;

/// About what a copy costs beside its bytes.
const OVERHEAD: usize = 1 << 10;

#[derive(Default)]
pub(super) struct Memo(Mutex<State>);

#[derive(Default)]
struct State {
    by_variant: HashMap<Digest, Remembered>,
    bytes: usize,
    /// What the computes have invalidated themselves. They must read their own writes.
    written: HashSet<Invalidation>,
}

#[derive(Clone)]
pub(super) struct Remembered {
    pub copy: Arc<EntryCopy>,
    pub valid_as_of: Moment,
}

/// Where the invalidations stood before the values that a compute has recalled were computed.
///
/// A dependency's epoch shows an invalidation of its key, but none of its tags and no `clear`:
/// 1. A nested call computes a value, which the memo keeps.
/// 2. The value's tag is invalidated.
/// 3. Another nested compute begins, notes the tags' present position, and recalls the value.
///
/// So the result of step 3 is checked from the position of step 1.
#[derive(Clone, Copy)]
pub(crate) struct Recalled {
    pub valid_as_of: Moment,
    /// `None` if no value has tags.
    pub tag_position: Option<TagPosition>,
    /// `None` unless all values are of one known generation.
    pub generation: Option<GenerationId>,
}

impl Recalled {
    pub(super) fn of(remembered: &Remembered) -> Self {
        let head = remembered.copy.head();
        Self {
            valid_as_of: remembered.valid_as_of,
            tag_position: (!head.tags.is_empty()).then_some(head.tag_position),
            generation: head.generation,
        }
    }

    pub(super) fn earlier(self, other: Self) -> Self {
        let positions = self.tag_position.into_iter().chain(other.tag_position);
        Self {
            valid_as_of: min_by_key(self.valid_as_of, other.valid_as_of, |moment| moment.sequence),
            tag_position: positions.reduce(TagPosition::earlier),
            generation: self.generation.filter(|_| self.generation == other.generation),
        }
    }
}

impl Memo {
    pub(super) fn remember(&self, copy: &Arc<EntryCopy>, valid_as_of: Moment) {
        let mut state = self.0.lock();
        let bytes = state.bytes + copy.content.entry.encoded.len() + OVERHEAD;
        if bytes > MAX_BYTES || copy.content.live_body.is_some() {
            return;
        }
        state.bytes = bytes;
        let remembered = Remembered { copy: copy.clone(), valid_as_of };
        let replaced = state.by_variant.insert(copy.target.key.variant, remembered);
        // A copy may hold a user's value, whose destructor must not run under the lock.
        drop(state);
        drop(replaced);
    }

    pub(super) fn recall(&self, variant: Digest) -> Option<Remembered> {
        let state = self.0.lock();
        let remembered = state.by_variant.get(&variant)?;
        let copy = &remembered.copy;
        let validity =
            copy.target.validity(Some(copy.head()), |what| state.written.contains(&what));
        (validity == Validity::Current).then(|| remembered.clone())
    }

    pub(super) fn note_write(&self, what: Invalidation) {
        self.0.lock().written.insert(what);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use crate::values::Computed;
    use crate::{Cache, Policy, Store};

    fn computed(number: u32) -> Computed<u32> {
        Computed::new(Policy::fresh_for(Duration::from_secs(60)), number)
    }

    async fn row(cache: &Cache) -> u32 {
        let compute = || async { Ok::<_, ()>(computed(1).tag("rows")) };
        cache.get_or_compute_with("row", compute).await.unwrap()
    }

    /// Computes a row, lets another task `write`, and then computes a summary that recalls the row.
    /// Returns what is stored for the summary.
    async fn summary_after(cache: &Cache, write: impl Future + Send + 'static) -> Option<u32> {
        let outer = cache.clone();
        let page = || async move {
            row(&outer).await;
            tokio::spawn(async { drop(write.await) }).await.unwrap();
            let inner = outer.clone();
            let summary = || async move { Ok::<_, ()>(computed(row(&inner).await)) };
            outer.get_or_compute_with("summary", summary).await.map(computed)
        };
        cache.get_or_compute_with("page", page).await.unwrap();
        cache.get("summary").await
    }

    #[tokio::test(start_paused = true)]
    async fn the_result_of_a_recalled_value_is_not_stored_after_its_tag_is_invalidated() {
        let cache = Cache::new(&Store::memory(), "test").unwrap();
        let writer = cache.clone();
        let write = async move { writer.invalidate_tag("rows").await.unwrap() };
        assert_eq!(summary_after(&cache, write).await, None);
    }

    #[tokio::test(start_paused = true)]
    async fn the_result_of_a_recalled_value_is_not_stored_after_a_clear() {
        let cache = Cache::new(&Store::memory(), "test").unwrap();
        let writer = cache.clone();
        let write = async move { writer.clear().await.unwrap() };
        assert_eq!(summary_after(&cache, write).await, None);
    }

    #[tokio::test(start_paused = true)]
    async fn the_result_of_a_recalled_value_is_stored_after_another_tag_is_invalidated() {
        let cache = Cache::builder(&Store::memory(), "test").near_size(0).build().unwrap();
        let writer = cache.clone();
        let write = async move { writer.invalidate_tag("other").await.unwrap() };
        assert_eq!(summary_after(&cache, write).await, Some(1));
    }
}
