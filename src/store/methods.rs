//! A method of the store for each call that is sent at once, with that call's own type of reply.

use std::time::Duration;

use bytes::Bytes;

use super::call::{Acquire, Call, Extent, Finish, InUse, Write};
use super::diagnosis::Diagnosis;
use super::entry::{TagPosition, Validity};
use super::generation::Generation;
use super::handle::Store;
use super::invalidation::{Count, Heartbeat, Outgoing};
use super::keys::{Digest, Key, Namespace};
use super::reply::{AcquireReply, Epoch, Found, Runs};
use super::shares::{Exchange, Share};
use super::token::Token;
use crate::redis::StoreError;

impl Store {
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
        self.send(Call::ScanVariants(key)).await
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
}
