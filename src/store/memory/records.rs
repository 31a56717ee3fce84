//! Named bytes with an expiry, bounded in size.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

/// About what the maps spend on a record, beside its name and bytes.
const OVERHEAD: usize = 256;

#[derive(Clone)]
struct Record {
    value: Bytes,
    expiry: (Instant, u64),
    last_use: u64,
}

#[derive(Clone)]
pub(super) struct Records {
    by_name: HashMap<Arc<str>, Record>,
    by_expiry: BTreeMap<(Instant, u64), Arc<str>>,
    by_use: BTreeMap<u64, Arc<str>>,
    uses: u64,
    size: usize,
    limit: usize,
}

fn size_of(name: &str, value: &Bytes) -> usize {
    name.len() + value.len() + OVERHEAD
}

impl Records {
    pub(super) fn new(limit: usize) -> Self {
        let (by_name, by_expiry, by_use) = Default::default();
        Self { by_name, by_expiry, by_use, uses: 0, size: 0, limit }
    }

    /// Whether a value can be held without pushing out most of the rest.
    pub(super) fn fits(&self, value: &Bytes) -> bool {
        value.len() + 4 * OVERHEAD <= self.limit / 2
    }

    /// Returns the bytes and the time left.
    pub(super) fn get(&mut self, name: &str) -> Option<(Bytes, Duration)> {
        let record = self.by_name.get_mut(name)?;
        let name = self.by_use.remove(&record.last_use)?;
        self.uses += 1;
        record.last_use = self.uses;
        self.by_use.insert(self.uses, name);
        Some((record.value.clone(), record.expiry.0.saturating_duration_since(Instant::now())))
    }

    /// Returns the bytes, or none for an absent record.
    pub(super) fn value(&mut self, name: &str) -> Bytes {
        self.get(name).unwrap_or_default().0
    }

    pub(super) fn set(&mut self, name: &str, value: Bytes, keep: Duration) {
        self.remove(name);
        self.uses += 1;
        self.size += size_of(name, &value);
        let name = Arc::<str>::from(name);
        let expiry = (Instant::now() + keep, self.uses);
        self.by_expiry.insert(expiry, name.clone());
        self.by_use.insert(self.uses, name.clone());
        self.by_name.insert(name, Record { value, expiry, last_use: self.uses });
        while self.size > self.limit
            && let Some((_, oldest)) = self.by_use.pop_first()
        {
            self.remove(&oldest);
        }
    }

    /// Sets the value, but never brings the expiry forward.
    pub(super) fn set_for_at_least(&mut self, name: &str, value: Bytes, keep: Duration) {
        let left = self.get(name).unwrap_or_default().1;
        self.set(name, value, keep.max(left));
    }

    pub(super) fn remove(&mut self, name: &str) {
        if let Some(record) = self.by_name.remove(name) {
            self.by_expiry.remove(&record.expiry);
            self.by_use.remove(&record.last_use);
            self.size -= size_of(name, &record.value);
        }
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.by_name.keys().map(|name| &**name)
    }

    pub(super) fn remove_expired(&mut self) {
        let now = Instant::now();
        while let Some(first) = self.by_expiry.first_entry().filter(|first| first.key().0 <= now) {
            let name = first.remove();
            self.remove(&name);
        }
    }

    #[cfg(test)]
    pub(super) fn len(&self) -> usize {
        self.by_name.len()
    }
}
