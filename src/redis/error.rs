//! Why a call has failed, and whether it may have run.

use std::sync::Arc;

use crate::error::Error;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct StoreError {
    pub kind: StoreErrorKind,
    pub cause: Arc<str>,
    /// Redis has not refused anything, but says nothing. It may only have paused.
    pub is_silence: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StoreErrorKind {
    NotSent,
    /// The call may have run, or may still.
    Unanswered,
    Refused,
}

impl StoreError {
    pub(crate) fn new(kind: StoreErrorKind, cause: impl Into<Arc<str>>) -> Self {
        Self { kind, cause: cause.into(), is_silence: false }
    }

    pub(crate) fn silence(kind: StoreErrorKind, cause: impl Into<Arc<str>>) -> Self {
        Self { is_silence: true, ..Self::new(kind, cause) }
    }

    pub(crate) fn odd_reply() -> Self {
        Self::new(StoreErrorKind::Unanswered, "the reply has an unexpected form")
    }
}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        Self::Unavailable { cause: error.cause.to_string() }
    }
}
