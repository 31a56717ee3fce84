//! What an error says about a server, and the log of the servers' state.

use std::collections::HashMap;

use parking_lot::Mutex;
use redis::{RedisError, Value};

use super::slots::is_unserved;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Health {
    Healthy,
    /// Answers, but takes no writes: full, read-only, or short of rights.
    Refusing,
    Unreachable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Trouble {
    /// The connection broke. A new one may work at once.
    Closed,
    /// The server serves nothing for now.
    Unusable,
    Replica,
    /// The server takes no writes, and may serve reads.
    NoWrites,
    /// The server turned this command down, which says little about others.
    Refusal,
    /// An ordinary reply, which the caller deals with.
    Expected,
}

impl Trouble {
    pub(super) fn of(error: &RedisError) -> Self {
        match error.code() {
            None => Self::Closed,
            Some("NOSCRIPT" | "WRONGTYPE" | "MOVED" | "ASK" | "TRYAGAIN") => Self::Expected,
            Some(code) if is_unserved(code, error.detail()) => Self::Expected,
            Some("NOAUTH" | "WRONGPASS" | "LOADING" | "BUSY" | "CLUSTERDOWN" | "MASTERDOWN") => {
                Self::Unusable
            }
            Some(_) => Self::of_text(&error.to_string()),
        }
    }

    /// Redis 6.2 wraps an error inside a script in one of its own, so only the text tells.
    fn of_text(text: &str) -> Self {
        if text.contains("max number of clients") {
            Self::Unusable
        } else if text.contains("read only replica") {
            Self::Replica
        } else if ["'maxmemory'", "MISCONF", "NOREPLICAS"].iter().any(|word| text.contains(word)) {
            Self::NoWrites
        } else {
            Self::Refusal
        }
    }
}

/// The first error among the replies that the caller is not meant to deal with.
pub(super) fn first_trouble(values: &[Value]) -> Option<RedisError> {
    let mut errors = values.iter().filter_map(|value| match value {
        Value::ServerError(error) => Some(RedisError::from(error.clone())),
        _ => None,
    });
    errors.find(|error| Trouble::of(error) != Trouble::Expected)
}

/// Logs one line for each change in a server's state.
pub(super) struct HealthLog {
    unhealthy: Mutex<HashMap<String, Health>>,
    #[cfg(feature = "metrics")]
    degraded: crate::gauge::Share,
}

impl HealthLog {
    pub(super) fn new() -> Self {
        Self {
            unhealthy: Mutex::default(),
            #[cfg(feature = "metrics")]
            degraded: crate::gauge::Share::new(metrics::Key::from_static_name("stampede_degraded")),
        }
    }

    /// The state of the server that is worst off.
    pub(super) fn worst(&self) -> Health {
        self.unhealthy.lock().values().copied().max().unwrap_or(Health::Healthy)
    }

    pub(super) fn forget(&self) {
        self.unhealthy.lock().clear();
        #[cfg(feature = "metrics")]
        self.degraded.set(0.0);
    }

    pub(super) fn set(&self, server: &str, health: Health, cause: &str) {
        let mut unhealthy = self.unhealthy.lock();
        let before = match health {
            Health::Healthy => unhealthy.remove(server),
            _ => unhealthy.insert(server.to_owned(), health),
        };
        // Each failed reconnect comes here, so the gauge stays in view throughout an outage.
        #[cfg(feature = "metrics")]
        self.degraded.set(if unhealthy.is_empty() { 0.0 } else { 1.0 });
        if before.unwrap_or(Health::Healthy) == health {
            return;
        }
        match health {
            Health::Healthy if unhealthy.is_empty() => tracing::info!("redis works again"),
            Health::Healthy => tracing::debug!(server, "one redis server is back"),
            Health::Refusing => {
                tracing::warn!(
                    server,
                    cause,
                    "redis refuses commands; each process computes for itself"
                );
            }
            Health::Unreachable => {
                tracing::warn!(
                    server,
                    cause,
                    "redis is unreachable; each process computes for itself"
                );
            }
        }
    }
}
