//! The parts of one cache that callers, flights and computes all work with.

use std::sync::Arc;

use super::markers::Markers;
use super::reads::Reader;
use crate::coherence::{Coherence, Invalidator};
use crate::config::Config;
use crate::error::Error;
use crate::limit::{Limiter, Shutdown};
use crate::near::NearCache;
use crate::stats::Counters;
use crate::store::{Namespace, Store};

pub(crate) struct Parts {
    pub store: Store,
    pub namespace: Namespace,
    pub config: Config,
    /// Without the label of a layer or a handle.
    pub counters: Arc<Counters>,
    pub coherence: Arc<Coherence>,
    pub near: Arc<NearCache>,
    pub reader: Arc<Reader>,
    pub markers: Arc<Markers>,
    pub invalidator: Arc<Invalidator>,
    pub limiter: Limiter,
    pub shutdown: Shutdown,
}

impl Parts {
    pub(super) fn new(
        store: Store,
        namespace: Namespace,
        config: Config,
    ) -> Result<Arc<Self>, Error> {
        let counters = Arc::new(Counters::new(namespace.as_str()));
        let coherence = Coherence::new(&store, &namespace, &config, &counters);
        let near = NearCache::new(&config, &coherence)?;
        Ok(Arc::new(Self {
            reader: Reader::new(&store, &namespace, &near, &coherence),
            markers: Markers::new(),
            invalidator: Invalidator::new(&store, &namespace, &coherence, &counters),
            limiter: Limiter::new(&store, &namespace, &config),
            shutdown: Shutdown::default(),
            store,
            namespace,
            config,
            counters,
            coherence,
            near,
        }))
    }

    /// Differs for each cache that was built, with its own flights and near copies.
    pub(crate) fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    pub(crate) fn shares_entries_with(&self, other: &Self) -> bool {
        self.namespace == other.namespace && self.store.is(&other.store)
    }
}
