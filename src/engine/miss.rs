//! Why a read was a miss, as far as the cache can tell.
//!
//! For the log, the store is asked only about an invalid entry that the read has found. So a cold start
//! costs no more at the debug level.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::job::Selector;
use super::parts::Parts;
use super::reads::ReadResult;
use crate::coherence::{EntryCopy, Freshness};
use crate::route::Route;
use crate::store::{Digest, Epoch, Head, Invalidation, StoreError, Tag, Target, Validity};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum MissReason {
    StoreDown,
    NoEntry(Absence),
    Expired,
    /// The entry may hold data from before a write, so its lifetime was cut.
    ExpiredEarly,
    MarkedStale,
    Cleared,
    InvalidatedByKey,
    InvalidatedByTag(Tag),
    InvalidatedByInput,
    /// By an invalidation that the store has yet to take.
    InvalidatedHere,
    /// The entry's epoch has ended, and the store remembers no write that has ended it.
    EpochEnded,
    /// The store has lost a record that the entry relies on.
    RecordLost,
    /// The store does not show by what.
    Invalidated,
    /// With the headers that select the variant.
    OtherVariant(Vec<String>),
    /// With the versions that have an entry.
    OtherVersions(Vec<Option<String>>),
    OtherShape,
    Unusable,
}

/// What is known when there is no entry. The store keeps no trace of one that has expired.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Absence {
    /// The resource has been invalidated. An entry may have come and gone since.
    was_invalidated: bool,
    /// The time since then, if the store was asked.
    invalidated_ago: Option<Duration>,
    /// The resource has an epoch, so it has been in use lately.
    is_in_use: bool,
    /// Set if the entries of other versions have not been looked for.
    may_be_other_version: bool,
    /// The headers that select the variant, if other variants have not been looked for.
    headers: Vec<String>,
}

impl fmt::Display for Absence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("no entry")?;
        if self.was_invalidated {
            f.write_str("; it has been invalidated by key or URL")?;
        }
        if let Some(age) = self.invalidated_ago {
            write!(f, ", last {age:.1?} ago")?;
        }
        if !self.is_in_use {
            return Ok(());
        }
        f.write_str("; perhaps ")?;
        if !self.headers.is_empty() {
            write!(f, "another variant, selected by {}, or ", self.headers.join(", "))?;
        }
        if self.may_be_other_version {
            f.write_str("another version, or ")?;
        }
        f.write_str("expired")
    }
}

impl fmt::Display for MissReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::StoreDown => f.write_str("redis did not answer"),
            Self::NoEntry(absence) => absence.fmt(f),
            Self::Expired => f.write_str("expired"),
            Self::ExpiredEarly => f.write_str("expired early, since it may be from before a write"),
            Self::MarkedStale => f.write_str("marked stale"),
            Self::Cleared => f.write_str("invalidated by a clear of the namespace"),
            Self::InvalidatedByKey => f.write_str("invalidated by key or URL"),
            Self::InvalidatedByTag(tag) => write!(f, "invalidated by the tag {}", tag.describe()),
            Self::InvalidatedByInput => {
                f.write_str("invalidated by an input that it was built from")
            }
            Self::InvalidatedHere => {
                f.write_str("invalidated in this process; redis has yet to take that")
            }
            Self::EpochEnded => {
                f.write_str("invalidated; perhaps by key or URL, or redis has lost a record")
            }
            Self::RecordLost => {
                f.write_str("invalidated, since redis has lost a record that it relies on")
            }
            Self::Invalidated => f.write_str("invalidated"),
            Self::OtherVariant(headers) => {
                write!(f, "another variant, selected by {}", headers.join(", "))
            }
            Self::OtherVersions(versions) => {
                let describe = |version: &Option<String>| match version {
                    Some(version) => format!("{version:?}"),
                    None => "a build without a version".to_owned(),
                };
                let versions: Vec<_> = versions.iter().map(describe).collect();
                write!(f, "another version; stored only by {}", versions.join(", "))
            }
            Self::OtherShape => f.write_str("another shape of value"),
            Self::Unusable => f.write_str("the entry could not be read or confirmed"),
        }
    }
}

impl Parts {
    /// `held` is the near copy from before the read.
    pub(super) async fn log_miss(
        &self,
        target: &Target,
        route: &Route,
        read: ReadResult,
        held: Option<Arc<EntryCopy>>,
        selector: Option<Selector>,
    ) {
        let reason = match self.why_missed(target, read, held, selector).await {
            Ok(reason) => reason.to_string(),
            Err(_) => "not known, since redis did not answer when asked why".to_owned(),
        };
        // Any other route is the start of a path or a key, and may be all that is secret in it.
        let route = Some(route).filter(|route| route.is_declared());
        tracing::debug!(
            namespace = self.namespace.as_str(),
            route = route.map(|route| &**route.name()),
            key = %target.key.variant,
            %reason,
            "a miss"
        );
    }

    async fn why_missed(
        &self,
        target: &Target,
        read: ReadResult,
        held: Option<Arc<EntryCopy>>,
        selector: Option<Selector>,
    ) -> Result<MissReason, StoreError> {
        if !read.answered {
            return Ok(MissReason::StoreDown);
        }
        if let Some(reason) = self.why_unusable(target, &read).await? {
            return Ok(reason);
        }
        let log = &self.coherence.log;
        let invalidation = Invalidation::Resource(target.key.resource);
        // Redis drops an entry when it expires or its key is invalidated, but the near cache may know.
        if let Some(held) = held.filter(|_| read.entry_id.is_empty()) {
            let has_expired = held.freshness(Instant::now()) > Freshness::Stale;
            let is_invalidated = log.has_heard_since(held.validated_at, invalidation);
            // With both, the entry that is missed may be a later one than this.
            if has_expired != is_invalidated {
                return Ok(if has_expired {
                    MissReason::Expired
                } else {
                    MissReason::InvalidatedByKey
                });
            }
        }
        let headers = match selector {
            Some(Selector::Shape) => return Ok(MissReason::OtherShape),
            Some(Selector::Headers(headers)) => headers,
            None => Vec::new(),
        };
        if !read.entry_id.is_empty() {
            return Ok(MissReason::Unusable);
        }
        Ok(MissReason::NoEntry(Absence {
            was_invalidated: log.has_heard_since(0, invalidation),
            invalidated_ago: None,
            is_in_use: !read.epoch.is_empty(),
            may_be_other_version: self.namespace.version().is_some(),
            headers,
        }))
    }

    /// Returns `None` if the read has found no entry, or one that is served.
    pub(crate) async fn why_unusable(
        &self,
        target: &Target,
        read: &ReadResult,
    ) -> Result<Option<MissReason>, StoreError> {
        if let Some(invalid) = &read.invalid {
            return Ok(Some(self.why_invalid(target, &invalid.entry.head, &read.epoch).await?));
        }
        let Some(copy) = &read.copy else { return Ok(None) };
        let now = Instant::now();
        Ok(match copy.freshness(now) {
            Freshness::StaleIfError | Freshness::Expired => Some(MissReason::Expired),
            _ if copy.marked_stale => Some(MissReason::MarkedStale),
            _ if copy.is_outdated(now) => Some(MissReason::ExpiredEarly),
            _ => None,
        })
    }

    /// The time since the resource was last invalidated, marked stale or set, if the store remembers.
    async fn last_invalidation(&self, resource: Digest) -> Result<Option<Duration>, StoreError> {
        self.store.last_write(self.namespace.clone(), vec![resource]).await
    }

    /// For an operator, who has looked at all the entries of these spellings and found none.
    pub(crate) async fn why_absent(
        &self,
        spellings: &[Arc<Target>],
    ) -> Result<MissReason, StoreError> {
        let mut absence = Absence::default();
        for target in spellings {
            let Epoch(epoch) = self.store.read_epoch(target.key.clone()).await?;
            absence.is_in_use |= !epoch.is_empty();
            let invalidated = self.last_invalidation(target.key.resource).await?;
            absence.was_invalidated |= invalidated.is_some();
            absence.invalidated_ago = absence.invalidated_ago.into_iter().chain(invalidated).min();
        }
        Ok(MissReason::NoEntry(absence))
    }

    /// An epoch also ends when Redis evicts it.
    async fn why_epoch_ended(&self, resource: Digest) -> Result<MissReason, StoreError> {
        Ok(match self.last_invalidation(resource).await? {
            Some(_) => MissReason::InvalidatedByKey,
            None => MissReason::EpochEnded,
        })
    }

    async fn why_invalid(
        &self,
        target: &Target,
        head: &Head,
        epoch: &[u8],
    ) -> Result<MissReason, StoreError> {
        let generation = self.coherence.generations.get(Duration::ZERO, Duration::ZERO).await;
        if let Some(known) = generation.filter(|known| !known.generation.admits(head)) {
            // Only the generation that a clear has set is a part of the epochs.
            if known.generation.epoch_prefix().is_empty() {
                return Ok(MissReason::RecordLost);
            }
            return Ok(MissReason::Cleared);
        }
        if head.validity(epoch) == Validity::Invalidated {
            return self.why_epoch_ended(target.key.resource).await;
        }
        let dependencies: Vec<_> = target.dependencies(head).collect();
        let each = self.reader.check_each_epoch(&dependencies, Duration::ZERO).await?;
        let mut checked = dependencies.iter().zip(each);
        if let Some((ended, _)) = checked.find(|(_, validity)| *validity == Validity::Invalidated) {
            if head.dependencies.contains(ended) {
                return Ok(MissReason::InvalidatedByInput);
            }
            // The one that is no input is the normal spelling of the entry's own URL.
            return self.why_epoch_ended(ended.resource).await;
        }
        if let Some(reason) = self.find_invalidated_tag(head).await? {
            return Ok(reason);
        }
        if self.coherence.backlog.validity(target, head) == Validity::Invalidated {
            return Ok(MissReason::InvalidatedHere);
        }
        Ok(MissReason::Invalidated)
    }

    /// The store judges a list of tags as a whole, so the list is halved until one is left.
    async fn find_invalidated_tag(&self, head: &Head) -> Result<Option<MissReason>, StoreError> {
        let is_invalidated = async |tags: &[Tag]| {
            let digests = tags.iter().map(|tag| tag.digest).collect();
            let check = self.store.check_tags(
                self.namespace.clone(),
                head.tag_position,
                digests,
                Duration::ZERO,
            );
            Ok::<_, StoreError>(check.await? == Validity::Invalidated)
        };
        let tags = head.named_tags();
        if !head.tags.is_empty() && is_invalidated(&[]).await? {
            return Ok(Some(MissReason::RecordLost));
        }
        if tags.is_empty() || !is_invalidated(&tags).await? {
            return Ok(None);
        }
        let mut suspects = &tags[..];
        while suspects.len() > 1 {
            let (first, second) = suspects.split_at(suspects.len() / 2);
            suspects = if is_invalidated(first).await? { first } else { second };
        }
        Ok(suspects.first().cloned().map(MissReason::InvalidatedByTag))
    }
}
