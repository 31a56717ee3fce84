//! What the store did in one run, worked out from its calls and replies alone. The ledger keeps its
//! own account of who owns each lease, which is the check of promise 2.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;

use super::history::{VersionId, When};
use super::origin::id_of_body;
use super::shards::Topology;
use crate::store::{
    Acquire, AcquireMode, AcquireReply, Call, Digest, Entry, Exchange, Finish, Invalidation, Key,
    Reply, Share, Token, Validity,
};

#[derive(Debug)]
pub(super) struct Lease {
    pub process: usize,
    pub key: Key,
    token: Token,
    epoch: Bytes,
    /// `set` took it.
    pub is_forced: bool,
    /// A call won it that came after its own release, or after a copy of itself.
    pub is_repeat: bool,
    pub won: When,
    /// When its owner filled or released, whether or not the store still had the lease.
    pub released: When,
    pub expired: Option<Duration>,
    has_finished: bool,
}

/// A lease that the store must still respect.
#[derive(Clone, Copy)]
struct Held {
    /// An index into [`Ledger::leases`].
    lease: usize,
    until: Duration,
}

#[derive(Debug)]
pub(super) struct Fill {
    pub version: VersionId,
    pub when: When,
    /// Zero if the entry was stale, or marked stale, from the start.
    pub fresh: Duration,
}

/// What one process may use of one limit.
#[derive(Debug)]
pub(super) struct HeldShare {
    pub slots: usize,
    until: Duration,
}

/// A share that the store has given, and what the others had then.
#[derive(Debug)]
pub(super) struct Granted {
    pub when: When,
    pub slots: usize,
    pub of_others: usize,
    pub limit: usize,
}

/// An invalidation that the store has made.
#[derive(Debug)]
pub(super) struct Made {
    pub process: usize,
    pub what: Invalidation,
    pub shard: usize,
    pub when: When,
    pub is_replay: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Failover {
    pub shard: usize,
    /// The shard lost its writes from then on.
    pub saved: When,
    pub restarted: When,
}

/// The ledger's part of a snapshot.
pub(super) struct SavedLeases(Vec<(Digest, Held)>);

pub(super) struct Ledger {
    topology: Topology,
    pub leases: Vec<Lease>,
    /// By variant.
    held: BTreeMap<Digest, Held>,
    /// The tokens of all fills and releases.
    finished: Vec<Token>,
    pub fills: Vec<Fill>,
    /// By process, and by whether the limit is the adaptive one.
    pub shares: BTreeMap<(usize, bool), HeldShare>,
    pub grants: Vec<Granted>,
    pub invalidations: Vec<Made>,
    pub heartbeats: Vec<When>,
    pub evictions: Vec<When>,
    pub failover: Option<Failover>,
    /// How many calls promise 2 applied to.
    pub owner_checks: u64,
    pub trespass: Option<String>,
}

impl Ledger {
    pub(super) fn new(topology: Topology) -> Self {
        Self {
            topology,
            leases: Vec::new(),
            held: BTreeMap::new(),
            finished: Vec::new(),
            fills: Vec::new(),
            shares: BTreeMap::new(),
            grants: Vec::new(),
            invalidations: Vec::new(),
            heartbeats: Vec::new(),
            evictions: Vec::new(),
            failover: None,
            owner_checks: 0,
            trespass: None,
        }
    }

    /// `made` are the invalidations that the call has announced.
    pub(super) fn observe(
        &mut self,
        process: usize,
        call: &Call,
        reply: &Reply,
        made: &[Invalidation],
        now: When,
    ) {
        self.expire(now);
        for what in made {
            self.note_invalidation(process, call, *what, now);
        }
        match (call, reply) {
            (Call::Acquire(call), Reply::Acquire(AcquireReply::Won { epoch, generation, .. })) => {
                let generation = generation.as_ref().unwrap_or(&call.generation);
                self.note_win(process, call, epoch, &generation.epoch_prefix(), now);
            }
            (Call::KeepEpoch { key, generation, .. }, _) => {
                self.void_other_generations(key.resource, generation);
            }
            (Call::Finish(call), Reply::Validity(validity)) => {
                self.note_finish(call, *validity, now);
            }
            (Call::Release { key, token }, _) => {
                self.finished.push(*token);
                self.note_release(key.variant, *token, now);
            }
            (Call::Renew { key, owner, length }, Reply::Flag(true)) => {
                self.note_renewal(key, owner, *length, now);
            }
            (Call::Exchange(call), Reply::Share(share)) => {
                self.note_share(process, call, share, now)
            }
            (Call::Heartbeat(_), _) => self.heartbeats.push(now),
            _ => {}
        }
    }

    fn expire(&mut self, now: When) {
        for (_, held) in self.held.extract_if(.., |_, held| held.until <= now.at) {
            self.leases[held.lease].expired = Some(held.until);
        }
    }

    fn note_invalidation(&mut self, process: usize, call: &Call, what: Invalidation, when: When) {
        if let Invalidation::Resource(resource) = what {
            self.void(resource);
        }
        let is_replay = match call {
            Call::Invalidate(_, all) => all.iter().all(|item| item.lost_as.is_some()),
            _ => false,
        };
        let shard = self.topology.shard_of_invalidation(what);
        self.invalidations.push(Made { process, what, shard, when, is_replay });
    }

    pub(super) fn void(&mut self, resource: Digest) {
        self.held.retain(|_, held| self.leases[held.lease].key.resource != resource);
    }

    /// A clear voids a lease when the next epoch of its resource is started.
    fn void_other_generations(&mut self, resource: Digest, prefix: &[u8]) {
        self.held.retain(|_, held| {
            let lease = &self.leases[held.lease];
            lease.key.resource != resource || lease.epoch.starts_with(prefix)
        });
    }

    fn note_win(
        &mut self,
        process: usize,
        call: &Acquire,
        epoch: &Bytes,
        prefix: &[u8],
        now: When,
    ) {
        self.owner_checks += 1;
        self.void_other_generations(call.key.resource, prefix);
        match self.held.get(&call.key.variant) {
            Some(held) if self.leases[held.lease].token == call.token => return,
            Some(_) => self.report("a lease was won while another process held it", now),
            None => {}
        }
        let held = Held { lease: self.leases.len(), until: now.at + call.lease };
        self.held.insert(call.key.variant, held);
        self.leases.push(Lease {
            process,
            key: call.key.clone(),
            token: call.token,
            epoch: epoch.clone(),
            is_forced: call.mode == AcquireMode::Force,
            is_repeat: self.finished.contains(&call.token)
                || self.leases.iter().any(|lease| lease.token == call.token),
            won: now,
            released: When::NEVER,
            expired: None,
            has_finished: false,
        });
    }

    fn note_finish(&mut self, call: &Finish, validity: Validity, now: When) {
        self.owner_checks += 1;
        self.finished.push(call.token);
        let is_owner = self.note_release(call.key.variant, call.token, now);
        let is_taken = validity != Validity::Invalidated;
        // A repeated call gets the same reply as the first.
        let mut is_repeat = false;
        for lease in self.leases.iter_mut().filter(|lease| lease.token == call.token) {
            is_repeat |= lease.has_finished;
            lease.has_finished |= is_taken;
        }
        if is_taken && !is_owner && !is_repeat {
            self.report("a fill was taken without the lease", now);
        }
        if is_taken
            && is_owner
            && let Some(write) = &call.value
            && let Some(entry) = Entry::decode(write.encoded.clone())
            && let Some(version) = id_of_body(&entry.body)
        {
            let is_current = validity == Validity::Current;
            let fresh = if is_current { entry.head.lifetime.fresh } else { Duration::ZERO };
            self.fills.push(Fill { version, when: now, fresh });
        }
    }

    /// Returns whether the token held the lease.
    fn note_release(&mut self, variant: Digest, token: Token, now: When) -> bool {
        let held = self.held.get(&variant);
        let is_owner = held.is_some_and(|held| self.leases[held.lease].token == token);
        if is_owner {
            self.held.remove(&variant);
        }
        for lease in self.leases.iter_mut().filter(|lease| lease.token == token) {
            lease.released = lease.released.min(now);
        }
        is_owner
    }

    fn note_renewal(&mut self, name: &str, owner: &[u8], length: Duration, now: When) {
        self.owner_checks += 1;
        let mut all = self.held.values_mut();
        let Some(held) = all.find(|held| self.leases[held.lease].key.lease() == name) else {
            return;
        };
        if owner.starts_with(&self.leases[held.lease].token.with_epoch(b"")) {
            held.until = held.until.max(now.at + length);
        } else {
            self.report("a lease was renewed by another than its owner", now);
        }
    }

    fn note_share(&mut self, process: usize, call: &Exchange, share: &Share, when: When) {
        let is_adaptive = call.adaptive.is_some();
        let others = self.shares.iter().filter(|((other, kind), held)| {
            *other != process && *kind == is_adaptive && held.until > when.at
        });
        let of_others = others.map(|(_, held)| held.slots).sum();
        if share.slots > 0 {
            self.grants.push(Granted { when, slots: share.slots, of_others, limit: share.limit });
        }
        let slots = share.slots.max(call.claim.holding);
        self.shares
            .insert((process, is_adaptive), HeldShare { slots, until: when.at + call.length });
    }

    fn report(&mut self, what: &str, now: When) {
        self.trespass.get_or_insert_with(|| format!("at {now:?} {what}"));
    }

    pub(super) fn save(&self, shard: usize) -> SavedLeases {
        let held = self.held.iter().map(|(variant, held)| (*variant, *held));
        SavedLeases(held.filter(|(_, held)| self.shard_of(held) == shard).collect())
    }

    pub(super) fn restore(&mut self, saved: SavedLeases, failover: Failover) {
        let mut held = std::mem::take(&mut self.held);
        held.retain(|_, held| self.shard_of(held) != failover.shard);
        held.extend(saved.0);
        self.held = held;
        self.failover = Some(failover);
    }

    fn shard_of(&self, held: &Held) -> usize {
        self.topology.shard_of(self.leases[held.lease].key.resource)
    }
}
