//! A share of a `metrics` gauge.

use std::time::{Duration, Instant};

use metrics::{Gauge, Key, Metadata};
use parking_lot::Mutex;

/// How long a handle to a series is used before the series is looked up again. A recorder may have
/// dropped it as idle by then, or a recorder may have been installed.
pub(crate) const HANDLE_LIFETIME: Duration = Duration::from_millis(25);

pub(crate) static METADATA: Metadata<'static> =
    Metadata::new("tower_stampede", metrics::Level::INFO, Some(module_path!()));

/// What one owner adds to a gauge, until the share is dropped. Several caches or stores may report
/// under the same labels, so none of them may set the gauge itself.
pub(crate) struct Share {
    key: Key,
    state: Mutex<State>,
}

struct State {
    amount: f64,
    /// The series that `amount` has been added to.
    gauge: Gauge,
    expires: Instant,
}

impl Share {
    pub(crate) fn new(key: Key) -> Self {
        let state = State { amount: 0.0, gauge: Gauge::noop(), expires: Instant::now() };
        Self { key, state: Mutex::new(state) }
    }

    pub(crate) fn add(&self, change: f64) {
        self.update(|amount| amount + change);
    }

    pub(crate) fn set(&self, amount: f64) {
        self.update(|_| amount);
    }

    fn update(&self, next: impl FnOnce(f64) -> f64) {
        let mut state = self.state.lock();
        let now = Instant::now();
        // A share of 0 costs nothing to move, and a new cache then finds a recorder that came just after it.
        if state.expires <= now || state.amount == 0.0 {
            // If both handles lead to the same series, this changes nothing.
            let gauge =
                metrics::with_recorder(|recorder| recorder.register_gauge(&self.key, &METADATA));
            state.gauge.decrement(state.amount);
            gauge.increment(state.amount);
            state.gauge = gauge;
            state.expires = now + HANDLE_LIFETIME;
        }
        let amount = next(state.amount);
        state.gauge.increment(amount - state.amount);
        state.amount = amount;
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let state = self.state.get_mut();
        state.gauge.decrement(state.amount);
    }
}
