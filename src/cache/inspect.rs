//! What is stored under a key, for operators.

use std::time::Duration;

use tokio::time::Instant;

use super::handle::Cache;
use crate::coherence::{EntryCopy, Freshness};
use crate::error::Error;
use crate::store::{Digest, Epoch, Name, Tag, Validity, epoch_validity};

/// One variant of a key or URL, as [`Cache::inspect`] finds it. It holds no body or credential.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Inspection {
    /// The digest that ends the variant's Redis keys, and that spans and log lines call `key`.
    pub variant: String,
    /// What the entry may be used for.
    pub state: EntryState,
    /// The time since the entry's compute ended.
    #[serde(with = "humantime_serde")]
    pub age: Duration,
    /// How much longer the entry is fresh.
    #[serde(with = "humantime_serde")]
    pub fresh_for: Duration,
    /// How much longer the store keeps the entry.
    #[serde(with = "humantime_serde")]
    pub kept_for: Duration,
    /// The size of the body or value, in bytes.
    pub size: usize,
    /// The [`version`](crate::CacheBuilder::version) that has stored the entry.
    pub version: Option<String>,
    /// The entry's tags, each as its name in quotes, or as `#` and the start of its digest.
    pub tags: Vec<String>,
    /// The host name and process id of the lease's holder, if the variant is being computed.
    pub lease_holder: Option<String>,
}

/// What an entry may be used for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum EntryState {
    /// It is served.
    Fresh,
    /// It is served during a refresh, or in place of a failure.
    Stale,
    /// It is no longer served, and may still be revalidated.
    Expired,
    /// There is no entry yet, only a lease.
    Missing,
}

impl Cache {
    /// Describes what the store has under a key of [`get_or_compute`](Self::get_or_compute). This
    /// scans the keys of Redis, so it is for operators and not for requests.
    ///
    /// # Errors
    ///
    /// [`Error::Unavailable`] without Redis, or without the right to `SCAN`.
    pub async fn inspect(&self, key: &str) -> Result<Vec<Inspection>, Error> {
        self.inspect_resource(&Name::of_value(key), |_| true).await
    }

    /// Describes each variant whose entry `is_listed`, or that has a lease.
    pub(crate) async fn inspect_resource(
        &self,
        name: &Name,
        is_listed: fn(&EntryCopy) -> bool,
    ) -> Result<Vec<Inspection>, Error> {
        let store = &self.engine.parts.store;
        let resource = name.target(&self.engine.namespace);
        let mut variants = store.variants(resource.key.clone()).await?;
        variants.sort_unstable();
        variants.dedup();
        let key = resource.key.clone();
        let known =
            self.engine.parts.coherence.generations.get(Duration::ZERO, Duration::ZERO).await;
        let generation = known.map(|known| known.generation.epoch_prefix()).unwrap_or_default();
        let Epoch(mut epoch) = store.read_epoch(key).await?;
        // An epoch from before the last clear counts as absent.
        if !epoch.starts_with(&generation) {
            epoch.clear();
        }

        let mut found = Vec::new();
        for target in variants.into_iter().map(|variant| resource.sibling(variant)) {
            let copy = self
                .engine
                .parts
                .reader
                .read_store(&target)
                .await?
                .copy
                .filter(|copy| is_listed(copy));
            let lease = store.holder(target.key.clone()).await?;
            let lease =
                lease.filter(|(held, _)| epoch_validity(held, &epoch) != Validity::Invalidated);
            if copy.is_some() || lease.is_some() {
                found.push(Inspection::of(
                    target.key.variant,
                    copy.as_deref(),
                    lease.map(|(_, holder)| holder),
                ));
            }
        }
        Ok(found)
    }
}

impl Inspection {
    fn of(variant: Digest, copy: Option<&EntryCopy>, lease_holder: Option<String>) -> Self {
        let now = Instant::now();
        let state = match copy.map(|copy| copy.freshness(now)) {
            Some(Freshness::Fresh) => EntryState::Fresh,
            Some(Freshness::Stale | Freshness::StaleIfError) => EntryState::Stale,
            Some(Freshness::Expired) => EntryState::Expired,
            None => EntryState::Missing,
        };
        let lifetime = copy.map(|copy| copy.head().lifetime).unwrap_or_default();
        let age = copy.map(|copy| copy.age(now)).unwrap_or_default();
        let age = Duration::from_millis(crate::policy::millis(age));
        let tags = copy.map(|copy| copy.head().named_tags()).unwrap_or_default();
        let fresh_for = copy.map(|copy| copy.fresh_until().saturating_duration_since(now));
        Self {
            variant: variant.to_string(),
            state,
            age,
            fresh_for: if state == EntryState::Fresh {
                Duration::from_millis(crate::policy::millis(fresh_for.unwrap_or_default()))
            } else {
                Duration::ZERO
            },
            kept_for: lifetime.kept.saturating_sub(age),
            size: copy.map_or(0, |copy| copy.content.entry.body.len()),
            version: copy.and_then(|copy| copy.head().notes.version()).map(str::to_owned),
            tags: tags.iter().map(Tag::describe).collect(),
            lease_holder,
        }
    }
}
