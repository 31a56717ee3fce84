//! The limits on what runs at the origin: `max_local_computes` in this process, and across the fleet
//! `max_recomputes` and the adaptive limit. One queue serves them all.
//!
//! Each process admits its requests by itself ([`admission`]), in a fixed [`order`] and up to its
//! [`share`] of each limit. No request waits for the store to admit it, unless the process has to
//! ask for more. A task of its own does the asking ([`exchange`]).

mod adaptive;
mod admission;
mod batch;
mod exchange;
mod lanes;
mod meter;
#[cfg(test)]
#[path = "../../sim/limit/mod.rs"]
mod model;
mod order;
mod queue;
mod rule;
mod share;
mod source;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub(crate) use self::admission::Answer;
pub(crate) use self::batch::{BatchKey, BatchSlot};
use self::exchange::Exchanger;
pub(crate) use self::order::{Kind, Priority};
use self::queue::Queue;
pub(crate) use self::queue::{Need, Slot, Ticket};
pub(crate) use self::source::{
    HeldSlot, ParentSlot, Precedence, SlotNews, SlotRequest, SlotSource,
};
use crate::config::Config;
use crate::stats::Stats;
use crate::store::{Diagnosis, Namespace, Store};

#[derive(Clone, Default)]
pub(crate) struct Shutdown {
    /// Counts the leases that are held or being asked for, and the writes whose callers have left.
    /// Closed when a shutdown begins.
    pub holds: TaskTracker,
    /// Cancelled when the shutdown's grace is over.
    pub deadline: CancellationToken,
}

pub(crate) struct Limiter {
    queue: Arc<Queue>,
    /// `None` if no limit is the fleet's.
    exchanger: Option<Arc<Exchanger>>,
    max_local_computes: usize,
}

impl Limiter {
    pub(super) fn new(store: &Store, namespace: &Namespace, config: &Config) -> Self {
        let queue = Queue::new(namespace, config);
        let has_shares = config.adaptive_recomputes || config.max_recomputes.is_some();
        Self {
            exchanger: has_shares.then(|| Exchanger::new(store, namespace, config.lease, &queue)),
            queue,
            max_local_computes: config.max_local_computes,
        }
    }

    /// Returns a slot if the request need not wait for one.
    pub(crate) fn try_slot(&self, need: &Need) -> Option<Slot> {
        let slot = self.queue.try_slot(need)?;
        self.keep_exchanging();
        Some(slot)
    }

    pub(crate) fn enqueue(&self, need: &Need) -> Ticket {
        let ticket = self.queue.push(need);
        self.keep_exchanging();
        ticket
    }

    /// `max_waiters` bounds the misses in the queue, and this bounds the refreshes.
    pub(crate) fn has_room_for_refresh(&self) -> bool {
        self.queue.queued(Kind::is_compute) < self.max_local_computes
    }

    pub(super) fn queued_uncached_reads(&self) -> usize {
        self.queue.queued(|kind| kind == kind.uncached())
    }

    fn keep_exchanging(&self) {
        if let Some(exchanger) = &self.exchanger {
            exchanger.keep_running();
        }
    }

    /// Gives the shares back, so that other processes need not wait for them to run out.
    pub(super) async fn leave_fleet(&self) {
        if let Some(exchanger) = &self.exchanger {
            exchanger.leave().await;
        }
    }

    pub(super) fn read_into(&self, stats: &mut Stats) {
        self.queue.meter.read_into(stats);
    }

    /// How many slots and tickets are out.
    #[cfg(test)]
    pub(super) fn len(&self) -> usize {
        self.queue.update(|admission, _| admission.len())
    }
}

/// Adds the fleet's adaptive limit, if it has one, whatever the settings of this process are.
pub(super) async fn diagnose(store: &Store, namespace: &Namespace, diagnosis: &mut Diagnosis) {
    // `missing` already says why a key cannot be read.
    let stored = store.rule(namespace.clone()).await.unwrap_or_default();
    let Some(rule) = adaptive::decode_rule(&stored) else { return };
    diagnosis.recompute_limit = Some(rule.limit());
    let usual = rule.usual_durations().map(|(route, duration)| (route.to_owned(), duration));
    diagnosis.usual_durations = usual.collect();
}
