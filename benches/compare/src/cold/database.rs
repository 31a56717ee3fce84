//! A model of a database. Up to `cores` queries run at full speed. More share the cores, and the
//! total rate falls by a factor of 1 + 0.05 × (running − cores) / cores. A query runs to its end even
//! if its client has gone.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;

pub struct Database {
    shared: Arc<Shared>,
    _task: AbortOnDropHandle<()>,
}

struct Shared {
    state: Mutex<State>,
    changed: Notify,
}

struct State {
    cores: usize,
    /// The work that a query would have got if it had run from the start.
    progress: Duration,
    updated: Instant,
    /// By the progress at which they end, and their number.
    queries: BTreeMap<(Duration, u64), oneshot::Sender<()>>,
    started: u64,
}

impl Database {
    pub fn start(cores: usize) -> Arc<Self> {
        let state = State {
            cores,
            progress: Duration::ZERO,
            updated: Instant::now(),
            queries: BTreeMap::new(),
            started: 0,
        };
        let shared = Arc::new(Shared { state: Mutex::new(state), changed: Notify::new() });
        let _task = AbortOnDropHandle::new(tokio::spawn(end_queries(shared.clone())));
        Arc::new(Self { shared, _task })
    }

    pub fn cores(&self) -> usize {
        self.shared.state.lock().cores
    }

    pub fn set_cores(&self, cores: usize) {
        self.change(|state| state.cores = cores);
    }

    pub async fn query(&self, cost: Duration) {
        let (end, ended) = oneshot::channel();
        self.change(|state| {
            state.started += 1;
            state.queries.insert((state.progress + cost, state.started), end);
        });
        let _ = ended.await;
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.shared.state.lock();
        state.advance();
        change(&mut state);
        self.shared.changed.notify_one();
    }
}

async fn end_queries(shared: Arc<Shared>) {
    loop {
        let until_next_end = shared.state.lock().advance();
        let _ = timeout(until_next_end, shared.changed.notified()).await;
    }
}

impl State {
    fn slowdown(&self) -> f64 {
        let load = (self.queries.len() as f64 / self.cores as f64).max(1.0);
        load * (1.0 + 0.05 * (load - 1.0))
    }

    /// Ends the queries that are done, and returns the time until the next one is.
    fn advance(&mut self) -> Duration {
        let now = Instant::now();
        self.progress += (now - self.updated).div_f64(self.slowdown());
        self.updated = now;
        while let Some(first) = self.queries.first_entry() {
            let left = first.key().0.saturating_sub(self.progress);
            if !left.is_zero() {
                return left.mul_f64(self.slowdown());
            }
            let _ = first.remove().send(());
        }
        Duration::from_secs(3600)
    }
}
