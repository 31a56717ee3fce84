//! Counts computes, and holds them until the test lets them go.

use std::collections::HashSet;

use tokio::sync::watch;

use super::PATIENCE;

#[derive(Default)]
struct State {
    closed: bool,
    released: HashSet<usize>,
    calls: usize,
    inside: usize,
    peak: usize,
}

/// Open until it is closed.
#[derive(Clone, Default)]
pub struct Gate(watch::Sender<State>);

/// Counts as a running compute until it is dropped.
pub struct Inside {
    pub number: usize,
    gate: Gate,
}

impl Gate {
    pub fn closed() -> Self {
        let gate = Self::default();
        gate.close();
        gate
    }

    /// Gives the number of this call, from 1.
    pub async fn pass(&self) -> usize {
        self.enter().await.number
    }

    pub async fn enter(&self) -> Inside {
        let mut number = 0;
        self.0.send_modify(|state| {
            state.calls += 1;
            state.inside += 1;
            state.peak = state.peak.max(state.inside);
            number = state.calls;
        });
        let inside = Inside { number, gate: self.clone() };
        let may_go = |state: &State| !state.closed || state.released.contains(&number);
        self.0.subscribe().wait_for(may_go).await.unwrap();
        inside
    }

    pub fn close(&self) {
        self.0.send_modify(|state| state.closed = true);
    }

    pub fn open(&self) {
        self.0.send_modify(|state| {
            state.closed = false;
            // They may not be polled before the gate closes again.
            state.released.extend(1..=state.calls);
        });
    }

    pub fn release(&self, number: usize) {
        self.0.send_modify(|state| state.released.extend([number]));
    }

    pub fn calls(&self) -> usize {
        self.0.borrow().calls
    }

    pub fn inside(&self) -> usize {
        self.0.borrow().inside
    }

    /// The most that ran at once.
    pub fn peak(&self) -> usize {
        self.0.borrow().peak
    }

    pub async fn reached(&self, calls: usize) {
        let mut states = self.0.subscribe();
        let reached = tokio::time::timeout(PATIENCE, states.wait_for(|state| state.calls >= calls));
        let reached = reached.await.is_ok();
        assert!(reached, "{} of {calls} calls came", self.calls());
    }
}

impl Drop for Inside {
    fn drop(&mut self) {
        self.gate.0.send_modify(|state| state.inside -= 1);
    }
}
