//! Reads an entry from the store, and finds out whether it is valid.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use super::{Age, Content, EntryCopy, FillResult, Freshness, NearCache};
use crate::cache::name::Target;
use crate::store::{Call, Entry, Found, Head, StoreError, Validity, id_of};

/// A fresh copy beyond this size is confirmed by its id, and not downloaded again.
const LARGE: usize = 512;

/// A copy beyond this size is confirmed by its id even when it is stale.
const VERY_LARGE: usize = 16 << 10;

/// What a read found. Every caller who asked before the read was sent may have the copy.
#[derive(Clone, Default)]
pub(crate) struct ReadResult {
    /// The id of whatever is stored under the key, valid or not.
    pub entry_id: Bytes,
    pub copy: Option<Arc<EntryCopy>>,
    /// Whether the store answered.
    pub answered: bool,
}

impl ReadResult {
    /// As if the store had just returned this copy.
    pub(crate) fn of(copy: &Arc<EntryCopy>) -> Self {
        Self { entry_id: copy.content.entry.id(), copy: Some(copy.clone()), answered: true }
    }
}

impl NearCache {
    /// Reads the store, and brings the near cache in line with it.
    pub(crate) async fn read(self: &Arc<Self>, target: &Arc<Target>) -> ReadResult {
        let asked = self.log.now();
        self.keep_beating(None);
        let Ok(mut read) = self.read_store(target).await else {
            return ReadResult { copy: self.offline_copy(target), ..ReadResult::default() };
        };
        // A store that takes no writes does not have what this process has computed since.
        if read.copy.as_ref().is_none_or(|copy| copy.freshness(asked.at) != Freshness::Fresh)
            && let Some(own) = self.offline_copy(target).filter(|own| own.fill == FillResult::Local)
            && !self.is_store_healthy(target, &own.head().tags)
        {
            read.copy = Some(own);
        }
        match &read.copy {
            Some(copy) => self.insert(copy),
            None => self.remove_older(&target.name, asked.sequence),
        }
        read
    }

    /// The store is unavailable, so returns the local copy and trusts it for another `near_ttl`.
    pub(crate) fn offline_copy(&self, target: &Target) -> Option<Arc<EntryCopy>> {
        let held = self.unconfirmed_copy(&target.name)?;
        let heard = self.log.since(held.validated_at, target, &held.head().tags);
        let marked_stale = held.marked_stale || heard == Validity::MarkedStale;
        Some(Arc::new(EntryCopy {
            marked_stale,
            trusted_until: self.offline_trust(),
            ..(*held).clone()
        }))
    }

    /// This is later than now even with the near cache off, so that present waiters get the copy.
    pub(crate) fn offline_trust(&self) -> Instant {
        Instant::now() + self.ttl.max(Duration::from_nanos(1))
    }

    /// Reads the store, and leaves the near cache as it is.
    pub(crate) async fn read_store(&self, target: &Arc<Target>) -> Result<ReadResult, StoreError> {
        // A small copy that has expired has probably been replaced, so asking for the
        // id first would only add a round trip.
        let held = self.unconfirmed_copy(&target.name);
        let id_only = held.as_ref().is_some_and(|held| {
            let len = held.content.entry.encoded.len();
            len > LARGE && (len > VERY_LARGE || held.freshness(Instant::now()) == Freshness::Fresh)
        });
        let held = held.map(|held| held.content.clone());
        let (had_backlog, before) = (self.backlog.len() > 0, self.checkpoint());
        let sent = self.log.now();

        let read =
            |id_only| self.store.send::<Found>(Call::Read { key: target.key.clone(), id_only });
        let mut found = read(id_only).await?;
        let held = held.filter(|held| held.entry.has_id(&found.stored));
        if id_only && held.is_none() && !found.stored.is_empty() {
            found = read(false).await?;
        }
        let found_generation = found.generation.map(|it| (self.note_generation(it, sent), sent.at));
        let mut read = ReadResult { entry_id: id_of(&found.stored), copy: None, answered: true };
        let Some(content) =
            held.or_else(|| Entry::decode(found.stored).map(|it| Content::new(it, None)))
        else {
            return Ok(read);
        };

        let head = &content.entry.head;
        // The entry may be on a live shard, and its tags or the generation on a dead one. The near
        // copy then stands in, unless this entry shows that the copy was replaced.
        let unchecked = |read| {
            let is_current = |held: &Arc<EntryCopy>| {
                held.fill == FillResult::Local || Arc::ptr_eq(&held.content, &content)
            };
            Ok(ReadResult { copy: self.offline_copy(target).filter(is_current), ..read })
        };
        let generation = match found_generation {
            None => self.generation(self.ttl / 4).await,
            found => found,
        };
        let Some((generation, checked_at)) = generation else { return unchecked(read) };
        let mut validity = match found.epoch.starts_with(&generation) {
            true => head.validity(&found.epoch),
            false => Validity::Invalidated,
        };
        if validity != Validity::Invalidated {
            let Ok(checked) = self.check_dependencies(target, head, Duration::ZERO).await else {
                return unchecked(read);
            };
            validity = validity.max(checked);
        }
        self.check_for_lost_writes().await;
        validity = validity.max(self.backlog.validity(target, &head.tags));
        // A replay may have overtaken this read, and has then left the backlog by now.
        if had_backlog || !self.is_unchanged_since(before) {
            validity = validity.max(self.log.since(sent.sequence, target, &head.tags));
        }
        let age = found.left.map_or(Duration::ZERO, |left| head.lifetime.kept.saturating_sub(left));
        read.copy = (validity != Validity::Invalidated).then(|| {
            Arc::new(EntryCopy {
                target: target.clone(),
                content: content.clone(),
                fill: FillResult::Confirmed,
                validated_at: sent.sequence,
                trusted_until: sent.at.min(checked_at) + self.ttl,
                age: Age::new(sent.at, age, head),
                marked_stale: validity == Validity::MarkedStale,
            })
        });
        Ok(read)
    }

    /// Asks the store about what an entry depends on beside its own epoch: its tags, and the epoch
    /// of its canonical URL. Their records are made to last for `keep`.
    pub(crate) async fn check_dependencies(
        &self,
        target: &Target,
        head: &Head,
        keep: Duration,
    ) -> Result<Validity, StoreError> {
        let mut validity = Validity::Current;
        if let Some(key) = target.canonical() {
            validity = head.canonical_validity(
                &self
                    .store
                    .send::<Bytes>(Call::Epoch { key, keep, generation: Bytes::new() })
                    .await?,
            );
        }
        if !head.tags.is_empty() {
            let (namespace, tags) = (target.key.namespace.clone(), head.tags.clone());
            let check = Call::CheckTags { namespace, position: head.tag_position, tags, keep };
            validity = validity.max(self.store.send(check).await?);
        }
        Ok(validity)
    }
}
