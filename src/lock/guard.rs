//! A lock that is held.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::lease::{LeaseExpiry, within};
use crate::error::{Error, SHORTEST, check_duration};
use crate::store::{Call, ReleaseGuard, Store, Token};

/// What the guard shares with its renewal.
pub(super) struct Hold {
    pub store: Store,
    pub key: String,
    pub token: Token,
    /// When the call that took the lock was sent. The lease counts from then, not from the reply.
    pub sent: Instant,
    pub expiry: LeaseExpiry,
    /// When `max_hold` runs out.
    pub limit: Option<Instant>,
}

impl Hold {
    fn renewal(&self, length: Duration) -> Call {
        Call::Renew { key: self.key.clone(), owner: self.token.to_string().into(), length }
    }

    async fn keep_renewing(self: Arc<Self>, lease: Duration) {
        let renewal = |length| self.renewal(length);
        self.expiry.keep_renewing(&self.store, self.sent, lease, self.limit, renewal).await;
    }
}

/// A held [`Lock`](super::Lock). Dropping it releases the lock in the background.
#[must_use = "the lock is released when the guard is dropped"]
pub struct LockGuard {
    hold: Arc<Hold>,
    fence: u64,
    renewal: Option<AbortOnDropHandle<()>>,
    release: ReleaseGuard,
}

impl LockGuard {
    pub(super) fn new(hold: Hold, fence: u64, release: ReleaseGuard) -> Self {
        Self { hold: Arc::new(hold), fence, renewal: None, release }
    }

    pub(super) fn start_renewing(&mut self, lease: Duration) {
        let task = tokio::spawn(self.hold.clone().keep_renewing(lease));
        self.renewal = Some(AbortOnDropHandle::new(task));
    }

    /// Whether the lease has ended, as far as this process can tell without asking.
    pub(super) fn is_lost(&self) -> bool {
        self.hold.expiry.is_over()
    }

    /// A number above that of every earlier holder of this lock, as long as Redis's clock does
    /// not step back. Have the resource refuse a write with a lower one than it has seen.
    pub fn fence(&self) -> u64 {
        self.fence
    }

    /// Resolves when the lock is no longer safe to rely on, at the latest when its lease ends.
    pub async fn lost(&self) {
        self.hold.expiry.over().await;
    }

    /// Makes the lock last at least this long from now, within `max_hold`.
    ///
    /// # Errors
    ///
    /// [`Error::LockLost`] if it is no longer held, [`Error::Unavailable`] without Redis, and
    /// [`Error::Invalid`] for a length below a millisecond.
    pub async fn extend(&self, length: Duration) -> Result<(), Error> {
        check_duration("length", length, SHORTEST)?;
        let Hold { store, expiry, limit, .. } = &*self.hold;
        let length = within(length, *limit);
        let holds = expiry.renew(store, self.hold.renewal(length), length).await?;
        if holds { Ok(()) } else { Err(Error::LockLost) }
    }

    /// Stops renewing, and leaves the lock held until its lease ends. With a lease as long as one tick
    /// of a schedule, a job thus runs once for each tick however quickly it ends.
    pub fn keep_until_expiry(mut self) {
        self.release.disarm();
    }

    /// Releases the lock, and says whether this guard was still its owner.
    ///
    /// # Errors
    ///
    /// [`Error::Unavailable`] without Redis. The release is then retried in the background.
    pub async fn release(self) -> Result<bool, Error> {
        drop(self.renewal);
        // If Redis cannot tell, the lock was ours as long as its lease had not run out.
        let in_time = !self.hold.expiry.is_over();
        Ok(self.release.run().await?.unwrap_or(in_time))
    }
}

impl fmt::Debug for LockGuard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LockGuard")
            .field("key", &self.hold.key)
            .field("fence", &self.fence)
            .finish_non_exhaustive()
    }
}
