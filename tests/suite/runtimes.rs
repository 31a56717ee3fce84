//! One `Store` and one `Cache` on several runtimes.

use tokio::runtime::{Builder, Runtime};
use tower_stampede::{Cache, Lock, Store};

use crate::support::*;

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

#[test]
fn a_store_works_while_its_first_runtime_is_idle() {
    let idle = runtime();
    let redis = idle.block_on(Redis::start());
    let stores = [(); 2].map(|()| Store::open(&redis.url()).unwrap());
    idle.block_on(exercise(&stores, "first"));
    runtime().block_on(exercise(&stores, "second"));
    idle.block_on(exercise(&stores, "first-again"));
}

#[test]
fn runtimes_that_come_and_go_do_not_fail_each_others_locks() {
    let redis = runtime().block_on(Redis::start());
    let store = &redis.store();
    std::thread::scope(|scope| {
        for thread in 0..4 {
            scope.spawn(move || {
                for round in 0..25 {
                    let lock = Lock::new(store, format!("{thread} {round}")).lease(HOUR);
                    assert_eq!(runtime().block_on(lock.run(async {})), Ok(()));
                }
            });
        }
    });
}

#[test]
fn the_queue_for_slots_outlives_the_runtime_that_first_used_it() {
    let cache = Cache::builder(&Store::memory(), "test").max_recomputes(1).lease(ms(300));
    let caches = [cache.build().unwrap()];
    let gate = Gate::closed();
    runtime().block_on(async {
        let _herd = ["a", "b"].map(|key| count(&caches[0], key, &gate));
        until_waiting(&caches, 1).await;
    });
    assert_eq!(runtime().block_on(async { count(&caches[0], "c", &Gate::default()).await }), 1);
}

#[test]
fn the_replay_of_invalidations_outlives_the_runtime_that_began_it() {
    let (mut redis, url) = runtime().block_on(Outage::redis());
    let cache = Cache::new(&Redis::patient_store(&url), "test").unwrap();
    runtime().block_on(async {
        cache.set("a", LASTING, 1).await.and(cache.set("b", LASTING, 1).await).unwrap();
        Outage::ReadOnly.begin(&mut redis);
        cache.invalidate("a").await.unwrap_err();
    });
    runtime().block_on(async {
        cache.invalidate("b").await.unwrap_err();
        Outage::ReadOnly.end(&mut redis).await;
        until("both are replayed", async || redis.keys("*:entry:*").is_empty()).await;
    });
}

#[test]
fn heartbeats_go_on_when_the_runtime_that_sent_them_goes_idle() {
    let redis = runtime().block_on(Redis::start());
    let near_ttl = ms(200);
    let cache = Cache::builder(&redis.store(), "test").near_ttl(near_ttl).build().unwrap();
    let idle = runtime();
    idle.block_on(async { count(&cache, "key", &Gate::default()).await });
    let is_near_hit_after_a_pause = async || {
        let before = cache.stats().near_hits;
        outlast(2 * near_ttl).await;
        assert_eq!(cache.get("key").await, Some(1));
        cache.stats().near_hits > before
    };
    runtime().block_on(until("the proof covers the copy", is_near_hit_after_a_pause));
}

#[test]
fn a_call_that_moves_to_another_runtime_gets_its_value() {
    let cache = Cache::new(&Store::memory(), "test").unwrap();
    let mut call = Box::pin(cache.get_or_compute("key", LASTING, async || Ok::<_, ()>(7)));
    runtime().block_on(async {
        assert_eq!(futures_util::FutureExt::now_or_never(&mut call), None);
        // The call's read of the store is a task of this runtime.
        tokio::task::yield_now().await;
    });
    assert_eq!(runtime().block_on(async { soon(call).await }), Ok(7));
}
