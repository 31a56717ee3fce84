//! Hands a store's messages to those in this process who listen. Messages may be lost.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedMutexGuard};

/// Names a connection. Messages with the same id come in the order in which the store sent them.
pub(crate) type FeedId = u64;

/// Gets each message with the connection that it came by, or `None` if this process sent it to
/// itself. It also gets an empty message whenever the subscription starts to work.
type Listener = Arc<dyn Fn(&[u8], Option<FeedId>) + Send + Sync>;

/// What a [`Feed`] has yet to do about a channel.
#[derive(Clone, Copy)]
pub(super) enum Change {
    Subscribe,
    Unsubscribe,
}

/// By the name of the channel.
pub(super) type Changes = HashMap<String, Change>;

/// A feed with this many changes to make is cut off.
const MAX_CHANGES: usize = 200_000;

#[derive(Default)]
pub(crate) struct Hub {
    state: Mutex<State>,
    changed: Notify,
    /// Messages arrive without a subscription, as in the memory store.
    direct: bool,
}

#[derive(Default)]
struct State {
    channels: HashMap<String, Channel>,
    changes: HashMap<FeedId, Changes>,
    last_id: u64,
}

impl State {
    fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }
}

#[derive(Default)]
struct Channel {
    listeners: BTreeMap<u64, Listener>,
    /// The feeds that have subscribed to it.
    feeds: Vec<u64>,
    turn: Arc<tokio::sync::Mutex<()>>,
}

impl Hub {
    pub(crate) fn direct() -> Self {
        Self { direct: true, ..Self::default() }
    }

    pub(crate) fn listen(
        self: &Arc<Self>,
        channel: String,
        listener: impl Fn(&[u8], Option<FeedId>) + Send + Sync + 'static,
    ) -> Subscription {
        let mut state = self.state.lock();
        let id = state.new_id();
        let entry = state.channels.entry(channel.clone()).or_default();
        if !entry.feeds.is_empty() || self.direct {
            listener(&[], None);
        }
        entry.listeners.insert(id, Arc::new(listener));
        let turn = entry.turn.clone();
        if entry.listeners.len() == 1 {
            self.note_change(&mut state, &channel, Change::Subscribe);
        }
        Subscription { hub: self.clone(), channel, id, turn }
    }

    pub(crate) fn watch(self: &Arc<Self>, channel: String) -> Watch {
        let woken = Arc::new(Notify::new());
        let wake = woken.clone();
        let has_message = Arc::new(AtomicBool::new(false));
        let noted = has_message.clone();
        let subscription = self.listen(channel, move |message, _| {
            if !message.is_empty() {
                noted.store(true, SeqCst);
            }
            wake.notify_one();
        });
        Watch { woken, has_message, subscription }
    }

    pub(crate) fn is_watched(&self, channel: &str) -> bool {
        self.state.lock().channels.contains_key(channel)
    }

    pub(crate) fn deliver(&self, channel: &str, message: &[u8], feed: Option<FeedId>) {
        if let Some(channel) = self.state.lock().channels.get(channel) {
            for listener in channel.listeners.values() {
                listener(message, feed);
            }
        }
    }

    pub(crate) fn feed(&self) -> Feed<'_> {
        let mut state = self.state.lock();
        let id = state.new_id();
        let all = state.channels.keys().map(|name| (name.clone(), Change::Subscribe)).collect();
        state.changes.insert(id, all);
        Feed { hub: self, id }
    }

    fn note_change(&self, state: &mut State, channel: &str, change: Change) {
        // The feed of an idle runtime never takes its changes, and is cut off.
        state.changes.retain(|_, changes| changes.len() < MAX_CHANGES);
        for changes in state.changes.values_mut() {
            changes.insert(channel.to_owned(), change);
        }
        self.changed.notify_waiters();
    }
}

/// One connection that delivers messages to the hub.
pub(crate) struct Feed<'a> {
    hub: &'a Hub,
    id: u64,
}

impl Feed<'_> {
    /// Waits until there are channels to subscribe to or to leave. Returns `None` if the feed was
    /// cut off.
    pub(super) async fn changes(&self) -> Option<Changes> {
        loop {
            let changed = self.hub.changed.notified();
            let changes = std::mem::take(self.hub.state.lock().changes.get_mut(&self.id)?);
            if !changes.is_empty() {
                return Some(changes);
            }
            changed.await;
        }
    }

    /// Wakes the listeners, since what they wait for may have happened before the subscription.
    pub(crate) fn confirm(&self, channel: &str) {
        if let Some(channel) = self.hub.state.lock().channels.get_mut(channel) {
            channel.feeds.push(self.id);
        }
        self.hub.deliver(channel, &[], None);
    }

    /// The channels that are wanted, and that the server has not accepted from this feed.
    pub(super) fn unconfirmed(&self) -> Changes {
        let channels = &self.hub.state.lock().channels;
        let missing = channels.iter().filter(|(_, channel)| !channel.feeds.contains(&self.id));
        missing.map(|(name, _)| (name.clone(), Change::Subscribe)).collect()
    }

    pub(crate) fn deliver(&self, channel: &str, message: &[u8]) {
        self.hub.deliver(channel, message, Some(self.id));
    }
}

impl Drop for Feed<'_> {
    fn drop(&mut self) {
        let mut state = self.hub.state.lock();
        state.changes.remove(&self.id);
        for channel in state.channels.values_mut() {
            channel.feeds.retain(|id| *id != self.id);
        }
    }
}

pub(crate) struct Subscription {
    hub: Arc<Hub>,
    channel: String,
    id: u64,
    turn: Arc<tokio::sync::Mutex<()>>,
}

impl Subscription {
    /// Whether the store has confirmed the subscription, on a connection that still works.
    pub(crate) fn is_live(&self) -> bool {
        let state = self.hub.state.lock();
        self.hub.direct
            || state.channels.get(&self.channel).is_some_and(|channel| !channel.feeds.is_empty())
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut state = self.hub.state.lock();
        let Some(channel) = state.channels.get_mut(&self.channel) else { return };
        channel.listeners.remove(&self.id);
        if channel.listeners.is_empty() {
            state.channels.remove(&self.channel);
            self.hub.note_change(&mut state, &self.channel, Change::Unsubscribe);
        }
    }
}

/// A subscription that a waiter can sleep on.
pub(crate) struct Watch {
    woken: Arc<Notify>,
    has_message: Arc<AtomicBool>,
    subscription: Subscription,
}

impl Watch {
    pub(crate) fn is_live(&self) -> bool {
        self.subscription.is_live()
    }

    /// Whether a message has come since the last call of this.
    pub(crate) fn take_message(&self) -> bool {
        self.has_message.swap(false, SeqCst)
    }

    /// Waits for a message or the start of the subscription (`true`), or for about `poll` but no
    /// longer than `at_most`.
    pub(crate) async fn message_or_poll(&self, poll: Duration, at_most: Duration) -> bool {
        // The extra millisecond lands past an expiry that the store rounded down.
        let at_most = at_most.saturating_add(Duration::from_millis(1));
        let pause = poll.mul_f64(0.75 + fastrand::f64() / 2.0).min(at_most);
        tokio::time::timeout(pause, self.woken.notified()).await.is_ok()
    }

    /// Lines up behind the channel's other watchers, so that one per process asks the store.
    pub(crate) async fn turn(&self) -> OwnedMutexGuard<()> {
        self.subscription.turn.clone().lock_owned().await
    }
}
