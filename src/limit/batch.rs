//! The one slot that all keys of a batch share.

use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use tokio::sync::{MutexGuard, watch};
use tokio_util::sync::CancellationToken;

use super::limiter::Limiter;
use super::queue::{Need, Slot};
use super::queueing::{Grant, ParentSlot, QueueNews, Queueing, SlotNews, Until};

/// The flights of a batch get this slot before their leases. Otherwise a compute that holds the last
/// slot could wait for a key of the batch, while the batch waits for that slot.
#[derive(Default)]
pub(crate) struct BatchSlot {
    claim: Mutex<Weak<Claim>>,
    /// Each key holds a receiver for as long as it may soon be started.
    unsettled: watch::Sender<()>,
}

/// One key's share of its batch's slot.
#[derive(Clone)]
pub(crate) struct BatchKey {
    slot: Arc<BatchSlot>,
    unsettled: Arc<Mutex<Option<watch::Receiver<()>>>>,
}

/// A batch's place in the queue, and then its slot. Both are given up with the last handle.
#[derive(Default)]
pub(crate) struct Claim {
    /// The batch's flights take turns at waiting in the queue.
    queueing: tokio::sync::Mutex<Queueing>,
    grant: OnceLock<Grant>,
    queue_is_long: CancellationToken,
    running: tokio::sync::Mutex<()>,
}

impl BatchSlot {
    pub(crate) fn add_key(self: &Arc<Self>) -> BatchKey {
        let unsettled = Arc::new(Mutex::new(Some(self.unsettled.subscribe())));
        BatchKey { slot: self.clone(), unsettled }
    }

    /// Resolves when each key has been started or answered, or waits for another caller's compute.
    pub(crate) async fn settled(&self) {
        self.unsettled.closed().await;
    }

    pub(crate) fn claim(&self) -> Arc<Claim> {
        let mut current = self.claim.lock();
        let claim = current.upgrade().unwrap_or_default();
        *current = Arc::downgrade(&claim);
        claim
    }
}

impl BatchKey {
    /// The batch no longer waits for this key before it runs.
    pub(crate) fn settle(&self) {
        self.unsettled.lock().take();
    }

    pub(super) fn claim(&self) -> Arc<Claim> {
        self.slot.claim()
    }
}

/// The keys of one batch can run on the same slot.
impl PartialEq for BatchKey {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.slot, &other.slot)
    }
}

impl Claim {
    /// Held during a run of the batch's closure, since one slot is good for one run at a time.
    pub(crate) async fn run(&self) -> MutexGuard<'_, ()> {
        self.running.lock().await
    }

    /// `None` if the batch runs on the slot of a compute around it.
    pub(crate) fn own_slot(&self) -> Option<&Slot> {
        self.grant.get()?.own()
    }

    /// Resolves once it is clear that the batch has to wait for other computes to end.
    pub(crate) async fn queue_is_long(&self) {
        self.queue_is_long.cancelled().await;
    }

    /// Resolves when the batch has its slot.
    pub(crate) async fn granted(
        &self,
        limiter: &Limiter,
        parent: Option<&ParentSlot>,
        need: &Need,
    ) {
        let mut queueing = self.queueing.lock().await;
        while self.grant.get().is_none() {
            let is_known_long = self.queue_is_long.is_cancelled();
            let until = if is_known_long { Until::Granted } else { Until::GrantedOrLong };
            match queueing.wait(limiter, parent, need, until).await {
                QueueNews::Granted(grant) => drop(self.grant.set(grant)),
                QueueNews::IsLong => self.queue_is_long.cancel(),
            }
        }
    }

    /// Waits until the batch has its slot and is not using it.
    pub(super) async fn wait(
        &self,
        limiter: &Limiter,
        parent: Option<&ParentSlot>,
        need: &Need,
        until: Until,
    ) -> SlotNews {
        let share = async {
            self.granted(limiter, parent, need).await;
            drop(self.run().await);
        };
        tokio::select! {
            biased;
            () = share => SlotNews::Granted,
            () = self.queue_is_long(), if until == Until::GrantedOrLong => SlotNews::QueueIsLong,
        }
    }
}
