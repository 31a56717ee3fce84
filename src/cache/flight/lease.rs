//! The lease on one key: how it is taken, renewed and released.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{OptionFuture, join};
use tokio::time::Instant;
use tokio_util::task::{AbortOnDropHandle, task_tracker::TaskTrackerToken};

use super::Flights;
use crate::cache::name::Target;
use crate::lock::LeaseExpiry;
use crate::store::{
    Acquire, AcquireMode, AcquireReply, Call, Finish, Head, Key, ReleaseGuard, StoreError,
    TagPosition, Token,
};

pub(super) struct Lease {
    pub token: Token,
    pub release: ReleaseGuard,
    _tracked: TaskTrackerToken,
}

/// Where the store's invalidations stood before a compute began. The entry carries this, so any
/// later invalidation shows.
#[derive(Clone, Default)]
pub(super) struct Baseline {
    pub epoch: Bytes,
    /// Without it, a value with tags cannot be stored.
    pub tags: Option<TagPosition>,
    /// The epoch of the canonical URL, if the target has one.
    pub canonical_epoch: Option<Bytes>,
    /// Otherwise the epoch may be from before a clear, and no value can be stored.
    pub knows_generation: bool,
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
pub(super) enum Attempt {
    Won(Lease, Baseline),
    NotWon(AcquireReply),
}

impl Baseline {
    /// Whether it has all that such an entry depends on.
    pub(super) fn covers(&self, target: &Target, head: &Head) -> bool {
        self.knows_generation
            && (head.tags.is_empty() || self.tags.is_some())
            && (target.canonical().is_none() || self.canonical_epoch.is_some())
    }
}

impl Flights {
    pub(super) async fn try_lease(
        &self,
        target: &Target,
        mode: AcquireMode,
        seen: Seen,
        compute_timeout: Duration,
    ) -> Result<Attempt, StoreError> {
        let Self { store, limits, .. } = self;
        let (key, length) = (&target.key, limits.lease);
        let horizon = limits.longest_hold(compute_timeout) + length;
        // Each attempt has a new token, because of this race:
        // 1. An attempt gets no reply, so its release is sent in the background.
        // 2. The next attempt wins the lease.
        // 3. The release arrives, and with the same token it would free that lease.
        let token = Token::of_this_process();
        // A read has usually just told the generation. `set` reads nothing, and must not guess.
        let max_age = if mode == AcquireMode::Force { Duration::ZERO } else { Duration::MAX };
        let generation = self.near.generation(max_age).await.map(|(generation, _)| generation);
        let knows_generation = generation.is_some();
        let acquire = store.send(Call::Acquire(Acquire {
            key: key.clone(),
            token,
            mode,
            seen_entry: seen.entry_id,
            seen_outcome: seen.outcome,
            lease: length,
            horizon,
            generation: generation.unwrap_or_default(),
        }));
        let (tracked, sent) = (self.shutdown.holds.token(), Instant::now());
        let mut release = store.release_guard(Call::Finish(Finish::release(key.clone(), token)));

        // One server gives the tag position with the lease. On a cluster it is on another shard, so
        // when a win is likely, it is asked for in the same round trip.
        let tag_position =
            || store.send(Call::TagPosition { namespace: key.namespace.clone(), keep: horizon });
        let asks_early = mode != AcquireMode::Check && !seen.holder && !store.is_one_server();
        let (reply, early_tags) =
            join(acquire, OptionFuture::from(asks_early.then(tag_position))).await;
        let (epoch, tags) =
            match reply.inspect_err(|error| release.disarm_unless_in_doubt(error))? {
                AcquireReply::Won { epoch, tags } => (epoch, tags),
                other => {
                    release.disarm();
                    return Ok(Attempt::NotWon(other));
                }
            };
        let (renewer, lease_key, owner) = (store.clone(), key.lease(), token.with_epoch(&epoch));
        let renewal = AbortOnDropHandle::new(tokio::spawn(async move {
            let renew =
                |length| Call::Renew { key: lease_key.clone(), owner: owner.clone(), length };
            LeaseExpiry::left_to_store().keep_renewing(&renewer, sent, length, None, renew).await;
        }));
        let tags = match tags.map(Ok).or(early_tags) {
            Some(tags) => tags.ok(),
            None => tag_position().await.ok(),
        };
        let canonical_epoch = self.epoch(target.canonical(), horizon).await;

        release.keep_renewal(renewal);
        let lease = Lease { token, release, _tracked: tracked };
        Ok(Attempt::Won(lease, Baseline { epoch, tags, canonical_epoch, knows_generation }))
    }

    /// The baseline of a compute that runs without the lease.
    pub(super) async fn baseline(
        &self,
        target: &Target,
        compute_timeout: Duration,
    ) -> Option<Baseline> {
        let (key, keep) =
            (&target.key, self.limits.longest_hold(compute_timeout) + self.limits.lease);
        let tags = self.store.send(Call::TagPosition { namespace: key.namespace.clone(), keep });
        let (epoch, tags, canonical_epoch) = tokio::join!(
            self.epoch(Some(key.clone()), keep),
            tags,
            self.epoch(target.canonical(), keep)
        );
        Some(Baseline { epoch: epoch?, tags: tags.ok(), canonical_epoch, knows_generation: true })
    }

    async fn epoch(&self, key: Option<Key>, keep: Duration) -> Option<Bytes> {
        let (key, (generation, _)) = (key?, self.near.generation(Duration::MAX).await?);
        self.store.send(Call::Epoch { key, keep, generation }).await.ok()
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
    use crate::cache::Name;
    use crate::{Cache, Store};

    #[tokio::test(start_paused = true)]
    async fn the_late_release_of_an_attempt_does_not_free_the_lease_of_the_next() {
        let engine = Cache::new(&Store::memory(), "test").unwrap().engine;
        let (target, length) =
            (Name::of_value("key").target(&engine.namespace), engine.limits.lease);
        let attempt = async || {
            engine
                .flights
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
