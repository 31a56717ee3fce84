//! How a caller or a refresh gets into a flight.

use std::sync::Arc;

use parking_lot::MutexGuard;
use tokio::time::Instant;
use tracing::Instrument;

use super::registry::{ByKey, Registry};
use super::task::Task;
use super::waiters::Waiters;
use super::waiters::waiter::Waiter;
use crate::coherence::{EntryCopy, Moment};
use crate::engine::compute::AnyJob;
use crate::engine::job::MarkedStale;
use crate::engine::parts::Parts;
use crate::engine::reads::ReadResult;
use crate::store::{Target, Validity};

pub(crate) struct Flights {
    parts: Arc<Parts>,
    registry: Arc<Registry>,
}

/// What a caller found in the store before it asked for a flight.
pub(crate) struct Miss {
    pub read: ReadResult,
    /// An entry that the caller has turned down, though others may still be served from it.
    pub turned_down: Option<Arc<EntryCopy>>,
}

impl Flights {
    pub(crate) fn new(parts: &Arc<Parts>) -> Self {
        Self { parts: parts.clone(), registry: Registry::new() }
    }

    /// Joins a flight without reading the store, if that flight shows that there is nothing to serve.
    pub(crate) fn join(
        &self,
        target: &Target,
        arrived: Moment,
        marked_stale: MarkedStale,
        job: Arc<dyn AnyJob>,
    ) -> Option<Waiter> {
        let by_key = self.registry.by_key.lock();
        let flight = self.joinable(&by_key, target, arrived)?;
        if flight.has_servable_entry(marked_stale) {
            return None;
        }
        Some(self.add_caller(flight, job))
    }

    pub(crate) fn join_or_start(
        &self,
        target: &Arc<Target>,
        arrived: Moment,
        miss: Miss,
        job: Arc<dyn AnyJob>,
    ) -> Waiter {
        let by_key = self.registry.by_key.lock();
        if let Some(flight) = self.joinable(&by_key, target, arrived) {
            return self.add_caller(flight, job);
        }
        let stale = miss.read.copy.clone();
        let flight = Waiters::new(
            target,
            arrived.at,
            self.parts.coherence.log.now(),
            stale,
            miss.turned_down,
        );
        let waiter = Waiter::join(&flight, job);
        self.start(by_key, &flight, miss.read);
        waiter
    }

    /// Starts a flight that nobody waits for, unless the key has a flight already.
    pub(crate) fn refresh(&self, copy: &Arc<EntryCopy>, job: impl FnOnce() -> Arc<dyn AnyJob>) {
        let has_flight = |by_key: &ByKey| {
            self.joinable(by_key, &copy.target, Moment::latest(Instant::now())).is_some()
        };
        if has_flight(&self.registry.by_key.lock()) {
            return;
        }
        // Making the job clones the user's service, which must not happen under the lock.
        let started = self.parts.coherence.log.now();
        let old = Some(copy.clone());
        let flight = Waiters::new(&copy.target, started.at, started, old.clone(), old);
        flight.add_background_job(job());
        let by_key = self.registry.by_key.lock();
        if !has_flight(&by_key) {
            self.start(by_key, &flight, ReadResult::of(copy));
        }
    }

    fn joinable<'a>(
        &self,
        by_key: &'a ByKey,
        target: &Target,
        arrived: Moment,
    ) -> Option<&'a Arc<Waiters>> {
        let listed = by_key.get(&target.key.variant)?;
        listed.flights.iter().find(|flight| flight.is_joinable(&self.parts.coherence, arrived))
    }

    fn add_caller(&self, flight: &Arc<Waiters>, job: Arc<dyn AnyJob>) -> Waiter {
        // The flight may be waiting for a holder whose lease an invalidation has voided.
        let heard = self.parts.coherence.log.since(flight.started.sequence, &flight.target, None);
        if heard == Validity::Invalidated {
            flight.doubt_lease();
        }
        job.context().slot_source.expect_no_start();
        Waiter::join(flight, job)
    }

    fn start(&self, mut by_key: MutexGuard<'_, ByKey>, flight: &Arc<Waiters>, read: ReadResult) {
        let variant = flight.target.key.variant;
        let listed = by_key.entry(variant).or_default();
        listed.flights.push(flight.clone());
        let turns = listed.turns.clone();
        drop(by_key);
        let Some(task) = Task::new(&self.parts, &self.registry, flight, read, turns) else {
            return self.registry.end(flight, None);
        };
        flight.runner.spawn(task.run().instrument(tracing::debug_span!("flight", key = %variant)));
    }

    #[cfg(test)]
    pub(crate) fn len(&self) -> usize {
        self.registry.by_key.lock().len()
    }
}
