//! What the simulation needs to make a cluster of several memory stores, and to evict from them.

use std::time::Duration;

use super::state::State;
use crate::redis::StoreError;
use crate::store::call::{Acquire, AcquireMode, Call};
use crate::store::entry::{Validity, epoch_validity};
use crate::store::reply::{AcquireReply, Reply};
use crate::store::token::Token;

impl State {
    /// Answers as one shard does, whose scripts reach only the records of one resource.
    pub(crate) fn apply_as_shard(&mut self, call: Call) -> Result<Reply, StoreError> {
        let mut reply = match call {
            Call::Acquire(call) => self.acquire_as_shard(call)?,
            call => self.apply(call)?,
        };
        match &mut reply {
            Reply::Found(found) => found.generation = None,
            Reply::Acquire(AcquireReply::Won { tags, generation, .. }) => {
                *tags = None;
                *generation = None;
            }
            _ => {}
        }
        Ok(reply)
    }

    /// The generation that the caller knows stands in for the record during the call.
    fn acquire_as_shard(&mut self, call: Acquire) -> Result<Reply, StoreError> {
        self.records.remove_expired();
        self.leases.remove_expired();
        if self.is_held_in_other_generation(&call) {
            return Ok(Reply::Acquire(AcquireReply::OtherGeneration));
        }
        let name = call.key.namespace.generation();
        let record = self.leases.get(&name);
        self.leases.set(&name, call.generation.0.clone(), Duration::from_secs(1));
        let reply = self.apply(Call::Acquire(call));
        match record {
            Some((generation, left)) => self.leases.set(&name, generation, left),
            None => self.leases.remove(&name),
        }
        reply
    }

    fn is_held_in_other_generation(&mut self, call: &Acquire) -> bool {
        if call.mode == AcquireMode::Force || call.is_generation_confirmed {
            return false;
        }
        let Some((lease, _)) = self.leases.get(&call.key.lease()) else { return false };
        let lease_epoch = &lease[Token::with_epoch(&call.token, b"").len()..];
        let epoch = self.records.value(&call.key.epoch());
        !epoch.starts_with(&call.generation.epoch_prefix())
            && epoch_validity(lease_epoch, &epoch) != Validity::Invalidated
    }

    pub(crate) fn evict(&mut self, name: &str) {
        self.records.remove(name);
    }
}
