//! A lock's settings, and the ways to take it.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use super::guard::{Hold, LockGuard};
use super::lease::LeaseExpiry;
use crate::error::{Error, SHORTEST, check_duration};
use crate::store::{Call, Health, Scope, Store, Token, lock_channel};

/// A holder in another language sends no message when it releases.
const POLL: Duration = Duration::from_millis(50);

/// The longest tick of a server's clock. Redis counts microseconds, and Dragonfly milliseconds.
const TICK_MICROS: u64 = 1000;

#[derive(Clone, Copy, Debug)]
enum WaitMode {
    Wait(Duration),
    Retry { times: u32, interval: Duration },
}

#[expect(clippy::large_enum_variant, reason = "it is only returned, and never kept")]
enum Attempt {
    Won(LockGuard),
    Busy { lease_left: Duration },
}

/// A named lock, shared by every process on the store. It is not re-entrant.
///
/// A failover or a long pause can make two holders; [`LockGuard::fence`] lets the guarded
/// resource tell them apart, unless Redis's clock steps back.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), tower_stampede::Error> {
/// use tower_stampede::{Lock, Store};
///
/// let store = Store::memory();
/// let guard = Lock::new(&store, "room:7").acquire().await?;
/// // Read, change, write.
/// assert!(guard.release().await?);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Lock {
    store: Store,
    prefix: String,
    name: String,
    lease: Duration,
    renew: bool,
    max_hold: Option<Duration>,
    wait_mode: WaitMode,
}

impl Lock {
    /// Describes a lock, and takes nothing yet.
    pub fn new(store: &Store, name: impl Into<String>) -> Self {
        Self {
            store: store.clone(),
            prefix: "lock:".to_owned(),
            name: name.into(),
            lease: Duration::from_secs(3),
            renew: true,
            max_hold: None,
            wait_mode: WaitMode::Wait(Duration::from_secs(30)),
        }
    }

    /// The Redis key is exactly this prefix, `lock:` by default, and the name.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.prefix = prefix.into();
        self
    }

    /// How long the lock outlives a holder that crashed: 3 s by default.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.lease = lease;
        self
    }

    /// Whether the lease is renewed, every third of it, while the guard lives. On by default.
    pub fn renew(mut self, on: bool) -> Self {
        self.renew = on;
        self
    }

    /// The lock is lost this long after it was taken, whatever renews it. No limit by default.
    pub fn max_hold(mut self, longest: Duration) -> Self {
        self.max_hold = Some(longest);
        self
    }

    /// How long [`acquire`](Self::acquire) waits for a busy lock: 30 s by default. If Redis is
    /// slow to answer, the call ends at most one `redis_timeout` later.
    pub fn wait(mut self, longest: Duration) -> Self {
        self.wait_mode = WaitMode::Wait(longest);
        self
    }

    /// In place of [`wait`](Self::wait): try a busy lock this many more times, `interval` apart.
    pub fn retry(mut self, times: u32, interval: Duration) -> Self {
        self.wait_mode = WaitMode::Retry { times, interval };
        self
    }

    /// Takes the lock, waiting while it is busy. Cancelling this leaves nothing held.
    ///
    /// # Errors
    ///
    /// [`Error::Busy`] when the wait or the retries run out, [`Error::Unavailable`] if Redis fails
    /// the first attempt or the last, and [`Error::Invalid`] for a setting that cannot work.
    pub async fn acquire(&self) -> Result<LockGuard, Error> {
        match self.wait_mode {
            WaitMode::Wait(longest) => {
                check_duration("wait", longest, Duration::ZERO)?;
                self.wait_until(Instant::now() + longest).await
            }
            WaitMode::Retry { times, interval } => {
                check_duration("retry", interval, Duration::ZERO)?;
                self.keep_trying(times, interval).await
            }
        }
    }

    /// Takes the lock if it is free, and returns `None` if it is busy.
    ///
    /// # Errors
    ///
    /// [`Error::Unavailable`] without Redis, and [`Error::Invalid`] for a setting that cannot work.
    pub async fn try_acquire(&self) -> Result<Option<LockGuard>, Error> {
        match self.attempt().await? {
            Attempt::Won(guard) => Ok(Some(guard)),
            Attempt::Busy { .. } => Ok(None),
        }
    }

    /// Acquires the lock, runs `work`, and releases it. If the lock is lost, `work` is dropped.
    ///
    /// # Errors
    ///
    /// Those of [`acquire`](Self::acquire), and [`Error::LockLost`] if the lock did not last to
    /// the end of `work`, which may have done some or all of its job by then.
    pub async fn run<T>(&self, work: impl Future<Output = T>) -> Result<T, Error> {
        let guard = self.acquire().await?;
        let output = tokio::select! {
            biased;
            () = guard.lost() => return Err(Error::LockLost),
            output = work => output,
        };
        // If Redis does not answer the release, the work counts if it ended within the lease.
        let in_time = !guard.is_lost();
        let has_lasted = guard.release().await.unwrap_or(in_time);
        if has_lasted { Ok(output) } else { Err(Error::LockLost) }
    }

    async fn keep_trying(&self, times: u32, interval: Duration) -> Result<LockGuard, Error> {
        if let Attempt::Won(guard) = self.attempt().await? {
            return Ok(guard);
        }
        let mut last_error = Error::Busy;
        for _ in 0..times {
            sleep(interval).await;
            last_error = match self.attempt().await {
                Ok(Attempt::Won(guard)) => return Ok(guard),
                Ok(Attempt::Busy { .. }) => Error::Busy,
                Err(unavailable) => unavailable,
            };
        }
        Err(last_error)
    }

    async fn wait_until(&self, deadline: Instant) -> Result<LockGuard, Error> {
        let hub = self.store.hub();
        let channel = lock_channel(&self.key());
        // A caller who has just released the lock would take it again before any waiter has woken.
        // So it lines up behind this process's waiters, unless it has an outage to find out about.
        let may_skip_line =
            !hub.is_watched(&channel) || self.store.health(Scope::All) != Health::Healthy;
        if may_skip_line && let Attempt::Won(guard) = self.attempt_by(deadline).await? {
            return Ok(guard);
        }
        let watch = hub.watch(channel);
        // If the wait runs out in the line, one attempt remains.
        let _turn = timeout_at(deadline, watch.turn()).await;
        loop {
            let attempt = self.attempt_by(deadline).await;
            let wait_left = deadline.saturating_duration_since(Instant::now());
            let longest_pause = match attempt {
                Ok(Attempt::Won(guard)) => return Ok(guard),
                Ok(Attempt::Busy { .. }) if wait_left.is_zero() => return Err(Error::Busy),
                Ok(Attempt::Busy { lease_left }) => lease_left.min(wait_left),
                Err(unavailable) if wait_left.is_zero() => return Err(unavailable),
                // The lock was busy, so Redis was there a moment ago and is worth waiting for.
                Err(_) => wait_left,
            };
            watch.message_or_poll(POLL, longest_pause).await;
        }
    }

    /// Gives up within one `redis_timeout` of `deadline`, even on a server that shows signs of life,
    /// as one does that has paused its writes. An attempt that is dropped releases what it may take.
    async fn attempt_by(&self, deadline: Instant) -> Result<Attempt, Error> {
        let Some(redis_timeout) = self.store.redis_timeout() else { return self.attempt().await };
        // The last tenth is for a timer that is late.
        let attempt = timeout_at(deadline + redis_timeout * 9 / 10, self.attempt()).await;
        attempt.unwrap_or_else(|_| {
            Err(Error::Unavailable { cause: "no answer within the lock's `wait`".to_owned() })
        })
    }

    async fn attempt(&self) -> Result<Attempt, Error> {
        let length = self.lease_length()?;
        let key = self.key();
        let token = Token::new();
        let sent = Instant::now();
        let mut release = self.store.release_guard(Call::Unlock { key: key.clone(), token });
        let fence = match self.store.lock(key.clone(), token, length).await {
            Ok(Ok(fence)) => fence,
            Ok(Err(lease_left)) => {
                release.disarm();
                return Ok(Attempt::Busy { lease_left });
            }
            Err(error) => {
                release.disarm_unless_in_doubt(&error);
                return Err(error.into());
            }
        };
        // The number is the server's time. If that may count only milliseconds, the lock is held
        // into the next one, so that the next holder's number is greater.
        if fence % TICK_MICROS == 0 && self.store.redis_timeout().is_some() {
            sleep(Duration::from_micros(TICK_MICROS)).await;
        }
        // A reply that came later than the lease ended says nothing about who holds the lock now.
        if sent.elapsed() >= length {
            return Ok(Attempt::Busy { lease_left: Duration::ZERO });
        }
        let limit = self.max_hold.map(|longest| sent + longest);
        let expiry = LeaseExpiry::at(sent + length);
        let hold = Hold { store: self.store.clone(), key, token, sent, expiry, limit };
        let mut guard = LockGuard::new(hold, fence, release);
        if self.renew {
            guard.start_renewing(length);
        }
        Ok(Attempt::Won(guard))
    }

    /// As much of the lease as fits into `max_hold`.
    fn lease_length(&self) -> Result<Duration, Error> {
        check_duration("lease", self.lease, SHORTEST)?;
        let Some(max_hold) = self.max_hold else { return Ok(self.lease) };
        check_duration("max_hold", max_hold, SHORTEST)?;
        Ok(self.lease.min(max_hold))
    }

    fn key(&self) -> String {
        format!("{}{}", self.prefix, self.name)
    }
}
