//! Whether a copy is valid: what this process has heard of invalidations, and what it has to send.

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
mod subscriptions;
mod validity;
mod write_notes;

pub(crate) use self::backlog::Backlog;
pub(crate) use self::copy::{Age, Content, CopyStatus, EntryCopy, Freshness, LiveBody};
pub(crate) use self::failovers::Failovers;
pub(crate) use self::generation::{Known, KnownGeneration};
pub(crate) use self::heartbeat::Heartbeats;
pub(crate) use self::history::History;
pub(crate) use self::in_use::EntriesInUse;
pub(crate) use self::invalidator::Invalidator;
pub(crate) use self::log::{InvalidationLog, Moment};
pub(crate) use self::lost_writes::LostWrites;
pub(crate) use self::named::Named;
pub(crate) use self::proof::Coherence;
pub(crate) use self::subscriptions::Subscriptions;
pub(crate) use self::validity::Trust;
