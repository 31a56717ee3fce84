//! Why a request for a key would be a miss, for operators.

use std::collections::BTreeSet;

use super::handle::Cache;
use crate::coherence::EntryCopy;
use crate::engine::MissReason;
use crate::error::Error;
use crate::store::Name;

impl Cache {
    /// Says in plain words why a call for this key may be a miss: one line for each reason that the
    /// store's entries show. It is empty if they show none. Like [`inspect`](Self::inspect), this scans
    /// the keys of Redis.
    ///
    /// A cache with a [`version`](crate::CacheBuilder::version) explains the misses of that version. One
    /// without explains those of all versions, and names each.
    ///
    /// # Errors
    ///
    /// As [`inspect`](Self::inspect).
    pub async fn explain_miss(&self, key: &str) -> Result<Vec<String>, Error> {
        let name = Name::of_value(key);
        let namespace = &self.engine.namespace;
        // The key's own name belongs to the shape that filled it first.
        let other_shape = |copy: &EntryCopy| {
            let own = name.target(&namespace.with_version(copy.head().notes.version()));
            (own.key.variant != copy.target.key.variant).then_some(MissReason::OtherShape)
        };
        self.explain_resources(std::slice::from_ref(&name), |_| true, other_shape).await
    }

    /// The names are the spellings of one key or URL. A valid entry counts only if it `is_listed`, and
    /// `selects` says why it is not for every caller.
    pub(crate) async fn explain_resources(
        &self,
        names: &[Name],
        is_listed: fn(&EntryCopy) -> bool,
        selects: impl Fn(&EntryCopy) -> Option<MissReason>,
    ) -> Result<Vec<String>, Error> {
        let parts = &self.engine.parts;
        let own_version = parts.namespace.version();
        let spellings: Vec<_> = names.iter().map(|name| name.target(&parts.namespace)).collect();
        let mut targets = Vec::new();
        for resource in &spellings {
            let variants = parts.store.variants(resource.key.clone()).await?;
            targets.extend(variants.into_iter().map(|variant| resource.sibling(variant)));
        }

        let mut lines = BTreeSet::new();
        let mut has_own_entry = false;
        let mut valid_versions = BTreeSet::new();
        for target in targets {
            let read = parts.reader.read_store(&target).await?;
            let head = match (&read.copy, &read.invalid) {
                (Some(copy), _) if is_listed(copy) => copy.head(),
                (_, Some(invalid)) => &invalid.entry.head,
                _ => continue,
            };
            let version = head.notes.version();
            has_own_entry |= version == own_version;
            if read.copy.is_some() {
                valid_versions.insert(version.map(str::to_owned));
            }
            if own_version.is_some() && version != own_version {
                continue;
            }
            let unusable = parts.why_unusable(&target, &read).await?;
            let selection = read.copy.as_deref().and_then(&selects);
            for reason in unusable.into_iter().chain(selection) {
                lines.insert(match version {
                    Some(version) if own_version.is_none() => {
                        format!("{reason} (version {version:?})")
                    }
                    _ => reason.to_string(),
                });
            }
        }
        if !has_own_entry && !valid_versions.is_empty() {
            let versions = valid_versions.into_iter().collect();
            lines.insert(MissReason::OtherVersions(versions).to_string());
        } else if !has_own_entry && lines.is_empty() {
            lines.insert(parts.why_absent(&spellings).await?.to_string());
        }
        Ok(lines.into_iter().collect())
    }
}
