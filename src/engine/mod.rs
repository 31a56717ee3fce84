//! The engine. It deals in bytes, and knows nothing of HTTP or serde.
//!
//! `docs/internals.md` describes the way of a miss through [`fetch`], a [`caller`] and a [`flight`].

mod caller;
mod compute;
mod draft;
mod fetch;
mod findings;
mod flight;
mod handle;
mod inputs;
mod job;
mod markers;
mod memo;
mod miss;
mod nesting;
mod outcome;
mod parts;
mod permit;
mod reads;
mod rejected;
mod replicas;
mod revalidation;
mod sample;
mod suspects;
mod uncached;
mod verify;

pub(crate) use self::caller::{Caller, Step};
pub(crate) use self::draft::Draft;
pub(crate) use self::findings::Findings;
pub(crate) use self::handle::Engine;
pub(crate) use self::inputs::Inputs;
pub(crate) use self::job::{
    Audience, ComputeInput, FetchError, Job, Output, Read, Selector, Source, Stream, Unstored,
};
pub(crate) use self::miss::MissReason;
pub(crate) use self::nesting::RunningCompute;
pub(crate) use self::outcome::Outcome;
pub(crate) use self::parts::Parts;
#[cfg(test)]
pub(crate) use self::permit::{Alone, NoLease, Permit};
pub(crate) use self::sample::{Compare, Sample};
pub(crate) use self::suspects::SecondRun;
#[cfg(test)]
pub(crate) use self::uncached::WRITE_WAIT;
