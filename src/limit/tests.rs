use std::iter::repeat_n;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, try_join_all};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::cache::{Cache, CacheBuilder};
use crate::policy::Policy;
use crate::redis::Hub;
use crate::store::memory::State;
use crate::store::{Backend, Call, Reply, Store, StoreError};

const ROUND_TRIP: Duration = Duration::from_millis(20);
const COMPUTE: Duration = Duration::from_millis(100);
const WAIT: Duration = Duration::from_millis(200);

struct Distant {
    state: Mutex<State>,
    hub: Arc<Hub>,
}

impl Backend for Distant {
    fn call(&self, call: Call) -> BoxFuture<'_, Result<Reply, StoreError>> {
        Box::pin(async {
            sleep(ROUND_TRIP).await;
            self.state.lock().apply(call)
        })
    }

    fn hub(&self) -> &Arc<Hub> {
        &self.hub
    }
}

fn distant() -> CacheBuilder {
    let state = Mutex::new(State::new(1 << 24));
    let store = Store::with_backend(Distant { state, hub: Arc::new(Hub::direct()) });
    Cache::builder(&store, "test").wait(WAIT)
}

fn cache() -> Cache {
    distant().max_recomputes(40).build().unwrap()
}

/// Asks for a new key after each pause, and returns how long each caller took. The slots allow about
/// 280 computes a second.
async fn ask(cache: &Cache, pauses: impl Iterator<Item = u64>) -> Vec<Duration> {
    let mut callers = Vec::new();
    for (key, millis) in pauses.enumerate() {
        sleep(Duration::from_millis(millis)).await;
        let cache = cache.clone();
        let compute = async move || {
            sleep(COMPUTE).await;
            Ok::<_, ()>(key)
        };
        callers.push(tokio::spawn(async move {
            let began = Instant::now();
            let policy = Policy::fresh_for(Duration::from_secs(60));
            let _ = cache.get_or_compute(&key.to_string(), policy, compute).await;
            began.elapsed()
        }));
    }
    try_join_all(callers).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn newcomers_do_not_take_the_slots_that_were_asked_for_earlier_callers() {
    let cache = cache();
    let slowest = ask(&cache, repeat_n(5, 400)).await.into_iter().max().unwrap();
    // The read, the call before the caller's own, its slot, its lease and its fill.
    assert!(slowest <= COMPUTE + 5 * ROUND_TRIP, "{slowest:?}");
    assert_eq!(cache.stats().refused, 0);
}

#[tokio::test(start_paused = true)]
async fn wait_runs_out_although_every_call_wins_some_slots() {
    let under_local_cap = distant().max_recomputes(1000).max_local_computes(45).build().unwrap();
    for cache in [cache(), under_local_cap] {
        let times = ask(&cache, repeat_n(5, 200).chain(repeat_n(2, 1000))).await;
        let slowest = times.into_iter().max().unwrap();
        assert!(slowest <= WAIT + COMPUTE + 5 * ROUND_TRIP, "{slowest:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn after_an_overload_a_miss_takes_no_longer_than_before_it() {
    let pauses = repeat_n(2, 300).chain(repeat_n(6, 500));
    let times = ask(&cache(), pauses).await;
    let slowest = times[600..].iter().max().unwrap();
    assert!(*slowest <= COMPUTE + 5 * ROUND_TRIP, "{slowest:?}");
}
