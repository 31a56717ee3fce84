//! The latest invalidations with their counts, to be replayed to a store that has lost them.

use std::collections::VecDeque;

use parking_lot::Mutex;

use crate::store::{Announcement, Count, Invalidation, Outgoing};

const MAX_HISTORY: usize = 10_000;

#[derive(Default)]
pub(super) struct History(Mutex<State>);

#[derive(Default)]
struct State {
    latest: VecDeque<Counted>,
    /// How many have ever been remembered.
    remembered: u64,
}

struct Counted {
    what: Invalidation,
    /// The store's count after this invalidation.
    count: Count,
    /// Its place among all that were remembered.
    index: u64,
}

impl History {
    pub(super) fn remember(&self, announcement: &Announcement) {
        let Some(numbers) = announcement.numbers() else { return };
        let state = &mut *self.0.lock();
        // An invalidation of this process comes twice: by its message, and by its reply.
        let mut recent = state.latest.iter().rev().take(1024);
        let last = announcement.all.last();
        if recent.any(|known| known.count.0 == *numbers.end() && Some(&known.what) == last) {
            return;
        }
        for (what, number) in announcement.all.iter().zip(numbers) {
            if state.latest.len() == MAX_HISTORY {
                state.latest.pop_front();
            }
            let counted = Counted { what: *what, count: Count(number), index: state.remembered };
            state.latest.push_back(counted);
            state.remembered += 1;
        }
    }

    pub(super) fn remembered(&self) -> u64 {
        self.0.lock().remembered
    }

    /// A counter is at `count`. Returns those among the first `known` invalidations that it once
    /// counted beyond that, and has therefore lost. A store with a new counter was emptied, and has
    /// nothing to invalidate. The messages of another database have another counter too.
    pub(super) fn take_lost(&self, count: Count, known: u64) -> Vec<Outgoing> {
        let mut lost = Vec::new();
        self.0.lock().latest.retain(|counted| {
            let is_lost = counted.index < known
                && counted.count.counter() == count.counter()
                && counted.count > count;
            if is_lost {
                lost.push(Outgoing { what: counted.what, lost_as: Some(counted.count) });
            }
            !is_lost
        });
        lost
    }
}
