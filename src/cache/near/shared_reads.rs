//! Lets the callers of a key share their reads, so that only a few are under way however many ask.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::runtime::{self, Handle};
use tokio::sync::watch;

use super::{NearCache, ReadResult};
use crate::cache::name::Target;
use crate::store::Digest;

/// With only one, a caller of a busy key would wait for the read under way and then for its own.
const MAX_READERS: usize = 4;

/// Another runtime may be idle, so only callers on the same one share a read.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct ReadKey {
    variant: Digest,
    runtime: runtime::Id,
}

/// The callers who wait for one read.
type Callers = watch::Sender<Option<ReadResult>>;

#[derive(Default)]
struct KeyReads {
    readers: usize,
    /// The callers who wait for the next read. They cannot use a read that was sent before they
    /// came, because an invalidation may have returned in between.
    next: Option<Callers>,
}

#[derive(Default)]
pub(super) struct SharedReads(Mutex<HashMap<ReadKey, KeyReads>>);

impl SharedReads {
    /// Returns the callers of the next read. If there are none, counts the reader out.
    fn next_or_leave(&self, key: ReadKey) -> Option<Callers> {
        let mut all = self.0.lock();
        let callers = all.get_mut(&key)?.next.take();
        if callers.is_none() {
            leave(&mut all, key);
        }
        callers
    }

    #[cfg(test)]
    pub(super) fn len(&self) -> usize {
        self.0.lock().len()
    }
}

fn leave(all: &mut HashMap<ReadKey, KeyReads>, key: ReadKey) {
    let Some(reads) = all.get_mut(&key) else { return };
    reads.readers -= 1;
    if reads.readers == 0 {
        all.remove(&key);
    }
}

/// The task that reads a key for one group of callers after another.
struct Reader {
    near: Arc<NearCache>,
    target: Arc<Target>,
    key: ReadKey,
    has_left: bool,
}

impl Reader {
    async fn run(mut self) {
        while let Some(callers) = self.near.reads.next_or_leave(self.key) {
            callers.send_replace(Some(self.near.read(&self.target).await));
        }
        self.has_left = true;
    }
}

impl Drop for Reader {
    /// The task may be dropped with its runtime.
    fn drop(&mut self) {
        if !self.has_left {
            leave(&mut self.near.reads.0.lock(), self.key);
        }
    }
}

impl NearCache {
    /// Like [`read`](Self::read), but callers who arrive together share one read.
    pub(crate) async fn read_shared(self: &Arc<Self>, target: &Arc<Target>) -> ReadResult {
        let mut result = self.join_next_read(target);
        let _ = result.changed().await;
        result.borrow().clone().unwrap_or_default()
    }

    fn join_next_read(
        self: &Arc<Self>,
        target: &Arc<Target>,
    ) -> watch::Receiver<Option<ReadResult>> {
        let key = ReadKey { variant: target.key.variant, runtime: Handle::current().id() };
        let mut all = self.reads.0.lock();
        let reads = all.entry(key).or_default();
        let needs_reader = reads.next.is_none() && reads.readers < MAX_READERS;
        let result = reads.next.get_or_insert_default().subscribe();
        if needs_reader {
            reads.readers += 1;
            drop(all);
            let reader =
                Reader { near: self.clone(), target: target.clone(), key, has_left: false };
            tokio::spawn(reader.run());
        }
        result
    }
}
