//! Releases a lease or a lock, also if its holder is dropped or Redis does not answer.

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

use super::call::Call;
use super::handle::Store;
use super::reply::Reply;
use crate::redis::{StoreError, StoreErrorKind};

const RELEASE_PAUSE: Duration = Duration::from_millis(200);
const RELEASE_TRIES: u32 = 150;

impl Store {
    /// Arms `release` to be sent in the background when the guard is dropped.
    pub(crate) fn release_guard(&self, release: Call) -> ReleaseGuard {
        ReleaseGuard {
            store: self.clone(),
            release: Some(release),
            runtime: Handle::current(),
            renewal: None,
        }
    }
}

/// Releases a lease or a lock when dropped, since the call that asked for it may have won
/// even if its caller was cancelled or got no reply.
#[derive(Debug)]
pub(crate) struct ReleaseGuard {
    store: Store,
    release: Option<Call>,
    /// The guard may be dropped where no runtime is current.
    runtime: Handle,
    /// Kept until the release has been sent.
    renewal: Option<AbortOnDropHandle<()>>,
}

impl ReleaseGuard {
    pub(crate) fn disarm(&mut self) {
        self.release = None;
    }

    /// Sends this call in place of the plain release.
    pub(crate) fn replace(&mut self, release: Call) {
        self.release = Some(release);
    }

    /// Keeps the lease alive for as long as the guard, or its call in the background, may need it.
    pub(crate) fn keep_renewal(&mut self, renewal: AbortOnDropHandle<()>) {
        self.renewal = Some(renewal);
    }

    /// Disarms unless the error leaves it open whether the call ran.
    pub(crate) fn disarm_unless_in_doubt(&mut self, error: &StoreError) {
        if error.kind != StoreErrorKind::Unanswered {
            self.disarm();
        }
    }

    /// Sends the release now. If it does not get through, the background takes over.
    /// Returns whether the token was still the owner, or `None` if that cannot be known.
    pub(crate) async fn run(mut self) -> Result<Option<bool>, StoreError> {
        let Some(release) = self.release.clone() else { return Ok(Some(false)) };
        let reply = self.store.call(release).await?;
        self.disarm();
        Ok((reply != Reply::Unsure).then_some(reply == Reply::Flag(true)))
    }
}

impl Drop for ReleaseGuard {
    fn drop(&mut self) {
        let Some(release) = self.release.take() else { return };
        let mut store = self.store.clone();
        let renewal = self.renewal.take();
        // A frozen Redis runs the unanswered call when it thaws, so the release has to outwait it.
        Handle::try_current().unwrap_or_else(|_| self.runtime.clone()).spawn(async move {
            let _renewal = renewal;
            for _ in 0..RELEASE_TRIES {
                match store.call(release.clone()).await {
                    Err(error) if error.kind != StoreErrorKind::Refused => {}
                    _ => return,
                }
                let weak = Arc::downgrade(&store.0);
                drop(store);
                tokio::time::sleep(RELEASE_PAUSE).await;
                let Some(shared) = weak.upgrade() else { return };
                store = Store(shared);
            }
        });
    }
}
