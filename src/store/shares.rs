//! The call in which a process exchanges its demand for a share of a limit.
//!
//! The store knows nothing of the adaptive limit's rule. It keeps each process's latest report, and
//! hands them all to one process, the *leader*. That process runs the rule, and sends its decision
//! with its next call.

use std::time::Duration;

use bytes::Bytes;

use super::keys::Namespace;
use super::token::Token;

/// The adaptive limit is forgotten after this long without a request.
pub(crate) const LIMIT_TTL: Duration = Duration::from_secs(24 * 3600);

/// A larger limit is none, and Lua could not count it exactly.
pub(crate) const MAX_LIMIT: usize = 1 << 24;

#[derive(Clone, Debug)]
pub(crate) struct Exchange {
    pub namespace: Namespace,
    pub process: Token,
    pub claim: Claim,
    /// The fixed cap, or the adaptive limit that applies if the store has none.
    pub limit: usize,
    /// How long the share lasts.
    pub length: Duration,
    /// Slots that do not divide evenly move on to other processes this often.
    pub turn: Duration,
    /// `None` for the fixed cap, which has shares of its own.
    pub adaptive: Option<Adaptive>,
}

impl Exchange {
    /// The key of the limit's shares.
    pub(super) fn shares(&self) -> String {
        if self.adaptive.is_some() { self.namespace.shares() } else { self.namespace.cap_shares() }
    }
}

/// A process that claims nothing leaves the fleet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Claim {
    /// The slots that the process may use until it has the answer.
    pub holding: usize,
    /// The slots that it needs.
    pub demand: usize,
    /// The slots that it takes if no other process is short of any.
    pub wanted: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Adaptive {
    pub report: Bytes,
    /// The round of the caller's copy of the rule. A leader with another gets the store's.
    pub known_round: u64,
    /// Whether the caller wants that copy also if it is not the leader.
    pub wants_rule: bool,
    /// Counts only if the caller is still the leader.
    pub decision: Option<Decision>,
}

#[derive(Clone, Debug)]
pub(crate) struct Decision {
    pub round: u64,
    pub limit: usize,
    pub rule: Bytes,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Share {
    pub slots: usize,
    pub limit: usize,
    pub processes: usize,
    /// Whether any process has fewer slots than it needs.
    pub is_tight: bool,
    /// Zero if the store has no rule.
    pub round: u64,
    /// Empty unless the caller was to get it.
    pub rule: Bytes,
    /// Every process's report, for the leader.
    pub reports: Vec<Bytes>,
}
