//! Who joins a flight, and what happens when its task stands still.

use tokio::runtime::{Builder, Runtime};
use tower_stampede::{Cache, Computed, Policy, Store};

use crate::support::*;

crate::on_both_stores!(
    readers_keep_the_old_value_during_a_slow_refresh,
    a_refresh_that_its_last_waiter_has_left_goes_behind_misses,
);

const STALE_FOR_LONG: Policy = LASTING.stale_while_revalidate(HOUR);

async fn readers_keep_the_old_value_during_a_slow_refresh(world: World) {
    for near_size in [0, 1 << 20] {
        let cache = world.cache_with(|cache| cache.near_ttl(BRIEF).near_size(near_size));
        let key = near_size.to_string();
        let gate = Gate::default();
        count(&cache, &key, &gate).await;
        gate.close();
        let held = gate.clone();
        let compute = async move || Ok::<_, ()>(Computed::new(LASTING, held.pass().await));
        let meanwhile = async {
            gate.reached(2).await;
            outlast(BRIEF).await;
            let old = count(&cache, &key, &gate).await;
            gate.open();
            old
        };
        assert_eq!(tokio::join!(cache.refresh(&key, compute), meanwhile), (Ok(2), 1));
    }
}

async fn a_refresh_that_its_last_waiter_has_left_goes_behind_misses(world: World) {
    let caches = [world.cache_with(|cache| cache.max_local_computes(1))];
    let cache = &caches[0];
    let origin = Gate::default();
    cache.set("refreshed", STALE_FOR_LONG, 0_usize).await.unwrap();
    cache.mark_stale("refreshed").await.unwrap();
    let blocker = Gate::closed();
    let blocking = count(cache, "blocker", &blocker);
    blocker.reached(1).await;
    assert_eq!(count(cache, "refreshed", &origin).await, 0);

    // This caller cannot read the stored value, so it joins the refresh. Then it leaves.
    let as_text = cache.get_or_compute("refreshed", LASTING, async || Ok::<_, ()>(String::new()));
    let miss = tokio::select! {
        _ = as_text => panic!("there is no slot"),
        miss = async {
            until_waiting(&caches, 1).await;
            let miss = count(cache, "missing", &origin);
            until_waiting(&caches, 2).await;
            Some(miss)
        } => miss.unwrap(),
    };
    until_waiting(&caches, 1).await;
    blocker.open();
    blocking.await;
    assert_eq!(miss.await, 1);
    until("the refresh follows", async || cache.get("refreshed").await == Some(2)).await;
}

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

#[test]
fn a_caller_takes_over_from_a_refresh_whose_runtime_has_gone_idle() {
    let redis = runtime().block_on(Redis::start());
    for store in [Store::memory(), redis.store()] {
        for has_begun in [false, true] {
            let cache = Cache::builder(&store, "test").wait(ms(500)).max_recomputes(1);
            let cache = cache.build().unwrap();
            let key = has_begun.to_string();
            let stuck = Gate::closed();
            let idle = runtime();
            idle.block_on(async {
                let brief = Policy::fresh_for(BRIEF).stale_while_revalidate(ms(500));
                cache.set(&key, brief, 0_usize).await.unwrap();
                outlast(BRIEF).await;
                let held = stuck.clone();
                let compute = async move || Ok::<_, ()>(held.pass().await);
                assert_eq!(cache.get_or_compute(&key, brief, compute).await, Ok(0));
                if has_begun {
                    stuck.reached(1).await;
                }
            });
            runtime().block_on(async {
                outlast(ms(500)).await;
                assert_eq!(count(&cache, &key, &Gate::default()).await, 1);
            });
        }
    }
}

#[test]
fn a_callers_compute_is_not_started_on_the_runtime_of_one_who_has_left() {
    let cache = Cache::builder(&Store::memory(), "test").max_recomputes(1).build().unwrap();
    let caches = [cache.clone()];
    let blocker = Gate::closed();
    let gate = Gate::closed();
    let first = runtime();
    let second = Runtime::new().unwrap();
    let staying = first.block_on(async {
        let blocking = count(&cache, "blocks", &blocker);
        blocker.reached(1).await;
        let leaving = count(&cache, "key", &Gate::default());
        until_waiting(&caches, 1).await;
        let staying = {
            let _on_second = second.enter();
            count(&cache, "key", &gate)
        };
        until_waiting(&caches, 2).await;
        drop(leaving);
        until_waiting(&caches, 1).await;
        blocker.open();
        blocking.await;
        gate.reached(1).await;
        Some(staying)
    });
    gate.open();
    assert_eq!(second.block_on(staying.unwrap()), 1);
}

#[test]
fn the_caller_of_a_flight_that_stood_still_gets_its_own_value_afterwards() {
    let cache = Cache::builder(&Store::memory(), "test").wait(ms(500)).build().unwrap();
    let stuck = Gate::closed();
    let idle = runtime();
    let first = idle.block_on(async {
        let first = count(&cache, "key", &stuck);
        stuck.reached(1).await;
        Some(first)
    });
    let second = cache.get_or_compute("key", LASTING, async || Ok::<_, ()>(7_usize));
    assert_eq!(runtime().block_on(async { soon(second).await }), Ok(7));
    stuck.open();
    assert_eq!(idle.block_on(first.unwrap()), 1);
}

#[test]
fn a_read_on_an_idle_runtime_holds_up_no_other() {
    let cache = Cache::new(&Store::memory(), "test").unwrap();
    let idle = runtime();
    // The caller gives up before its runtime has run the task that reads for it.
    let read = async { futures_util::FutureExt::now_or_never(cache.get::<usize>("key")) };
    assert_eq!(idle.block_on(read), None);
    assert_eq!(runtime().block_on(async { count(&cache, "key", &Gate::default()).await }), 1);
}
