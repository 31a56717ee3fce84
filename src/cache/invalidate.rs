//! The calls that invalidate keys, tags and the whole namespace.

use super::handle::Cache;
use crate::coherence::Named;
use crate::engine::RunningCompute;
use crate::error::Error;
use crate::store::{Digest, Invalidation, Name};

impl Cache {
    /// Removes the value under `key`, and voids any compute of it that is under way.
    ///
    /// No caller who arrives after this returns gets an older value: at once in this process, and
    /// in the others when the message reaches them, or within `near_ttl` if it is lost.
    ///
    /// # Errors
    ///
    /// [`Error::Unavailable`] if Redis did not take it. It then holds in this process, and is
    /// replayed when Redis is back.
    pub async fn invalidate(&self, key: &str) -> Result<(), Error> {
        let what = Invalidation::Resource(Name::of_value(key).resource());
        self.engine.invalidate(&[Named::key(what, key)]).await
    }

    /// Makes the value under `key` stale, so that it is served while one refresh runs.
    ///
    /// # Errors
    ///
    /// As [`invalidate`](Self::invalidate).
    pub async fn mark_stale(&self, key: &str) -> Result<(), Error> {
        let what = Invalidation::MarkStale(Name::of_value(key).resource());
        self.engine.invalidate(&[Named::key(what, key)]).await
    }

    /// Invalidates every value and response with this tag, at a cost that does not depend on how
    /// many there are.
    ///
    /// # Errors
    ///
    /// As [`invalidate`](Self::invalidate).
    pub async fn invalidate_tag(&self, tag: &str) -> Result<(), Error> {
        let what = Invalidation::Tag(Digest::of(tag));
        self.engine.invalidate(&[Named::tag(what, tag)]).await
    }

    /// Makes every value and response with this tag stale, so that each is served while one refresh
    /// runs.
    ///
    /// # Errors
    ///
    /// As [`invalidate`](Self::invalidate).
    pub async fn mark_tag_stale(&self, tag: &str) -> Result<(), Error> {
        let what = Invalidation::MarkTagStale(Digest::of(tag));
        self.engine.invalidate(&[Named::tag(what, tag)]).await
    }

    /// Invalidates everything in the namespace, at a cost that does not depend on how much that is.
    ///
    /// # Errors
    ///
    /// As [`invalidate`](Self::invalidate).
    pub async fn clear(&self) -> Result<(), Error> {
        self.engine.invalidate(&[Invalidation::Clear]).await
    }

    /// Makes this process hear of every invalidation that has returned so far, in any process. Once
    /// this returns `Ok`, the process serves nothing that one of those has ended.
    ///
    /// Call it before a read that has to see its client's own write. It costs one round trip, which
    /// callers who arrive together share, and the other near copies stay hits.
    ///
    /// # Errors
    ///
    /// [`Error::Unavailable`] without Redis.
    pub async fn catch_up(&self) -> Result<(), Error> {
        RunningCompute::note_write(Invalidation::Clear);
        Ok(self.engine.parts.coherence.catch_up().await?)
    }
}
