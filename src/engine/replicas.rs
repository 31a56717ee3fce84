//! Whether a compute may have read a replica that lacked a write.

use std::time::Duration;

use tokio::time::Instant;

use super::parts::Parts;
use crate::store::{Head, Target};

/// How much later than this process a writer may find that a server is back.
const RECONNECT_TIME: Duration = Duration::from_secs(2);

/// Who relies on the compute's result.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sharing {
    Fleet,
    Process,
}

impl Parts {
    /// With `replica_lag`, returns when the replicas will have the last write to this entry, if a
    /// compute `began` before that.
    pub(super) async fn replicas_caught_up(
        &self,
        target: &Target,
        head: &Head,
        began: Instant,
        sharing: Sharing,
    ) -> Option<Instant> {
        let Self { store, namespace, config, coherence, .. } = self;
        let lag = config.replica_lag?;
        let written = match store.last_write(namespace.clone(), target.covered_by(head)).await {
            Ok(age) => age.and_then(|age| Instant::now().checked_sub(age)),
            // What other processes rely on must not rest on a guess.
            Err(_) if sharing == Sharing::Fleet => Some(began),
            Err(_) => coherence.log.latest_time_if_covering(target, head),
        };
        // The record lacks the writes from while its server was away.
        let missed =
            coherence.failovers.last_recovery().map(|back| began.min(back + RECONNECT_TIME));
        let mut ends = written.into_iter().chain(missed).map(|written| written + lag);
        ends.find(|caught_up| began < *caught_up)
    }
}
