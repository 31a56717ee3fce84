//! Runs a flight's task where a waiter can stop it.
//!
//! A current-thread runtime runs its tasks only inside `block_on`. So a flight can stand still for
//! ever, with its lease and its slot, while callers on other runtimes wait for it.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::task::Poll;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::task::AtomicWaker;
use parking_lot::Mutex;

#[derive(Default)]
pub(super) struct Runner(Arc<Shared>);

#[derive(Default)]
struct Shared {
    /// Locked only while it is polled.
    task: Mutex<Option<BoxFuture<'static, ()>>>,
    polls: AtomicU64,
    waker: AtomicWaker,
}

/// Drops the task when tokio drops its own, as when the runtime shuts down.
struct Spawned(Arc<Shared>);

impl Runner {
    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        *self.0.task.lock() = Some(Box::pin(task));
        let spawned = Spawned(self.0.clone());
        tokio::spawn(poll_fn(move |context| {
            let Spawned(shared) = &spawned;
            shared.polls.fetch_add(1, SeqCst);
            shared.waker.register(context.waker());
            match &mut *shared.task.lock() {
                Some(task) => task.as_mut().poll(context),
                None => Poll::Ready(()),
            }
        }));
    }

    /// Keeps waking the task, and drops it once it has not run for `patience`. That gives back all
    /// that the task holds, and tells its waiters to start again.
    pub(super) async fn stop_if_stalled(&self, patience: Duration) {
        loop {
            let polls = self.0.polls.load(SeqCst);
            self.0.waker.wake();
            tokio::time::sleep(patience / 2).await;
            if self.0.polls.load(SeqCst) != polls {
                continue;
            }
            tokio::time::sleep(patience / 2).await;
            if self.0.polls.load(SeqCst) == polls
                && let Some(task) = self.0.task.try_lock().map(|mut task| task.take())
            {
                drop(task);
                return;
            }
        }
    }
}

impl Drop for Spawned {
    fn drop(&mut self) {
        let task = self.0.task.lock().take();
        drop(task);
    }
}
