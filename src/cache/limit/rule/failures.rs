//! Compares a round's failures with those that are usual for its routes.

use super::mean::Mean;

/// A smaller share of failures is not worth telling from none.
pub(super) const NEGLIGIBLE: f64 = 0.03;
/// So many computes in a row are unlikely to succeed by chance, if failures had called for a probe.
const ENOUGH_COMPUTES: f64 = 32.0;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Failures {
    computes: f64,
    counted: f64,
    expected: f64,
    /// The variance of `expected`, since a usual share rests on a limited number of computes.
    doubt: f64,
}

impl Failures {
    pub(super) fn add_route(&mut self, successes: f64, failures: f64, usual_share: Mean) {
        let computes = successes + failures;
        let share = usual_share.value;
        self.computes += computes;
        self.counted += failures;
        self.expected += computes * share;
        self.doubt += computes * computes * share * (1.0 - share) / usual_share.weight.max(1.0);
    }

    /// Failures are often quick, so a new round sees them before the successes that began with them.
    pub(super) fn allow_for_unfinished(&mut self, unfinished: f64) {
        self.expected += unfinished * self.expected / self.computes.max(1.0);
    }

    /// The share of computes that failed beyond the usual, if that is more than chance.
    pub(super) fn excess(&self) -> Option<f64> {
        let by_chance = 2.0 + 2.5 * self.deviation();
        (self.extra() > by_chance.max(0.05 * self.computes)).then(|| self.extra() / self.computes)
    }

    /// Whether they are still above the usual. This takes less evidence than it took to raise the alarm.
    pub(super) fn persist(&self) -> bool {
        self.extra() > (1.0 + self.deviation()).max(NEGLIGIBLE * self.computes)
    }

    /// Whether the round is long enough to say if they persist.
    pub(super) fn are_known(&self) -> bool {
        self.computes >= ENOUGH_COMPUTES || self.excess().is_some()
    }

    fn extra(&self) -> f64 {
        self.counted - self.expected
    }

    /// The standard deviation of their number, if they are as likely as usual.
    fn deviation(&self) -> f64 {
        let variance = self.expected * (1.0 - self.expected / self.computes);
        (variance.max(0.0) + self.doubt).sqrt()
    }
}
