//! One flight's request for a slot. The flight does not know which source the slot comes from.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::admission::OriginOutcome;
use super::batch::Claim;
use super::limiter::Limiter;
use super::order::Priority;
use super::queue::{Need, Slot};
use super::queueing::{Grant, QueueNews, Queueing, SlotNews, Until};
use super::source::SlotSource;

/// A slot that a flight holds.
pub(crate) struct HeldSlot(Held);

enum Held {
    Alone(Grant),
    WithBatch { _claim: Arc<Claim> },
}

impl Held {
    /// The slot on which the flight reports its compute. A batch reports its whole run.
    fn own(&self) -> Option<&Slot> {
        match self {
            Self::Alone(grant) => grant.own(),
            Self::WithBatch { .. } => None,
        }
    }
}

impl HeldSlot {
    /// Says how the compute went. `None` means that it says nothing about the origin.
    pub(crate) fn note_outcome(&self, outcome: Option<OriginOutcome>) {
        let Some(slot) = self.0.own() else { return };
        match outcome {
            Some(outcome) => slot.note_outcome(outcome),
            None => slot.cancel(),
        }
    }
}

/// One flight's request for a slot, and then that slot.
pub(crate) struct SlotRequest {
    /// A flight needs one of its key's turns before it asks for a slot.
    turns: Arc<Semaphore>,
    turn: Option<OwnedSemaphorePermit>,
    source: SlotSource,
    need: Need,
    queueing: Queueing,
    /// The batch's request, which this flight shares.
    claim: Option<Arc<Claim>>,
    grant: Option<Held>,
}

impl SlotRequest {
    pub(crate) fn new(turns: Arc<Semaphore>, source: SlotSource, need: Need) -> Self {
        Self {
            turns,
            turn: None,
            source,
            need,
            queueing: Queueing::default(),
            claim: None,
            grant: None,
        }
    }

    /// The source that the slot comes from.
    pub(crate) fn wanted(&self) -> SlotSource {
        self.source.clone()
    }

    /// Follows the job that would run next, unless the slot has been granted already.
    pub(crate) fn update(&mut self, source: SlotSource, priority: Priority) {
        self.need.priority = priority;
        if self.grant.is_some() || source == self.source {
            return;
        }
        self.source.expect_no_start();
        self.source = source;
        self.claim = None;
        if self.source.batch.is_some() {
            self.queueing = Queueing::default();
        }
    }

    /// Takes a slot if that needs no waiting and no call to the store.
    pub(crate) fn try_take(&mut self, limiter: &Limiter) -> bool {
        if self.source.batch.is_some() {
            return false;
        }
        let turn = self.turn.take().or_else(|| self.turns.clone().try_acquire_owned().ok());
        let Some(turn) = turn else { return false };
        let parent = self.source.parent.as_ref();
        self.grant = self.queueing.try_take(limiter, parent, &self.need).map(Held::Alone);
        if self.grant.is_some() || self.queueing.is_queued() {
            self.turn = Some(turn);
        }
        if self.grant.is_some() {
            self.queueing = Queueing::default();
        }
        self.grant.is_some()
    }

    /// Waits for the slot, or until it is clear that the slot has to wait for other computes to end.
    pub(crate) async fn news(&mut self, limiter: &Limiter) -> SlotNews {
        self.wait(limiter, Until::GrantedOrLong).await
    }

    pub(crate) async fn granted(&mut self, limiter: &Limiter) {
        self.wait(limiter, Until::Granted).await;
    }

    async fn wait(&mut self, limiter: &Limiter, until: Until) -> SlotNews {
        if self.turn.is_none() {
            self.turn = self.turns.clone().try_acquire_owned().ok();
        }
        if self.turn.is_none() {
            self.source.expect_no_start();
            if until == Until::GrantedOrLong {
                return SlotNews::QueueIsLong;
            }
            self.turn = self.turns.clone().acquire_owned().await.ok();
        }
        let parent = self.source.parent.as_ref();
        let held = match &self.source.batch {
            Some(key) => {
                let claim = self.claim.get_or_insert_with(|| key.claim());
                match Box::pin(claim.wait(limiter, parent, &self.need, until)).await {
                    SlotNews::Granted => Held::WithBatch { _claim: claim.clone() },
                    SlotNews::QueueIsLong => return SlotNews::QueueIsLong,
                }
            }
            None => match self.queueing.wait(limiter, parent, &self.need, until).await {
                QueueNews::Granted(grant) => Held::Alone(grant),
                QueueNews::IsLong => return SlotNews::QueueIsLong,
            },
        };
        self.grant = Some(held);
        SlotNews::Granted
    }

    /// The compute goes to the origin now.
    pub(crate) fn begin(&self) {
        if let Some(slot) = self.grant.as_ref().and_then(Held::own) {
            slot.begin(1);
        }
    }

    /// Takes the slot of a compute that has ended. The flight keeps its turn.
    pub(crate) fn take(&mut self) -> Option<HeldSlot> {
        self.claim = None;
        self.grant.take().map(HeldSlot)
    }

    /// Gives back the slot, or the place in the queue.
    pub(crate) fn give_back(&mut self) {
        self.source.expect_no_start();
        self.queueing = Queueing::default();
        self.claim = None;
        self.grant = None;
        self.turn = None;
    }
}
