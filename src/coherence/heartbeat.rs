//! Sends the heartbeats that [`coherence`](super::coherence) needs.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::copy::EntryCopy;
use super::proof::{Beat, NoProof};
use crate::near::NearCache;
use crate::shared_calls::SharedCalls;
use crate::store::{Heartbeat, StoreError};
use crate::upkeep::Upkeep;

/// With a very short `near_ttl`, heartbeats would cost more than the checks that they save.
const SHORTEST_PAUSE: Duration = Duration::from_millis(25);

/// How long the counter lasts beyond the copies that rely on it.
const COUNTER_MARGIN: Duration = Duration::from_secs(15);

/// The shortest time between two log lines that say why there is no proof.
const LOG_PAUSE: Duration = Duration::from_secs(60);

pub(crate) struct Heartbeats {
    /// Notified when the subscription to the announcements begins.
    pub subscribed: Arc<Notify>,
    task: Mutex<Upkeep>,
    horizon: Mutex<Horizon>,
    shared: SharedCalls<(), (), Result<Beat, StoreError>>,
    /// The last reason that was logged for having no proof, and when.
    logged: Mutex<Option<(NoProof, Instant)>>,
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
    pub(crate) fn new(ttl: Duration) -> Self {
        let now = Instant::now();
        Self {
            subscribed: Arc::default(),
            task: Mutex::new(Upkeep::new(ttl)),
            horizon: Mutex::new(Horizon { fresh: now, kept: now, counter: now }),
            shared: SharedCalls::default(),
            logged: Mutex::default(),
        }
    }
}

impl NearCache {
    pub(super) fn sends_heartbeats(&self) -> bool {
        self.ttl >= 2 * SHORTEST_PAUSE
    }

    /// Keeps the heartbeats going for as long as `copy` is fresh. Without a copy, sends at least one.
    pub(crate) fn keep_beating(self: &Arc<Self>, copy: Option<&EntryCopy>) {
        if !self.sends_heartbeats() {
            return;
        }
        let mut task = self.heartbeats.task.lock();
        if let Some(copy) = copy {
            let lifetime = copy.head().lifetime;
            // A lifetime comes from the store, and junk there must not overflow the clock.
            let end = |age: Duration| {
                copy.age.known_at + age.saturating_sub(copy.age.then).min(self.max_lifetime)
            };
            let mut horizon = self.heartbeats.horizon.lock();
            horizon.fresh = horizon.fresh.max(end(lifetime.fresh));
            horizon.kept = horizon.kept.max(end(lifetime.kept));
        }
        task.keep_running(|| beat_while_needed(Arc::downgrade(self)));
    }

    /// Returns a heartbeat that was sent after this call. Callers who arrive together share it.
    pub(super) async fn beat_shared(self: &Arc<Self>) -> Result<Beat, StoreError> {
        let near = self.clone();
        let beat = move |_| {
            let near = near.clone();
            async move { near.beat().await }
        };
        self.heartbeats
            .shared
            .call((), (), beat)
            .await
            .unwrap_or_else(|| Err(StoreError::odd_reply()))
    }

    async fn beat(&self) -> Result<Beat, StoreError> {
        let horizon = *self.heartbeats.horizon.lock();
        let before = self.checkpoint();
        let sent = self.log.now();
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
            self.counters.set_has_proof(false);
            self.note_failure(error, before);
        })?;
        let beat = Beat {
            sent,
            answered: self.log.now(),
            counts,
            connects: self.store.connects(),
            is_subscribed: self.subscriptions.announcements.is_live(),
        };
        self.note_counts(&beat.counts, before);
        let has_lost_a_message = self.coherence.note_heartbeat(&beat);
        self.report_proof(beat.obstacle().or(has_lost_a_message.then_some(NoProof::MessageLost)));

        // A counter that has just been started lasts for `keep` too, but no longer. So the next
        // heartbeat that needs more extends it.
        let is_new = self.coherence.since() == beat.answered.sequence;
        let mut horizon = self.heartbeats.horizon.lock();
        if extend || (is_new && horizon.counter > sent.at + keep) {
            horizon.counter = sent.at + keep;
        }
        Ok(beat)
    }

    /// Without the proof the load on the store rises a lot, so the operator is told why.
    fn report_proof(&self, obstacle: Option<NoProof>) {
        if !self.sends_heartbeats() {
            return;
        }
        self.counters.set_has_proof(obstacle.is_none());
        let namespace = self.namespace.as_str();
        let mut logged = self.heartbeats.logged.lock();
        // At start-up, the first heartbeat may come before the subscription.
        let obstacle = obstacle.filter(|obstacle| {
            *obstacle != NoProof::NotSubscribed || self.created.elapsed() > 5 * self.ttl
        });
        let Some(obstacle) = obstacle else { return };
        if logged.is_none_or(|(last, at)| last != obstacle || at.elapsed() >= LOG_PAUSE) {
            *logged = Some((obstacle, Instant::now()));
            let cause = obstacle.explanation();
            tracing::warn!(namespace, cause, "near copies are checked in redis one by one");
        }
    }
}

async fn beat_while_needed(near: Weak<NearCache>) {
    while let Some(cache) = near.upgrade() {
        let sent = Instant::now();
        let ttl = cache.ttl;
        let subscribed = cache.heartbeats.subscribed.clone();
        let is_answered = cache.beat().await.is_ok();
        // The next heartbeat has to be back before this one's proof runs out.
        let lead = (ttl / 4).max(2 * sent.elapsed());
        if is_answered {
            cache.touch_entries_in_use();
            cache.check_for_failover().await;
            cache.watch_for_failover(Duration::ZERO);
        }
        drop(cache);
        let soonest = Instant::now() + SHORTEST_PAUSE.max(ttl / 4);
        let next = (sent + ttl.saturating_sub(lead)).max(soonest);
        let has_resubscribed = timeout_at(next, subscribed.notified()).await.is_ok();
        let Some(cache) = near.upgrade() else { return };
        let mut task = cache.heartbeats.task.lock();
        if !has_resubscribed && cache.heartbeats.horizon.lock().fresh <= Instant::now() {
            return task.stop();
        }
        task.note_round();
    }
}
