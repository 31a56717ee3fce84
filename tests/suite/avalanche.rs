//! Many cold keys at once: `max_recomputes` and `max_local_computes`.

use tower_stampede::{Cache, CacheBuilder, ComputeError, Error, Policy};

use crate::support::*;

crate::on_both_stores!(
    a_queued_key_holds_no_lease,
    misses_go_before_refreshes,
    no_process_starves,
    the_queue_ends_at_wait_with_stale_or_a_refusal,
    a_nested_compute_uses_its_parents_slot,
    the_local_cap_holds_without_a_fleet_cap,
    a_parents_slot_serves_one_child_at_a_time,
    queued_refreshes_are_bounded,
);

fn one_slot(cache: CacheBuilder) -> CacheBuilder {
    cache.max_recomputes(1)
}

/// Takes the slot until the gate opens.
async fn occupy(cache: &Cache) -> (Gate, impl Future + use<>) {
    let gate = Gate::closed();
    let holder = count(cache, "occupier", &gate);
    gate.reached(1).await;
    (gate, holder)
}

/// Lets the calls go one by one, each only once the cap is reached.
async fn drain(gate: &Gate, calls: usize, cap: usize) {
    for call in 1..=calls {
        gate.reached(calls.min(call + cap - 1)).await;
        gate.release(call);
    }
}

fn cold_keys(fleet: &Fleet, count: usize) -> Herd {
    fleet.gate.close();
    Herd::of(count, |key| fleet.proxies[key % fleet.proxies.len()].client.get(&format!("/{key}")))
}

#[tokio::test]
async fn the_cap_holds_across_keys_and_processes() {
    let redis = Redis::start().await;
    let fleet = Fleet::of_four(&redis.url(), "--max-recomputes 8").await;
    let herd = cold_keys(&fleet, 200);
    fleet.until_metric("stampede_waiters", 192).await;
    drain(&fleet.gate, 200, 8).await;
    assert!(herd.replies().await.iter().all(|reply| reply.status == 200));
    assert_eq!((fleet.gate.calls(), fleet.gate.peak()), (200, 8));
}

#[tokio::test]
async fn without_redis_the_cap_holds_for_each_process() {
    let absent = format!("redis://127.0.0.1:{}", free_port());
    let fleet = Fleet::of_four(&absent, "--max-recomputes 2").await;
    let herd = cold_keys(&fleet, 40);
    fleet.until_metric("stampede_waiters", 32).await;
    fleet.gate.reached(8).await;
    fleet.gate.open();
    assert!(herd.replies().await.iter().all(|reply| reply.status == 200));
    assert_eq!(fleet.gate.peak(), 8);
}

#[tokio::test]
async fn a_crashed_processs_slots_come_back() {
    let redis = Redis::start().await;
    let mut fleet = Fleet::of_four(&redis.url(), "--max-recomputes 1 --lease 1s").await;
    let mut doomed = fleet.proxies.remove(0);
    fleet.gate.close();
    let _holder = tokio::spawn(doomed.client.get("/doomed").attempt());
    fleet.gate.reached(1).await;
    let herd = cold_keys(&fleet, 3);
    outlast(secs(2)).await;
    assert_eq!(fleet.gate.calls(), 1, "a live holder keeps its slot");

    doomed.process.kill();
    fleet.gate.open();
    assert!(herd.replies().await.iter().all(|reply| reply.status == 200));
}

async fn a_queued_key_holds_no_lease(world: World) {
    let capped = [world.cache_with(one_slot)];
    let gate = Gate::default();
    let _occupied = occupy(&capped[0]).await;
    let queued = count(&capped[0], "key", &gate);
    until_waiting(&capped, 1).await;
    assert_eq!(count(&world.cache(), "key", &gate).await, 1);
    assert_eq!(queued.await, 1);
}

async fn misses_go_before_refreshes(world: World) {
    let cache = world.cache_with(|cache| one_slot(cache).poll(HOUR).lease(HOUR));
    let gate = Gate::default();
    let stale = Policy::fresh_for(BRIEF).stale_while_revalidate(HOUR);
    let (occupied, _holder) = occupy(&cache).await;
    let miss = count(&cache, "miss", &gate);
    for key in ["a", "b"] {
        cache.set(key, stale, 0).await.unwrap();
        outlast(BRIEF).await;
        assert_eq!(count(&cache, key, &gate).await, 0);
    }
    until("all queue", async || cache.stats().queued_now == 3).await;
    occupied.open();
    assert_eq!(miss.await, 1);
    gate.reached(3).await;
}

async fn no_process_starves(world: World) {
    let caches = [(); 2].map(|()| world.cache_with(one_slot));
    let database = Database::with_cores(100);
    let _many = Load::on(&caches[..1], 50, "page", &database);
    database.gate.reached(1).await;
    soon(count(&caches[1], "lone", &Gate::default())).await;
    assert_eq!(database.gate.peak(), 1);
}

async fn the_queue_ends_at_wait_with_stale_or_a_refusal(world: World) {
    let cache = world.cache_with(|cache| one_slot(cache).wait(secs(1)));
    let _occupied = occupy(&cache).await;
    cache.set("stale", Policy::fresh_for(BRIEF).stale_if_error(HOUR), 0).await.unwrap();
    outlast(BRIEF).await;
    let ask = |key| cache.get_or_compute(key, LASTING, async || Ok::<_, ()>(1));
    let answers = tokio::join!(ask("stale"), ask("cold"));
    assert_eq!(answers, (Ok(0), Err(ComputeError::Cache(Error::Refused))));
}

async fn a_nested_compute_uses_its_parents_slot(world: World) {
    let caches = [world.cache_with(one_slot)];
    let gate = Gate::closed();
    let cache = caches[0].clone();
    let inner_cache = caches[0].clone();
    let inner_gate = gate.clone();
    let compute = async move || {
        inner_gate.pass().await;
        let child = |key| inner_cache.get_or_compute(key, LASTING, async || Ok::<_, ()>(1));
        Ok::<_, ()>(child("new").await.unwrap() + child("queued").await.unwrap())
    };
    let parent =
        tokio::spawn(async move { cache.get_or_compute("parent", LASTING, compute).await });
    gate.reached(1).await;
    let queued = count(&caches[0], "queued", &Gate::default());
    until_waiting(&caches, 1).await;
    gate.open();
    assert_eq!((soon(parent).await.unwrap(), queued.await), (Ok(2), 1));
}

async fn the_local_cap_holds_without_a_fleet_cap(world: World) {
    let caches = [world.cache_with(|cache| cache.max_local_computes(3))];
    let gate = Gate::closed();
    let herd: Vec<_> = (0..20).map(|key| count(&caches[0], &key.to_string(), &gate)).collect();
    until_waiting(&caches, 17).await;
    drain(&gate, 20, 3).await;
    futures_util::future::join_all(herd).await;
    assert_eq!(gate.peak(), 3);
}

async fn a_parents_slot_serves_one_child_at_a_time(world: World) {
    let caches = [world.cache_with(|cache| cache.max_recomputes(2))];
    let gate = Gate::closed();
    let cache = caches[0].clone();
    let inner_gate = gate.clone();
    let compute = async move || {
        let children = (0..10).map(async |key| {
            let gate = inner_gate.clone();
            let child = async move || Ok::<_, ()>(gate.pass().await);
            cache.get_or_compute(&key.to_string(), LASTING, child).await
        });
        futures_util::future::try_join_all(children).await
    };
    let parent = caches[0].get_or_compute("parent", LASTING, compute);
    let (children, ()) = tokio::join!(parent, async {
        until_waiting(&caches, 8).await;
        gate.open();
    });
    assert_eq!((children.unwrap().len(), gate.peak()), (10, 2));
}

async fn queued_refreshes_are_bounded(world: World) {
    let cache = world.cache_with(|cache| cache.max_local_computes(1));
    let gate = Gate::default();
    let (occupied, _holder) = occupy(&cache).await;
    for key in ["a", "b", "c"] {
        cache.set(key, LASTING, 0).await.and(cache.mark_stale(key).await).unwrap();
        assert_eq!(count(&cache, key, &gate).await, 0);
        until_waiting(std::slice::from_ref(&cache), 0).await;
    }
    occupied.open();
    gate.reached(1).await;
    for key in ["last", "very last"] {
        count(&cache, key, &Gate::default()).await;
    }
    assert_eq!(gate.calls(), 1);
}

#[tokio::test]
async fn a_queued_flight_finds_a_fill_by_polling() {
    let world = World::new(true, Default::default()).await;
    let wire = Wire::to(world.redis.as_ref().unwrap()).await;
    wire.lose_messages();
    let deaf = [one_slot(Cache::builder(&wire.store, "test")).wait(secs(16)).build().unwrap()];
    let _occupied = occupy(&deaf[0]).await;
    let queued = count(&deaf[0], "key", &Gate::default());
    let listened = || world.redis.as_ref().unwrap().ask::<Vec<String>>("PUBSUB CHANNELS *lease*");
    until("it listens", async || !listened().is_empty()).await;
    until_waiting(&deaf, 1).await;
    world.cache().set("key", LASTING, 7).await.unwrap();
    assert_eq!(queued.await, 7);
}
