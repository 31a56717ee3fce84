//! The kinds of request and response whose hits are checked.

use std::convert::Infallible;

use axum::Router;
use axum::body::Body;
use axum::extract::Extension;
use futures_util::{StreamExt, stream};
use http::Version;
use tokio::time::sleep;

use super::checking;
use super::reader::*;
use crate::support::*;

async fn world() -> World {
    World::new(true, Version::HTTP_11).await
}

/// The first call answers `old`.
fn row(call: usize) -> &'static str {
    if call == 1 { "old" } else { "new" }
}

async fn is_healed(site: &Site, ask: impl Fn() -> Ask) {
    assert_eq!(ask().await.text(), "old");
    until_verified(&site.caches[0], "outdated", async || drop(ask().await)).await;
    assert_eq!(ask().await.text(), "new");
}

#[tokio::test]
async fn a_conditional_or_range_hit_is_checked_with_the_whole_page() {
    let world = world().await;
    let site = world.site_with(checking, Site::layer, |_, request| {
        (
            [("etag", "\"1\"")],
            header_of(request, "if-none-match") + &header_of(request, "range") + "page",
        )
    });
    site.get("/").await;
    for (name, value, status) in [("if-none-match", "\"1\"", 304), ("range", "bytes=1-2", 206)] {
        for _ in 0..3 {
            let ask = async || assert_eq!(site.get("/").header(name, value).await.status, status);
            until_verified(&site.caches[0], "same", ask).await;
        }
    }
    assert_eq!(alarms(&site.caches[0]), 0);
}

#[tokio::test]
async fn a_head_request_is_not_run_in_place_of_a_get() {
    let world = world().await;
    let site = world.site_with(checking, Site::layer, |_, request| {
        assert_eq!(request.method, "GET");
        "page"
    });
    site.get("/").await;
    for index in 0..20 {
        assert_eq!(site.at(index, "/").method("HEAD").await.status, 200);
    }
    assert_eq!(site.gate.calls(), 1);
}

#[tokio::test]
async fn a_streamed_body_is_compared_whole() {
    let world = world().await;
    let site = world.site_with(checking, Site::layer, |call, _| {
        Body::from_stream(stream::iter(row(call).chars()).then(async |letter| {
            sleep(ms(2)).await;
            Ok::<_, Infallible>(letter.to_string())
        }))
    });
    is_healed(&site, || site.get("/")).await;
    until_verified(&site.caches[0], "same", async || drop(site.get("/").await)).await;
}

#[tokio::test]
async fn a_check_drops_a_body_that_never_ends() {
    let world = world().await;
    let bodies = Gate::closed();
    let endless = bodies.clone();
    let settings = |it| checking(it).max_body_time(ms(100));
    let site = world.site_with(settings, Site::layer, move |call, _| {
        let endless = endless.clone();
        let never = async move { Ok::<_, Infallible>(endless.pass().await.to_string()) };
        if call == 1 { Body::from("page") } else { Body::from_stream(stream::once(never)) }
    });
    until("the key is checked again", async || {
        assert_eq!(site.get("/").await.text(), "page");
        bodies.calls() >= 2
    })
    .await;
    until("the bodies are dropped", async || bodies.inside() == 0).await;
    assert_eq!(alarms(&site.caches[0]), 0);
}

#[tokio::test]
async fn the_inner_of_two_layers_checks_its_hits() {
    let world = world().await;
    let site = world.routed(checking, |cache, gate| {
        let handler = async move || row(gate.pass().await);
        Router::new().fallback(handler).layer(Site::layer(cache)).layer(Site::layer(cache))
    });
    is_healed(&site, || site.get("/")).await;
}

#[tokio::test]
async fn a_read_with_a_body_is_checked_with_that_body() {
    let world = world().await;
    let site = world.routed(checking, |cache, gate| {
        let handler = async move |body: String| {
            let call = gate.pass().await;
            if body == "tea" { row(call) } else { "no query" }
        };
        Router::new().fallback(handler).layer(Site::layer(cache).body_reads(|_| true))
    });
    let search = || site.get("/search").method("POST").body("tea");
    is_healed(&site, search).await;
    until_verified(&site.caches[0], "same", async || drop(search().await)).await;
}

#[tokio::test]
async fn each_users_entry_is_checked_as_that_user() {
    let world = world().await;
    let site = world.routed(checking, |cache, _| {
        Router::new()
            .fallback(async |Extension(user): Extension<User>| user.0)
            .layer(Site::layer(cache).per_user(|user: &User| user.0.clone()))
            .layer(axum::middleware::map_request(sign_in))
    });
    for name in ["ann", "bob", "ann", "bob"] {
        let ask = async || assert_eq!(site.get("/").header("x-name", name).await.text(), name);
        until_verified(&site.caches[0], "same", ask).await;
    }
    assert_eq!(alarms(&site.caches[0]), 0);
}
