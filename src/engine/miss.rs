//! Why a read was a miss, as far as the cache can tell.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::job::Selector;
use super::parts::Parts;
use super::reads::ReadResult;
use crate::coherence::{EntryCopy, Freshness};
use crate::route::Route;
use crate::store::{Head, StoreError, Tag, Target, Validity};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum MissReason {
    StoreDown,
    NoEntry,
    /// The entry may also have been filled and have expired since.
    NoEntrySinceInvalidation(Duration),
    /// The resource has been in use lately, but has no entry.
    Gone,
    Expired,
    MarkedStale,
    Cleared,
    InvalidatedByKey,
    InvalidatedByTag(Tag),
    InvalidatedByInput,
    TagRecordLost,
    /// By an invalidation that the store has yet to take.
    InvalidatedHere,
    /// With the headers that select the variant.
    OtherVariant(Vec<String>),
    /// This version has no entry of a resource that is in use, or none for these headers.
    PerhapsOtherVersion(Vec<String>),
    /// With the version that has stored the entry.
    OtherVersion(Option<String>),
    OtherShape,
}

impl fmt::Display for MissReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::StoreDown => f.write_str("redis did not answer"),
            Self::NoEntry => f.write_str("no entry"),
            Self::NoEntrySinceInvalidation(age) => {
                write!(f, "no entry; it was last invalidated by key or URL {age:.1?} ago")
            }
            Self::Gone => {
                f.write_str("no entry; the last one has expired, was evicted or was not stored")
            }
            Self::Expired => f.write_str("expired"),
            Self::MarkedStale => f.write_str("marked stale"),
            Self::Cleared => f.write_str("invalidated by a clear of the namespace"),
            Self::InvalidatedByKey => f.write_str("invalidated by key or URL"),
            Self::InvalidatedByTag(tag) => write!(f, "invalidated by the tag {}", tag.describe()),
            Self::InvalidatedByInput => {
                f.write_str("invalidated by an input that it was built from")
            }
            Self::TagRecordLost => {
                f.write_str("invalidated, since redis no longer knows its tags' history")
            }
            Self::InvalidatedHere => {
                f.write_str("invalidated in this process; redis has yet to take that")
            }
            Self::OtherVariant(headers) => {
                write!(f, "another variant, selected by {}", headers.join(", "))
            }
            Self::PerhapsOtherVersion(headers) if headers.is_empty() => {
                f.write_str("no entry of this version; another version may have one")
            }
            Self::PerhapsOtherVersion(headers) => {
                write!(f, "another version, or another variant, selected by {}", headers.join(", "))
            }
            Self::OtherVersion(Some(version)) => {
                write!(f, "another version: the entry is of {version:?}")
            }
            Self::OtherVersion(None) => {
                f.write_str("another version: the entry was stored without one")
            }
            Self::OtherShape => f.write_str("another shape of value"),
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
        let reason =
            self.why_missed(target, read, held, selector).await.unwrap_or(MissReason::StoreDown);
        tracing::debug!(
            namespace = self.namespace.as_str(),
            route = &**route.name(),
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
        // Redis drops an entry when it expires or its key is invalidated, but the near cache may know.
        if let Some(held) = held.filter(|_| read.copy.is_none()) {
            if held.freshness(Instant::now()) > Freshness::Stale {
                return Ok(MissReason::Expired);
            }
            if self.coherence.is_invalidated(&held) {
                return self.why_invalid(target, held.head(), &read.epoch).await;
            }
        }
        let headers = match selector {
            Some(Selector::Shape) => return Ok(MissReason::OtherShape),
            Some(Selector::Headers(headers)) => headers,
            None => Vec::new(),
        };
        // Only a resource that is in use has an epoch.
        if read.epoch.is_empty() {
            self.why_absent(target).await
        } else if self.namespace.version().is_some() {
            Ok(MissReason::PerhapsOtherVersion(headers))
        } else if headers.is_empty() {
            Ok(MissReason::NoEntry)
        } else {
            Ok(MissReason::OtherVariant(headers))
        }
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
            _ if copy.is_outdated(now) => Some(MissReason::MarkedStale),
            _ => None,
        })
    }

    /// For a resource without an epoch.
    pub(crate) async fn why_absent(&self, target: &Target) -> Result<MissReason, StoreError> {
        let age = self.store.last_write(self.namespace.clone(), vec![target.key.resource]).await?;
        Ok(age.map_or(MissReason::NoEntry, MissReason::NoEntrySinceInvalidation))
    }

    async fn why_invalid(
        &self,
        target: &Target,
        head: &Head,
        epoch: &[u8],
    ) -> Result<MissReason, StoreError> {
        let generation = self.coherence.generations.get(Duration::ZERO, Duration::ZERO).await;
        if generation.is_some_and(|known| !known.generation.admits(head)) {
            return Ok(MissReason::Cleared);
        }
        if head.validity(epoch) == Validity::Invalidated {
            return Ok(MissReason::InvalidatedByKey);
        }
        let dependencies: Vec<_> = target.dependencies(head).collect();
        let each = self.reader.check_each_epoch(&dependencies, Duration::ZERO).await?;
        if let Some(ended) = each.iter().position(|validity| *validity == Validity::Invalidated) {
            // The one that is no input is the normal spelling of the entry's own URL.
            let is_input = head.dependencies.contains(&dependencies[ended]);
            return Ok(if is_input {
                MissReason::InvalidatedByInput
            } else {
                MissReason::InvalidatedByKey
            });
        }
        self.find_invalidated_tag(head).await
    }

    /// The store judges a list of tags as a whole, so the list is halved until one is left.
    async fn find_invalidated_tag(&self, head: &Head) -> Result<MissReason, StoreError> {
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
            return Ok(MissReason::TagRecordLost);
        }
        if tags.is_empty() || !is_invalidated(&tags).await? {
            return Ok(MissReason::InvalidatedHere);
        }
        let mut suspects = &tags[..];
        while suspects.len() > 1 {
            let (first, second) = suspects.split_at(suspects.len() / 2);
            suspects = if is_invalidated(first).await? { first } else { second };
        }
        Ok(MissReason::InvalidatedByTag(suspects[0].clone()))
    }
}
