//! The simulated Redis: memory stores that answer as one server, a cluster or a sharding proxy does.

use bytes::Bytes;

use crate::store::memory::State;
use crate::store::{Call, Count, Digest, Heartbeat, Invalidation, Reply, StoreError};

const SHARDS: usize = 3;

/// It has the records of the whole namespace: its tags, its generation and its slots.
const NAMESPACE_SHARD: usize = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Topology {
    OneServer,
    /// Each shard has its own count of invalidations.
    Cluster,
    /// Nothing counts the invalidations.
    Proxy,
}

pub(super) struct Message {
    pub shard: usize,
    pub channel: String,
    pub payload: Bytes,
}

impl Topology {
    pub(super) fn shards(self) -> usize {
        if self == Self::OneServer { 1 } else { SHARDS }
    }

    pub(super) fn shard_of(self, resource: Digest) -> usize {
        usize::from(resource.0[0]) % self.shards()
    }

    pub(super) fn shard_of_invalidation(self, what: Invalidation) -> usize {
        match what {
            Invalidation::Tag(_) | Invalidation::MarkTagStale(_) | Invalidation::Clear => {
                NAMESPACE_SHARD
            }
            _ => self.shard_of(what.digest()),
        }
    }

    /// Returns `None` for a call that may go to every shard.
    pub(super) fn shard_of_call(self, call: &Call) -> Option<usize> {
        let key = match call {
            Call::Read { key, .. } | Call::ReadEpoch(key) | Call::KeepEpoch { key, .. } => key,
            Call::Release { key, .. } | Call::ClearOutcome(key) => key,
            Call::KeepVoided { key, .. } | Call::SetOutcome { key, .. } => key,
            Call::Acquire(call) => &call.key,
            Call::Finish(call) => &call.key,
            Call::Invalidate(_, all) => return Some(self.shard_of_invalidation(all[0].what)),
            Call::Renew { key, .. } => return Some(self.shard_of_record(key)),
            Call::Heartbeat(_) | Call::Epochs { .. } | Call::Touch(_) => return None,
            _ => return Some(NAMESPACE_SHARD),
        };
        Some(self.shard_of(key.resource))
    }

    /// A record's name has its resource in braces.
    fn shard_of_record(self, name: &str) -> usize {
        let resource = name.split('{').nth(1).expect("the record belongs to a resource");
        let first_byte = u8::from_str_radix(&resource[..2], 16).expect("a digest is in hex");
        usize::from(first_byte) % self.shards()
    }
}

pub(super) struct Shards {
    topology: Topology,
    pub states: Vec<State>,
}

impl Shards {
    pub(super) fn new(topology: Topology) -> Self {
        Self { topology, states: vec![State::new(1 << 22); topology.shards()] }
    }

    pub(super) fn apply(&mut self, call: Call) -> Result<Reply, StoreError> {
        let topology = self.topology;
        if topology == Topology::OneServer {
            return self.states[0].apply(call);
        }
        if let Some(shard) = topology.shard_of_call(&call) {
            return self.states[shard].apply_as_shard(call);
        }
        match call {
            Call::Heartbeat(call) => Ok(Reply::Counts(self.heartbeat(&call)?)),
            Call::Epochs { namespace, resources, keep } => {
                let mut epochs = Vec::new();
                for resource in resources {
                    let namespace = namespace.clone();
                    let call = Call::Epochs { namespace, resources: vec![resource], keep };
                    let state = &mut self.states[topology.shard_of(resource)];
                    if let Reply::Epochs(found) = state.apply(call)? {
                        epochs.extend(found);
                    }
                }
                Ok(Reply::Epochs(epochs))
            }
            call => {
                for state in &mut self.states {
                    state.apply(call.clone())?;
                }
                Ok(Reply::Flag(true))
            }
        }
    }

    fn heartbeat(&mut self, call: &Heartbeat) -> Result<Vec<Count>, StoreError> {
        let mut counts = Vec::new();
        if self.topology == Topology::Proxy {
            return Ok(counts);
        }
        for (state, index) in self.states.iter_mut().zip(0..) {
            let new_counter = call.new_counter + index;
            let call = Call::Heartbeat(Heartbeat { new_counter, ..call.clone() });
            if let Reply::Counts(found) = state.apply(call)? {
                counts.extend(found);
            }
        }
        Ok(counts)
    }

    /// Takes the messages that the last call has published.
    pub(super) fn take_messages(&mut self) -> Vec<Message> {
        let mut messages = Vec::new();
        for (shard, state) in self.states.iter_mut().enumerate() {
            for (channel, payload) in state.outbox.drain(..) {
                messages.push(Message { shard, channel, payload });
            }
        }
        messages
    }

    pub(super) fn live_records(&mut self) -> usize {
        self.states.iter_mut().map(State::live_records).sum()
    }
}
