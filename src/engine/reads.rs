//! Reads an entry from the store, and finds out whether it is valid.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{join, try_join};
use tokio::time::Instant;

use crate::coherence::{Age, Coherence, Content, CopyStatus, EntryCopy, Freshness, Known, Trusted};
use crate::near::NearCache;
use crate::shared_calls::SharedCalls;
use crate::store::{
    Dependency, Digest, Entry, Extent, Found, Generation, Head, Invalidation, Namespace, Store,
    StoreError, Target, Validity, id_of,
};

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
    /// The stored entry, if an invalidation has ended it.
    pub invalid: Option<Arc<Content>>,
    /// The resource's epoch, or nothing if it has none.
    pub epoch: Bytes,
    /// Whether the store answered.
    pub answered: bool,
}

impl ReadResult {
    /// As if the store had just returned this copy.
    pub(crate) fn of(copy: &Arc<EntryCopy>) -> Self {
        let entry_id = copy.content.entry.id();
        Self {
            entry_id,
            copy: Some(copy.clone()),
            invalid: None,
            epoch: copy.head().epoch.clone(),
            answered: true,
        }
    }
}

pub(crate) struct Reader {
    store: Store,
    namespace: Namespace,
    near: Arc<NearCache>,
    coherence: Arc<Coherence>,
    shared: SharedCalls<Digest, (), ReadResult>,
}

impl Reader {
    pub(super) fn new(
        store: &Store,
        namespace: &Namespace,
        near: &Arc<NearCache>,
        coherence: &Arc<Coherence>,
    ) -> Arc<Self> {
        Arc::new(Self {
            store: store.clone(),
            namespace: namespace.clone(),
            near: near.clone(),
            coherence: coherence.clone(),
            shared: SharedCalls::default(),
        })
    }

    #[cfg(test)]
    pub(crate) fn len(&self) -> usize {
        self.shared.len()
    }

    /// Like [`read`](Self::read), but callers who arrive together share one read.
    pub(crate) async fn read_shared(self: &Arc<Self>, target: &Arc<Target>) -> ReadResult {
        let reader = self.clone();
        let variant = target.key.variant;
        let target = target.clone();
        let read = move |_| {
            let reader = reader.clone();
            let target = target.clone();
            async move { reader.read(&target).await }
        };
        self.shared.call(variant, (), read).await.unwrap_or_default()
    }

    /// Reads the store, and brings the near cache in line with it.
    pub(crate) async fn read(&self, target: &Arc<Target>) -> ReadResult {
        let asked = self.coherence.log.now();
        self.coherence.heartbeats.keep_beating(None);
        let Ok(mut read) = self.read_store(target).await else {
            return ReadResult { copy: self.near.offline_copy(target), ..ReadResult::default() };
        };
        // A store that takes no writes does not have what this process has computed since.
        if read.copy.as_ref().is_none_or(|copy| copy.freshness(asked.at) != Freshness::Fresh)
            && let Some(own) =
                self.near.offline_copy(target).filter(|own| own.status == CopyStatus::Local)
            && !self.coherence.is_store_healthy(target, &own.head().tags)
        {
            read.copy = Some(own);
        }
        match &read.copy {
            Some(copy) => self.near.insert(copy),
            None => self.near.remove_older(&target.name, asked.sequence),
        }
        read
    }

    /// Reads the store, and leaves the near cache as it is.
    pub(crate) async fn read_store(&self, target: &Arc<Target>) -> Result<ReadResult, StoreError> {
        let Coherence { log, backlog, generations, failovers, lost_writes, ttl, .. } =
            &*self.coherence;
        let had_backlog = backlog.len() > 0;
        let before = lost_writes.checkpoint();
        let sent = log.now();
        let Fetched { found, entry_id, content } = if failovers.needs_check() {
            Box::pin(join(self.fetch(target), failovers.check())).await.0?
        } else {
            self.fetch(target).await?
        };
        let mut generation =
            found.generation.map(|value| generations.note(Generation(value), sent, Duration::ZERO));
        let mut read = ReadResult {
            entry_id,
            copy: None,
            invalid: None,
            epoch: found.epoch.clone(),
            answered: true,
        };
        let Some(content) = content else { return Ok(read) };

        let head = &content.entry.head;
        if generation.is_none() {
            generation = self.generation_for(head).await;
        }
        let checked = match &generation {
            Some(known) if !known.generation.admits(head) => Some(Validity::Invalidated),
            Some(_) => match head.validity(&found.epoch) {
                Validity::Invalidated => Some(Validity::Invalidated),
                own => self
                    .check_tags_and_dependencies(target, head, Duration::ZERO)
                    .await
                    .ok()
                    .map(|others| own.max(others)),
            },
            None => None,
        };
        let (Some(mut validity), Some(generation)) = (checked, generation) else {
            // The entry is on a live shard, and something that it depends on is on a dead one. The
            // near copy then stands in, unless this entry shows that the copy was replaced.
            let is_current = |held: &Arc<EntryCopy>| {
                held.status == CopyStatus::Local || Arc::ptr_eq(&held.content, &content)
            };
            read.copy = self.near.offline_copy(target).filter(is_current);
            return Ok(read);
        };
        self.coherence.check_for_lost_writes().await;
        failovers.check().await;
        validity = validity.max(backlog.validity(target, head));
        // A replay may have overtaken this read, and has then left the backlog by now.
        if had_backlog || !lost_writes.is_unchanged_since(before) {
            validity = validity.max(log.since(sent.sequence, target, Some(head)));
        }
        if validity == Validity::Invalidated {
            read.invalid = Some(content);
            return Ok(read);
        }
        // The copy is only as recent as the generation that it was checked against.
        let validated =
            if generation.asked.sequence < sent.sequence { generation.asked } else { sent };
        let age = found.left.map_or(Duration::ZERO, |left| head.lifetime.kept.saturating_sub(left));
        let mut copy = EntryCopy {
            target: target.clone(),
            content: content.clone(),
            status: CopyStatus::Confirmed,
            validated_at: sent.sequence,
            generation_read_at: generation.asked.sequence,
            had_no_lease: false,
            trusted: Trusted::Until(validated.at + *ttl),
            age: Age::new(sent.at, age, head),
            marked_stale: validity == Validity::MarkedStale,
            checked_through: Default::default(),
        };
        // An entry may be older than this machine's clock, and is then older than any failover.
        let filled = sent.at.checked_sub(age);
        if let Some(failover) = failovers.first_after(filled) {
            copy.doubt(failover);
        }
        // The generation's shard has not answered, and may have taken a clear.
        if validated.at + *ttl < sent.at {
            copy.doubt(validated.at.max(filled.unwrap_or(validated.at)));
        }
        failovers.watch(head.lifetime.kept.saturating_sub(age));
        read.copy = Some(Arc::new(copy));
        Ok(read)
    }

    /// Downloads the entry, unless the near cache has that very fill.
    async fn fetch(&self, target: &Target) -> Result<Fetched, StoreError> {
        // A small copy that has expired has probably been replaced, so asking for the id first would
        // only add a round trip.
        let held = self.near.unconfirmed_copy(&target.name);
        let id_only = held.as_ref().is_some_and(|held| {
            let len = held.content.entry.encoded.len();
            len > LARGE && (len > VERY_LARGE || held.freshness(Instant::now()) == Freshness::Fresh)
        });
        let extent = if id_only { Extent::Id } else { Extent::Whole };
        let mut found = self.store.read(target.key.clone(), extent).await?;
        let held = held.map(|held| held.content.clone());
        let held = held.filter(|held| held.entry.has_id(&found.stored));
        if id_only && held.is_none() && !found.stored.is_empty() {
            found = self.store.read(target.key.clone(), Extent::Whole).await?;
        }
        let entry_id = id_of(&found.stored);
        let stored = std::mem::take(&mut found.stored);
        let content = held.or_else(|| Some(Content::new(Entry::decode(stored)?, None)));
        Ok(Fetched { found, entry_id, content })
    }

    /// On a cluster the generation is on another shard, so one that was read lately will do. It must
    /// not have missed a clear that this process is to know of, and must not condemn the entry.
    async fn generation_for(&self, head: &Head) -> Option<Known> {
        let known = self.coherence.generations.get(self.coherence.ttl / 4, Duration::ZERO).await?;
        let is_recent = !self.coherence.may_have_missed_any_since(known.asked);
        if (is_recent && known.generation.admits(head)) || self.coherence.ttl.is_zero() {
            return Some(known);
        }
        self.coherence.generations.get(Duration::ZERO, Duration::ZERO).await
    }

    /// Asks the store about what an entry depends on beside its own epoch: its tags, the epoch of its
    /// canonical URL, and the epochs of what it was built from. Their records are made to last for `keep`.
    pub(crate) async fn check_tags_and_dependencies(
        &self,
        target: &Target,
        head: &Head,
        keep: Duration,
    ) -> Result<Validity, StoreError> {
        let dependencies: Vec<_> = target.dependencies(head).collect();
        if dependencies.is_empty() && head.tags.is_empty() {
            return Ok(Validity::Current);
        }
        let both =
            try_join(self.check_each_epoch(&dependencies, keep), self.check_tags(head, keep));
        let (of_epochs, of_tags) = Box::pin(both).await?;
        Ok(of_epochs.into_iter().fold(of_tags, Validity::max))
    }

    /// An epoch that Redis evicts ends with no message. Unless the near copies under it go too, every
    /// compute that reads them would be voided.
    pub(crate) async fn forget_ended_dependencies(&self, head: &Head) {
        let Ok(each) = self.check_each_epoch(&head.dependencies, Duration::ZERO).await else {
            return;
        };
        for (dependency, validity) in head.dependencies.iter().zip(each) {
            if validity == Validity::Invalidated {
                self.coherence.log.record(Invalidation::Resource(dependency.resource));
            }
        }
    }

    pub(super) async fn check_each_epoch(
        &self,
        all: &[Dependency],
        keep: Duration,
    ) -> Result<Vec<Validity>, StoreError> {
        if all.is_empty() {
            return Ok(Vec::new());
        }
        let resources = all.iter().map(|dependency| dependency.resource).collect();
        let epochs = self.store.epochs(self.namespace.clone(), resources, keep).await?;
        Ok(all.iter().zip(&epochs).map(|(dependency, epoch)| dependency.validity(epoch)).collect())
    }

    async fn check_tags(&self, head: &Head, keep: Duration) -> Result<Validity, StoreError> {
        if head.tags.is_empty() {
            return Ok(Validity::Current);
        }
        let namespace = self.namespace.clone();
        let tags = head.tags.clone();
        self.store.check_tags(namespace, head.tag_position, tags, keep).await
    }
}

struct Fetched {
    found: Found,
    entry_id: Bytes,
    /// `None` if there is no entry, or junk.
    content: Option<Arc<Content>>,
}
