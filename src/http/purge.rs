//! An invalidation that also says what it has covered, for operators.

use bytes::Bytes;
use futures_util::future::{join_all, try_join_all};

use super::invalidations::Invalidations;
use super::options::query::QueryRules;
use super::stored::Stored;
use crate::cache::Cache;
use crate::error::Error;
use crate::store::{Entry, Extent, Found, Key, StoreError, Validity};

/// What an invalidation removes from a resource, and so has to be read before it.
struct Before {
    key: Key,
    epoch: Bytes,
    has_plain_entry: bool,
}

impl Cache {
    /// Like [`invalidate_all`](Self::invalidate_all). Afterwards it scans the keys of Redis, and
    /// returns how many variants each URL and then each key had. So it is for operators, and not
    /// for requests.
    ///
    /// # Errors
    ///
    /// As [`invalidate_all`](Self::invalidate_all). A count is an error if only it has failed, as
    /// without the right to `SCAN`.
    pub async fn invalidate_and_count(
        &self,
        all: Invalidations,
    ) -> Result<Vec<Result<usize, Error>>, Error> {
        let urls = all.urls().map(|url| Invalidations::new().url(url));
        let keys = all.keys().map(|key| Invalidations::new().key(key));
        let reads: Vec<_> = urls.chain(keys).map(|one| self.read_before(one)).collect();
        let before = join_all(reads).await;
        self.invalidate_all(all).await?;
        let mut counts = Vec::new();
        for resources in before {
            let count = async { self.count_variants(resources?).await };
            counts.push(count.await.map_err(Error::from));
        }
        Ok(counts)
    }

    /// A URL has a resource for each of its spellings.
    async fn read_before(&self, one: Invalidations) -> Result<Vec<Before>, StoreError> {
        let resolved = one.resolve(None, &QueryRules::default());
        let mut resources: Vec<_> =
            resolved.all.iter().map(|named| named.item.what.digest()).collect();
        resources.sort_unstable();
        resources.dedup();
        let reads = resources.into_iter().map(|resource| async move {
            let key = Key::plain(self.engine.namespace.clone(), resource);
            let found = self.read_entry(key.clone()).await?;
            let has_plain_entry = counts(&found, &found.epoch);
            Ok(Before { key, epoch: found.epoch, has_plain_entry })
        });
        try_join_all(reads).await
    }

    async fn count_variants(&self, resources: Vec<Before>) -> Result<usize, StoreError> {
        let mut count = 0;
        for Before { key, epoch, has_plain_entry } in resources {
            // No entry is valid without an epoch.
            if epoch.is_empty() {
                continue;
            }
            count += usize::from(has_plain_entry);
            let mut variants = self.store().variants(key.clone()).await?;
            variants.sort_unstable();
            variants.dedup();
            variants.retain(|variant| *variant != key.variant);
            for variant in variants {
                let found = self.read_entry(key.sibling(variant)).await?;
                // An entry in use may have been filled again since the invalidation.
                count += usize::from(counts(&found, &epoch) || counts(&found, &found.epoch));
            }
        }
        Ok(count)
    }

    async fn read_entry(&self, key: Key) -> Result<Found, StoreError> {
        self.store().read(key, Extent::Whole).await
    }
}

/// Whether the entry is of this epoch, and is no Vary index.
fn counts(found: &Found, epoch: &[u8]) -> bool {
    let Some(entry) = Entry::decode(found.stored.clone()) else { return false };
    let is_index = Stored::decode(&entry).is_some_and(|stored| stored.head.is_none());
    !is_index && entry.head.validity(epoch) != Validity::Invalidated
}
