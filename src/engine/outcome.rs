//! How a compute ended.

use std::sync::Arc;

use super::draft::Draft;
use crate::coherence::EntryCopy;
use crate::limit::OriginOutcome;
use crate::stats::FailureKind;
use crate::store::{Failure, OutcomeRecord};

/// How a compute ended, on its whole way from the job to the waiters. The value is a [`Draft`]
/// before the fill, and a copy after it. Other processes learn of an outcome without a value from
/// its [`OutcomeRecord`] in the store.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Outcome<V = Box<Draft>> {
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

/// An outcome as the waiters get it.
pub(crate) type SharedOutcome = Outcome<Arc<EntryCopy>>;

impl<V> Outcome<V> {
    pub(crate) const TIMED_OUT: Self = Self::Failed(FailureKind::Timeout, Failure::TIMEOUT);
    pub(crate) const PANICKED: Self = Self::Failed(FailureKind::Panic, Failure::ERROR);

    /// Returns the value, or else the same outcome for any other type of value.
    pub(crate) fn into_value<W>(self) -> Result<V, Outcome<W>> {
        match self {
            Self::Value(value) => Ok(value),
            Self::Failed(kind, failure) => Err(Outcome::Failed(kind, failure)),
            Self::Unshareable => Err(Outcome::Unshareable),
            Self::Declined { gone } => Err(Outcome::Declined { gone }),
            Self::NotStorable => Err(Outcome::NotStorable),
            Self::Voided => Err(Outcome::Voided),
        }
    }

    /// The record for other processes. A value needs none, since they read its entry.
    pub(crate) fn to_record(&self) -> Option<OutcomeRecord> {
        match *self {
            Self::Value(_) => None,
            Self::Failed(_, failure) => Some(OutcomeRecord::Failed(failure)),
            Self::Unshareable => Some(OutcomeRecord::Unshareable),
            Self::Declined { gone } => Some(OutcomeRecord::Declined { gone }),
            Self::NotStorable => Some(OutcomeRecord::NotStorable),
            Self::Voided => Some(OutcomeRecord::Voided),
        }
    }
}

impl Outcome {
    /// What the adaptive limit learns from the outcome.
    pub(crate) fn at_origin(&self) -> OriginOutcome {
        if matches!(self, Self::Failed(..)) { OriginOutcome::Failure } else { OriginOutcome::Value }
    }
}

impl<V> From<OutcomeRecord> for Outcome<V> {
    fn from(record: OutcomeRecord) -> Self {
        match record {
            // A record has only a status. Its holder has counted which kind of failure it was.
            OutcomeRecord::Failed(failure) => Self::Failed(FailureKind::Status, failure),
            OutcomeRecord::Unshareable => Self::Unshareable,
            OutcomeRecord::Declined { gone } => Self::Declined { gone },
            OutcomeRecord::NotStorable => Self::NotStorable,
            OutcomeRecord::Voided | OutcomeRecord::HandedOver(_) => Self::Voided,
        }
    }
}
