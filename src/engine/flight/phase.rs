//! The phases of a flight.
//!
//! ```text
//!             ┌─────────── it could compute, but has no slot ──────────────┐
//!             ▼                                                            │
//!  start ─► Queued ── a slot, or time to look at the lease ─────────► Acquiring ◄──────────┐
//!                                                                      │  │  │  │          │
//!        ┌── the lease, or a reason to go without ─────────────────────┘  │  │  └► Pausing ┤
//!        │                                        another process has it  ▼  │       ▲     │
//!        ▼                                                           Waiting ┼───────┼─────┤
//!     Starting ─► Computing ─► Streaming                       released │    ▼       │     │
//!                     │            │                                    └► Reading ──┴─────┘
//!                     └► Filling ◄─┘                                         │ the value
//!                           └──────────────────► Ended ◄─────────────────────┘
//! ```
//!
//! A flight also ends from `Acquiring`, when another process has left an outcome record, and from
//! `Starting`, when no job is left or this process has the value already. It ends from `Queued`,
//! `Waiting` and `Pausing` when nobody wants the value any more. `Reading` leads to `Starting` or
//! `Queued` if the store contradicts itself, and `Acquiring` leads to `Reading` if the entry has changed
//! or a voided value was handed over. [`machine`](super::machine) has the transitions.
//!
//! `docs/guide.md` and the terms in `docs/internals.md` explain the words.

use tokio::time::Instant;

use crate::engine::permit::Permit;
use crate::store::Handover;

/// What a flight waits for. A phase without a deadline of its own waits for a call to the store,
/// and the store bounds every call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// For a slot. The flight has no lease, so a process that gets a slot sooner can fill the key.
    /// Each waiter leaves at its own deadline, and the flight ends with the last.
    Queued,
    /// For the store's reply: the lease if the flight has a slot, or else whether the lease is free.
    Acquiring,
    /// For another process to release the lease.
    Waiting { next_poll: Instant },
    /// For a moment, before asking a store again that was silent or contradicted itself.
    Pausing { until: Instant },
    /// For the entry that another process has stored.
    Reading(ReadCause),
    /// For a job to be started. A compute without the lease first asks the store for its baseline.
    Starting(Permit),
    /// For the job's value, or for the head of a response.
    Computing { permit: Permit, deadline: Instant },
    /// For the rest of the response's body.
    Streaming { permit: Permit, deadline: Instant },
    /// For the store to take the compute's outcome, and the lease and the slot back.
    Filling,
    /// For nothing more.
    Ended,
}

/// Why a flight reads the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ReadCause {
    /// A message said that the lease was released.
    Released,
    /// The acquire script saw another entry than the flight's last read did.
    Changed,
    /// Another process's value was voided, but may be good for the earliest waiters.
    HandedOver(Handover),
}

impl Phase {
    pub(super) fn deadline(self) -> Option<Instant> {
        match self {
            Self::Waiting { next_poll } => Some(next_poll),
            Self::Pausing { until } => Some(until),
            Self::Computing { deadline, .. } | Self::Streaming { deadline, .. } => Some(deadline),
            _ => None,
        }
    }
}
