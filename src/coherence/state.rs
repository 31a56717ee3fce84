//! Puts together all that this process knows about which entries are valid.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use super::backlog::Backlog;
use super::failovers::Failovers;
use super::generation::Generations;
use super::heartbeat::{HeartbeatParts, Heartbeats};
use super::history::History;
use super::in_use::EntriesInUse;
use super::log::InvalidationLog;
use super::lost_writes::LostWrites;
use super::proof::Proof;
use super::proof_report::ProofReport;
use super::subscriptions::Subscriptions;
use crate::config::Config;
use crate::stats::Counters;
use crate::store::{Namespace, Store};

/// [`validity`](super::validity) judges a copy by this, and [`catch_up`](super::catch_up) brings it up to date.
pub(crate) struct Coherence {
    pub log: Arc<InvalidationLog>,
    pub backlog: Backlog,
    pub generations: Generations,
    pub failovers: Arc<Failovers>,
    pub lost_writes: Arc<LostWrites>,
    pub heartbeats: Arc<Heartbeats>,
    pub in_use: Arc<EntriesInUse>,
    /// `near_ttl`, or zero if the near cache is off.
    pub ttl: Duration,
    pub(super) proof: Arc<Proof>,
    /// Copies from before this sequence number have to be checked in the store, whatever else holds.
    pub(super) floor: AtomicU64,
    pub(super) store: Store,
}

impl Coherence {
    pub(crate) fn new(
        store: &Store,
        namespace: &Namespace,
        config: &Config,
        counters: &Arc<Counters>,
    ) -> Arc<Self> {
        let ttl = config.effective_near_ttl();
        let log = Arc::new(InvalidationLog::new());
        let proof = Arc::new(Proof::new(ttl));
        let history = Arc::new(History::default());
        let failovers = Failovers::new(store, namespace, &log, &proof, config.max_lifetime);
        let lost_writes = LostWrites::new(store, namespace, &history, &proof);
        let in_use = Arc::new(EntriesInUse::new(store));
        let parts = HeartbeatParts {
            log: log.clone(),
            proof: proof.clone(),
            lost_writes: lost_writes.clone(),
            failovers: failovers.clone(),
            in_use: in_use.clone(),
            subscriptions: Subscriptions::new(store, namespace, &log, &proof, &history),
            report: ProofReport::new(counters, ttl),
        };
        Arc::new(Self {
            generations: Generations::new(store, namespace, &log),
            heartbeats: Heartbeats::new(store, namespace, config, parts),
            log,
            backlog: Backlog::default(),
            failovers,
            lost_writes,
            in_use,
            ttl,
            proof,
            floor: AtomicU64::new(0),
            store: store.clone(),
        })
    }
}
