//! `track_dependencies`: what a compute reads from the cache becomes a dependency of its result.

use futures_util::future::join_all;
use tower_stampede::{Cache, CacheBuilder, Computed, Policy, Store};

use crate::cli::stampede;
use crate::support::*;

crate::on_both_stores!(
    each_kind_of_write_reaches_all_that_was_built_from_it,
    a_write_during_the_outer_compute_voids_it,
    a_value_that_was_waited_for_is_a_dependency,
    a_key_that_was_absent_or_failed_is_a_dependency,
    a_page_that_a_page_fetches_is_a_dependency,
    a_result_outlives_the_entry_that_it_was_built_from,
    a_page_that_is_revalidated_keeps_its_dependencies,
    the_tags_of_an_inner_page_that_streams_are_followed,
    nothing_is_followed_without_the_setting_or_into_a_spawned_task,
    a_result_with_too_many_dependencies_is_stored_with_a_short_lifetime,
    a_write_during_an_inner_compute_that_stores_nothing_voids_the_outer,
    a_304_does_not_renew_a_page_whose_inputs_were_not_tracked,
);

const WRITES: [&str; 5] = ["key", "tag", "stale key", "stale tag", "set"];

async fn write(cache: &Cache, chain: &Chain, way: &str) -> usize {
    let value = chain.row.write();
    let written = match way {
        "key" => cache.invalidate("level 0").await,
        "tag" => cache.invalidate_tag("row").await,
        "stale key" => cache.mark_stale("level 0").await,
        "stale tag" => cache.mark_tag_stale("row").await,
        _ => cache.set_with("level 0", Computed::new(chain.policy, value).tag("row")).await,
    };
    written.unwrap();
    value
}

async fn each_write_reaches(reader: &Cache, writer: &Cache) {
    for via in Via::ALL {
        reader.clear().await.unwrap();
        let chain = Chain::new(reader, via);
        let server = chain.serve(2);
        let mut old = shown_by(&server).await;
        for way in WRITES {
            let new = write(writer, &chain, way).await;
            reader.catch_up().await.unwrap();
            let is_soft = way.starts_with("stale");
            assert_eq!(shown_by(&server).await, if is_soft { old } else { new }, "{via:?}, {way}");
            until(way, async || shown_by(&server).await == new).await;
            old = new;
        }
        let computes = chain.upper_computes.calls();
        writer.invalidate("another key").await.unwrap();
        reader.catch_up().await.unwrap();
        assert_eq!(shown_by(&server).await, old);
        assert_eq!(chain.upper_computes.calls(), computes);
    }
}

async fn each_kind_of_write_reaches_all_that_was_built_from_it(world: World) {
    for near_size in [0, 1 << 20] {
        let reader = world.cache_with(|cache| cache.near_size(near_size));
        each_write_reaches(&reader, &world.cache()).await;
    }
}

#[tokio::test]
async fn dependencies_are_followed_across_shards() {
    let cluster = Cluster::start().await;
    let open = || Cache::builder(&Store::open(&cluster.url()).unwrap(), "test");
    each_write_reaches(&open().build().unwrap(), &open().build().unwrap()).await;
}

#[tokio::test]
async fn a_purge_by_the_tool_or_a_lost_epoch_reaches_a_result() {
    let world = World::new(true, Default::default()).await;
    let redis = world.redis.as_ref().unwrap();
    let chain = Chain::new(&world.cache_with(|cache| cache.near_size(0)), Via::Values);
    chain.read(0).await;
    let epoch = redis.keys("*:epoch").remove(0);
    chain.read(2).await;
    chain.row.write();
    assert_eq!(stampede(&redis.url(), "invalidate --tag row").await.0, 0);
    assert_eq!(chain.read(2).await, 1);
    chain.row.write();
    redis.run(&format!("DEL {epoch}"));
    assert_eq!(chain.read(2).await, 2);
}

async fn a_write_during_the_outer_compute_voids_it(world: World) {
    let cache = world.cache();
    let writer = world.cache();
    for way in WRITES {
        cache.clear().await.unwrap();
        let chain = Chain::new(&cache, Via::Values);
        chain.upper_computes.close();
        let early = tokio::spawn(chain.try_read(1));
        chain.upper_computes.reached(1).await;
        write(&writer, &chain, way).await;
        chain.upper_computes.open();
        assert_eq!(early.await.unwrap(), Ok(0));
        let newcomer = chain.on(&world.cache());
        until(way, async || newcomer.read(1).await == 1).await;
    }
}

async fn a_value_that_was_waited_for_is_a_dependency(world: World) {
    let caches = [(); 2].map(|()| world.cache());
    let chain = Chain::new(&caches[0], Via::Values);
    for waiter in &caches {
        waiter.clear().await.unwrap();
        caches[0].catch_up().await.unwrap();
        let queries = chain.row.queries.calls();
        chain.row.queries.close();
        let holder = tokio::spawn(chain.try_read(0));
        chain.row.queries.reached(queries + 1).await;
        let outer = tokio::spawn(chain.on(waiter).try_read(1));
        until_waiting(&caches, 1).await;
        chain.row.queries.open();
        assert_eq!(holder.await.unwrap(), outer.await.unwrap());
        let new = write(waiter, &chain, "key").await;
        assert_eq!(chain.on(waiter).read(1).await, new);
    }
}

async fn a_key_that_was_absent_or_failed_is_a_dependency(world: World) {
    let cache = world.cache();
    let read = async || {
        let inner = cache.clone();
        let compute = async move || {
            let absent = inner.get::<u8>("absent").await;
            let failed = inner.get_or_compute("failed", LASTING, async || Err::<u8, _>(())).await;
            Ok::<_, ()>([absent, failed.ok()])
        };
        cache.get_or_compute("outer", LASTING, compute).await.unwrap()
    };
    assert_eq!(read().await, [None, None]);
    assert_eq!(cache.get("outer").await, Some([None::<u8>, None]));
    cache.set("absent", LASTING, 1_u8).await.unwrap();
    assert_eq!(read().await, [Some(1), None]);
    cache.set("failed", LASTING, 2_u8).await.unwrap();
    assert_eq!(read().await, [Some(1), Some(2)]);
}

async fn a_page_that_a_page_fetches_is_a_dependency(world: World) {
    use tower::ServiceExt;
    let cache = world.cache();
    let gate = Gate::default();
    let part = axum::Router::new().fallback(async move || gate.pass().await.to_string());
    let part = part.layer(Site::layer(&cache));
    let page = axum::Router::new().fallback(async move || {
        let request =
            http::Request::get("http://shop.example/part").body(axum::body::Body::empty());
        let body = part.oneshot(request.unwrap()).await.unwrap().into_body();
        axum::body::to_bytes(body, usize::MAX).await.unwrap()
    });
    let server = Server::start(page.layer(Site::layer(&cache)));
    for round in 1..4 {
        assert_eq!([shown_by(&server).await, shown_by(&server).await], [round; 2]);
        cache.invalidate_url("http://shop.example/part").await.unwrap();
    }
}

async fn a_result_outlives_the_entry_that_it_was_built_from(world: World) {
    let brief =
        |cache: CacheBuilder| cache.lease(ms(100)).compute_timeout(ms(300)).max_body_time(BRIEF);
    let cache = world.cache_with(|cache| brief(cache).near_size(0));
    cache.set("inner", Policy::fresh_for(ms(300)), 1).await.unwrap();
    let inner = cache.clone();
    let compute = async move || inner.get::<u8>("inner").await.ok_or(());
    cache.get_or_compute("outer", LASTING, compute).await.unwrap();
    outlast(secs(2)).await;
    assert_eq!(cache.get("outer").await, Some(1));
    cache.invalidate("inner").await.unwrap();
    assert_eq!(cache.get::<u8>("outer").await, None);
}

async fn nothing_is_followed_without_the_setting_or_into_a_spawned_task(world: World) {
    let chain = Chain::new(&world.cache_with(|cache| cache.track_dependencies(false)), Via::Values);
    chain.read(1).await;
    write(&chain.cache, &chain, "key").await;
    assert_eq!(chain.read(1).await, 0);

    let chain = chain.on(&world.cache());
    let input = chain.try_read(0);
    let compute = async || tokio::spawn(input).await.unwrap();
    chain.cache.get_or_compute("spawner", LASTING, compute).await.unwrap();
    write(&chain.cache, &chain, "key").await;
    assert_eq!(chain.cache.get("spawner").await, Some(1));
}

/// Returns a value that is built from so many others.
async fn built_from(cache: &Cache, inputs: usize) -> usize {
    let inner = cache.clone();
    let compute = async move || {
        let load = async |keys: Vec<String>| {
            Ok::<Vec<_>, ()>(keys.into_iter().map(|key| (key, 1_u8)).collect())
        };
        let mut found = 0;
        for part in Vec::from_iter(0..inputs).chunks(100) {
            let keys = part.iter().map(usize::to_string);
            found += inner.get_or_compute_many(keys, LASTING, load).await.or(Err(()))?.len();
        }
        Ok::<_, ()>(found)
    };
    cache.get_or_compute(&format!("built from {inputs}"), LASTING, compute).await.unwrap()
}

async fn a_result_with_too_many_dependencies_is_stored_with_a_short_lifetime(world: World) {
    let log = Log::capture();
    // Each compute takes seconds of processor time in a debug build, and far longer on a busy machine.
    let cache = world.cache_with(|cache| cache.compute_timeout(HOUR));
    assert_eq!(built_from(&cache, 4096).await, 4096);
    assert_eq!(built_from(&cache, 4097).await, 4097);
    let other = world.cache_with(|cache| cache.near_size(0));
    assert_eq!(other.get("built from 4096").await, Some(4096));
    assert_eq!(other.get("built from 4097").await, Some(4097));
    let fresh_for = async |key| other.inspect(key).await.unwrap()[0].fresh_for;
    assert!(fresh_for("built from 4096").await > secs(3000));
    assert!(fresh_for("built from 4097").await <= secs(30));
    assert_eq!(cache.stats().too_many_dependencies, 1);
    assert_eq!(log.lines_with("4096").iter().filter(|line| line.starts_with("WARN")).count(), 1);

    cache.invalidate("4095").await.unwrap();
    assert_eq!(other.get::<usize>("built from 4096").await, None);
}

#[tokio::test(start_paused = true)]
async fn a_result_of_too_many_and_its_page_are_served_stale_after_30_seconds() {
    let cache = Cache::new(&Store::memory(), "test").unwrap();
    let gate = Gate::default();
    let read_page = || {
        let inner = cache.clone();
        let gate = gate.clone();
        cache.get_or_compute("page", LASTING, async move || {
            built_from(&inner, 4097).await;
            Ok::<_, ()>(gate.pass().await)
        })
    };
    assert_eq!(read_page().await, Ok(1));
    outlast(secs(25)).await;
    assert_eq!(cache.get("page").await, Some(1));
    outlast(secs(5)).await;
    assert_eq!(cache.get::<usize>("built from 4097").await, None);
    assert_eq!(cache.get::<usize>("page").await, None);
    assert_eq!(read_page().await, Ok(1));
    until("it is refreshed", async || read_page().await == Ok(2)).await;
    assert_eq!(gate.calls(), 2);
}

async fn a_write_during_an_inner_compute_that_stores_nothing_voids_the_outer(world: World) {
    let cache = world.cache();
    for fails in [true, false] {
        cache.clear().await.unwrap();
        let gate = Gate::closed();
        let held = gate.clone();
        let input = async move || {
            held.pass().await;
            if fails { Err(()) } else { Ok(Computed::unshared(1)) }
        };
        let inner = cache.clone();
        let outer = async move || Ok::<_, ()>(inner.get_or_compute_with("input", input).await.ok());
        let write = async {
            gate.reached(1).await;
            world.cache().invalidate("input").await.unwrap();
            gate.open();
        };
        tokio::join!(cache.get_or_compute("outer", LASTING, outer), write).0.unwrap();
        assert_eq!(cache.get::<Option<u8>>("outer").await, None);
    }
}

async fn a_304_does_not_renew_a_page_whose_inputs_were_not_tracked(world: World) {
    let policy = Policy::fresh_for(ms(300)).stale_while_revalidate(HOUR);
    let chain = Chain::new(&world.cache_with(|cache| cache.track_dependencies(false)), Via::Values);
    assert_eq!(shown_by(&chain.serve_with_constant_etag(policy, &Gate::default())).await, 0);
    let chain = chain.on(&world.cache());
    let server = chain.serve_with_constant_etag(policy, &Gate::default());
    let new = write(&chain.cache, &chain, "key").await;
    until("it has the new row", async || shown_by(&server).await == new).await;
}

#[tokio::test]
async fn tracking_adds_no_command_to_a_hit_or_to_a_miss_that_read_nothing() {
    let redis = Redis::start().await;
    let mut costs = Vec::new();
    for is_tracking in [false, true] {
        let cache = Cache::builder(&redis.store(), &is_tracking.to_string()).lease(HOUR);
        let cache = cache.near_size(0).track_dependencies(is_tracking).build().unwrap();
        let one = async || Ok::<_, ()>(1);
        cache.get_or_compute("starts the records", LASTING, one).await.unwrap();
        let cost_of = async |cache: &Cache, key| {
            let commands = redis.monitor();
            cache.get_or_compute(key, LASTING, one).await.unwrap();
            let is_of_a_key = |line: &&String| line.contains(":{");
            commands().iter().filter(is_of_a_key).count()
        };
        let miss_and_hit = [cost_of(&cache, "key").await, cost_of(&cache, "key").await];

        // Each nested call runs while the outer compute is held, so the outer's own calls do not count.
        let gate = Gate::closed();
        let held = gate.clone();
        let inner = cache.clone();
        let outer = async move || {
            held.pass().await;
            inner.get_or_compute("nested", LASTING, one).await.unwrap();
            inner.get_or_compute("nested", LASTING, one).await.unwrap();
            inner.get::<u8>("key").await.unwrap();
            Ok::<_, ()>(held.pass().await)
        };
        let _outer =
            tokio::spawn(async move { cache.get_or_compute("outer", LASTING, outer).await });
        gate.reached(1).await;
        let commands = redis.monitor();
        gate.release(1);
        gate.reached(2).await;
        let nested = commands().iter().filter(|line| line.contains(":{")).count();
        costs.push((miss_and_hit, nested));
    }
    println!("{costs:?}");
    assert!(costs[1].0 == costs[0].0 && costs[1].1 <= costs[0].1, "{costs:?}");
}

#[tokio::test]
async fn a_result_of_200_values_is_read_in_two_round_trips_and_then_hit_in_none() {
    let redis = Redis::start().await;
    built_from(&Cache::builder(&redis.store(), "test").build().unwrap(), 200).await;
    let wire = Wire::to(&redis).await;
    let remote = Cache::builder(&wire.store, "test").near_size(0).build().unwrap();
    let near = Cache::builder(&wire.store, "test").near_ttl(HOUR).build().unwrap();
    let read = async |cache: &Cache| assert_eq!(cache.get("built from 200").await, Some(200));
    join_all([read(&remote), read(&near)]).await;
    until_listening(&redis, 1).await;
    outlast(ms(100)).await;
    assert_eq!(wire.round_trips_of(read(&remote)).await, 2);
    assert_eq!(wire.round_trips_of(read(&near)).await, 0);
}

async fn a_page_that_is_revalidated_keeps_its_dependencies(world: World) {
    let policy = Policy::fresh_for(ms(500)).stale_while_revalidate(HOUR);
    let chain = Chain::new(&world.cache(), Via::Values);
    let revalidations = Gate::default();
    let server = chain.serve_with_constant_etag(policy, &revalidations);
    assert_eq!(shown_by(&server).await, 0);
    for way in ["key", "stale key", "stale tag"] {
        let before = revalidations.calls();
        until("it is revalidated twice", async || {
            shown_by(&server).await;
            revalidations.calls() >= before + 2
        })
        .await;
        let new = write(&chain.cache, &chain, way).await;
        until(way, async || shown_by(&server).await == new).await;
    }
}

async fn the_tags_of_an_inner_page_that_streams_are_followed(world: World) {
    use axum::body::{Body, to_bytes};
    use tower::ServiceExt;
    let cache = world.cache();
    let calls = Gate::default();
    let body_gate = Gate::default();
    let chunks = body_gate.clone();
    let part = axum::Router::new().fallback(async move || {
        let text = calls.pass().await.to_string();
        let chunk = async move {
            chunks.pass().await;
            std::io::Result::Ok(text)
        };
        ([("cache-groups", "row")], Body::from_stream(futures_util::stream::once(chunk)))
    });
    let part = part.layer(Site::layer(&cache));
    let page = axum::Router::new().fallback(async move || {
        body_gate.close();
        let request = http::Request::get("http://shop.example/part").body(Body::empty());
        let body = part.oneshot(request.unwrap()).await.unwrap().into_body();
        body_gate.open();
        to_bytes(body, usize::MAX).await.unwrap()
    });
    let server = Server::start(page.layer(Site::layer(&cache)));
    for round in 1..3 {
        assert_eq!(shown_by(&server).await, round);
        cache.invalidate_tag("row").await.unwrap();
    }
}

#[tokio::test]
async fn the_epochs_of_inputs_last_as_long_as_the_compute_may() {
    let redis = Redis::start().await;
    let cache = Cache::builder(&redis.store(), "test").build().unwrap();
    let patient = cache.with_compute_timeout(HOUR).unwrap();
    let gate = Gate::closed();
    let held = gate.clone();
    let compute = async move || {
        cache.get::<u8>("absent").await;
        let brief = Policy::fresh_for(BRIEF);
        cache.get_or_compute("brief", brief, async || Ok::<_, ()>(1)).await.unwrap();
        Ok::<_, ()>(held.pass().await)
    };
    let _outer =
        tokio::spawn(async move { patient.get_or_compute("outer", LASTING, compute).await });
    gate.reached(1).await;
    let seconds_left = |key: &String| redis.ask::<u64>(&format!("TTL {key}"));
    let left = Vec::from_iter(redis.keys("*:epoch").iter().map(seconds_left));
    assert!(left.len() == 3 && left.iter().all(|seconds| *seconds > 3500), "{left:?}");
}

#[tokio::test]
async fn an_evicted_epoch_costs_a_few_computes_and_no_loop() {
    let redis = Redis::start().await;
    let cache = Cache::builder(&redis.store(), "test").near_ttl(HOUR).build().unwrap();
    until_listening(&redis, 1).await;
    cache.catch_up().await.unwrap();
    let chain = Chain::new(&cache, Via::Values);
    chain.read(0).await;
    redis.run(&format!("DEL {}", redis.keys("*:epoch")[0]));
    for _ in 0..10 {
        chain.read(1).await;
    }
    assert_eq!(chain.upper_computes.calls(), 2);
}
