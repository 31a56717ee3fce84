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
    a_write_that_times_out_after_a_hang_up_invalidates_its_url,
    a_write_may_run_to_its_end,
    equal_spellings_are_one_resource_with_separate_entries,
    a_write_wins_against_the_compute_of_another_spelling,
    an_odd_tag_does_not_spoil_the_others,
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
    world.site_with(|cache| cache.near_size(0), |cache| layer(cache).trust_vary(true), echo)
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
        ("POST", "504", true),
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

async fn a_write_that_times_out_after_a_hang_up_invalidates_its_url(world: World) {
    let site = site(&world, |cache| Site::layer(&cache.with_compute_timeout(secs(1)).unwrap()));
    site.get("/").await;
    drop(site.held(1, |_| site.at(1, "/").method("PUT")).await);
    until("the write is dropped", async || site.gate.inside() == 0).await;
    site.gate.open();
    until("it is invalidated", async || site.get("/").await.text() == "3").await;
    assert_eq!(site.caches[1].stats().failed_invalidations, 0);
}

#[tokio::test]
async fn a_write_that_ends_in_an_error_invalidates_its_url() {
    use tower::{Layer, ServiceExt};

    let cache = Cache::new(&tower_stampede::Store::memory(), "test").unwrap();
    let service =
        Site::layer(&cache).layer(tower::service_fn(async |request: http::Request<_>| {
            request
                .method()
                .is_safe()
                .then(|| Response::new(String::new()))
                .ok_or("it may have committed")
        }));
    for (method, computed) in [("GET", 1), ("GET", 1), ("PUT", 1), ("GET", 2)] {
        let request = http::Request::builder().method(method).body(String::new()).unwrap();
        let _ = service.clone().oneshot(request).await;
        assert_eq!(cache.stats().computed, computed);
    }
}

async fn a_write_may_run_to_its_end(world: World) {
    let site = site(&world, |cache| Site::layer(cache).finish_writes(true));
    site.get("/location").await;
    site.get("/tagged").header("x-cache-groups", "row").await;
    let write = || site.at(1, "/").method("PUT").header("x-cache-group-invalidation", "row");
    drop(site.held(1, |_| write().header("x-location", "/location")).await);
    // By the time of this answer, the server has seen the other client hang up.
    assert!(is_cached(site.at(1, "/location")).await);
    site.gate.open();
    for path in ["/location", "/tagged"] {
        until("it is invalidated", async || !is_cached(site.get(path)).await).await;
    }
}

async fn equal_spellings_are_one_resource_with_separate_entries(world: World) {
    let site = world.site(numbered);
    for spellings in [
        ["/caf%C3%A9", "/caf%c3%a9", "/%63af%C3%a9"],
        ["/~a?b=-", "/%7Ea?b=%2d", "/%7ea?%62=-"],
        ["/a/b/", "/a/./b/.", "/../a/c/%2E%2e/b/"],
    ] {
        let others = ["/a%2Fb/", "/a/b", "/~a?b%3D-"];
        for other in others {
            site.get(other).await;
        }
        for (written, by_put) in spellings.into_iter().flat_map(|it| [(it, true), (it, false)]) {
            for spelling in spellings {
                assert!(!is_cached(site.get(spelling)).await, "{spelling} before {written}");
                assert!(is_cached(site.get(spelling)).await, "{spelling}");
            }
            let url = format!("http://shop.example{written}");
            match by_put {
                true => drop(site.get(written).method("PUT").await),
                false => site.caches[0].invalidate_url(&url).await.unwrap(),
            }
        }
        for spelling in spellings {
            site.get(spelling).await;
        }
        site.caches[0]
            .mark_url_stale(&format!("http://shop.example{}", spellings[0]))
            .await
            .unwrap();
        assert_eq!(site.get(spellings[1]).await.outcome(), "hit; detail=stale");
        until("it is refreshed", async || is_cached(site.get(spellings[1])).await).await;
        for other in others {
            assert!(is_cached(site.get(other)).await, "{other}");
        }
    }
}

async fn a_write_wins_against_the_compute_of_another_spelling(world: World) {
    let site = site(&world, Site::layer);
    let holder = site.held(1, |_| site.get("/%7Ea")).await;
    site.caches[1].invalidate_url("http://shop.example/~a").await.unwrap();
    site.gate.open();
    holder.all_get("1").await;
    site.herd(2, "/%7Ea").all_get("2").await;
}

async fn an_odd_tag_does_not_spoil_the_others(world: World) {
    let site = site(&world, Site::layer);
    let tagged = |path, groups| site.get(path).header("x-cache-groups", groups);
    let write = |groups| site.get("/").method("PUT").header("x-cache-group-invalidation", groups);
    let odd = ["\"product:7\", \"tag:café\"", "\"open, product:7", "(a b), \"product:7\";x=1"];
    for groups in odd {
        tagged("/a", "\"product:7\"").await;
        write(groups).await;
        assert!(
            !is_cached(site.get("/a").header("cache-control", "only-if-cached")).await,
            "{groups}"
        );
    }
    assert_eq!(site.caches[0].stats().failed_invalidations, 3);

    tagged("/b", "007, 1.50").await;
    write("7, 1.5").await;
    assert!(is_cached(site.get("/b")).await);
    site.caches[0].invalidate_tag("007").await.unwrap();
    assert!(!is_cached(site.get("/b")).await);
}
