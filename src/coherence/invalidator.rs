//! Sends invalidations to the store, and replays those that the store did not take.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::{join, join_all};
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::runtime::{self, Handle};
use tokio::task::JoinHandle;
use tokio_util::task::task_tracker::{TaskTracker, TaskTrackerToken};

use super::backlog::Queued;
use super::named::Named;
use super::state::Coherence;
use super::write_notes::WriteNotes;
use crate::error::Error;
use crate::shared_calls::SharedCalls;
use crate::stats::{Counters, Event};
use crate::store::{
    Announcement, Health, Invalidation, Namespace, Outgoing, Scope, Store, StoreError,
    StoreErrorKind,
};

/// The most invalidations in one call. Redis runs nothing else meanwhile, so this bounds a hit's delay.
const MAX_PER_CALL: usize = 256;

/// The most invalidations that are on their way at once.
const MAX_UNDER_WAY: usize = 2 * MAX_PER_CALL;

const REPLAY_PAUSE: Duration = Duration::from_millis(100);

/// The most invalidations that the log names at a shutdown.
const MAX_LOGGED: usize = 100;

pub(crate) struct Invalidator {
    store: Store,
    namespace: Namespace,
    coherence: Arc<Coherence>,
    counters: Arc<Counters>,
    replay: Mutex<Replay>,
    /// Counts the calls that are [`Unconfirmed`].
    under_way: TaskTracker,
    /// The invalidations of those calls, by the address of each list.
    unconfirmed: Mutex<HashMap<usize, Arc<[Named]>>>,
    pub write_notes: Arc<WriteNotes>,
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
pub(crate) struct Unconfirmed<'a> {
    invalidator: &'a Arc<Invalidator>,
    all: Arc<[Named]>,
    is_confirmed: bool,
    runtime: Handle,
    _tracked: TaskTrackerToken,
}

impl Unconfirmed<'_> {
    async fn send(self) -> Result<(), StoreError> {
        let all: Vec<_> = self.all.iter().map(|named| named.item).collect();
        match all[..] {
            [single] if self.invalidator.store.is_one_server() => {
                self.invalidator.send_with_others(single).await?;
            }
            _ => self.invalidator.send_call(all).await?,
        }
        self.confirm();
        Ok(())
    }

    pub(crate) fn confirm(mut self) {
        self.is_confirmed = true;
    }
}

impl Drop for Unconfirmed<'_> {
    fn drop(&mut self) {
        let Invalidator { counters, replay, namespace, unconfirmed, .. } = &**self.invalidator;
        unconfirmed.lock().remove(&address_of(&self.all));
        if self.is_confirmed {
            return;
        }
        if !std::mem::replace(&mut replay.lock().logged_failure, true) {
            let namespace = namespace.as_str();
            tracing::warn!(namespace, "redis did not take an invalidation; it will be replayed");
        }
        for named in self.all.iter() {
            counters.count(Event::FailedInvalidation);
            self.invalidator.send_in_background(named.clone(), &self.runtime);
        }
    }
}

impl Invalidator {
    pub(crate) fn new(
        store: &Store,
        namespace: &Namespace,
        coherence: &Arc<Coherence>,
        counters: &Arc<Counters>,
    ) -> Arc<Self> {
        let invalidator = Arc::new(Self {
            store: store.clone(),
            namespace: namespace.clone(),
            coherence: coherence.clone(),
            counters: counters.clone(),
            replay: Mutex::default(),
            under_way: TaskTracker::new(),
            unconfirmed: Mutex::default(),
            write_notes: WriteNotes::new(store, namespace),
            singles: SharedCalls::default(),
        });
        let weak = Arc::downgrade(&invalidator);
        coherence.lost_writes.on_lost_invalidation(move |item| {
            if let Some(invalidator) = weak.upgrade() {
                invalidator.send_in_background(item, &Handle::current());
            }
        });
        invalidator
    }

    pub(crate) async fn send(self: &Arc<Self>, all: Vec<Named>) -> Result<(), Error> {
        let calls = self.split_into_calls(all, |named| named.item.what);
        // All are guarded before the first is sent.
        let (lists, singles): (Vec<_>, Vec<_>) =
            calls.into_iter().map(|call| self.guard(call)).partition(|call| call.all.len() > 1);
        let send_lists = send_each(lists, MAX_UNDER_WAY / MAX_PER_CALL);
        let send_singles = send_each(singles, MAX_UNDER_WAY);
        let (of_lists, of_singles) = join(send_lists, send_singles).await;
        Ok(of_lists.and(of_singles)?)
    }

    /// One server takes any invalidations together, and a cluster only those of tags.
    fn split_into_calls<T: Clone>(&self, all: Vec<T>, what: fn(&T) -> Invalidation) -> Vec<Vec<T>> {
        let is_one_server = self.store.is_one_server();
        let (together, alone): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|item| is_one_server || what(item).is_of_tag());
        together.chunks(MAX_PER_CALL).chain(alone.chunks(1)).map(<[T]>::to_vec).collect()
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
        self.write_notes.note(&made).await;
        let before = self.coherence.lost_writes.checkpoint();
        let count = self.store.invalidate(self.namespace.clone(), all).await?;
        // This comes after the store's reply, so it also covers the reads that the store answered
        // just before the invalidations.
        for what in &made {
            self.apply_locally(*what);
        }
        self.coherence.lost_writes.note_sent(&Announcement { count, all: made }, before);
        Ok(())
    }

    pub(crate) fn guard(self: &Arc<Self>, all: Vec<Named>) -> Unconfirmed<'_> {
        let all: Arc<[Named]> = all.into();
        self.unconfirmed.lock().insert(address_of(&all), all.clone());
        let _tracked = self.under_way.token();
        Unconfirmed {
            invalidator: self,
            all,
            is_confirmed: false,
            runtime: Handle::current(),
            _tracked,
        }
    }

    /// The invalidation holds in this process at once, and in the others when the store takes it.
    pub(crate) fn send_in_background(self: &Arc<Self>, named: impl Into<Named>, runtime: &Handle) {
        let named = named.into();
        let what = named.item.what;
        let mut replay = self.replay.lock();
        if !self.coherence.backlog.add(named, self.coherence.log.now().sequence)
            && !std::mem::replace(&mut replay.logged_overflow, true)
        {
            let namespace = self.namespace.as_str();
            tracing::error!(namespace, "too many invalidations await redis; further ones are lost");
        }
        replay.tasks.retain(|_, task| !task.is_finished());
        let start = || runtime.spawn(replay_until_done(Arc::downgrade(self)));
        replay.tasks.entry(runtime.id()).or_insert_with(start);
        drop(replay);
        self.counters.set_backlog(self.coherence.backlog.len());
        self.apply_locally(what);
    }

    /// This goes as a message, so that any other cache of the namespace in this process hears it too.
    pub(crate) fn apply_locally(&self, what: Invalidation) {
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
        let mut next = self.coherence.backlog.next(MAX_PER_CALL);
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
    pub(crate) async fn flush(&self) {
        self.under_way.close();
        join(self.under_way.wait(), self.replay()).await;
        while self.coherence.backlog.len() > 0 {
            tokio::time::sleep(REPLAY_PAUSE).await;
            self.replay().await;
        }
    }

    /// Logs the invalidations that the store has not taken, so that an operator can make them.
    pub(crate) fn report_unsent(self: &Arc<Self>) {
        // A call that still waits for its reply may never get one.
        let unconfirmed: Vec<_> = self.unconfirmed.lock().values().cloned().collect();
        for named in unconfirmed.iter().flat_map(|call| call.iter()) {
            self.send_in_background(named.clone(), &Handle::current());
        }
        let invalidations = self.coherence.backlog.len();
        if invalidations == 0 {
            return;
        }
        let named = self.coherence.backlog.named(MAX_LOGGED);
        let arguments: BTreeSet<_> = named.iter().filter_map(Named::argument).collect();
        let purge = Vec::from_iter(arguments).join(" ");
        tracing::error!(
            namespace = self.namespace.as_str(),
            invalidations,
            unnamed = invalidations.saturating_sub(named.len()),
            %purge,
            "redis has not taken all invalidations; they are lost when this process ends. Give \
             `purge` to `stampede invalidate`, or run `stampede clear` if any are unnamed"
        );
    }

    /// Returns whether the store has taken them.
    async fn replay_call(&self, all: &[Queued]) -> bool {
        if self.send_call(all.iter().map(|queued| queued.item).collect()).await.is_err() {
            return false;
        }
        for queued in all {
            self.coherence.backlog.remove(queued);
        }
        self.counters.set_backlog(self.coherence.backlog.len());
        true
    }
}

/// Sends all, even if some fail.
async fn send_each(calls: Vec<Unconfirmed<'_>>, at_once: usize) -> Result<(), StoreError> {
    let calls: Vec<_> = calls.into_iter().map(Unconfirmed::send).collect();
    let results: Vec<_> = stream::iter(calls).buffer_unordered(at_once).collect().await;
    results.into_iter().collect()
}

fn address_of(call: &Arc<[Named]>) -> usize {
    Arc::as_ptr(call).addr()
}

async fn replay_until_done(invalidator: Weak<Invalidator>) {
    while let Some(invalidator) = invalidator.upgrade() {
        invalidator.replay().await;
        {
            let mut replay = invalidator.replay.lock();
            if invalidator.coherence.backlog.len() == 0 {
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
            drop(engine.parts.invalidator.guard(vec![what.into()]));
        }
        assert_eq!(engine.parts.coherence.backlog.len(), 100_000);
        let log = std::fs::read_to_string(&log).unwrap();
        assert_eq!(log.matches("too many invalidations").count(), 1, "{log}");

        engine.parts.invalidator.replay().await;
        assert_eq!(engine.parts.coherence.backlog.len(), 0);
    }
}
