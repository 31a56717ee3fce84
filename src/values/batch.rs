//! `get_or_compute_many`. Each key is a job of its own, with its own lease and fill.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use futures_util::future::{BoxFuture, FutureExt, join_all};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use super::batch_job::{KeyJob, KeyResult};
use super::batch_run::{Batch, Load};
use super::computed::Computed;
use super::reading::first_target;
use crate::cache::Cache;
use crate::engine::{Caller, FetchError, Job, Step};
use crate::error::{ComputeError, Error};
use crate::policy::Policy;

impl Cache {
    /// Returns the values of many keys, and computes those that are missing together.
    ///
    /// `compute` gets only the keys whose leases this caller has won, and the other keys are awaited.
    /// So each key is computed once in the fleet, also when batches overlap. `compute` runs again if
    /// this caller has to take keys over. One run takes one slot of `max_recomputes`.
    ///
    /// A key that `compute` leaves out is left out of the result, and nothing is stored for it. To
    /// cache that a row does not exist, make the value an `Option`.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # use tower_stampede::{Cache, Policy, Store};
    /// # let cache = Cache::new(&Store::memory(), "shop")?;
    /// # let policy = Policy::fresh_for(std::time::Duration::from_secs(30));
    /// async fn load(keys: Vec<String>) -> std::io::Result<Vec<(String, usize)>> {
    ///     Ok(keys.into_iter().map(|key| (key, 100)).collect())
    /// }
    ///
    /// let prices = cache.get_or_compute_many(["price:1", "price:2"], policy, load).await?;
    /// assert_eq!(prices["price:2"], 100);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// As [`get_or_compute`](Self::get_or_compute), if any key has no value because of a failure.
    pub fn get_or_compute_many<T, E, F, Fut, Values>(
        &self,
        keys: impl IntoIterator<Item: Into<String>>,
        policy: Policy,
        compute: F,
    ) -> BoxFuture<'_, Result<HashMap<String, T>, ComputeError<E>>>
    where
        T: Serialize + DeserializeOwned + Send + 'static,
        E: Send + 'static,
        F: Fn(Vec<String>) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<Values, E>> + Send + 'static,
        Values: IntoIterator<Item = (String, T)> + 'static,
    {
        let with_policy = move |values: Values| -> Vec<_> {
            values.into_iter().map(|(key, value)| (key, Computed::new(policy, value))).collect()
        };
        self.get_or_compute_many_with(keys, move |keys| {
            compute(keys).map(move |loaded| loaded.map(with_policy))
        })
    }

    /// Like [`get_or_compute_many`](Self::get_or_compute_many), but the compute chooses each key's
    /// policy and tags.
    ///
    /// # Errors
    ///
    /// As [`get_or_compute_many`](Self::get_or_compute_many).
    pub fn get_or_compute_many_with<T, E, F, Fut, Values>(
        &self,
        keys: impl IntoIterator<Item: Into<String>>,
        compute: F,
    ) -> BoxFuture<'_, Result<HashMap<String, T>, ComputeError<E>>>
    where
        T: Serialize + DeserializeOwned + Send + 'static,
        E: Send + 'static,
        F: Fn(Vec<String>) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<Values, E>> + Send + 'static,
        Values: IntoIterator<Item = (String, Computed<T>)> + 'static,
    {
        let mut seen = HashSet::new();
        let keys: Vec<String> =
            keys.into_iter().map(Into::into).filter(|key| seen.insert(key.clone())).collect();
        let load: Load<T, E> = Arc::new(move |keys| {
            compute(keys).map(|loaded| Ok(loaded?.into_iter().collect())).boxed()
        });
        Box::pin(fetch_all(self, keys, load))
    }
}

struct LookedUp<'a, J: Job> {
    caller: Box<Caller<'a, J>>,
    step: Step,
}

async fn fetch_all<T, E>(
    cache: &Cache,
    keys: Vec<String>,
    load: Load<T, E>,
) -> Result<HashMap<String, T>, ComputeError<E>>
where
    T: Serialize + DeserializeOwned + Send + 'static,
    E: Send + 'static,
{
    let engine = &cache.engine;
    let batch = Batch::new(cache, load);
    let now = Instant::now();
    // Every key has its job before the first is looked up, so the first call waits for the others.
    let look_up = |key: &String| {
        let target = first_target::<T>(engine, key, now);
        let job = KeyJob::new(&batch, key);
        let mut caller = Caller::new(engine, target, job, cache.timeouts);
        async move {
            let step = caller.next_step().await;
            LookedUp { caller, step }
        }
    };
    let looked_up = join_all(keys.iter().map(look_up).collect::<Vec<_>>()).await;
    batch.plan_refresh(looked_up.iter().map(|key| key.step.servable_copy()));
    let resume = |LookedUp { caller, step }| Caller::resume(caller, step);
    let results = join_all(looked_up.into_iter().map(resume).collect::<Vec<_>>()).await;
    batch.start_checks();

    // Only the first key's compute knows that the closure ran out of time.
    if results.iter().any(|result| matches!(result, Err(FetchError::TimedOut))) {
        return Err(ComputeError::Cache(Error::ComputeTimeout));
    }
    let mut values = HashMap::new();
    for (key, result) in keys.into_iter().zip(results) {
        let error = match result {
            Ok(KeyResult::Value(value)) => {
                values.insert(key, value);
                continue;
            }
            Ok(KeyResult::LeftOut) => continue,
            Ok(KeyResult::Failed) => Error::HolderFailed,
            Err(error) => error.into(),
        };
        return Err(batch.take_error().unwrap_or(ComputeError::Cache(error)));
    }
    Ok(values)
}
