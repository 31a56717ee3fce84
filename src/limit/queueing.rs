//! The wait for one slot, which comes from the limiter or from the compute around the caller.

use std::sync::Arc;

use futures_util::future::OptionFuture;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::limiter::Limiter;
use super::order::Priority;
use super::queue::{Need, Slot, Ticket};

/// The slot of a running compute, which it lends to one nested call at a time. Otherwise parents
/// could hold all slots while their children wait for one.
#[derive(Clone)]
pub(crate) struct ParentSlot {
    permit: Arc<Semaphore>,
    /// How many computes the borrower is nested in.
    pub(super) depth: u32,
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
        if need.priority == Priority::Check {
            return match (limiter.spare_slot(need).await, until) {
                (Some(slot), _) => QueueNews::Granted(Grant::Own(slot)),
                (None, Until::GrantedOrLong) => QueueNews::IsLong,
                // The other keys of a batch of checks are about to give up too.
                (None, Until::Granted) => std::future::pending().await,
            };
        }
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
