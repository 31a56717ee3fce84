//! What an error says about Redis, and the log of its state.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use redis::RedisError;

use crate::store::Health;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Trouble {
    /// The connection broke. A new one may work at once.
    Closed,
    /// The server serves nothing for now.
    Unusable,
    Replica,
    /// The server turned this command down, and may serve others.
    Refusal,
}

impl Trouble {
    pub(super) fn of(error: &RedisError) -> Self {
        match error.code() {
            None => Self::Closed,
            Some("NOAUTH" | "WRONGPASS" | "LOADING" | "BUSY" | "CLUSTERDOWN" | "MASTERDOWN") => {
                Self::Unusable
            }
            // Redis 6.2 wraps an error inside a script in one of its own.
            Some(_) if error.to_string().contains("read only replica") => Self::Replica,
            Some(_) => Self::Refusal,
        }
    }
}

/// Logs one line for each change of state.
#[derive(Default)]
pub(super) struct HealthLog(AtomicU8);

impl HealthLog {
    pub(super) fn get(&self) -> Health {
        [Health::Sound, Health::Refusing, Health::Unreachable][usize::from(self.0.load(Relaxed))]
    }

    pub(super) fn set(&self, health: Health, cause: &str) {
        let before = self.0.swap(health as u8, Relaxed);
        #[cfg(feature = "metrics")]
        metrics::gauge!("stampede_degraded")
            .increment(f64::from(health != Health::Sound) - f64::from(before != 0));
        match health {
            _ if before == health as u8 => {}
            Health::Sound => tracing::info!("redis works again"),
            Health::Refusing => {
                tracing::warn!(cause, "redis refuses commands; each process computes for itself");
            }
            Health::Unreachable => {
                tracing::warn!(cause, "redis is unreachable; each process computes for itself");
            }
        }
    }
}

#[cfg(feature = "metrics")]
impl Drop for HealthLog {
    fn drop(&mut self) {
        if self.get() != Health::Sound {
            metrics::gauge!("stampede_degraded").decrement(1);
        }
    }
}
