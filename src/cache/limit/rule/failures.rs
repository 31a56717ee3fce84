//! Compares a round's failures with those that are usual for its routes.

use super::mean::Mean;

/// A share of failures up to this counts as none.
pub(super) const NEGLIGIBLE: f64 = 0.03;
/// If failures go on, a round with this many computes is likely to show some.
const ENOUGH_COMPUTES: f64 = 32.0;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Failures {
    computes: f64,
    counted: f64,
    expected: f64,
    /// `expected` is uncertain, since each usual share was learnt from a limited number of computes.
    variance_of_expected: f64,
}

impl Failures {
    pub(super) fn add_route(&mut self, successes: f64, failures: f64, usual_share: Mean) {
        let computes = successes + failures;
        let share = usual_share.value;
        self.computes += computes;
        self.counted += failures;
        self.expected += computes * share;
        self.variance_of_expected +=
            computes * computes * share * (1.0 - share) / usual_share.weight.max(1.0);
    }

    /// Failures are often quick, so a new round sees them before the successes that began with them.
    pub(super) fn allow_for_unfinished(&mut self, unfinished: f64) {
        self.expected += unfinished * self.expected / self.computes.max(1.0);
    }

    /// Whether more computes failed than usual, by more than chance explains.
    pub(super) fn are_excessive(&self) -> bool {
        let by_chance = 2.0 + 2.5 * self.deviation();
        self.extra() > by_chance.max(0.05 * self.computes)
    }

    /// Whether they are still above the usual. This needs less evidence than `are_excessive`.
    pub(super) fn persist(&self) -> bool {
        self.extra() > (1.0 + self.deviation()).max(NEGLIGIBLE * self.computes)
    }

    /// Whether the round is long enough to say if they persist.
    pub(super) fn are_known(&self) -> bool {
        self.computes >= ENOUGH_COMPUTES || self.are_excessive()
    }

    fn extra(&self) -> f64 {
        self.counted - self.expected
    }

    /// The standard deviation of their number, if they are as likely as usual.
    fn deviation(&self) -> f64 {
        let variance = self.expected * (1.0 - self.expected / self.computes);
        (variance.max(0.0) + self.variance_of_expected).sqrt()
    }
}
