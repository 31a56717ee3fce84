//! One key of a batch as a job for the engine.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::batch_run::{Batch, Loaded, Won};
use super::compare::differences;
use super::job::FAILED;
use super::reading::{decode, is_stale_and_foreign, look_further, selector};
use crate::coherence::EntryCopy;
use crate::engine::{
    Compare, ComputeInput, Job, Outcome, Output, Read, RunningCompute, SecondRun, Selector, Source,
    Unstored,
};
use crate::limit::BatchKey;
use crate::route::Route;
use crate::store::Target;

/// The keys of one run have one lifetime, but their fills are a moment apart. They count as expiring
/// together if they do so within this time, and within a tenth of their lifetime.
const SAME_EXPIRY: Duration = Duration::from_millis(250);

pub(super) enum KeyResult<T> {
    Value(T),
    /// The closure returned nothing for the key.
    LeftOut,
    /// The closure failed, and its error is in the batch.
    Failed,
}

pub(super) struct KeyJob<T, E> {
    batch: Arc<Batch<T, E>>,
    key: String,
    share: BatchKey,
    /// Under `shadow` every key is computed, so the run waits also for one that its flight has let go.
    is_expected: Option<BatchKey>,
    /// The batch planned its refreshes by another type's entry of this key.
    was_redirected: bool,
}

impl<T, E> KeyJob<T, E> {
    pub(super) fn new(batch: &Arc<Batch<T, E>>, key: &str) -> Self {
        let share = batch.slot.add_key();
        let is_expected = batch.cache.engine.config.shadow.then(|| batch.slot.add_key());
        Self {
            batch: batch.clone(),
            key: key.to_owned(),
            share,
            is_expected,
            was_redirected: false,
        }
    }
}

impl<T, E> Job for KeyJob<T, E>
where
    T: Serialize + DeserializeOwned + Send + 'static,
    E: Send + 'static,
{
    type Output = KeyResult<T>;
    type Computed = KeyResult<T>;

    const COMPARE: Compare = differences::<T>;

    fn read(&mut self, copy: &EntryCopy, _: Source) -> Read<KeyResult<T>> {
        if let Some(value) = decode(copy) {
            return Read::Output(KeyResult::Value(value));
        }
        self.was_redirected = true;
        look_further::<T, _>(copy)
    }

    fn only_redirects(&self, copy: &EntryCopy) -> bool {
        is_stale_and_foreign::<T>(copy)
    }

    fn compute(&mut self, input: ComputeInput) -> BoxFuture<'static, (KeyResult<T>, Output)> {
        let batch = self.batch.clone();
        let (reply, loaded) = oneshot::channel();
        let is_first = {
            let mut won = batch.won.lock();
            won.push(Won { key: self.key.clone(), reply });
            won.len() == 1
        };
        self.share.settle();
        self.is_expected = None;
        Box::pin(async move {
            if is_first {
                let engine = &batch.cache.engine;
                let route = engine.route_of(&input.target);
                if input.permit.is_shared() || !engine.config.enabled || engine.config.shadow {
                    batch.load_together(route).await;
                } else {
                    batch.clone().load_in_own_task(route).await;
                }
            }
            let Ok(Loaded { computed, jitter, ended, inputs }) = loaded.await else {
                return (KeyResult::Failed, FAILED.into());
            };
            if let Some(running) = RunningCompute::current() {
                running.add_inputs(&batch.cache.engine.parts, &inputs);
            }
            let Some(mut computed) = computed else {
                input.findings.note_unstorable(404);
                return (KeyResult::LeftOut, Outcome::Declined { gone: true }.into());
            };
            let mut outcome = computed.outcome(&batch.cache.engine, &input, jitter);
            if let Outcome::Value(draft) = &mut outcome {
                draft.ended = Some(ended);
            }
            (KeyResult::Value(computed.value), outcome.into())
        })
    }

    fn finish(&mut self, computed: KeyResult<T>, _: Option<Unstored>) -> KeyResult<T> {
        computed
    }

    fn needs_refresh(&self, copy: &EntryCopy, now: Instant) -> bool {
        if self.was_redirected {
            return copy.is_due(now, || self.batch.draw);
        }
        let margin = SAME_EXPIRY.min(copy.head().lifetime.fresh / 10);
        let expires_with_others = |until: &Instant| copy.fresh_until() <= *until + margin;
        // After a failover the keys lapse at different times, which must not split the batch.
        let joins = |until| expires_with_others(until) || copy.lapses_at().is_some();
        copy.marked_stale || self.batch.refresh_until.get().is_some_and(joins)
    }

    fn selector(&self, target: &Target) -> Option<Selector> {
        selector(target)
    }

    fn route(&self, target: &Target) -> Route {
        self.batch.cache.engine.route_of(target)
    }

    fn draw_for_check(&self) -> f64 {
        self.batch.draw_for_check
    }

    fn prepare_check(&mut self) -> Option<SecondRun> {
        let (batch, second_run) = self.batch.checks();
        *self = Self::new(&batch, &self.key);
        Some(second_run)
    }

    fn batch(&self) -> Option<BatchKey> {
        Some(self.share.clone())
    }
}
