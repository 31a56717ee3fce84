//! What this process remembers of each key's last compute.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use quick_cache::sync::Cache;
use tokio::time::{Instant, sleep};

use crate::store::Digest;
use crate::upkeep::{SWEEP_PAUSE, Upkeep};

const MAX_MARKERS: usize = 10_000;

/// What the last compute of a key means for the callers after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Marker {
    /// The answer was unshareable, so callers do not wait for each other.
    HitForPass,
    /// The compute failed, so a stale copy is served with no new attempt.
    BackOff,
}

pub(crate) struct Markers {
    /// Each with the time at which it ends.
    by_variant: Cache<Digest, (Marker, Instant)>,
    sweeper: Mutex<Upkeep>,
}

impl Markers {
    pub(super) fn new() -> Arc<Self> {
        let sweeper = Mutex::new(Upkeep::new(SWEEP_PAUSE));
        Arc::new(Self { by_variant: Cache::new(MAX_MARKERS), sweeper })
    }

    pub(super) fn set(self: &Arc<Self>, variant: Digest, marker: Marker, time: Duration) {
        self.by_variant.insert(variant, (marker, Instant::now() + time));
        self.sweeper.lock().keep_running(|| sweep(Arc::downgrade(self)));
    }

    pub(super) fn get(&self, variant: Digest) -> Option<Marker> {
        let (marker, end) = self.by_variant.get(&variant)?;
        (Instant::now() < end).then_some(marker)
    }

    pub(super) fn remove(&self, variant: Digest) {
        self.by_variant.remove(&variant);
    }

    #[cfg(test)]
    pub(crate) fn len(&self) -> usize {
        self.by_variant.len()
    }
}

/// Frees the markers that have ended, and ends when none is left.
async fn sweep(markers: Weak<Markers>) {
    loop {
        sleep(SWEEP_PAUSE).await;
        let Some(markers) = markers.upgrade() else { return };
        markers.sweeper.lock().note_round();
        let now = Instant::now();
        markers.by_variant.retain(|_, (_, end)| now < *end);
        if markers.by_variant.is_empty() {
            return;
        }
    }
}
