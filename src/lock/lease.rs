//! Renewal, for locks and a cache's leases alike.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use crate::error::{LONGEST, SHORTEST};
use crate::store::{Call, Store, StoreError};

/// When a lease ends. Time counts from when a call was sent, so the lease never ends later here
/// than in the store.
#[derive(Debug)]
pub(crate) struct LeaseExpiry {
    end: watch::Sender<Instant>,
}

impl LeaseExpiry {
    pub(crate) fn at(end: Instant) -> Self {
        Self { end: watch::Sender::new(end) }
    }

    /// For a holder that need not know when its lease ends, because the store checks its token. Such a
    /// lease ends only when the store says so, and a reply that is late does not stop the renewals.
    pub(crate) fn left_to_store() -> Self {
        Self::at(Instant::now() + LONGEST)
    }

    pub(crate) fn is_over(&self) -> bool {
        *self.end.borrow() <= Instant::now()
    }

    pub(crate) async fn over(&self) {
        let mut ends = self.end.subscribe();
        loop {
            let end = *ends.borrow_and_update();
            if end <= Instant::now() {
                return;
            }
            tokio::select! {
                () = sleep_until(end) => {}
                _ = ends.changed() => {}
            }
        }
    }

    /// Sends `renewal`, which asks for `length` more, and says whether the lease still holds.
    pub(crate) async fn renew(
        &self,
        store: &Store,
        renewal: Call,
        length: Duration,
    ) -> Result<bool, StoreError> {
        let sent = Instant::now();
        if self.is_over() {
            return Ok(false);
        }
        let owned = store.ask(renewal).await?;
        // A lease that has ended stays ended, because its holder may have been told.
        let holds = owned && !self.is_over();
        self.end.send_modify(|end| {
            *end = if holds { (*end).max(sent + length) } else { (*end).min(sent) };
        });
        Ok(holds)
    }

    /// Renews every third of `length` until the lease is lost, but for no time past `limit`. The
    /// thirds count from when each call was sent, the first at `sent`, so slow replies do not add up.
    pub(crate) async fn keep_renewing(
        &self,
        store: &Store,
        sent: Instant,
        length: Duration,
        limit: Option<Instant>,
        renewal: impl Fn(Duration) -> Call,
    ) {
        let mut due = sent + length / 3;
        loop {
            sleep_until(due).await;
            let sent = Instant::now();
            let length = within(length, limit);
            if length < SHORTEST {
                return;
            }
            due = match self.renew(store, renewal(length), length).await {
                Ok(true) => sent + length / 3,
                Ok(false) => return,
                Err(_) => Instant::now() + length / 10,
            };
        }
    }
}

/// As much of `length` as fits before `limit`.
pub(super) fn within(length: Duration, limit: Option<Instant>) -> Duration {
    limit.map_or(length, |limit| length.min(limit.saturating_duration_since(Instant::now())))
}
