//! What happened in a simulation, and whether the promises allow it.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

use super::network::LATENCY;
use super::{COMPUTE_TIMEOUT, LEASE, NEAR_TTL, QUICK_COMPUTE, WAIT, tag_of};
use crate::cache::Name;
use crate::store::{AcquireReply, Call, Digest, Invalidation, Reply, Token, Validity};

/// The step orders events of the same millisecond.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct When {
    step: u64,
    at: Duration,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Scope {
    Key(usize),
    /// The tag of this key.
    Tag(usize),
    All,
}

#[derive(Debug)]
pub(super) struct Compute {
    pub process: usize,
    pub key: usize,
    pub began: When,
    pub ended: When,
}

#[derive(Debug)]
pub(super) struct Request {
    pub process: usize,
    pub near: bool,
    pub key: usize,
    pub began: When,
    pub ended: When,
    pub value: Option<usize>,
}

#[derive(Debug)]
pub(super) struct Write {
    pub process: usize,
    pub scope: Scope,
    pub began: When,
    pub returned: When,
    pub taken: bool,
}

/// A lease, as the replies that the store gave say it must be.
#[derive(Clone, Debug)]
pub(super) struct Lease {
    token: Token,
    end: Duration,
}

pub(super) struct History {
    pub computes: Vec<Compute>,
    pub requests: Vec<Request>,
    pub writes: Vec<Write>,
    start: Instant,
    steps: u64,
    faults: Vec<(usize, Duration)>,
    pauses: Vec<(usize, Duration, Duration)>,
    /// When the store took an invalidation of each resource or tag.
    voidings: Vec<(Digest, Duration)>,
    /// When a lease of each resource ran out, which voids its compute too.
    expiries: Vec<(Digest, Duration)>,
    /// When a value of each resource was stored.
    fills: Vec<(Digest, Duration)>,
    leases: HashMap<Digest, Lease>,
    /// The tokens whose fill was taken. A repeated fill gets the same reply.
    finished: Vec<Token>,
    trespass: Option<String>,
    /// When the store was saved, and when it restarted from that snapshot.
    rollback: Option<(Duration, Duration)>,
    heartbeats: Vec<Duration>,
    /// When each invalidation began, including the soft ones and those that were cancelled.
    write_starts: Vec<Duration>,
    /// A clear voids leases at different times, as each process learns of it. So from then on the
    /// history cannot tell who may hold a lease, and checks only what callers get.
    was_cleared: bool,
}

impl History {
    pub(super) fn new() -> Self {
        let (computes, requests, writes, faults, pauses, voidings, leases) = Default::default();
        let (start, steps, trespass) = (Instant::now(), 0, None);
        Self {
            computes,
            requests,
            writes,
            start,
            steps,
            faults,
            pauses,
            voidings,
            expiries: Vec::new(),
            fills: Vec::new(),
            leases,
            finished: Vec::new(),
            trespass,
            rollback: None,
            heartbeats: Vec::new(),
            write_starts: Vec::new(),
            was_cleared: false,
        }
    }

    pub(super) fn now(&mut self) -> When {
        self.steps += 1;
        When { step: self.steps, at: self.start.elapsed() }
    }

    pub(super) fn begin_write(&mut self) -> When {
        self.write_starts.push(self.start.elapsed());
        self.now()
    }

    pub(super) fn faulted(&mut self, process: usize) {
        self.faults.push((process, self.start.elapsed()));
    }

    pub(super) fn paused(&mut self, process: usize, length: Duration) {
        self.pauses.push((process, self.start.elapsed(), self.start.elapsed() + length));
    }

    pub(super) fn save(&mut self) -> HashMap<Digest, Lease> {
        self.rollback = Some((self.start.elapsed(), Duration::MAX));
        self.leases.clone()
    }

    pub(super) fn restore(&mut self, leases: HashMap<Digest, Lease>) {
        self.rollback = self.rollback.map(|(saved, _)| (saved, self.start.elapsed()));
        self.leases = leases;
    }

    /// Promise 2: only a lease's owner fills or renews, and nobody else ends it early.
    pub(super) fn observe(&mut self, call: &Call, reply: &Reply) {
        let now = self.start.elapsed();
        let expired = self.leases.extract_if(|_, lease| lease.end <= now);
        self.expiries.extend(expired.map(|(resource, lease)| (resource, lease.end)));
        let trespass = match (call, reply) {
            (Call::Acquire(call), Reply::Acquire(AcquireReply::Won { .. })) => {
                let new = Lease { token: call.token, end: now + call.lease };
                let lease = self.leases.entry(call.key.resource).or_insert(new);
                (lease.token != call.token).then_some("a lease was won while another held it")
            }
            (Call::Finish(call), Reply::Validity(validity)) => {
                let stored = &(*validity != Validity::Invalidated);
                let before = self.leases.len();
                self.leases.retain(|_, lease| lease.token != call.token);
                let owned = self.leases.len() < before || self.finished.contains(&call.token);
                self.finished.extend((*stored).then_some(call.token));
                self.fills.extend(
                    (*stored && !call.writes.is_empty()).then_some((call.key.resource, now)),
                );
                (*stored && !owned).then_some("a fill came without the lease")
            }
            (Call::Renew { owner, length, .. }, Reply::Flag(true)) => {
                let is_owner = |lease: &&mut Lease| owner.starts_with(&lease.token.with_epoch(b""));
                self.leases
                    .values_mut()
                    .filter(is_owner)
                    .for_each(|lease| lease.end = now + *length);
                None
            }
            (Call::Heartbeat(_), _) => {
                self.heartbeats.push(now);
                None
            }
            (Call::Invalidate(_, all), _) => {
                for item in all {
                    match item.what {
                        Invalidation::Resource(key) | Invalidation::Tag(key) => {
                            self.leases.remove(&key);
                            self.voidings.push((key, now));
                        }
                        Invalidation::Clear => self.was_cleared = true,
                        _ => {}
                    }
                }
                None
            }
            _ => None,
        };
        let report = trespass
            .filter(|_| !self.was_cleared)
            .map(|what| format!("promise 2: at {now:?} {what}"));
        self.trespass = self.trespass.take().or(report);
    }

    pub(super) fn check(&self, cap: Option<usize>, is_healthy: bool) -> Result<(), String> {
        self.trespass.clone().map_or(Ok(()), Err)?;
        for (index, later) in self.computes.iter().enumerate() {
            let running = || self.computes[..index].iter().filter(|it| it.ended > later.began);
            if let Some(earlier) =
                running().find(|it| it.key == later.key && !self.may_overlap(it, later))
            {
                return Err(format!("promise 1: {earlier:?} overlaps {later:?}"));
            }
            if running().filter(|it| (it.key, it.process) == (later.key, later.process)).count()
                >= 2
            {
                return Err(format!("promise 7: {later:?} is the third at once in its process"));
            }
            let is_calm =
                self.faults.is_empty() && self.pauses.is_empty() && self.rollback.is_none();
            if cap.is_some_and(|cap| {
                running().filter(|it| is_calm || it.process == later.process).count() >= cap
            }) {
                return Err(format!("{later:?} is over the cap of {cap:?}"));
            }
        }
        // A caller may wait for one compute in its own process and two elsewhere, and then for its
        // own. Each step takes a few calls, and a slow poll if a message is lost.
        let bound = 4 * (QUICK_COMPUTE + 10 * LATENCY) + LEASE;
        let is_starved = |it: &&Request| it.value.is_none() || it.ended.at - it.began.at > bound;
        if let Some(request) = self.requests.iter().find(is_starved).filter(|_| is_healthy) {
            return Err(format!(
                "promise 7: {request:?} of a healthy origin was not answered in time"
            ));
        }
        self.requests.iter().try_for_each(|request| self.check_request(request))
    }

    fn may_overlap(&self, earlier: &Compute, later: &Compute) -> bool {
        let resource = Name::of_value(&later.key.to_string()).resource();
        let voided = |from: Duration, to: Duration| {
            self.voidings.iter().any(|(key, at)| *key == resource && (from..=to).contains(at))
        };
        let (from, to) = (earlier.began.at, later.began.at);
        let troubled = [earlier.process, later.process].into_iter().any(|process| {
            self.has_fault(process, from.saturating_sub(LEASE), to)
                || self.pause_within(process, from.saturating_sub(LEASE), to) > Duration::ZERO
        });
        // After several voided computes in a row, each process computes for itself.
        let (tag, recently) =
            (Digest::of(tag_of(later.key)), from.saturating_sub(WAIT + COMPUTE_TIMEOUT)..=to);
        // A flight that queues for a slot can count them for as long as no value is stored.
        let last_fill = self.fills.iter().rfind(|(key, at)| *key == resource && *at < from);
        let in_a_row = last_fill.map_or(Duration::ZERO, |(_, at)| *at).min(*recently.start())..=to;
        let covers =
            |(what, at): &&(Digest, _)| [resource, tag].contains(what) && in_a_row.contains(at);
        let was_rolled_back = self.rollback.is_some_and(|(_, restart)| recently.contains(&restart));
        let voided_recently = self.voidings.iter().chain(&self.expiries).filter(covers).count();
        if voided_recently >= 2 || was_rolled_back || self.was_cleared {
            return true;
        }
        match (troubled, earlier.process == later.process) {
            (false, _) => voided(from.saturating_sub(3 * LATENCY), to),
            (true, false) => true,
            // The flight may be much older than its compute, and the invalidation replayed later.
            (true, true) => voided(from.saturating_sub(WAIT), Duration::MAX),
        }
    }

    fn check_request(&self, request: &Request) -> Result<(), String> {
        let Request { process, key, began, ended, .. } = *request;
        let bound =
            WAIT + COMPUTE_TIMEOUT + 2 * LEASE + self.pause_within(process, began.at, ended.at);
        if ended.at - began.at > bound {
            return Err(format!("promise 6: {request:?} took too long"));
        }
        let Some(compute) = request.value.map(|value| &self.computes[value]) else { return Ok(()) };
        let trust = if request.near { NEAR_TTL } else { Duration::ZERO };
        let cut_off = self.has_fault(process, began.at.saturating_sub(trust + LATENCY), ended.at);
        let forbids = |write: &&Write| {
            let covers = match write.scope {
                Scope::Key(written) => written == key,
                Scope::Tag(written) => tag_of(written) == tag_of(key),
                Scope::All => true,
            };
            let is_known = write.process == process
                || (write.taken && !cut_off && write.returned.at + trust <= began.at);
            covers
                && is_known
                && !self.may_be_lost(write, request)
                && compute.began < write.began
                && write.returned < began
        };
        match self.writes.iter().find(forbids) {
            Some(write) => Err(format!("promise 3: {request:?} got {compute:?} after {write:?}")),
            None if compute.key != key => Err(format!("{request:?} got {compute:?}")),
            None => Ok(()),
        }
    }

    /// A write that the store has lost must be replayed within about `near_ttl`. That needs a
    /// counter in the snapshot, time for the write's message to be heard, and no other write that
    /// raises the count again before the processes have looked at it.
    fn may_be_lost(&self, write: &Write, request: &Request) -> bool {
        let Some((saved, restart)) = self.rollback else { return false };
        let first_look = self.heartbeats.iter().find(|at| **at > restart).unwrap_or(&Duration::MAX);
        let unseen = restart.saturating_sub(2 * LATENCY)..=(restart + 2 * LATENCY).max(*first_look);
        let is_replayable = !self.write_starts.iter().any(|at| unseen.contains(at))
            && self.heartbeats.first().is_some_and(|first| *first + 10 * LATENCY < saved)
            && write.returned.at + 5 * LATENCY < restart;
        (write.returned.at >= saved && write.began.at <= restart && request.ended.at >= restart)
            && (!is_replayable || request.began.at < restart + 2 * NEAR_TTL + 10 * LATENCY)
    }

    fn has_fault(&self, process: usize, from: Duration, to: Duration) -> bool {
        self.faults.iter().any(|(who, at)| *who == process && (from..=to).contains(at))
    }

    fn pause_within(&self, process: usize, from: Duration, to: Duration) -> Duration {
        let own = self.pauses.iter().filter(|(who, ..)| *who == process);
        own.map(|(_, start, end)| to.min(*end).saturating_sub(from.max(*start))).sum()
    }
}
