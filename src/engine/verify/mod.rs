//! Compares hits with the origin, to find the entries that a forgotten invalidation has left wrong.
//!
//! One run that differs proves nothing, since the write's invalidation may be on its way. So it makes
//! the entry a *suspect* ([`suspects`](super::suspects)), and a second run leads to the [`verdict`]. Under `verify_hits`
//! each run is a [`background`] task. Under `shadow` it is the caller's own.

mod background;
mod verdict;

pub(super) use self::verdict::Check;
