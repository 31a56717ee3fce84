//! The calls for slots, and for the adaptive limit that lives beside them.
//!
//! The store does not know the limit's rule. It collects a report with each slot that is freed, and
//! now and then hands the reports and the rule's state to a caller, as a [`Review`]. That process
//! runs the rule, and sends the new state back with a later call, as a [`Decision`].

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::{Namespace, Token};

/// Further reports are dropped until a decision has used these.
pub(crate) const MAX_REPORTS: usize = 1024;

/// A process counts as one of the fleet for this long after it asked for a slot. In a warm fleet
/// misses are rare, and counting too many processes only makes their shares small for a moment.
pub(crate) const PROCESS_TTL: Duration = Duration::from_secs(3600);

/// The limit is forgotten after this long without a compute.
pub(crate) const LIMIT_TTL: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Debug)]
pub(crate) struct TakeSlots {
    pub namespace: Namespace,
    pub tokens: Vec<Token>,
    pub rank: Rank,
    /// A token that has to queue does so as if it had come this much later.
    pub delay: Duration,
    /// Under an adaptive limit, this is its ceiling.
    pub cap: usize,
    pub length: Duration,
    pub adaptive: Option<Box<Adaptive>>,
}

#[derive(Clone, Debug)]
pub(crate) struct FreeSlot {
    pub namespace: Namespace,
    pub token: Token,
    /// Ignored without `adaptive`.
    pub report: Option<Report>,
    pub adaptive: Option<Box<Adaptive>>,
}

/// A place in the queue for slots. Lower goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Rank {
    Running = 0,
    Miss = 1,
    Refresh = 2,
}

/// What both calls carry under an adaptive limit.
#[derive(Clone, Debug)]
pub(crate) struct Adaptive {
    pub process: Token,
    /// The limit that applies if the store has none.
    pub last_limit: usize,
    /// The least time between two reviews in the whole fleet.
    pub review_pause: Duration,
    pub decision: Option<Decision>,
}

/// Replaces the limit's record, unless another decision has done so since the review.
#[derive(Clone, Debug)]
pub(crate) struct Decision {
    /// The version that was reviewed.
    pub replaces: u64,
    /// The reports up to this time have been used.
    pub reviewed_at: Duration,
    pub record: LimitRecord,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct LimitRecord {
    /// Never 0, which stands for no record.
    pub version: u64,
    pub limit: usize,
    /// The rule's state, which the store does not read.
    pub state: Bytes,
}

impl LimitRecord {
    pub(crate) fn encode(&self) -> Bytes {
        [format!("{} {} ", self.version, self.limit).as_bytes(), &self.state].concat().into()
    }

    pub(crate) fn decode(record: &[u8]) -> Option<Self> {
        let mut parts = record.splitn(3, |byte| *byte == b' ');
        let version = str::from_utf8(parts.next()?).ok()?.parse().ok()?;
        let limit = str::from_utf8(parts.next()?).ok()?.parse().ok()?;
        Some(Self { version, limit, state: Bytes::copy_from_slice(parts.next()?) })
    }
}

/// What a compute's ending says about the origin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Answer {
    Value,
    /// The origin turned the request down, as with a 404.
    Declined,
    Failure,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Report {
    pub route: Arc<str>,
    pub answer: Answer,
    /// How long the compute took.
    pub duration: Duration,
    /// How long it had its slot, which includes the calls to the store.
    pub held: Duration,
}

/// A report, and what the store saw when it came.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct TimedReport {
    pub report: Report,
    /// By the store's clock.
    pub ended: Duration,
    /// With the compute's own slot still counted.
    pub slots: Occupancy,
}

impl TimedReport {
    pub(crate) fn began(&self) -> Duration {
        self.ended.saturating_sub(self.report.held)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Occupancy {
    pub running: usize,
    pub has_queue: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct SlotsReply {
    /// How many of the tokens have a slot.
    pub granted: usize,
    /// Only under an adaptive limit.
    pub fleet: Option<FleetState>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct FleetState {
    pub limit: usize,
    pub processes: usize,
    pub review: Option<Box<Review>>,
}

/// All that the rule needs for its next step.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Review {
    /// By the store's clock.
    pub now: Duration,
    pub slots: Occupancy,
    pub record: Option<LimitRecord>,
    /// Oldest first.
    pub reports: Vec<TimedReport>,
}
