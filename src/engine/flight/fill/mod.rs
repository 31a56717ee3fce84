//! Writes the end of a compute to the store and the near cache, and releases the lease. [`finish`] has
//! the steps in their order.

mod basis;
mod check;
mod copies;
mod finish;
mod handover;
mod overwrite;
mod plan;
mod write;

pub(super) use self::basis::Fill;
