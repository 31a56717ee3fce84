//! A flight's task. It waits for what the phase names, gives that event to the state machine, and
//! carries out the machine's actions.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use tokio::time::{Instant, sleep_until};

use super::event::{Action, Event, Finding, Reply};
use super::holder::{Holder, TaskEvent};
use super::lease::{Attempt, Seen};
use super::machine::Flight;
use super::phase::{Phase, ReadCause};
use super::registry::Registry;
use super::waiters::Waiters;
use crate::coherence::{CopyStatus, EntryCopy, Freshness, Moment};
use crate::engine::parts::Parts;
use crate::engine::permit::Permit;
use crate::engine::reads::ReadResult;
use crate::limit::{SlotNews, SlotRequest};
use crate::redis::{Subscription, Watch};
use crate::stats;
use crate::store::{AcquireMode, AcquireReply, Validity};

pub(super) struct Task {
    /// A subscription's listener borrows `registry`, so this is dropped first.
    listening: Listening,
    parts: Arc<Parts>,
    registry: Arc<Registry>,
    waiters: Arc<Waiters>,
    machine: Flight,
    slot: SlotRequest,
    holder: Holder,
    last_read: ReadResult,
    /// When the flight last asked for the lease.
    asked: Moment,
}

/// The messages that the flight listens for.
enum Listening {
    Nothing,
    /// The release of this key's lease.
    Lease(Watch),
    /// All releases of the namespace. Thousands of keys may be queued, and they share this.
    AllReleases {
        _subscription: Arc<Subscription>,
    },
}

impl Task {
    /// Returns `None` if the flight has no job.
    pub(super) fn new(
        parts: &Arc<Parts>,
        registry: &Arc<Registry>,
        waiters: &Arc<Waiters>,
        last_read: ReadResult,
        turns: Arc<tokio::sync::Semaphore>,
    ) -> Option<Self> {
        let job = waiters.next_job()?;
        Some(Self {
            listening: Listening::Nothing,
            parts: parts.clone(),
            registry: registry.clone(),
            waiters: waiters.clone(),
            machine: Flight::new(&parts.config, job.demand, waiters.started.at),
            slot: SlotRequest::new(turns, job.source, waiters.need(job.demand.priority)),
            holder: Holder::new(parts, waiters),
            last_read,
            asked: waiters.started,
        })
    }

    pub(super) async fn run(mut self) {
        while self.machine.phase() != Phase::Ended {
            let event = self.next_event().await;
            for action in self.machine.handle(event, Instant::now()) {
                self.carry_out(action);
            }
            self.waiters.set_blocked(self.machine.is_blocked());
        }
    }

    async fn next_event(&mut self) -> TaskEvent {
        let deadline = self.machine.deadline();
        match self.machine.phase() {
            Phase::Queued | Phase::Waiting { .. } | Phase::Pausing { .. } => {
                self.wait_idly(deadline).await
            }
            Phase::Acquiring => Box::pin(self.acquire()).await,
            Phase::Reading(ReadCause::HandedOver(handover)) => {
                let Waiters { target, first_arrival, .. } = &*self.waiters;
                let read = self.parts.read_handed_over(target, handover, *first_arrival);
                Box::pin(read).await.map_or(Event::Read(Finding::Unchanged), Event::Found)
            }
            Phase::Reading(_) => Box::pin(self.read()).await,
            Phase::Starting(permit) => Box::pin(self.start(permit)).await,
            Phase::Computing { .. } | Phase::Streaming { .. } => {
                // After a shutdown's grace, the compute goes on without its lease and its slot.
                let grace_over = self.parts.shutdown.deadline.cancelled();
                tokio::select! {
                    biased;
                    event = self.holder.next_event() => event,
                    () = grace_over, if self.machine.has_slot() => Event::GraceOver,
                    Some(()) = OptionFuture::from(deadline.map(sleep_until)) => Event::Deadline,
                }
            }
            Phase::Filling | Phase::Ended => Event::Filled(Box::pin(self.holder.fill()).await),
        }
    }

    fn carry_out(&mut self, action: Action<Arc<EntryCopy>>) {
        let variant = self.waiters.target.key.variant;
        match action {
            Action::FreeSlot => self.slot.give_back(),
            Action::ReleaseLease => self.holder.release_lease(),
            Action::Fill => self.holder.end_compute(self.slot.take()),
            Action::Mark(marker, time) => self.parts.markers.set(variant, marker, time),
            Action::CountTakeover => self.parts.counters.count(stats::Event::Takeover),
            Action::WarnOfContradiction => {
                self.registry.warn_of_contradiction(&self.parts.namespace)
            }
            Action::Answer(outcome) => self.registry.end(&self.waiters, outcome),
        }
    }

    /// Returns an event if the job that would run next is no longer what the machine knows.
    fn changed_demand(&mut self) -> Option<TaskEvent> {
        let job = self.waiters.next_job();
        let demand = job.as_ref().map(|job| job.demand);
        if let Some(job) = job {
            self.slot.update(job.source, job.demand.priority);
        }
        (demand != self.machine.demand()).then_some(Event::Demand(demand))
    }

    /// Waits in a phase that has no call under way, and that the waiters can therefore interrupt.
    async fn wait_idly(&mut self, deadline: Option<Instant>) -> TaskEvent {
        let waiters = self.waiters.clone();
        let request = waiters.next_request();
        if let Some(event) = self.changed_demand() {
            return event;
        }
        let slot_wanted = self.slot.wanted();
        let demand = self.machine.demand();
        // Most requests come from one more waiter, which changes nothing here.
        let job_has_changed = async {
            request.await;
            loop {
                let request = waiters.next_request();
                let job = waiters.next_job();
                if job.is_none_or(|job| Some(job.demand) != demand || job.source != slot_wanted) {
                    return;
                }
                request.await;
            }
        };
        tokio::select! {
            biased;
            event = self.wait_in_phase() => event,
            () = job_has_changed => Event::Demand(demand),
            Some(()) = OptionFuture::from(deadline.map(sleep_until)) => Event::Deadline,
        }
    }

    async fn wait_in_phase(&mut self) -> TaskEvent {
        match self.machine.phase() {
            Phase::Queued => self.wait_for_slot().await,
            Phase::Waiting { .. } => self.wait_for_release().await,
            _ => std::future::pending().await,
        }
    }

    /// In a long queue, the flight asks the store only when a message says that its key's lease was
    /// released. Polls by thousands of queued keys would swamp the store.
    async fn wait_for_slot(&mut self) -> TaskEvent {
        let limiter = &self.parts.limiter;
        if !self.machine.is_in_long_queue() {
            return match self.slot.news(limiter).await {
                SlotNews::Granted => Event::SlotGranted,
                SlotNews::QueueIsLong => {
                    let _subscription = self.registry.listen_for_releases(&self.parts);
                    self.listening = Listening::AllReleases { _subscription };
                    Event::QueueIsLong
                }
            };
        }
        tokio::select! {
            biased;
            () = self.slot.granted(limiter) => Event::SlotGranted,
            () = self.waiters.lease_is_doubted() => Event::LeaseInDoubt,
        }
    }

    async fn wait_for_release(&mut self) -> TaskEvent {
        let Parts { store, config, coherence, .. } = &*self.parts;
        let target = &self.waiters.target;
        if !matches!(self.listening, Listening::Lease(_)) {
            self.listening = Listening::Lease(store.hub().watch(target.key.lease()));
        }
        let Listening::Lease(watch) = &self.listening else { return Event::LeaseInDoubt };
        loop {
            tokio::select! {
                biased;
                was_woken = watch.message_or_poll(config.poll, config.poll * 2) => {
                    if watch.take_message() {
                        return Event::LeaseReleased;
                    }
                    // A subscription that has just begun, or does not work, may have missed the release.
                    if was_woken || !watch.is_live() {
                        return Event::LeaseInDoubt;
                    }
                }
                () = self.waiters.lease_is_doubted() => {}
            }
            if coherence.log.since(self.asked.sequence, target, None) == Validity::Invalidated {
                return Event::LeaseInDoubt;
            }
        }
    }

    /// Asks for the lease, or without a slot only whether the lease is free.
    async fn acquire(&mut self) -> TaskEvent {
        if let Some(event) = self.changed_demand() {
            return event;
        }
        let parts = &self.parts;
        if !self.machine.has_slot() && self.slot.try_take(&parts.limiter) {
            return Event::SlotGranted;
        }
        let is_shut_down = parts.shutdown.holds.is_closed();
        let may_hold = self.machine.has_slot() && !is_shut_down;
        let mode = if may_hold { AcquireMode::Take } else { AcquireMode::Check };
        let seen = Seen {
            entry_id: self.last_read.entry_id.clone(),
            outcome: self.machine.seen_outcome(),
            holder: self.machine.has_seen_holder(),
        };
        let target = &self.waiters.target;
        self.asked = parts.coherence.log.now();
        Event::Replied(match parts.try_lease(target, mode, seen, self.compute_timeout()).await {
            Ok(Attempt::Won(lease, baseline)) => {
                self.holder.hold(lease, baseline);
                Reply::Won
            }
            Ok(Attempt::NotWon(AcquireReply::Changed)) => Reply::Changed,
            Ok(Attempt::NotWon(AcquireReply::Ended { record, left })) => {
                let has_fallback =
                    self.last_read.copy.as_ref().is_some_and(|copy| copy.is_fallback());
                Reply::Ended { record, left, has_fallback }
            }
            Ok(Attempt::NotWon(AcquireReply::Busy { epoch, left })) => {
                self.waiters.set_epoch(epoch.clone());
                Reply::Busy { epoch, left }
            }
            Ok(Attempt::NotWon(_)) if is_shut_down => Reply::ShutDown,
            Ok(Attempt::NotWon(_)) => Reply::Free,
            Err(error) if error.is_silence => Reply::Silent,
            Err(_) => Reply::Down,
        })
    }

    fn compute_timeout(&self) -> Duration {
        let of_job = self.machine.demand().map(|demand| demand.timeouts.compute);
        of_job.unwrap_or(self.parts.config.compute_timeout)
    }

    async fn read(&mut self) -> TaskEvent {
        let read = self.parts.reader.read(&self.waiters.target).await;
        if !read.answered {
            return Event::Read(Finding::Unanswered);
        }
        if read.entry_id == self.last_read.entry_id {
            return Event::Read(Finding::Unchanged);
        }
        self.waiters.set_stale(read.copy.clone());
        let known = std::mem::replace(&mut self.last_read, read).copy;
        let Some(copy) = self.last_read.copy.clone() else { return Event::Read(Finding::NoValue) };

        // A copy that was only a fallback while the store was away can be served again once confirmed.
        let is_back = |known: &EntryCopy| {
            known.status == CopyStatus::Fallback && copy.status == CopyStatus::Confirmed
        };
        // If the store takes no writes, the read may return this process's own copy again.
        let is_new = known.is_none_or(|known| !known.is_same_fill(&copy) || is_back(&known));
        // The value that the flight waited for is its answer, even if it expired before this read.
        let was_awaited = self.machine.has_seen_holder()
            && !copy.marked_stale
            && copy.head().lifetime.is_shareable();
        if is_new && (was_awaited || copy.freshness(Instant::now()) <= Freshness::Stale) {
            return Event::Found(copy);
        }
        Event::Read(Finding::NewValue)
    }

    async fn start(&mut self, permit: Permit) -> TaskEvent {
        self.listening = Listening::Nothing;
        if let Permit::NoLease(reason) = permit {
            if reason.has_working_store() {
                self.holder.take_baseline(self.compute_timeout()).await;
            } else if let Some(copy) = self.local_answer() {
                return Event::Found(copy);
            }
        }
        let event = self.holder.start(permit, &self.slot.wanted(), self.last_read.copy.take());
        if matches!(event, Event::Started { .. }) {
            self.slot.begin();
        }
        event
    }

    /// An earlier flight may have computed without the store while this one waited for the store.
    fn local_answer(&self) -> Option<Arc<EntryCopy>> {
        let ReadResult { copy: known, answered, .. } = &self.last_read;
        let own = self.parts.near.offline_copy(&self.waiters.target)?;
        let is_fresh = own.freshness(Instant::now()) == Freshness::Fresh;
        let is_new = known.as_ref().is_none_or(|known| !known.is_same_fill(&own));
        // If the store answered without this copy, it no longer has the entry that it once confirmed.
        let is_current = own.status == CopyStatus::Local || !answered;
        (is_fresh && is_new && is_current).then_some(own)
    }
}

impl Drop for Task {
    /// Frees the waiters if the task is dropped before its end.
    fn drop(&mut self) {
        self.registry.end(&self.waiters, None);
    }
}
