//! Promise 7 on the origin's side: slow, large, crowded and busy pages keep their protection.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum::Router;
use axum::body::Body;
use axum::response::IntoResponse;
use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tower_stampede::{Cache, CacheBuilder, ComputeError, Computed, Error, Policy, StampedeLayer};

use crate::support::*;

crate::on_both_stores_and_versions!(
    waiters_get_a_streaming_body_from_its_first_byte,
    a_client_that_stalls_holds_up_nobody_and_loses_nothing,
);
crate::on_both_stores!(
    a_refresh_that_stalls_leaves_the_stale_copy,
    a_body_that_stalls_or_breaks_gives_everyone_the_stale_copy,
    a_large_page_replaces_no_stale_copy_but_reaches_its_callers,
    a_large_body_is_computed_once_in_each_process,
    a_large_value_is_computed_once_in_each_process,
    a_feed_is_joined_at_first_and_then_computed_anew,
    a_feed_counts_against_the_cap_until_the_compute_timeout,
    a_stream_is_not_joined_after_an_invalidation,
    a_body_with_a_length_fails_when_it_stalls,
    a_soft_timeout_serves_the_stale_copy_and_the_compute_fills,
    a_soft_timeout_leaves_a_queued_compute_in_place,
    a_route_or_a_call_has_its_own_timeouts,
    a_key_that_is_always_invalidated_is_still_answered,
    a_head_gets_the_stale_copy_of_a_get,
);

/// `first`, and then `last` once `gate` lets it.
fn two_parts(first: String, gate: &Gate, last: io::Result<&'static str>) -> Body {
    let gate = gate.clone();
    let last = stream::once(async move { (gate.pass().await, last.map(Bytes::from)).1 });
    Body::from_stream(stream::iter([Ok(first.into())]).chain(last))
}

/// Each body is the number of its call, and then a full stop once the gate opens.
fn streaming(world: &World, settings: fn(CacheBuilder) -> CacheBuilder) -> (Site, Gate) {
    let pause = Gate::closed();
    let inner = pause.clone();
    let answer = move |call: usize, _: &_| {
        ([("cache-groups", "row")], two_parts(call.to_string(), &inner, Ok(".")))
    };
    (world.site_with(settings, Site::layer, answer), pause)
}

async fn first_data(ask: Ask) -> (Bytes, Incoming) {
    let mut body = ask.stream().await.unwrap().into_body();
    (soon(body.frame()).await.unwrap().unwrap().into_data().unwrap(), body)
}

async fn waiters_get_a_streaming_body_from_its_first_byte(world: World) {
    let (site, pause) = streaming(&world, |cache| cache.max_body_time(HOUR));
    let mut bodies = vec![first_data(site.get("/")).await];
    bodies.extend(join_all((0..20).map(|_| first_data(site.get("/")))).await);
    pause.open();
    for (first, rest) in bodies {
        assert_eq!((first, rest.collect().await.unwrap().to_bytes()), ("1".into(), ".".into()));
    }
    site.herd(2, "/").all_get("1.").await;
}

/// 40 MiB in which every chunk differs.
fn export() -> impl Iterator<Item = Bytes> {
    (0..640_u32).map(|index| index.to_be_bytes().repeat(1 << 14).into())
}

async fn a_client_that_stalls_holds_up_nobody_and_loses_nothing(world: World) {
    let site = world.site(|_, _| Body::from_stream(stream::iter(export().map(io::Result::Ok))));
    site.gate.close();
    // Over HTTP/2, a stream that is not read uses up the window of its whole connection.
    let ask = || tokio::spawn(site.servers[0].client(world.version).get("/").stream());
    let (clients, other) = ([(); 4].map(|()| ask()), site.servers[0].client(world.version));
    site.waiting(3).await;
    site.gate.open();
    let [stalled, leaving, first, second] =
        clients.map(async |client| client.await.unwrap().unwrap());
    let stalled = stalled.await;
    let whole = export().collect::<Vec<_>>().concat();
    drop((leaving.await, other));
    for response in [first.await, second.await, stalled] {
        assert!(soon(response.collect()).await.unwrap().to_bytes() == whole);
    }
    assert_eq!(site.gate.calls(), 1);
}

/// The first answer is `old`. Later ones send a part, and `last` once the gate opens.
fn going_bad(
    world: &World,
    policy: Policy,
    last: fn() -> io::Result<&'static str>,
) -> (Site, Gate) {
    let pause = Gate::closed();
    let layer = move |cache: &Cache| StampedeLayer::new(cache, policy);
    let inner = pause.clone();
    let site = world.site_with(
        |cache| cache.max_body_time(ms(300)).retry_after(secs(2)),
        layer,
        move |call, _| match call {
            1 => Body::from("old"),
            _ => two_parts("new".into(), &inner, last()),
        },
    );
    (site, pause)
}

async fn a_refresh_that_stalls_leaves_the_stale_copy(world: World) {
    let policy = Policy::fresh_for(BRIEF).stale_while_revalidate(HOUR).stale_if_error(HOUR);
    let (site, pause) = going_bad(&world, policy, || Ok("er"));
    site.get("/").await;
    outlast(BRIEF).await;
    let began = std::time::Instant::now();
    until("a second refresh is dropped", async || {
        site.herd(20, "/").all_get("old").await;
        site.gate.calls() == 3 && pause.calls() == 2 && pause.inside() == 0
    })
    .await;
    assert!(began.elapsed() > secs(2), "the attempts are spaced");
    pause.open();
    until("it recovers", async || site.get("/").await.text() == "newer").await;
}

async fn a_body_that_stalls_or_breaks_gives_everyone_the_stale_copy(world: World) {
    for breaks in [false, true] {
        let policy = Policy::fresh_for(BRIEF).stale_if_error(HOUR);
        let (site, pause) = going_bad(&world, policy, || Err(io::Error::other("as planned")));
        let path = &format!("/{breaks}");
        site.get(path).await;
        outlast(BRIEF).await;
        let herd = site.held(20, |index| site.at(index, path)).await;
        breaks.then(|| pause.open());
        site.gate.open();
        herd.all_get("old").await;
        assert_eq!(site.gate.calls(), 2);
        until("the body is dropped", async || pause.inside() == 0).await;
    }
}

async fn a_large_page_replaces_no_stale_copy_but_reaches_its_callers(world: World) {
    let layer =
        |cache: &Cache| StampedeLayer::new(cache, Policy::fresh_for(BRIEF).stale_if_error(HOUR));
    let site = world.site_with(
        |cache| cache.max_body(3),
        layer,
        |call, _| match call {
            1 => Body::from("old"),
            2 => two_parts("large".into(), &Gate::default(), Ok("r")),
            _ => two_parts("large".into(), &Gate::default(), Err(io::Error::other("as planned"))),
        },
    );
    site.get("/").await;
    outlast(BRIEF).await;
    for expected in ["larger", "old"] {
        let herd = site.held(10, |_| site.get("/")).await;
        site.gate.open();
        herd.all_get(expected).await;
    }
}

async fn a_large_body_is_computed_once_in_each_process(world: World) {
    let site = world.site(|_, _| Bytes::from(vec![7; (8 << 20) + 1]));
    let first = site.held(6, |index| site.at(index, "/")).await;
    site.gate.open();
    assert!(first.replies().await.iter().all(|reply| reply.body.len() == (8 << 20) + 1));
    assert_eq!(site.gate.calls(), 2);

    // A later herd does not wait for the other process.
    site.gate.close();
    let second = site.herd(6, "/");
    site.gate.reached(4).await;
    site.waiting(4).await;
    site.gate.open();
    assert!(second.replies().await.iter().all(|reply| reply.body.len() == (8 << 20) + 1));
    assert_eq!(site.gate.calls(), 4);
}

async fn a_large_value_is_computed_once_in_each_process(world: World) {
    let (caches, gate) =
        ([(); 2].map(|()| world.cache_with(|cache| cache.max_body(10))), Gate::closed());
    let ask = async |index: usize| {
        let gate = gate.clone();
        let compute = async move || Ok::<_, ()>((gate.pass().await, "x".repeat(11)).1);
        caches[index % 2].get_or_compute("key", LASTING, compute).await
    };
    let (values, ()) = tokio::join!(join_all((0..20).map(ask)), async {
        until_waiting(&caches, 19).await;
        gate.open();
    });
    assert_eq!((values, gate.calls()), (vec![Ok("x".repeat(11)); 20], 2));
}

async fn a_feed_is_joined_at_first_and_then_computed_anew(world: World) {
    let (site, _never) = streaming(&world, |cache| cache.max_body_time(secs(1)));
    let feeds = [first_data(site.get("/")).await, first_data(site.get("/")).await];
    assert!(feeds.iter().all(|(first, _)| first == "1"));
    until("it is computed anew", async || first_data(site.get("/")).await.0 == "2").await;
    assert_eq!(first_data(site.at(1, "/")).await.0, "3");
}

async fn a_feed_counts_against_the_cap_until_the_compute_timeout(world: World) {
    let (site, _never) = streaming(&world, |cache| {
        cache.max_body_time(BRIEF).max_recomputes(1).compute_timeout(secs(1))
    });
    let began = std::time::Instant::now();
    let _feed = first_data(site.get("/a")).await;
    assert_eq!(first_data(site.at(1, "/b")).await.0, "2");
    assert!(began.elapsed() >= secs(1));
}

async fn a_stream_is_not_joined_after_an_invalidation(world: World) {
    let (site, _never) = streaming(&world, |cache| cache.max_body_time(HOUR));
    let _old = first_data(site.get("/")).await;
    site.caches[0].invalidate_url("http://shop.example/").await.unwrap();
    assert_eq!(first_data(site.get("/")).await.0, "2");
}

#[tokio::test]
async fn a_stream_is_not_joined_after_an_invalidation_whose_message_was_lost() {
    let redis = Redis::start().await;
    let gate = Gate::default();
    let pause = Gate::closed();
    let wire = Wire::to(&redis).await;
    let writer = Cache::new(&redis.store(), "test").unwrap();
    wire.lose_messages();
    let deaf =
        [Cache::builder(&wire.store, "test").near_ttl(HOUR).max_body_time(HOUR).build().unwrap()];
    let inner = gate.clone();
    let body_gate = pause.clone();
    let page = async move || {
        ([("cache-groups", "row")], two_parts(inner.pass().await.to_string(), &body_gate, Ok(".")))
    };
    let server = Server::start(Router::new().fallback(page).layer(Site::layer(&deaf[0])));
    let client = server.client(Default::default());

    let _old = first_data(client.get("/url")).await;
    writer.invalidate_url("http://shop.example/url").await.unwrap();
    assert_eq!(first_data(client.get("/url")).await.0, "2");

    let _old = first_data(client.get("/tag")).await;
    writer.invalidate_tag("row").await.unwrap();
    let late = client.get("/tag").spawn();
    until_waiting(&deaf, 1).await;
    pause.open();
    assert_eq!(late.await.unwrap().text(), "4.");
}

async fn a_body_with_a_length_fails_when_it_stalls(world: World) {
    let site = world.site_with(
        |cache| cache.max_body_time(BRIEF).compute_timeout(ms(500)),
        Site::layer,
        |_, _| ([("content-length", "2")], two_parts("a".into(), &Gate::closed(), Ok("b"))),
    );
    assert!(site.get("/").attempt().await.is_err());
}

async fn a_soft_timeout_serves_the_stale_copy_and_the_compute_fills(world: World) {
    let layer =
        |cache: &Cache| StampedeLayer::new(cache, Policy::fresh_for(BRIEF).stale_if_error(HOUR));
    let site = world.site_with(
        |cache| cache.soft_timeout(BRIEF),
        layer,
        |call, _| match call {
            1 => "old".into_response(),
            _ => (axum::Extension(LASTING), "new").into_response(),
        },
    );
    let cold = site.held(4, |index| site.at(index, "/")).await;
    outlast(3 * BRIEF).await;
    site.gate.release(1);
    cold.all_get("old").await;

    outlast(BRIEF).await;
    site.herd(20, "/").all_get("old").await;
    site.gate.reached(2).await;
    site.gate.open();
    until("it is filled", async || site.at(1, "/").await.text() == "new").await;
    assert_eq!(site.gate.calls(), 2);
}

async fn a_soft_timeout_leaves_a_queued_compute_in_place(world: World) {
    let cache = world.cache_with(|cache| cache.max_recomputes(1));
    let blocker = Gate::closed();
    cache.set("key", Policy::fresh_for(BRIEF).stale_if_error(HOUR), 0).await.unwrap();
    let _blocking = count(&cache, "blocker", &blocker);
    blocker.reached(1).await;
    outlast(BRIEF).await;
    assert_eq!(count(&cache.with_soft_timeout(BRIEF).unwrap(), "key", &Gate::default()).await, 0);
    blocker.open();
    until("it is filled", async || cache.get("key").await == Some(1)).await;
}

async fn a_route_or_a_call_has_its_own_timeouts(world: World) {
    let site = world.routed(defaults, |cache, gate| {
        let route = Site::layer(&cache.with_compute_timeout(BRIEF).unwrap());
        Router::new()
            .fallback(async move || gate.pass().await.to_string())
            .layer(route)
            .layer(Site::layer(cache))
    });
    site.gate.close();
    assert_eq!(site.get("/").await.status, 504);

    let cache = &site.caches[0];
    let gate = Gate::closed();
    let _holder = count(cache, "key", &gate);
    gate.reached(1).await;
    let hasty = cache.with_wait(BRIEF).unwrap();
    let refused = hasty.get_or_compute("key", LASTING, async || Ok::<_, ()>(0)).await;
    assert_eq!(refused, Err(ComputeError::Cache(Error::Refused)));
    assert!(matches!(
        cache.with_compute_timeout(secs(0)),
        Err(Error::Invalid { name: "compute_timeout", .. })
    ));
}

async fn a_key_that_is_always_invalidated_is_still_answered(world: World) {
    for key in ["by key", "by tag"] {
        let caches = [(); 4].map(|()| world.cache_with(|cache| cache.near_size(0)));
        let row = Arc::new(AtomicUsize::new(0));
        let invalidated = AtomicUsize::new(0);
        let running = [(); 4].map(|()| Gate::default());
        let ticks = tokio::sync::watch::Sender::new(0);
        // A compute lasts six invalidations, so time here is counted in those and not by a clock.
        let read = async |process: usize| {
            let row = row.clone();
            let gate = running[process].clone();
            let mut tick = ticks.subscribe();
            let compute = async move || {
                let _running = gate.enter().await;
                let version = row.load(SeqCst);
                tick.wait_for(|tick| *tick >= version + 6).await.unwrap();
                Ok::<_, ()>(Computed::new(LASTING, version).tag(key))
            };
            let oldest = invalidated.load(SeqCst);
            let version = caches[process].get_or_compute_with(key, compute).await.unwrap();
            assert!(version >= oldest, "{key}: {version} after {oldest}");
            invalidated.load(SeqCst) - oldest
        };
        let readers = join_all((0..40).map(async |index| {
            ticks.subscribe().wait_for(|tick| *tick >= index).await.unwrap();
            read(index % 4).await
        }));
        let writer = async {
            for version in 1.. {
                row.store(version, SeqCst);
                match key {
                    "by key" => caches[0].invalidate(key).await.unwrap(),
                    _ => caches[0].invalidate_tag(key).await.unwrap(),
                }
                invalidated.store(version, SeqCst);
                ticks.send_replace(version);
                tokio::time::sleep(ms(30)).await;
            }
        };
        let waits = tokio::select! { waits = readers => waits, () = writer => unreachable!() };
        assert!(waits.iter().all(|invalidations| *invalidations <= 4 * 6 + 2), "{key}: {waits:?}");
        assert!(running.iter().all(|gate| gate.peak() <= 2), "{key}");
    }
}

async fn a_head_gets_the_stale_copy_of_a_get(world: World) {
    let layer =
        |cache: &Cache| StampedeLayer::new(cache, Policy::fresh_for(BRIEF).stale_if_error(HOUR));
    let site = world.site_with(defaults, layer, |call, _| {
        http::StatusCode::from_u16(if call == 1 { 200 } else { 503 }).unwrap()
    });
    site.get("/").await;
    outlast(BRIEF).await;
    assert_eq!(site.get("/").method("HEAD").await.status, 200);
}

#[tokio::test]
async fn without_temporary_files_only_a_client_that_stalls_is_cut_off() {
    let gate = Gate::closed();
    let inner = gate.clone();
    let page = async move || {
        (inner.pass().await, Body::from_stream(stream::iter(export().map(io::Result::Ok)))).1
    };
    let upstream = Server::start(Router::new().fallback(page));
    let mut command = example("proxy");
    command.env("TMPDIR", "/no/such/folder");
    let proxy = Proxy::start_with(command, &upstream, "--max-body-time 1s").await;
    let clients = [(); 3].map(|()| tokio::spawn(proxy.client.get("/").stream()));
    until("two wait", async || proxy.metric("stampede_waiters").await == 2).await;
    gate.open();
    let [stalled, first, second] = clients.map(async |client| client.await.unwrap().unwrap());
    let stalled = stalled.await;
    let first = first.await.collect();
    let second = second.await.collect();
    for body in soon(join_all([first, second])).await {
        assert_eq!(body.unwrap().to_bytes().len(), 40 << 20);
    }
    assert!(stalled.collect().await.is_err());
    assert!(proxy.process.output().contains("cut off"));
}
