//! What the rule knows about one round of computes.

use super::failures::Failures;

/// What a round has shown so far.
#[derive(Clone, Copy, Debug)]
pub(super) struct Round {
    /// How many times longer than usual its computes took. A route counts by the time that it took.
    pub slowdown: f64,
    /// The standard error of the slowdown's logarithm.
    pub error: f64,
    /// How many computes ran at once.
    pub running: f64,
    /// How many of those succeeded. Behind a pool that is full, this is about the pool's size.
    pub succeeding: f64,
    pub failures: Failures,
    pub has_successes: bool,
    /// Whether routes that can succeed spent most of their time on failures.
    pub mostly_fails: bool,
    /// Whether computes queued for a slot.
    pub is_pressed: bool,
    /// Whether it is more than a moment's delay.
    pub is_substantial: bool,
    /// Whether the computes that have ended account for most of the slots' time.
    pub is_representative: bool,
    /// Whether it has waited long enough for the computes that still run.
    pub is_overdue: bool,
    /// How many slots the computes that have ended held, on average.
    pub reported_running: f64,
    pub is_precise: bool,
    /// How long it has lasted, if it counts only computes that began within it.
    pub cut_off_after: Option<f64>,
}

impl Round {
    /// The slowdown, less so many standard errors.
    pub(super) fn slowdown_less(&self, errors: f64) -> f64 {
        self.slowdown * (-errors * self.error).exp()
    }

    pub(super) fn is_failing(&self) -> bool {
        !self.has_successes || (self.mostly_fails && self.failures.are_excessive())
    }
}
