//! Where entries, leases and locks live: Redis, or this process's memory.

mod backend;
mod builder;
mod calls;
#[cfg(test)]
mod differential;
mod entry;
mod generation;
mod invalidation;
mod keys;
pub(crate) mod memory;
mod name;
mod outcome;
mod redis;
mod shares;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

pub(crate) use self::backend::*;
pub use self::builder::StoreBuilder;
pub(crate) use self::calls::ReleaseGuard;
pub(crate) use self::entry::{
    Dependency, Entry, Head, TagPosition, Validity, epoch_tag, epoch_validity, id_of, is_epoch_tag,
};
pub(crate) use self::generation::{Generation, GenerationId};
pub(crate) use self::invalidation::*;
pub(crate) use self::keys::{Digest, Key, Namespace, lock_channel};
pub(crate) use self::name::{Name, Target};
pub(crate) use self::outcome::{Failure, Handover, Outcome};
pub(crate) use self::shares::*;
use crate::error::Error;
use crate::redis::Hub;

const DEFAULT_MEMORY_BYTES: usize = 256 << 20;

/// A connection to Redis, or a store in memory. Clones share it, as do any number of caches and
/// locks. Its tasks and connections end with the last handle.
#[derive(Clone)]
pub struct Store(Arc<Shared>);

struct Shared {
    backend: Box<dyn Backend>,
    errors: AtomicU64,
    /// `None` for a store in memory.
    redis_timeout: Option<Duration>,
}

impl Store {
    /// Checks the URL now and connects in the background, so a service starts without Redis.
    ///
    /// | Topology | URL |
    /// |---|---|
    /// | One server | `redis://[user:password@]host[:port][/db]` |
    /// | Memory | `memory://[?limit=BYTES]` |
    /// | Unix socket | `redis+unix://[user:password@]/path[?db=N]` |
    /// | Cluster | `redis+cluster://[user:password@]host:port,host:port` |
    /// | Sentinel | `redis+sentinel://[user:password@]host:port,host:port/name[/db]` |
    ///
    /// With the `tls` feature, `rediss` takes the place of `redis` for TLS. `valkey` and `valkeys`
    /// mean the same as those two.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] names what is wrong with the URL.
    pub fn open(url: &str) -> Result<Self, Error> {
        Self::builder(url).build()
    }

    /// Like [`Store::open`], with settings.
    pub fn builder(url: &str) -> StoreBuilder {
        StoreBuilder::new(url)
    }

    /// A store for one process, of up to 256 MiB.
    pub fn memory() -> Self {
        Self::memory_with_limit(DEFAULT_MEMORY_BYTES)
    }

    /// A store for one process. Beyond this many bytes, the least recently used entries go.
    pub fn memory_with_limit(bytes: usize) -> Self {
        Self::with_backend(memory::Memory::new(bytes))
    }

    /// Checks that every primary answers, takes writes, and runs the commands that the scripts need.
    ///
    /// A cache works without Redis, so do not let a liveness probe depend on this.
    ///
    /// # Errors
    ///
    /// [`Error::Unavailable`] says why not.
    pub async fn check(&self) -> Result<(), Error> {
        self.ask(Call::Probe).await?;
        Ok(())
    }

    pub(crate) fn with_backend(backend: impl Backend) -> Self {
        Self::with_timeout(backend, None)
    }

    fn with_timeout(backend: impl Backend, redis_timeout: Option<Duration>) -> Self {
        let backend = Box::new(backend);
        Self(Arc::new(Shared { backend, errors: AtomicU64::new(0), redis_timeout }))
    }

    pub(crate) fn redis_timeout(&self) -> Option<Duration> {
        self.0.redis_timeout
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn hub(&self) -> &Arc<Hub> {
        self.0.backend.hub()
    }

    pub(crate) fn connects(&self) -> u64 {
        self.0.backend.connects()
    }

    pub(crate) fn is_one_server(&self) -> bool {
        self.0.backend.is_one_server()
    }

    pub(crate) fn health(&self, scope: Scope<'_>) -> Health {
        self.0.backend.health(scope)
    }

    pub(crate) fn errors(&self) -> u64 {
        self.0.errors.load(Relaxed)
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store").field("health", &self.health(Scope::All)).finish_non_exhaustive()
    }
}

/// What [`Cache::diagnose`](crate::Cache::diagnose) found out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Diagnosis {
    /// Such as `redis 7.0.15`, if the user may run `INFO`.
    pub version: Option<String>,
    /// The server's `maxmemory-policy`, if the user may run `INFO`. If the primaries differ, it
    /// has each of their policies, with commas between.
    pub eviction_policy: Option<String>,
    /// The time of one small command, to the farthest primary.
    pub round_trip: Duration,
    /// The commands and channels that were refused. The cache works without them, though less well.
    pub missing: Vec<String>,
    /// If Redis has no entry of this namespace, as when it is misspelt, the namespaces that have
    /// some. It is also `None` if `SCAN` is refused, or if a million keys did not settle the matter.
    pub other_namespaces: Option<Vec<String>>,
    /// The limit that `adaptive_recomputes` has found for the namespace, if a process has it on.
    pub recompute_limit: Option<usize>,
    /// What that limit takes to be each route's duration on an origin that is not overloaded.
    pub usual_durations: BTreeMap<String, Duration>,
}
