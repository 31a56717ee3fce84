//! Gives each thread its own part of what hits write to, so that threads do not contend.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// With more threads than this, some share a stripe.
pub(super) const STRIPES: usize = 64;

/// Which of the [`STRIPES`] is this thread's.
#[inline]
pub(super) fn stripe() -> usize {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static NUMBER: usize = THREADS.fetch_add(1, Relaxed) % STRIPES);
    NUMBER.with(|number| *number)
}
