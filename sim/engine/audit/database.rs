//! Data that changes only by writes, and whether the store heard of each change in time.

use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;

use super::super::history::When;
use super::super::item::{Item, Scope};
use super::super::ledger::{Ledger, Made};
use super::super::scenario::ms;
use crate::store::{Digest, Invalidation};

/// How long a change has for its invalidation to reach the store.
pub(super) const TIME_TO_INVALIDATE: Duration = ms(1000);

#[derive(Clone, Copy, Debug)]
pub(super) struct Change {
    pub scope: Scope,
    pub committed: When,
    /// The process that has to invalidate.
    pub process: usize,
}

#[derive(Default)]
pub(super) struct Database {
    pub changes: Mutex<Vec<Change>>,
}

impl Database {
    /// How often the item's own data had changed by then.
    pub(super) fn revision(&self, item: Item, by: Duration) -> usize {
        let counts = |change: &&Change| change.scope.covers(item) && change.committed.at <= by;
        self.changes.lock().iter().filter(counts).count()
    }

    /// What the origin would answer now, with no cache and no replica.
    pub(super) fn truth(&self, item: Item) -> Bytes {
        let inputs: Vec<_> = item.inputs().iter().map(|input| self.truth(*input)).collect();
        render(item, self.revision(item, Duration::MAX), &inputs)
    }
}

pub(super) fn render(item: Item, revision: usize, inputs: &[Bytes]) -> Bytes {
    let own = format!("{item:?} at {revision} of [");
    [own.as_bytes(), &inputs.concat(), b"]"].concat().into()
}

impl Change {
    /// Whether the store took an invalidation of the change in time, and has kept it.
    pub(super) fn is_invalidated_in_time(&self, ledger: &Ledger) -> bool {
        let is_lost = |made: &Made| {
            ledger.failover.is_some_and(|failover| {
                failover.shard == made.shard
                    && (failover.saved..failover.restarted).contains(&made.when)
            })
        };
        ledger.invalidations.iter().any(|made| {
            made.process == self.process
                && self.is_named_by(made.what)
                && made.when > self.committed
                && made.when.at <= self.committed.at + TIME_TO_INVALIDATE
                && !is_lost(made)
        })
    }

    fn is_named_by(&self, what: Invalidation) -> bool {
        let digest = match self.scope {
            Scope::Resource(item) => item.resource(),
            Scope::Tag(tag) => Digest::of(tag),
            Scope::All => Invalidation::Clear.digest(),
        };
        what.is_write() && what.digest() == digest
    }
}
