//! The back end's calls, each with its own type of reply.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

use super::backend::{
    Acquire, AcquireReply, Call, Epoch, Extent, Finish, Found, InUse, Reply, Runs, StoreError,
    StoreErrorKind, Token, Write,
};
use super::entry::{TagPosition, Validity};
use super::generation::Generation;
use super::invalidation::{Count, Heartbeat, Outgoing};
use super::keys::{Digest, Key, Namespace};
use super::shares::{Exchange, Share};
use super::{Diagnosis, Store};

const RELEASE_PAUSE: Duration = Duration::from_millis(200);
const RELEASE_TRIES: u32 = 150;

impl Store {
    async fn call(&self, call: Call) -> Result<Reply, StoreError> {
        // No caller has asked for these, so their failure is no error of a caller.
        let counts = !matches!(call, Call::Heartbeat(_) | Call::Runs { .. });
        let result = self.0.backend.call(call).await;
        if counts && result.as_ref().is_err_and(|error| error.kind != StoreErrorKind::NotSent) {
            self.0.errors.fetch_add(1, Relaxed);
            #[cfg(feature = "metrics")]
            metrics::counter!("stampede_redis_errors_total").increment(1);
        }
        result
    }

    /// Sends the call, and returns its reply as the type that such a call has.
    pub(crate) async fn send<T: TryFrom<Reply>>(&self, call: Call) -> Result<T, StoreError> {
        self.call(call).await?.try_into().map_err(|_| StoreError::odd_reply())
    }

    /// For the calls that reply yes or no.
    pub(crate) async fn ask(&self, call: Call) -> Result<bool, StoreError> {
        Ok(self.call(call).await? == Reply::Flag(true))
    }

    pub(crate) async fn read(&self, key: Key, extent: Extent) -> Result<Found, StoreError> {
        self.send(Call::Read { key, extent }).await
    }

    pub(crate) async fn exchange(&self, exchange: Exchange) -> Result<Share, StoreError> {
        self.send(Call::Exchange(Box::new(exchange))).await
    }

    pub(crate) async fn rule(&self, namespace: Namespace) -> Result<Bytes, StoreError> {
        self.send(Call::Rule(namespace)).await
    }

    pub(crate) async fn read_epoch(&self, key: Key) -> Result<Epoch, StoreError> {
        self.send(Call::ReadEpoch(key)).await
    }

    pub(crate) async fn keep_epoch(
        &self,
        key: Key,
        keep: Duration,
        generation: Bytes,
    ) -> Result<Epoch, StoreError> {
        self.send(Call::KeepEpoch { key, keep, generation }).await
    }

    pub(crate) async fn epochs(
        &self,
        namespace: Namespace,
        resources: Vec<Digest>,
        keep: Duration,
    ) -> Result<Vec<Bytes>, StoreError> {
        self.send(Call::Epochs { namespace, resources, keep }).await
    }

    pub(crate) async fn read_generation(
        &self,
        namespace: Namespace,
    ) -> Result<Generation, StoreError> {
        self.send(Call::ReadGeneration(namespace)).await
    }

    pub(crate) async fn keep_generation(
        &self,
        namespace: Namespace,
        keep: Duration,
    ) -> Result<Generation, StoreError> {
        self.send(Call::KeepGeneration { namespace, keep }).await
    }

    pub(crate) async fn acquire(&self, call: Acquire) -> Result<AcquireReply, StoreError> {
        self.send(Call::Acquire(call)).await
    }

    pub(crate) async fn finish(&self, call: Finish) -> Result<Validity, StoreError> {
        self.send(Call::Finish(call)).await
    }

    pub(crate) async fn keep_voided(
        &self,
        key: Key,
        token: Token,
        write: Write,
    ) -> Result<(), StoreError> {
        self.call(Call::KeepVoided { key, token, write }).await.map(drop)
    }

    pub(crate) async fn set_outcome(
        &self,
        key: Key,
        record: Bytes,
        keep: Duration,
    ) -> Result<(), StoreError> {
        self.call(Call::SetOutcome { key, record, keep }).await.map(drop)
    }

    pub(crate) async fn clear_outcome(&self, key: Key) -> Result<(), StoreError> {
        self.call(Call::ClearOutcome(key)).await.map(drop)
    }

    /// Returns the count after the invalidations, if the store keeps one and has made them all.
    pub(crate) async fn invalidate(
        &self,
        namespace: Namespace,
        all: Vec<Outgoing>,
    ) -> Result<Option<Count>, StoreError> {
        self.send(Call::Invalidate(namespace, all)).await
    }

    pub(crate) async fn note_writes(
        &self,
        namespace: Namespace,
        written: Vec<Digest>,
    ) -> Result<(), StoreError> {
        self.call(Call::NoteWrites { namespace, written }).await.map(drop)
    }

    /// Returns how long ago the last of these was written, if any was.
    pub(crate) async fn last_write(
        &self,
        namespace: Namespace,
        among: Vec<Digest>,
    ) -> Result<Option<Duration>, StoreError> {
        self.send(Call::LastWrite { namespace, among }).await
    }

    pub(crate) async fn runs(
        &self,
        namespace: Namespace,
        known: Vec<String>,
        keep: Duration,
    ) -> Result<Runs, StoreError> {
        self.send(Call::Runs { namespace, known, keep }).await
    }

    /// Returns the value of each counter.
    pub(crate) async fn heartbeat(&self, call: Heartbeat) -> Result<Vec<Count>, StoreError> {
        self.send(Call::Heartbeat(call)).await
    }

    pub(crate) async fn tag_position(
        &self,
        namespace: Namespace,
        keep: Duration,
    ) -> Result<TagPosition, StoreError> {
        self.send(Call::TagPosition { namespace, keep }).await
    }

    pub(crate) async fn check_tags(
        &self,
        namespace: Namespace,
        position: TagPosition,
        tags: Vec<Digest>,
        keep: Duration,
    ) -> Result<Validity, StoreError> {
        self.send(Call::CheckTags { namespace, position, tags, keep }).await
    }

    /// Returns the fencing number, or how long the present holder has left.
    pub(crate) async fn lock(
        &self,
        key: String,
        token: Token,
        length: Duration,
    ) -> Result<Result<u64, Duration>, StoreError> {
        self.send(Call::Lock { key, token, length }).await
    }

    pub(crate) async fn variants(&self, key: Key) -> Result<Vec<Digest>, StoreError> {
        self.send(Call::Variants(key)).await
    }

    /// Returns the epoch of the lease, and the name of the process that holds it.
    pub(crate) async fn holder(&self, key: Key) -> Result<Option<(Bytes, String)>, StoreError> {
        self.send(Call::Holder(key)).await
    }

    pub(crate) async fn diagnosis(&self, namespace: Namespace) -> Result<Diagnosis, StoreError> {
        self.send(Call::Diagnose(namespace)).await
    }

    /// Returns whether the store's user may touch keys.
    pub(crate) async fn touch(&self, all: Vec<InUse>) -> Result<bool, StoreError> {
        self.ask(Call::Touch(all)).await
    }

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
