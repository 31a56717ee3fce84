//! The memory store's counterparts of `acquire.lua`, `finish.lua` and the scripts for epochs.

use std::time::Duration;

use bytes::Bytes;

use super::state::State;
use crate::redis::{StoreError, StoreErrorKind};
use crate::store::call::{Acquire, AcquireMode, Finish, InUse, Write};
use crate::store::entry::{Validity, epoch_validity, id_of};
use crate::store::generation::Generation;
use crate::store::invalidation::Invalidation;
use crate::store::keys::{Digest, Key, Namespace};
use crate::store::reply::AcquireReply;
use crate::store::token::Token;

impl State {
    pub(super) fn acquire(&mut self, call: Acquire) -> AcquireReply {
        let key = &call.key;
        let generation = self.generation(&key.namespace);
        let epoch = self.keep_epoch(key, Duration::ZERO, &generation.epoch_prefix());
        let own = call.token.with_epoch(b"");
        let held = self.leases.get(&key.lease()).filter(|(holder, _)| {
            epoch_validity(&holder[own.len()..], &epoch) != Validity::Invalidated
        });
        if let Some((holder, _)) = held.as_ref().filter(|(holder, _)| holder.starts_with(&own)) {
            return AcquireReply::Won {
                epoch: holder.slice(own.len()..),
                tags: None,
                generation: None,
            };
        }
        if call.mode == AcquireMode::Force {
            self.records.remove(&key.epoch());
            self.note_write(&key.namespace, key.resource);
            self.announce(&key.namespace, vec![Invalidation::Resource(key.resource)]);
        } else if !self.records.value(&key.epoch()).is_empty()
            && id_of(&self.records.value(&key.entry())) != call.seen_entry
        {
            return AcquireReply::Changed;
        } else if let Some((record, left)) = self.records.get(&key.outcome())
            && record != call.seen_outcome
        {
            return AcquireReply::Ended { record, left };
        } else if let Some((holder, left)) = held {
            return AcquireReply::Busy { epoch: holder.slice(own.len()..), left };
        } else if call.mode == AcquireMode::Check {
            return AcquireReply::Free;
        }
        let keep = if generation.exists() {
            call.keep_generation
        } else {
            call.keep_generation.max(call.horizon)
        };
        let generation = self.keep_generation(&key.namespace, keep);
        let epoch = self.keep_epoch(key, call.horizon, &generation.epoch_prefix());
        self.leases.set(&key.lease(), call.token.with_epoch(&epoch), call.lease);
        let tags = self.tags.entry(key.namespace.clone()).or_default().position();
        AcquireReply::Won { epoch, tags: Some(tags), generation: Some(generation) }
    }

    pub(super) fn generation(&mut self, namespace: &Namespace) -> Generation {
        Generation(self.leases.value(&namespace.generation()))
    }

    /// Starts no record unless there is a time to `keep` it.
    pub(super) fn keep_generation(&mut self, namespace: &Namespace, keep: Duration) -> Generation {
        let mut generation = self.generation(namespace);
        if keep.is_zero() {
            return generation;
        }
        if !generation.exists() {
            generation = Generation::first();
        }
        self.leases.set_for_at_least(&namespace.generation(), generation.0.clone(), keep);
        generation
    }

    /// Returns the epoch, and makes it last for `keep` if there is one.
    pub(super) fn extend_epoch(&mut self, key: &Key, keep: Duration) -> Bytes {
        let epoch = self.records.value(&key.epoch());
        if !epoch.is_empty() {
            self.records.set_for_at_least(&key.epoch(), epoch.clone(), keep);
        }
        epoch
    }

    pub(super) fn keep_epoch(&mut self, key: &Key, keep: Duration, generation: &[u8]) -> Bytes {
        let mut epoch = self.records.value(&key.epoch());
        if !epoch.starts_with(generation) {
            epoch.clear();
        }
        if keep.is_zero() {
            return epoch;
        } else if epoch.is_empty() {
            epoch = [generation, format!("{}:0", self.next_number()).as_bytes()].concat().into();
        }
        self.records.set_for_at_least(&key.epoch(), epoch.clone(), keep);
        epoch
    }

    /// Whether an earlier run of this very call stored its entry or its outcome.
    fn has_finished(&mut self, call: &Finish) -> bool {
        let key = &call.key;
        match (&call.value, &call.outcome) {
            (Some(write), _) => {
                id_of(&self.records.value(&key.sibling(write.variant).entry()))
                    == id_of(&write.encoded)
            }
            (None, Some((record, _))) => self.records.value(&key.outcome()) == record,
            (None, None) => false,
        }
    }

    pub(super) fn finish(&mut self, call: Finish) -> Result<Validity, StoreError> {
        let key = &call.key;
        let epoch = self.records.value(&key.epoch());
        let mut validity = epoch_validity(&call.epoch, &epoch);
        if let Some(check) = &call.generation {
            if self.generation(&key.namespace) == check.expected {
                self.keep_generation(&key.namespace, check.keep);
            } else {
                validity = Validity::Invalidated;
            }
        }
        if !self.release(key, call.token) {
            return Ok(if self.has_finished(&call) { validity } else { Validity::Invalidated });
        }
        if validity == Validity::Invalidated {
            return Ok(validity);
        }
        if !call.writes().all(|write| self.records.fits(&write.encoded)) {
            return Err(StoreError::new(
                StoreErrorKind::Refused,
                "the value is too large for the store",
            ));
        }

        for write in call.writes() {
            let keep = write.keep + call.epoch_margin;
            self.records.set_for_at_least(&key.epoch(), epoch.clone(), keep);
        }
        if let Some(value) = &call.value {
            let entry = key.sibling(value.variant).entry();
            self.records.set(&entry, value.encoded.clone(), value.keep);
        }
        for index in &call.indexes {
            let entry = key.sibling(index.variant).entry();
            self.records.set_for_at_least(&entry, index.encoded.clone(), index.keep);
        }
        self.count_variants(&call, &epoch);
        if call.remove_entry {
            self.records.remove(&key.entry());
        }
        match call.outcome {
            Some((record, keep)) => self.records.set(&key.outcome(), record, keep),
            None => self.records.remove(&key.outcome()),
        }
        Ok(validity)
    }

    /// Returns whether the lease held the token.
    pub(super) fn release(&mut self, key: &Key, token: Token) -> bool {
        if !self.leases.value(&key.lease()).starts_with(&token.with_epoch(b"")) {
            return false;
        }
        self.leases.remove(&key.lease());
        self.announce_release(key);
        true
    }

    pub(super) fn announce_release(&mut self, key: &Key) {
        self.outbox.push((key.lease(), Bytes::from_static(b"released")));
        self.outbox.push((key.namespace.releases(), key.variant.0.to_vec().into()));
    }

    pub(super) fn keep_voided(&mut self, key: &Key, write: Write) {
        let name = key.voided(write.variant).entry();
        if self.records.fits(&write.encoded) && self.records.get(&name).is_none() {
            self.records.set(&name, write.encoded, write.keep);
        }
    }

    pub(super) fn raise_revision(&mut self, key: &Key) {
        if let Some((epoch, left)) = self.records.get(&key.epoch()) {
            let revised = format!("{}:{}", epoch_id(&epoch), self.next_number());
            self.records.set(&key.epoch(), revised.into(), left);
        }
    }

    /// Reading a record makes it the last to be evicted.
    pub(super) fn touch(&mut self, entry: &InUse) {
        self.records.get(&entry.key.epoch());
        if self.records.get(&entry.key.entry()).is_some()
            && let Some(left) = entry.promote_for
        {
            self.records.set(&in_use_mark(&entry.key), Bytes::new(), left);
        }
    }

    /// Lists the written variants, and makes room for them as `finish.lua` does.
    fn count_variants(&mut self, call: &Finish, epoch: &[u8]) {
        let key = &call.key;
        let written = call.writes().map(|write| write.variant);
        let written: Vec<_> = written.filter(|variant| *variant != key.family).collect();
        if written.is_empty() {
            return;
        }
        let list = self.records.value(&variant_list(key, epoch));
        let listed = list.as_chunks().0.iter().copied().map(Digest);
        let others = listed.filter(|other| !written.contains(other));
        let mut others: Vec<_> = others.map(|other| self.rank(&key.sibling(other))).collect();
        others.sort_unstable();

        let mut unused = 0;
        let mut longest = Duration::ZERO;
        for variant in &written {
            let entry = key.sibling(*variant);
            let Rank { is_in_use, time_left, .. } = self.rank(&entry);
            longest = longest.max(time_left);
            if is_in_use {
                self.records.set(&in_use_mark(&entry), Bytes::new(), time_left);
            } else {
                unused += 1;
            }
        }
        let surplus = (others.len() + written.len()).saturating_sub(call.max_variants);
        let others_unused = others.iter().filter(|other| !other.is_in_use).count();
        let evicted = surplus.min(others_unused).max(surplus.saturating_sub(unused));
        for old in others.drain(..evicted.min(others.len())) {
            self.records.remove(&key.sibling(old.variant).entry());
        }
        let list = others.into_iter().map(|other| other.variant).chain(written);
        let list = list.flat_map(|variant| variant.0).collect();
        self.records.set_for_at_least(&variant_list(key, epoch), list, longest);
    }

    fn rank(&mut self, key: &Key) -> Rank {
        let (_, time_left) = self.records.get(&key.entry()).unwrap_or_default();
        let is_in_use = !time_left.is_zero() && self.records.get(&in_use_mark(key)).is_some();
        Rank { is_in_use, time_left, variant: key.variant }
    }
}

/// The lowest is the first to make room.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    is_in_use: bool,
    time_left: Duration,
    variant: Digest,
}

fn in_use_mark(key: &Key) -> String {
    format!("{}:in-use:{}", key.variants(), key.variant)
}

/// The name holds the epoch's id, so an invalidation starts a new list.
fn variant_list(key: &Key, epoch: &[u8]) -> String {
    format!("{}:{}", key.variants(), epoch_id(epoch))
}

fn epoch_id(epoch: &[u8]) -> &str {
    str::from_utf8(epoch).ok().and_then(|epoch| epoch.split(':').next()).unwrap_or_default()
}
