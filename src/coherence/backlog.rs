//! The invalidations that the store has yet to take.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use super::named::Named;
use crate::store::{Count, Head, Invalidation, Outgoing, Target, Validity};

const MAX_BACKLOG: usize = 100_000;

/// Names can be long, so only this many are kept.
const MAX_NAMES: usize = 10_000;

#[derive(Default)]
pub(crate) struct Backlog(Mutex<State>);

#[derive(Default)]
struct State {
    waiting: BTreeMap<Invalidation, Queued>,
    names: BTreeMap<Invalidation, Named>,
    /// The last one that was handed out.
    cursor: Option<Invalidation>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Queued {
    pub item: Outgoing,
    /// The sequence number of its latest failure, so that a replay that is under way does not remove
    /// one that has failed again since.
    sequence: u64,
}

impl Backlog {
    pub(crate) fn len(&self) -> usize {
        self.0.lock().waiting.len()
    }

    /// Returns `false` if the backlog is full.
    pub(crate) fn add(&self, named: Named, sequence: u64) -> bool {
        let State { waiting, names, .. } = &mut *self.0.lock();
        let mut item = named.item;
        match waiting.get(&item.what) {
            // If either is no replay, another process's replay cannot stand in for them.
            Some(earlier) => item.lost_as = later_of(earlier.item.lost_as, item.lost_as),
            None if waiting.len() >= MAX_BACKLOG => return false,
            None => {}
        }
        waiting.insert(item.what, Queued { item, sequence });
        if named.has_name() && names.len() < MAX_NAMES {
            names.insert(item.what, named);
        }
        true
    }

    /// Returns up to `most` of those that have a name.
    pub(crate) fn named(&self, most: usize) -> Vec<Named> {
        self.0.lock().names.values().take(most).cloned().collect()
    }

    /// Goes on where the last call ended, so that those for a dead shard do not always come first.
    pub(crate) fn next(&self, len: usize) -> Vec<Queued> {
        let state = &mut *self.0.lock();
        let after = state.cursor.map_or(state.waiting.range(..), |last| {
            state.waiting.range((std::ops::Bound::Excluded(last), std::ops::Bound::Unbounded))
        });
        let round = after.chain(&state.waiting).take(len.min(state.waiting.len()));
        let next: Vec<_> = round.map(|(_, queued)| *queued).collect();
        state.cursor = next.last().map(|queued| queued.item.what);
        next
    }

    pub(crate) fn remove(&self, taken: &Queued) {
        let State { waiting, names, .. } = &mut *self.0.lock();
        if waiting.get(&taken.item.what) == Some(taken) {
            waiting.remove(&taken.item.what);
            names.remove(&taken.item.what);
        }
    }

    /// What the store would say of such an entry, had it taken every invalidation.
    pub(crate) fn validity(&self, target: &Target, head: &Head) -> Validity {
        let waiting = &self.0.lock().waiting;
        if waiting.is_empty() {
            return Validity::Current;
        }
        target.validity(Some(head), |what| waiting.contains_key(&what))
    }
}

fn later_of(first: Option<Count>, second: Option<Count>) -> Option<Count> {
    Some(first?.max(second?))
}
