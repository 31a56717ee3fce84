//! A store for one process, which answers every call as the Redis scripts do.

mod dispatch;
mod invalidations;
mod leases;
mod records;
#[cfg(test)]
mod shard;
mod shares;
mod state;
mod tags;
mod writes;

pub(super) use self::dispatch::Memory;
#[cfg(test)]
pub(crate) use self::shares::Shares;
#[cfg(test)]
pub(crate) use self::state::State;
