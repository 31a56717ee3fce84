//! The lease on one key: how it is taken, renewed and released.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{OptionFuture, join};
use tokio::time::Instant;
use tokio_util::task::{AbortOnDropHandle, task_tracker::TaskTrackerToken};

use crate::engine::parts::Parts;
use crate::lock::LeaseExpiry;
use crate::store::{
    Acquire, AcquireMode, AcquireReply, Call, Epoch, Generation, GenerationId, Head, Key,
    ReleaseGuard, StoreError, TagPosition, Target, Token,
};

pub(crate) struct Lease {
    pub token: Token,
    pub release: ReleaseGuard,
    _tracked: TaskTrackerToken,
}

/// Where the store's invalidations stood before a compute began. The entry carries this, so any
/// later invalidation shows.
#[derive(Clone, Default)]
pub(crate) struct Baseline {
    pub epoch: Bytes,
    /// Without it, a value with tags cannot be stored.
    pub tags: Option<TagPosition>,
    /// The epoch of the canonical URL, if the target has one.
    pub canonical_epoch: Option<Bytes>,
    /// Without it the epoch may be from before a clear, and no value can be stored.
    pub generation: Option<GenerationId>,
}

/// What a flight already knows, so that the store reports only what is new.
#[derive(Clone, Default)]
pub(super) struct Seen {
    pub entry_id: Bytes,
    pub outcome: Bytes,
    /// Whether another process held the lease.
    pub holder: bool,
}

/// What came of asking for the lease.
#[expect(clippy::large_enum_variant, reason = "it is taken apart at once, and mostly won")]
pub(super) enum Attempt {
    Won(Lease, Baseline),
    NotWon(AcquireReply),
}

impl Baseline {
    /// Whether it has all that such an entry depends on.
    pub(super) fn covers(&self, target: &Target, head: &Head) -> bool {
        self.generation.is_some()
            && (head.tags.is_empty() || self.tags.is_some())
            && (target.canonical().is_none() || self.canonical_epoch.is_some())
    }
}

impl Parts {
    pub(super) async fn try_lease(
        &self,
        target: &Target,
        mode: AcquireMode,
        seen: Seen,
        compute_timeout: Duration,
    ) -> Result<Attempt, StoreError> {
        let horizon = self.config.horizon(compute_timeout);
        let mut call = Acquire {
            key: target.key.clone(),
            // Each attempt has a new token, because of this race:
            // 1. An attempt gets no reply, so its release is sent in the background.
            // 2. The next attempt wins the lease.
            // 3. The release arrives, and with the same token it would free that lease.
            token: Token::of_this_process(),
            mode,
            seen_entry: seen.entry_id,
            seen_outcome: seen.outcome,
            lease: self.config.lease,
            horizon,
            generation: Generation::default(),
            // `set` reads nothing first, and must not guess.
            is_generation_confirmed: mode == AcquireMode::Force,
            keep_generation: self.coherence.generations.extension_for(horizon),
        };
        let is_win_likely = mode != AcquireMode::Check && !seen.holder;
        loop {
            // One server reads the generation itself. On a cluster it is on another shard.
            if !self.store.is_one_server() {
                let max_age =
                    if call.is_generation_confirmed { Duration::ZERO } else { Duration::MAX };
                let known = self.coherence.generations.get(max_age, horizon).await;
                call.generation = known.map(|known| known.generation).unwrap_or_default();
            }
            match self.acquire(target, &call, is_win_likely).await? {
                Attempt::NotWon(AcquireReply::OtherGeneration) if !call.is_generation_confirmed => {
                    call.is_generation_confirmed = true;
                }
                attempt => return Ok(attempt),
            }
        }
    }

    async fn acquire(
        &self,
        target: &Target,
        call: &Acquire,
        is_win_likely: bool,
    ) -> Result<Attempt, StoreError> {
        let Acquire { key, token, horizon, .. } = call;
        let tracked = self.shutdown.holds.token();
        let sent = self.coherence.log.now();
        let mut release =
            self.store.release_guard(Call::Release { key: key.clone(), token: *token });

        // One server gives the tag position with the lease. On a cluster it is on another shard, so
        // when a win is likely, it is asked for in the same round trip.
        let asks_early = is_win_likely && !self.store.is_one_server();
        let early_tags = OptionFuture::from(asks_early.then(|| self.tag_position(*horizon)));
        let (reply, early_tags) = join(self.store.acquire(call.clone()), early_tags).await;
        let reply = reply.inspect_err(|error| release.disarm_unless_in_doubt(error))?;
        let AcquireReply::Won { epoch, tags, generation } = reply else {
            release.disarm();
            return Ok(Attempt::NotWon(reply));
        };
        release.keep_renewal(self.keep_renewing(key, token.with_epoch(&epoch), sent.at));

        let tags = match tags.map(Some).or(early_tags) {
            Some(tags) => tags,
            None => self.tag_position(*horizon).await,
        };
        let generation = match generation {
            Some(told) => {
                self.coherence.generations.note(told, sent, call.keep_generation).generation.id()
            }
            None if call.generation.exists() => call.generation.id(),
            None => self.generation(Duration::ZERO, *horizon).await.and_then(|told| told.id()),
        };
        let canonical_epoch = self.canonical_epoch(target, *horizon).await;
        let lease = Lease { token: *token, release, _tracked: tracked };
        Ok(Attempt::Won(lease, Baseline { epoch, tags, canonical_epoch, generation }))
    }

    fn keep_renewing(&self, key: &Key, owner: Bytes, taken: Instant) -> AbortOnDropHandle<()> {
        let store = self.store.clone();
        let lease = key.lease();
        let length = self.config.lease;
        AbortOnDropHandle::new(tokio::spawn(async move {
            let renew = |length| Call::Renew { key: lease.clone(), owner: owner.clone(), length };
            LeaseExpiry::left_to_store().keep_renewing(&store, taken, length, None, renew).await;
        }))
    }

    /// The baseline of a compute that runs without the lease.
    pub(super) async fn baseline(
        &self,
        target: &Target,
        compute_timeout: Duration,
    ) -> Option<Baseline> {
        let keep = self.config.horizon(compute_timeout);
        let generation = self.generation(Duration::MAX, keep).await?.id();
        let (epoch, tags, canonical_epoch) = tokio::join!(
            self.epoch(&target.key, keep),
            self.tag_position(keep),
            self.canonical_epoch(target, keep)
        );
        Some(Baseline { epoch: epoch?, tags, canonical_epoch, generation })
    }

    async fn generation(&self, max_age: Duration, keep: Duration) -> Option<Generation> {
        Some(self.coherence.generations.get(max_age, keep).await?.generation)
    }

    async fn tag_position(&self, keep: Duration) -> Option<TagPosition> {
        self.store.tag_position(self.namespace.clone(), keep).await.ok()
    }

    async fn canonical_epoch(&self, target: &Target, keep: Duration) -> Option<Bytes> {
        self.epoch(&target.canonical()?, keep).await
    }

    /// Returns the resource's epoch, and starts one if there is none.
    pub(crate) async fn epoch(&self, key: &Key, keep: Duration) -> Option<Bytes> {
        let generation = self.generation(Duration::MAX, Duration::ZERO).await?.epoch_prefix();
        let Epoch(epoch) = self.store.keep_epoch(key.clone(), keep, generation).await.ok()?;
        Some(epoch)
    }
}

impl Lease {
    pub(super) async fn release(self) {
        let _ = self.release.run().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Name;
    use crate::{Cache, Store};

    #[tokio::test(start_paused = true)]
    async fn the_late_release_of_an_attempt_does_not_free_the_lease_of_the_next() {
        let engine = Cache::new(&Store::memory(), "test").unwrap().engine;
        let target = Name::of_value("key").target(&engine.namespace);
        let length = engine.config.lease;
        let attempt = async || {
            engine
                .parts
                .try_lease(&target, AcquireMode::Take, Seen::default(), length)
                .await
                .unwrap()
        };

        let Attempt::Won(Lease { mut release, .. }, _) = attempt().await else { panic!("not won") };
        release.keep_renewal(AbortOnDropHandle::new(tokio::spawn(async {})));
        tokio::time::advance(length * 2).await;
        let second = attempt().await;
        assert!(matches!(second, Attempt::Won(..)));
        release.run().await.unwrap();
        assert!(matches!(attempt().await, Attempt::NotWon(AcquireReply::Busy { .. })));
    }
}
