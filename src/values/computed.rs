//! A computed value, and how it becomes an entry.

use std::sync::Arc;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::codec;
use super::fingerprint::write_the_same;
use super::trailer::Trailer;
use crate::engine::{ComputeInput, Draft, Engine, Outcome, RunningCompute};
use crate::error::Error;
use crate::policy::Policy;
use crate::stats::Event;
use crate::store::{Tag, Target};

/// A value together with how to store it, for [`Cache::get_or_compute_with`](crate::Cache::get_or_compute_with).
#[derive(Clone, Debug)]
#[must_use]
pub struct Computed<T> {
    pub(super) value: T,
    policy: Policy,
    tags: Vec<Tag>,
}

impl<T> Computed<T> {
    /// A value to store under this policy.
    pub fn new(policy: Policy, value: T) -> Self {
        Self { value, policy, tags: Vec::new() }
    }

    /// A value for this caller alone. It is not stored, and those who waited run their own.
    ///
    /// That lets a herd through, so give a missing row a short lifetime instead.
    pub fn unshared(value: T) -> Self {
        Self::new(Policy::fresh_for(std::time::Duration::ZERO), value)
    }

    /// Adds a tag, for [`Cache::invalidate_tag`](crate::Cache::invalidate_tag).
    pub fn tag(mut self, tag: impl AsRef<str>) -> Self {
        self.tags.push(Tag::new(tag.as_ref()));
        self
    }
}

impl<T: Serialize + 'static> Computed<T> {
    /// Returns `None` if the policy says not to store. `jitter` is uniform in [0, 1).
    pub(super) fn draft(
        &self,
        target: &Arc<Target>,
        jitter: f64,
    ) -> Result<Option<Box<Draft>>, Error> {
        let lifetime = self.policy.lifetime(jitter);
        if !lifetime.is_shareable() {
            return Ok(None);
        }
        let encoded = codec::encode(&self.value)?;
        Ok(Some(Box::new(Draft {
            target: target.clone(),
            lifetime,
            ended: None,
            early_refresh: self.policy.early_refresh,
            may_be_stored: true,
            tags: self.tags.clone(),
            keyed_headers: Vec::new(),
            meta: Bytes::from_static(encoded.format),
            body: vec![encoded.body],
            live_body: None,
            index_meta: Bytes::new(),
        })))
    }
}

impl<T: Serialize + DeserializeOwned + 'static> Computed<T> {
    /// If the value is to be stored, this replaces it by what later callers will read.
    pub(super) fn outcome(
        &mut self,
        engine: &Engine,
        input: &ComputeInput,
        jitter: f64,
    ) -> Outcome {
        let warn = |error: Error| tracing::warn!(%error, "a computed value cannot be stored");
        match self.draft(&input.target, jitter) {
            Ok(Some(mut draft)) => {
                if let Some(read_back) = self.read_back(&draft) {
                    if draft.meta != codec::RAW {
                        draft.body.push(Trailer::of(&read_back).encode());
                    }
                    // The two can differ in what `Serialize` does not show, such as a skipped field. In
                    // the shadow, the caller keeps its own.
                    if !engine.config.shadow {
                        self.value = read_back;
                    }
                    // A value that is too large is still shared within the process.
                    check_size(&draft, engine).unwrap_or_else(warn);
                    return Outcome::Value(draft);
                }
                engine.counters.count_unreadable::<T>();
            }
            Err(error) if input.permit.is_shared() => warn(error),
            Ok(None) => input.findings.refuse(Event::UnstoredNoLifetime),
            Err(_) => {}
        }
        input.findings.refuse(Event::UnstoredRejected);
        if let Some(running) = RunningCompute::current() {
            running.add_own_tags(&self.tags);
        }
        Outcome::Unshareable
    }

    /// Returns the draft's value, if that is the one that was written.
    fn read_back(&self, draft: &Draft) -> Option<T> {
        let value = codec::decode(&draft.meta, &draft.body[0])?;
        (draft.meta == codec::RAW || write_the_same(&self.value, &value)).then_some(value)
    }
}

pub(super) fn check_size(draft: &Draft, engine: &Engine) -> Result<(), Error> {
    match draft.body.iter().map(Bytes::len).sum::<usize>() {
        len if len > engine.config.max_body => {
            Err(Error::invalid("value", format!("{len} bytes are over `max_body`")))
        }
        _ => Ok(()),
    }
}
