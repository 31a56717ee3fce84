//! What a cache counts. With the `metrics` feature, each count goes to that facade too.
//!
//! A new counter needs a line in `events.rs`, a field of [`Stats`], and a line in `Counters::read`.

mod counters;
mod events;
#[cfg(feature = "metrics")]
mod report;
mod snapshot;

pub(crate) use self::counters::{Counters, Raised};
pub(crate) use self::events::{Event, FailureKind, Level, Timer};
pub use self::snapshot::Stats;
