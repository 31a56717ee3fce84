//! Where entries, leases and locks live: Redis, or this process's memory.
//!
//! A [`Store`] sends each [`Call`] to its [`Backend`], and gets a [`Reply`]. The two back ends are
//! [`redis`] and [`memory`].

mod backend;
mod builder;
mod call;
mod diagnosis;
#[cfg(test)]
mod differential;
mod entry;
mod generation;
mod handle;
mod invalidation;
mod keys;
pub(crate) mod memory;
mod methods;
mod name;
mod notes;
mod outcome;
mod redis;
mod release;
mod reply;
mod shares;
mod token;

pub(crate) use self::backend::*;
pub use self::builder::StoreBuilder;
pub(crate) use self::call::*;
pub use self::diagnosis::Diagnosis;
pub(crate) use self::entry::{
    Dependency, Entry, GenerationId, Head, TagPosition, Validity, epoch_tag, epoch_validity, id_of,
};
pub(crate) use self::generation::Generation;
pub use self::handle::Store;
pub(crate) use self::invalidation::*;
pub(crate) use self::keys::{Digest, Key, Namespace, lock_channel};
pub(crate) use self::name::{Name, Target};
pub(crate) use self::notes::{Notes, Tag};
pub(crate) use self::outcome::{Failure, Handover, OutcomeRecord};
pub(crate) use self::release::ReleaseGuard;
pub(crate) use self::reply::*;
pub(crate) use self::shares::*;
pub(crate) use self::token::Token;
pub(crate) use crate::redis::{Health, StoreError, StoreErrorKind};
