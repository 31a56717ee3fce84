//! Keeps one connection subscribed to the channels that a hub listens on.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::try_join_all;
use redis::RedisResult;
use redis::aio::PubSubSink;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::activity::Activity;
use super::connection::{STUCK_TIMEOUTS, stuck};
use super::dial::{Messages, back_off, within_limit};
use super::hub::{Change, Changes, Feed, Hub};

/// A frozen or replaced server leaves an idle subscriber without messages, and with no other sign.
const HEARTBEAT: Duration = Duration::from_secs(2);

/// A refused subscription is tried again after a pause that doubles between these.
const FIRST_RETRY: Duration = Duration::from_millis(200);
const LONGEST_RETRY: Duration = Duration::from_secs(30);

/// Runs until it is aborted. Without messages all still works, by polling and by `near_ttl`.
/// `moved` resolves when the subscriber should connect anew.
pub(super) async fn run<D, M>(
    hub: &Hub,
    redis_timeout: Duration,
    dial: impl Fn() -> D,
    moved: impl Fn() -> M,
) where
    D: Future<Output = RedisResult<Messages>>,
    M: Future<Output = ()>,
{
    let mut failures = 0_u32;
    loop {
        let session = async {
            if let Ok(messages) = within_limit(dial()).await {
                let began = Instant::now();
                let listened =
                    timeout(messages.lifetime, listen(hub, messages, redis_timeout)).await;
                if listened.is_err() {
                    return;
                }
                if began.elapsed() > HEARTBEAT {
                    failures = 0;
                }
            }
            sleep(back_off(failures)).await;
            failures = failures.saturating_add(1);
        };
        tokio::select! {
            biased;
            () = moved() => {}
            () = session => {}
        }
    }
}

/// Ends when the connection fails.
async fn listen(hub: &Hub, messages: Messages, redis_timeout: Duration) {
    let (sink, mut stream) = messages.connection.split();
    let subscriber = Subscriber {
        feed: hub.feed(),
        sink,
        activity: messages.activity,
        stuck_after: redis_timeout * STUCK_TIMEOUTS,
    };
    let deliver = async {
        while let Some(message) = stream.next().await {
            subscriber.feed.deliver(message.get_channel_name(), message.get_payload_bytes());
        }
    };
    tokio::select! {
        () = deliver => {}
        _ = subscriber.follow_changes() => {}
    }
}

struct Subscriber<'a> {
    feed: Feed<'a>,
    sink: PubSubSink,
    activity: Activity,
    stuck_after: Duration,
}

impl Subscriber<'_> {
    async fn follow_changes(&self) -> RedisResult<()> {
        let mut retry_at: Option<Instant> = None;
        let mut retry_pause = FIRST_RETRY;
        loop {
            let heartbeat = Instant::now() + HEARTBEAT;
            let wake_at = retry_at.map_or(heartbeat, |retry_at| retry_at.min(heartbeat));
            let changes = match timeout_at(wake_at, self.feed.changes()).await {
                Ok(Some(changes)) => changes,
                Ok(None) => return Ok(()),
                Err(_) if retry_at == Some(wake_at) => {
                    retry_at = None;
                    self.feed.unconfirmed()
                }
                Err(_) => {
                    self.unless_stuck(self.ping()).await?;
                    continue;
                }
            };
            let are_all_accepted = self.unless_stuck(self.apply(changes)).await?;
            if !are_all_accepted && retry_at.is_none() {
                retry_at = Some(Instant::now() + retry_pause);
                retry_pause = (retry_pause * 2).min(LONGEST_RETRY);
            }
        }
    }

    async fn unless_stuck<T>(&self, work: impl Future<Output = RedisResult<T>>) -> RedisResult<T> {
        tokio::select! {
            biased;
            result = within_limit(work) => result,
            () = self.activity.silence(self.stuck_after) => Err(stuck()),
        }
    }

    async fn ping(&self) -> RedisResult<bool> {
        is_accepted(self.sink.clone().ping::<redis::Value>().await)
    }

    /// Returns whether the server accepted all changes. Each is to another channel, so the order in
    /// which they are sent does not matter.
    async fn apply(&self, changes: Changes) -> RedisResult<bool> {
        let sent = changes.iter().map(|(channel, change)| self.apply_one(channel, *change));
        Ok(!try_join_all(sent).await?.contains(&false))
    }

    async fn apply_one(&self, channel: &str, change: Change) -> RedisResult<bool> {
        let mut sink = self.sink.clone();
        match change {
            Change::Unsubscribe => is_accepted(sink.unsubscribe(channel).await),
            Change::Subscribe => {
                let is_subscribed = is_accepted(sink.subscribe(channel).await)?;
                if is_subscribed {
                    self.feed.confirm(channel);
                }
                Ok(is_subscribed)
            }
        }
    }
}

/// A refusal has a code, and leaves the connection usable.
fn is_accepted<T>(result: RedisResult<T>) -> RedisResult<bool> {
    match result {
        Ok(_) => Ok(true),
        Err(error) if error.code().is_some() => Ok(false),
        Err(error) => Err(error),
    }
}
