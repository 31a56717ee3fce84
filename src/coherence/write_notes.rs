//! Tells a store of several servers what is about to be invalidated, for the readers with `replica_lag`.
//!
//! A writer cannot know whether any reader has that setting, so it always does this. One server needs
//! no such call, since it notes each invalidation as it makes it.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::time::sleep;

use crate::shared_calls::SharedCalls;
use crate::store::{Digest, Invalidation, Namespace, Store};

/// Redis runs nothing else during a call, so this bounds a hit's delay.
const MAX_PER_CALL: usize = 512;

const RETRY_PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct WriteNotes {
    store: Store,
    namespace: Namespace,
    /// The keys of a list are invalidated one by one, but can be noted together.
    calls: SharedCalls<(), Vec<Digest>, ()>,
    /// Whether a write could not be noted, and a task is making up for that.
    has_missed_one: AtomicBool,
}

impl WriteNotes {
    pub(super) fn new(store: &Store, namespace: &Namespace) -> Arc<Self> {
        Arc::new(Self {
            store: store.clone(),
            namespace: namespace.clone(),
            calls: SharedCalls::default(),
            has_missed_one: AtomicBool::new(false),
        })
    }

    /// This goes before the invalidations, so that it holds if this process dies just after them. Only
    /// the record's shard may be down, so a failure does not stop them.
    pub(crate) async fn note(self: &Arc<Self>, all: &[Invalidation]) {
        if self.store.is_one_server() {
            return;
        }
        let writes = all.iter().filter(|what| what.is_write());
        let written = writes.map(|what| what.digest()).collect();
        let notes = self.clone();
        self.calls.call((), written, move |lists| notes.clone().send_all(lists)).await;
    }

    async fn send_all(self: Arc<Self>, lists: Vec<Vec<Digest>>) {
        for written in lists.concat().chunks(MAX_PER_CALL) {
            if self.send(written).await {
                continue;
            }
            if !self.has_missed_one.swap(true, SeqCst) {
                tokio::spawn(make_up(Arc::downgrade(&self)));
            }
            return;
        }
    }

    async fn send(&self, written: &[Digest]) -> bool {
        self.store.note_writes(self.namespace.clone(), written.to_vec()).await.is_ok()
    }
}

/// Notes one write of the whole namespace, which stands for all that were missed.
async fn make_up(notes: Weak<WriteNotes>) {
    loop {
        sleep(RETRY_PAUSE).await;
        let Some(notes) = notes.upgrade() else { return };
        notes.has_missed_one.store(false, SeqCst);
        if notes.send(&[Invalidation::Clear.digest()]).await {
            return;
        }
        // If another write has failed meanwhile, that one's task takes over.
        if notes.has_missed_one.swap(true, SeqCst) {
            return;
        }
    }
}
