//! Request coalescing. The callers of one key in one process are the [`waiters`] of one flight. The
//! flight either wins the lease and runs one of their jobs, or waits for the process that did.
//!
//! [`phase`] lists a flight's states, [`machine`] decides on the next one, and [`task`] does the work.

mod event;
mod fill;
mod holder;
mod joining;
mod lease;
mod machine;
mod phase;
mod registry;
mod runner;
mod task;
#[cfg(test)]
mod tests;
mod waiters;

pub(crate) use self::joining::{Flights, Miss};
pub(crate) use self::machine::STORE_ALLOWANCE;
pub(crate) use self::waiters::waiter::{Deadlines, Waited, Waiter};
