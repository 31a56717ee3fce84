//! How a compute ended.

use std::sync::Arc;

use super::draft::Draft;
use crate::coherence::EntryCopy;
use crate::limit::OriginOutcome;
use crate::stats::FailureKind;
use crate::store::{Failure, Outcome};

/// How a compute ended, on its whole way from the job to the waiters. The value is a [`Draft`]
/// before the fill, and a copy after it. Other processes learn of an ending without a value from
/// its [`Outcome`] record in the store.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Ending<V = Box<Draft>> {
    Value(V),
    Failed(FailureKind, Failure),
    /// The answer is for its own caller alone, so every waiter runs its own compute.
    Unshareable,
    /// The origin turned down that one request, which says little about the next.
    Declined {
        /// The old copy must not be served any more.
        gone: bool,
    },
    /// The value is too large or too slow to store, or a shard that it needs is down.
    NotStorable,
    /// The value was not stored, because an invalidation came during the compute.
    Voided,
}

/// An ending as the waiters get it.
pub(crate) type SharedEnding = Ending<Arc<EntryCopy>>;

impl<V> Ending<V> {
    pub(crate) const TIMED_OUT: Self = Self::Failed(FailureKind::Timeout, Failure::TIMEOUT);
    pub(crate) const PANICKED: Self = Self::Failed(FailureKind::Panic, Failure::ERROR);

    /// Returns the value, or else the same ending for any other type of value.
    pub(crate) fn into_value<W>(self) -> Result<V, Ending<W>> {
        match self {
            Self::Value(value) => Ok(value),
            Self::Failed(kind, failure) => Err(Ending::Failed(kind, failure)),
            Self::Unshareable => Err(Ending::Unshareable),
            Self::Declined { gone } => Err(Ending::Declined { gone }),
            Self::NotStorable => Err(Ending::NotStorable),
            Self::Voided => Err(Ending::Voided),
        }
    }

    /// The record for other processes. A value needs none, since they read its entry.
    pub(crate) fn outcome(&self) -> Option<Outcome> {
        match *self {
            Self::Value(_) => None,
            Self::Failed(_, failure) => Some(Outcome::Failed(failure)),
            Self::Unshareable => Some(Outcome::Unshareable),
            Self::Declined { gone } => Some(Outcome::Declined { gone }),
            Self::NotStorable => Some(Outcome::NotStorable),
            Self::Voided => Some(Outcome::Voided),
        }
    }
}

impl Ending {
    /// What the adaptive limit learns from the ending.
    pub(crate) fn answer(&self) -> OriginOutcome {
        if matches!(self, Self::Failed(..)) { OriginOutcome::Failure } else { OriginOutcome::Value }
    }
}

impl<V> From<Outcome> for Ending<V> {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            // A record has only a status. Its holder has counted which kind of failure it was.
            Outcome::Failed(failure) => Self::Failed(FailureKind::Status, failure),
            Outcome::Unshareable => Self::Unshareable,
            Outcome::Declined { gone } => Self::Declined { gone },
            Outcome::NotStorable => Self::NotStorable,
            Outcome::Voided | Outcome::HandedOver(_) => Self::Voided,
        }
    }
}
