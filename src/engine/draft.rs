//! A compute's value on its way to the fill.

use std::sync::Arc;

use bytes::Bytes;
use tokio::time::Instant;

use crate::coherence::LiveBody;
use crate::policy::Lifetime;
use crate::store::{Tag, Target};

/// A value that a compute offers for storing.
#[derive(Clone)]
pub(crate) struct Draft {
    /// The compute's own target, or another of its family.
    pub target: Arc<Target>,
    pub lifetime: Lifetime,
    /// When the lifetime began, if not with the fill. The keys of a batch are filled one by one.
    pub ended: Option<Instant>,
    pub early_refresh: bool,
    /// Otherwise the value is only for those who wait for it in this process.
    pub may_be_stored: bool,
    pub tags: Vec<Tag>,
    /// The names of the request headers that select the variant, and that `meta` does not show.
    pub keyed_headers: Vec<String>,
    pub meta: Bytes,
    pub body: Vec<Bytes>,
    /// A value that has this is shared within the process, and never stored.
    pub live_body: Option<LiveBody>,
    /// The `meta` of an entry that redirects callers to `target` from the keys where they look first.
    pub index_meta: Bytes,
}
