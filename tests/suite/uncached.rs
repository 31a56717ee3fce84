//! Under `adaptive_recomputes`, the requests that are not cached count too.

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::Path;
use axum::routing::{any, get};
use futures_util::{StreamExt, stream};
use http::HeaderMap;
use tower_stampede::{Cache, CacheBuilder, Computed};

use crate::support::*;

const FIRST_LIMIT: usize = 4;

/// The limit, and what a lane that gets no slot starts anyway while a test runs.
const FEW: usize = FIRST_LIMIT + 8;

crate::on_both_stores!(
    signed_in_reads_queue_and_are_all_served,
    a_read_that_waits_too_long_is_refused_and_a_write_never,
    an_answer_that_cannot_be_shared_counts,
    without_the_switch_they_are_untouched,
    pages_do_not_starve_behind_them,
    uploads_and_bodies_hold_no_slot,
    nested_layers_take_one_slot,
    a_value_in_a_spawned_task_borrows_its_pages_slot,
    a_value_that_is_not_cached_borrows_its_requests_slot,
    a_slow_download_gives_its_slot_back,
);

fn adaptive(cache: CacheBuilder) -> CacheBuilder {
    cache.adaptive_recomputes(true).wait(HOUR)
}

fn signed_in(site: &Site, user: usize) -> Ask {
    site.get(&format!("/account/{user}")).header("cookie", &format!("session={user}"))
}

/// Closes the gate, and returns so many signed-in reads once each runs or queues.
async fn rush(site: &Site, count: usize) -> Herd {
    site.gate.close();
    let herd = Herd::of(count, |user| signed_in(site, user));
    let have_come = async || site.gate.inside() + site.caches[0].stats().queued_now == count;
    until("all have come", have_come).await;
    herd
}

async fn all_succeed(herd: Herd) {
    assert!(herd.replies().await.iter().all(|reply| reply.status == 200));
}

async fn signed_in_reads_queue_and_are_all_served(world: World) {
    let site = world.site_with(adaptive, Site::layer, numbered);
    let herd = rush(&site, 100).await;
    assert!(site.gate.inside() <= FEW, "{}", site.gate.inside());
    site.gate.open();
    all_succeed(herd).await;
    assert_eq!(site.caches[0].stats().bypassed.values().sum::<u64>(), 100);

    let is_shown = async || {
        signed_in(&site, 0).await;
        let usual = site.caches[0].diagnose().await.unwrap().usual_durations;
        usual.keys().any(|route| route.ends_with(" (not cached)"))
    };
    until("the diagnosis shows them", is_shown).await;
}

async fn a_read_that_waits_too_long_is_refused_and_a_write_never(world: World) {
    let site = world.site_with(|cache| adaptive(cache).wait(BRIEF), Site::layer, numbered);
    site.gate.close();
    let reads = Herd::of(40, |user| signed_in(&site, user));
    let have_ended = async || site.gate.inside() + site.caches[0].stats().refused as usize == 40;
    until("the rest are refused", have_ended).await;
    let running = site.gate.inside();
    assert!(running <= FEW, "{running}");

    let writes = Herd::of(40, |user| signed_in(&site, user).method("POST").body("text"));
    site.gate.reached(running + 40).await;
    site.gate.open();
    all_succeed(writes).await;
    let replies = reads.replies().await;
    let refusals: Vec<_> = replies.iter().filter(|reply| reply.status == 503).collect();
    assert_eq!(refusals.len(), 40 - running);
    assert_eq!(refusals[0].header("retry-after"), "1");
}

async fn an_answer_that_cannot_be_shared_counts(world: World) {
    let settings = |cache| adaptive(cache).pass_for(HOUR);
    let site = world.site_with(settings, Site::layer, |_, _| [("cache-control", "no-store")]);
    site.get("/feed").await;
    site.gate.close();
    let herd = Herd::of(100, |_| site.get("/feed"));
    until("most queue", async || site.caches[0].stats().queued_now >= 100 - FEW).await;
    site.gate.open();
    all_succeed(herd).await;
    assert_eq!(site.gate.calls(), 101);
}

async fn without_the_switch_they_are_untouched(world: World) {
    let site = world.site_with(|cache| cache.max_recomputes(1), Site::layer, numbered);
    let _herd = rush(&site, 50).await;
    assert_eq!(site.gate.inside(), 50);
}

async fn pages_do_not_starve_behind_them(world: World) {
    let site = world.routed(adaptive, |cache, gate| {
        let page = async move |headers: HeaderMap| {
            if headers.contains_key("cookie") {
                gate.pass().await;
            }
        };
        Router::new().route("/account/{user}", get(page)).layer(Site::layer(cache))
    });
    let _herd = rush(&site, 100).await;
    assert_eq!(soon(site.get("/account/public")).await.outcome(), "fwd=miss; stored");
}

async fn uploads_and_bodies_hold_no_slot(world: World) {
    let endless = || {
        let start = Ok::<_, std::io::Error>(Bytes::from_static(b"start"));
        Body::from_stream(stream::iter([start]).chain(stream::pending()))
    };
    let site = world.routed(
        |cache| adaptive(cache).wait(BRIEF),
        |cache, gate| {
            let upload = async move |body: Body| {
                gate.pass().await;
                axum::body::to_bytes(body, usize::MAX).await.unwrap_or_default()
            };
            Router::new()
                .route("/upload", any(upload))
                .route("/events", get(async move || endless()))
                .fallback("page")
                .layer(Site::layer(cache))
        },
    );
    let _uploads = Herd::of(20, |_| site.get("/upload").method("PUT").body(endless()));
    site.gate.reached(20).await;
    let mut streams = Vec::new();
    for _ in 0..20 {
        let stream = site.get("/events").header("cookie", "session=1").stream().await.unwrap();
        assert_eq!(stream.status(), 200);
        streams.push(stream);
    }
    assert_eq!(site.get("/page").await.text(), "page");
}

async fn nested_layers_take_one_slot(world: World) {
    let site = world.routed(adaptive, |cache, gate| {
        let account = async move || gate.pass().await.to_string();
        Router::new().fallback(account).layer(Site::layer(cache)).layer(Site::layer(cache))
    });
    site.gate.close();
    let herd = Herd::of(FIRST_LIMIT, |user| signed_in(&site, user));
    site.gate.reached(FIRST_LIMIT).await;
    if let Some(redis) = &world.redis {
        until("the store knows", async || redis.slots_held() == FIRST_LIMIT).await;
    }
    site.gate.open();
    all_succeed(herd).await;
    assert_eq!(site.caches[0].stats().bypassed.values().sum::<u64>(), FIRST_LIMIT as u64);
}

async fn a_value_in_a_spawned_task_borrows_its_pages_slot(world: World) {
    let router = |cache: &Cache, gate: Gate| {
        let values = cache.clone();
        let page = async move |Path(key): Path<String>| {
            gate.pass().await;
            let value = async move {
                values.get_or_compute(&key, LASTING, async || Ok::<_, ()>(7)).await.unwrap()
            };
            tokio::spawn(value).await.unwrap().to_string()
        };
        Router::new().route("/{key}", get(page)).layer(Site::layer(cache))
    };
    let site =
        world.routed(|cache| cache.max_recomputes(4).wait(HOUR).compute_timeout(HOUR), router);
    site.gate.close();
    let herd = Herd::of(4, |key| site.at(key, &format!("/{key}")));
    site.gate.reached(4).await;
    site.gate.open();
    soon(herd.all_get("7")).await;
}

async fn a_value_that_is_not_cached_borrows_its_requests_slot(world: World) {
    let load = async |cache: &Cache| {
        let compute = async || Ok::<_, ()>(Computed::unshared(7));
        cache.get_or_compute_with("balance", compute).await.unwrap().to_string()
    };
    let settings = |cache| adaptive(cache).wait(BRIEF).pass_for(HOUR);
    let site = world.routed(settings, |cache, gate| {
        let values = cache.clone();
        let account = async move || {
            gate.pass().await;
            load(&values).await
        };
        Router::new().fallback(account).layer(Site::layer(cache))
    });
    load(&site.caches[0]).await;
    site.gate.close();
    let herd = Herd::of(FIRST_LIMIT, |user| signed_in(&site, user));
    site.gate.reached(FIRST_LIMIT).await;
    site.gate.open();
    all_succeed(herd).await;
}

async fn a_slow_download_gives_its_slot_back(world: World) {
    let file = async || {
        let chunk = Ok::<_, std::convert::Infallible>(Bytes::from_static(&[0; 64 << 10]));
        Body::from_stream(stream::repeat(chunk))
    };
    let site = world.routed(
        |cache| cache.max_recomputes(1).max_body(1024).wait(HOUR).compute_timeout(HOUR),
        |cache, _| {
            Router::new().route("/file", get(file)).fallback("page").layer(Site::layer(cache))
        },
    );
    let download = site.get("/file").stream().await.unwrap();
    let mut frames = http_body_util::BodyStream::new(download.into_body());
    let read_slowly = async {
        while frames.next().await.is_some() {
            outlast(ms(5)).await;
        }
    };
    tokio::select! {
        () = read_slowly => panic!("the file has no end"),
        page = soon(site.get("/page")) => assert_eq!(page.text(), "page"),
    }
}

#[tokio::test]
async fn signed_in_reads_do_not_wait_for_redis() {
    let world = World::new(true, Default::default()).await;
    let site = world.site_with(adaptive, Site::layer, numbered);
    site.caches[0].store().check().await.unwrap();
    world.redis.as_ref().unwrap().process.freeze();
    for user in 0..20 {
        assert_eq!(signed_in(&site, user).await.status, 200);
    }
    assert_eq!(site.caches[0].stats().redis_errors, 0);
}
