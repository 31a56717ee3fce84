//! Keeps one background task going for a whole cache, whichever runtimes use that cache.

use std::time::Duration;

use tokio::runtime::{self, Handle};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

/// How often the memory of what has expired is freed.
pub(crate) const SWEEP_PAUSE: Duration = Duration::from_secs(20);

/// A task that runs in rounds, for as long as it is needed.
pub(super) struct Upkeep {
    /// The longest pause between two rounds.
    period: Duration,
    task: Option<Task>,
}

struct Task {
    handle: AbortOnDropHandle<()>,
    runtime: runtime::Id,
    last_round: Instant,
}

impl Upkeep {
    pub(super) fn new(period: Duration) -> Self {
        Self { period, task: None }
    }

    /// Starts the task unless it is running. A current-thread runtime runs its tasks only inside
    /// `block_on`, so a task on another runtime that has missed a round is replaced.
    pub(super) fn keep_running<F>(&mut self, start: impl FnOnce() -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let stands_still = |task: &Task| {
            task.last_round.elapsed() > 2 * self.period && task.runtime != Handle::current().id()
        };
        if self.task.as_ref().is_none_or(|task| task.handle.is_finished() || stands_still(task)) {
            self.task = Some(Task {
                handle: AbortOnDropHandle::new(tokio::spawn(start())),
                runtime: Handle::current().id(),
                last_round: Instant::now(),
            });
        }
    }

    /// The task calls this to show that it runs.
    pub(super) fn note_round(&mut self) {
        if let Some(task) = &mut self.task {
            task.last_round = Instant::now();
        }
    }

    pub(super) fn stop(&mut self) {
        self.task = None;
    }
}
