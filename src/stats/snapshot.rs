//! The counts as a program reads them.

use std::collections::BTreeMap;
use std::time::Duration;

/// A cache's counts in this process since it was built. Each request has one outcome: a near hit,
/// a hit, stale, collapsed, computed, bypassed or refused. Under
/// [`shadow`](crate::CacheBuilder::shadow), that is the outcome which it would have had.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Requests answered fresh from the near cache.
    pub near_hits: u64,
    /// Requests answered fresh from the store.
    pub hits: u64,
    /// Requests answered with a stale copy.
    pub stale: u64,
    /// Requests that shared another's compute, or its failure.
    pub collapsed: u64,
    /// Requests that ran a compute as its holder.
    pub computed: u64,
    /// Requests that went to the origin unprotected, by reason.
    pub bypassed: BTreeMap<&'static str, u64>,
    /// Requests that got neither a value nor a compute.
    pub refused: u64,
    /// Computes that failed, by kind, also if a stale copy hid the failure.
    pub failed_computes: BTreeMap<&'static str, u64>,
    /// Computes of holders whose result was not stored, by the reason that `Cache-Status` gives.
    pub unstored_computes: BTreeMap<&'static str, u64>,
    /// Hits that were compared with the origin, under `verify_hits` or `shadow`, by result: `same`,
    /// `outdated` or `unstable`.
    pub verified_hits: BTreeMap<&'static str, u64>,
    /// Invalidations that the store has yet to take.
    pub pending_invalidations: usize,
    /// Computes that have ended, background refreshes included.
    pub computes: u64,
    /// The time of those computes, added up.
    pub compute_time: Duration,
    /// Waits that have ended.
    pub waits: u64,
    /// The time of those waits, added up.
    pub wait_time: Duration,
    /// Callers that are waiting now.
    pub waiters_now: usize,
    /// Computes that are running now.
    pub computes_now: usize,
    /// The lower of `max_recomputes` and the adaptive limit, as this process last heard it. While
    /// Redis is unavailable, the adaptive limit is this process's share.
    pub recompute_limit: Option<usize>,
    /// Computes, and requests that are not cached, that are queued for a slot now.
    pub queued_now: usize,
    /// Waits for a slot that have ended, with or without one.
    pub queue_waits: u64,
    /// The time of those waits, added up.
    pub queue_time: Duration,
    /// Leases taken after waiting for a holder that left no value.
    pub takeovers: u64,
    /// Values not stored because of an invalidation or a lost lease.
    pub refused_fills: u64,
    /// Invalidations that the store did not take at the first try.
    pub failed_invalidations: u64,
    /// Values that did not decode: just after their compute, or in [`Cache::get`](crate::Cache::get).
    pub unreadable_values: u64,
    /// Values and responses that were built from too many keys and URLs to follow.
    pub too_many_dependencies: u64,
    /// Whether the last heartbeat showed that this process misses no invalidation. Without that
    /// proof, it checks each near copy in Redis once for each `near_ttl`.
    pub has_proof: bool,
    /// Calls that Redis refused or left unanswered, for all users of the [`Store`](crate::Store).
    pub redis_errors: u64,
    /// Whether Redis is unreachable or refusing writes, so that each process computes for itself.
    pub degraded: bool,
}
