//! What the keys of a batch share. Those whose jobs start at about the same time share one run of the
//! user's closure.

use std::collections::HashMap;
use std::panic::resume_unwind;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::{BoxFuture, join};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::task::JoinError;
use tokio::time::{Instant, sleep, timeout};
use tracing::Instrument;

use super::computed::Computed;
use crate::cache::Cache;
use crate::coherence::EntryCopy;
use crate::engine::{Inputs, RunningCompute, SecondRun};
use crate::error::{ComputeError, Error};
use crate::limit::{BatchKey, BatchSlot, Kind, Need, OriginOutcome, ParentSlot, Priority};
use crate::route::Route;

/// How long the keys that are won wait for the rest of their batch. This bound matters only if the
/// store is slow for some keys, or if the caller is not polled.
const GATHER_LIMIT: Duration = Duration::from_millis(250);

/// How long they wait for more keys after the rest has settled, as when they take over together from
/// a holder that crashed.
const GATHER_STRAGGLERS: Duration = Duration::from_millis(2);

pub(super) type Load<T, E> = Arc<
    dyn Fn(Vec<String>) -> BoxFuture<'static, Result<HashMap<String, Computed<T>>, E>>
        + Send
        + Sync,
>;

/// A key whose job has been started, and where its value goes.
pub(super) struct Won<T> {
    pub key: String,
    pub reply: oneshot::Sender<Loaded<T>>,
}

/// What one run of the closure gives each of its keys.
pub(super) struct Loaded<T> {
    pub computed: Option<Computed<T>>,
    /// One draw for the whole run, so that its keys expire together.
    pub jitter: f64,
    pub ended: Instant,
    /// What the run has read. It ran inside the compute of only one of its keys.
    pub inputs: Arc<Inputs>,
}

pub(super) struct Batch<T, E> {
    pub cache: Cache,
    load: Load<T, E>,
    pub won: Mutex<Vec<Won<T>>>,
    error: Mutex<Option<ComputeError<E>>>,
    pub slot: Arc<BatchSlot>,
    parent: Option<ParentSlot>,
    /// Set if any key needs a compute. The keys that expire at about this time are refreshed with it.
    pub refresh_until: OnceLock<Instant>,
    /// One draw for the early refresh of all keys, uniform in [0, 1).
    pub draw: f64,
    /// One draw for the checks of all keys, so that the share of batches that are checked is `verify_hits`.
    pub draw_for_check: f64,
    checks: Mutex<Option<Checks<T, E>>>,
}

/// The keys whose hits are verified have a batch of their own, for which no caller waits.
struct Checks<T, E> {
    batch: Arc<Batch<T, E>>,
    /// Keeps that batch from running before the caller has had all its hits.
    is_growing: BatchKey,
    second_run: SecondRun,
}

/// Takes the keys that were won. If its task is dropped first, their computes fail and do not hang.
struct Gathering<'a, T>(Option<&'a Mutex<Vec<Won<T>>>>);

impl<T> Gathering<'_, T> {
    fn take(&mut self) -> Vec<Won<T>> {
        self.0.take().map(|won| std::mem::take(&mut *won.lock())).unwrap_or_default()
    }
}

impl<T> Drop for Gathering<'_, T> {
    fn drop(&mut self) {
        self.take();
    }
}

impl<T, E> Batch<T, E> {
    pub(super) fn new(cache: &Cache, load: Load<T, E>) -> Arc<Self> {
        let running = RunningCompute::current();
        let parent = running.and_then(|running| running.lendable_slot(cache.engine.parts.id()));
        Self::nested_in(parent, cache, load)
    }

    fn nested_in(parent: Option<ParentSlot>, cache: &Cache, load: Load<T, E>) -> Arc<Self> {
        Arc::new(Self {
            cache: cache.clone(),
            load,
            won: Mutex::default(),
            error: Mutex::new(None),
            slot: Arc::default(),
            parent,
            refresh_until: OnceLock::new(),
            draw: fastrand::f64(),
            draw_for_check: fastrand::f64(),
            checks: Mutex::default(),
        })
    }

    /// Returns the batch for this batch's checks, and their second run.
    pub(super) fn checks(&self) -> (Arc<Self>, SecondRun) {
        let mut checks = self.checks.lock();
        let checks = checks.get_or_insert_with(|| self.new_checks());
        (checks.batch.clone(), checks.second_run.clone())
    }

    fn new_checks(&self) -> Checks<T, E> {
        let batch = Self::nested_in(None, &self.cache, self.load.clone());
        Checks { is_growing: batch.slot.add_key(), batch, second_run: SecondRun::default() }
    }

    /// Lets the checks run, since no more will be added.
    pub(super) fn start_checks(&self) {
        if let Some(checks) = &*self.checks.lock() {
            checks.is_growing.settle();
        }
    }

    pub(super) fn take_error(&self) -> Option<ComputeError<E>> {
        self.error.lock().take()
    }

    /// Decides on refreshes for all keys at once, given the copy that each can be served from. If each
    /// key decided for itself, early refresh and a call at the moment of expiry would split the batch.
    pub(super) fn plan_refresh<'a>(&self, copies: impl Iterator<Item = Option<&'a EntryCopy>>) {
        let now = Instant::now();
        let due = copies.filter_map(|copy| match copy {
            None => Some(now),
            Some(copy) if copy.marked_stale => Some(now),
            Some(copy) => copy.is_due(now, || self.draw).then(|| copy.fresh_until().max(now)),
        });
        if let Some(latest) = due.max() {
            let _ = self.refresh_until.set(latest);
        }
    }

    /// Runs in the compute of the first key that was won, and loads all keys that follow it in time.
    pub(super) async fn load_together(&self, route: Route) {
        let mut gathering = Gathering(Some(&self.won));
        let engine = &self.cache.engine;
        // In the shadow there is one run, and each key bounds its own wait for the store.
        let limit = if engine.config.shadow { Duration::MAX } else { GATHER_LIMIT };
        let _ = timeout(limit, self.slot.settled()).await;
        sleep(GATHER_STRAGGLERS).await;

        // A flight has the slot already, but a key that the caller computes for itself has not.
        let claim = self.slot.claim();
        if engine.config.enabled {
            let need = Need {
                priority: Priority::Read,
                kind: Kind::Value,
                route: route.clone(),
                waiters: None,
            };
            tokio::select! {
                biased;
                () = claim.granted(&engine.parts.limiter, self.parent.as_ref(), &need) => {}
                _ = join(claim.queue_is_long(), sleep(self.cache.timeouts.wait)) => {
                    *self.error.lock() = Some(ComputeError::Cache(Error::Refused));
                    return;
                }
            }
        }
        let _running = claim.run().await;
        let mut won = gathering.take();
        // The keys that a cancelled caller would have computed for itself are of use to nobody.
        won.retain(|won| !won.reply.is_closed());
        if won.is_empty() {
            return;
        }
        let keys = won.iter().map(|won| won.key.clone()).collect();
        let slot = claim.own_slot();
        if let Some(slot) = slot {
            slot.begin(won.len());
        }
        let loaded = (self.load)(keys).await;
        if let Some(slot) = slot {
            let outcome =
                if loaded.is_ok() { OriginOutcome::Value } else { OriginOutcome::Failure };
            slot.note_outcome(outcome);
        }
        let mut values = match loaded {
            Ok(values) => values,
            Err(error) => {
                *self.error.lock() = Some(ComputeError::Own(error));
                return;
            }
        };
        let jitter = fastrand::f64();
        let ended = Instant::now();
        let inputs =
            Arc::new(RunningCompute::current().map(|running| running.inputs()).unwrap_or_default());
        for Won { key, reply, .. } in won {
            let _ = reply.send(Loaded {
                computed: values.remove(&key),
                jitter,
                ended,
                inputs: inputs.clone(),
            });
        }
        if !values.is_empty() {
            engine.counters.log_unasked_keys(values.len(), &route);
        }
    }
}

impl<T: Send + 'static, E: Send + 'static> Batch<T, E> {
    /// A key that the caller computes for itself runs in the caller's task, and is dropped with it.
    /// But others may wait for the rest of the run's keys.
    pub(super) async fn load_in_own_task(self: Arc<Self>, route: Route) {
        let Some(running) = RunningCompute::current() else { return };
        let load = async move {
            if timeout(self.cache.timeouts.compute, self.load_together(route)).await.is_err() {
                *self.error.lock() = Some(ComputeError::Cache(Error::ComputeTimeout));
            }
        };
        let loaded = tokio::spawn(running.around(load).in_current_span()).await;
        if let Err(Ok(panic)) = loaded.map_err(JoinError::try_into_panic) {
            resume_unwind(panic);
        }
    }
}
