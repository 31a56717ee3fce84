//! The task that asks the store for this process's shares. It belongs to no request, and runs only
//! while the process has something to say.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{OptionFuture, join_all};
use futures_util::stream::{FuturesUnordered, StreamExt};
use parking_lot::Mutex;
use tokio::runtime::{self, Handle};
use tokio::sync::RwLock;
use tokio::task::AbortHandle;
use tokio::time::sleep_until;

use super::admission::Sent;
use super::queue::Queue;
use crate::store::{Exchange, Namespace, Share, Store, Token};

pub(super) const TURN: Duration = Duration::from_millis(500);

pub(super) struct Exchanger {
    queue: Arc<Queue>,
    store: Store,
    namespace: Namespace,
    process: Token,
    lease: Duration,
    /// A current-thread runtime can go idle with its tasks, so each runtime has its own.
    tasks: Mutex<HashMap<runtime::Id, AbortHandle>>,
    /// Each call holds this for reading, so that none overtakes the one that gives the shares back.
    has_left: RwLock<bool>,
}

impl Exchanger {
    pub(super) fn new(
        store: &Store,
        namespace: &Namespace,
        lease: Duration,
        queue: &Arc<Queue>,
    ) -> Arc<Self> {
        Arc::new(Self {
            queue: queue.clone(),
            store: store.clone(),
            namespace: namespace.clone(),
            process: Token::of_this_process(),
            lease,
            tasks: Mutex::default(),
            has_left: RwLock::new(false),
        })
    }

    pub(super) fn keep_running(self: &Arc<Self>) {
        let runtime = Handle::current();
        let mut tasks = self.tasks.lock();
        if tasks.get(&runtime.id()).is_none_or(AbortHandle::is_finished) {
            tasks.retain(|_, task| !task.is_finished());
            tasks.insert(runtime.id(), runtime.spawn(self.clone().run()).abort_handle());
        }
    }

    async fn run(self: Arc<Self>) {
        let shortage = self.store.hub().watch(self.namespace.shortages());
        let mut calls = FuturesUnordered::new();
        loop {
            let is_due_sooner = self.queue.is_due_sooner.notified();
            let has_news = shortage.take_message();
            let (begun, due) = self.queue.update(|admission, now| {
                if has_news {
                    admission.note_news();
                }
                admission.tick(now);
                (admission.claim_due(now), admission.next_due())
            });
            calls.extend(begun.into_iter().map(|sent| self.exchange(sent)));
            if due.is_none() && calls.is_empty() && self.stop() {
                return;
            }
            let due = due.map(|due| sleep_until(self.queue.instant(due)));
            tokio::select! {
                biased;
                Some(()) = calls.next() => {}
                () = is_due_sooner => {}
                _ = shortage.message_or_poll(self.lease, self.lease) => {}
                Some(()) = OptionFuture::from(due) => {}
            }
        }
    }

    /// A request that came just now has seen this task still running, and started no other.
    fn stop(&self) -> bool {
        let mut tasks = self.tasks.lock();
        let is_idle = self.queue.update(|admission, _| admission.next_due().is_none());
        if is_idle {
            tasks.remove(&Handle::current().id());
        }
        is_idle
    }

    async fn exchange(&self, mut sent: Sent) {
        // After a shutdown the process goes on by itself, as it does without the store.
        let has_left = self.has_left.read().await;
        let share = if *has_left { None } else { self.send(&mut sent).await };
        self.queue.update(|admission, now| admission.exchanged(&sent, share.as_ref(), now));
    }

    async fn send(&self, sent: &mut Sent) -> Option<Share> {
        let exchange = Exchange {
            namespace: self.namespace.clone(),
            process: self.process,
            claim: sent.claim,
            limit: sent.limit,
            length: self.lease,
            turn: TURN,
            adaptive: sent.adaptive.take(),
        };
        self.store.exchange(exchange).await.ok()
    }

    pub(super) async fn leave(&self) {
        *self.has_left.write().await = true;
        let mut all = self.queue.update(|admission, now| admission.leave(now));
        join_all(all.iter_mut().map(|sent| self.send(sent))).await;
        for sent in &all {
            self.queue.update(|admission, now| admission.exchanged(sent, None, now));
        }
    }
}
