//! The rule for an entry whose invalidation may have been missed: after a failover, in a process that
//! is cut off from the store, or with more inputs than can be followed.
//!
//! Such an entry is *in doubt*, and stays fresh for 30 s more at most. It has then *lapsed*: for the
//! rest of its lifetime it is treated like an entry that is marked stale.

use std::time::Duration;

use tokio::time::Instant;

use crate::store::{Entry, Head};

const LONGEST: Duration = Duration::from_secs(30);

/// No entry lapses sooner, so that a short outage costs no compute.
const SHORTEST: Duration = Duration::from_secs(5);

/// Entries with dependencies lapse after this and the others before it. A refresh then seldom reads
/// an input that has yet to lapse, which would put its result in doubt too.
const MIDDLE: Duration = Duration::from_secs(20);

/// The most that jitter takes off the time of a value that is in doubt from its start.
const JITTER: Duration = Duration::from_secs(3);

/// When an entry lapses that was last known to be valid at `since`. One event puts all entries in
/// doubt, so their ends are spread out.
pub(super) fn end_for_entry(entry: &Entry, since: Instant) -> Instant {
    let range = if entry.head.dependencies.is_empty() { SHORTEST..MIDDLE } else { MIDDLE..LONGEST };
    since + range.start + (range.end - range.start).mul_f64(entry.random())
}

/// When a value lapses that has just been computed, and is in doubt already.
pub(crate) fn end_for_new_value() -> Instant {
    Instant::now() + LONGEST - JITTER.mul_f64(fastrand::f64())
}

/// Makes an entry that is about to be stored lapse by `end`, for every reader.
pub(crate) fn write_into(head: &mut Head, end: Instant) {
    // With no time at all, the value could not be shared with its waiters.
    let left = end.saturating_duration_since(Instant::now()).max(crate::error::SHORTEST);
    let lifetime = &mut head.lifetime;
    lifetime.fresh = lifetime.fresh.min(left);
    if lifetime.must_revalidate {
        lifetime.servable = lifetime.servable.min(left);
        lifetime.on_error = lifetime.servable;
    }
    head.is_in_doubt = true;
    head.is_provisional = true;
}
