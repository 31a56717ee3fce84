//! What all of a cache's handles, callers and tasks share.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::budget::Budget;
use super::flight::Flights;
use super::invalidate::Pending;
use super::lookup::Lookups;
use super::name::Target;
use super::near::Near;
use super::settings::Limits;
use super::snapshot::{Freshness, Snapshot};
use super::stamps::Stamps;
use super::stats::Counters;
use crate::Error;
use crate::store::{Call, Health, Invalidation, Namespace, Store, Subscription};

pub(crate) struct Engine {
    pub namespace: Namespace,
    pub limits: Limits,
    pub counters: Counters,
    pub(super) store: Store,
    pub(super) near: Near,
    pub(super) stamps: Arc<Stamps>,
    pub(super) pending: Pending,
    pub(super) lookups: Lookups,
    pub(super) flights: Flights,
    pub(super) budget: Arc<Budget>,
    pub(super) shutdown: Shutdown,
    _invalidations: Subscription,
}

#[derive(Clone, Default)]
pub(super) struct Shutdown {
    /// Counts the leases and slots that are held or being asked for. Closed when a shutdown begins.
    pub holds: TaskTracker,
    pub deadline: CancellationToken,
}

impl Engine {
    pub(super) fn new(
        store: Store,
        namespace: Namespace,
        limits: Limits,
    ) -> Result<Arc<Self>, Error> {
        let (stamps, shutdown) = (Arc::new(Stamps::new()), Shutdown::default());
        let hearer = stamps.clone();
        let invalidations = store.hub().listen(namespace.channel(), move |message| {
            if let Some(what) = Invalidation::from_message(message) {
                hearer.stamp(what);
            }
        });
        Ok(Arc::new(Self {
            counters: Counters::new(&namespace),
            near: Near::new(&limits)?,
            budget: Budget::new(&store, &namespace, &limits, &shutdown),
            pending: Pending::default(),
            lookups: Lookups::default(),
            flights: Flights::default(),
            shutdown,
            _invalidations: invalidations,
            namespace,
            limits,
            store,
            stamps,
        }))
    }

    /// The near copy, if a caller who arrives now may have it without asking the store.
    pub(super) fn trusted_copy(&self, name: &[u8], now: Instant) -> Option<Arc<Snapshot>> {
        self.near.get(name).filter(|copy| self.trusts(copy, now))
    }

    fn trusts(&self, copy: &Snapshot, now: Instant) -> bool {
        (now < copy.trusted_until || self.store.health() == Health::Unreachable)
            && !copy.is_touched(&self.stamps)
    }

    /// The whole of a near hit.
    pub(crate) fn near_hit(&self, name: &[u8], now: Instant) -> Option<Arc<Snapshot>> {
        // Only the shared copy is replaced by a refresh, so a thread's own must not need one.
        let is_good = |copy: &Snapshot| {
            now < copy.trusted_until && !copy.is_touched(&self.stamps) && !copy.is_due(now)
        };
        self.near.hot.get_or(name, is_good, || {
            self.trusted_copy(name, now).filter(|copy| copy.freshness(now) <= Freshness::Stale)
        })
    }

    pub(crate) fn shares_entries_with(&self, other: &Self) -> bool {
        self.namespace == other.namespace && self.store.is(&other.store)
    }

    /// Ends a marker early, since an answer could have been shared again.
    pub(crate) fn unmark(&self, target: &Target) {
        self.near.forget_note(target.key.variant);
        let (store, call) = (self.store.clone(), Call::Unmark(target.key.clone()));
        tokio::spawn(async move { store.ask(call).await });
    }

    pub(super) async fn shutdown(&self, grace: Duration) {
        let Shutdown { holds, deadline } = &self.shutdown;
        holds.close();
        let _ = timeout(grace, holds.wait()).await;
        deadline.cancel();
        let _ = timeout(self.limits.lease, holds.wait()).await;
        self.replay().await;
    }
}
