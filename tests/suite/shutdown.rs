//! Nothing is left behind.

use tokio::runtime::Handle;
use tower_stampede::{Cache, CacheBuilder, Computed, Policy};

use crate::support::*;

crate::on_both_stores!(a_shutdown_lets_a_fill_finish, a_shutdown_frees_the_leases_at_its_deadline);

fn long_lease(cache: CacheBuilder) -> CacheBuilder {
    cache.lease(HOUR).max_recomputes(1)
}

async fn a_shutdown_lets_a_fill_finish(world: World) {
    let cache = world.cache_with(long_lease);
    let gate = Gate::closed();
    let _holder = count(&cache, "key", &gate);
    gate.reached(1).await;
    tokio::join!(biased; cache.shutdown(HOUR), async { gate.open() });
    assert_eq!(world.cache().get("key").await, Some(1));
    assert_eq!(count(&cache, "it still answers", &gate).await, 2);
}

async fn a_shutdown_frees_the_leases_at_its_deadline(world: World) {
    let cache = world.cache_with(long_lease);
    let gate = Gate::closed();
    let holder = count(&cache, "key", &gate);
    gate.reached(1).await;
    cache.shutdown(BRIEF).await;
    assert!(world.redis.iter().all(|redis| redis.leases().is_empty()));
    gate.release(2);
    assert_eq!(count(&world.cache_with(long_lease), "key", &gate).await, 2);
    gate.open();
    assert_eq!(holder.await, 1);
}

#[tokio::test]
async fn a_terminated_process_costs_no_lease() {
    let redis = Redis::start().await;
    let fleet = Fleet::of_four(&redis.url(), "--lease 1h").await;
    fleet.gate.close();
    let _holder = tokio::spawn(fleet.proxies[0].client.get("/").attempt());
    fleet.gate.reached(1).await;
    fleet.proxies[0].process.terminate();
    fleet.gate.release(2);
    assert_eq!(fleet.proxies[1].client.get("/").await.text(), "answer 2");
}

#[tokio::test]
async fn dropping_the_last_handle_ends_every_task_and_connection() {
    let redis = Redis::start().await;
    exercise(&[redis.store(), redis.store()], "test").await;
    until("only this connection remains", async || redis.info("connected_clients") == "1").await;
    until("no task remains", async || Handle::current().metrics().num_alive_tasks() == 0).await;
}

#[tokio::test]
async fn every_key_runs_out() {
    let redis = Redis::start().await;
    let cache = Cache::builder(&redis.store(), "test").lease(secs(1)).max_recomputes(4);
    let cache =
        cache.compute_timeout(secs(1)).max_body_time(BRIEF).pass_for(BRIEF).build().unwrap();
    let endings = (0..30).map(|key| async move {
        match key % 3 {
            0 => Ok(Computed::new(Policy::fresh_for(BRIEF), key).tag("row")),
            1 => Ok(Computed::unshared(key)),
            _ => Err(()),
        }
    });
    for (key, ending) in endings.enumerate() {
        let _ = cache.get_or_compute_with(&key.to_string(), || ending).await;
    }
    let varying = axum::Router::new().fallback(async || [("vary", "accept")]);
    let layer = tower_stampede::StampedeLayer::new(&cache, Policy::fresh_for(BRIEF));
    Server::start(varying.layer(layer)).client(Default::default()).get("/").await;
    cache.mark_stale("0").await.unwrap();
    cache.invalidate_tag("row").await.unwrap();
    assert!(!redis.keys("*").is_empty());
    let written = "stampede:1:test:written";
    until("only the record of writes is left", async || redis.keys("*") == [written]).await;
    assert!((1..=3600).contains(&redis.ask::<i64>(&format!("TTL {written}"))));
}

#[tokio::test]
async fn a_shutdown_leaves_no_slot_and_no_place_in_the_queue() {
    let world = World::new(true, Default::default()).await;
    let caches = [world.cache_with(long_lease)];
    let gate = Gate::closed();
    let _herd = ["a", "b", "c"].map(|key| count(&caches[0], key, &gate));
    until_waiting(&caches, 2).await;
    tokio::join!(biased; caches[0].shutdown(secs(1)), async { gate.release(1) });
    assert_eq!(world.redis.as_ref().unwrap().slots_held(), 0);
}

#[tokio::test]
async fn shutdown_waits_for_the_invalidations_that_other_tasks_have_begun() {
    let redis = Redis::start().await;
    let relay = Relay::to(redis.port, ms(100), 1000);
    let near = Cache::new(&redis.store(), "test").unwrap();
    let distant = Cache::new(&Redis::patient_store(&relay.url()), "test").unwrap();
    distant.invalidate("loads the script").await.unwrap();
    for key in 0..8 {
        near.set(&key.to_string(), LASTING, key).await.unwrap();
    }
    for key in 0..8 {
        let distant = distant.clone();
        tokio::spawn(async move { distant.invalidate(&key.to_string()).await });
        outlast(ms(0)).await;
    }
    distant.shutdown(PATIENCE).await;
    assert_eq!(redis.keys("*:entry:*"), [""; 0]);
}

#[tokio::test]
async fn a_shutdown_waits_for_a_write_whose_client_has_left() {
    let cache = Cache::new(&tower_stampede::Store::memory(), "test").unwrap();
    let gate = Gate::closed();
    let held = gate.clone();
    let write = async move || held.pass().await.to_string();
    let service = axum::Router::new().fallback(write).layer(Site::layer(&cache));
    let request = http::Request::put("http://shop.example/item").body(String::new()).unwrap();
    tokio::select! {
        _ = tower::ServiceExt::oneshot(service, request) => panic!("the gate is closed"),
        () = gate.reached(1) => {}
    }
    let mut shutdown = std::pin::pin!(cache.shutdown(HOUR));
    assert!(tokio::time::timeout(BRIEF, &mut shutdown).await.is_err());
    gate.open();
    soon(shutdown).await;
}
