//! One connection for commands, which many calls share.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use redis::aio::{ConnectionLike, MultiplexedConnection};
use redis::{Arg, Pipeline, RedisError, RedisResult, Value};
use tokio_util::task::AbortOnDropHandle;

use super::activity::Activity;

/// A connection that owes a reply is stuck after this many `redis_timeout`s of silence. A server
/// that is silent on all connections is found out sooner. With the defaults, a renewal has 2 s to
/// reach Redis before its lease ends, so it still does on a new connection.
pub(super) const STUCK_TIMEOUTS: u32 = 3;

/// No reply comes while a large command is on its way, so each of these allows one more timeout.
const BYTES_PER_TIMEOUT: usize = 128 << 10;

const MOST_STUCK_TIMEOUTS: u32 = 32;

pub(crate) struct Connection {
    multiplexed: MultiplexedConnection,
    activity: Activity,
    /// The size of the commands that callers are waiting on.
    unanswered_bytes: AtomicUsize,
    driver: AbortOnDropHandle<()>,
}

impl Connection {
    pub(super) fn new(
        multiplexed: MultiplexedConnection,
        activity: Activity,
        driver: AbortOnDropHandle<()>,
    ) -> Self {
        Self { multiplexed, activity, unanswered_bytes: AtomicUsize::new(0), driver }
    }

    /// Returns one value for each command. A server's error is such a value.
    pub(super) async fn send(&self, commands: &Pipeline) -> RedisResult<Vec<Value>> {
        self.multiplexed.clone().req_packed_commands(commands, 0, commands.len()).await
    }

    /// Like [`Self::send`], but closes the connection if it is stuck. The other calls on it then
    /// fail too, and need not each wait to find that out.
    pub(super) async fn send_unless_stuck(
        &self,
        commands: &Pipeline,
        timeout: Duration,
    ) -> RedisResult<Vec<Value>> {
        let bytes = size_of(commands);
        let bytes_ahead = self.unanswered_bytes.fetch_add(bytes, Relaxed);
        let _counted = Unanswered { connection: self, bytes };
        let limit = timeout * stuck_timeouts(bytes_ahead + bytes);
        tokio::select! {
            biased;
            values = self.send(commands) => values,
            () = self.activity.silence(limit) => {
                self.driver.abort();
                Err(stuck())
            }
        }
    }

    pub(crate) async fn query<T: redis::FromRedisValue>(
        &self,
        command: &redis::Cmd,
    ) -> RedisResult<T> {
        command.query_async(&mut self.multiplexed.clone()).await
    }
}

pub(super) fn stuck() -> RedisError {
    std::io::Error::other("one connection has stopped answering").into()
}

fn stuck_timeouts(unanswered_bytes: usize) -> u32 {
    let for_sending = u32::try_from(unanswered_bytes / BYTES_PER_TIMEOUT).unwrap_or(u32::MAX);
    for_sending.saturating_add(STUCK_TIMEOUTS).min(MOST_STUCK_TIMEOUTS)
}

fn size_of(commands: &Pipeline) -> usize {
    let args = commands.cmd_iter().flat_map(redis::Cmd::args_iter);
    args.map(|arg| if let Arg::Simple(bytes) = arg { bytes.len() } else { 0 }).sum()
}

/// Takes a call's bytes off the count when the call ends, or is cancelled.
struct Unanswered<'a> {
    connection: &'a Connection,
    bytes: usize,
}

impl Drop for Unanswered<'_> {
    fn drop(&mut self) {
        self.connection.unanswered_bytes.fetch_sub(self.bytes, Relaxed);
    }
}
