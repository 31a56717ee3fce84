//! Request coalescing. The callers of one key in one process are the [`waiters`] of one flight. The
//! flight either wins the lease and runs one of their jobs, or waits for the process that did.
//!
//! [`phase`] lists a flight's states, [`machine`] decides on the next one, and [`task`] does the work.

mod event;
mod fill;
mod handover;
mod holder;
mod lease;
mod machine;
mod phase;
mod plan;
mod runner;
mod task;
#[cfg(test)]
mod tests;
mod waiters;

use std::collections::BTreeMap;
use std::sync::{Arc, Once, Weak};

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Semaphore;
use tokio::time::Instant;
use tracing::Instrument;

pub(crate) use self::machine::STORE_ALLOWANCE;
#[cfg(test)]
pub(crate) use self::phase::NoLease;
pub(crate) use self::phase::{Alone, Permit};
use self::task::Task;
use self::waiters::Waiters;
pub(crate) use self::waiters::{Deadlines, Waited, Waiter};
use super::compute::AnyJob;
use super::ending::SharedEnding;
use super::job::MarkedStale;
use super::reads::ReadResult;
use crate::coherence::{EntryCopy, Invalidator, Moment};
use crate::config::Config;
use crate::limit::{Limiter, Shutdown};
use crate::near::NearCache;
use crate::redis::Subscription;
use crate::stats::Counters;
use crate::store::{Digest, Namespace, Store, Target, Validity};

/// One compute may be for the callers from before an invalidation, and one for those after it. The
/// callers after further invalidations gather in a third flight, which waits for its turn.
const MAX_COMPUTES_PER_KEY: usize = 2;

/// A cache's flights, and the parts of the cache that they work with.
pub(crate) struct Flights {
    pub limiter: Limiter,
    pub shutdown: Shutdown,
    store: Store,
    namespace: Namespace,
    config: Config,
    near: Arc<NearCache>,
    counters: Arc<Counters>,
    invalidator: Arc<Invalidator>,
    by_key: Mutex<ByKey>,
    /// The subscription to all releases, while any flight is queued for a slot.
    releases: Mutex<Weak<Subscription>>,
    contradiction_warning: Once,
}

/// Ordered, so that the simulation wakes flights in the same order every time.
type ByKey = BTreeMap<Digest, KeyFlights>;

struct KeyFlights {
    /// The oldest first.
    flights: Vec<Arc<Waiters>>,
    /// Has a permit for each compute of the key that may run at once.
    turns: Arc<Semaphore>,
}

/// What a caller found in the store before it asked for a flight.
pub(crate) struct Miss {
    pub read: ReadResult,
    /// An entry that the caller has turned down, though others may still be served from it.
    pub turned_down: Option<Arc<EntryCopy>>,
}

impl Flights {
    pub(super) fn new(
        store: &Store,
        namespace: &Namespace,
        config: &Config,
        near: &Arc<NearCache>,
        counters: &Arc<Counters>,
        invalidator: &Arc<Invalidator>,
    ) -> Arc<Self> {
        let shutdown = Shutdown::default();
        Arc::new(Self {
            limiter: Limiter::new(store, namespace, config),
            shutdown,
            store: store.clone(),
            namespace: namespace.clone(),
            config: config.clone(),
            near: near.clone(),
            counters: counters.clone(),
            invalidator: invalidator.clone(),
            by_key: Mutex::default(),
            releases: Mutex::default(),
            contradiction_warning: Once::new(),
        })
    }

    /// Joins a flight without reading the store, if that flight shows that there is nothing to serve.
    pub(crate) fn join(
        &self,
        target: &Target,
        arrived: Moment,
        marked_stale: MarkedStale,
        job: Arc<dyn AnyJob>,
    ) -> Option<Waiter> {
        let by_key = self.by_key.lock();
        let flight = self.joinable(&by_key, target, arrived)?;
        if flight.has_servable_entry(marked_stale) {
            return None;
        }
        Some(self.add_caller(flight, job))
    }

    pub(crate) fn join_or_start(
        self: &Arc<Self>,
        target: &Arc<Target>,
        arrived: Moment,
        miss: Miss,
        job: Arc<dyn AnyJob>,
    ) -> Waiter {
        let by_key = self.by_key.lock();
        if let Some(flight) = self.joinable(&by_key, target, arrived) {
            return self.add_caller(flight, job);
        }
        let stale = miss.read.copy.clone();
        let flight = Waiters::new(target, arrived.at, self.near.log.now(), stale, miss.turned_down);
        let waiter = flight.add_caller(job);
        self.start(by_key, &flight, miss.read);
        waiter
    }

    /// Starts a flight that nobody waits for, unless the key has a flight already.
    pub(crate) fn refresh(
        self: &Arc<Self>,
        copy: &Arc<EntryCopy>,
        job: impl FnOnce() -> Arc<dyn AnyJob>,
    ) {
        let has_flight = |by_key: &ByKey| {
            self.joinable(by_key, &copy.target, Moment::latest(Instant::now())).is_some()
        };
        if has_flight(&self.by_key.lock()) {
            return;
        }
        // Making the job clones the user's service, which must not happen under the lock.
        let started = self.near.log.now();
        let old = Some(copy.clone());
        let flight = Waiters::new(&copy.target, started.at, started, old.clone(), old);
        flight.add_background_job(job());
        let by_key = self.by_key.lock();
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
        listed.flights.iter().find(|flight| flight.is_joinable(&self.near, arrived))
    }

    fn add_caller(&self, flight: &Arc<Waiters>, job: Arc<dyn AnyJob>) -> Waiter {
        // The flight may be waiting for a holder whose lease an invalidation has voided.
        let heard = self.near.log.since(flight.started.sequence, &flight.target, None);
        if heard == Validity::Invalidated {
            flight.doubt_lease();
        }
        job.context().slot_source.expect_no_start();
        flight.add_caller(job)
    }

    fn start(
        self: &Arc<Self>,
        mut by_key: MutexGuard<'_, ByKey>,
        flight: &Arc<Waiters>,
        read: ReadResult,
    ) {
        let variant = flight.target.key.variant;
        let listed = by_key.entry(variant).or_insert_with(|| KeyFlights {
            flights: Vec::new(),
            turns: Arc::new(Semaphore::new(MAX_COMPUTES_PER_KEY)),
        });
        listed.flights.push(flight.clone());
        let turns = listed.turns.clone();
        drop(by_key);
        let Some(task) = Task::new(self, flight, read, turns) else {
            return self.end(flight, None);
        };
        flight.runner.spawn(task.run().instrument(tracing::debug_span!("flight", key = %variant)));
    }

    /// The flight is unlisted first, so that a caller's next request cannot join it again.
    fn end(&self, flight: &Arc<Waiters>, ending: Option<SharedEnding>) {
        let variant = flight.target.key.variant;
        let mut by_key = self.by_key.lock();
        if let Some(listed) = by_key.get_mut(&variant) {
            listed.flights.retain(|other| !Arc::ptr_eq(other, flight));
            if listed.flights.is_empty() {
                by_key.remove(&variant);
            }
        }
        drop(by_key);
        flight.answer(ending);
    }

    /// Tells a key's flights when any process releases its lease. All queued flights share this.
    fn listen_for_releases(self: &Arc<Self>) -> Arc<Subscription> {
        let mut current = self.releases.lock();
        if let Some(subscription) = current.upgrade() {
            return subscription;
        }
        let flights = Arc::downgrade(self);
        let subscription = self.store.hub().listen(self.namespace.releases(), move |message, _| {
            if let Some(flights) = flights.upgrade() {
                flights.hear_release(message);
            }
        });
        let subscription = Arc::new(subscription);
        *current = Arc::downgrade(&subscription);
        subscription
    }

    fn hear_release(&self, message: &[u8]) {
        let by_key = self.by_key.lock();
        let keys: Vec<_> = match message.try_into() {
            Ok(variant) => by_key.get(&Digest(variant)).into_iter().collect(),
            // The subscription has just begun, so any release may have been missed.
            Err(_) => by_key.values().collect(),
        };
        for flight in keys.into_iter().flat_map(|key| &key.flights) {
            flight.doubt_lease();
        }
    }

    fn warn_of_contradiction(&self) {
        self.contradiction_warning.call_once(|| {
            tracing::error!(
                namespace = self.namespace.as_str(),
                "redis shows a script another entry than a read, so each process computes for \
                 itself; a proxy such as twemproxy needs its `hash_tag` set to \"{{}}\""
            );
        });
    }

    #[cfg(test)]
    pub(crate) fn len(&self) -> usize {
        self.by_key.lock().len()
    }
}
