//! Runs one of the flight's jobs, from the lease to the fill.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::timeout_at;

use super::event::Event;
use super::fill::Fill;
use super::lease::{Baseline, Lease};
use super::waiters::Waiters;
use crate::coherence::{CopyStatus, EntryCopy, Moment};
use crate::engine::draft::Draft;
use crate::engine::findings::Findings;
use crate::engine::job::{Audience, Output, Stream};
use crate::engine::nesting::RunningCompute;
use crate::engine::outcome::{Outcome, SharedOutcome};
use crate::engine::parts::Parts;
use crate::engine::permit::Permit;
use crate::limit::{HeldSlot, SlotSource};
use crate::route::Route;
use crate::stats::{Counters, FailureKind, Level, Raised, Timer};
use crate::store::{Failure, Invalidation, Validity};

/// An event as the real flight has it. Tests of the machine use simpler values.
pub(super) type TaskEvent = Event<Arc<EntryCopy>>;

pub(super) struct Holder {
    parts: Arc<Parts>,
    waiters: Arc<Waiters>,
    lease: Option<Lease>,
    /// `None` if the store is unavailable.
    baseline: Option<Baseline>,
    /// `None` until a job has been started.
    compute: Option<Box<Compute>>,
}

struct Compute {
    began: Moment,
    timeout: Duration,
    /// The copy that the compute replaces may stand in if the compute fails.
    replaces: Option<Arc<EntryCopy>>,
    counters: Arc<Counters>,
    /// Has what the compute reads.
    nested: Option<Arc<RunningCompute>>,
    findings: Arc<Findings>,
    route: Route,
    running: Raised,
    stage: Stage,
    /// Resolves when the origin no longer works on a streaming body.
    origin_idle: Option<BoxFuture<'static, ()>>,
}

enum Stage {
    Running(JoinHandle<Output>),
    Streaming(BoxFuture<'static, Outcome>),
    Ended(Outcome),
}

impl Holder {
    pub(super) fn new(parts: &Arc<Parts>, waiters: &Arc<Waiters>) -> Self {
        Self {
            parts: parts.clone(),
            waiters: waiters.clone(),
            lease: None,
            baseline: None,
            compute: None,
        }
    }

    pub(super) fn hold(&mut self, lease: Lease, baseline: Baseline) {
        self.lease = Some(lease);
        self.baseline = Some(baseline);
    }

    /// For a compute without the lease.
    pub(super) async fn take_baseline(&mut self, compute_timeout: Duration) {
        self.baseline = self.parts.baseline(&self.waiters.target, compute_timeout).await;
    }

    pub(super) fn release_lease(&mut self) {
        if let Some(lease) = self.lease.take() {
            tokio::spawn(lease.release());
        }
    }

    /// Starts the first job that can run on a slot from `source`.
    pub(super) fn start(
        &mut self,
        permit: Permit,
        source: &SlotSource,
        replaces: Option<Arc<EntryCopy>>,
    ) -> TaskEvent {
        let Some((job, began)) = self.waiters.take_job(&self.parts.coherence, source) else {
            return Event::NoJob;
        };
        let epoch = self.baseline.as_ref().map(|baseline| baseline.epoch.clone());
        self.waiters.set_epoch(epoch.unwrap_or_default());
        let replaces = replaces.filter(|copy| !self.is_invalidated(copy));
        let counters = job.context().counters.clone();
        let timeout = job.context().timeouts.compute;
        let findings = job.context().findings().clone();
        let route = job.route(&self.waiters.target);
        let running = counters.raise(Level::Computes);
        let task =
            self.spawn(job.clone().run(self.waiters.target.clone(), replaces.clone(), permit));
        self.compute = Some(Box::new(Compute {
            began,
            timeout,
            replaces,
            counters,
            nested: job.context().running.get().cloned(),
            findings,
            route,
            running,
            stage: Stage::Running(task),
            origin_idle: None,
        }));
        Event::Started { longest_hold: self.parts.config.longest_hold(timeout) }
    }

    /// In a task of its own, a compute that blocks its thread cannot keep the lease for ever. But under
    /// `shadow` it runs in its caller's task, as it would without a cache.
    fn spawn(&self, compute: BoxFuture<'static, Output>) -> JoinHandle<Output> {
        if !self.parts.config.shadow {
            return tokio::spawn(compute);
        }
        let (report, output) = oneshot::channel();
        self.waiters.hand_to_holder(Box::pin(async {
            let output = compute.await;
            let is_whole = matches!(output, Output::Ended(_));
            let _ = report.send(output);
            is_whole
        }));
        // If the caller leaves, the waiters of other processes start again.
        tokio::spawn(async { output.await.unwrap_or(Outcome::Voided.into()) })
    }

    /// The origin must not be asked to revalidate a copy that an invalidation has just ended.
    fn is_invalidated(&self, copy: &EntryCopy) -> bool {
        let is_of_old_epoch =
            |baseline: &Baseline| copy.head().validity(&baseline.epoch) == Validity::Invalidated;
        self.parts.coherence.is_invalidated(copy)
            || (copy.status == CopyStatus::Confirmed
                && self.baseline.as_ref().is_some_and(is_of_old_epoch))
    }

    /// Waits for the compute's next step. If this is cancelled, it can be called again.
    pub(super) async fn next_event(&mut self) -> TaskEvent {
        let Some(compute) = &mut self.compute else { return Event::Computed };
        let output = match &mut compute.stage {
            Stage::Running(task) => task.await.unwrap_or(Output::Ended(Outcome::PANICKED)),
            Stage::Streaming(body) => Output::Ended(body.await),
            Stage::Ended(_) => return Event::Computed,
        };
        let stream = match output {
            Output::Ended(outcome) => {
                compute.stage = Stage::Ended(outcome);
                return Event::Computed;
            }
            Output::Streaming(stream) => stream,
        };
        let Stream { head, collected, drained, origin_idle, audience, .. } = *stream;
        let waiters = self.waiters.clone();
        let has_fallback = compute.replaces.as_ref().is_some_and(|copy| copy.is_fallback());
        compute.origin_idle = Some(origin_idle);
        compute.stage = Stage::Streaming(if has_fallback || audience == Audience::Nobody {
            Box::pin(withhold(waiters, head, collected, drained))
        } else if audience == Audience::Holder {
            waiters.release_holder();
            Box::pin(async { collected.await.unwrap_or(Outcome::Value(head)) })
        } else {
            let fill = Fill {
                parts: self.parts.clone(),
                target: waiters.target.clone(),
                baseline: self.baseline.clone(),
                began: compute.began,
                compute: compute.nested.clone(),
            };
            Box::pin(share(waiters, fill, head, collected))
        });
        Event::HeadArrived
    }

    /// Stops waiting for the compute, which has timed out unless it has ended, and gives back the slot.
    pub(super) fn end_compute(&mut self, slot: Option<HeldSlot>) {
        let Some(compute) = &mut self.compute else { return };
        if !matches!(compute.stage, Stage::Ended(_)) {
            compute.stage = Stage::Ended(Outcome::TIMED_OUT);
        }
        let (Some(slot), Stage::Ended(outcome)) = (slot, &compute.stage) else { return };
        slot.note_outcome((!compute.findings.is_taken_over()).then(|| outcome.at_origin()));

        // A body that is too large to store still counts against the limits while the origin sends it.
        let is_still_streaming = matches!(outcome, Outcome::Value(it) if it.live_body.is_some());
        if is_still_streaming && let Some(origin_idle) = compute.origin_idle.take() {
            let until = compute.began.at + compute.timeout;
            let shutdown = self.parts.shutdown.deadline.clone();
            tokio::spawn(async move {
                shutdown.run_until_cancelled(timeout_at(until, origin_idle)).await;
                drop(slot);
            });
        }
    }

    /// Stores the outcome, and gives back the lease.
    pub(super) async fn fill(&mut self) -> SharedOutcome {
        let Some(compute) = self.compute.take() else { return Outcome::TIMED_OUT };
        let Compute { began, counters, findings, route, running, stage, nested, replaces, .. } =
            *compute;
        let Stage::Ended(outcome) = stage else { return Outcome::TIMED_OUT };
        let target = self.waiters.target.clone();
        if let Outcome::Failed(kind, failure) = outcome {
            counters.count_failure(kind, failure.status, target.key.variant);
        }
        drop(running);
        if !findings.is_taken_over() {
            counters.time(Timer::Compute, began.at.elapsed());
        }

        let baseline = self.baseline.take();
        let variant = target.key.variant;
        let fill = Fill { parts: self.parts.clone(), target, baseline, began, compute: nested };
        let filled = fill.finish(self.lease.take(), outcome).await;
        if let Some(reason) = findings.why_unstored(&filled.outcome, self.parts.config.max_body) {
            counters.count_unstored(reason, &route);
        }
        if filled.has_removed_entry && replaces.is_some() {
            // A process of 28a3719 would take the entry for evicted, and keep its copy as a fallback.
            let _ = self.parts.invalidator.send(vec![Invalidation::Removed(variant).into()]).await;
        }
        filled.outcome
    }
}

/// Gives the waiters the value while it streams. Each waiter who arrived after the compute began
/// needs the store to confirm that no invalidation came in between.
async fn share(
    waiters: Arc<Waiters>,
    fill: Fill,
    head: Box<Draft>,
    collected: BoxFuture<'static, Option<Outcome>>,
) -> Outcome {
    let mut copy = head.lifetime.is_shareable().then(|| fill.streaming_copy((*head).clone()));
    waiters.set_stream(copy.clone());
    let confirm_newcomers = async {
        loop {
            waiters.confirmation_is_needed().await;
            if let Some(copy) = &mut copy {
                *copy = fill.confirm(copy).await;
                waiters.set_stream(Some(copy.clone()));
            }
        }
    };
    tokio::select! {
        biased;
        outcome = collected => outcome.unwrap_or(Outcome::Value(head)),
        never = confirm_newcomers => never,
    }
}

/// Nobody gets the value before it is whole, as when a stale copy could stand in for a broken body.
async fn withhold(
    waiters: Arc<Waiters>,
    head: Box<Draft>,
    collected: BoxFuture<'static, Option<Outcome>>,
    drained: BoxFuture<'static, bool>,
) -> Outcome {
    if let Some(outcome) = collected.await {
        return outcome;
    }
    let is_whole = tokio::select! {
        biased;
        () = waiters.all_callers_have_left() => return Outcome::NotStorable,
        is_whole = drained => is_whole,
    };
    if is_whole {
        Outcome::Value(head)
    } else {
        Outcome::Failed(FailureKind::Body, Failure::TIMEOUT)
    }
}
