//! What a fill starts from, and what the store can say of it.

use std::sync::Arc;

use crate::coherence::Moment;
use crate::engine::flight::lease::Baseline;
use crate::engine::memo::Recalled;
use crate::engine::nesting::RunningCompute;
use crate::engine::parts::Parts;
use crate::store::{StoreError, Target, Validity};

pub(crate) struct Fill {
    pub parts: Arc<Parts>,
    pub target: Arc<Target>,
    /// `None` if the store was unavailable when the compute began.
    pub baseline: Option<Baseline>,
    pub began: Moment,
    /// `None` for a value that is set.
    pub compute: Option<Arc<RunningCompute>>,
}

/// What the store says of a compute's value.
#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Verdict {
    Known(Validity),
    /// The store cannot tell, because a part of the baseline is missing.
    NoBaseline,
    Failed(StoreError),
}

impl Fill {
    /// No invalidation from before this moment covers the value. This is when the compute began, unless
    /// it has taken an older input from the memo.
    pub(super) fn valid_as_of(&self) -> Moment {
        let of_inputs = self.recalled().map(|recalled| recalled.valid_as_of);
        of_inputs.filter(|moment| moment.sequence < self.began.sequence).unwrap_or(self.began)
    }

    pub(super) fn recalled(&self) -> Option<Recalled> {
        self.compute.as_ref()?.recalled()
    }

    pub(super) fn has_older_input(&self) -> bool {
        self.valid_as_of().sequence < self.began.sequence
    }
}
