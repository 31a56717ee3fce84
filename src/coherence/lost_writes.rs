//! Notices a store that has lost invalidations, as after a restart from a snapshot or a failover.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use super::history::History;
use super::proof::Proof;
use crate::store::{Announcement, Count, Namespace, Outgoing, Store, StoreError, StoreErrorKind};

type Replay = Box<dyn Fn(Outgoing) + Send + Sync>;

pub(crate) struct LostWrites {
    store: Store,
    namespace: Namespace,
    history: Arc<History>,
    proof: Arc<Proof>,
    /// The store's number of connections when it was last checked. Only a new connection can lead to
    /// a store that has lost writes.
    checked_connects: AtomicU64,
    replay: OnceLock<Replay>,
}

/// What this process knew when it sent a call.
#[derive(Clone, Copy)]
pub(crate) struct Checkpoint {
    connects: u64,
    pub(super) was_checked: bool,
    remembered: u64,
}

impl LostWrites {
    pub(super) fn new(
        store: &Store,
        namespace: &Namespace,
        history: &Arc<History>,
        proof: &Arc<Proof>,
    ) -> Arc<Self> {
        Arc::new(Self {
            store: store.clone(),
            namespace: namespace.clone(),
            history: history.clone(),
            proof: proof.clone(),
            checked_connects: AtomicU64::new(0),
            replay: OnceLock::new(),
        })
    }

    /// Sets what sends an invalidation again that the store has lost.
    pub(super) fn on_lost_invalidation(&self, replay: impl Fn(Outgoing) + Send + Sync + 'static) {
        let _ = self.replay.set(Box::new(replay));
    }

    /// Taken before a call whose reply is a count.
    pub(crate) fn checkpoint(&self) -> Checkpoint {
        let connects = self.store.connects();
        let remembered = self.history.remembered();
        // With nothing remembered there is nothing to find lost.
        let was_checked = remembered == 0 || self.checked_connects.load(SeqCst) == connects;
        Checkpoint { connects, was_checked, remembered }
    }

    /// Whether the store was known to have lost nothing then, and has not connected anew since.
    pub(crate) fn is_unchanged_since(&self, before: Checkpoint) -> bool {
        before.was_checked && before.connects == self.store.connects()
    }

    /// Notes invalidations that this process has made, in case their message is never heard.
    pub(super) fn note_sent(&self, sent: &Announcement, before: Checkpoint) {
        let Some(numbers) = sent.numbers() else { return };
        if self.is_unchanged_since(before) {
            self.checked_connects.fetch_max(before.connects, SeqCst);
        } else {
            self.replay_lost(&[Count(numbers.start().saturating_sub(1))], before);
        }
        self.history.remember(sent);
        self.proof.hear(sent);
    }

    /// Notes a heartbeat's reply, which has every counter.
    pub(super) fn note_counts(&self, counts: &[Count], before: Checkpoint) {
        if !self.is_unchanged_since(before) {
            self.replay_lost(counts, before);
        }
        // A call that was sent before the reconnect may have been answered by the old server.
        self.checked_connects.fetch_max(before.connects, SeqCst);
    }

    pub(super) fn note_failure(&self, error: &StoreError, before: Checkpoint) {
        // Asking again would only be refused again.
        if error.kind == StoreErrorKind::Refused {
            self.checked_connects.fetch_max(before.connects, SeqCst);
        }
    }

    fn replay_lost(&self, counts: &[Count], before: Checkpoint) {
        let lost_of = |count: &Count| self.history.take_lost(*count, before.remembered);
        let lost: Vec<_> = counts.iter().flat_map(lost_of).collect();
        let Some(replay) = self.replay.get() else { return };
        if !lost.is_empty() {
            let namespace = self.namespace.as_str();
            let invalidations = lost.len();
            tracing::warn!(
                namespace,
                invalidations,
                "redis has lost writes; invalidations are replayed"
            );
        }
        for item in lost {
            replay(item);
        }
    }
}
