//! The near cache: this process's copies of entries. [`coherence`](crate::coherence) says which are valid.

mod copies;
mod hot_keys;

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::time::Instant;

use self::copies::Copies;
pub(crate) use self::hot_keys::NearHit;
use crate::coherence::{Coherence, CopyStatus, EntryCopy, Moment, Trust};
use crate::config::Config;
use crate::error::Error;
use crate::store::Target;
use crate::upkeep::{SWEEP_PAUSE, Upkeep};

pub(crate) struct NearCache {
    copies: Copies,
    coherence: Arc<Coherence>,
    sweeper: Mutex<Upkeep>,
}

impl NearCache {
    pub(crate) fn new(config: &Config, coherence: &Arc<Coherence>) -> Result<Arc<Self>, Error> {
        Ok(Arc::new(Self {
            copies: Copies::new(config)?,
            coherence: coherence.clone(),
            sweeper: Mutex::new(Upkeep::new(SWEEP_PAUSE)),
        }))
    }

    /// Returns the copy if a caller who arrives now may have it without asking the store.
    pub(crate) fn valid_copy(&self, name: &[u8], now: Instant) -> Option<Arc<EntryCopy>> {
        self.copies
            .get(name)
            .filter(|copy| self.coherence.trust(copy, Moment::latest(now)) == Trust::Valid)
    }

    /// Like [`valid_copy`](Self::valid_copy), for a caller who only answers from the copy.
    #[inline]
    pub(crate) fn valid_hit(&self, name: &[u8], now: Instant) -> Option<NearHit> {
        let hit = self.copies.hit(name, now)?;
        (self.coherence.trust(&hit, Moment::latest(now)) == Trust::Valid).then_some(hit)
    }

    /// Returns the copy, valid or not.
    pub(crate) fn any_copy(&self, name: &[u8]) -> Option<Arc<EntryCopy>> {
        self.copies.peek(name)
    }

    /// Returns the copy unless it is known to be invalidated.
    pub(crate) fn unconfirmed_copy(&self, name: &[u8]) -> Option<Arc<EntryCopy>> {
        self.copies.get(name).filter(|copy| !self.coherence.is_invalidated(copy))
    }

    /// The near copy, as [`while_offline`](Coherence::while_offline) returns it.
    pub(crate) fn offline_copy(&self, target: &Target) -> Option<Arc<EntryCopy>> {
        self.coherence.while_offline(&*self.unconfirmed_copy(&target.name)?)
    }

    /// Keeps the copy. A slow reply may bring one that is older than the copy held, which then stays.
    pub(crate) fn insert(self: &Arc<Self>, copy: &Arc<EntryCopy>) {
        let held = self.copies.peek(&copy.target.name);
        let is_older = held.is_some_and(|held| held.validated_at > copy.validated_at);
        if copy.status == CopyStatus::Local || !is_older {
            self.copies.insert(copy);
            self.sweeper.lock().keep_running(|| sweep(Arc::downgrade(self)));
            self.coherence.heartbeats.keep_beating(Some(copy));
        }
    }

    /// Counts a value that was decoded from the copy against the near cache's size.
    pub(crate) fn reweigh(&self, copy: &EntryCopy) {
        let held = self.copies.peek(&copy.target.name);
        if let Some(held) = held.filter(|held| held.is_same_fill(copy)) {
            self.copies.reweigh(&held);
        }
    }

    pub(crate) fn remove_older(&self, name: &[u8], sequence: u64) {
        self.copies.remove_if(name, |held| held.validated_at < sequence);
    }

    #[cfg(test)]
    pub(crate) fn len(&self) -> usize {
        self.copies.len()
    }
}

/// Frees the memory of expired copies, and ends when none is left.
async fn sweep(near: Weak<NearCache>) {
    loop {
        tokio::time::sleep(SWEEP_PAUSE).await;
        let Some(near) = near.upgrade() else { return };
        near.sweeper.lock().note_round();
        let now = Instant::now();
        near.copies.retain(|copy| copy.age(now) < copy.head().lifetime.kept);
        if near.copies.is_empty() {
            return;
        }
    }
}
