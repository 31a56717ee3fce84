//! What the engine needs to know about a request for a value or a response.

use std::sync::Arc;

use futures_util::future::{BoxFuture, FutureExt};
use tokio::time::Instant;

use super::draft::Draft;
use super::findings::Findings;
use super::outcome::Outcome;
use super::permit::Permit;
use super::sample::Compare;
use super::suspects::SecondRun;
use crate::coherence::EntryCopy;
use crate::limit::{BatchKey, Kind};
use crate::route::Route;
use crate::store::{Failure, Target};

/// One caller's request: how to answer it from an entry, and how to compute it.
pub(crate) trait Job: Send + 'static {
    /// What the caller gets.
    type Output: Send;
    /// What a compute leaves for the caller whose job it was.
    type Computed: Send + 'static;

    const KIND: Kind = Kind::Value;

    const COMPARE: Compare;

    fn read(&mut self, copy: &EntryCopy, source: Source) -> Read<Self::Output>;

    /// Called at most once. `read` must still work afterwards, so that a stale copy can stand in.
    fn compute(&mut self, input: ComputeInput) -> BoxFuture<'static, (Self::Computed, Output)>;

    fn finish(&mut self, computed: Self::Computed, unstored: Option<Unstored>) -> Self::Output;

    /// The kind of compute that the job is, for the queue and the adaptive limit.
    fn route(&self, target: &Target) -> Route;

    /// Tells the job why `output` is from a stale copy. `own` is what its own compute left, if that ran.
    fn note_fallback(
        &mut self,
        _output: &mut Self::Output,
        _cause: FetchError,
        _own: Option<Self::Computed>,
    ) {
    }

    /// Whether the caller, who is served this copy, should start a refresh.
    fn needs_refresh(&self, copy: &EntryCopy, now: Instant) -> bool {
        copy.needs_refresh(now)
    }

    /// Whether the entry holds no value, and only leads callers on to another key.
    fn only_redirects(&self, _: &EntryCopy) -> bool {
        false
    }

    /// Whether the job's result would be of no use to others, so that it must not hold up a flight.
    fn computes_alone(&self, _: &Target) -> bool {
        false
    }

    /// Whether the caller has marked the key stale, and waits for a value from after that.
    fn is_refresh(&self) -> bool {
        false
    }

    /// The job's hit is verified if this number, which is uniform in [0, 1), is below `verify_hits`.
    fn draw_for_check(&self) -> f64 {
        fastrand::f64()
    }

    /// Readies the job, whose caller has had a hit, for the run that verifies the hit. Returns the
    /// second run that it shares with other jobs, if it shares the first.
    fn prepare_check(&mut self) -> Option<SecondRun> {
        None
    }

    /// What else than its key has led the caller to this target.
    fn selector(&self, target: &Target) -> Option<Selector>;

    /// If the job is one key of a batch, its share of the batch's slot.
    fn batch(&self) -> Option<BatchKey> {
        None
    }
}

/// Why a caller needs another entry than others of its key.
pub(crate) enum Selector {
    /// The names of the request's headers that select its variant.
    Headers(Vec<String>),
    /// The key's own entry has another shape.
    Shape,
}

/// What a caller makes of a copy that is marked stale.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum MarkedStale {
    /// It is served while a refresh runs.
    Served,
    /// The caller waits for a new value, and takes the copy only in place of a failure.
    Fallback,
    /// The caller waits for a new value, or fails.
    Refused,
}

impl MarkedStale {
    /// Whether the caller would rather wait than be served this copy.
    pub(super) fn turns_down(self, copy: &EntryCopy, now: Instant) -> bool {
        self != Self::Served && copy.is_outdated(now)
    }

    /// Whether the copy may stand in for a failure, as far as its being marked stale is concerned.
    pub(super) fn allows_as_fallback(self, copy: &EntryCopy) -> bool {
        let has_error_window = copy.head().lifetime.has_error_window;
        !self.turns_down(copy, Instant::now()) || (self == Self::Fallback && has_error_window)
    }
}

/// Why a caller gets no output.
#[derive(Clone, Copy)]
pub(crate) enum FetchError {
    /// The compute that the caller waited for failed.
    HolderFailed(Failure),
    /// The caller's own compute ran past its time-out.
    TimedOut,
    Refused,
    Cycle,
}

/// Why a value that a compute offered was not stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unstored {
    Voided,
    Oversize,
    /// The job turned the value down when its body was whole.
    Rejected,
}

/// What a job makes of an entry.
pub(crate) enum Read<T> {
    Output(T),
    /// The caller's entry is under another key, as with `Vary`.
    Redirect(Arc<Target>),
    Unreadable,
}

/// Where a copy came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Near,
    Store,
    /// From a compute that the caller waited for.
    Flight,
    /// In place of a failure or of a wait that ran out.
    Fallback,
}

pub(crate) struct ComputeInput {
    pub target: Arc<Target>,
    /// The copy that this compute replaces, and may revalidate.
    pub copy: Option<Arc<EntryCopy>>,
    pub permit: Permit,
    pub findings: Arc<Findings>,
}

/// What a job's compute returns to the engine.
pub(crate) enum Output {
    Ended(Outcome),
    Streaming(Box<Stream>),
}

impl Output {
    /// For a compute whose failure would be no news for the key's other callers, who then start again.
    pub(crate) fn void_if_failed(self) -> Self {
        let void = |outcome| match outcome {
            Outcome::Failed(..) => Outcome::Voided,
            other => other,
        };
        match self {
            Self::Ended(outcome) => Self::Ended(void(outcome)),
            Self::Streaming(mut stream) => {
                stream.collected = stream.collected.map(move |outcome| outcome.map(void)).boxed();
                Self::Streaming(stream)
            }
        }
    }

    /// Returns `None` for a body that is too large or too slow to store.
    pub(super) async fn whole(self) -> Option<Outcome> {
        match self {
            Self::Ended(outcome) => Some(outcome),
            Self::Streaming(stream) => stream.collected.await,
        }
    }
}

impl From<Outcome> for Output {
    fn from(outcome: Outcome) -> Self {
        Self::Ended(outcome)
    }
}

/// A value whose body is still arriving.
pub(crate) struct Stream {
    /// The value with a live body.
    pub head: Box<Draft>,
    pub audience: Audience,
    /// Reads the body. It runs in a task of its own, and may outlive the flight.
    pub pump: Option<BoxFuture<'static, ()>>,
    /// Resolves with the whole value or a failure, or with `None` once the body cannot be stored.
    pub collected: BoxFuture<'static, Option<Outcome>>,
    /// Reads a body that cannot be stored to its end, and says whether it arrived whole.
    pub drained: BoxFuture<'static, bool>,
    /// Resolves when the origin no longer works on the body.
    pub origin_idle: BoxFuture<'static, ()>,
}

/// Who may have a streaming value while its body is being collected.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Audience {
    Everyone,
    /// The rest of the body may yet show that the value is for the holder's caller alone.
    Holder,
    Nobody,
}
