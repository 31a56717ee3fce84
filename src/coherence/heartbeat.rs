//! Sends the heartbeats that the [proof](super::proof) needs.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::copy::EntryCopy;
use super::failovers::Failovers;
use super::in_use::EntriesInUse;
use super::log::InvalidationLog;
use super::lost_writes::LostWrites;
use super::proof::{Beat, NoProof, Proof};
use super::proof_report::ProofReport;
use super::subscriptions::Subscriptions;
use crate::config::Config;
use crate::shared_calls::SharedCalls;
use crate::store::{Heartbeat, Namespace, Store, StoreError};
use crate::upkeep::Upkeep;

/// With a very short `near_ttl`, heartbeats would cost more than the checks that they save.
const SHORTEST_PAUSE: Duration = Duration::from_millis(25);

/// How long the counter lasts beyond the copies that rely on it.
const COUNTER_MARGIN: Duration = Duration::from_secs(15);

pub(crate) struct Heartbeats {
    store: Store,
    namespace: Namespace,
    parts: HeartbeatParts,
    /// `near_ttl`, or zero if the near cache is off.
    ttl: Duration,
    max_lifetime: Duration,
    task: Mutex<Upkeep>,
    horizon: Mutex<Horizon>,
    shared: SharedCalls<(), (), Result<Beat, StoreError>>,
}

/// The parts that a heartbeat reads or keeps up to date.
pub(super) struct HeartbeatParts {
    pub log: Arc<InvalidationLog>,
    pub proof: Arc<Proof>,
    pub lost_writes: Arc<LostWrites>,
    pub failovers: Arc<Failovers>,
    pub in_use: Arc<EntriesInUse>,
    pub subscriptions: Subscriptions,
    pub report: ProofReport,
}

#[derive(Clone, Copy)]
struct Horizon {
    /// Until then some near copy is fresh, so heartbeats are needed.
    fresh: Instant,
    /// Until then the store keeps some entry that this process knows, so the counter is needed.
    kept: Instant,
    /// The counter is known to last until then.
    counter: Instant,
}

impl Heartbeats {
    pub(super) fn new(
        store: &Store,
        namespace: &Namespace,
        config: &Config,
        parts: HeartbeatParts,
    ) -> Arc<Self> {
        let now = Instant::now();
        let ttl = config.effective_near_ttl();
        Arc::new(Self {
            store: store.clone(),
            namespace: namespace.clone(),
            parts,
            ttl,
            max_lifetime: config.max_lifetime,
            task: Mutex::new(Upkeep::new(ttl)),
            horizon: Mutex::new(Horizon { fresh: now, kept: now, counter: now }),
            shared: SharedCalls::default(),
        })
    }

    fn are_worth_sending(&self) -> bool {
        self.ttl >= 2 * SHORTEST_PAUSE
    }

    /// Keeps the heartbeats going for as long as `copy` is fresh. Without a copy, sends at least one.
    pub(crate) fn keep_beating(self: &Arc<Self>, copy: Option<&EntryCopy>) {
        if !self.are_worth_sending() {
            return;
        }
        let mut task = self.task.lock();
        if let Some(copy) = copy {
            let lifetime = copy.head().lifetime;
            // A lifetime comes from the store, and junk there must not overflow the clock.
            let end = |age: Duration| {
                copy.age.known_at + age.saturating_sub(copy.age.then).min(self.max_lifetime)
            };
            let mut horizon = self.horizon.lock();
            horizon.fresh = horizon.fresh.max(end(lifetime.fresh));
            horizon.kept = horizon.kept.max(end(lifetime.kept));
        }
        task.keep_running(|| beat_while_needed(Arc::downgrade(self)));
    }

    /// Returns a heartbeat that was sent after this call. Callers who arrive together share it.
    pub(super) async fn beat_shared(self: &Arc<Self>) -> Result<Beat, StoreError> {
        let heartbeats = self.clone();
        let beat = move |_| {
            let heartbeats = heartbeats.clone();
            async move { heartbeats.beat().await }
        };
        self.shared.call((), (), beat).await.unwrap_or_else(|| Err(StoreError::odd_reply()))
    }

    async fn beat(&self) -> Result<Beat, StoreError> {
        let HeartbeatParts { log, proof, lost_writes, subscriptions, report, .. } = &self.parts;
        let horizon = *self.horizon.lock();
        let before = lost_writes.checkpoint();
        let sent = log.now();
        // Twice the time that is needed, so that the counter is seldom extended.
        let keep = 2 * horizon.kept.saturating_duration_since(sent.at) + COUNTER_MARGIN;
        let extend = horizon.counter < horizon.kept.max(sent.at) + COUNTER_MARGIN / 2;
        let heartbeat = Heartbeat {
            namespace: self.namespace.clone(),
            new_counter: fastrand::u64(1..1 << 20),
            keep,
            extend,
        };
        let counts = self.store.heartbeat(heartbeat).await.inspect_err(|error| {
            report.note_no_reply();
            lost_writes.note_failure(error, before);
        })?;
        let beat = Beat {
            sent,
            answered: log.now(),
            counts,
            connects: self.store.connects(),
            is_subscribed: subscriptions.announcements.is_live(),
        };
        lost_writes.note_counts(&beat.counts, before);
        let has_lost_a_message = proof.note_heartbeat(&beat);
        if self.are_worth_sending() {
            report.note(beat.obstacle().or(has_lost_a_message.then_some(NoProof::MessageLost)));
        }

        // A counter that has just been started lasts for `keep` too, but no longer. So the next
        // heartbeat that needs more extends it.
        let is_new = proof.since() == beat.answered.sequence;
        let mut horizon = self.horizon.lock();
        if extend || (is_new && horizon.counter > sent.at + keep) {
            horizon.counter = sent.at + keep;
        }
        Ok(beat)
    }
}

async fn beat_while_needed(weak: Weak<Heartbeats>) {
    while let Some(heartbeats) = weak.upgrade() {
        let sent = Instant::now();
        let ttl = heartbeats.ttl;
        let subscribed = heartbeats.parts.subscriptions.resubscribed.clone();
        let is_answered = heartbeats.beat().await.is_ok();
        // The next heartbeat has to be back before this one's proof runs out.
        let lead = (ttl / 4).max(2 * sent.elapsed());
        if is_answered {
            heartbeats.parts.in_use.touch();
            heartbeats.parts.failovers.check().await;
            heartbeats.parts.failovers.watch(Duration::ZERO);
        }
        drop(heartbeats);
        let soonest = Instant::now() + SHORTEST_PAUSE.max(ttl / 4);
        let next = (sent + ttl.saturating_sub(lead)).max(soonest);
        let has_resubscribed = timeout_at(next, subscribed.notified()).await.is_ok();
        let Some(heartbeats) = weak.upgrade() else { return };
        let mut task = heartbeats.task.lock();
        if !has_resubscribed && heartbeats.horizon.lock().fresh <= Instant::now() {
            return task.stop();
        }
        task.note_round();
    }
}
