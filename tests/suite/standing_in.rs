//! An inner layer stores what the layer around it computes but does not store.

use axum::Router;
use axum::middleware::{map_request, map_response};
use axum::response::Response;
use http::{HeaderName, HeaderValue, StatusCode};
use tower_stampede::{Cache, StampedeLayer};

use crate::support::*;

crate::on_both_stores!(
    hit_for_pass_outside_leaves_the_inner_layer_on,
    a_herd_that_a_middleware_turns_down_shares_the_inner_entry,
    users_stay_apart,
    the_outer_limits_on_storing_still_hold,
    the_outer_query_rules_still_name_the_resource,
);

async fn add_cookie(mut response: Response) -> Response {
    response.headers_mut().insert("set-cookie", HeaderValue::from_static("visit=1"));
    response
}

/// The layer `outer`, a middleware that adds `Set-Cookie`, and a plain layer.
fn site(world: &World, outer: impl Fn(&Cache) -> StampedeLayer) -> Site {
    world.routed(defaults, |cache, gate| {
        Router::new()
            .fallback(async move || ([("x-own", "1")], gate.pass().await.to_string()))
            .layer(Site::layer(cache))
            .layer(map_response(add_cookie))
            .layer(outer(cache))
            .layer(map_request(sign_in))
    })
}

async fn hit_for_pass_outside_leaves_the_inner_layer_on(world: World) {
    let site = site(&world, Site::layer);
    let herd = site.held(20, |index| site.at(index, "/")).await;
    site.gate.open();
    herd.replies().await;
    for index in 0..20 {
        let reply = site.at(index, "/").await;
        assert_eq!((reply.text(), reply.header("set-cookie")), ("2", "visit=1"));
    }
    assert_eq!(site.gate.calls(), 2);
}

async fn a_herd_that_a_middleware_turns_down_shares_the_inner_entry(world: World) {
    let site = world.routed(defaults, |cache, gate| {
        Router::new()
            .fallback(async move || gate.pass().await.to_string())
            .layer(Site::layer(cache))
            .layer(map_response(async |response: Response| (StatusCode::CONFLICT, response)))
            .layer(Site::layer(cache))
    });
    let herd = site.held(20, |_| site.get("/")).await;
    site.gate.open();
    herd.replies().await;
    // Two holders of the outer layer, and then one for all the rest.
    assert_eq!(site.gate.calls(), 3);
}

async fn users_stay_apart(world: World) {
    let site = site(&world, |cache| Site::layer(cache).per_user(|user: &User| user.0.clone()));
    for (name, stored) in [("ann", "2"), ("bob", "4")] {
        site.get("/").header("x-name", name).await;
        for _ in 0..3 {
            assert_eq!(site.get("/").header("x-name", name).await.text(), stored);
        }
    }
    assert_eq!(site.get("/").await.text(), "5");
}

async fn the_outer_limits_on_storing_still_hold(world: World) {
    let site = site(&world, |cache| {
        let layer = Site::layer(cache).omit_header(HeaderName::from_static("x-own"));
        layer.store_if(|_, body, _| body != b"2")
    });
    for (text, own) in [("1", "1"), ("2", "1"), ("3", "1"), ("3", "")] {
        let reply = site.get("/").await;
        assert_eq!((reply.text(), reply.header("x-own")), (text, own));
    }
}

async fn the_outer_query_rules_still_name_the_resource(world: World) {
    let site = site(&world, |cache| Site::layer(cache).ignore_query(["utm"]));
    for text in ["1", "2", "2"] {
        assert_eq!(site.get("/?utm=a").await.text(), text);
    }
    site.caches[0].invalidate_url("http://shop.example/").await.unwrap();
    for _ in 0..3 {
        assert_ne!(site.get("/?utm=a").await.text(), "2");
    }
}
