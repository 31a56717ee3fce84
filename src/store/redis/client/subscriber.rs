//! Keeps one connection subscribed to the channels that a hub listens on.

use std::collections::HashMap;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::try_join_all;
use redis::RedisResult;
use redis::aio::{PubSub, PubSubSink};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::dial::{Messages, back_off, within_limit};
use crate::store::{Feed, Hub};

/// A frozen or replaced server leaves an idle subscriber without messages, and with no other sign.
const HEARTBEAT: Duration = Duration::from_secs(2);

/// A refused subscription is tried again after a pause that doubles up to this.
const LONGEST_RETRY: Duration = Duration::from_secs(30);

/// Runs until it is aborted. Without messages all still works, by polling and by `near_ttl`.
/// `moved` resolves when the subscriber should connect anew.
pub(super) async fn run<D, M>(hub: &Hub, dial: impl Fn() -> D, moved: impl Fn() -> M)
where
    D: Future<Output = RedisResult<Messages>>,
    M: Future<Output = ()>,
{
    let mut failures = 0_u32;
    loop {
        let session = async {
            if let Ok((connection, lifetime)) = within_limit(dial()).await {
                let began = Instant::now();
                if timeout(lifetime, listen(hub, connection)).await.is_err() {
                    return;
                }
                failures = if began.elapsed() > HEARTBEAT { 0 } else { failures };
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

async fn listen(hub: &Hub, connection: PubSub) {
    let ((sink, messages), feed) = (connection.split(), &hub.feed());
    let deliver = messages.for_each(|message| {
        feed.deliver(message.get_channel_name(), message.get_payload_bytes());
        std::future::ready(())
    });
    tokio::select! {
        () = deliver => {}
        _ = follow_changes(feed, sink) => {}
    }
}

async fn follow_changes(feed: &Feed<'_>, mut sink: PubSubSink) -> RedisResult<()> {
    let (mut retry_at, mut retry_pause) = (None::<Instant>, Duration::from_millis(200));
    loop {
        let heartbeat = Instant::now() + HEARTBEAT;
        let changes =
            match timeout_at(retry_at.map_or(heartbeat, |it| it.min(heartbeat)), feed.changes())
                .await
            {
                Ok(Some(changes)) => changes,
                Ok(None) => return Ok(()),
                Err(_) if retry_at.take_if(|it| *it <= Instant::now()).is_some() => {
                    feed.unconfirmed()
                }
                Err(_) => {
                    within_limit(async { is_accepted(sink.ping::<redis::Value>().await) }).await?;
                    continue;
                }
            };
        if !within_limit(apply(feed, &sink, changes)).await? && retry_at.is_none() {
            retry_at = Some(Instant::now() + retry_pause);
            retry_pause = (retry_pause * 2).min(LONGEST_RETRY);
        }
    }
}

/// Returns whether the server accepted all changes.
async fn apply(
    feed: &Feed<'_>,
    sink: &PubSubSink,
    changes: HashMap<String, bool>,
) -> RedisResult<bool> {
    let changes = changes.iter().map(|(channel, wanted)| {
        let mut sink = sink.clone();
        async move {
            is_accepted(match wanted {
                true => sink.subscribe(channel).await.map(|()| feed.confirm(channel)),
                false => sink.unsubscribe(channel).await,
            })
        }
    });
    Ok(try_join_all(changes).await?.into_iter().all(|is_accepted| is_accepted))
}

/// A refusal has a code, and leaves the connection usable.
fn is_accepted<T>(result: RedisResult<T>) -> RedisResult<bool> {
    result.map(|_| true).or_else(|error| error.code().map(|_| false).ok_or(error))
}
