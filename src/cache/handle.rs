//! The handle, and what it reports.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::config::Timeouts;
use crate::engine::{Engine, Parts};
use crate::error::{Error, SHORTEST, check_duration};
use crate::limit;
use crate::stats::Stats;
use crate::store::{Diagnosis, Health, Scope, Store};

/// A namespace in a [`Store`], with its near cache and its limits.
///
/// Build it once in each process and clone it: clones share everything. Every process that uses
/// the namespace shares its entries, leases and invalidations.
#[derive(Clone)]
pub struct Cache {
    pub(crate) engine: Arc<Engine>,
    pub(crate) timeouts: Timeouts,
}

impl Cache {
    /// A handle of the same cache with a [soft time-out](crate::CacheBuilder::soft_timeout) of its own, for
    /// one route or one call.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tower_stampede::{Cache, Policy, StampedeLayer, Store};
    /// # let cache = Cache::new(&Store::memory(), "shop")?;
    /// # let policy = Policy::fresh_for(Duration::from_secs(30));
    /// let hasty = cache.with_soft_timeout(Duration::from_millis(200))?;
    /// let layer = StampedeLayer::new(&hasty, policy.stale_if_error(Duration::from_secs(3600)));
    /// # Ok::<(), tower_stampede::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for more than ten years.
    pub fn with_soft_timeout(&self, soft_timeout: Duration) -> Result<Self, Error> {
        check_duration("soft_timeout", soft_timeout, Duration::ZERO)?;
        Ok(self.with_timeouts(Timeouts { soft: Some(soft_timeout), ..self.timeouts }))
    }

    /// A handle of the same cache with a [`wait`](crate::CacheBuilder::wait) of its own.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for more than ten years.
    pub fn with_wait(&self, wait: Duration) -> Result<Self, Error> {
        check_duration("wait", wait, Duration::ZERO)?;
        Ok(self.with_timeouts(Timeouts { wait, ..self.timeouts }))
    }

    /// A handle of the same cache with a [`compute_timeout`](crate::CacheBuilder::compute_timeout) of its own.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for less than a millisecond or more than ten years.
    pub fn with_compute_timeout(&self, compute_timeout: Duration) -> Result<Self, Error> {
        check_duration("compute_timeout", compute_timeout, SHORTEST)?;
        Ok(self.with_timeouts(Timeouts { compute: compute_timeout, ..self.timeouts }))
    }

    /// A handle of the same cache whose metrics and log lines have this name as their `layer` label.
    /// The name is also the route of its values.
    ///
    /// The cache keeps each name's counters for good, so use a few fixed names.
    #[must_use]
    pub fn with_name(&self, name: impl Into<String>) -> Self {
        Self { engine: Arc::new(self.engine.named(name.into())), timeouts: self.timeouts }
    }

    fn with_timeouts(&self, timeouts: Timeouts) -> Self {
        Self { engine: self.engine.clone(), timeouts }
    }

    /// Tries every command and channel that this cache uses, and describes the server.
    ///
    /// # Errors
    ///
    /// [`Error::Unavailable`] if Redis lacks something that the cache cannot work without.
    pub async fn diagnose(&self) -> Result<Diagnosis, Error> {
        let Parts { store, namespace, .. } = &*self.engine.parts;
        let mut diagnosis = store.diagnosis(namespace.clone()).await?;
        limit::diagnose(store, namespace, &mut diagnosis).await;
        Ok(diagnosis)
    }

    /// The store that this cache is in, for a [`Lock`](crate::Lock) or a health check.
    pub fn store(&self) -> &Store {
        &self.engine.parts.store
    }

    /// What this cache has done in this process.
    pub fn stats(&self) -> Stats {
        let mut stats = self.engine.counters.read();
        stats.redis_errors = self.store().errors();
        stats.degraded = self.store().health(Scope::All) != Health::Healthy;
        self.engine.parts.limiter.read_into(&mut stats);
        stats
    }

    /// Lets running computes finish, then frees the leases that remain, so that other processes need
    /// not wait for them to run out. Invalidations that Redis has not taken are tried meanwhile. Any
    /// that remain are named in the log, and counted in [`Stats::pending_invalidations`].
    ///
    /// This returns within `grace`. Freeing leases may take 250 ms, even if the grace is too short for that.
    ///
    /// The cache still answers afterwards, but takes no lease and so stores nothing in Redis.
    pub async fn shutdown(&self, grace: Duration) {
        self.engine.shutdown(grace).await;
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache")
            .field("namespace", &self.engine.namespace.as_str())
            .field("store", &self.engine.parts.store)
            .finish_non_exhaustive()
    }
}
