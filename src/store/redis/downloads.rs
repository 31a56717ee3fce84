//! Lets callers share the download of a large entry, and bounds the bytes of all that are under way.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::runtime::{self, Handle};
use tokio::sync::{OnceCell, Semaphore, SemaphorePermit};

/// The bytes of the entries that are downloaded at once. A larger entry is downloaded alone.
const BUDGET: u32 = 64 << 20;

/// An idle runtime's downloads make no progress, so no runtime may wait for those of another.
#[derive(Default)]
pub(super) struct Downloads(Mutex<HashMap<runtime::Id, Weak<Queue>>>);

/// One runtime's downloads.
struct Queue {
    budget: Semaphore,
    /// By the id of the entry.
    under_way: Mutex<HashMap<Bytes, Weak<Download>>>,
}

pub(super) struct Download {
    pub entry: OnceCell<Bytes>,
    id: Bytes,
    queue: Arc<Queue>,
}

impl Downloads {
    /// Returns the download of the entry with this id, which other callers may have begun.
    pub(super) fn join(&self, id: Bytes) -> Arc<Download> {
        let queue = self.queue();
        let mut under_way = queue.under_way.lock();
        if let Some(download) = under_way.get(&id).and_then(Weak::upgrade) {
            return download;
        }
        let download = Arc::new(Download { entry: OnceCell::new(), id, queue: queue.clone() });
        under_way.insert(download.id.clone(), Arc::downgrade(&download));
        download
    }

    fn queue(&self) -> Arc<Queue> {
        let runtime = Handle::current().id();
        let mut queues = self.0.lock();
        if let Some(queue) = queues.get(&runtime).and_then(Weak::upgrade) {
            return queue;
        }
        let budget = Semaphore::new(BUDGET as usize);
        let queue = Arc::new(Queue { budget, under_way: Mutex::default() });
        queues.retain(|_, other| other.strong_count() > 0);
        queues.insert(runtime, Arc::downgrade(&queue));
        queue
    }
}

impl Download {
    /// Takes `len` bytes of the budget, if that needs no wait.
    pub(super) fn try_reserve(&self, len: usize) -> Option<SemaphorePermit<'_>> {
        self.queue.budget.try_acquire_many(share(len)).ok()
    }

    /// Takes `len` bytes of the budget. Downloads get their turns in the order in which they ask.
    pub(super) async fn reserve(&self, len: usize) -> Option<SemaphorePermit<'_>> {
        self.queue.budget.acquire_many(share(len)).await.ok()
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        let mut under_way = self.queue.under_way.lock();
        // Another caller may just have begun a new download of the same entry.
        if under_way.get(&self.id).is_some_and(|listed| listed.strong_count() == 0) {
            under_way.remove(&self.id);
        }
    }
}

fn share(len: usize) -> u32 {
    u32::try_from(len).unwrap_or(BUDGET).min(BUDGET)
}
