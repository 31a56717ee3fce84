//! Whether a slot is spare, so that a run for which nobody waits may take it.

use super::running::Count;
use super::state::{Admission, POOLS};
use crate::limit::order::Kind;
use crate::limit::share::Standing;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Spare {
    Yes,
    No,
    /// The process has yet to get its share from the store.
    Unknown,
}

impl<T> Admission<T> {
    /// Also has the process want one more slot. The store grants that only while no process is short.
    pub(crate) fn ask_for_spare(&mut self, kind: Kind) -> Spare {
        let mut is_absent = false;
        let mut is_tight = false;
        for pool in POOLS {
            let mut in_use = self.use_of(pool);
            in_use.running += 1;
            let Some(share) = self.share_mut(pool) else { continue };
            share.note_use(in_use);
            if share.standing == Standing::Absent {
                is_absent = true;
            } else {
                is_tight |= share.is_tight;
            }
        }
        if is_tight || self.order.queued(|_| true) > 0 {
            return Spare::No;
        }
        if is_absent {
            return Spare::Unknown;
        }
        let has_spare = has_spare(&self.computes, self.compute_slots())
            && has_spare(&self.requests, self.request_slots(kind));
        if has_spare { Spare::Yes } else { Spare::No }
    }
}

/// The last free slot is kept for a caller, unless it is the only slot.
fn has_spare(running: &Count, slots: usize) -> bool {
    let kept = usize::from(slots > 1);
    running.slots() + kept < slots
}
