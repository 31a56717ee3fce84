//! Finds out, on demand, whether this process has heard every invalidation so far.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::copy::EntryCopy;
use super::log::Moment;
use super::proof::Beat;
use crate::near::NearCache;
use crate::store::{StoreError, Validity};

/// How long messages that the store has counted are waited for, before they are taken as lost.
const MESSAGE_PATIENCE: Duration = Duration::from_millis(250);

impl NearCache {
    /// Afterwards no copy is served that an earlier invalidation has ended.
    pub(crate) async fn catch_up(self: &Arc<Self>) -> Result<(), StoreError> {
        let beat = self.beat_and_settle().await?;
        // The proof covers the later copies. The others have to be checked in the store.
        self.floor.fetch_max(self.coherence.since().min(beat.answered.sequence), SeqCst);
        Ok(())
    }

    async fn beat_and_settle(self: &Arc<Self>) -> Result<Beat, StoreError> {
        let beat = self.beat_shared().await?;
        let settled = async {
            loop {
                let changed = self.coherence.settled.notified();
                if self.coherence.is_settled(&beat) {
                    return;
                }
                changed.await;
            }
        };
        let can_be_proven =
            beat.obstacle().is_none() && self.coherence.since() < beat.sent.sequence;
        let patience = if can_be_proven { MESSAGE_PATIENCE } else { Duration::ZERO };
        if timeout(patience, settled).await.is_err() {
            self.coherence.give_up_on(&beat);
        }
        Ok(beat)
    }

    /// Whether `copy` is known to have been valid at some time after `moment`. The heartbeats' usual
    /// proof does not show that, since it lags by up to `near_ttl`.
    pub(crate) fn was_valid_after(&self, copy: &EntryCopy, moment: Moment) -> bool {
        copy.validated_at > moment.sequence
            || (self.can_be_proven(copy)
                && self.coherence.covers_until(copy.fully_checked_at(), moment.sequence))
    }

    /// Sends a heartbeat if that may show [`was_valid_after`](Self::was_valid_after) for `copy`, and so
    /// for most other copies too. Returns whether it has sent one.
    pub(crate) async fn try_to_prove(self: &Arc<Self>, copy: &EntryCopy) -> bool {
        let is_worth_it =
            self.can_be_proven(copy) && copy.fully_checked_at() > self.coherence.since();
        if is_worth_it {
            let _ = self.beat_shared().await;
        }
        is_worth_it
    }

    fn can_be_proven(&self, copy: &EntryCopy) -> bool {
        copy.is_provable(Instant::now()) && self.log.since_copy(copy) == Validity::Current
    }
}
