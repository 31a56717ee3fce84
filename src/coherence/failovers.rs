//! Finds out when Redis has failed over or come back from a snapshot. It may then have lost any
//! invalidation, so the entries from before are in [doubt](super::doubt).
//!
//! A record in the store holds the servers' run ids, and the times at which they changed. So a
//! process that starts later knows of a failover too.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::log::InvalidationLog;
use super::proof::Proof;
use crate::shared_calls::SharedCalls;
use crate::store::{Namespace, Store};

/// How often the record is read without a new connection. That keeps it from being evicted, and shows
/// a failover behind a proxy.
const PERIOD: Duration = Duration::from_secs(30);

const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// How long the record lasts beyond the entries that rely on it.
const MARGIN: Duration = Duration::from_secs(15);

pub(crate) struct Failovers {
    store: Store,
    namespace: Namespace,
    log: Arc<InvalidationLog>,
    proof: Arc<Proof>,
    max_lifetime: Duration,
    state: Mutex<State>,
    /// Each caller brings the time for which the record must last.
    checks: SharedCalls<(), Duration, ()>,
}

#[derive(Default)]
struct State {
    /// The store's number of connections when the last check began.
    checked_connects: Option<u64>,
    /// And when it ended, since a new store connects during its first check.
    settled_connects: Option<u64>,
    reconnected_at: Option<Instant>,
    /// Until then only a new connection calls for a check, or an entry that would outlast the record.
    next_check: Option<Instant>,
    record_lasts_until: Option<Instant>,
    /// The servers' run ids at the last check.
    run_ids: Vec<String>,
    /// When the failovers were first noticed, the oldest first.
    times: Vec<Instant>,
    last_id: Option<u64>,
}

impl Failovers {
    pub(super) fn new(
        store: &Store,
        namespace: &Namespace,
        log: &Arc<InvalidationLog>,
        proof: &Arc<Proof>,
        max_lifetime: Duration,
    ) -> Arc<Self> {
        Arc::new(Self {
            store: store.clone(),
            namespace: namespace.clone(),
            log: log.clone(),
            proof: proof.clone(),
            max_lifetime,
            state: Mutex::default(),
            checks: SharedCalls::default(),
        })
    }

    /// Whether the store has connected anew since the last check, and may thus be another server.
    pub(crate) fn needs_check(&self) -> bool {
        self.state.lock().checked_connects != Some(self.store.connects())
    }

    /// Afterwards every failover is known that has given this process a new connection.
    pub(crate) async fn check(self: &Arc<Self>) {
        if self.needs_check() {
            self.start_check(Duration::ZERO).await;
        }
    }

    /// Checks in the background if that is due, and makes the record last for `keep`.
    pub(crate) fn watch(self: &Arc<Self>, keep: Duration) {
        let now = Instant::now();
        let keep = keep.min(self.max_lifetime);
        let mut state = self.state.lock();
        let is_too_short = state.record_lasts_until.is_some_and(|end| end < now + keep);
        if is_too_short || state.next_check.is_none_or(|next| next <= now) {
            // The reply sets both again.
            state.record_lasts_until = None;
            state.next_check = Some(now + RETRY_PAUSE);
            drop(state);
            drop(self.start_check(keep));
        }
    }

    /// The first failover after that time, or without a time the first of all.
    pub(crate) fn first_after(&self, time: Option<Instant>) -> Option<Instant> {
        self.state.lock().times.iter().copied().find(|failover| Some(*failover) > time)
    }

    /// When a server was last found to be back after a fault, if the store has several.
    pub(crate) fn last_recovery(&self) -> Option<Instant> {
        let state = self.state.lock();
        let failover = state.times.last().copied();
        if self.store.is_one_server() { failover } else { failover.max(state.reconnected_at) }
    }

    /// The check runs whether or not the future is awaited.
    fn start_check(self: &Arc<Self>, keep: Duration) -> impl Future + use<> {
        let failovers = self.clone();
        let check = move |keeps: Vec<Duration>| {
            let failovers = failovers.clone();
            let keep = keeps.into_iter().max().unwrap_or_default();
            async move { failovers.ask_for_runs(keep).await }
        };
        self.checks.call((), keep, check)
    }

    async fn ask_for_runs(&self, keep: Duration) {
        let connects = self.store.connects();
        let sent = Instant::now();
        let known = self.state.lock().run_ids.clone();
        // A little more than is needed, so that the record is seldom extended.
        let extension = keep + keep / 4 + MARGIN;
        let reply = self.store.runs(self.namespace.clone(), known, extension).await;
        let now = Instant::now();

        let state = &mut *self.state.lock();
        if state.settled_connects.is_some_and(|settled| settled < connects) {
            state.reconnected_at = Some(now);
        }
        state.settled_connects = Some(self.store.connects());
        // The first connection of all has answered this very call.
        let is_first = connects == 0 && state.settled_connects == Some(1);
        state.checked_connects = state.checked_connects.max(Some(connects + u64::from(is_first)));
        let Ok(runs) = reply else {
            state.next_check = Some(now + RETRY_PAUSE);
            return;
        };
        state.next_check = Some(now + PERIOD);
        if runs.ids.is_empty() {
            return;
        }
        state.run_ids = runs.ids;
        state.record_lasts_until = sent.checked_add(runs.left);
        // A record that has been evicted takes back nothing that this process knows.
        let Some(last) = runs.failovers.last() else { return };
        if state.last_id.replace(last.id) == Some(last.id) {
            return;
        }
        state.times = runs.failovers.iter().filter_map(|each| now.checked_sub(each.age)).collect();
        self.proof.end_proof_before(self.log.now().sequence);
    }
}
