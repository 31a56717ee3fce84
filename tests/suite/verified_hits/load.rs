//! What checks cost the origin and the callers.

use std::sync::Arc;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::sleep;
use tower_stampede::{Cache, CacheBuilder, Store};

use super::reader::*;
use super::{checking, in_memory, read_for};
use crate::support::*;

crate::on_both_stores!(
    a_process_with_only_hits_gets_a_slot_for_its_checks,
    a_check_without_room_is_dropped_and_is_no_queue,
);

#[tokio::test(start_paused = true)]
async fn a_slow_check_delays_no_hit_and_is_the_only_one_of_its_key() {
    for way in WAYS {
        let reader = Reader::new(&in_memory(checking), way);
        reader.read().await;
        reader.gate.close();
        assert_eq!(read_for(&reader, secs(2)).await.len(), 100);
        assert_eq!(reader.gate.calls(), 2, "{way:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn there_are_no_checks_by_default_or_after_a_shutdown() {
    for way in WAYS {
        let reader = Reader::new(&in_memory(defaults), way);
        read_for(&reader, secs(1)).await;
        assert_eq!(reader.gate.calls(), 1);

        let reader = Reader::new(&in_memory(checking), way);
        reader.read().await;
        reader.cache.shutdown(secs(1)).await;
        read_for(&reader, ms(500)).await;
        assert_eq!(reader.gate.calls(), 1, "{way:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_runs_stay_within_twice_the_share() {
    for way in WAYS {
        for (answer, most) in
            [(Answer::Text("old"), 160), (Answer::Error, 160), (Answer::Clock, 320)]
        {
            let reader = Reader::new(&in_memory(|it| it.verify_hits(0.05)), way);
            reader.read().await;
            reader.write(answer);
            // 100 of these hits are drawn, give or take 10. Each is late enough for a second run.
            for _ in 0..2000 {
                reader.read().await;
                outlast(SECOND_RUN + ms(10)).await;
            }
            let runs = reader.gate.calls();
            assert!((45..most).contains(&runs), "{way:?} {answer:?}: {runs} runs");
        }
    }
}

/// The keys of each run of a batch's closure. A key's value is the number of its run.
#[derive(Clone, Default)]
struct Runs(Arc<Mutex<Vec<Vec<String>>>>);

impl Runs {
    async fn read(&self, cache: &Cache, keys: impl IntoIterator<Item = usize>) {
        let runs = self.0.clone();
        let load = move |mut keys: Vec<String>| {
            keys.sort();
            let mut runs = runs.lock();
            runs.push(keys.clone());
            let number = runs.len();
            async move { Ok::<_, ()>(keys.into_iter().map(move |key| (key, number))) }
        };
        let keys = keys.into_iter().map(|key| key.to_string());
        cache.get_or_compute_many(keys, LASTING, load).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn batches_that_overlap_stay_within_twice_the_share() {
    let cache = in_memory(|it| it.verify_hits(0.02));
    let runs = Runs::default();
    runs.read(&cache, 0..300).await;
    for _ in 0..1000 {
        runs.read(&cache, (0..10).map(|_| fastrand::usize(..300))).await;
        sleep(ms(200)).await;
    }
    // 20 batches are drawn, give or take 5.
    let runs = runs.0.lock().len();
    assert!((3..100).contains(&runs), "{runs} runs");
    assert!(verified(&cache, "unstable") > 0);
}

#[tokio::test(start_paused = true)]
async fn the_hits_of_a_batch_are_checked_in_one_run_apart_from_its_misses() {
    let cache = in_memory(checking);
    let runs = Runs::default();
    runs.read(&cache, 0..3).await;
    runs.read(&cache, 0..5).await;
    sleep(ms(500)).await;
    assert_eq!(runs.0.lock()[1..], [vec!["3", "4"], vec!["0", "1", "2"]]);
}

fn limits() -> [fn(CacheBuilder) -> CacheBuilder; 3] {
    [|it| it.max_recomputes(1), |it| it.adaptive_recomputes(true), |it| it.max_local_computes(1)]
}

async fn a_process_with_only_hits_gets_a_slot_for_its_checks(world: World) {
    for way in WAYS {
        let filler = Reader::new(&world.cache(), way);
        filler.read().await;
        for limit in limits() {
            let reader = filler.on(&world.cache_with(|it| limit(checking(it))));
            reader.read().await;
            until("the one hit is checked", async || verified(&reader.cache, "same") == 1).await;
            reader.cache.shutdown(PATIENCE).await;
        }
    }
}

async fn a_check_without_room_is_dropped_and_is_no_queue(world: World) {
    for way in WAYS {
        let reader = Reader::new(&world.cache_with(|it| checking(it).max_recomputes(1)), way);
        reader.read().await;
        reader.gate.close();
        let miss = reader.spawn("another");
        reader.gate.reached(2).await;
        let log = Log::capture();
        let waits = reader.cache.stats().queue_waits;
        read_for(&reader, ms(300)).await;
        assert_eq!(reader.gate.calls(), 2);
        assert_eq!(reader.cache.stats().queue_waits, waits, "{way:?}");
        assert_eq!(log.lines_with("limit on computes"), [""; 0]);
        reader.gate.open();
        miss.await.unwrap().unwrap();
        reader.read_until("same").await;
        reader.cache.shutdown(PATIENCE).await;
    }
}

/// Hits 30 keys every 20 ms.
async fn hit_many(reader: &Reader, rounds: usize) {
    for _ in 0..rounds {
        for key in 0..30 {
            reader.try_read(&key.to_string()).await.unwrap();
        }
        sleep(ms(20)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn slow_checks_keep_to_the_limit_and_leave_a_slot_for_a_miss() {
    for way in WAYS {
        let capped: fn(CacheBuilder) -> CacheBuilder = |it| it.max_recomputes(4);
        for limit in [capped, |it| it.adaptive_recomputes(true)] {
            let reader = Reader::new(&in_memory(|it| limit(checking(it))), way);
            hit_many(&reader, 1).await;
            reader.gate.close();
            hit_many(&reader, 250).await;
            let checks = reader.gate.inside();
            assert!(
                (2..reader.cache.stats().recompute_limit.unwrap()).contains(&checks),
                "{checks}"
            );

            let miss = Reader::new(&reader.cache, way);
            assert_eq!(miss.try_read("another").await.unwrap(), "old", "{way:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn checks_take_no_slots_from_the_misses_of_another_process() {
    let store = Store::memory();
    let open = || checking(Cache::builder(&store, "test")).max_recomputes(8).build().unwrap();
    let checker = Reader::new(&open(), Way::Value);
    hit_many(&checker, 1).await;
    checker.gate.close();
    hit_many(&checker, 100).await;
    assert!(checker.gate.inside() >= 4);

    let other = Reader::new(&open(), Way::Value);
    other.gate.close();
    let misses: Vec<_> = (0..20).map(|key| other.spawn(&format!("miss {key}"))).collect();
    for _ in 0..50 {
        // The checks end, and new ones would take their place.
        checker.gate.open();
        checker.gate.close();
        hit_many(&checker, 1).await;
    }
    assert_eq!((checker.gate.inside(), other.gate.inside()), (0, 8));
    other.gate.open();
    assert!(join_all(misses).await.into_iter().all(|miss| miss.unwrap().is_some()));
}

#[tokio::test(start_paused = true)]
async fn a_check_frees_its_closure_when_it_ends_or_is_dropped() {
    let cache = in_memory(|it| checking(it).max_local_computes(1).compute_timeout(ms(100)));
    let captured = Arc::new(());
    let gate = Gate::default();
    for round in 0..3 {
        for key in ["a", "b", "c"] {
            let held = captured.clone();
            let gate = gate.clone();
            let compute = async move || {
                let _held = held;
                Ok::<_, ()>(gate.pass().await)
            };
            cache.get_or_compute(key, LASTING, compute).await.unwrap();
        }
        outlast(2 * SECOND_RUN).await;
        assert_eq!(Arc::strong_count(&captured), 1);
        if round == 1 {
            gate.close();
        }
    }
    assert!(gate.calls() > 3);
}
