//! Where a flight's slot comes from: the limiter, the compute that the job is nested in, or the
//! job's batch.

use std::cmp::Reverse;

use super::batch::BatchKey;
use super::order::Priority;
use super::queueing::ParentSlot;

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
