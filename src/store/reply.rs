//! What a back end replies to a call.

use std::time::Duration;

use bytes::Bytes;

use super::diagnosis::Diagnosis;
use super::entry::{TagPosition, Validity};
use super::generation::Generation;
use super::invalidation::Count;
use super::keys::Digest;
use super::shares::Share;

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
