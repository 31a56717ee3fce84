//! What a look at the servers and their rights has found.

use std::collections::BTreeMap;
use std::time::Duration;

/// What [`Cache::diagnose`](crate::Cache::diagnose) found out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Diagnosis {
    /// Such as `redis 7.0.15`, if the user may run `INFO`.
    pub version: Option<String>,
    /// The server's `maxmemory-policy`, if the user may run `INFO`. If the primaries differ, it
    /// has each of their policies, with commas between.
    pub eviction_policy: Option<String>,
    /// The time of one small command, to the farthest primary.
    pub round_trip: Duration,
    /// The commands and channels that were refused. The cache works without them, though less well.
    pub missing: Vec<String>,
    /// If Redis has no entry of this namespace, as when it is misspelt, the namespaces that have
    /// some. It is also `None` if `SCAN` is refused, or if a million keys did not settle the matter.
    pub other_namespaces: Option<Vec<String>>,
    /// The limit that `adaptive_recomputes` has found for the namespace, if a process has it on.
    pub recompute_limit: Option<usize>,
    /// What that limit takes to be each route's duration on an origin that is not overloaded.
    pub usual_durations: BTreeMap<String, Duration>,
}
