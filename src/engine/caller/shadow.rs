//! The same steps under `shadow`, where each ends in the caller's own compute, in the caller's task.
//!
//! A miss goes to its flight as usual, with a `wait` of zero. If the flight starts the job, it hands
//! the compute to the caller and fills with the result. So the entry is as sound as any other.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::{Instant, timeout};
use tracing::Instrument;

use super::{Caller, Fetched, Step};
use crate::coherence::EntryCopy;
use crate::engine::compute::AnyJob;
use crate::engine::flight::{Miss, Waited, Waiter};
use crate::engine::job::{Job, Output, Source};
use crate::engine::outcome::Outcome;
use crate::engine::permit::{Alone, Permit};
use crate::engine::reads::ReadResult;
use crate::engine::verify::Check;
use crate::stats::Event;

impl<J: Job> Caller<'_, J> {
    pub(super) async fn shadow(mut self: Box<Self>, mut step: Step) -> Fetched<J> {
        loop {
            step = match step {
                Step::LookUp => {
                    self.has_recalled = false;
                    self.next_step().await
                }
                Step::Serve(copy, source) => {
                    // This counts the hit, and makes a compute around the caller depend on the key.
                    if self.serve(&copy, source).is_some() {
                        self.run_in_place_of_hit(&copy, source).await;
                        return self.own_output(None);
                    }
                    Step::LookUp
                }
                Step::Wait(waiter) => {
                    let event = self.run_in_flight(waiter).await;
                    return self.finish(event, None);
                }
                Step::Compute(why, _) => return self.compute_alone(why, None).await,
                Step::Fail(_) => return self.compute_alone(Alone::NoProgress, None).await,
            }
        }
    }

    /// The run is the copy's refresh if one is due, and is otherwise compared with the copy.
    async fn run_in_place_of_hit(&self, copy: &Arc<EntryCopy>, source: Source) {
        if source != Source::Flight && self.job.job.lock().needs_refresh(copy, Instant::now()) {
            let miss = Miss { read: ReadResult::of(copy), turned_down: Some(copy.clone()) };
            let flights = &self.engine.flights;
            let waiter = flights.join_or_start(&self.target, self.arrived, miss, self.job.clone());
            self.run_in_flight(waiter).await;
            return;
        }
        let verifier = self.engine.verifier.as_ref();
        let check = verifier
            .and_then(|verifier| Check::begin(verifier, copy, self.job.clone(), J::COMPARE, None));
        let output = self.run_unshared().await;
        if let Some(check) = check {
            // Most runs agree, and need no task.
            let mut conclusion = Box::pin(check.conclude_when_whole(output));
            if conclusion.as_mut().now_or_never().is_none() {
                tokio::spawn(conclusion.in_current_span());
            }
        }
    }

    /// Returns the outcome that the caller would have had.
    async fn run_in_flight(&self, waiter: Waiter) -> Event {
        let mut waited = self.wait_for_store(&waiter).await;
        if waited.is_none() && !waiter.leave() {
            // The flight has just taken the job.
            waited = Some(self.wait(&waiter, None).await);
        }
        let Some(compute) = waiter.take_compute() else {
            drop(waiter);
            self.note_absence(None).await;
            self.run_unshared().await;
            return match waited {
                Some(Waited::AsWaiter(Some(Outcome::Unshareable))) => Event::BypassUnshareable,
                Some(_) => Event::Collapsed,
                None => Event::Computed,
            };
        };
        let is_whole = compute.await;
        // As with the cache on, the caller's next request then finds the entry.
        if is_whole {
            self.wait_for_store(&waiter).await;
        }
        let epoch = waiter.epoch();
        drop(waiter);
        self.note_absence(epoch).await;
        Event::Computed
    }

    /// Waits while the flight only asks the store. Returns `None` if the store is too slow.
    async fn wait_for_store(&self, waiter: &Waiter) -> Option<Waited> {
        let patience = self.engine.parts.store.redis_timeout().unwrap_or(Duration::MAX);
        timeout(patience, self.wait(waiter, None)).await.ok()
    }

    async fn run_unshared(&self) -> Output {
        self.job.clone().run(self.target.clone(), None, Permit::Alone(Alone::Shadow)).await
    }
}
