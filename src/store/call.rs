//! The calls to a back end. Each is atomic, and harmless when it runs twice or late.

use std::time::Duration;

use bytes::Bytes;

use super::entry::TagPosition;
use super::generation::Generation;
use super::invalidation::{Heartbeat, Outgoing};
use super::keys::{Digest, Key, Namespace};
use super::shares::Exchange;
use super::token::Token;

/// [`Store`](super::Store) has a method for each call, whose type says what the call replies. Only
/// renewals and releases have none, since guards keep those calls to send them later. Where a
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
    ScanVariants(Key),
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
    /// Whether the caller has read the generation again, after the reply `OtherGeneration`.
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
