//! The engine. It deals in bytes, and knows nothing of HTTP or serde.
//!
//! `docs/internals.md` describes the way of a miss through [`fetch`], a [`caller`] and a [`flight`].

mod caller;
mod compute;
mod ending;
mod fetch;
mod findings;
mod flight;
mod handle;
mod inputs;
mod job;
mod memo;
mod nesting;
mod reads;
mod rejected;
mod revalidation;
mod uncached;

pub(crate) use self::caller::{Caller, Step};
pub(crate) use self::ending::Ending;
pub(crate) use self::findings::Findings;
#[cfg(test)]
pub(crate) use self::flight::{Alone, NoLease, Permit};
pub(crate) use self::handle::Engine;
pub(crate) use self::inputs::Inputs;
pub(crate) use self::job::{
    Audience, ComputeInput, Draft, FetchError, Job, Output, Read, Source, Stream, Unstored,
};
pub(crate) use self::nesting::RunningCompute;
pub(crate) use self::reads::ReadResult;
#[cfg(test)]
pub(crate) use self::uncached::WRITE_WAIT;
