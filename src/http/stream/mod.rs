//! Shares one response body among several clients while it streams.
//!
//! The [`Pump`] reads the origin's body into a [`buffer`], and each client has a [`Reader`] of that
//! buffer. During the [`relay`], what a slow client has yet to read moves to a temporary file, the
//! [`spill`]. A [`WholeBody`] uses the same means when slow clients hold on to too many large bodies.

mod buffer;
mod pump;
mod relay;
mod spill;
#[cfg(test)]
mod tests;
mod whole;

pub(super) use self::buffer::{FrameFilter, Reader};
pub(super) use self::pump::{Collected, Pump};
pub(super) use self::whole::WholeBody;
