//! The entries that one caller will not take, although they are valid.

use bytes::Bytes;
use tokio::time::Instant;

use super::job::MarkedStale;
use crate::coherence::EntryCopy;

/// Two entries in the store can be from before a caller arrived: the stored one, and that of a
/// compute under way. A third is newer, even if it has been marked stale too.
const OLDER_ENTRIES: usize = 2;

pub(super) struct Rejected {
    pub marked_stale: MarkedStale,
    too_old: Vec<Bytes>,
    /// One of those was computed in this process without the lease, beside the two in the store.
    has_one_without_lease: bool,
    unreadable: Option<Bytes>,
}

impl Rejected {
    pub(super) fn new(marked_stale: MarkedStale) -> Self {
        Self { marked_stale, too_old: Vec::new(), has_one_without_lease: false, unreadable: None }
    }

    /// Whether the caller has to wait for a newer value than this one, which is outdated.
    pub(super) fn is_too_old(&mut self, copy: &EntryCopy) -> bool {
        if !self.marked_stale.turns_down(copy, Instant::now()) {
            return false;
        }
        let id = copy.content.entry.id();
        let key = &copy.target.key;
        // A variant is also filled by a compute that began before the URL's `Vary` was known.
        let is_variant = key.variant != key.family;
        self.has_one_without_lease |= copy.had_no_lease;
        let older_entries =
            OLDER_ENTRIES + usize::from(is_variant) + usize::from(self.has_one_without_lease);
        if self.too_old.len() < older_entries && !self.too_old.contains(&id) {
            self.too_old.push(id.clone());
        }
        self.too_old.contains(&id)
    }

    pub(super) fn allows_as_fallback(&self, copy: &EntryCopy) -> bool {
        self.marked_stale.allows_as_fallback(copy) && !self.is_unreadable(copy)
    }

    pub(super) fn has_unreadable(&self) -> bool {
        self.unreadable.is_some()
    }

    pub(super) fn is_unreadable(&self, copy: &EntryCopy) -> bool {
        self.unreadable.as_ref().is_some_and(|id| copy.content.entry.has_id(id))
    }

    pub(super) fn set_unreadable(&mut self, copy: &EntryCopy) {
        self.unreadable = Some(copy.content.entry.id());
    }
}
