//! Credentials for Redis that change over time.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;

/// Returns the present login, or why there is none.
pub(crate) type LoginSource =
    Arc<dyn Fn() -> BoxFuture<'static, Result<Login, String>> + Send + Sync>;

/// A user and a password for Redis, as [`StoreBuilder::login_with`](crate::StoreBuilder::login_with)
/// gets them.
#[derive(Clone, Default, PartialEq, Eq)]
#[must_use]
pub struct Login {
    pub(super) user: Option<String>,
    pub(super) password: Option<String>,
    pub(super) valid_for: Option<Duration>,
}

impl Login {
    /// Redis's own name for the user without a name is `default`.
    pub fn new(user: impl Into<String>, password: impl Into<String>) -> Self {
        Self { user: Some(user.into()), password: Some(password.into()), valid_for: None }
    }

    /// The password expires after this long. Halfway there, each live connection asks for a new one.
    pub fn valid_for(self, time: Duration) -> Self {
        Self { valid_for: Some(time), ..self }
    }

    /// How long a connection may go on before it logs in again.
    pub(super) fn renew_after(&self) -> Duration {
        self.valid_for.map_or(Duration::MAX, |time| (time / 2).max(Duration::from_millis(100)))
    }
}

impl fmt::Debug for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Login").field("user", &self.user).finish_non_exhaustive()
    }
}
