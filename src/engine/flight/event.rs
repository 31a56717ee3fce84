//! What goes into a flight's state machine, and what comes out. `V` is a copy of a value.

use std::time::Duration;

use bytes::Bytes;

use crate::config::Timeouts;
use crate::engine::markers::Marker;
use crate::engine::outcome::Outcome;
use crate::limit::Priority;

#[derive(Clone, Debug)]
pub(super) enum Event<V> {
    /// The job that would run next has changed. `None` means that no job is left.
    Demand(Option<Demand>),
    /// The time of [`Flight::deadline`](super::machine::Flight::deadline) has come.
    Deadline,
    SlotGranted,
    /// The slot has to wait for other computes to end, and not just for the store's reply.
    QueueIsLong,
    Replied(Reply),
    /// A message says that the lease was released.
    LeaseReleased,
    /// The lease may be free: it was voided, or a message about it may have been missed.
    LeaseInDoubt,
    /// The flight has a value for its waiters, and need not compute.
    Found(V),
    /// A read brought no value for the waiters.
    Read(Finding),
    Started {
        /// How long the job may keep the lease and the slot.
        longest_hold: Duration,
    },
    /// No job is left that can run on the flight's slot and runtime.
    NoJob,
    /// A response's head has arrived, and its body is still to come.
    HeadArrived,
    Computed,
    /// The grace of a shutdown is over.
    GraceOver,
    Filled(Outcome<V>),
}

/// What the next job asks of the flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Demand {
    pub priority: Priority,
    pub timeouts: Timeouts,
}

/// What came of asking the store for the lease.
#[derive(Clone, Debug)]
pub(super) enum Reply {
    Won,
    /// The lease is free, and the flight did not take it because it has no slot.
    Free,
    /// The lease is free, and the flight did not take it because the cache has shut down.
    ShutDown,
    /// Another process holds the lease.
    Busy {
        epoch: Bytes,
        /// How long the lease lasts unless it is renewed.
        left: Duration,
    },
    /// The entry is not the one that the flight last read.
    Changed,
    /// There is an outcome record that the flight has not seen.
    Ended {
        record: Bytes,
        left: Duration,
        /// Whether the flight has a stale copy that may stand in for a failure.
        has_fallback: bool,
    },
    /// The store says nothing, and may only have paused.
    Silent,
    Down,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Finding {
    /// A valid entry has been stored, but it is of no use to the waiters.
    NewValue,
    /// The entry is gone, or was replaced by one that is not valid.
    NoValue,
    Unchanged,
    Unanswered,
}

/// What the task has to do at once. What it waits for next follows from the phase.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Action<V> {
    /// Give back the slot, or the place in the queue for one.
    FreeSlot,
    /// Give back the lease, and store nothing.
    ReleaseLease,
    /// Store the compute's outcome. That gives back the slot, and the lease if there is one.
    Fill,
    /// Remember this about the key, for so long.
    Mark(Marker, Duration),
    CountTakeover,
    WarnOfContradiction,
    /// End the wait of every waiter. With `None` they start again.
    Answer(Option<Outcome<V>>),
}
