//! What the clients, the origin and the network did in one run.

use std::fmt;
use std::time::Duration;

use tokio::time::Instant;

use super::item::{Item, Scope};
use crate::engine::Permit;
use crate::store::Digest;

/// The step orders events of the same millisecond.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct When {
    step: u64,
    pub at: Duration,
}

impl When {
    pub(super) const NEVER: Self = Self { step: u64::MAX, at: Duration::from_secs(1 << 32) };

    pub(super) fn minus(self, time: Duration) -> Duration {
        self.at.saturating_sub(time)
    }
}

impl fmt::Debug for When {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Self::NEVER {
            return f.write_str("never");
        }
        write!(f, "{}ms#{}", self.at.as_millis(), self.step)
    }
}

/// An index into [`History::versions`].
pub(super) type VersionId = usize;

/// An index into [`History::requests`].
pub(super) type RequestId = usize;

/// One result for an item, from a compute or from `set`. Its body starts with its id.
#[derive(Debug)]
pub(super) struct Version {
    pub id: VersionId,
    pub process: usize,
    pub item: Item,
    /// `None` for a value that is set.
    pub compute: Option<Compute>,
    /// A value that is set counts as from the moment when `set` returned.
    pub began: When,
    pub ended: When,
    pub result: Outcome,
    pub lifetime: Lifetime,
    /// The compute's own reads of the cache.
    pub inputs: Vec<RequestId>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Compute {
    /// The request whose closure ran.
    pub request: RequestId,
    /// The key whose lease the compute needs.
    pub variant: Digest,
    /// What the engine says allows the compute. It says so only for one key of a batch.
    pub permit: Option<Permit>,
    /// It verifies a hit in the background.
    pub is_check: bool,
    /// Until then the result could be stored, so the compute needed its lease and its slot.
    pub held_until: When,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    Storable,
    /// Too large or too slow to store.
    Oversize,
    /// For its own caller alone.
    Private,
    /// A key that a batch leaves out, or a 403.
    Declined,
    /// An error, a time-out, or a body that breaks.
    Failed,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Lifetime {
    pub fresh: Duration,
    pub while_revalidating: Duration,
    pub if_error: Duration,
}

#[derive(Debug)]
pub(super) struct Request {
    pub process: usize,
    pub item: Item,
    pub method: Method,
    pub is_nested: bool,
    pub nested_in: Option<VersionId>,
    pub began: When,
    pub ended: When,
    pub answer: Answer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Method {
    GetOrCompute,
    Batch,
    Get,
    Refresh,
    Http,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Answer {
    Value(VersionId, ServedAs),
    /// `get` found nothing, or the origin declined.
    Nothing,
    Error,
    /// The bytes are not those of any version.
    Corrupt,
    Cancelled,
}

/// What the cache told the caller about a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ServedAs {
    Fresh,
    FreshOrStale,
    Fallback,
    /// A batch does not say which values stand in for a failure.
    Unknown,
}

#[derive(Debug)]
pub(super) struct Write {
    pub process: usize,
    pub scope: Scope,
    pub strength: Strength,
    pub began: When,
    /// `NEVER` if the call was cancelled.
    pub returned: When,
    pub is_ok: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Strength {
    Invalidate,
    MarkStale,
}

/// A call of `catch_up` that returned `Ok`, or one of `shutdown`.
#[derive(Debug)]
pub(super) struct Span {
    pub process: usize,
    pub began: When,
    pub returned: When,
}

/// Something that the network did to one process.
#[derive(Debug)]
pub(super) struct Trouble {
    pub process: usize,
    pub kind: TroubleKind,
    pub from: Duration,
    pub to: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TroubleKind {
    /// The process was cut off, or a call that reads or fills an entry failed.
    Blind,
    Paused,
    /// Any other call was lost or late, or the store went back to an older state.
    Disturbed,
}

/// What a process learnt when it asked the store about a key.
#[derive(Debug)]
pub(super) struct Notice {
    pub process: usize,
    pub variant: Digest,
    pub kind: NoticeKind,
    pub when: When,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum NoticeKind {
    LeaseIsHeld,
    NoReply,
}

#[derive(Debug, Default)]
pub(super) struct History {
    pub versions: Vec<Version>,
    pub requests: Vec<Request>,
    pub writes: Vec<Write>,
    pub catch_ups: Vec<Span>,
    pub shutdown: Option<Span>,
    pub troubles: Vec<Trouble>,
    pub notices: Vec<Notice>,
}

pub(super) struct Clock {
    start: Instant,
    steps: u64,
}

impl Clock {
    pub(super) fn new() -> Self {
        Self { start: Instant::now(), steps: 0 }
    }

    pub(super) fn now(&mut self) -> When {
        self.steps += 1;
        When { step: self.steps, at: self.elapsed() }
    }

    pub(super) fn elapsed(&self) -> Duration {
        self.start.elapsed()
    }
}

impl Version {
    pub(super) fn is_check(&self) -> bool {
        self.compute.is_some_and(|compute| compute.is_check)
    }
}

impl Request {
    pub(super) fn value(&self) -> Option<VersionId> {
        match self.answer {
            Answer::Value(version, _) => Some(version),
            _ => None,
        }
    }
}

impl Trouble {
    pub(super) fn overlaps(&self, from: Duration, to: Duration) -> bool {
        self.from <= to && from <= self.to
    }
}

impl History {
    pub(super) fn computes(&self) -> impl Iterator<Item = (&Version, Compute)> {
        self.versions.iter().filter_map(|version| Some((version, version.compute?)))
    }

    pub(super) fn troubles_of(&self, process: usize) -> impl Iterator<Item = &Trouble> {
        self.troubles.iter().filter(move |trouble| trouble.process == process)
    }

    pub(super) fn is_troubled(&self, process: usize, from: Duration, to: Duration) -> bool {
        self.troubles_of(process).any(|trouble| trouble.overlaps(from, to))
    }

    pub(super) fn is_blind(&self, process: usize, from: Duration, to: Duration) -> bool {
        self.troubles_of(process)
            .any(|trouble| trouble.kind == TroubleKind::Blind && trouble.overlaps(from, to))
    }

    /// Whether the network has done anything to any process by then.
    pub(super) fn has_trouble_before(&self, when: When) -> bool {
        self.troubles.iter().any(|trouble| trouble.from <= when.at)
    }

    /// The whole length of the process's pauses that reach into that time.
    pub(super) fn pauses(&self, process: usize, from: Duration, to: Duration) -> Duration {
        self.troubles_of(process)
            .filter(|trouble| trouble.kind == TroubleKind::Paused && trouble.overlaps(from, to))
            .map(|pause| pause.to - pause.from)
            .sum()
    }

    pub(super) fn is_shut_down(&self, process: usize, when: When) -> bool {
        self.shutdown.as_ref().is_some_and(|call| call.process == process && call.began < when)
    }

    /// Whether the process got such a notice between `from` and `to`.
    pub(super) fn was_told(
        &self,
        process: usize,
        variant: Digest,
        kind: NoticeKind,
        from: Duration,
        to: When,
    ) -> bool {
        self.notices.iter().any(|notice| {
            notice.process == process
                && notice.variant == variant
                && notice.kind == kind
                && notice.when.at >= from
                && notice.when < to
        })
    }
}
