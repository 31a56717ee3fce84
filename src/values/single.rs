//! `get_or_compute` in its forms, and `set`.

use std::marker::PhantomData;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use super::computed::{Computed, check_size};
use super::job::{Compute, FAILED, Form, Served, ValueJob};
use super::reading::{first_target, near_hit};
use crate::cache::Cache;
use crate::coherence::EntryCopy;
use crate::engine::Source;
use crate::error::{ComputeError, Error};
use crate::policy::Policy;
use crate::store::Name;

impl Cache {
    /// Returns the value stored under `key`. If there is none, one caller in the whole fleet runs its
    /// `compute`, in a task that outlives that caller, and the others wait for the result.
    ///
    /// Any serde value will do. [`Bytes`](bytes::Bytes) are stored as they are. Each shape of `T` has its
    /// own entry under `key`, so a type that has gained a field does not read the old type's values.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// use std::time::Duration;
    /// use tower_stampede::{Cache, Policy, Store};
    ///
    /// async fn top_products() -> std::io::Result<Vec<String>> {
    ///     Ok(vec!["teapot".to_owned()])
    /// }
    ///
    /// let cache = Cache::new(&Store::memory(), "shop")?;
    /// let policy = Policy::fresh_for(Duration::from_secs(30));
    /// let top = cache.get_or_compute("top-products", policy, top_products).await?;
    /// assert_eq!(top, ["teapot"]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// If no stale copy may stand in: [`ComputeError::Own`] if this caller's `compute` failed, else
    /// [`Error::HolderFailed`], [`Error::ComputeTimeout`], [`Error::Refused`] or [`Error::Cycle`].
    ///
    /// # Panics
    ///
    /// If this caller's `compute` does, and no stale copy may stand in.
    pub async fn get_or_compute<T, E, F, Fut>(
        &self,
        key: &str,
        policy: Policy,
        compute: F,
    ) -> Result<T, ComputeError<E>>
    where
        T: Serialize + DeserializeOwned + Send + 'static,
        E: Send + 'static,
        F: FnOnce() -> Fut + Send + 'static,
        Fut: Future<Output = Result<T, E>> + Send + 'static,
    {
        let with_policy =
            move |result: Result<T, E>| result.map(|value| Computed::new(policy, value));
        self.get_or_compute_with(key, move || compute().map(with_policy)).await
    }

    /// Like [`get_or_compute`](Self::get_or_compute), but the compute chooses the policy and the
    /// tags from its result, or declines to store it.
    ///
    /// # Errors
    ///
    /// As [`get_or_compute`](Self::get_or_compute).
    pub async fn get_or_compute_with<T, E, F, Fut>(
        &self,
        key: &str,
        compute: F,
    ) -> Result<T, ComputeError<E>>
    where
        T: Serialize + DeserializeOwned + Send + 'static,
        E: Send + 'static,
        F: FnOnce() -> Fut + Send + 'static,
        Fut: Future<Output = Result<Computed<T>, E>> + Send + 'static,
    {
        Ok(self.get_or_compute_detailed(key, compute).await?.0)
    }

    /// Like [`get_or_compute_with`](Self::get_or_compute_with). If the value is a stale copy in
    /// place of a failure, this also returns that failure.
    ///
    /// # Errors
    ///
    /// As [`get_or_compute`](Self::get_or_compute).
    pub async fn get_or_compute_detailed<T, E, F, Fut>(
        &self,
        key: &str,
        compute: F,
    ) -> Result<(T, Option<ComputeError<E>>), ComputeError<E>>
    where
        T: Serialize + DeserializeOwned + Send + 'static,
        E: Send + 'static,
        F: FnOnce() -> Fut + Send + 'static,
        Fut: Future<Output = Result<Computed<T>, E>> + Send + 'static,
    {
        let fetch = match self.near_hit_or_fetch(key, Form::OWNED, compute) {
            Ok(value) => return Ok((value, None)),
            Err(fetch) => fetch,
        };
        fetch.await
    }

    /// Like [`get_or_compute_with`](Self::get_or_compute_with), but each process decodes a copy once
    /// and its callers share the value. A hit then costs the same whatever the value's size.
    ///
    /// The decoded value counts against `near_size` as three times its stored size.
    ///
    /// # Errors
    ///
    /// As [`get_or_compute`](Self::get_or_compute).
    pub async fn get_or_compute_arc<T, E, F, Fut>(
        &self,
        key: &str,
        compute: F,
    ) -> Result<Arc<T>, ComputeError<E>>
    where
        T: Serialize + DeserializeOwned + Send + Sync + 'static,
        E: Send + 'static,
        F: FnOnce() -> Fut + Send + 'static,
        Fut: Future<Output = Result<Computed<T>, E>> + Send + 'static,
    {
        let fetch = match self.near_hit_or_fetch(key, Form::SHARED, compute) {
            Ok(value) => return Ok(value),
            Err(fetch) => fetch,
        };
        Ok(fetch.await?.0)
    }

    /// Returns a value whose compute began after this call, and stores it. Until then, other callers
    /// get the old value without waiting, unless `serve_marked_stale` is off. If the compute fails, the
    /// old value stays, as a stale one.
    ///
    /// # Errors
    ///
    /// As [`get_or_compute`](Self::get_or_compute).
    pub async fn refresh<T, E, F, Fut>(&self, key: &str, compute: F) -> Result<T, ComputeError<E>>
    where
        T: Serialize + DeserializeOwned + Send + 'static,
        E: Send + 'static,
        F: FnOnce() -> Fut + Send + 'static,
        Fut: Future<Output = Result<Computed<T>, E>> + Send + 'static,
    {
        // If Redis does not take this, it still holds in this process.
        let _ = self.mark_stale(key).await;
        let fetch = match self.near_hit_or_fetch(key, Form::REFRESHED, compute) {
            Ok(value) => return Ok(value),
            Err(fetch) => fetch,
        };
        Ok(fetch.await?.0)
    }

    /// Returns the value of a near hit, or else the future that fetches the value.
    #[inline]
    fn near_hit_or_fetch<T, V, E, F, Fut>(
        &self,
        key: &str,
        form: Form<T, V>,
        compute: F,
    ) -> Result<V, Fetch<'_, V, E>>
    where
        V: Send + 'static,
        T: Serialize + DeserializeOwned + Send + 'static,
        E: Send + 'static,
        F: FnOnce() -> Fut + Send + 'static,
        Fut: Future<Output = Result<Computed<T>, E>> + Send + 'static,
    {
        let engine = &self.engine;
        let now = Instant::now();
        let job = || {
            let owner = engine.clone();
            let compute: Compute<V, E> = Box::new(move |input| {
                Box::pin(async move {
                    match compute().await {
                        Ok(mut computed) => {
                            let outcome = computed.outcome(&owner, &input, fastrand::f64());
                            (Ok((form.of_value)(computed.value)), outcome.into())
                        }
                        Err(error) => (Err(error), FAILED.into()),
                    }
                })
            });
            ValueJob {
                stored_type: PhantomData::<fn() -> T>,
                engine: engine.clone(),
                of_copy: form.of_copy,
                compute: Some(compute),
                is_refresh: form.is_refresh,
            }
        };
        let read = |copy: &EntryCopy| {
            if form.is_refresh && copy.is_outdated(now) {
                return None;
            }
            (form.of_copy)(engine, copy)
        };
        if let Some((copy, value)) = near_hit::<T, V>(engine, key, now, read) {
            engine.count_hit(&copy, Source::Near, now);
            if copy.needs_refresh(now) {
                engine.refresh(&copy, self.timeouts, job);
            } else if engine.wants_check(&copy, now, fastrand::f64) {
                engine.check(&copy, self.timeouts, job);
            }
            return Ok(value);
        }
        let fetched = engine.fetch(first_target::<T>(engine, key, now), job(), self.timeouts);
        Err(Box::pin(fetched.map(|fetched| match fetched {
            Ok(result) => result.map_err(ComputeError::Own),
            Err(error) => Err(ComputeError::Cache(error.into())),
        })))
    }

    /// Stores `value` under `key`, and voids any compute of that key that is under way. After
    /// [`shutdown`](Self::shutdown), it only invalidates the old value.
    ///
    /// # Errors
    ///
    /// [`Error::Unavailable`] if Redis did not take it, and [`Error::Invalid`] if it does not
    /// serialize or is over `max_body`. The old value is invalidated in either case.
    pub async fn set<T: Serialize + 'static>(
        &self,
        key: &str,
        policy: Policy,
        value: T,
    ) -> Result<(), Error> {
        self.set_with(key, Computed::new(policy, value)).await
    }

    /// Like [`set`](Self::set), for a value with tags.
    ///
    /// # Errors
    ///
    /// As [`set`](Self::set).
    pub async fn set_with<T: Serialize + 'static>(
        &self,
        key: &str,
        value: Computed<T>,
    ) -> Result<(), Error> {
        let engine = &self.engine;
        let target = &Name::of_value(key).target(&engine.namespace);
        let draft = match value.draft(target, fastrand::f64()) {
            Ok(Some(draft)) => check_size(&draft, engine).map(|()| Some(draft)),
            other => other,
        };
        let may_store = engine.config.enabled && !engine.parts.shutdown.holds.is_closed();
        match draft {
            Ok(Some(draft)) if may_store => Ok(engine.parts.overwrite(draft).await?),
            draft => {
                let invalidated = self.invalidate(key).await;
                draft.and(invalidated)
            }
        }
    }
}

type Fetch<'a, V, E> = BoxFuture<'a, Result<Served<V, E>, ComputeError<E>>>;
