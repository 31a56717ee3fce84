//! Why a request for a key would be a miss, for operators.

use super::handle::Cache;
use crate::coherence::EntryCopy;
use crate::engine::MissReason;
use crate::error::Error;
use crate::store::{Epoch, Name};

impl Cache {
    /// Says in plain words why a call for this key may be a miss: one line for each reason that the
    /// store's entries show. It is empty if they show none. Like [`inspect`](Self::inspect), this scans
    /// the keys of Redis.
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
        self.explain_resources(std::slice::from_ref(&name), other_shape).await
    }

    /// The names are the spellings of one key or URL. `selects` says why a valid entry is not for every caller.
    pub(crate) async fn explain_resources(
        &self,
        names: &[Name],
        selects: impl Fn(&EntryCopy) -> Option<MissReason>,
    ) -> Result<Vec<String>, Error> {
        let parts = &self.engine.parts;
        let mut reasons = Vec::new();
        let mut has_entry = false;
        let mut absence = MissReason::NoEntry;
        for resource in names.iter().map(|name| name.target(&parts.namespace)) {
            for variant in parts.store.variants(resource.key.clone()).await? {
                let target = resource.sibling(variant);
                let read = parts.reader.read_store(&target).await?;
                has_entry |= read.copy.is_some() || read.invalid.is_some();
                reasons.extend(parts.why_unusable(&target, &read).await?);
                let Some(copy) = &read.copy else { continue };
                let version = copy.head().notes.version();
                if version != parts.namespace.version() {
                    reasons.push(MissReason::OtherVersion(version.map(str::to_owned)));
                }
                reasons.extend(selects(copy));
            }
            if absence == MissReason::NoEntry {
                let Epoch(epoch) = parts.store.read_epoch(resource.key.clone()).await?;
                absence = if epoch.is_empty() {
                    parts.why_absent(&resource).await?
                } else {
                    MissReason::Gone
                };
            }
        }
        if !has_entry {
            reasons.push(absence);
        }
        let mut lines: Vec<_> = reasons.iter().map(MissReason::to_string).collect();
        lines.sort_unstable();
        lines.dedup();
        Ok(lines)
    }
}
