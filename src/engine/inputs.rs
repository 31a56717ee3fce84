//! What a compute has read from caches. That decides how fresh its own result is, and with
//! `track_dependencies` also what invalidates that result.

use std::collections::{BTreeMap, BTreeSet};

use tokio::time::Instant;

use super::memo::Recalled;
use crate::coherence::EntryCopy;
use crate::store::{Dependency, Digest, Head, Tag, epoch_tag};

/// An entry that was built from more keys and URLs than this follows none, and is in
/// [doubt](super::doubt).
pub(crate) const MAX_DEPENDENCIES: usize = 4096;

/// What a result takes over from the entries that it was built from, in the same cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Follows {
    #[default]
    Nothing,
    TagsAndKeys,
}

#[derive(Clone, Default)]
pub(crate) struct Inputs {
    pub doubts: Doubts,
    pub tags: BTreeSet<Tag>,
    /// The epoch at which each resource was read, as an [`epoch_tag`].
    epochs: BTreeMap<Digest, Digest>,
    /// An input came from the [memo](super::memo), and may have been invalidated before the compute.
    pub recalled: Option<Recalled>,
}

/// Reasons to think that an input is from before a write. They count whichever cache the input is from.
#[derive(Clone, Copy, Default)]
pub(crate) struct Doubts {
    /// An input was marked stale.
    pub is_outdated: bool,
    /// The store could not say whether an input had been invalidated.
    pub is_unconfirmed: bool,
    /// An input may be from a replica that lagged, and is computed again at this time.
    pub fresh_until: Option<Instant>,
    /// An input is in [doubt](super::doubt), and lapses at this time.
    pub lapses_at: Option<Instant>,
}

impl Doubts {
    pub(super) fn any(&self) -> bool {
        self.is_outdated
            || self.is_unconfirmed
            || self.fresh_until.is_some()
            || self.lapses_at.is_some()
    }
}

impl Inputs {
    /// What reading this copy adds to a compute's inputs.
    pub(super) fn of_copy(copy: &EntryCopy, follows: Follows, is_confirmed: bool) -> Self {
        let head = copy.head();
        let doubts = Doubts {
            is_outdated: copy.is_outdated(Instant::now()),
            is_unconfirmed: !is_confirmed,
            fresh_until: (head.is_provisional && !head.is_in_doubt).then(|| copy.fresh_until()),
            lapses_at: copy.lapses_at(),
        };
        let mut inputs = Self { doubts, ..Self::default() };
        if follows == Follows::TagsAndKeys {
            inputs.tags.extend(head.named_tags());
            inputs.add_resource(copy.target.key.resource, &head.epoch);
            for dependency in copy.target.dependencies(head) {
                inputs.add_dependency(dependency);
            }
        }
        inputs
    }

    pub(super) fn of_dependencies(head: &Head) -> Self {
        let mut inputs = Self::default();
        for dependency in &head.dependencies {
            inputs.add_dependency(*dependency);
        }
        inputs
    }

    pub(super) fn add_resource(&mut self, resource: Digest, epoch: &[u8]) {
        self.add_dependency(Dependency { resource, epoch: epoch_tag(epoch) });
    }

    /// Of two epochs of a resource the first counts, since the result holds data from that one too.
    fn add_dependency(&mut self, dependency: Dependency) {
        if !self.has_too_many() {
            self.epochs.entry(dependency.resource).or_insert(dependency.epoch);
        }
    }

    pub(super) fn add(&mut self, other: &Self, follows: Follows) {
        let doubts = &mut self.doubts;
        doubts.is_outdated |= other.doubts.is_outdated;
        doubts.is_unconfirmed |= other.doubts.is_unconfirmed;
        doubts.fresh_until = doubts.fresh_until.into_iter().chain(other.doubts.fresh_until).min();
        doubts.lapses_at = doubts.lapses_at.into_iter().chain(other.doubts.lapses_at).min();
        if follows == Follows::TagsAndKeys {
            self.tags.extend(other.tags.iter().cloned());
            self.recalled =
                self.recalled.into_iter().chain(other.recalled).reduce(Recalled::earlier);
            for dependency in other.dependencies() {
                self.add_dependency(dependency);
            }
        }
    }

    /// Gives up on the keys, and on the tags too if they are as many.
    pub(super) fn stop_following(&mut self) {
        self.epochs.clear();
        if self.tags.len() > MAX_DEPENDENCIES {
            self.tags.clear();
        }
    }

    pub(super) fn of_memo(recalled: Recalled) -> Self {
        Self { recalled: Some(recalled), ..Self::default() }
    }

    pub(super) fn dependencies(&self) -> impl Iterator<Item = Dependency> {
        self.epochs
            .iter()
            .map(|(resource, epoch)| Dependency { resource: *resource, epoch: *epoch })
    }

    pub(super) fn has_too_many(&self) -> bool {
        self.epochs.len() > MAX_DEPENDENCIES
    }
}
