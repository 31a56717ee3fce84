//! Finds out, on demand, whether this process has heard every invalidation so far.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::copy::EntryCopy;
use super::log::Moment;
use super::proof::Beat;
use super::state::Coherence;
use crate::store::{StoreError, Validity};

/// How long messages that the store has counted are waited for, before they are taken as lost.
const MESSAGE_PATIENCE: Duration = Duration::from_millis(250);

impl Coherence {
    /// Afterwards no copy is served that an earlier invalidation has ended.
    pub(crate) async fn catch_up(&self) -> Result<(), StoreError> {
        let beat = self.beat_and_settle().await?;
        // The proof covers the later copies. The others have to be checked in the store.
        self.floor.fetch_max(self.proof.since().min(beat.answered.sequence), SeqCst);
        Ok(())
    }

    /// After a reconnect, finds out whether the store has lost invalidations. Those are then in the
    /// backlog, so that reads ignore the entries that have come back.
    pub(crate) async fn check_for_lost_writes(&self) {
        if !self.lost_writes.checkpoint().was_checked {
            let _ = self.heartbeats.beat_shared().await;
        }
    }

    async fn beat_and_settle(&self) -> Result<Beat, StoreError> {
        let beat = self.heartbeats.beat_shared().await?;
        let settled = async {
            loop {
                let changed = self.proof.settled.notified();
                if self.proof.is_settled(&beat) {
                    return;
                }
                changed.await;
            }
        };
        let can_be_proven = beat.obstacle().is_none() && self.proof.since() < beat.sent.sequence;
        let patience = if can_be_proven { MESSAGE_PATIENCE } else { Duration::ZERO };
        if timeout(patience, settled).await.is_err() {
            self.proof.give_up_on(&beat);
        }
        Ok(beat)
    }

    /// Whether `copy` is known to have been valid at some time after `moment`. The heartbeats' usual
    /// proof does not show that, since it lags by up to `near_ttl`.
    pub(crate) fn was_valid_after(&self, copy: &EntryCopy, moment: Moment) -> bool {
        copy.validated_at > moment.sequence
            || (self.can_be_proven(copy)
                && self.proof.covers_until(copy.fully_checked_at(), moment.sequence))
    }

    /// Sends a heartbeat if that may show [`was_valid_after`](Self::was_valid_after) for `copy`, and so
    /// for most other copies too. Returns whether it has sent one.
    pub(crate) async fn try_to_prove(&self, copy: &EntryCopy) -> bool {
        let is_worth_it = self.can_be_proven(copy) && copy.fully_checked_at() > self.proof.since();
        if is_worth_it {
            let _ = self.heartbeats.beat_shared().await;
        }
        is_worth_it
    }

    fn can_be_proven(&self, copy: &EntryCopy) -> bool {
        copy.is_provable(Instant::now()) && self.log.since_copy(copy) == Validity::Current
    }
}
