//! The flights that are under way in this process, by key.

use std::collections::BTreeMap;
use std::sync::{Arc, Once, Weak};

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::waiters::Waiters;
use crate::engine::outcome::SharedOutcome;
use crate::engine::parts::Parts;
use crate::redis::Subscription;
use crate::store::{Digest, Namespace};

/// One compute may be for the callers from before an invalidation, and one for those after it. The
/// callers after further invalidations gather in a third flight, which waits for its turn.
const MAX_COMPUTES_PER_KEY: usize = 2;

pub(super) struct Registry {
    pub by_key: Mutex<ByKey>,
    /// The subscription to all releases, while any flight is queued for a slot.
    releases: Mutex<Weak<Subscription>>,
    contradiction_warning: Once,
}

/// Ordered, so that the simulation wakes flights in the same order every time.
pub(super) type ByKey = BTreeMap<Digest, KeyFlights>;

pub(super) struct KeyFlights {
    /// The oldest first.
    pub flights: Vec<Arc<Waiters>>,
    /// Has a permit for each compute of the key that may run at once.
    pub turns: Arc<Semaphore>,
}

impl Default for KeyFlights {
    fn default() -> Self {
        Self { flights: Vec::new(), turns: Arc::new(Semaphore::new(MAX_COMPUTES_PER_KEY)) }
    }
}

impl Registry {
    pub(super) fn new() -> Arc<Self> {
        Arc::new(Self {
            by_key: Mutex::default(),
            releases: Mutex::default(),
            contradiction_warning: Once::new(),
        })
    }

    /// The flight is unlisted first, so that a caller's next request cannot join it again.
    pub(super) fn end(&self, flight: &Arc<Waiters>, outcome: Option<SharedOutcome>) {
        let variant = flight.target.key.variant;
        let mut by_key = self.by_key.lock();
        if let Some(listed) = by_key.get_mut(&variant) {
            listed.flights.retain(|other| !Arc::ptr_eq(other, flight));
            if listed.flights.is_empty() {
                by_key.remove(&variant);
            }
        }
        drop(by_key);
        flight.answer(outcome);
    }

    /// Tells a key's flights when any process releases its lease. All queued flights share this.
    pub(super) fn listen_for_releases(self: &Arc<Self>, parts: &Parts) -> Arc<Subscription> {
        let mut current = self.releases.lock();
        if let Some(subscription) = current.upgrade() {
            return subscription;
        }
        let registry = Arc::downgrade(self);
        let subscription =
            parts.store.hub().listen(parts.namespace.releases(), move |message, _| {
                if let Some(registry) = registry.upgrade() {
                    registry.hear_release(message);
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

    pub(super) fn warn_of_contradiction(&self, namespace: &Namespace) {
        self.contradiction_warning.call_once(|| {
            tracing::error!(
                namespace = namespace.as_str(),
                "redis shows a script another entry than a read, so each process computes for \
                 itself; a proxy such as twemproxy needs its `hash_tag` set to \"{{}}\""
            );
        });
    }
}
