//! The channels that a cache listens on for as long as it lives.

use std::sync::Arc;

use tokio::sync::Notify;

use super::history::History;
use super::log::InvalidationLog;
use super::proof::Proof;
use crate::redis::Subscription;
use crate::store::{Announcement, Invalidation, Namespace, Store};

pub(super) struct Subscriptions {
    /// Invalidations with their counts.
    pub announcements: Subscription,
    /// Notified whenever the announcements start to arrive.
    pub resubscribed: Arc<Notify>,
    /// Invalidations one by one: from behind a sharding proxy, from a cluster's shards, and from this
    /// process. A process of 28a3719 loses its proof if anybody listens to only these.
    _singles: Subscription,
    /// Nothing is sent on this channel. Its name tells an operator which process has which id.
    _presence: Subscription,
}

impl Subscriptions {
    pub(super) fn new(
        store: &Store,
        namespace: &Namespace,
        log: &Arc<InvalidationLog>,
        proof: &Arc<Proof>,
        history: &Arc<History>,
    ) -> Self {
        let resubscribed = Arc::new(Notify::new());
        let hub = store.hub();
        let _presence = hub.listen(namespace.presence_channel(), |_, _| {});
        let listener = Listener {
            log: log.clone(),
            proof: proof.clone(),
            history: history.clone(),
            subscribed: resubscribed.clone(),
        };
        let announcements =
            hub.listen(namespace.announcements(), move |message, _| listener.hear(message));
        let log = log.clone();
        let _singles = hub.listen(namespace.channel(), move |message, _| {
            if let Some(what) = Invalidation::from_message(message) {
                log.record(what);
            }
        });
        Self { announcements, resubscribed, _singles, _presence }
    }
}

struct Listener {
    log: Arc<InvalidationLog>,
    proof: Arc<Proof>,
    history: Arc<History>,
    subscribed: Arc<Notify>,
}

impl Listener {
    fn hear(&self, message: &[u8]) {
        if message.is_empty() {
            self.proof.note_subscription(&self.log);
            self.subscribed.notify_one();
        }
        let Some(announcement) = Announcement::from_message(message) else { return };
        // The log comes first, since the proof says that the log is complete.
        for what in &announcement.all {
            self.log.record(*what);
        }
        self.history.remember(&announcement);
        self.proof.hear(&announcement);
    }
}
