//! One cache's queue, with the task that keeps its shares up to date.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::adaptive;
use super::admission::Spare;
use super::exchange::Exchanger;
use super::order::Kind;
use super::queue::{Need, Queue, Slot, Ticket};
use crate::config::Config;
use crate::stats::Stats;
use crate::store::{Diagnosis, Namespace, Store};

/// How often a check looks whether the process has got its share.
const SHARE_POLL: Duration = Duration::from_millis(10);

pub(crate) struct Limiter {
    queue: Arc<Queue>,
    /// `None` if no limit is the fleet's.
    exchanger: Option<Arc<Exchanger>>,
    max_local_computes: usize,
}

impl Limiter {
    pub(crate) fn new(store: &Store, namespace: &Namespace, config: &Config) -> Self {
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

    /// Returns a slot that no caller needs. This never queues, so it is neither logged as a queue nor
    /// claimed from other processes. It waits only for the store to give the process a share.
    pub(super) async fn spare_slot(&self, need: &Need) -> Option<Slot> {
        loop {
            let spare = self.queue.update(|admission, _| admission.ask_for_spare(need.kind));
            self.keep_exchanging();
            match spare {
                Spare::Yes => return self.queue.try_slot(need),
                Spare::No => return None,
                Spare::Unknown => sleep(SHARE_POLL).await,
            }
        }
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

    pub(crate) fn queued_uncached_reads(&self) -> usize {
        self.queue.queued(|kind| kind == kind.uncached())
    }

    fn keep_exchanging(&self) {
        if let Some(exchanger) = &self.exchanger {
            exchanger.keep_running();
        }
    }

    /// Gives the shares back, so that other processes need not wait for them to run out.
    pub(crate) async fn leave_fleet(&self) {
        if let Some(exchanger) = &self.exchanger {
            exchanger.leave().await;
        }
    }

    pub(crate) fn read_into(&self, stats: &mut Stats) {
        self.queue.meter.read_into(stats);
    }

    /// How many slots and tickets are out.
    #[cfg(test)]
    pub(crate) fn len(&self) -> usize {
        self.queue.update(|admission, _| admission.len())
    }
}

/// Adds the fleet's adaptive limit, if it has one, whatever the settings of this process are.
pub(crate) async fn diagnose(store: &Store, namespace: &Namespace, diagnosis: &mut Diagnosis) {
    // `missing` already says why a key cannot be read.
    let stored = store.rule(namespace.clone()).await.unwrap_or_default();
    let Some(rule) = adaptive::decode_rule(&stored) else { return };
    diagnosis.recompute_limit = Some(rule.limit());
    let usual = rule.usual_durations().map(|(route, duration)| (route.to_owned(), duration));
    diagnosis.usual_durations = usual.collect();
}
