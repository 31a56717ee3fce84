//! A call of `get_or_compute` as a job for the engine.

use std::marker::PhantomData;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::compare::differences;
use super::reading::{decode, decode_once, is_stale_and_foreign, look_further, selector};
use crate::coherence::EntryCopy;
use crate::engine::{
    Compare, ComputeInput, Engine, FetchError, Job, Outcome, Output, Read, Selector, Source,
    Unstored,
};
use crate::error::{ComputeError, Error};
use crate::route::Route;
use crate::stats::FailureKind;
use crate::store::{Failure, Target};

/// How a value of the stored type `T` becomes the `V` that the caller gets.
pub(super) struct Form<T, V> {
    pub of_copy: fn(&Engine, &EntryCopy) -> Option<V>,
    pub of_value: fn(T) -> V,
    /// Whether the caller has marked the key stale, and waits for a value from after that.
    pub is_refresh: bool,
}

impl<T: Serialize + DeserializeOwned + 'static> Form<T, T> {
    pub(super) const OWNED: Self =
        Self { of_copy: |_, copy| decode(copy), of_value: |value| value, is_refresh: false };

    pub(super) const REFRESHED: Self = Self { is_refresh: true, ..Self::OWNED };
}

impl<T: Serialize + DeserializeOwned + Send + Sync + 'static> Form<T, Arc<T>> {
    pub(super) const SHARED: Self =
        Self { of_copy: decode_once, of_value: Arc::new, is_refresh: false };
}

/// A value, and the failure that it stands in for if it is stale.
pub(super) type Served<V, E> = (V, Option<ComputeError<E>>);

/// Takes the job's closure, and returns its value with how that is to be stored.
pub(super) type Compute<V, E> =
    Box<dyn FnOnce(ComputeInput) -> BoxFuture<'static, (Result<V, E>, Output)> + Send>;

pub(super) struct ValueJob<T, V, E> {
    pub stored_type: PhantomData<fn() -> T>,
    pub engine: Arc<Engine>,
    pub of_copy: fn(&Engine, &EntryCopy) -> Option<V>,
    pub compute: Option<Compute<V, E>>,
    pub is_refresh: bool,
}

pub(super) const FAILED: Outcome = Outcome::Failed(FailureKind::Error, Failure::ERROR);

impl<T, V, E> Job for ValueJob<T, V, E>
where
    T: Serialize + DeserializeOwned + 'static,
    V: Send + 'static,
    E: Send + 'static,
{
    type Output = Result<Served<V, E>, E>;
    type Computed = Result<V, E>;

    const COMPARE: Compare = differences::<T>;

    fn read(&mut self, copy: &EntryCopy, source: Source) -> Read<Self::Output> {
        // During a back-off the stale copy hides the failure of an earlier compute.
        let hidden =
            (source == Source::Fallback).then_some(ComputeError::Cache(Error::HolderFailed));
        match (self.of_copy)(&self.engine, copy) {
            Some(value) => Read::Output(Ok((value, hidden))),
            None => look_further::<T, _>(copy),
        }
    }

    fn only_redirects(&self, copy: &EntryCopy) -> bool {
        is_stale_and_foreign::<T>(copy)
    }

    fn compute(&mut self, input: ComputeInput) -> BoxFuture<'static, (Self::Computed, Output)> {
        self.compute.take().expect("the engine runs a job at most once")(input)
    }

    fn finish(&mut self, computed: Self::Computed, _: Option<Unstored>) -> Self::Output {
        computed.map(|value| (value, None))
    }

    fn selector(&self, target: &Target) -> Option<Selector> {
        selector(target)
    }

    fn route(&self, target: &Target) -> Route {
        self.engine.route_of(target)
    }

    fn is_refresh(&self) -> bool {
        self.is_refresh
    }

    fn note_fallback(
        &mut self,
        output: &mut Self::Output,
        cause: FetchError,
        own: Option<Self::Computed>,
    ) {
        if let Ok((_, hidden)) = output {
            *hidden = Some(
                own.and_then(Result::err)
                    .map_or(ComputeError::Cache(cause.into()), ComputeError::Own),
            );
        }
    }
}

impl From<FetchError> for Error {
    fn from(error: FetchError) -> Self {
        match error {
            FetchError::TimedOut | FetchError::HolderFailed(Failure::TIMEOUT) => {
                Self::ComputeTimeout
            }
            FetchError::HolderFailed(_) => Self::HolderFailed,
            FetchError::Refused => Self::Refused,
            FetchError::Cycle => Self::Cycle,
        }
    }
}
