//! The slots that all processes of a namespace share through the store, under `max_recomputes` or
//! the adaptive limit.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::adaptive::{AdaptiveLimit, Due};
use super::order::Urgency;
use super::queue::Queue;
use super::{Priority, RECHECK, Shutdown};
use crate::cache::settings::Limits;
use crate::lock::LeaseExpiry;
use crate::store::{
    Call, FreeSlot, Namespace, Occupancy, Rank, ReleaseGuard, Report, SlotsReply, Store,
    StoreError, TakeSlots, Token, Watch,
};

pub(super) struct FleetCap {
    store: Store,
    namespace: Namespace,
    /// The fixed cap, or the adaptive limit's ceiling.
    cap: usize,
    adaptive: Option<AdaptiveLimit>,
    lease: Duration,
    poll: Duration,
    wait: Duration,
    queue: Arc<Queue>,
    /// This process's slots, which keep the cap here while the store is unavailable.
    held: AtomicUsize,
    local_slots: Mutex<LocalSlots>,
    freed: Notify,
    shutdown: Shutdown,
}

/// The slots that were given out without the store, and that are still held.
#[derive(Default)]
struct LocalSlots {
    count: usize,
    last_given: Option<Instant>,
}

/// One runtime's requests for slots. At most one of them waits in the store's queue, however many
/// flights want a slot, so processes take turns.
#[derive(Default)]
pub(super) struct FleetQueue {
    claims: Vec<Claim>,
    /// The subscription that tells of a free slot.
    watch: Option<Watch>,
    /// When the store last said that all slots were taken.
    last_full: Option<Instant>,
}

/// A token that the store may know of.
struct Claim {
    token: Token,
    release: ReleaseGuard,
    _tracked: TaskTrackerToken,
}

pub(super) struct FleetSlot {
    fleet: Arc<FleetCap>,
    backing: Backing,
    report: Option<Report>,
}

enum Backing {
    Store {
        claim: Box<Claim>,
        _renewal: AbortOnDropHandle<()>,
    },
    /// The store was unavailable.
    Local,
    Released,
}

impl FleetQueue {
    /// Gives up this process's place in the store's queue.
    pub(super) fn withdraw(&mut self) {
        self.claims.clear();
    }
}

impl FleetSlot {
    pub(super) fn is_from_store(&self) -> bool {
        matches!(self.backing, Backing::Store { .. })
    }

    pub(super) fn set_report(&mut self, report: Report) {
        self.report = Some(report);
    }

    /// Frees the slot in the store now, and not in the background.
    pub(super) async fn release(&mut self) {
        if let Some(claim) = self.end() {
            self.fleet.free(claim, self.report.take()).await;
        }
    }

    /// Ends the slot in this process, and returns the claim that the store still has.
    fn end(&mut self) -> Option<Claim> {
        let claim = match std::mem::replace(&mut self.backing, Backing::Released) {
            Backing::Store { claim, .. } => Some(*claim),
            Backing::Local => {
                self.fleet.local_slots.lock().count -= 1;
                if self.fleet.adaptive.as_ref().is_some_and(AdaptiveLimit::has_share) {
                    self.fleet.local_cap(self.report.take());
                }
                None
            }
            Backing::Released => return None,
        };
        self.fleet.held.fetch_sub(1, SeqCst);
        self.fleet.freed.notify_one();
        claim
    }
}

impl Drop for FleetSlot {
    fn drop(&mut self) {
        let Some(claim) = self.end() else { return };
        // Only the adaptive limit has a use for the store's reply.
        if let Some(report) = self.report.take().filter(|_| self.fleet.adaptive.is_some())
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let fleet = self.fleet.clone();
            runtime.spawn(async move { fleet.free(claim, Some(report)).await });
        }
    }
}

impl FleetCap {
    /// Returns `None` if the settings ask for no cap on the fleet.
    pub(super) fn new(
        store: &Store,
        namespace: &Namespace,
        limits: &Limits,
        queue: &Arc<Queue>,
        shutdown: &Shutdown,
    ) -> Option<Arc<Self>> {
        if limits.max_recomputes.is_none() && !limits.adaptive_recomputes {
            return None;
        }
        let cap = limits.max_recomputes.unwrap_or(usize::MAX);
        let fleet = Self {
            store: store.clone(),
            namespace: namespace.clone(),
            cap,
            adaptive: limits.adaptive_recomputes.then(|| AdaptiveLimit::new(cap)),
            lease: limits.lease,
            // While no compute ends, only the calls of those who wait make the rule run.
            poll: if limits.adaptive_recomputes { limits.poll.min(RECHECK) } else { limits.poll },
            wait: limits.wait,
            queue: queue.clone(),
            held: AtomicUsize::new(0),
            local_slots: Mutex::default(),
            freed: Notify::new(),
            shutdown: shutdown.clone(),
        };
        fleet.show_limit();
        Some(Arc::new(fleet))
    }

    /// Returns up to `wanted` slots. If none is free, waits until that may have changed.
    pub(super) async fn take(
        self: &Arc<Self>,
        place: &mut FleetQueue,
        urgency: Urgency,
        wanted: usize,
    ) -> Vec<FleetSlot> {
        if self.shutdown.deadline.is_cancelled() {
            for claim in std::mem::take(&mut place.claims) {
                let _ = claim.release.run().await;
            }
            return vec![self.local_slot().await];
        }
        place.claims.resize_with(wanted, || self.claim());
        let rank = if urgency.priority == Priority::Refresh { Rank::Refresh } else { Rank::Miss };
        let call = TakeSlots {
            delay: urgency.delay,
            cap: self.cap_in_store(),
            adaptive: self.adaptive.as_ref().map(AdaptiveLimit::for_call),
            ..self.call(place.claims.iter().map(|claim| claim.token).collect(), rank)
        };
        let sent = Instant::now();
        let reply: SlotsReply = match self.store.send(Call::TakeSlots(call)).await {
            Ok(reply) => reply,
            Err(error) => return self.take_without_store(place, &error).await,
        };
        if let Some(adaptive) = &self.adaptive {
            adaptive.rejoin();
        }
        let granted = reply.granted.min(wanted);
        let due = self.hear(reply);
        // The store queued the first claim that got no slot, and did not look at the rest.
        for mut claim in place.claims.drain((granted + 1).min(wanted)..) {
            claim.release.disarm();
        }
        if granted < wanted {
            place.last_full = Some(sent);
            self.queue.congest();
        }
        if granted == 0 {
            if due == Due::WithNextCall {
                self.wait_for_a_free_slot(place).await;
            }
            return Vec::new();
        }
        // Slots that were given out without the store still count against this process.
        let usable = self.reserve(granted, || self.cap).await;
        place.claims.drain(..usable).map(|claim| self.keep_renewing(claim, sent)).collect()
    }

    /// After an outage, every process still runs computes that the store does not count. They count
    /// here for a lease, so that a compute which hangs does not keep its process from all slots.
    fn cap_in_store(&self) -> usize {
        let local = self.local_slots.lock();
        let is_recent = local.last_given.is_some_and(|given| given.elapsed() < self.lease);
        match &self.adaptive {
            Some(adaptive) if is_recent && local.count > 0 => adaptive.limit_beside(local.count),
            _ => self.cap,
        }
    }

    async fn wait_for_a_free_slot(&self, place: &mut FleetQueue) {
        let watch =
            place.watch.get_or_insert_with(|| self.store.hub().watch(self.namespace.slots()));
        tokio::select! {
            biased;
            () = self.shutdown.deadline.cancelled() => {}
            () = self.queue.overtaken.notified() => {}
            _ = watch.message_or_poll(self.poll, self.lease / 3) => {}
        }
    }

    async fn take_without_store(
        self: &Arc<Self>,
        place: &mut FleetQueue,
        error: &StoreError,
    ) -> Vec<FleetSlot> {
        // A Redis that has only paused still counts the slots, which last for a lease.
        let patience = self.lease.min(self.wait / 2);
        if error.is_silence && place.last_full.is_some_and(|full| full.elapsed() < patience) {
            sleep(self.poll.min(RECHECK)).await;
            return Vec::new();
        }
        for mut claim in place.claims.drain(..) {
            claim.release.disarm_unless_in_doubt(error);
        }
        vec![self.local_slot().await]
    }

    async fn local_slot(self: &Arc<Self>) -> FleetSlot {
        self.reserve(1, || self.local_cap(None)).await;
        let mut local = self.local_slots.lock();
        local.count += 1;
        local.last_given = Some(Instant::now());
        self.slot(Backing::Local)
    }

    /// Waits until this process has fewer slots than `cap`. Then counts up to `wanted` more as held,
    /// and returns how many. That is one step, since the dispatchers of other runtimes do the same.
    async fn reserve(&self, wanted: usize, cap: impl Fn() -> usize) -> usize {
        loop {
            let cap = cap();
            let add = |held: usize| (held < cap).then(|| cap.min(held + wanted));
            if let Ok(held) = self.held.fetch_update(SeqCst, SeqCst, add) {
                return wanted.min(cap - held);
            }
            self.queue.congest();
            // An adaptive share can grow with no slot being freed.
            let _ = tokio::time::timeout(RECHECK, self.freed.notified()).await;
        }
    }

    /// How many computes this process may run without the store, after taking in the report.
    fn local_cap(&self, report: Option<Report>) -> usize {
        let Some(adaptive) = &self.adaptive else { return self.cap };
        let slots =
            Occupancy { running: self.held.load(SeqCst), has_queue: self.queue.is_congested() };
        let share = adaptive.update_share(report, slots);
        self.show_limit();
        share
    }

    async fn free(&self, mut claim: Claim, report: Option<Report>) {
        let call = self.free_call(claim.token, report);
        // If this fails or is cancelled, the claim's guard frees the slot in the background.
        let Ok(reply) = self.store.send(call).await else { return };
        claim.release.disarm();
        if self.hear(reply) == Due::Now {
            // Freeing a slot twice is harmless, so the same call carries the decision.
            claim.release.replace(self.free_call(claim.token, None));
        }
    }

    fn hear(&self, reply: SlotsReply) -> Due {
        let due = match (&self.adaptive, reply.fleet) {
            (Some(adaptive), Some(fleet)) => adaptive.hear(fleet),
            _ => Due::WithNextCall,
        };
        self.show_limit();
        due
    }

    #[cfg(test)]
    pub(super) fn held(&self) -> usize {
        self.held.load(SeqCst)
    }

    fn show_limit(&self) {
        self.queue.meter.set_limit(self.adaptive.as_ref().map_or(self.cap, AdaptiveLimit::limit));
    }

    fn claim(&self) -> Claim {
        let token = Token::new();
        let free =
            FreeSlot { namespace: self.namespace.clone(), token, report: None, adaptive: None };
        let release = self.store.release_guard(Call::FreeSlot(free));
        Claim { token, release, _tracked: self.shutdown.holds.token() }
    }

    fn free_call(&self, token: Token, report: Option<Report>) -> Call {
        let adaptive = self.adaptive.as_ref().map(AdaptiveLimit::for_call);
        Call::FreeSlot(FreeSlot { namespace: self.namespace.clone(), token, report, adaptive })
    }

    fn call(&self, tokens: Vec<Token>, rank: Rank) -> TakeSlots {
        TakeSlots {
            namespace: self.namespace.clone(),
            tokens,
            rank,
            delay: Duration::ZERO,
            cap: self.cap,
            length: self.lease,
            adaptive: None,
        }
    }

    fn keep_renewing(self: &Arc<Self>, claim: Claim, sent: Instant) -> FleetSlot {
        let store = self.store.clone();
        let call = self.call(vec![claim.token], Rank::Running);
        let _renewal = AbortOnDropHandle::new(tokio::spawn(async move {
            let renew = |_| Call::TakeSlots(call.clone());
            LeaseExpiry::left_to_store()
                .keep_renewing(&store, sent, call.length, None, renew)
                .await;
        }));
        self.slot(Backing::Store { claim: Box::new(claim), _renewal })
    }

    /// The slot has to be reserved.
    fn slot(self: &Arc<Self>, backing: Backing) -> FleetSlot {
        FleetSlot { fleet: self.clone(), backing, report: None }
    }
}
