//! The cache that the others are measured against. It knows the database's cores and has no network.
//! Its next query is of the route with the fewest running, then the most waiters, then the newest.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::database::Database;

/// A route, and whether the request can be cached.
type Lane = (&'static str, bool);

pub struct Ideal {
    database: Arc<Database>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    stored: HashSet<String>,
    flights: HashMap<String, Flight>,
    running: HashMap<Lane, usize>,
}

struct Flight {
    route: Lane,
    cost: Duration,
    waiters: Vec<oneshot::Sender<()>>,
    last_arrival: Instant,
    is_running: bool,
}

impl Ideal {
    pub fn new(database: Arc<Database>) -> Arc<Self> {
        Arc::new(Self { database, state: Mutex::default() })
    }

    pub async fn get(self: &Arc<Self>, route: Lane, path: &str, cost: Duration) {
        let (answer, answered) = oneshot::channel();
        {
            let mut state = self.state.lock();
            if state.stored.contains(path) {
                return;
            }
            let last_arrival = Instant::now();
            let new = Flight { route, cost, waiters: Vec::new(), last_arrival, is_running: false };
            let flight = state.flights.entry(path.to_owned()).or_insert(new);
            flight.waiters.push(answer);
            flight.last_arrival = last_arrival;
        }
        self.start_queries();
        let _ = answered.await;
    }

    fn start_queries(self: &Arc<Self>) {
        let State { flights, running, .. } = &mut *self.state.lock();
        while running.values().sum::<usize>() < self.database.cores() {
            flights.retain(|_, flight| {
                flight.waiters.retain(|waiter| !waiter.is_closed());
                flight.is_running || !flight.waiters.is_empty()
            });
            let queued = flights.iter_mut().filter(|(_, flight)| !flight.is_running);
            let next = queued.min_by_key(|(_, flight)| {
                let running = running.get(&flight.route).copied().unwrap_or(0);
                (running, Reverse(flight.waiters.len()), Reverse(flight.last_arrival))
            });
            let Some((path, flight)) = next else { return };
            flight.is_running = true;
            *running.entry(flight.route).or_default() += 1;
            tokio::spawn(self.clone().compute(path.clone(), flight.cost));
        }
    }

    async fn compute(self: Arc<Self>, path: String, cost: Duration) {
        self.database.query(cost).await;
        let mut state = self.state.lock();
        let flight = state.flights.remove(&path).unwrap();
        *state.running.entry(flight.route).or_default() -= 1;
        state.stored.insert(path);
        drop(state);
        for waiter in flight.waiters {
            let _ = waiter.send(());
        }
        self.start_queries();
    }
}
