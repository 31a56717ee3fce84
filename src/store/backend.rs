//! What a back end must do.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;

use super::call::Call;
use super::invalidation::Invalidation;
use super::keys::{Key, Namespace};
use super::reply::Reply;
use crate::redis::{Health, Hub, StoreError};

/// Older stamps are trimmed beyond this many, from the tag record and from the record of writes.
pub(crate) const MAX_TAG_STAMPS: usize = 100_000;

/// How long the record of writes remembers one. Only the readers know their `replica_lag`, so this is
/// longer than any lag and compute together.
pub(crate) const WRITE_MEMORY: Duration = Duration::from_secs(3600);

/// How long the store remembers a replay. Every process has reconnected well within this time.
pub(crate) const REPLAY_MEMORY: Duration = Duration::from_secs(60);

pub(crate) trait Backend: Send + Sync + 'static {
    fn call(&self, call: Call) -> BoxFuture<'_, Result<Reply, StoreError>>;

    fn hub(&self) -> &Arc<Hub>;

    /// A number that changes whenever the store has connected anew.
    fn connects(&self) -> u64 {
        0
    }

    /// Whether one call can use keys of any hash slot.
    fn is_one_server(&self) -> bool {
        true
    }

    fn health(&self, _: Scope<'_>) -> Health {
        Health::Healthy
    }
}

/// The part of a store that a question about its health is for. In a cluster, each shard has its own.
#[derive(Clone, Copy)]
pub(crate) enum Scope<'a> {
    All,
    Key(&'a Key),
    Tags(&'a Namespace),
    Invalidation(&'a Namespace, Invalidation),
}
