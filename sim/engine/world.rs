//! The store, the network in front of it, and the record of all that happens.
//!
//! The network delays, drops and repeats calls, and delays and drops messages. It also pauses
//! processes, cuts them off, and makes a shard lose its latest writes.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::time::sleep;

use super::history::{Clock, History, Trouble, TroubleKind, When};
use super::ledger::{Failover, Ledger};
use super::scenario::{LEASE, MESSAGE_DELAY, PROCESSES, Scenario, chance, ms, up_to};
use super::shards::{Message, Shards};
use super::trace::Trace;
use crate::redis::Hub;
use crate::store::{Announcement, Call, Reply, StoreError};

pub(super) struct World {
    pub scenario: Scenario,
    pub trace: Trace,
    pub hubs: [Arc<Hub>; PROCESSES],
    state: Mutex<State>,
}

pub(super) struct State {
    pub clock: Clock,
    pub history: History,
    pub ledger: Ledger,
    pub shards: Shards,
    pub machines: [Machine; PROCESSES],
    /// Each restart of a shard gives every process new connections.
    pub restarts: u64,
}

#[derive(Default)]
pub(super) struct Machine {
    pub paused_until: Duration,
    cuts: Vec<Cut>,
    /// The messages on their way. Those of one shard keep their order.
    inbox: VecDeque<Arc<Message>>,
}

struct Cut {
    /// `None` for all shards.
    shard: Option<usize>,
    until: Duration,
}

impl State {
    /// Whether the process cannot reach that shard or, with `None`, some shard.
    pub(super) fn is_cut(&self, process: usize, shard: Option<usize>) -> bool {
        self.machines[process].cuts.iter().any(|cut| {
            let is_same_shard = cut.shard.is_none() || shard.is_none() || cut.shard == shard;
            is_same_shard && cut.until > self.clock.elapsed()
        })
    }

    pub(super) fn note_trouble(&mut self, process: usize, kind: TroubleKind, length: Duration) {
        let from = self.clock.elapsed();
        self.history.troubles.push(Trouble { process, kind, from, to: from + length });
    }
}

impl World {
    pub(super) fn new(scenario: Scenario, trace: Trace) -> Arc<Self> {
        let state = State {
            clock: Clock::new(),
            history: History::default(),
            ledger: Ledger::new(scenario.topology),
            shards: Shards::new(scenario.topology),
            machines: Default::default(),
            restarts: 0,
        };
        let hubs = std::array::from_fn(|_| Arc::new(Hub::direct()));
        Arc::new(Self { scenario, trace, hubs, state: Mutex::new(state) })
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Adds to the history at this moment.
    pub(super) fn record<T>(&self, change: impl FnOnce(&mut History, When) -> T) -> T {
        let state = &mut *self.lock();
        change(&mut state.history, state.clock.now())
    }

    /// A call has reached the store.
    pub(super) fn apply(
        self: &Arc<Self>,
        process: usize,
        call: &Call,
    ) -> Result<Reply, StoreError> {
        let state = &mut *self.lock();
        let now = state.clock.now();
        let reply = state.shards.apply(call.clone())?;
        self.trace.call(now, process, call, &reply);
        let messages = state.shards.take_messages();
        let mut made = Vec::new();
        if matches!(call, Call::Invalidate(..) | Call::Acquire(_)) {
            let announcements =
                messages.iter().filter_map(|message| Announcement::from_message(&message.payload));
            made.extend(announcements.flat_map(|announcement| announcement.all));
        }
        state.ledger.observe(process, call, &reply, &made, now);
        for message in messages {
            self.publish(state, &Arc::new(message));
        }
        Ok(reply)
    }

    fn publish(self: &Arc<Self>, state: &mut State, message: &Arc<Message>) {
        let shard = message.shard;
        for process in 0..PROCESSES {
            if chance(self.scenario.message_loss) || state.is_cut(process, Some(shard)) {
                continue;
            }
            state.machines[process].inbox.push_back(message.clone());
            let world = self.clone();
            tokio::spawn(async move {
                sleep(up_to(MESSAGE_DELAY)).await;
                world.deliver_next(process, shard);
            });
        }
    }

    fn deliver_next(&self, process: usize, shard: usize) {
        let mut state = self.lock();
        let inbox = &mut state.machines[process].inbox;
        let first = inbox.iter().position(|message| message.shard == shard);
        let Some(message) = first.and_then(|index| inbox.remove(index)) else { return };
        self.trace.message(state.clock.now(), process, &message);
        drop(state);
        self.hubs[process].deliver(&message.channel, &message.payload, Some(0));
    }

    /// Pauses the process, or cuts it off. To the store, a crash is a cut that lasts.
    pub(super) fn harm(&self, process: usize) {
        let shard = fastrand::usize(..self.scenario.topology.shards());
        match fastrand::u8(..10) {
            0 => self.cut(process, None, ms(20_000)),
            1..3 => self.cut(process, None, up_to(2 * LEASE)),
            3..5 => self.cut(process, Some(shard), up_to(2 * LEASE)),
            _ => self.pause(process, up_to(3 * LEASE)),
        }
    }

    fn cut(&self, process: usize, shard: Option<usize>, length: Duration) {
        let state = &mut *self.lock();
        let until = state.clock.elapsed() + length;
        state.machines[process].cuts.push(Cut { shard, until });
        state.note_trouble(process, TroubleKind::Blind, length);
    }

    fn pause(&self, process: usize, length: Duration) {
        let state = &mut *self.lock();
        let machine = &mut state.machines[process];
        machine.paused_until = machine.paused_until.max(state.clock.elapsed() + length);
        state.note_trouble(process, TroubleKind::Paused, length);
    }

    /// Replaces one shard by a replica that is `lag` behind.
    pub(super) async fn fail_over(&self, lag: Duration) {
        let shard = fastrand::usize(..self.scenario.topology.shards());
        let saved = self.lock().clock.now();
        let replica = self.lock().shards.states[shard].clone();
        let leases = self.lock().ledger.save(shard);
        sleep(lag).await;

        let state = &mut *self.lock();
        let failover = Failover { shard, saved, restarted: state.clock.now() };
        self.trace.note(format_args!("{failover:?}"));
        state.shards.states[shard] = replica;
        state.ledger.restore(leases, failover);
        state.restarts += 1;
        for process in 0..PROCESSES {
            state.machines[process].inbox.retain(|message| message.shard != shard);
            let to = failover.restarted.at + LEASE;
            let kind = TroubleKind::Disturbed;
            state.history.troubles.push(Trouble { process, kind, from: saved.at, to });
        }
    }

    /// Evicts the entry or the epoch of some key that has been computed.
    pub(super) fn evict(&self) {
        let state = &mut *self.lock();
        let Some(lease) = fastrand::choice(&state.ledger.leases) else { return };
        let key = lease.key.clone();
        let shard = &mut state.shards.states[self.scenario.topology.shard_of(key.resource)];
        if chance(50) {
            shard.evict(&key.entry());
        } else {
            shard.evict(&key.epoch());
            state.ledger.void(key.resource);
        }
        let now = state.clock.now();
        self.trace.note(format_args!("{now:?} eviction of @{}", key.variant.0[0]));
        state.ledger.evictions.push(now);
    }
}
