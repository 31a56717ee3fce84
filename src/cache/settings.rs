//! A cache's settings, and the builder that checks them.

use std::time::Duration;

use serde::Deserialize;

use super::Cache;
use super::engine::Engine;
use crate::error::{Error, SHORTEST, check_duration, field_readers};
use crate::store::{Namespace, Store};

/// Redis takes no string beyond 512 MiB, and an entry holds more than its body.
const LARGEST_BODY: usize = 256 << 20;

/// A cache's settings as read from your configuration, for [`CacheBuilder::settings`].
///
/// The fields are named after [`CacheBuilder`]'s methods, and all are optional. Durations are
/// written like `500ms` or `30s`, sizes in bytes.
///
/// ```
/// use tower_stampede::{Cache, Settings, Store};
///
/// let settings: Settings = serde_json::from_str(r#"{ "lease": "5s", "max_recomputes": 8 }"#)?;
/// let cache = Cache::builder(&Store::memory(), "shop").settings(settings).build()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Limits")]
pub struct Settings(Limits);

impl TryFrom<Limits> for Settings {
    type Error = Error;

    fn try_from(limits: Limits) -> Result<Self, Error> {
        limits.check().map(|()| Self(limits))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Limits {
    #[serde(deserialize_with = "lease")]
    pub lease: Duration,
    #[serde(deserialize_with = "compute_timeout")]
    pub compute_timeout: Duration,
    #[serde(deserialize_with = "wait")]
    pub wait: Duration,
    #[serde(deserialize_with = "poll")]
    pub poll: Duration,
    #[serde(deserialize_with = "retry_after")]
    pub retry_after: Duration,
    #[serde(deserialize_with = "pass_for")]
    pub pass_for: Duration,
    #[serde(deserialize_with = "max_lifetime")]
    pub max_lifetime: Duration,
    #[serde(deserialize_with = "max_body_time")]
    pub max_body_time: Duration,
    #[serde(deserialize_with = "near_ttl")]
    pub near_ttl: Duration,
    #[serde(deserialize_with = "pass_after_wait")]
    pub pass_after_wait: bool,
    #[serde(deserialize_with = "max_waiters")]
    pub max_waiters: usize,
    #[serde(deserialize_with = "max_recomputes")]
    pub max_recomputes: Option<usize>,
    #[serde(deserialize_with = "max_local_computes")]
    pub max_local_computes: usize,
    #[serde(deserialize_with = "max_variants")]
    pub max_variants: usize,
    #[serde(deserialize_with = "max_body")]
    pub max_body: usize,
    #[serde(deserialize_with = "near_size")]
    pub near_size: usize,
}

field_readers! {
    humantime_serde::deserialize => Duration:
        lease, compute_timeout, wait, poll, retry_after, pass_for, max_lifetime, max_body_time, near_ttl;
    Deserialize::deserialize => usize:
        max_waiters, max_local_computes, max_variants, max_body, near_size;
    Deserialize::deserialize => Option<usize>: max_recomputes;
    Deserialize::deserialize => bool: pass_after_wait;
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            lease: Duration::from_secs(3),
            compute_timeout: Duration::from_secs(30),
            wait: Duration::from_secs(30),
            poll: Duration::from_millis(50),
            retry_after: Duration::from_secs(1),
            pass_for: Duration::from_secs(10),
            max_lifetime: Duration::from_secs(24 * 3600),
            max_body_time: Duration::from_secs(5),
            near_ttl: Duration::from_secs(1),
            pass_after_wait: false,
            max_waiters: 50_000,
            max_recomputes: None,
            max_local_computes: 1024,
            max_variants: 64,
            max_body: 8 << 20,
            near_size: 64 << 20,
        }
    }
}

impl Limits {
    fn check(&self) -> Result<(), Error> {
        for (name, value, least) in [
            ("lease", self.lease, 3 * SHORTEST),
            ("compute_timeout", self.compute_timeout, SHORTEST),
            ("wait", self.wait, Duration::ZERO),
            ("poll", self.poll, SHORTEST),
            ("retry_after", self.retry_after, Duration::ZERO),
            ("pass_for", self.pass_for, Duration::ZERO),
            ("max_lifetime", self.max_lifetime, SHORTEST),
            ("max_body_time", self.max_body_time, SHORTEST),
            ("near_ttl", self.near_ttl, Duration::ZERO),
        ] {
            check_duration(name, value, least)?;
        }
        for (name, value) in [
            ("max_waiters", self.max_waiters),
            ("max_recomputes", self.max_recomputes.unwrap_or(1)),
            ("max_local_computes", self.max_local_computes),
            ("max_variants", self.max_variants),
            ("max_body", self.max_body),
        ] {
            if value == 0 {
                return Err(Error::invalid(name, "must be at least 1"));
            }
        }
        if self.max_body > LARGEST_BODY {
            return Err(Error::invalid("max_body", "must be at most 256 MiB"));
        }
        Ok(())
    }

    /// The longest that a holder keeps its lease, even if its compute blocks a thread.
    pub(crate) fn longest_hold(&self) -> Duration {
        self.compute_timeout + self.max_body_time + Duration::from_secs(1)
    }

    /// How long the result of a compute must stay for every waiter to poll it.
    pub(crate) fn linger(&self) -> Duration {
        2 * self.poll + Duration::from_millis(500)
    }

    /// How long a near copy is trusted without asking the store.
    pub(crate) fn trust(&self) -> Duration {
        if self.near_size == 0 { Duration::ZERO } else { self.near_ttl }
    }
}

/// Builds a [`Cache`] with other settings than the defaults.
#[derive(Clone, Debug)]
#[must_use]
pub struct CacheBuilder {
    store: Store,
    namespace: String,
    limits: Limits,
}

macro_rules! setters {
    ($($(#[$doc:meta])+ $name:ident: $type:ty;)+) => {$(
        $(#[$doc])+
        pub fn $name(mut self, $name: $type) -> Self {
            self.limits.$name = $name.into();
            self
        }
    )+};
}

impl CacheBuilder {
    pub(super) fn new(store: &Store, namespace: &str) -> Self {
        Self { store: store.clone(), namespace: namespace.to_owned(), limits: Limits::default() }
    }

    /// Replaces all settings with those from your configuration.
    pub fn settings(mut self, settings: Settings) -> Self {
        self.limits = settings.0;
        self
    }

    setters! {
        /// What a crashed holder costs its waiters: 3 s by default. Renewed every third of it.
        lease: Duration;
        /// How long a compute may run, up to a response's head: 30 s by default.
        compute_timeout: Duration;
        /// How long a caller waits for another's compute or for a slot: 30 s by default.
        wait: Duration;
        /// Whether a caller that would be refused runs its own compute. Off by default, since
        /// that is the stampede.
        pass_after_wait: bool;
        /// How often a waiting process asks the store, messages aside: 50 ms by default.
        poll: Duration;
        /// After a failure, how long a stale copy is served with no new attempt: 1 s by default.
        retry_after: Duration;
        /// After an unshareable answer, how long callers skip the wait: 10 s by default.
        pass_for: Duration;
        /// How many callers may wait in this process: 50,000 by default.
        max_waiters: usize;
        /// How many computes may run at once, across keys and processes. No limit by default.
        max_recomputes: usize;
        /// How many computes may run at once in this process: 1,024 by default.
        max_local_computes: usize;
        /// How many `Vary` variants of a URL are stored: 64 by default. Others pass through.
        max_variants: usize;
        /// The longest that an entry is kept, stale windows included: 24 h by default.
        max_lifetime: Duration;
        /// The largest body or value that is stored, in bytes: 8 MiB by default.
        max_body: usize;
        /// How long a body may take and still be stored: 5 s by default.
        max_body_time: Duration;
        /// The size of the near cache, in bytes: 64 MiB by default. Zero switches it off.
        near_size: usize;
        /// How long a near copy is trusted without asking the store: 1 s by default.
        near_ttl: Duration;
    }

    /// Checks the settings and builds the cache.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] names the setting that cannot work.
    pub fn build(self) -> Result<Cache, Error> {
        self.limits.check()?;
        let engine = Engine::new(self.store, Namespace::new(&self.namespace)?, self.limits)?;
        Ok(Cache { engine })
    }
}
