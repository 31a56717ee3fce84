//! Whether a copy is valid: what this process has heard of invalidations, and what it has to send.
//!
//! [`validity`] has the rule. It rests on the [`log`] of what was heard, and on the [`proof`] that the log
//! is complete. [`Target::validity`](crate::store::Target::validity) says which invalidations cover an entry.

mod backlog;
mod catch_up;
mod copy;
pub(crate) mod doubt;
mod failovers;
mod generation;
mod heard;
mod heartbeat;
mod history;
mod in_use;
mod invalidator;
mod log;
mod lost_writes;
mod named;
mod proof;
mod proof_report;
mod state;
mod subscriptions;
mod validity;
mod write_notes;

pub(crate) use self::copy::{Age, Content, CopyStatus, EntryCopy, Freshness, LiveBody, Trusted};
pub(crate) use self::generation::Known;
pub(crate) use self::invalidator::Invalidator;
pub(crate) use self::log::Moment;
pub(crate) use self::named::Named;
pub(crate) use self::state::Coherence;
pub(crate) use self::validity::Trust;
