//! Invalidation over HTTP.

use axum::Extension;
use axum::response::{IntoResponse, Response};
use http::request::Parts;
use http::{HeaderMap, StatusCode};
use tower_stampede::{Cache, Credentials, Error, StampedeLayer, Tags};

use crate::support::*;

crate::on_both_stores!(
    a_url_covers_all_its_variants_users_and_schemes,
    a_url_can_be_marked_stale,
    a_successful_write_invalidates_its_url,
    a_write_invalidates_locations_of_its_own_origin_only,
    invalidation_on_write_can_be_switched_off,
    a_write_invalidates_the_groups_that_it_names,
    a_revalidated_entry_keeps_its_tags,
    a_voided_fill_gives_its_variants_place_back,
);

/// A request's `x-` headers say what to answer.
fn echo(call: usize, request: &Parts) -> Response {
    let asked = |(name, value): (&http::HeaderName, &http::HeaderValue)| {
        Some((name.as_str().strip_prefix("x-")?.parse().ok()?, value.clone()))
    };
    let headers: HeaderMap = request.headers.iter().filter_map(asked).collect();
    let status = headers.get("status").map_or(&b"200"[..], |status| status.as_bytes());
    (StatusCode::from_bytes(status).unwrap(), headers, call.to_string()).into_response()
}

fn site(world: &World, layer: impl Fn(&Cache) -> StampedeLayer) -> Site {
    world.site_with(|cache| cache.near_size(0), layer, echo)
}

async fn is_cached(ask: Ask) -> bool {
    ask.await.outcome() == "hit"
}

async fn a_url_covers_all_its_variants_users_and_schemes(world: World) {
    let site = site(&world, |cache| Site::layer(cache).credentials(Credentials::Separate));
    let all = || {
        [("accept", "a"), ("accept", "b"), ("cookie", "id=1"), ("x-forwarded-proto", "https")].map(
            |(name, value)| site.get("/a?b='c'").header(name, value).header("x-vary", "accept"),
        )
    };
    site.get("/a").await;
    for url in ["https://shop.example/a?b='c'", "HTTP://Shop.Example:80/a?b='c'#top"] {
        for ask in all() {
            ask.await;
        }
        site.caches[1].invalidate_url(url).await.unwrap();
        for ask in all() {
            assert!(!is_cached(ask).await, "{url}");
        }
    }
    assert!(is_cached(site.get("/a")).await);
    let relative = site.caches[0].invalidate_url("/a").await;
    assert!(matches!(relative, Err(Error::Invalid { name: "url", .. })));
}

async fn a_url_can_be_marked_stale(world: World) {
    let site = site(&world, Site::layer);
    site.get("/").await;
    site.caches[1].mark_url_stale("https://shop.example").await.unwrap();
    site.gate.close();
    site.herd(6, "/").all_get("1").await;
    site.gate.open();
    until("it is refreshed", async || site.get("/").await.text() == "2").await;
    assert_eq!(site.gate.calls(), 2);
}

async fn a_successful_write_invalidates_its_url(world: World) {
    let site = site(&world, Site::layer);
    site.get("/a").await;
    for (method, status, invalidates) in [
        ("POST", "200", true),
        ("PUT", "204", true),
        ("PATCH", "303", true),
        ("DELETE", "200", true),
        ("UNKNOWN", "200", true),
        ("POST", "403", false),
        ("POST", "500", false),
        ("OPTIONS", "200", false),
    ] {
        site.at(1, "/a").method(method).header("x-status", status).header("cookie", "a=b").await;
        assert_eq!(!is_cached(site.get("/a")).await, invalidates, "{method} {status}");
    }
}

async fn a_write_invalidates_locations_of_its_own_origin_only(world: World) {
    let site = site(&world, Site::layer);
    for (header, value, target, invalidates) in [
        ("x-location", "/a/7", "/a/7", true),
        ("x-location", "7?b", "/a/7?b", true),
        ("x-content-location", "https://SHOP.example/b", "/b", true),
        ("x-location", "http://other.example/b", "http://other.example/b", false),
        ("x-location", "//shop.example:81/b", "http://shop.example:81/b", false),
    ] {
        site.get(target).await;
        site.at(1, "/a/new").method("POST").header(header, value).await;
        assert_eq!(!is_cached(site.get(target)).await, invalidates, "{value}");
    }
}

async fn invalidation_on_write_can_be_switched_off(world: World) {
    let site = site(&world, |cache| Site::layer(cache).invalidate_on_write(false));
    site.get("/").await;
    site.get("/").method("POST").header("x-location", "/").await;
    assert!(is_cached(site.get("/")).await);
}

async fn a_write_invalidates_the_groups_that_it_names(world: World) {
    let site = site(&world, Site::layer);
    let tagged = |path, groups| site.get(path).header("x-cache-groups", groups);
    tagged("/a", "\"product:7\", \"catalog\"").await;
    tagged("/b", "\"product:8\"").await;
    site.at(1, "/")
        .method("PUT")
        .header("x-cache-group-invalidation", "\"x\" ,\"product:7\"")
        .await;
    assert_eq!((is_cached(site.get("/a")).await, is_cached(site.get("/b")).await), (false, true));

    site.get("/c").header("x-cache-group-invalidation", "\"product:8\"").await;
    assert!(is_cached(site.get("/b")).await, "a GET invalidates nothing");
    assert_eq!(tagged("/d", "\"open").await.outcome(), "fwd=miss; detail=cache-groups");
}

async fn a_revalidated_entry_keeps_its_tags(world: World) {
    let site = world.site(|call, request| match request.headers.contains_key("if-none-match") {
        true => StatusCode::NOT_MODIFIED.into_response(),
        false => {
            (Extension(Tags::new(["row"])), [("etag", "\"1\"")], call.to_string()).into_response()
        }
    });
    site.get("/").await;
    site.caches[0].mark_url_stale("http://shop.example/").await.unwrap();
    until("it is revalidated", async || is_cached(site.get("/")).await).await;
    site.caches[0].invalidate_tag("row").await.unwrap();
    assert_eq!(site.get("/").await.text(), "3");
}

#[tokio::test]
async fn a_writes_response_waits_for_its_invalidation() {
    let redis = Redis::start().await;
    let wire = Wire::to(&redis).await;
    wire.store.check().await.unwrap();
    let layer = Site::layer(&Cache::new(&wire.store, "test").unwrap());
    let server = Server::start(axum::Router::new().fallback("saved").layer(layer));
    let client = server.client(Default::default());

    wire.hold_replies_with(":1");
    let write = client.get("/").method("POST").spawn();
    wire.a_reply_is_held().await;
    client.get("/").method("OPTIONS").await;
    assert!(!write.is_finished());
    wire.release_replies();
    assert_eq!(write.await.unwrap().text(), "saved");
}

async fn a_voided_fill_gives_its_variants_place_back(world: World) {
    let site = world.site_with(|cache| cache.max_variants(2), Site::layer, echo);
    let variant = |accept| site.get("/").header("x-vary", "accept").header("accept", accept);
    variant("a").await;
    let voided = site.held(1, |_| variant("b").header("x-cache-groups", "row")).await;
    site.caches[1].invalidate_tag("row").await.unwrap();
    site.gate.open();
    voided.all_get("2").await;
    assert_eq!(variant("c").await.outcome(), "fwd=miss; stored");
}
