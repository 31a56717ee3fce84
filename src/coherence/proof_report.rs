//! Without the proof the load on the store rises a lot, so the operator is told why it is missing.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::proof::NoProof;
use crate::stats::Counters;

/// The shortest time between two log lines with the same cause.
const LOG_PAUSE: Duration = Duration::from_secs(60);

pub(super) struct ProofReport {
    counters: Arc<Counters>,
    /// At start-up, the first heartbeats may come before the subscription.
    subscription_due: Instant,
    /// The last cause that was logged, and when.
    logged: Mutex<Option<(NoProof, Instant)>>,
}

impl ProofReport {
    pub(super) fn new(counters: &Arc<Counters>, near_ttl: Duration) -> Self {
        Self {
            counters: counters.clone(),
            subscription_due: Instant::now() + 5 * near_ttl,
            logged: Mutex::default(),
        }
    }

    /// The store logs why it did not answer.
    pub(super) fn note_no_reply(&self) {
        self.counters.set_has_proof(false);
    }

    pub(super) fn note(&self, obstacle: Option<NoProof>) {
        self.counters.set_has_proof(obstacle.is_none());
        let Some(obstacle) = obstacle else { return };
        let now = Instant::now();
        if obstacle == NoProof::NotSubscribed && now <= self.subscription_due {
            return;
        }
        let mut logged = self.logged.lock();
        if logged.is_none_or(|(last, at)| last != obstacle || now >= at + LOG_PAUSE) {
            *logged = Some((obstacle, now));
            let namespace = self.counters.namespace();
            let cause = obstacle.explanation();
            tracing::warn!(namespace, cause, "near copies are checked in redis one by one");
        }
    }
}
