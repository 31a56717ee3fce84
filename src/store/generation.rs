//! The record of a namespace's generation, which `clear` replaces.

use std::time::Duration;

use bytes::Bytes;

use super::entry::{GenerationId, Head};
use super::keys::Digest;

/// The length of a cleared namespace's generation, in hex digits.
const CLEARED_LEN: usize = 16;

/// An epoch's id has this many hex digits of its own, after the generation's.
const EPOCH_DIGITS: usize = 8;

/// After a clear, the record has to outlast every entry that names no generation, whatever
/// `max_lifetime` the process had that stored the entry.
pub(crate) const CLEARED_TTL: Duration = Duration::from_secs(11 * 365 * 24 * 3600);

/// The record's value, which is empty if there is no record.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Generation(pub Bytes);

impl Generation {
    /// For a namespace without a record. Unlike a cleared one, this value is no part of the epochs.
    pub(crate) fn first() -> Self {
        Self(format!("first-{:016x}", random()).into())
    }

    pub(crate) fn cleared() -> Self {
        Self(format!("{:016x}", random()).into())
    }

    pub(crate) fn exists(&self) -> bool {
        !self.0.is_empty()
    }

    /// What every valid epoch starts with.
    pub(crate) fn epoch_prefix(&self) -> Bytes {
        let is_cleared = self.0.len() == CLEARED_LEN && self.0.iter().all(u8::is_ascii_hexdigit);
        if is_cleared { self.0.clone() } else { Bytes::new() }
    }

    pub(crate) fn id(&self) -> Option<GenerationId> {
        if !self.exists() {
            return None;
        }
        Digest::of(&self.0).0.first_chunk().copied()
    }

    /// Whether the entry is of this generation. An entry that names a record ends with that record,
    /// so the eviction of the record cannot undo a clear.
    pub(crate) fn admits(&self, head: &Head) -> bool {
        if head.generation.is_some() {
            return head.generation == self.id();
        }
        // The entry names no record, so only its epoch shows the generation.
        let prefix = self.epoch_prefix();
        let was_stored_after_a_clear =
            head.epoch.iter().take_while(|byte| byte.is_ascii_hexdigit()).count()
                == CLEARED_LEN + EPOCH_DIGITS;
        head.epoch.starts_with(&prefix) && was_stored_after_a_clear != prefix.is_empty()
    }
}

fn random() -> u64 {
    uuid::Uuid::new_v4().as_u64_pair().1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_entry_comes_back_when_the_record_is_lost() {
        let first = Generation::first();
        let cleared = Generation::cleared();
        let lost = Generation::default();
        let unnamed = |generation: &Generation| {
            let epoch = [&generation.epoch_prefix()[..], b"0123abcd-7:0"].concat().into();
            Head { epoch, ..Head::default() }
        };
        let naming = |record: &Generation| Head { generation: record.id(), ..unnamed(record) };
        for (head, expected) in [
            (naming(&first), [true, false, false, false]),
            (naming(&cleared), [false, true, false, false]),
            (unnamed(&cleared), [false, true, false, false]),
            (unnamed(&lost), [true, false, true, true]),
        ] {
            let records = [&first, &cleared, &lost, &Generation::first()];
            assert_eq!(records.map(|record| record.admits(&head)), expected, "{head:?}");
        }
    }
}
