//! The crate's errors.

use std::fmt;
use std::time::Duration;

/// What can go wrong outside a compute.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// A setting or an argument cannot work.
    #[non_exhaustive]
    Invalid {
        /// The setting or argument, such as `lease` or `url`.
        name: &'static str,
        /// What is wrong with it. Never holds a password.
        reason: String,
    },
    /// Redis could not be reached, or refused the command.
    #[non_exhaustive]
    Unavailable {
        /// What happened. Never holds a password.
        cause: String,
    },
    /// Someone else holds the lock.
    Busy,
    /// The lock ran out or was taken away while it was held.
    LockLost,
    /// The compute that this caller waited for ended in an error or a panic.
    HolderFailed,
    /// The compute ran past `compute_timeout`.
    ComputeTimeout,
    /// `wait` ran out, or `max_waiters` callers were already waiting.
    Refused,
    /// A compute asked for its own key.
    Cycle,
}

impl Error {
    pub(crate) fn invalid(name: &'static str, reason: impl fmt::Display) -> Self {
        let reason = reason.to_string();
        Self::Invalid { name, reason }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Invalid { name, reason } => write!(f, "invalid `{name}`: {reason}"),
            Self::Unavailable { cause } => write!(f, "redis is unavailable: {cause}"),
            Self::Busy => f.write_str("the lock is held by someone else"),
            Self::LockLost => f.write_str("the lock was lost while it was held"),
            Self::HolderFailed => f.write_str("the compute that this caller waited for failed"),
            Self::ComputeTimeout => f.write_str("the compute ran past `compute_timeout`"),
            Self::Refused => f.write_str("`wait` ran out, or `max_waiters` was reached"),
            Self::Cycle => f.write_str("a compute asked for its own key"),
        }
    }
}

impl std::error::Error for Error {}

/// Why [`Cache::get_or_compute`](crate::Cache::get_or_compute) has no value to give.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ComputeError<E> {
    /// This caller's own closure ran and returned this error.
    Own(E),
    /// Another caller's compute failed, or a limit was reached. Never Redis's trouble.
    Cache(Error),
}

impl<E: From<Error>> ComputeError<E> {
    /// Returns the compute's own error as it was, with its sources, and converts the cache's.
    ///
    /// A bare `?` into `anyhow::Error` or a `Box<dyn Error>` keeps only the message.
    pub fn flatten(self) -> E {
        match self {
            Self::Own(error) => error,
            Self::Cache(error) => error.into(),
        }
    }
}

impl<E: fmt::Display> fmt::Display for ComputeError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Own(error) => error.fmt(f),
            Self::Cache(error) => error.fmt(f),
        }
    }
}

// `E: Error` would shut out `String`, `anyhow::Error` and `Box<dyn Error>`.
impl<E: fmt::Debug + fmt::Display> std::error::Error for ComputeError<E> {}

/// Redis counts in milliseconds, and a lease of none would be refused.
pub(crate) const SHORTEST: Duration = Duration::from_millis(1);

/// Keeps every sum of an instant and a few settings far from overflow.
pub(crate) const LONGEST: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// Checks that a duration lies between `least` and ten years.
pub(crate) fn check_duration(
    name: &'static str,
    value: Duration,
    least: Duration,
) -> Result<(), Error> {
    if (least..=LONGEST).contains(&value) {
        return Ok(());
    }
    let reason = format!("must be between {least:?} and ten years, not {value:?}");
    Err(Error::invalid(name, reason))
}

/// Defines one reader for each field, since serde's own errors do not name the field.
macro_rules! field_readers {
    ($($read:path => $type:ty: $($field:ident),+;)+) => {$($(
        fn $field<'de, D: serde::Deserializer<'de>>(input: D) -> Result<$type, D::Error> {
            $read(input).map_err(|error| {
                serde::de::Error::custom($crate::error::Error::invalid(stringify!($field), error))
            })
        }
    )+)+};
}
pub(crate) use field_readers;
