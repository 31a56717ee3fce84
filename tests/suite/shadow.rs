//! `shadow`: what is counted, and that nobody waits.

mod answers;
mod entries;

use std::collections::BTreeSet;
use std::sync::Arc;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tower_stampede::{Cache, CacheBuilder, Policy, Store};

use crate::support::*;
use crate::verified_hits::reader::*;

crate::on_both_stores!(
    hits_are_counted_and_compared_and_each_caller_runs_once,
    a_forgotten_invalidation_is_reported_and_healed,
    an_unstable_answer_is_reported,
    a_stale_entry_is_refilled_by_its_callers_own_run,
    a_herd_neither_waits_nor_queues,
    nobody_waits_for_the_lease_of_another_process,
    a_batch_runs_once_with_all_its_keys,
);

fn shadow(settings: CacheBuilder) -> CacheBuilder {
    settings.shadow(true)
}

/// With a patient store, so that a busy machine costs no fill.
fn open(world: &World, settings: impl Fn(CacheBuilder) -> CacheBuilder) -> Cache {
    let store = world.redis.as_ref().map(|redis| Redis::patient_store(&redis.url()));
    settings(Cache::builder(&store.unwrap_or(world.store()), "test")).build().unwrap()
}

fn hits(cache: &Cache) -> u64 {
    cache.stats().near_hits + cache.stats().hits
}

async fn hits_are_counted_and_compared_and_each_caller_runs_once(world: World) {
    for way in WAYS {
        let reader = Reader::new(&open(&world, |it| shadow(it).verify_hits(1.0)), way);
        for _ in 0..5 {
            assert_eq!(reader.read().await, "old");
        }
        let stats = reader.cache.stats();
        assert_eq!(
            (stats.computed, hits(&reader.cache), reader.gate.calls()),
            (1, 4, 5),
            "{way:?}"
        );
        assert_eq!(verified(&reader.cache, "same"), 4);
        assert_eq!(stats.bypassed.values().sum::<u64>(), 0);
        assert_eq!(reader.cache.get::<String>(&reader.key("key")).await, None);
    }
}

async fn a_forgotten_invalidation_is_reported_and_healed(world: World) {
    for way in WAYS {
        let reader = Reader::new(&open(&world, shadow), way);
        reader.read().await;
        reader.write(Answer::Text("new"));
        let read = async || assert_eq!(reader.read().await, "new");
        until_verified(&reader.cache, "outdated", read).await;
        assert_eq!(reader.on(&world.cache()).read().await, "new");
    }
}

async fn an_unstable_answer_is_reported(world: World) {
    for way in WAYS {
        let reader = Reader::new(&open(&world, shadow), way);
        reader.write(Answer::Clock);
        let read = async || {
            let next = reader.gate.calls() + 1;
            assert_eq!(reader.read().await, next.to_string());
        };
        until_verified(&reader.cache, "unstable", read).await;
        assert_eq!(reader.on(&world.cache()).read().await, "1");
    }
}

async fn a_stale_entry_is_refilled_by_its_callers_own_run(world: World) {
    for way in WAYS {
        let mut reader = Reader::new(&open(&world, shadow), way);
        reader.policy = Policy::fresh_for(BRIEF).stale_while_revalidate(HOUR);
        reader.read().await;
        outlast(BRIEF).await;
        reader.policy = LASTING;
        reader.write(Answer::Text("new"));
        assert_eq!(reader.read().await, "new");
        assert_eq!(reader.on(&world.cache()).read().await, "new");
        let stats = reader.cache.stats();
        assert_eq!((stats.computed, stats.stale, reader.gate.calls()), (1, 1, 2), "{way:?}");
    }
}

/// All of the herd are at the origin at once, on one key and on many.
async fn herd_reaches_the_origin(cache: &Cache, way: Way) {
    let reader = Reader::new(cache, way);
    reader.gate.close();
    let key = |index: usize| if index < 20 { "key".to_owned() } else { index.to_string() };
    let herd: Vec<_> = (0..60).map(|index| reader.spawn(&key(index))).collect();
    reader.gate.reached(60).await;
    reader.gate.open();
    for answer in soon(join_all(herd)).await {
        assert_eq!(answer.unwrap().unwrap(), "old");
    }
    let stats = cache.stats();
    assert_eq!((reader.gate.calls(), stats.refused, stats.waiters_now), (60, 0, 0), "{way:?}");
}

async fn a_herd_neither_waits_nor_queues(world: World) {
    let limits: [fn(CacheBuilder) -> CacheBuilder; 4] = [
        |it| it.max_recomputes(1),
        |it| it.adaptive_recomputes(true),
        |it| it.max_waiters(1),
        |it| it.max_local_computes(1),
    ];
    for way in WAYS {
        for limit in limits {
            let cache = open(&world, |it| limit(shadow(it)).wait(HOUR));
            cache.clear().await.unwrap();
            herd_reaches_the_origin(&cache, way).await;
            let stats = cache.stats();
            assert_eq!((stats.computed + stats.collapsed, stats.queue_waits), (60, 0));
        }
    }
}

#[tokio::test]
async fn a_herd_reaches_the_origin_whatever_is_wrong_with_redis() {
    for outage in Outage::ALL {
        let (mut redis, url) = Outage::redis().await;
        let cache = shadow(Cache::builder(&Store::open(&url).unwrap(), "test")).build().unwrap();
        cache.clear().await.unwrap();
        outage.begin(&mut redis);
        for way in WAYS {
            herd_reaches_the_origin(&cache, way).await;
        }
    }
}

async fn nobody_waits_for_the_lease_of_another_process(world: World) {
    for way in WAYS {
        let holder = Reader::new(&open(&world, |it| it.compute_timeout(HOUR)), way);
        holder.gate.close();
        let held = holder.spawn("key");
        holder.gate.reached(1).await;

        let reader = Reader::new(&open(&world, |it| shadow(it).wait(HOUR)), way);
        reader.write(Answer::Text("own"));
        assert_eq!(reader.read().await, "own");
        assert_eq!(reader.cache.stats().collapsed, 1);
        holder.gate.open();
        assert_eq!(held.await.unwrap().unwrap(), "old");
    }
}

/// Returns the keys of each run of the closure.
async fn runs_of_batch(cache: &Cache, keys: std::ops::Range<usize>) -> Vec<BTreeSet<String>> {
    let runs = Arc::new(Mutex::new(Vec::new()));
    let noted = runs.clone();
    let load = move |keys: Vec<String>| {
        noted.lock().push(keys.iter().cloned().collect());
        async { Ok::<_, ()>(keys.into_iter().map(|key| (key, 7_usize))) }
    };
    let values = cache.get_or_compute_many(names(keys.clone()), LASTING, load);
    assert_eq!(soon(values).await.unwrap().len(), keys.len());
    runs.lock().clone()
}

fn names(keys: std::ops::Range<usize>) -> BTreeSet<String> {
    keys.map(|key| key.to_string()).collect()
}

async fn a_batch_runs_once_with_all_its_keys(world: World) {
    let cache = open(&world, shadow);
    assert_eq!(runs_of_batch(&cache, 0..20).await, [names(0..20)]);
    cache.mark_stale("3").await.unwrap();
    let gate = Gate::closed();
    let _held = count(&open(&world, defaults), "30", &gate);
    gate.reached(1).await;
    assert_eq!(runs_of_batch(&cache, 0..50).await, [names(0..50)]);
    let stats = cache.stats();
    assert_eq!((hits(&cache), stats.stale, stats.collapsed, stats.computed), (19, 1, 1, 49));
}

#[tokio::test]
async fn a_batch_runs_once_although_redis_is_distant() {
    let redis = Redis::start().await;
    let relay = Relay::to(redis.port, ms(300), 1000);
    let store = Redis::patient_store(&relay.url());
    let cache = shadow(Cache::builder(&store, "test")).build().unwrap();
    runs_of_batch(&cache, 0..2).await;
    assert_eq!(runs_of_batch(&cache, 0..4).await, [names(0..4)]);
    assert_eq!(hits(&cache), 2);
}

#[tokio::test]
async fn a_batch_runs_once_although_redis_is_frozen() {
    let redis = Redis::start().await;
    let cache = shadow(Cache::builder(&redis.store(), "test")).build().unwrap();
    runs_of_batch(&cache, 0..2).await;
    redis.process.freeze();
    assert_eq!(runs_of_batch(&cache, 0..4).await, [names(0..4)]);
}
