//! Each thread's own handles on its hottest copies, so that threads share no counter on a hit.
//!
//! A copy carries all that says whether it may be served, so nothing has to call these back.

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

use super::snapshot::{Snapshot, Value};
use super::stats::{STRIPES, stripe};
use crate::store::Entry;

/// One in so many hits that miss here is kept, which favours the hottest keys.
const SAMPLE: usize = 1024;

#[derive(Default)]
struct Shelf {
    copies: [Option<Arc<Snapshot>>; 4],
    misses: usize,
}

#[derive(Default)]
#[repr(align(128))]
struct Stripe(Mutex<Shelf>);

#[derive(Default)]
pub(super) struct Hot([Stripe; STRIPES]);

impl Hot {
    /// Gives this thread's copy if it `is_good`, and otherwise what `shared` finds.
    pub(super) fn get_or(
        &self,
        name: &[u8],
        is_good: impl Fn(&Snapshot) -> bool,
        shared: impl FnOnce() -> Option<Arc<Snapshot>>,
    ) -> Option<Arc<Snapshot>> {
        let Shelf { copies, misses } = &mut *self.0[stripe()].0.lock();
        let is_wanted = |copy: &&Arc<Snapshot>| *copy.target.name == *name && is_good(copy);
        if let Some(own) = copies.iter().flatten().find(is_wanted) {
            return Some(own.clone());
        }
        let copy = shared()?;
        *misses = misses.wrapping_add(1);
        if *misses % SAMPLE == 0 && is_good(&copy) {
            copies[*misses / SAMPLE % copies.len()] = with_own_counters(&copy);
        }
        Some(copy)
    }

    pub(super) fn clear(&self) {
        self.0.iter().for_each(|stripe| stripe.0.lock().copies.fill(None));
    }
}

/// The bytes stay where they are.
fn with_own_counters(copy: &Snapshot) -> Option<Arc<Snapshot>> {
    let entry = Entry::decode(Bytes::from_owner(copy.value.entry.encoded.clone()))?;
    Some(Arc::new(Snapshot { value: Value::new(entry), ..copy.clone() }))
}
