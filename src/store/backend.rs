//! What a back end must do. Each call is atomic, and harmless when it runs twice or late.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;

use super::Diagnosis;
use super::entry::{TagPosition, Validity};
use super::generation::Generation;
use super::invalidation::{Count, Heartbeat, Invalidation, Outgoing};
use super::keys::{Digest, Key, Namespace, PROCESS_ID};
use super::shares::{Exchange, Share};
use crate::error::Error;
use crate::redis::Hub;

/// Older stamps are trimmed beyond this many, from the tag record and from the record of writes.
pub(crate) const MAX_TAG_STAMPS: usize = 100_000;

/// How long the record of writes remembers one. Only the readers know their `replica_lag`, so this is
/// longer than any lag and compute together.
pub(crate) const WRITE_MEMORY: Duration = Duration::from_secs(3600);

pub(crate) trait Backend: Send + Sync + 'static {
    fn call(&self, call: Call) -> BoxFuture<'_, Result<Reply, StoreError>>;

    fn hub(&self) -> &Arc<Hub>;

    /// A number that changes whenever the store has connected anew.
    fn connects(&self) -> u64 {
        0
    }

    /// Whether one call can use keys of any hash slot.
    fn is_one_server(&self) -> bool {
        true
    }

    fn health(&self, _: Scope<'_>) -> Health {
        Health::Healthy
    }
}

/// The part of a store that a question about its health is for. In a cluster, each shard has its own.
#[derive(Clone, Copy)]
pub(crate) enum Scope<'a> {
    All,
    Key(&'a Key),
    Tags(&'a Namespace),
    Invalidation(&'a Namespace, Invalidation),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Health {
    Healthy,
    /// Answers, but takes no writes: full, read-only, or short of rights.
    Refusing,
    Unreachable,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct StoreError {
    pub kind: StoreErrorKind,
    pub cause: Arc<str>,
    /// Redis has not refused anything, but says nothing. It may only have paused.
    pub is_silence: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StoreErrorKind {
    NotSent,
    /// The call may have run, or may still.
    Unanswered,
    Refused,
}

impl StoreError {
    pub(crate) fn new(kind: StoreErrorKind, cause: impl Into<Arc<str>>) -> Self {
        Self { kind, cause: cause.into(), is_silence: false }
    }

    pub(crate) fn silence(kind: StoreErrorKind, cause: impl Into<Arc<str>>) -> Self {
        Self { is_silence: true, ..Self::new(kind, cause) }
    }

    pub(crate) fn odd_reply() -> Self {
        Self::new(StoreErrorKind::Unanswered, "the reply has an unexpected form")
    }
}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        Self::Unavailable { cause: error.cause.to_string() }
    }
}

/// Names one acquisition of a lease or a lock, or a process that has a share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Token(uuid::Uuid);

impl Token {
    pub(crate) fn new() -> Self {
        Self(uuid::Uuid::new_v4())
    }

    /// A token whose last digits are the same throughout this process, so that an operator can find
    /// the holder of a lease.
    pub(crate) fn of_this_process() -> Self {
        let mut bytes = uuid::Uuid::new_v4().into_bytes();
        bytes[12..].copy_from_slice(&PROCESS_ID.to_be_bytes());
        Self(uuid::Uuid::from_bytes(bytes))
    }

    /// What a cache's lease holds: with the epoch in it, an invalidation voids it unseen.
    pub(crate) fn with_epoch(&self, epoch: &[u8]) -> Bytes {
        [self.to_string().as_bytes(), b" ", epoch].concat().into()
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// [`Store`](super::Store) has a method for each call, whose type says what the call replies. Where a
/// Lua script has a call's name, that script says what the call does. `redis/commands.rs` shows what
/// the other calls send.
#[derive(Clone, Debug)]
pub(crate) enum Call {
    /// No script, since large values are slow through Lua.
    Read {
        key: Key,
        extent: Extent,
    },
    ReadEpoch(Key),
    /// Starts an epoch if the resource has none in this generation, and makes it last for `keep`.
    KeepEpoch {
        key: Key,
        keep: Duration,
        generation: Bytes,
    },
    /// The epochs that an entry depends on. They are made to last for `keep`, and none is started.
    Epochs {
        namespace: Namespace,
        resources: Vec<Digest>,
        keep: Duration,
    },
    ReadGeneration(Namespace),
    /// Starts the record if there is none, and makes it last for `keep`.
    KeepGeneration {
        namespace: Namespace,
        keep: Duration,
    },
    Acquire(Acquire),
    Finish(Finish),
    /// Frees the lease if it holds the token, and changes nothing else.
    Release {
        key: Key,
        token: Token,
    },
    KeepVoided {
        key: Key,
        token: Token,
        write: Write,
    },
    SetOutcome {
        key: Key,
        record: Bytes,
        keep: Duration,
    },
    /// Deletes the key's outcome record.
    ClearOutcome(Key),
    Renew {
        key: String,
        owner: Bytes,
        length: Duration,
    },
    /// Unless the store is one server, they must all write to the same record.
    Invalidate(Namespace, Vec<Outgoing>),
    /// One server does this by itself, as a part of each invalidation.
    NoteWrites {
        namespace: Namespace,
        written: Vec<Digest>,
    },
    LastWrite {
        namespace: Namespace,
        among: Vec<Digest>,
    },
    Touch(Vec<InUse>),
    Runs {
        namespace: Namespace,
        /// The run ids that the caller saw last, in case the record is gone.
        known: Vec<String>,
        keep: Duration,
    },
    Heartbeat(Heartbeat),
    TagPosition {
        namespace: Namespace,
        keep: Duration,
    },
    CheckTags {
        namespace: Namespace,
        position: TagPosition,
        tags: Vec<Digest>,
        keep: Duration,
    },
    Exchange(Box<Exchange>),
    /// Reads the state of the adaptive limit's rule.
    Rule(Namespace),
    Lock {
        key: String,
        token: Token,
        length: Duration,
    },
    Unlock {
        key: String,
        token: Token,
    },
    Probe,
    /// Lists the variants of a resource that have an entry or a lease.
    Variants(Key),
    /// Tells who holds a key's lease.
    Holder(Key),
    Diagnose(Namespace),
}

/// How much of an entry a read returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Extent {
    Id,
    Whole,
}

#[derive(Clone, Debug)]
pub(crate) struct Acquire {
    pub key: Key,
    pub token: Token,
    pub mode: AcquireMode,
    /// The id of the entry, and the outcome record, that the caller already knows.
    pub seen_entry: Bytes,
    pub seen_outcome: Bytes,
    pub lease: Duration,
    /// How long the compute can last, and so the epoch must.
    pub horizon: Duration,
    /// The generation as the caller knows it. One server reads it for itself.
    pub generation: Generation,
    /// Whether the caller has read the generation again, after [`AcquireReply::OtherGeneration`].
    pub is_generation_confirmed: bool,
    /// On one server, how long the record of the generation must last. Zero leaves it as it is.
    pub keep_generation: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AcquireMode {
    /// Say whether the lease is free, but leave it.
    Check,
    Take,
    /// Invalidate the resource and take the lease, whoever holds it.
    Force,
}

#[derive(Clone, Debug)]
pub(crate) struct Finish {
    pub key: Key,
    pub token: Token,
    /// The epoch that came with the lease.
    pub epoch: Bytes,
    pub value: Option<Write>,
    /// The Vary indexes to the value. Several variants rely on each, so its expiry is never brought
    /// forward.
    pub indexes: Vec<Write>,
    /// How much longer than its entry the epoch lasts, for the computes that depend on it.
    pub epoch_margin: Duration,
    pub max_variants: usize,
    pub remove_entry: bool,
    pub outcome: Option<(Bytes, Duration)>,
    /// Only for one server, where it saves a call.
    pub generation: Option<GenerationCheck>,
}

/// Makes a fill void unless the namespace still has this generation.
#[derive(Clone, Debug)]
pub(crate) struct GenerationCheck {
    pub expected: Generation,
    /// How long its record must last. Zero leaves it as it is.
    pub keep: Duration,
}

impl Finish {
    /// Stores nothing, and removes the key's outcome record.
    pub(crate) fn without_value(key: Key, token: Token, epoch: Bytes) -> Self {
        Self {
            key,
            token,
            epoch,
            value: None,
            indexes: Vec::new(),
            epoch_margin: Duration::ZERO,
            max_variants: 0,
            remove_entry: false,
            outcome: None,
            generation: None,
        }
    }

    /// The value, and then its indexes.
    pub(crate) fn writes(&self) -> impl Iterator<Item = &Write> {
        self.value.iter().chain(&self.indexes)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Write {
    pub variant: Digest,
    pub encoded: Bytes,
    pub keep: Duration,
}

/// An entry that near copies answer for.
#[derive(Clone, Debug)]
pub(crate) struct InUse {
    pub key: Key,
    /// Set to the entry's time left, if it is a variant that should now be the last to make room.
    pub promote_for: Option<Duration>,
}

macro_rules! replies {
    ($($(#[$doc:meta])* $name:ident($type:ty),)+) => {
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub(crate) enum Reply {
            $($(#[$doc])* $name($type),)+
            /// A release was sent twice and found the lock gone, so the first one may have freed it.
            Unsure,
        }

        $(impl TryFrom<Reply> for $type {
            type Error = ();

            fn try_from(reply: Reply) -> Result<Self, ()> {
                if let Reply::$name(value) = reply { Ok(value) } else { Err(()) }
            }
        })+
    };
}

replies! {
    Found(Found),
    Acquire(AcquireReply),
    Share(Share),
    TagPosition(TagPosition),
    /// The fencing number, or how long the present holder has left.
    Locked(Result<u64, Duration>),
    Epoch(Epoch),
    Generation(Generation),
    Rule(Bytes),
    Variants(Vec<Digest>),
    /// The epoch of the lease, and the name of the process that holds it.
    Holder(Option<(Bytes, String)>),
    Diagnosis(Diagnosis),
    Validity(Validity),
    /// The count after a call's invalidations, if the store keeps one and has made them all.
    Count(Option<Count>),
    /// The value of each counter. Behind a proxy that spreads keys over shards, there is none.
    Counts(Vec<Count>),
    Epochs(Vec<Bytes>),
    /// How long ago a write was, if there was one.
    Age(Option<Duration>),
    Runs(Runs),
    Flag(bool),
}

/// A resource's epoch, which is empty if it has none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Epoch(pub Bytes);

/// What the store knows of its servers' restarts and failovers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Runs {
    /// The run id of each primary that tells it. Without any, there is no record.
    pub ids: Vec<String>,
    /// The latest ones, the oldest first.
    pub failovers: Vec<Failover>,
    /// Until the record expires.
    pub left: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Failover {
    pub id: u64,
    /// How long ago a process first noticed it.
    pub age: Duration,
}

/// Absent records are empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Found {
    pub epoch: Bytes,
    pub stored: Bytes,
    /// The namespace's generation, if reading it cost no further command.
    pub generation: Option<Bytes>,
    /// Until the entry expires, by the store's clock. `None` if it was filled during the read.
    pub left: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum AcquireReply {
    Won {
        epoch: Bytes,
        /// Where the tag record stands, if the store could tell in the same call.
        tags: Option<TagPosition>,
        /// Likewise the generation.
        generation: Option<Generation>,
    },
    /// The lease is held under another generation than the caller's, which may be out of date.
    OtherGeneration,
    /// The entry is not the one that the caller saw.
    Changed,
    /// There is an outcome record that the caller has not seen.
    Ended {
        record: Bytes,
        left: Duration,
    },
    Busy {
        /// The epoch of the lease.
        epoch: Bytes,
        left: Duration,
    },
    Free,
}
