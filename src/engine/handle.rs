//! What all of a cache's handles share.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::flight::Flights;
use super::nesting::RunningCompute;
use super::parts::Parts;
use super::suspects::Verifier;
use crate::coherence::Named;
use crate::config::Config;
use crate::error::Error;
use crate::limit::Shutdown;
use crate::route::Route;
use crate::stats::Counters;
use crate::store::{Namespace, Store, Target};

/// How long a shutdown waits for its leases to be freed.
const RELEASE_TIME: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub(crate) struct Engine {
    pub namespace: Namespace,
    pub config: Config,
    pub counters: Arc<Counters>,
    pub parts: Arc<Parts>,
    pub flights: Arc<Flights>,
    /// `None` unless hits are compared with the origin.
    pub(super) verifier: Option<Arc<Verifier>>,
    /// The counters of each name that a layer or a handle has been given.
    names: Arc<Mutex<BTreeMap<String, Arc<Counters>>>>,
}

impl Engine {
    pub(crate) fn new(store: Store, namespace: Namespace, config: Config) -> Result<Self, Error> {
        let parts = Parts::new(store, namespace.clone(), config.clone())?;
        Ok(Self {
            verifier: Verifier::new(&config)?,
            namespace,
            config,
            counters: parts.counters.clone(),
            flights: Arc::new(Flights::new(&parts)),
            parts,
            names: Arc::default(),
        })
    }

    pub(crate) fn shares_entries_with(&self, other: &Self) -> bool {
        self.parts.shares_entries_with(&other.parts)
    }

    /// Returns when the store has taken them all. Those that it does not take are replayed.
    pub(crate) async fn invalidate<T: Clone + Into<Named>>(&self, all: &[T]) -> Result<(), Error> {
        let all: Vec<Named> = all.iter().cloned().map(Into::into).collect();
        for named in &all {
            RunningCompute::note_write(named.item.what);
        }
        self.parts.invalidator.send(all).await
    }

    /// The same cache, with a label of its own on its metrics.
    pub(crate) fn named(&self, layer: String) -> Self {
        let mut names = self.names.lock();
        let counters = names
            .entry(layer)
            .or_insert_with_key(|layer| Arc::new(self.counters.named(layer.clone())));
        Self { counters: counters.clone(), ..self.clone() }
    }

    /// The route of a value: this handle's name, or else the start of the value's key.
    pub(crate) fn route_of(&self, value: &Target) -> Route {
        self.counters.name().map_or_else(|| Route::of_key(value.value_key()), Route::declared)
    }

    /// A shutdown waits for this work, within its grace.
    pub(crate) fn before_shutdown<F: Future>(&self, work: F) -> impl Future<Output = ()> + use<F> {
        let Shutdown { holds, deadline } = self.parts.shutdown.clone();
        let hold = holds.token();
        async move {
            let mut work = pin!(work);
            let has_ended = deadline.run_until_cancelled(&mut work).await.is_some();
            drop(hold);
            if !has_ended {
                work.await;
            }
        }
    }

    pub(crate) async fn shutdown(&self, grace: Duration) {
        let Shutdown { holds, deadline } = &self.parts.shutdown;
        let began = Instant::now();
        holds.close();
        let _ = timeout(grace - RELEASE_TIME.min(grace / 2), holds.wait()).await;
        deadline.cancel();
        let give_back = join(holds.wait(), self.parts.limiter.leave_fleet());
        let _ = timeout(RELEASE_TIME, give_back).await;
        // A compute that ends during the grace may still invalidate, so the backlog is awaited last.
        let _ =
            timeout(grace.saturating_sub(began.elapsed()), self.parts.invalidator.flush()).await;
        self.parts.invalidator.report_unsent();
    }
}
