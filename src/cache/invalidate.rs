//! Sends invalidations to the store, and replays those that the store did not take.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::{join, join_all};
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::runtime::{self, Handle};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_util::task::task_tracker::{TaskTracker, TaskTrackerToken};

use super::near::{NearCache, Queued};
use super::settings::Limits;
use super::shared_calls::SharedCalls;
use super::stats::{Counters, Event};
use crate::Error;
use crate::store::{
    Announcement, Call, Health, Invalidation, Namespace, Outgoing, Scope, Store, StoreError,
    StoreErrorKind,
};

/// The most invalidations in one call. Redis runs nothing else meanwhile, so this bounds a hit's delay.
const MAX_PER_CALL: usize = 256;

/// The most invalidations that are on their way at once.
const MAX_UNDER_WAY: usize = 2 * MAX_PER_CALL;

const REPLAY_PAUSE: Duration = Duration::from_millis(100);

/// Other processes, and other handles of the cache, may allow their computes more time than the writer.
const SHORTEST_WRITE_MEMORY: Duration = Duration::from_secs(5 * 60);

pub(crate) struct Invalidator {
    store: Store,
    namespace: Namespace,
    near: Arc<NearCache>,
    counters: Arc<Counters>,
    /// How long after the lag the store remembers a write, since a compute asks only when it ends.
    write_memory: Duration,
    replica_lag: Option<Duration>,
    replay: Mutex<Replay>,
    /// Counts the calls that are [`Unconfirmed`].
    under_way: TaskTracker,
    singles: SharedCalls<(), Outgoing, Result<(), StoreError>>,
}

/// Reset whenever the backlog is empty, so that each outage is logged once.
#[derive(Default)]
struct Replay {
    /// Any other runtime may be idle or gone, so each runtime has a task of its own.
    tasks: HashMap<runtime::Id, JoinHandle<()>>,
    logged_failure: bool,
    logged_overflow: bool,
}

/// Invalidations on their way to the store. Unless they are confirmed they are replayed, so a
/// cancelled call loses nothing.
pub(super) struct Unconfirmed<'a> {
    invalidator: &'a Arc<Invalidator>,
    all: Vec<Outgoing>,
    runtime: Handle,
    _tracked: TaskTrackerToken,
}

impl Unconfirmed<'_> {
    async fn send(self) -> Result<(), StoreError> {
        match self.all[..] {
            [single] if self.invalidator.store.is_one_server() => {
                self.invalidator.send_with_others(single).await?;
            }
            _ => self.invalidator.send_call(self.all.clone()).await?,
        }
        self.confirm();
        Ok(())
    }

    pub(super) fn confirm(mut self) {
        self.all.clear();
    }
}

impl Drop for Unconfirmed<'_> {
    fn drop(&mut self) {
        let Invalidator { counters, replay, namespace, .. } = &**self.invalidator;
        if !self.all.is_empty() && !std::mem::replace(&mut replay.lock().logged_failure, true) {
            let namespace = namespace.as_str();
            tracing::warn!(namespace, "redis did not take an invalidation; it will be replayed");
        }
        for item in &self.all {
            counters.count(Event::FailedInvalidation);
            self.invalidator.send_in_background(*item, &self.runtime);
        }
    }
}

impl Invalidator {
    pub(super) fn new(
        store: &Store,
        namespace: &Namespace,
        limits: &Limits,
        near: &Arc<NearCache>,
        counters: &Arc<Counters>,
    ) -> Arc<Self> {
        let invalidator = Arc::new(Self {
            store: store.clone(),
            namespace: namespace.clone(),
            near: near.clone(),
            counters: counters.clone(),
            write_memory: limits.longest_hold(limits.compute_timeout).max(SHORTEST_WRITE_MEMORY),
            replica_lag: limits.replica_lag,
            replay: Mutex::default(),
            under_way: TaskTracker::new(),
            singles: SharedCalls::default(),
        });
        let weak = Arc::downgrade(&invalidator);
        near.on_lost_invalidation(move |item| {
            if let Some(invalidator) = weak.upgrade() {
                invalidator.send_in_background(item, &Handle::current());
            }
        });
        invalidator
    }

    pub(crate) async fn send(self: &Arc<Self>, all: &[Invalidation]) -> Result<(), Error> {
        let all: Vec<_> = all.iter().map(|what| Outgoing::from(*what)).collect();
        let calls = self.split_into_calls(all, |item| item.what);
        let at_once = Self::calls_at_once(&calls);
        // All are guarded before the first is sent.
        let calls: Vec<_> = calls.into_iter().map(|call| self.guard(call).send()).collect();
        let results: Vec<_> = stream::iter(calls).buffer_unordered(at_once).collect().await;
        Ok(results.into_iter().collect::<Result<(), _>>()?)
    }

    /// One server takes any invalidations together, and a cluster only those of tags.
    fn split_into_calls<T: Copy>(&self, all: Vec<T>, what: fn(&T) -> Invalidation) -> Vec<Vec<T>> {
        let is_one_server = self.store.is_one_server();
        let (together, alone): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|item| is_one_server || what(item).is_of_tag());
        together.chunks(MAX_PER_CALL).chain(alone.chunks(1)).map(<[T]>::to_vec).collect()
    }

    fn calls_at_once<T>(calls: &[Vec<T>]) -> usize {
        MAX_UNDER_WAY / calls.first().map_or(1, Vec::len)
    }

    /// Each call costs the store a message to every process. So single invalidations share a call if
    /// they come faster than the store takes them.
    async fn send_with_others(self: &Arc<Self>, single: Outgoing) -> Result<(), StoreError> {
        let invalidator = self.clone();
        let send = move |all: Vec<Outgoing>| {
            let invalidator = invalidator.clone();
            async move {
                for call in invalidator.split_into_calls(all, |item| item.what) {
                    invalidator.send_call(call).await?;
                }
                Ok(())
            }
        };
        let dropped = || Err(StoreError::new(StoreErrorKind::Unanswered, "the runtime has ended"));
        self.singles.call((), single, send).await.unwrap_or_else(dropped)
    }

    async fn send_call(&self, all: Vec<Outgoing>) -> Result<(), StoreError> {
        let made: Vec<_> = all.iter().map(|item| item.what).collect();
        self.note_writes(&made).await;
        let before = self.near.checkpoint();
        let count = self.store.send(Call::Invalidate(self.namespace.clone(), all)).await?;
        // This comes after the store's reply, so it also covers the reads that the store answered
        // just before the invalidations.
        for what in &made {
            self.apply_locally(*what);
        }
        self.near.note_sent(&Announcement { count, all: made }, before);
        Ok(())
    }

    /// Tells the store, for `replica_lag`, that these are about to be invalidated. This goes first,
    /// so that it holds if this process dies just after the invalidation.
    pub(super) async fn note_writes(&self, all: &[Invalidation]) {
        let Some(lag) = self.replica_lag else { return };
        let is_write = |what: &&Invalidation| !matches!(what, Invalidation::Removed(_));
        let written: Vec<_> = all.iter().filter(is_write).map(|what| what.digest()).collect();
        if written.is_empty() {
            return;
        }
        let keep = lag + self.write_memory;
        let call = Call::NoteWrites { namespace: self.namespace.clone(), written, keep };
        if self.store.ask(call.clone()).await.is_ok() || self.store.is_one_server() {
            return;
        }
        // On a cluster only the record's shard may be down, and that must not hold the invalidation up. Until it is
        // back, fills cannot read the record either, and assume a write.
        let store = self.store.clone();
        tokio::spawn(timeout(lag, async move {
            while store.ask(call.clone()).await.is_err() {
                tokio::time::sleep(REPLAY_PAUSE).await;
            }
        }));
    }

    pub(super) fn guard(self: &Arc<Self>, all: Vec<Outgoing>) -> Unconfirmed<'_> {
        let _tracked = self.under_way.token();
        Unconfirmed { invalidator: self, all, runtime: Handle::current(), _tracked }
    }

    /// The invalidation holds in this process at once, and in the others when the store takes it.
    pub(crate) fn send_in_background(
        self: &Arc<Self>,
        item: impl Into<Outgoing>,
        runtime: &Handle,
    ) {
        let item = item.into();
        let mut replay = self.replay.lock();
        if !self.near.backlog.add(item, self.near.log.now().sequence)
            && !std::mem::replace(&mut replay.logged_overflow, true)
        {
            let namespace = self.namespace.as_str();
            tracing::error!(namespace, "too many invalidations await redis; further ones are lost");
        }
        replay.tasks.retain(|_, task| !task.is_finished());
        let start = || runtime.spawn(replay_until_done(Arc::downgrade(self)));
        replay.tasks.entry(runtime.id()).or_insert_with(start);
        drop(replay);
        self.counters.set_backlog(self.near.backlog.len());
        self.apply_locally(item.what);
    }

    /// This goes as a message, so that any other cache of the namespace in this process hears it too.
    pub(super) fn apply_locally(&self, what: Invalidation) {
        self.store.hub().deliver(&self.namespace.channel(), &what.message(), None);
    }

    /// Replays until the backlog is empty or the store fails again.
    pub(super) async fn replay(&self) {
        // The first call goes alone, to spare a store that still fails.
        while let Some((first, rest)) = self.next_calls().split_first()
            && self.replay_call(first).await
        {
            join_all(rest.iter().map(|call| self.replay_call(call))).await;
        }
    }

    fn next_calls(&self) -> Vec<Vec<Queued>> {
        let mut next = self.near.backlog.next(MAX_PER_CALL);
        let health = |queued: &Queued| {
            self.store.health(Scope::Invalidation(&self.namespace, queued.item.what))
        };
        next.retain(|queued| health(queued) != Health::Unreachable);
        let mut calls = self.split_into_calls(next, |queued| queued.item.what);
        // A shard that refuses writes must not hold up the invalidations for the others.
        calls.sort_by_cached_key(|call| health(&call[0]));
        calls
    }

    /// Waits for the invalidations that are on their way, and replays until the backlog is empty.
    pub(super) async fn flush(&self) {
        self.under_way.close();
        join(self.under_way.wait(), self.replay()).await;
        while self.near.backlog.len() > 0 {
            tokio::time::sleep(REPLAY_PAUSE).await;
            self.replay().await;
        }
    }

    /// Returns whether the store has taken them.
    async fn replay_call(&self, all: &[Queued]) -> bool {
        if self.send_call(all.iter().map(|queued| queued.item).collect()).await.is_err() {
            return false;
        }
        for queued in all {
            self.near.backlog.remove(queued);
        }
        self.counters.set_backlog(self.near.backlog.len());
        true
    }
}

async fn replay_until_done(invalidator: Weak<Invalidator>) {
    while let Some(invalidator) = invalidator.upgrade() {
        invalidator.replay().await;
        {
            let mut replay = invalidator.replay.lock();
            if invalidator.near.backlog.len() == 0 {
                *replay = Replay::default();
                return;
            }
        }
        drop(invalidator);
        tokio::time::sleep(REPLAY_PAUSE).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Cache;
    use crate::store::Digest;

    #[tokio::test]
    async fn a_full_backlog_logs_once_and_replays_what_it_kept() {
        let log = tempfile::NamedTempFile::new().unwrap();
        let subscriber = tracing_subscriber::fmt().with_writer(log.reopen().unwrap()).finish();
        let _logging = tracing::subscriber::set_default(subscriber);
        let engine = Cache::new(&Store::memory(), "test").unwrap().engine;

        for key in 0..100_002_u32 {
            let what = Invalidation::Resource(Digest::of(key.to_le_bytes()));
            drop(engine.invalidator.guard(vec![what.into()]));
        }
        assert_eq!(engine.near.backlog.len(), 100_000);
        let log = std::fs::read_to_string(&log).unwrap();
        assert_eq!(log.matches("too many invalidations").count(), 1, "{log}");

        engine.invalidator.replay().await;
        assert_eq!(engine.near.backlog.len(), 0);
    }
}
