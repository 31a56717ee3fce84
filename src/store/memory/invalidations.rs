//! The memory store's counterparts of `invalidate.lua` and `heartbeat.lua`.

use std::time::Duration;

use bytes::{Buf, Bytes};

use super::state::State;
use crate::store::backend::REPLAY_MEMORY;
use crate::store::generation::{CLEARED_TTL, Generation};
use crate::store::invalidation::{Announcement, Count, Heartbeat, Invalidation, Outgoing};
use crate::store::keys::{Digest, Key, Namespace};

impl State {
    /// Returns the count after the last of them, if all were made.
    pub(super) fn invalidate(&mut self, namespace: &Namespace, all: &[Outgoing]) -> Option<Count> {
        let mut made = Vec::new();
        for item in all {
            if self.is_first_replay(namespace, item) {
                self.invalidate_one(namespace, item.what);
                made.push(item.what);
            }
        }
        let is_whole = made.len() == all.len();
        self.announce(namespace, made).filter(|_| is_whole)
    }

    /// An invalidation that is no replay counts as the first.
    fn is_first_replay(&mut self, namespace: &Namespace, item: &Outgoing) -> bool {
        if item.lost_as.is_none() {
            return true;
        }
        let name = format!("{}:{item:?}", namespace.replays());
        let is_first = self.leases.get(&name).is_none();
        self.leases.set(&name, Bytes::new(), REPLAY_MEMORY);
        is_first
    }

    fn invalidate_one(&mut self, namespace: &Namespace, what: Invalidation) {
        if what.is_write() {
            self.note_write(namespace, what.digest());
        }
        match what {
            Invalidation::Resource(resource) => {
                let key = Key::plain(namespace.clone(), resource);
                self.records.remove(&key.epoch());
                self.records.remove(&key.entry());
            }
            Invalidation::MarkStale(resource) => {
                self.raise_revision(&Key::plain(namespace.clone(), resource));
            }
            Invalidation::Clear => {
                self.leases.set(&namespace.generation(), Generation::cleared().0, CLEARED_TTL);
            }
            Invalidation::Tag(_) | Invalidation::MarkTagStale(_) => {
                let stamp = self.next_number();
                // Unlike in Redis, a new record has the same id as the last, so it must miss no stamp.
                self.tags.entry(namespace.clone()).or_default().invalidate(what, stamp);
            }
            Invalidation::Removed(_) => {}
        }
    }

    /// Returns the new count, if the namespace has a counter.
    pub(super) fn announce(
        &mut self,
        namespace: &Namespace,
        all: Vec<Invalidation>,
    ) -> Option<Count> {
        if all.is_empty() {
            return None;
        }
        let count = self.count(namespace).map(|before| Count(before.0 + all.len() as u64));
        if let Some(count) = count {
            self.set_count(namespace, count, Duration::ZERO);
        }
        self.outbox.push((namespace.announcements(), Announcement { count, all }.message()));
        count
    }

    pub(super) fn heartbeat(&mut self, call: &Heartbeat) -> Count {
        let known = self.count(&call.namespace);
        let count = known.unwrap_or(Count::first(call.new_counter));
        if known.is_none() || call.extend {
            self.set_count(&call.namespace, count, call.keep);
        }
        count
    }

    fn count(&mut self, namespace: &Namespace) -> Option<Count> {
        self.leases.value(&namespace.counter()).try_get_u64().ok().map(Count)
    }

    fn set_count(&mut self, namespace: &Namespace, count: Count, keep: Duration) {
        let value = count.0.to_be_bytes().to_vec().into();
        self.leases.set_for_at_least(&namespace.counter(), value, keep);
    }

    pub(super) fn note_write(&mut self, namespace: &Namespace, written: Digest) {
        self.writes.entry(namespace.clone()).or_default().note(written);
    }
}
