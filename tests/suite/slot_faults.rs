//! The queue for slots must not become the outage: not for a few stuck computes, an idle runtime, or
//! a Redis that comes back.

use axum::Router;
use axum::body::{Body, Bytes};
use axum::routing::get;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use tokio::runtime::{Builder, Runtime};
use tower_stampede::{Cache, CacheBuilder, Store};

use crate::support::*;

/// Longer than a route may go without an answer.
const SILENCE: std::time::Duration = ms(1200);

fn adaptive(store: &Store) -> CacheBuilder {
    Cache::builder(store, "test").adaptive_recomputes(true).compute_timeout(HOUR)
}

#[tokio::test(start_paused = true)]
async fn a_few_stuck_keys_do_not_shut_their_route() {
    for stuck in [2, 5] {
        let cache = adaptive(&Store::memory()).build().unwrap();
        let row_lock = Gate::closed();
        let _stuck: Vec<_> = (0..stuck)
            .map(|key| count(&cache, &format!("product:stuck{key}"), &row_lock))
            .collect();
        row_lock.reached(stuck).await;
        let gate = Gate::default();
        for key in 0..3 {
            outlast(SILENCE).await;
            count(&cache, &format!("other:{key}"), &gate).await;
            let began = tokio::time::Instant::now();
            count(&cache, &format!("product:{key}"), &gate).await;
            assert!(began.elapsed() < ms(100), "{:?}", began.elapsed());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_few_stuck_keys_do_not_shut_their_route_while_another_is_never_idle() {
    let cache = adaptive(&Store::memory()).build().unwrap();
    let database = Database::with_cores(100);
    let _busy = Load::on(std::slice::from_ref(&cache), 50, "other", &database);
    let row_lock = Gate::closed();
    let _stuck = ["product:a", "product:b"].map(|key| count(&cache, key, &row_lock));
    row_lock.reached(2).await;
    outlast(SILENCE).await;
    let began = tokio::time::Instant::now();
    count(&cache, "product:sound", &Gate::default()).await;
    assert!(began.elapsed() < secs(1), "{:?}", began.elapsed());
}

#[tokio::test]
async fn large_downloads_do_not_shut_their_route() {
    let cache = adaptive(&Store::memory()).max_body(1024).build().unwrap();
    let download = async || {
        let start = Ok::<_, std::io::Error>(Bytes::from(vec![0; 4096]));
        Body::from_stream(stream::iter([start]).chain(stream::pending()))
    };
    let gate = Gate::closed();
    let held = gate.clone();
    let router: Router = Router::new()
        .route("/files/large", get(download))
        .route("/files/small", get(async move || held.pass().await.to_string()));
    // Outside the router, both have the route `/files`.
    let service = tower::Layer::layer(&Site::layer(&cache), router);
    let server = Server::start(Router::new().fallback_service(service));
    let client = server.client(Default::default());
    let mut downloads = Vec::new();
    for key in 0..2 {
        downloads.push(client.get(&format!("/files/large?{key}")).stream().await.unwrap());
    }
    outlast(SILENCE).await;
    count(&cache, "other:1", &Gate::default()).await;
    let _herd = Herd::of(6, |key| client.get(&format!("/files/small?{key}")));
    gate.reached(6).await;
}

#[tokio::test(start_paused = true)]
async fn a_route_that_only_fails_is_not_taken_for_hanging() {
    let cache = adaptive(&Store::memory()).max_recomputes(8).build().unwrap();
    count(&cache, "other:1", &Gate::default()).await;
    let stuck = Gate::closed();
    let _stuck = ["fails:a", "fails:b"].map(|key| count(&cache, key, &stuck));
    stuck.reached(2).await;
    let began = tokio::time::Instant::now();
    for key in 0..30 {
        let fail = async || {
            outlast(ms(100)).await;
            Err::<usize, _>("broken")
        };
        let key = format!("fails:{key}");
        soon(cache.get_or_compute(&key, LASTING, fail)).await.unwrap_err();
    }
    assert!(began.elapsed() < secs(4), "{:?}", began.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_burst_beside_one_stuck_key_uses_the_slots_that_it_asks_for() {
    let cache = adaptive(&Store::memory()).build().unwrap();
    let gate = Gate::closed();
    let _stuck = count(&cache, "product:stuck", &gate);
    outlast(SILENCE).await;
    count(&cache, "other:1", &Gate::default()).await;
    let _burst: Vec<_> =
        (0..3).map(|key| count(&cache, &format!("product:{key}"), &gate)).collect();
    outlast(BRIEF).await;
    assert_eq!(gate.calls(), 4);
}

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

#[test]
fn a_flight_that_queues_on_an_idle_runtime_does_not_hold_up_other_runtimes() {
    let caps: [fn(CacheBuilder) -> CacheBuilder; 3] = [
        |cache| cache.max_local_computes(2),
        |cache| cache.max_recomputes(2),
        |cache| cache.max_recomputes(2).adaptive_recomputes(true),
    ];
    for cap in caps {
        let cache = cap(Cache::builder(&Store::memory(), "test")).build().unwrap();
        let busy = runtime();
        let idle = runtime();
        let gate = Gate::closed();
        let holders = busy.block_on(async {
            let holders = ["a", "b"].map(|key| count(&cache, key, &gate));
            gate.reached(2).await;
            holders
        });
        let _queued = idle.block_on(async {
            let queued = [count(&cache, "idle", &gate)];
            until("it queues", async || cache.stats().queued_now == 1).await;
            queued
        });
        busy.block_on(async {
            gate.open();
            join_all(holders).await;
            join_all((0..10).map(|key| count(&cache, &key.to_string(), &gate))).await;
        });
        assert_eq!(gate.calls(), 12);
    }
}

#[tokio::test]
async fn the_fleets_limit_is_shown_again_although_a_compute_from_the_outage_ends_later() {
    let mut redis = Redis::start().await;
    let caches = [(); 2].map(|()| adaptive(&Store::open(&redis.url()).unwrap()).build().unwrap());
    for (cache, key) in caches.iter().zip(["a", "b"]) {
        count(cache, key, &Gate::default()).await;
    }
    let cache = &caches[1];
    let of_fleet = cache.stats().recompute_limit;
    redis.process.kill();
    let gate = Gate::closed();
    let from_outage = count(cache, "slow", &gate);
    gate.reached(1).await;
    until("it shows its share", async || cache.stats().recompute_limit < of_fleet).await;
    redis.restart().await;
    until("Redis is back", async || cache.set("probe", LASTING, 1).await.is_ok()).await;
    count(cache, "c", &Gate::default()).await;
    gate.open();
    from_outage.await;
    until("it shows the fleet's limit", async || cache.stats().recompute_limit >= of_fleet).await;
}

#[tokio::test]
async fn slots_from_an_outage_count_against_the_limit_when_redis_is_back() {
    let mut redis = Redis::start().await;
    let open = || Store::open(&redis.url()).unwrap();
    let caches = [(); 2].map(|()| adaptive(&open()).lease(HOUR).wait(HOUR).build().unwrap());
    for key in 0..4 {
        count(&caches[key % 2], &format!("warm:{key}"), &Gate::default()).await;
    }
    redis.process.kill();
    let gate = Gate::closed();
    let ask = |key: usize| count(&caches[key % 2], &format!("page:{key}"), &gate);
    let before: Vec<_> = (0..8).map(ask).collect();
    gate.reached(8).await;
    redis.restart().await;
    for cache in &caches {
        until("Redis is back", async || cache.set("probe", LASTING, 1).await.is_ok()).await;
    }
    let after: Vec<_> = (8..40).map(ask).collect();
    until("Redis knows of the slots in use", async || redis.slots_held() >= gate.inside()).await;
    outlast(BRIEF).await;
    assert!(gate.peak() <= 10, "{} ran at once", gate.peak());
    gate.open();
    join_all(before.into_iter().chain(after)).await;
}
