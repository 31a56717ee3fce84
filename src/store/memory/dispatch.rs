//! The memory store as a back end: it gives each call to the part that answers it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;

use super::shares::Shares;
use super::state::State;
use crate::redis::{Hub, StoreError};
use crate::store::backend::Backend;
use crate::store::call::Call;
use crate::store::diagnosis::Diagnosis;
use crate::store::entry::Validity;
use crate::store::keys::{Key, lock_channel, process_name};
use crate::store::reply::{Epoch, Found, Reply, Runs};
use crate::store::token::Token;

pub(crate) struct Memory {
    state: Mutex<State>,
    hub: Arc<Hub>,
}

impl Memory {
    pub(crate) fn new(limit: usize) -> Self {
        Self { state: Mutex::new(State::new(limit)), hub: Arc::new(Hub::direct()) }
    }
}

impl Backend for Memory {
    fn call(&self, call: Call) -> BoxFuture<'_, Result<Reply, StoreError>> {
        let mut state = self.state.lock();
        let reply = state.apply(call);
        for (channel, message) in state.outbox.drain(..) {
            self.hub.deliver(&channel, &message, Some(0));
        }
        Box::pin(std::future::ready(reply))
    }

    fn hub(&self) -> &Arc<Hub> {
        &self.hub
    }
}

impl State {
    pub(crate) fn apply(&mut self, call: Call) -> Result<Reply, StoreError> {
        self.records.remove_expired();
        self.leases.remove_expired();
        Ok(match call {
            Call::Read { key, .. } => {
                let (stored, left) = self.records.get(&key.entry()).unzip();
                let epoch = self.records.value(&key.epoch());
                Reply::Found(Found {
                    epoch,
                    stored: stored.unwrap_or_default(),
                    generation: Some(self.leases.value(&key.namespace.generation())),
                    left,
                })
            }
            Call::ReadEpoch(key) => Reply::Epoch(Epoch(self.records.value(&key.epoch()))),
            Call::KeepEpoch { key, keep, generation } => {
                Reply::Epoch(Epoch(self.keep_epoch(&key, keep, &generation)))
            }
            Call::Epochs { namespace, resources, keep } => {
                let epoch =
                    |resource| self.extend_epoch(&Key::plain(namespace.clone(), resource), keep);
                Reply::Epochs(resources.into_iter().map(epoch).collect())
            }
            Call::ReadGeneration(namespace) => Reply::Generation(self.generation(&namespace)),
            Call::KeepGeneration { namespace, keep } => {
                Reply::Generation(self.keep_generation(&namespace, keep))
            }
            Call::ScanVariants(key) => {
                let names = self.records.names().chain(self.leases.names());
                Reply::Variants(names.filter_map(|name| key.variant_of(name)).collect())
            }
            Call::Holder(key) => {
                let epoch =
                    |(lease, _): (Bytes, _)| lease.slice(Token::new().with_epoch(b"").len()..);
                Reply::Holder(
                    self.leases.get(&key.lease()).map(|lease| (epoch(lease), process_name())),
                )
            }
            Call::Diagnose(_) => Reply::Diagnosis(Diagnosis::default()),
            Call::Acquire(call) => Reply::Acquire(self.acquire(call)),
            Call::Finish(call) => Reply::Validity(self.finish(call)?),
            Call::Release { key, token } => Reply::Flag(self.release(&key, token)),
            Call::KeepVoided { key, write, .. } => {
                self.keep_voided(&key, write);
                Reply::Flag(true)
            }
            Call::SetOutcome { key, record, keep } => {
                self.records.set(&key.outcome(), record, keep);
                self.announce_release(&key);
                Reply::Flag(true)
            }
            Call::ClearOutcome(key) => {
                self.records.remove(&key.outcome());
                Reply::Flag(true)
            }
            Call::Renew { key, owner, length } => {
                let owned = self.leases.value(&key) == owner;
                if owned {
                    self.leases.set_for_at_least(&key, owner, length);
                }
                Reply::Flag(owned)
            }
            Call::Invalidate(namespace, all) => Reply::Count(self.invalidate(&namespace, &all)),
            Call::Heartbeat(call) => Reply::Counts(vec![self.heartbeat(&call)]),
            Call::NoteWrites { namespace, written } => {
                for digest in written {
                    self.note_write(&namespace, digest);
                }
                Reply::Flag(true)
            }
            // This store ends with its process, so it never comes back with older data.
            Call::Runs { .. } => Reply::Runs(Runs::default()),
            Call::LastWrite { namespace, among } => {
                Reply::Age(self.writes.get(&namespace).and_then(|writes| writes.last(&among)))
            }
            Call::Touch(all) => {
                for entry in &all {
                    self.touch(entry);
                }
                Reply::Flag(true)
            }
            Call::TagPosition { namespace, .. } => {
                Reply::TagPosition(self.tags.entry(namespace).or_default().position())
            }
            Call::CheckTags { namespace, position, tags, .. } => {
                let record = self.tags.get(&namespace);
                Reply::Validity(
                    record.map_or(Validity::Invalidated, |record| record.validity(position, &tags)),
                )
            }
            Call::Exchange(call) => {
                let shares = self.shares.entry(call.shares()).or_default();
                let (share, is_news) = shares.exchange(&call, self.created.elapsed());
                if is_news {
                    self.outbox.push((call.namespace.shortages(), Bytes::from_static(b"short")));
                }
                Reply::Share(share)
            }
            Call::Rule(namespace) => {
                let rule = self.shares.get(&namespace.shares()).map(Shares::rule);
                Reply::Rule(rule.unwrap_or_default())
            }
            Call::Lock { key, token, length } => Reply::Locked(self.lock(&key, token, length)),
            Call::Unlock { key, token } => Reply::Flag(self.unlock(&key, token)),
            Call::Probe => Reply::Flag(true),
        })
    }

    fn lock(&mut self, key: &str, token: Token, length: Duration) -> Result<u64, Duration> {
        match self.leases.get(key) {
            Some((owner, left)) if owner != token.to_string() => return Err(left),
            Some(_) => {}
            None => self.leases.set(key, token.to_string().into(), length),
        }
        Ok(self.next_number())
    }

    fn unlock(&mut self, key: &str, token: Token) -> bool {
        let owned = self.leases.value(key) == token.to_string();
        if owned {
            self.leases.remove(key);
            self.outbox.push((lock_channel(key), Bytes::from_static(b"released")));
        }
        owned
    }
}
