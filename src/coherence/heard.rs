//! Which numbers of one counter of invalidations this process has heard.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use crate::store::Count;

/// Beyond this many messages after a missing one, the oldest are forgotten, and so count as lost.
const MAX_AHEAD: usize = 4096;

#[derive(Default)]
pub(super) struct Heard {
    /// Every number up to this one has been heard, or given up. `None` before the first heartbeat.
    through: Option<u64>,
    /// The messages that came before some earlier one: the last number of each, by its first.
    ahead: BTreeMap<u64, u64>,
}

impl Heard {
    /// Whether a heartbeat has shown that this counter is the namespace's own.
    pub(super) fn is_followed(&self) -> bool {
        self.through.is_some()
    }

    pub(super) fn has(&self, count: Count) -> bool {
        self.through >= Some(count.0)
    }

    pub(super) fn is_beyond(&self, count: Count) -> bool {
        self.through > Some(count.0)
    }

    pub(super) fn add(&mut self, numbers: RangeInclusive<u64>) {
        if self.ahead.len() >= MAX_AHEAD {
            self.ahead.pop_first();
        }
        self.ahead.insert(*numbers.start(), *numbers.end());
        self.advance();
    }

    /// Stops waiting for the numbers up to `count`, and expects those after it.
    pub(super) fn restart_at(&mut self, count: Count) {
        if self.is_beyond(count) {
            // The store may have lost writes, and then gives these numbers to other invalidations.
            self.ahead.clear();
        }
        self.through = Some(count.0);
        self.advance();
    }

    fn advance(&mut self) {
        let Some(through) = &mut self.through else { return };
        while let Some(next) = self.ahead.first_entry()
            && *next.key() <= *through + 1
        {
            *through = next.remove().max(*through);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_counts_once_all_before_it_were_heard_in_any_order() {
        let mut heard = Heard::default();
        heard.add(13..=14);
        heard.restart_at(Count(10));
        heard.add(12..=12);
        heard.add(12..=12);
        assert!(heard.has(Count(10)) && !heard.has(Count(11)));
        heard.add(11..=11);
        assert!(heard.has(Count(14)) && !heard.has(Count(15)));
    }
}
