//! Lets callers share a call to the store, so that only a few are under way however many ask.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use futures_util::future::{FutureExt, Shared};
use parking_lot::Mutex;
use tokio::runtime::{self, Handle};
use tokio::sync::oneshot;

/// With only one, a caller of a busy key would wait for the call under way and then for its own.
const MAX_TASKS: usize = 4;

/// Another runtime may be idle, so only callers on the same one share a call.
type Key<K> = (K, runtime::Id);

/// The callers who wait for one call. A `watch` channel would wake them in a random order, which the
/// simulation could not repeat.
struct Callers<I, T> {
    /// What each has brought for the call.
    inputs: Vec<I>,
    reply: oneshot::Sender<T>,
    result: Shared<oneshot::Receiver<T>>,
}

impl<I, T: Clone> Default for Callers<I, T> {
    fn default() -> Self {
        let (reply, result) = oneshot::channel();
        Self { inputs: Vec::new(), reply, result: result.shared() }
    }
}

type AllCalls<K, I, T> = HashMap<Key<K>, Calls<I, T>>;

struct Calls<I, T> {
    tasks: usize,
    /// The callers who wait for the next call. They cannot use a call that was sent before they
    /// came, because an invalidation may have returned in between.
    next: Option<Callers<I, T>>,
}

pub(super) struct SharedCalls<K, I, T>(Arc<Mutex<AllCalls<K, I, T>>>);

impl<K, I, T> Default for SharedCalls<K, I, T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<K, I, T> SharedCalls<K, I, T>
where
    K: Copy + Eq + Hash + Send + 'static,
    I: Send + 'static,
    T: Clone + Send + Sync + 'static,
{
    /// Returns the result of a `call` for `key` that began after this, and that had `input` among its
    /// inputs. Returns `None` if the call's task was dropped.
    pub(super) fn call<C, F>(
        &self,
        key: K,
        input: I,
        call: C,
    ) -> impl Future<Output = Option<T>> + use<K, I, T, C, F>
    where
        C: Fn(Vec<I>) -> F + Send + 'static,
        F: Future<Output = T> + Send + 'static,
    {
        let key = (key, Handle::current().id());
        let mut all = self.0.lock();
        let calls = all.entry(key).or_insert(Calls { tasks: 0, next: None });
        let needs_task = calls.next.is_none() && calls.tasks < MAX_TASKS;
        let callers = calls.next.get_or_insert_default();
        callers.inputs.push(input);
        let result = callers.result.clone();
        if needs_task {
            calls.tasks += 1;
            drop(all);
            tokio::spawn(Task { all: self.0.clone(), key: Some(key) }.run(call));
        }
        result.map(Result::ok)
    }

    #[cfg(test)]
    pub(super) fn len(&self) -> usize {
        self.0.lock().len()
    }
}

/// Makes the call for one group of callers after another.
struct Task<K: Copy + Eq + Hash, I, T> {
    all: Arc<Mutex<AllCalls<K, I, T>>>,
    /// `None` once the task has counted itself out.
    key: Option<Key<K>>,
}

impl<K: Copy + Eq + Hash, I, T> Task<K, I, T> {
    async fn run<F: Future<Output = T>>(mut self, call: impl Fn(Vec<I>) -> F) {
        while let Some(Callers { inputs, reply, .. }) = self.next_callers() {
            let _ = reply.send(call(inputs).await);
        }
    }

    /// If nobody waits, counts the task out under the same lock.
    fn next_callers(&mut self) -> Option<Callers<I, T>> {
        let mut all = self.all.lock();
        let callers = all.get_mut(&self.key?)?.next.take();
        if callers.is_none() {
            leave(&mut all, self.key.take()?);
        }
        callers
    }
}

impl<K: Copy + Eq + Hash, I, T> Drop for Task<K, I, T> {
    /// The task may be dropped with its runtime.
    fn drop(&mut self) {
        if let Some(key) = self.key {
            leave(&mut self.all.lock(), key);
        }
    }
}

fn leave<K: Eq + Hash, I, T>(all: &mut AllCalls<K, I, T>, key: Key<K>) {
    let Some(calls) = all.get_mut(&key) else { return };
    calls.tasks -= 1;
    if calls.tasks == 0 {
        all.remove(&key);
    }
}
