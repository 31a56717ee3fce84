//! A running mean that can forget.

use serde::{Deserialize, Serialize};

/// A usual duration is the mean of about this many computes.
pub(super) const MEMORY: f64 = 100.0;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Mean {
    pub value: f64,
    /// How many samples the value stands for.
    pub weight: f64,
}

impl Mean {
    pub(super) fn add(&mut self, value: f64, weight: f64) {
        self.value += (value - self.value) * weight / (self.weight + weight);
        self.weight += weight;
    }

    /// Like `add`, but forgets the past if `value` is too far from it to be chance.
    pub(super) fn add_or_replace(&mut self, value: f64, weight: f64, variance: f64) {
        let error = (variance / weight + variance / self.weight.max(1.0)).sqrt();
        if (value - self.value).abs() > 2.5 * error {
            self.weight = 0.0;
        }
        self.weight = self.weight.min(MEMORY);
        self.add(value, weight);
    }
}
