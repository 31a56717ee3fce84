//! Whether a copy may be served: the rule that makes a write win.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tokio::time::Instant;

use super::copy::{CopyStatus, EntryCopy, Trusted};
use super::log::Moment;
use super::state::Coherence;
use crate::store::{Digest, Health, Scope, Target, Validity};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Trust {
    Valid,
    /// The store has to be asked. If it does not answer, the copy may still be used.
    Unconfirmed,
    Invalidated,
}

impl Coherence {
    /// Whether a caller who arrived at that moment may have `copy`.
    ///
    /// The copy's `validated_at` is when its read was sent, and not when the reply came, because of
    /// this race:
    ///
    /// 1. This process sends a read, and Redis answers with the old entry.
    /// 2. A writer invalidates the entry, and this process hears of that.
    /// 3. The reply arrives. It is newer than the invalidation, but its content is older.
    pub(crate) fn trust(&self, copy: &EntryCopy, arrived: Moment) -> Trust {
        if arrived.sequence < copy.validated_at {
            return Trust::Valid;
        }
        let trusted_until = match copy.trusted {
            Trusted::Until(end) => end,
            Trusted::BeforeCompute(began) if arrived.at < began => return Trust::Valid,
            Trusted::BeforeCompute(_) => return Trust::Invalidated,
        };
        let heard = self.log.since_copy(copy);
        if heard == Validity::Invalidated {
            return Trust::Invalidated;
        }
        if heard == Validity::MarkedStale || self.is_below_floor(copy) {
            return Trust::Unconfirmed;
        }
        let is_proven = || {
            self.proof.covers(copy.fully_checked_at(), arrived.at) && copy.is_provable(arrived.at)
        };
        if arrived.at < trusted_until || is_proven() {
            return Trust::Valid;
        }
        Trust::Unconfirmed
    }

    /// Whether [`catch_up`](Self::catch_up) has left the copy to be checked in the store.
    fn is_below_floor(&self, copy: &EntryCopy) -> bool {
        copy.validated_at < self.floor.load(SeqCst)
    }

    /// Whether this process may have missed an invalidation since that moment, or has been told to check.
    pub(crate) fn may_have_missed_any_since(&self, moment: Moment) -> bool {
        moment.sequence <= self.floor.load(SeqCst) || self.proof.has_gap_after(moment.sequence)
    }

    /// Returns what the copy is still good for while the store cannot be asked, and trusts it for
    /// another `near_ttl`. It is in [doubt](super::doubt) since it was last known to be valid.
    pub(crate) fn while_offline(&self, held: &EntryCopy) -> Option<Arc<EntryCopy>> {
        if self.is_invalidated(held) || self.is_below_floor(held) {
            return None;
        }
        let has_gap = self.proof.has_gap_after(held.validated_at);
        let mut copy = EntryCopy {
            status: if has_gap { CopyStatus::Fallback } else { held.status },
            marked_stale: held.marked_stale || self.log.since_copy(held) == Validity::MarkedStale,
            trusted: self.offline_trust(),
            ..held.clone()
        };
        // A copy that the store never confirmed has been in doubt from its start.
        if held.status != CopyStatus::Local {
            let proven_at = self.proof.proven_at(held.fully_checked_at());
            copy.doubt(held.age.known_at.max(proven_at.unwrap_or(held.age.known_at)));
        }
        Some(Arc::new(copy))
    }

    /// This is later than now even with the near cache off, so that present waiters get the copy.
    pub(crate) fn offline_trust(&self) -> Trusted {
        Trusted::Until(Instant::now() + self.ttl.max(Duration::from_nanos(1)))
    }

    /// Whether the store can take and confirm an entry of `target` with these tags.
    pub(crate) fn is_store_healthy(&self, target: &Target, tags: &[Digest]) -> bool {
        self.store.health(Scope::Key(&target.key)) == Health::Healthy
            && (tags.is_empty()
                || self.store.health(Scope::Tags(&target.key.namespace)) == Health::Healthy)
    }

    /// Whether an invalidation that this process knows of has ended `copy`.
    pub(crate) fn is_invalidated(&self, copy: &EntryCopy) -> bool {
        self.trust(copy, Moment::latest(copy.age.known_at)) == Trust::Invalidated
    }
}
