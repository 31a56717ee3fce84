//! A namespace's tag record, in memory.

use std::collections::{BTreeMap, HashMap};

use crate::store::backend::MAX_TAG_STAMPS;
use crate::store::entry::{TagPosition, Validity};
use crate::store::invalidation::Invalidation;
use crate::store::keys::Digest;

#[derive(Clone, Default)]
pub(super) struct Tags {
    stamps: HashMap<Invalidation, u64>,
    by_stamp: BTreeMap<u64, Invalidation>,
    sequence: u64,
    /// The latest stamp that was trimmed.
    floor: u64,
}

impl Tags {
    /// This record is never lost, so one id does.
    pub(super) fn position(&self) -> TagPosition {
        TagPosition { record: 1, sequence: self.sequence }
    }

    /// `stamp` follows the clock, as in Redis, so that it is not used again after a rollback.
    pub(super) fn invalidate(&mut self, tag: Invalidation, stamp: u64) {
        self.sequence = stamp;
        if let Some(earlier) = self.stamps.insert(tag, self.sequence) {
            self.by_stamp.remove(&earlier);
        }
        self.by_stamp.insert(self.sequence, tag);
        if self.stamps.len() > MAX_TAG_STAMPS
            && let Some((stamp, oldest)) = self.by_stamp.pop_first()
        {
            self.stamps.remove(&oldest);
            self.floor = stamp;
        }
    }

    pub(super) fn validity(&self, position: TagPosition, tags: &[Digest]) -> Validity {
        let any = |kind: fn(Digest) -> Invalidation| {
            tags.iter().any(|tag| {
                self.stamps.get(&kind(*tag)).is_some_and(|stamp| *stamp > position.sequence)
            })
        };
        if position.record != self.position().record
            || position.sequence < self.floor
            || any(Invalidation::Tag)
        {
            Validity::Invalidated
        } else if any(Invalidation::MarkTagStale) {
            Validity::MarkedStale
        } else {
            Validity::Current
        }
    }
}
