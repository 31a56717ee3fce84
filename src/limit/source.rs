//! Where a flight's slot comes from: the limiter, the compute that the job is nested in, or the
//! job's batch. The flight asks for a slot and gets one, and does not know which.

use std::cmp::Reverse;
use std::sync::Arc;

use futures_util::future::OptionFuture;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Limiter;
use super::admission::Answer;
use super::batch::{BatchKey, Claim};
use super::order::Priority;
use super::queue::{Need, Slot, Ticket};

/// The slot of a running compute, which it lends to one nested call at a time. Otherwise parents
/// could hold all slots while their children wait for one.
#[derive(Clone)]
pub(crate) struct ParentSlot {
    permit: Arc<Semaphore>,
    /// How many computes the borrower is nested in.
    depth: u32,
}

impl ParentSlot {
    /// The slot of a compute that is itself nested in `parent`, if any.
    pub(crate) fn new(parent: Option<&Self>) -> Self {
        let depth = parent.map_or(0, |parent| parent.depth) + 1;
        Self { permit: Arc::new(Semaphore::new(1)), depth }
    }
}

impl PartialEq for ParentSlot {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.permit, &other.permit)
    }
}

/// Where one job's slot comes from. Jobs with equal sources can run on the same slot.
#[derive(Clone, PartialEq)]
pub(crate) struct SlotSource {
    pub parent: Option<ParentSlot>,
    pub batch: Option<BatchKey>,
}

/// Of the jobs in a flight, the lowest goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Precedence {
    /// The deepest job can always borrow a slot, while the others may be waiting for that very slot.
    depth: Reverse<u32>,
    /// A single call gets its parent's slot before a batch beside it does.
    is_nested_batch: bool,
}

impl SlotSource {
    pub(crate) fn precedence(&self) -> Precedence {
        let depth = self.parent.as_ref().map_or(0, |parent| parent.depth);
        Precedence { depth: Reverse(depth), is_nested_batch: depth > 0 && self.batch.is_some() }
    }

    /// The priority of the job while its caller waits.
    pub(crate) fn priority(&self) -> Priority {
        if self.parent.is_some() { Priority::First } else { Priority::Read }
    }

    /// Says that the job will not be started soon, so that its batch starts without it.
    pub(crate) fn expect_no_start(&self) {
        if let Some(key) = &self.batch {
            key.settle();
        }
    }
}

/// Permission to run one compute.
pub(super) enum Grant {
    Own(Slot),
    Lent { _permit: OwnedSemaphorePermit },
}

impl Grant {
    /// A nested compute's time is part of its parent's.
    pub(super) fn own(&self) -> Option<&Slot> {
        if let Self::Own(slot) = self { Some(slot) } else { None }
    }
}

/// A request for one slot, from the parent or from the limiter, whichever has one first.
#[derive(Default)]
pub(super) struct Queueing {
    ticket: Option<Ticket>,
}

pub(super) enum QueueNews {
    Granted(Grant),
    IsLong,
}

pub(crate) enum SlotNews {
    Granted,
    QueueIsLong,
}

/// Whether a wait for a slot also ends when the queue turns out to be long.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Until {
    Granted,
    GrantedOrLong,
}

impl Queueing {
    pub(super) fn is_queued(&self) -> bool {
        self.ticket.is_some()
    }

    pub(super) fn try_take(
        &self,
        limiter: &Limiter,
        parent: Option<&ParentSlot>,
        need: &Need,
    ) -> Option<Grant> {
        if let Some(parent) = parent
            && let Ok(_permit) = parent.permit.clone().try_acquire_owned()
        {
            return Some(Grant::Lent { _permit });
        }
        if self.is_queued() {
            return None;
        }
        limiter.try_slot(need).map(Grant::Own)
    }

    /// The request keeps its place in the limiter's queue if this is cancelled.
    pub(super) async fn wait(
        &mut self,
        limiter: &Limiter,
        parent: Option<&ParentSlot>,
        need: &Need,
        until: Until,
    ) -> QueueNews {
        self.ticket.take_if(|ticket| ticket.priority() != need.priority);
        if let Some(grant) = self.try_take(limiter, parent, need) {
            self.ticket = None;
            return QueueNews::Granted(grant);
        }
        let ticket = self.ticket.get_or_insert_with(|| limiter.enqueue(need));
        let is_long = ticket.queue_is_long();
        let lent = parent.map(|parent| parent.permit.clone().acquire_owned());
        let grant = tokio::select! {
            biased;
            Some(Ok(_permit)) = OptionFuture::from(lent) => Grant::Lent { _permit },
            slot = ticket.slot() => Grant::Own(slot),
            () = is_long, if until == Until::GrantedOrLong => return QueueNews::IsLong,
        };
        self.ticket = None;
        QueueNews::Granted(grant)
    }
}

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
    pub(crate) fn answer(&self, answer: Option<Answer>) {
        let Some(slot) = self.0.own() else { return };
        match answer {
            Some(answer) => slot.answer(answer),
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
