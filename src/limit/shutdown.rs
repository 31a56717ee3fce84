//! What a shutdown waits for, and for how long.

use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

#[derive(Clone, Default)]
pub(crate) struct Shutdown {
    /// Counts the leases that are held or being asked for, and the writes whose callers have left.
    /// Closed when a shutdown begins.
    pub holds: TaskTracker,
    /// Cancelled when the shutdown's grace is over.
    pub deadline: CancellationToken,
}
