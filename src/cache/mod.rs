//! The engine and its public handle. It deals in bytes, and knows nothing of HTTP.
//!
//! `docs/internals.md` describes the way of a miss through [`fetch`], a [`caller`] and a [`flight`].

mod inspect;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use self::inspect::{EntryState, Inspection};
use crate::coherence::Named;
use crate::config::{CacheBuilder, Config, Settings, Timeouts};
use crate::engine::Engine;
use crate::engine::RunningCompute;
use crate::error::{Error, SHORTEST, check_duration};
use crate::limit;
use crate::stats::Stats;
use crate::store::Name;
use crate::store::{Diagnosis, Digest, Invalidation, Namespace, Store};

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
    /// A cache with the default settings.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] unless the namespace is 1 to 64 ASCII letters, digits or any of `-_.:/`.
    pub fn new(store: &Store, namespace: &str) -> Result<Self, Error> {
        Self::builder(store, namespace).build()
    }

    /// A cache with other settings.
    pub fn builder(store: &Store, namespace: &str) -> CacheBuilder {
        CacheBuilder {
            store: store.clone(),
            namespace: namespace.to_owned(),
            config: Config::default(),
        }
    }

    /// A handle of the same cache with a [soft time-out](CacheBuilder::soft_timeout) of its own, for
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

    /// A handle of the same cache with a [`wait`](CacheBuilder::wait) of its own.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for more than ten years.
    pub fn with_wait(&self, wait: Duration) -> Result<Self, Error> {
        check_duration("wait", wait, Duration::ZERO)?;
        Ok(self.with_timeouts(Timeouts { wait, ..self.timeouts }))
    }

    /// A handle of the same cache with a [`compute_timeout`](CacheBuilder::compute_timeout) of its own.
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

    /// Removes the value under `key`, and voids any compute of it that is under way.
    ///
    /// No caller who arrives after this returns gets an older value: at once in this process, and
    /// in the others when the message reaches them, or within `near_ttl` if it is lost.
    ///
    /// # Errors
    ///
    /// [`Error::Unavailable`] if Redis did not take it. It then holds in this process, and is
    /// replayed when Redis is back.
    pub async fn invalidate(&self, key: &str) -> Result<(), Error> {
        let what = Invalidation::Resource(Name::of_value(key).resource());
        self.engine.invalidator.send(&[Named::key(what, key)]).await
    }

    /// Makes the value under `key` stale, so that it is served while one refresh runs.
    ///
    /// # Errors
    ///
    /// As [`invalidate`](Self::invalidate).
    pub async fn mark_stale(&self, key: &str) -> Result<(), Error> {
        let what = Invalidation::MarkStale(Name::of_value(key).resource());
        self.engine.invalidator.send(&[Named::key(what, key)]).await
    }

    /// Invalidates every value and response with this tag, at a cost that does not depend on how
    /// many there are.
    ///
    /// # Errors
    ///
    /// As [`invalidate`](Self::invalidate).
    pub async fn invalidate_tag(&self, tag: &str) -> Result<(), Error> {
        let what = Invalidation::Tag(Digest::of(tag));
        self.engine.invalidator.send(&[Named::tag(what, tag)]).await
    }

    /// Makes every value and response with this tag stale, so that each is served while one refresh
    /// runs.
    ///
    /// # Errors
    ///
    /// As [`invalidate`](Self::invalidate).
    pub async fn mark_tag_stale(&self, tag: &str) -> Result<(), Error> {
        let what = Invalidation::MarkTagStale(Digest::of(tag));
        self.engine.invalidator.send(&[Named::tag(what, tag)]).await
    }

    /// Invalidates everything in the namespace, at a cost that does not depend on how much that is.
    ///
    /// # Errors
    ///
    /// As [`invalidate`](Self::invalidate).
    pub async fn clear(&self) -> Result<(), Error> {
        self.engine.invalidator.send(&[Invalidation::Clear]).await
    }

    /// Makes this process hear of every invalidation that has returned so far, in any process. Once
    /// this returns `Ok`, the process serves nothing that one of those has ended.
    ///
    /// Call it before a read that has to see its client's own write. It costs one round trip, which
    /// callers who arrive together share, and the other near copies stay hits.
    ///
    /// # Errors
    ///
    /// [`Error::Unavailable`] without Redis.
    pub async fn catch_up(&self) -> Result<(), Error> {
        RunningCompute::note_write(Invalidation::Clear);
        Ok(self.engine.near.catch_up().await?)
    }

    /// Tries every command and channel that this cache uses, and describes the server.
    ///
    /// # Errors
    ///
    /// [`Error::Unavailable`] if Redis lacks something that the cache cannot work without.
    pub async fn diagnose(&self) -> Result<Diagnosis, Error> {
        let Engine { store, namespace, .. } = &*self.engine;
        let mut diagnosis = store.diagnosis(namespace.clone()).await?;
        limit::diagnose(store, namespace, &mut diagnosis).await;
        Ok(diagnosis)
    }

    /// The store that this cache is in, for a [`Lock`](crate::Lock) or a health check.
    pub fn store(&self) -> &Store {
        &self.engine.store
    }

    /// What this cache has done in this process.
    pub fn stats(&self) -> Stats {
        let mut stats = self.engine.counters.read(&self.engine.store);
        self.engine.flights.limiter.read_into(&mut stats);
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

impl CacheBuilder {
    /// Replaces all settings with those from your configuration.
    pub fn settings(self, settings: Settings) -> Self {
        Self { config: settings.0, ..self }
    }

    /// Checks the settings and builds the cache.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] names the setting that cannot work.
    pub fn build(self) -> Result<Cache, Error> {
        self.config.check()?;
        let engine = Engine::new(self.store, Namespace::new(&self.namespace)?, self.config)?;
        Ok(Cache { timeouts: engine.config.timeouts(), engine: Arc::new(engine) })
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache")
            .field("namespace", &self.engine.namespace.as_str())
            .field("store", &self.engine.store)
            .finish_non_exhaustive()
    }
}
