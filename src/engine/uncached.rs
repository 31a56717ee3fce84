//! Slots for the requests that are not cached. Only the adaptive limit counts those.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join;
use tokio::time::{Instant, sleep, sleep_until};

use super::handle::Engine;
use super::job::FetchError;
use super::nesting::RunningCompute;
use crate::limit::{Kind, Need, Priority, Slot};
use crate::route::Route;

/// A write that has no slot after this long runs without one.
pub(crate) const WRITE_WAIT: Duration = Duration::from_millis(200);

impl Engine {
    pub(crate) fn counts_all_requests(&self) -> bool {
        self.config.adaptive_recomputes && self.config.enabled
    }

    /// A request that a compute of this cache makes is a part of that compute.
    fn needs_slot(&self) -> bool {
        let is_of_this_cache = |running: Arc<RunningCompute>| running.is_inside(self.parts.id());
        self.counts_all_requests() && !RunningCompute::current().is_some_and(is_of_this_cache)
    }

    /// Waits until a read may go to the origin. Returns `None` if it needs no slot.
    pub(crate) async fn admit_read(
        &self,
        kind: Kind,
        route: Route,
        deadline: Instant,
    ) -> Result<Option<Slot>, FetchError> {
        if !self.needs_slot() {
            return Ok(None);
        }
        let limiter = &self.parts.limiter;
        let need = Need { priority: Priority::Read, kind: kind.uncached(), route, waiters: None };
        let is_full = || limiter.queued_uncached_reads() > self.config.max_waiters;
        let give_up = async |is_long| {
            if !is_full() {
                join(is_long, sleep_until(deadline)).await;
            }
        };
        let mut slot = limiter.try_slot(&need);
        if slot.is_none() {
            let mut ticket = limiter.enqueue(&need);
            let is_long = ticket.queue_is_long();
            slot = tokio::select! {
                biased;
                slot = ticket.slot() => Some(slot),
                () = give_up(is_long) => None,
            };
            if slot.is_none() && !self.config.pass_after_wait {
                return Err(FetchError::Refused);
            }
            slot = slot.or_else(|| ticket.force());
        }
        Ok(slot.inspect(|slot| slot.begin(1)))
    }

    /// Waits briefly for a write's slot. Returns `None` if it needs none.
    pub(crate) async fn admit_write(&self, route: Route) -> Option<Slot> {
        if !self.needs_slot() {
            return None;
        }
        let limiter = &self.parts.limiter;
        let need = Need { priority: Priority::First, kind: Kind::Write, route, waiters: None };
        let mut slot = limiter.try_slot(&need);
        if slot.is_none() {
            let mut ticket = limiter.enqueue(&need);
            slot = tokio::select! {
                biased;
                slot = ticket.slot() => Some(slot),
                () = sleep(WRITE_WAIT) => ticket.force(),
            };
        }
        slot.inspect(|slot| slot.begin(1))
    }
}
