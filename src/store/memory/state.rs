//! All that a memory store holds.

use std::collections::HashMap;
use std::time::SystemTime;

use bytes::Bytes;
use tokio::time::Instant;

use super::records::Records;
use super::shares::Shares;
use super::tags::Tags;
use super::writes::Writes;
use crate::store::keys::Namespace;

#[derive(Clone)]
pub(crate) struct State {
    pub(super) records: Records,
    /// Leases, locks, counters and generations, which are never evicted.
    pub(super) leases: Records,
    pub(super) tags: HashMap<Namespace, Tags>,
    pub(super) writes: HashMap<Namespace, Writes>,
    pub(super) shares: HashMap<String, Shares>,
    pub(super) created: Instant,
    last_number: u64,
    /// The channels and messages that calls have published.
    pub outbox: Vec<(String, Bytes)>,
}

impl State {
    pub(crate) fn new(limit: usize) -> Self {
        Self {
            records: Records::new(limit),
            leases: Records::new(usize::MAX),
            tags: HashMap::new(),
            writes: HashMap::new(),
            shares: HashMap::new(),
            created: Instant::now(),
            last_number: 0,
            outbox: Vec::new(),
        }
    }

    /// Follows the clock, so that fencing numbers grow across a restart too.
    pub(super) fn next_number(&mut self) -> u64 {
        let micros = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
        self.last_number = u64::try_from(micros).unwrap_or(0).max(self.last_number + 1);
        self.last_number
    }

    /// How many records, leases and slots have not expired.
    #[cfg(test)]
    pub(crate) fn live_records(&mut self) -> usize {
        self.records.remove_expired();
        self.leases.remove_expired();
        let slots = self.shares.values().map(|shares| shares.held(self.created.elapsed()));
        self.records.len() + self.leases.len() + slots.sum::<usize>()
    }
}
