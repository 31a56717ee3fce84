//! The fill of a value that is set, which has no compute.

use std::sync::Arc;
use std::time::Duration;

use super::basis::{Fill, Verdict};
use crate::coherence::Named;
use crate::engine::draft::Draft;
use crate::engine::flight::lease::{Attempt, Seen};
use crate::engine::nesting::RunningCompute;
use crate::engine::outcome::Outcome;
use crate::engine::parts::Parts;
use crate::store::{AcquireMode, Invalidation, StoreError, StoreErrorKind};

impl Parts {
    /// Stores a value in place of any compute under way.
    pub(crate) async fn overwrite(self: &Arc<Self>, draft: Box<Draft>) -> Result<(), StoreError> {
        let target = draft.target.clone();
        let what = Invalidation::Resource(target.key.resource);
        RunningCompute::note_write(what);
        let unconfirmed = self.invalidator.guard(vec![Named::key(what, target.value_key())]);
        self.invalidator.write_notes.note(&[what]).await;
        let forced = self.try_lease(&target, AcquireMode::Force, Seen::default(), Duration::ZERO);
        let Attempt::Won(lease, baseline) = forced.await? else {
            return Err(StoreError::odd_reply());
        };
        self.invalidator.apply_locally(what);
        unconfirmed.confirm();
        let began = self.coherence.log.now();
        let fill =
            Fill { parts: self.clone(), target, baseline: Some(baseline), began, compute: None };
        match fill.finish(Some(lease), Outcome::Value(draft)).await.verdict {
            Verdict::Known(_) => Ok(()),
            Verdict::NoBaseline => {
                let cause = "the tags or the generation cannot be read";
                Err(StoreError::new(StoreErrorKind::NotSent, cause))
            }
            Verdict::Failed(error) => Err(error),
        }
    }
}
