//! The handle that caches and locks share, and through which every call goes.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::backend::{Backend, Scope};
use super::call::Call;
use super::reply::Reply;
use crate::error::Error;
use crate::redis::{Health, Hub, StoreError, StoreErrorKind};

/// A connection to Redis, or a store in memory. Clones share it, as do any number of caches and
/// locks. Its tasks and connections end with the last handle.
#[derive(Clone)]
pub struct Store(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub backend: Box<dyn Backend>,
    errors: AtomicU64,
    /// `None` for a store in memory.
    redis_timeout: Option<Duration>,
}

impl Store {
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

    pub(super) fn with_timeout(backend: impl Backend, redis_timeout: Option<Duration>) -> Self {
        let backend = Box::new(backend);
        Self(Arc::new(Shared { backend, errors: AtomicU64::new(0), redis_timeout }))
    }

    pub(super) async fn call(&self, call: Call) -> Result<Reply, StoreError> {
        // No caller has asked for these, so their failure is no error of a caller.
        let counts = !matches!(call, Call::Heartbeat(_) | Call::Runs { .. });
        let result = self.0.backend.call(call).await;
        if counts && result.as_ref().is_err_and(|error| error.kind != StoreErrorKind::NotSent) {
            self.0.errors.fetch_add(1, Relaxed);
            #[cfg(feature = "metrics")]
            metrics::counter!("stampede_redis_errors_total").increment(1);
        }
        result
    }

    /// Sends the call, and returns its reply as the type that such a call has.
    pub(crate) async fn send<T: TryFrom<Reply>>(&self, call: Call) -> Result<T, StoreError> {
        self.call(call).await?.try_into().map_err(|_| StoreError::odd_reply())
    }

    /// For the calls that reply yes or no.
    pub(crate) async fn ask(&self, call: Call) -> Result<bool, StoreError> {
        Ok(self.call(call).await? == Reply::Flag(true))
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
