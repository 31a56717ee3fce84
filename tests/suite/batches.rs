//! `get_or_compute_many`.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use futures_util::future::{FutureExt, join_all};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;
use tower_stampede::{Cache, ComputeError, Computed, Error, Policy};

use crate::support::*;

crate::on_both_stores!(
    a_batch_computes_only_what_nobody_else_does,
    a_batch_larger_than_the_cap_takes_one_slot,
    each_key_has_its_own_tags_and_fenced_fill,
    a_key_that_is_left_out_is_absent_and_not_stored,
    a_failed_batch_fails_its_waiters_and_stores_nothing,
    the_holder_of_the_last_slot_can_have_a_key_of_a_queued_batch,
    a_nested_batch_does_not_wait_for_a_slot_that_another_nested_call_has,
    a_queued_batch_takes_what_another_process_fills,
    a_queued_batch_is_refused_after_wait_and_fails_nobody_else,
    the_keys_of_one_run_are_computed_together_again,
    a_batch_that_is_cancelled_in_the_queue_runs_no_query_for_its_own_keys,
    a_cancelled_batch_fails_nobody_although_it_computed_a_key_for_itself,
);

/// Each key's value is the number of the query that loaded it.
#[derive(Clone, Default)]
struct Database {
    gate: Gate,
    loaded: Arc<Mutex<Vec<String>>>,
}

impl Database {
    /// Starts at once.
    fn batch(
        &self,
        cache: &Cache,
        keys: Range<usize>,
    ) -> impl Future<Output = HashMap<String, usize>> + use<> {
        let database = self.clone();
        let cache = cache.clone();
        let load = move |keys: Vec<String>| {
            let database = database.clone();
            async move {
                database.loaded.lock().extend(keys.clone());
                let query = database.gate.pass().await;
                let row = move |key: String| (key.clone(), Computed::new(LASTING, query).tag(key));
                Ok::<Vec<_>, ()>(keys.into_iter().map(row).collect())
            }
        };
        let keys = keys.map(|key| key.to_string());
        let task = tokio::spawn(async move { cache.get_or_compute_many_with(keys, load).await });
        let task = AbortOnDropHandle::new(task);
        async { soon(task).await.unwrap().unwrap() }
    }

    fn loads(&self) -> usize {
        self.loaded.lock().len()
    }
}

async fn a_cancelled_batch_fails_nobody_although_it_computed_a_key_for_itself(world: World) {
    let cache = world.cache();
    let unshareable = async || Ok::<_, ()>(Computed::new(Policy::fresh_for(secs(0)), 0_usize));
    cache.get_or_compute_with("0", unshareable).await.unwrap();
    let database = Database::default();
    database.gate.close();
    let cancelled = database.batch(&cache, 0..2);
    database.gate.reached(1).await;
    let waiter = count(&cache, "1", &Gate::closed());
    until_waiting(std::slice::from_ref(&cache), 1).await;

    drop(cancelled);
    tokio::task::yield_now().await;
    database.gate.open();
    assert_eq!(waiter.await, 1);
}

async fn a_batch_that_is_cancelled_in_the_queue_runs_no_query_for_its_own_keys(world: World) {
    let cache = world.cache_with(|cache| cache.max_recomputes(1).near_ttl(HOUR));
    let unshareable = async || Ok::<_, ()>(Computed::new(Policy::fresh_for(secs(0)), 0_usize));
    cache.get_or_compute_with("0", unshareable).await.unwrap();
    let blocker = Gate::closed();
    let blocking = count(&cache, "blocks", &blocker);
    blocker.reached(1).await;
    let database = Database::default();
    let cancelled = database.batch(&cache, 0..1);
    until("it queues", async || cache.stats().queued_now == 1).await;

    drop(cancelled);
    blocker.open();
    blocking.await;
    until("it has left the queue", async || cache.stats().queued_now == 0).await;
    count(&cache, "gets the slot after it", &blocker).await;
    assert_eq!(database.loads(), 0);
}

async fn a_batch_computes_only_what_nobody_else_does(world: World) {
    let caches = [world.cache(), world.cache()];
    let database = Database::default();
    let single = Gate::closed();
    database.gate.close();
    let first = database.batch(&caches[0], 0..10);
    let lone = count(&caches[0], "12", &single);
    tokio::join!(database.gate.reached(1), single.reached(1));
    let second = database.batch(&caches[1], 5..15);
    database.gate.reached(2).await;
    database.gate.open();
    single.open();
    let (first, second, _) = tokio::join!(first, second, lone);
    assert_eq!((first.len(), second.len(), database.loads()), (10, 10, 14));
    assert_eq!([second["5"], second["12"], second["14"]], [1, 1, 2]);
}

async fn a_batch_larger_than_the_cap_takes_one_slot(world: World) {
    let caches =
        [(); 2].map(|()| world.cache_with(|cache| cache.max_recomputes(1).max_local_computes(1)));
    let database = Database::default();
    let all =
        join_all([database.batch(&caches[0], 0..50), database.batch(&caches[1], 25..100)]).await;
    assert_eq!((all[0].len(), all[1].len()), (50, 75));
    assert_eq!((database.loads(), database.gate.peak()), (100, 1));
    assert!(database.gate.calls() <= 4, "{}", database.gate.calls());
}

async fn each_key_has_its_own_tags_and_fenced_fill(world: World) {
    let cache = world.cache();
    let other = world.cache();
    let database = Database::default();
    database.gate.close();
    let batch = database.batch(&cache, 0..4);
    database.gate.reached(1).await;
    other.set("0", LASTING, 99).await.unwrap();
    other.invalidate_tag("1").await.unwrap();
    database.gate.open();
    batch.await;
    other.invalidate_tag("2").await.unwrap();
    let values = database.batch(&other, 0..4).await;
    assert_eq!(["0", "1", "2", "3"].map(|key| values[key]), [99, 2, 2, 1]);
}

async fn a_key_that_is_left_out_is_absent_and_not_stored(world: World) {
    let cache = world.cache();
    let load = async |_| Ok::<_, ()>([("a".to_owned(), 1), ("unasked".to_owned(), 2)]);
    let values = cache.get_or_compute_many(["a", "b", "a"], LASTING, load).await.unwrap();
    assert_eq!(values, HashMap::from([("a".to_owned(), 1)]));
    assert_eq!(cache.get::<u8>("unasked").await, None);
    let values = cache.get_or_compute_many(["a", "b"], LASTING, async |keys: Vec<String>| {
        assert_eq!(keys, ["b"]);
        Ok::<_, ()>([("b".to_owned(), 3)])
    });
    assert_eq!(values.await.unwrap()["b"], 3);
}

async fn a_failed_batch_fails_its_waiters_and_stores_nothing(world: World) {
    let cache = world.cache();
    let gate = Gate::closed();
    let batch = || {
        let gate = gate.clone();
        cache.get_or_compute_many(["a", "b"], LASTING, move |_| {
            let gate = gate.clone();
            async move { Err::<Vec<(String, u8)>, _>(gate.pass().await) }
        })
    };
    let release = async {
        gate.reached(1).await;
        until_waiting(std::slice::from_ref(&cache), 2).await;
        gate.open();
    };
    let (holder, waiter, ()) = tokio::join!(biased; batch(), batch(), release);
    assert_eq!(
        (holder, waiter),
        (Err(ComputeError::Own(1)), Err(ComputeError::Cache(Error::HolderFailed)))
    );
    assert_eq!((gate.calls(), cache.get::<u8>("a").await), (1, None));
}

async fn the_holder_of_the_last_slot_can_have_a_key_of_a_queued_batch(world: World) {
    let caches = [(); 2].map(|()| {
        world.cache_with(|cache| cache.max_recomputes(1).wait(HOUR).compute_timeout(HOUR))
    });
    for (batch_cache, nests_a_batch) in [(0, false), (0, true), (1, false), (1, true)] {
        let gate = Gate::closed();
        let database = Database::default();
        caches[0].clear().await.unwrap();
        let cache = caches[0].clone();
        let held = gate.clone();
        let page = async move || {
            held.pass().await;
            if nests_a_batch {
                let load = async |_| Ok::<_, ()>([("1".to_owned(), 77)]);
                return cache.get_or_compute_many(["1"], LASTING, load).await.map(|it| it["1"]);
            }
            cache.get_or_compute("1", LASTING, async || Ok(77_usize)).await
        };
        let queue_batch = async {
            gate.reached(1).await;
            until("the clear holds", async || caches[1].get::<usize>("1").await.is_none()).await;
            let batch = database.batch(&caches[batch_cache], 0..3);
            until_waiting(&caches, 3).await;
            gate.open();
            batch.await
        };
        let (page, batch) =
            tokio::join!(soon(caches[0].get_or_compute("page", LASTING, page)), queue_batch);
        assert_eq!((page.unwrap(), batch["1"], database.loads()), (77, 77, 2));
    }
}

async fn a_nested_batch_does_not_wait_for_a_slot_that_another_nested_call_has(world: World) {
    let cache = world.cache_with(|cache| cache.max_local_computes(1));
    for (round, is_deeper) in [("0", false), ("1", true)] {
        let inside = cache.clone();
        let page = async move || {
            let load = async move |_| Ok::<_, ()>([(round.to_owned(), 7)]);
            let deeper = inside.clone();
            let row =
                async move || deeper.get_or_compute(round, LASTING, async || Ok::<_, ()>(7)).await;
            let single = async {
                match is_deeper {
                    true => inside.get_or_compute("part", LASTING, row).await.unwrap(),
                    false => row().await.unwrap(),
                }
            };
            let (batch, single) =
                tokio::join!(biased; inside.get_or_compute_many([round], LASTING, load), single);
            Ok::<_, ()>(batch.unwrap()[round] + single)
        };
        assert_eq!(
            soon(cache.get_or_compute(&format!("page {round}"), LASTING, page)).await,
            Ok(14)
        );
    }
}

async fn a_queued_batch_takes_what_another_process_fills(world: World) {
    let caches = [(); 2].map(|()| world.cache_with(|cache| cache.max_local_computes(1).wait(HOUR)));
    let blocker = Gate::closed();
    let database = Database::default();
    let _blocking = count(&caches[0], "blocker", &blocker);
    blocker.reached(1).await;
    let queued = database.batch(&caches[0], 0..3);
    until_waiting(&caches, 3).await;
    assert_eq!(database.batch(&caches[1], 0..3).await, queued.await);
    assert_eq!(database.loads(), 3);
}

async fn a_queued_batch_is_refused_after_wait_and_fails_nobody_else(world: World) {
    let cache = world.cache_with(|cache| cache.max_recomputes(1));
    let blocker = Gate::closed();
    let _blocking = count(&cache, "blocker", &blocker);
    blocker.reached(1).await;
    let hasty = cache.with_wait(BRIEF).unwrap();
    let refused = hasty
        .get_or_compute_many(["a", "b"], LASTING, async |_| Ok::<_, ()>([("a".to_owned(), 0)]));
    let refuse_and_unblock = refused.inspect(|_| blocker.open());
    let single = async { count(&cache, "a", &Gate::default()).await };
    let (refused, single) = tokio::join!(biased; refuse_and_unblock, single);
    assert_eq!((refused, single), (Err(ComputeError::Cache(Error::Refused)), 1));
}

async fn the_keys_of_one_run_are_computed_together_again(world: World) {
    let expiring = Policy::fresh_for(secs(1)).jitter(0.5).unwrap();
    let policies = [expiring, expiring.stale_while_revalidate(HOUR), expiring.early_refresh(true)];
    for (index, policy) in policies.into_iter().enumerate() {
        let cache = world.cache();
        let runs = Arc::new(Mutex::new(Vec::new()));
        until("the keys were loaded three times", async || {
            let keys = (0..30).map(|key| format!("{index}:{key}"));
            let record = runs.clone();
            let load = move |keys: Vec<String>| {
                record.lock().push(keys.len());
                async move {
                    // Early refresh needs a compute that takes some time.
                    outlast(BRIEF).await;
                    Ok::<Vec<_>, ()>(keys.into_iter().map(|key| (key, 0)).collect())
                }
            };
            cache.get_or_compute_many(keys, policy, load).await.unwrap();
            runs.lock().len() >= 3
        })
        .await;
        assert_eq!(runs.lock()[..3], [30; 3], "{policy:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn twelve_callers_on_three_stores_load_each_key_once() {
    let redis = Redis::start().await;
    let database = Database::default();
    let caches = [(); 3].map(|()| Cache::new(&redis.store(), "test").unwrap());
    let all = join_all((0..12).map(|caller| database.batch(&caches[caller % 3], 0..100))).await;
    assert!(all.iter().all(|values| values.len() == 100 && *values == all[0]));
    assert_eq!(database.loads(), 100);
    assert!(database.gate.calls() <= 12, "{}", database.gate.calls());
}

#[tokio::test]
async fn cold_keys_share_their_round_trips_and_warm_keys_need_none() {
    let redis = Redis::start().await;
    let database = Database::default();
    // The delay keeps a reply from coming back while the calls of its step are still being sent.
    let relay = Relay::to(redis.port, ms(150), 1000);
    let wire = Wire::to_port(relay.port).await;
    let cache = Cache::builder(&wire.store, "test").near_ttl(HOUR).lease(HOUR).build().unwrap();
    database.batch(&cache, 100..101).await;
    let cold = wire.round_trips_of(async { database.batch(&cache, 0..100).await }).await;
    let warm = wire.round_trips_of(async { database.batch(&cache, 0..100).await }).await;
    assert!(cold <= 12 && warm == 0, "{cold} and {warm}");
    assert_eq!(database.gate.calls(), 2);
}
