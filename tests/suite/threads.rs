//! The promises, with the engine on several threads.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use futures_util::future::try_join_all;
use http_body_util::BodyExt;
use tower::{Layer, ServiceExt};
use tower_stampede::{Cache, Computed};

use crate::support::*;

macro_rules! on_four_threads {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            on_four_threads!($name: memory false, redis true);
        }
    )+};
    ($name:ident: $($test:ident $on_redis:literal),+) => {$(
        #[tokio::test(flavor = "multi_thread", worker_threads = 4)]
        async fn $test() {
            super::$name(crate::support::World::new($on_redis, Default::default()).await).await;
        }
    )+};
}

on_four_threads!(
    each_key_of_a_herd_is_computed_once,
    a_write_wins_against_every_read,
    cancelled_callers_leave_nothing_behind,
);

async fn each_key_of_a_herd_is_computed_once(world: World) {
    let caches = [world.cache(), world.cache()];
    let gate = Gate::default();
    let inner = gate.clone();
    let page = axum::Router::new().fallback(async move || inner.pass().await.to_string());
    for key in 0..100 {
        // Nothing holds the compute, so callers arrive in every phase of it.
        let values = (0..20).map(|index| count(&caches[index % 2], &key.to_string(), &gate));
        assert_eq!(futures_util::future::join_all(values).await, [2 * key + 1; 20]);
        let pages = (0..20).map(|index| {
            let request = http::Request::get(format!("/{key}")).body(String::new()).unwrap();
            let response = Site::layer(&caches[index % 2]).layer(page.clone()).oneshot(request);
            tokio::spawn(async { response.await.unwrap().collect().await.unwrap().to_bytes() })
        });
        let pages = soon(try_join_all(pages)).await.unwrap();
        assert!(pages.iter().all(|page| *page == (2 * key + 2).to_string()), "{pages:?}");
    }
}

/// Reads the row, which is a version number, through the cache.
async fn read(cache: &Cache, key: &str, row: &Arc<AtomicUsize>) -> usize {
    let row = row.clone();
    let compute = async move || {
        let version = row.load(SeqCst);
        tokio::task::yield_now().await;
        Ok::<_, ()>(Computed::new(LASTING, version).tag("row"))
    };
    cache.get_or_compute_with(key, compute).await.unwrap()
}

async fn a_write_wins_against_every_read(world: World) {
    // The writer's own process knows at once, and so does any process without a near cache.
    let caches = [world.cache(), world.cache_with(|cache| cache.near_size(0))];
    let [row, invalidated] = [(); 2].map(|()| Arc::new(AtomicUsize::new(0)));
    let readers = (0..8).map(|index| {
        let cache = caches[index % 2].clone();
        let row = row.clone();
        let invalidated = invalidated.clone();
        tokio::spawn(async move {
            while let oldest @ ..300 = invalidated.load(SeqCst) {
                let version = read(&cache, "key", &row).await;
                assert!(version >= oldest, "version {version} after {oldest} was invalidated");
                tokio::task::yield_now().await;
            }
        })
    });
    let readers: Vec<_> = readers.collect();
    for version in 1..=300 {
        row.store(version, SeqCst);
        match version % 3 {
            0 => caches[0].invalidate("key").await.unwrap(),
            1 => caches[0].invalidate_tag("row").await.unwrap(),
            _ => caches[0]
                .set("key", LASTING, version)
                .await
                .and(caches[0].invalidate("key").await)
                .unwrap(),
        }
        invalidated.store(version, SeqCst);
        if version % 2 == 0 {
            assert_eq!(read(&caches[0], "key", &row).await, version);
        }
    }
    soon(try_join_all(readers)).await.unwrap();
}

async fn cancelled_callers_leave_nothing_behind(world: World) {
    let caches = [(); 2].map(|()| world.cache_with(|cache| cache.lease(HOUR).max_recomputes(2)));
    let row = Arc::new(AtomicUsize::new(7));
    for round in 0..100 {
        let callers = (0..12).map(|index| {
            let cache = caches[index % 2].clone();
            let row = row.clone();
            tokio::spawn(async move { read(&cache, &format!("{round} {}", index % 3), &row).await })
        });
        for caller in callers.collect::<Vec<_>>() {
            for _ in 0..fastrand::u8(..20) {
                tokio::task::yield_now().await;
            }
            caller.abort();
            assert!(caller.await.map_or_else(|error| error.is_cancelled(), |value| value == 7));
        }
        // A lease or a slot that was left behind would hold this up for an hour.
        assert_eq!(soon(read(&caches[round % 2], &format!("{round} 0"), &row)).await, 7);
    }
    let is_idle = |cache: &Cache| cache.stats().waiters_now + cache.stats().computes_now == 0;
    until("all is idle", async || caches.iter().all(is_idle)).await;
    if let Some(redis) = &world.redis {
        until("all is free", async || redis.leases().is_empty() && redis.slots_held() == 0).await;
    }
}
