//! The values that the calls nested in one compute have computed so far.
//!
//! While writes keep voiding the fills, a value that several others are built from would be computed
//! for each of them, and so twice as often on each level further down. With the memo it is computed once.
//!
//! A value from the memo may have been invalidated. Its reader depends on it, so the store then refuses
//! the reader's fill too, and that result is only for the callers who could have had the old value.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::coherence::{EntryCopy, Moment};
use crate::store::{Digest, Invalidation, Validity};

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
