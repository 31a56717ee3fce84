//! Each caller gets what it would get with `enabled(false)`.

use std::convert::Infallible;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use http::request::Parts;
use http::{StatusCode, Version};
use http_body_util::BodyExt;
use tower_stampede::{Cache, Policy, Store};

use super::{open, shadow};
use crate::support::*;
use crate::verified_hits::reader::*;

crate::on_both_stores_and_versions!(every_response_is_that_of_a_disabled_cache);
crate::on_both_stores!(
    a_failure_is_not_hidden_by_a_stale_copy,
    a_run_sees_the_task_locals_of_its_caller,
    analytics_cookies_are_removed,
);

fn origin(call: usize, request: &Parts) -> Response {
    let text = format!("call {call}");
    let ready = |text| Body::from_stream(stream::iter([Ok::<_, Infallible>(text)]));
    let mut response = match request.uri.path() {
        _ if request.headers.contains_key("if-none-match") => {
            StatusCode::NOT_MODIFIED.into_response()
        }
        _ if request.headers.contains_key("range") => {
            (StatusCode::PARTIAL_CONTENT, text).into_response()
        }
        "/tagged" => {
            ([("etag", "\"1\""), ("cache-groups", "\"row\""), ("age", "3")], text).into_response()
        }
        "/private" => {
            ([("cache-control", "private"), ("set-cookie", "id=1")], text).into_response()
        }
        "/vary" => ([("vary", "accept-language")], text).into_response(),
        "/error" => (StatusCode::BAD_GATEWAY, text).into_response(),
        "/missing" => (StatusCode::NOT_FOUND, text).into_response(),
        "/empty" => StatusCode::NO_CONTENT.into_response(),
        "/stream" => ready(text).into_response(),
        "/large" => text.repeat(100_000).into_response(),
        _ => text.into_response(),
    };
    let seen: Vec<_> = request.headers.keys().map(|name| name.as_str()).collect();
    let seen = format!("{} {seen:?}", request.method);
    response.headers_mut().insert("x-seen", seen.parse().unwrap());
    response
}

async fn every_response_is_that_of_a_disabled_cache(world: World) {
    let shadowed = world.site_with(|it| shadow(it).max_body(100_000), Site::layer, origin);
    let disabled = world.site_with(|it| it.enabled(false), Site::layer, origin);
    let asks: [fn(Ask) -> Ask; 7] = [
        |ask| ask.header("if-none-match", "\"1\""),
        |ask| ask.header("range", "bytes=0-1"),
        |ask| ask.method("HEAD"),
        |ask| ask.header("cache-control", "only-if-cached"),
        |ask| ask.header("cache-control", "no-store"),
        |ask| ask.header("grpc-timeout", "5S"),
        |ask| ask,
    ];
    let paths = "/ /tagged /private /vary /error /missing /empty /stream /large";
    for path in paths.split(' ') {
        // Each is asked before and after the entry is there.
        for ask in asks.iter().chain(&asks) {
            let mut replies = [ask(shadowed.get(path)).await, ask(disabled.get(path)).await];
            for reply in &mut replies {
                reply.headers.remove("cache-status");
                reply.headers.remove("date");
            }
            let [got, wanted] = replies;
            assert_eq!((got.status, &got.headers), (wanted.status, &wanted.headers), "{path}");
            assert!(got.body == wanted.body, "{path}");
        }
    }
    assert_eq!(shadowed.gate.calls(), disabled.gate.calls());
    assert!(super::hits(&shadowed.caches[0]) > 0);
}

async fn a_failure_is_not_hidden_by_a_stale_copy(world: World) {
    for way in WAYS {
        let mut reader = Reader::new(&open(&world, shadow), way);
        reader.policy = Policy::fresh_for(BRIEF).stale_if_error(HOUR);
        reader.read().await;
        outlast(BRIEF).await;
        // The later runs come during the back-off.
        for _ in 0..2 {
            reader.write(Answer::Error);
            assert_eq!(reader.try_read("key").await, None, "{way:?}");
            reader.write(Answer::Panic);
            assert!(reader.spawn("key").await.unwrap_err().is_panic());
            assert!(reader.spawn("cold").await.unwrap_err().is_panic());
        }
        assert_eq!(reader.gate.calls(), 7);
    }
}

tokio::task_local!(static USER: usize);

async fn a_run_sees_the_task_locals_of_its_caller(world: World) {
    let cache = open(&world, shadow);
    let user = async || Ok::<_, ()>(USER.get());
    let users = async |keys: Vec<String>| Ok::<_, ()>(keys.into_iter().zip([USER.get(); 2]));
    let layer = Site::layer(&cache);
    let router = axum::Router::new().fallback(async || USER.get().to_string()).layer(layer);
    for id in 0..3 {
        let ask = async {
            assert_eq!(cache.get_or_compute("key", LASTING, user).await.unwrap(), id);
            let values = cache.get_or_compute_many(["a", "b"], LASTING, users).await.unwrap();
            assert_eq!((values["a"], values["b"]), (id, id));
            let request = http::Request::get("http://shop.example/").body(Body::empty()).unwrap();
            let page = tower::ServiceExt::oneshot(router.clone(), request).await.unwrap();
            assert_eq!(page.collect().await.unwrap().to_bytes(), id.to_string());
        };
        USER.scope(id, ask).await;
    }
    assert_eq!(super::hits(&cache), 8);
}

async fn analytics_cookies_are_removed(world: World) {
    let site = world.site_with(shadow, Site::layer, |_, request| header_of(request, "cookie"));
    for visitor in 0..3 {
        assert_eq!(site.get("/").in_chrome(visitor).await.text(), "");
    }
    assert_eq!(site.get("/").header("cookie", "id=1").await.text(), "id=1");
}

#[tokio::test(start_paused = true)]
async fn a_run_may_take_longer_than_compute_timeout() {
    for way in WAYS {
        let settings = shadow(Cache::builder(&Store::memory(), "test")).compute_timeout(secs(1));
        let reader = Reader::new(&settings.build().unwrap(), way);
        reader.read().await;
        reader.gate.close();
        let callers = [reader.spawn("key"), reader.spawn("cold")];
        outlast(secs(60)).await;
        reader.gate.open();
        for caller in callers {
            assert_eq!(caller.await.unwrap().unwrap(), "old", "{way:?}");
        }
    }
}

#[tokio::test]
async fn a_slow_stream_reaches_its_caller_piece_by_piece_and_ends_with_it() {
    let world = World::new(true, Version::HTTP_2).await;
    let pieces = Gate::closed();
    let gate = pieces.clone();
    let settings = |it| shadow(it).max_body_time(BRIEF).compute_timeout(BRIEF);
    // `store_if` would withhold the body with the cache on.
    let layer = |cache: &Cache| Site::layer(cache).store_if(|_, _, _| true);
    let site = world.site_with(settings, layer, move |_, _| {
        let next = async |gate: Gate| Ok::<_, Infallible>(gate.pass().await.to_string());
        Body::from_stream(stream::repeat(gate.clone()).then(next))
    });
    let mut body = site.get("/").stream().await.unwrap().into_body();
    for piece in 1..4 {
        pieces.release(piece);
        let frame = soon(body.frame()).await.unwrap().unwrap();
        assert_eq!(frame.into_data().unwrap(), piece.to_string());
        outlast(2 * BRIEF).await;
    }
    drop(body);
    until("the origin's body is dropped", async || pieces.inside() == 0).await;
}
