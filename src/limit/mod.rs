//! The limits on what runs at the origin: `max_local_computes` in this process, and across the fleet
//! `max_recomputes` and the adaptive limit. One queue serves them all.
//!
//! Each process admits its requests by itself ([`admission`]), in a fixed [`order`] and up to its
//! [`share`] of each limit. No request waits for the store to admit it, unless the process has to
//! ask for more. A task of its own does the asking ([`exchange`]).

mod adaptive;
mod admission;
mod batch;
mod exchange;
mod lanes;
mod limiter;
mod meter;
#[cfg(test)]
#[path = "../../sim/limit/mod.rs"]
mod model;
mod order;
mod queue;
mod queueing;
mod request;
mod rule;
mod share;
mod shutdown;
mod source;
#[cfg(test)]
mod tests;

pub(crate) use self::admission::OriginOutcome;
pub(crate) use self::batch::{BatchKey, BatchSlot};
pub(crate) use self::limiter::{Limiter, diagnose};
pub(crate) use self::order::{Kind, Priority};
pub(crate) use self::queue::{Need, Slot};
pub(crate) use self::queueing::{ParentSlot, SlotNews};
pub(crate) use self::request::{HeldSlot, SlotRequest};
pub(crate) use self::shutdown::Shutdown;
pub(crate) use self::source::{Precedence, SlotSource};
