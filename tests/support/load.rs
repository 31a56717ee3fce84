//! A database that slows down under load, and callers who keep asking for new keys.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tower_stampede::Cache;

use super::{Gate, LASTING, ms};

#[derive(Clone, Copy)]
pub struct Capacity {
    /// Queries beyond this many make all of them slower.
    pub cores: usize,
    /// Queries beyond this many fail at once.
    pub pool: usize,
    pub cost: Duration,
}

#[derive(Clone)]
pub struct Database {
    pub capacity: Arc<Mutex<Capacity>>,
    /// Counts the queries that the pool let in.
    pub gate: Gate,
}

impl Database {
    /// The limit follows real durations. Beside a query this long, the delays of a busy machine do
    /// not pass for an overload, and the callers need little of its time.
    pub const COST: Duration = ms(120);

    pub fn with_cores(cores: usize) -> Self {
        let capacity = Capacity { cores, pool: usize::MAX, cost: Self::COST };
        Self { capacity: Arc::new(Mutex::new(capacity)), gate: Gate::default() }
    }

    pub async fn query(&self) -> Result<usize, &'static str> {
        let Capacity { cores, pool, cost } = *self.capacity.lock();
        if self.gate.inside() >= pool {
            return Err("the pool is full");
        }
        let inside = self.gate.enter().await;
        sleep(cost.mul_f64((self.gate.inside() as f64 / cores as f64).max(1.0))).await;
        Ok(inside.number)
    }

    /// Returns the most queries that run at once while the next `count` start.
    pub async fn peak_over(&self, count: usize) -> usize {
        let mut peak = 0;
        let first = self.gate.calls();
        for call in first..first + count {
            self.gate.reached(call + 1).await;
            peak = peak.max(self.gate.inside());
        }
        peak
    }
}

/// Callers who each ask for a new key as soon as they have an answer. They stop when this is dropped.
pub struct Load {
    served: Arc<AtomicUsize>,
    _callers: JoinSet<()>,
}

impl Load {
    /// The callers are spread over the caches.
    pub fn on(caches: &[Cache], callers: usize, route: &'static str, database: &Database) -> Self {
        let served = Arc::new(AtomicUsize::new(0));
        let mut tasks = JoinSet::new();
        for cache in caches.iter().cycle().take(callers) {
            tasks.spawn(keep_asking(
                cache.with_name(route),
                route,
                database.clone(),
                served.clone(),
            ));
        }
        Self { served, _callers: tasks }
    }

    pub fn served(&self) -> usize {
        self.served.load(SeqCst)
    }
}

async fn keep_asking(cache: Cache, route: &str, database: Database, served: Arc<AtomicUsize>) {
    loop {
        let key = format!("{route}:{}", fastrand::u64(..));
        let database = database.clone();
        if cache.get_or_compute(&key, LASTING, async move || database.query().await).await.is_ok() {
            served.fetch_add(1, SeqCst);
        } else {
            sleep(ms(50)).await;
        }
    }
}
