//! When the origin may be asked whether an old copy is still good, and what its yes carries over.

use std::time::Duration;

use super::handle::Engine;
use super::inputs::Inputs;
use super::nesting::RunningCompute;
use crate::coherence::EntryCopy;
use crate::store::Validity;

impl Engine {
    /// An origin's validator seldom covers the cached values that the copy was built from. So its
    /// yes must not renew a copy whose inputs are in doubt, nor one that an invalidation may
    /// have ended. The store is asked, since that invalidation's message may still be on its way.
    pub(crate) async fn may_revalidate(&self, copy: &EntryCopy) -> bool {
        // In the shadow, the origin's answer goes to the caller as it is.
        if self.config.shadow {
            return false;
        }
        let head = copy.head();
        // The entry may have been built from values that it does not name.
        let has_unknown_inputs = self.config.track_dependencies && !head.tracks_dependencies;
        if head.is_provisional || has_unknown_inputs || copy.lapses_at().is_some() {
            return false;
        }
        let checked =
            self.parts.reader.check_tags_and_dependencies(&copy.target, head, Duration::ZERO).await;
        match checked.unwrap_or(Validity::MarkedStale) {
            Validity::Current => true,
            Validity::MarkedStale => head.dependencies.is_empty(),
            Validity::Invalidated => false,
        }
    }

    /// The running compute has renewed `copy`, perhaps without reading its inputs again.
    pub(crate) fn note_revalidated(&self, copy: &EntryCopy) {
        if let Some(running) = RunningCompute::current() {
            running.add_inputs(&self.parts, &Inputs::of_dependencies(copy.head()));
        }
    }
}
