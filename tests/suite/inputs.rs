//! A result is no fresher than the cached values that it was built from.

use futures_util::future::join_all;
use tower_stampede::{Cache, Invalidations};

use crate::support::*;

crate::on_both_stores!(
    a_result_of_stale_inputs_is_refreshed_until_it_has_the_new_row,
    a_page_of_stale_inputs_is_refreshed_until_it_has_the_new_row,
    a_result_of_stale_inputs_is_shared_with_its_waiters,
    a_result_of_another_namespaces_stale_input_is_not_fresh,
    a_computes_own_old_value_does_not_keep_it_stale,
    a_304_does_not_renew_a_page_that_was_built_from_a_stale_input,
    inherited_tags_pass_through_a_compute_that_a_caller_runs_for_itself,
);

async fn a_result_of_stale_inputs_is_refreshed_until_it_has_the_new_row(world: World) {
    for via in Via::ALL {
        for depth in [1, 3] {
            let cache = world.cache();
            cache.clear().await.unwrap();
            let chain = Chain::new(&cache, via).tagged_throughout();
            assert_eq!(chain.read(depth).await, 0);
            chain.row.write();
            cache.mark_tag_stale("row").await.unwrap();
            until("it has the new row", async || chain.read(depth).await == 1).await;
            assert_eq!(chain.row.queries.calls(), 2);
        }
    }
}

async fn a_page_of_stale_inputs_is_refreshed_until_it_has_the_new_row(world: World) {
    let chain = Chain::new(&world.cache(), Via::Values).tagged_throughout();
    let server = chain.serve(1);
    assert_eq!(shown_by(&server).await, 0);
    chain.row.write();
    chain.cache.mark_tag_stale("row").await.unwrap();
    until("it has the new row", async || shown_by(&server).await == 1).await;
}

async fn a_result_of_stale_inputs_is_shared_with_its_waiters(world: World) {
    let caches = [world.cache(), world.cache()];
    let chain = Chain::new(&caches[0], Via::Values);
    chain.read(0).await;
    chain.row.write();
    chain.row.queries.close();
    caches[0].mark_tag_stale("row").await.unwrap();

    chain.upper_computes.close();
    let ask = |index: usize| tokio::spawn(chain.on(&caches[index % 2]).try_read(1));
    let mut herd = vec![ask(0)];
    chain.upper_computes.reached(1).await;
    herd.extend((1..20).map(ask));
    until_waiting(&caches, 19).await;
    chain.upper_computes.release(1);
    for answer in soon(join_all(herd)).await {
        assert_eq!(answer.unwrap(), Ok(0));
    }
    assert_eq!(chain.upper_computes.calls(), 1);

    chain.upper_computes.open();
    chain.row.queries.open();
    until("it has the new row", async || chain.read(1).await == 1).await;
}

async fn a_result_of_another_namespaces_stale_input_is_not_fresh(world: World) {
    let inner = Chain::new(&world.cache(), Via::Values);
    let outer = Cache::new(&world.store(), "outer").unwrap();
    inner.read(0).await;
    inner.row.write();
    inner.cache.mark_tag_stale("row").await.unwrap();
    let read_outer = async || {
        let input = inner.try_read(0);
        outer.get_or_compute("outer", inner.policy, move || input).await.unwrap()
    };
    until("it has the new row", async || read_outer().await == 1).await;
}

async fn inherited_tags_pass_through_a_compute_that_a_caller_runs_for_itself(world: World) {
    let chain = Chain::new(&world.cache(), Via::Values);
    let inner = chain.clone();
    let handler = async move || {
        let input = inner.try_read(0);
        let unshared = async || input.await.map(tower_stampede::Computed::unshared);
        inner.cache.get_or_compute_with("private", unshared).await.unwrap().to_string()
    };
    let layer = Site::layer(&chain.cache);
    let server = Server::start(axum::Router::new().fallback(handler).layer(layer));
    // The first round starts hit-for-pass, under which the others run.
    for round in 0..3 {
        assert_eq!(shown_by(&server).await, round);
        chain.row.write();
        chain.cache.invalidate_tag("row").await.unwrap();
    }
}

#[tokio::test]
async fn a_compute_uses_no_near_copy_whose_invalidation_is_still_on_its_way() {
    let redis = Redis::start().await;
    let wire = Wire::to(&redis).await;
    let writer = Cache::new(&redis.store(), "test").unwrap();
    let late = Cache::builder(&wire.store, "test").near_ttl(HOUR).build().unwrap();
    until_listening(&redis, 2).await;
    let purges = [
        Invalidations::new().tag("row"),
        Invalidations::new().key("level 0").key("level 1").key("level 2"),
    ];
    for via in Via::ALL {
        for purge in purges.clone() {
            for is_page in [false, true] {
                late.clear().await.unwrap();
                let chain = Chain::new(&late, via).tagged_throughout();
                chain.read(1).await;
                wire.hold_messages();
                chain.row.write();
                writer.invalidate_all(purge.clone()).await.unwrap();
                let result =
                    if is_page { shown_by(&chain.serve(1)).await } else { chain.read(2).await };
                assert_eq!(result, 1, "{via:?}, {purge:?}");
                wire.release_messages();
            }
        }
    }
}

#[tokio::test]
async fn the_reads_of_a_compute_are_near_hits_after_one_heartbeat() {
    let redis = Redis::start().await;
    let wire = Wire::to(&redis).await;
    let cache = Cache::builder(&wire.store, "test").near_ttl(HOUR).build().unwrap();
    until_listening(&redis, 1).await;
    cache.catch_up().await.unwrap();
    let gate = Gate::default();
    join_all((0..50).map(|key| count(&cache, &key.to_string(), &gate))).await;
    let reader = cache.clone();
    let sum = async move || {
        let mut sum = 0;
        for key in 0..50 {
            sum += reader.get::<usize>(&key.to_string()).await.ok_or(())?;
        }
        Ok::<_, ()>(sum)
    };
    let round_trips = wire.round_trips_of(cache.get_or_compute("sum", LASTING, sum)).await;
    assert_eq!(cache.stats().near_hits, 50);
    // One of them is the fill's check of its dependencies.
    assert!(round_trips <= 6, "{round_trips}");
}

async fn a_computes_own_old_value_does_not_keep_it_stale(world: World) {
    let cache = world.cache();
    cache.set("total", LASTING.stale_while_revalidate(HOUR), 1_u8).await.unwrap();
    let inner = cache.clone();
    let add_one = async move || {
        let old: u8 = inner.get("total").await.ok_or(())?;
        Ok::<_, ()>(tower_stampede::Computed::new(LASTING, old + 1))
    };
    assert_eq!(cache.refresh("total", add_one).await, Ok(2));
    let found = cache.inspect("total").await.unwrap();
    assert_eq!(found[0].state, tower_stampede::EntryState::Fresh);
}

async fn a_304_does_not_renew_a_page_that_was_built_from_a_stale_input(world: World) {
    let chain = Chain::new(&world.cache(), Via::Values);
    let server = chain.serve_with_constant_etag(chain.policy, &Gate::default());
    chain.read(0).await;
    chain.row.write();
    chain.cache.mark_tag_stale("row").await.unwrap();
    until("it has the new row", async || shown_by(&server).await == 1).await;
}

#[tokio::test]
async fn a_304_does_not_renew_a_page_whose_invalidation_is_still_on_its_way() {
    let redis = Redis::start().await;
    let wire = Wire::to(&redis).await;
    let late = Cache::builder(&wire.store, "test").near_ttl(HOUR).build().unwrap();
    until_listening(&redis, 1).await;
    let chain = Chain::new(&late, Via::Values).tagged_throughout();
    let policy = tower_stampede::Policy::fresh_for(ms(200)).stale_while_revalidate(HOUR);
    let revalidations = Gate::default();
    let server = chain.serve_with_constant_etag(policy, &revalidations);
    shown_by(&server).await;
    wire.hold_messages();
    chain.row.write();
    Cache::new(&redis.store(), "test").unwrap().invalidate_tag("row").await.unwrap();
    until("it has the new row", async || {
        assert_eq!(revalidations.calls(), 0);
        shown_by(&server).await == 1
    })
    .await;
}
