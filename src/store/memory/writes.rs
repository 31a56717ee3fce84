//! The memory store's counterpart of the record of writes, in `writes.lua`.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use tokio::time::Instant;

use crate::store::backend::{MAX_TAG_STAMPS, WRITE_MEMORY};
use crate::store::keys::Digest;

#[derive(Clone, Default)]
pub(super) struct Writes {
    times: HashMap<Digest, Instant>,
    by_time: BTreeSet<(Instant, Digest)>,
    /// The time of the latest write that was dropped, which now stands for a write of everything.
    floor: Option<Instant>,
}

impl Writes {
    pub(super) fn note(&mut self, written: Digest) {
        let now = Instant::now();
        if let Some(earlier) = self.times.insert(written, now) {
            self.by_time.remove(&(earlier, written));
        }
        self.by_time.insert((now, written));
        while let Some(&(time, oldest)) = self.by_time.first()
            && (self.times.len() > MAX_TAG_STAMPS || now - time > WRITE_MEMORY)
        {
            self.by_time.pop_first();
            self.times.remove(&oldest);
            self.floor = Some(time);
        }
    }

    /// How long ago any of these was last written.
    pub(super) fn last(&self, among: &[Digest]) -> Option<Duration> {
        let latest = among.iter().filter_map(|digest| self.times.get(digest).copied()).max();
        Some(latest.max(self.floor)?.elapsed())
    }
}
