//! Which requests count as the same.

use axum::Router;
use axum::routing::get;
use http::{HeaderName, Version};
use tower_stampede::Cache;

use crate::support::*;

crate::on_both_stores_and_versions!(
    different_targets_never_collide,
    routers_nested_at_two_prefixes_stay_apart,
    forwarded_host_and_proto_select_a_variant,
    ignored_parameters_share_an_entry,
    the_user_can_add_to_the_key_or_decline,
    a_rewritten_target_has_its_own_entry,
);
crate::on_both_stores!(http_versions_and_letter_case_of_the_host_agree);

async fn different_targets_never_collide(world: World) {
    let site = world.site(numbered);
    let long = format!("/{}", "a".repeat(8000));
    let targets = [
        "/a",
        "/A",
        "/a/",
        "//a",
        "/a?",
        "/a?b",
        "/a%3Fb",
        "/a?b=1&c=2",
        "/a?c=2&b=1",
        "/a/b",
        "/a%2Fb",
        "/%7Ba%7D",
        "/}",
        "http://other.example/a",
        "http://shop.example:8080/a",
        "http://shop.exampl/ea",
        &long,
        &format!("{long}b"),
    ];
    for server in 0..2 {
        for (target, call) in targets.iter().zip(1..) {
            assert_eq!(site.at(server, target).await.text(), call.to_string(), "{target}");
        }
    }
}

async fn http_versions_and_letter_case_of_the_host_agree(world: World) {
    let site = world.site(numbered);
    for version in [Version::HTTP_11, Version::HTTP_2] {
        for url in ["http://shop.example/a?b", "http://SHOP.Example/a?b"] {
            assert_eq!(site.servers[0].client(version).get(url).await.text(), "1");
        }
    }
}

async fn routers_nested_at_two_prefixes_stay_apart(world: World) {
    let site = world.routed(defaults, |cache, _| {
        let inner = |text| Router::new().route("/x", get(text)).layer(Site::layer(cache));
        Router::new().nest("/a", inner("a")).nest("/b", inner("b"))
    });
    site.herd(2, "/a/x").all_get("a").await;
    site.herd(2, "/b/x").all_get("b").await;
    assert_eq!(site.get("/a/x").await.outcome(), "hit");
}

async fn forwarded_host_and_proto_select_a_variant(world: World) {
    let site = world.site(numbered);
    site.get("/").await;
    for (name, value, expected) in [
        ("x-forwarded-proto", "http", "2"),
        ("x-forwarded-proto", "https", "3"),
        ("x-forwarded-proto", "HTTPS", "3"),
        ("x-forwarded-host", "a.example", "4"),
        ("x-forwarded-host", "b.example", "5"),
        ("forwarded", "for=192.0.2.1;proto=http", "6"),
        ("forwarded", "for=192.0.2.1;proto=https", "7"),
        ("forwarded", "Proto=\"https\"; for=192.0.2.2", "7"),
        ("forwarded", "proto=https;host=a.example", "8"),
        ("forwarded", "for=192.0.2.3", "1"),
        ("x-forwarded-for", "192.0.2.3", "1"),
        ("x-forwarded-host", ",", "9"),
        ("x-forwarded-host", ",a.example", "10"),
    ] {
        assert_eq!(site.get("/").header(name, value).await.text(), expected, "{name}: {value}");
    }
}

async fn ignored_parameters_share_an_entry(world: World) {
    let layer = |cache: &Cache| Site::layer(cache).ignore_query(["utm_*", "ref"]);
    let site = world.site_with(defaults, layer, numbered);
    for (target, expected) in [
        ("/?id=1", "1"),
        ("/?utm_source=a&id=1&ref", "1"),
        ("/?id=1&referrer=a", "2"),
        ("/?id=1&ref=a;id=2", "3"),
        ("/", "4"),
        ("/?ref=a", "4"),
    ] {
        assert_eq!(site.get(target).await.text(), expected, "{target}");
    }
}

async fn the_user_can_add_to_the_key_or_decline(world: World) {
    let layer = |cache: &Cache| {
        Site::layer(cache)
            .key_header(HeaderName::from_static("x-tenant"))
            .key_with(|request| (!request.headers.contains_key("x-preview")).then_some(""))
    };
    let site = world.site_with(defaults, layer, numbered);
    let holder = site.held(1, |_| site.get("/")).await;
    site.gate.release(2);
    assert_eq!(site.get("/").header("x-preview", "1").await.text(), "2");
    site.gate.open();
    holder.all_get("1").await;
    for (tenant, expected) in [("a", "3"), ("b", "4"), ("", "5"), ("a", "3")] {
        assert_eq!(site.get("/").header("x-tenant", tenant).await.text(), expected);
    }
    assert_eq!(site.get("/").await.text(), "1");
}

async fn a_rewritten_target_has_its_own_entry(world: World) {
    let send_guests_away = async |mut request: axum::extract::Request| {
        if request.headers().contains_key("x-guest") {
            *request.uri_mut() = http::Uri::from_static("/report");
        }
        request
    };
    let site = world.routed(defaults, |cache, _| {
        let inner =
            Router::new().route("/members/report", get("all")).route("/report", get("part"));
        let outer = Router::new().fallback_service(inner.layer(Site::layer(cache)));
        outer.layer(axum::middleware::map_request(send_guests_away))
    });
    assert_eq!(site.get("/members/report").await.text(), "all");
    assert_eq!(site.get("/members/report").header("x-guest", "1").await.text(), "part");
}

#[tokio::test]
async fn a_query_can_be_narrowed_and_sorted() {
    let layer =
        |cache: &tower_stampede::Cache| Site::layer(cache).only_query(["a", "b*"]).sort_query(true);
    let site = World::new(false, Default::default()).await.site_with(defaults, layer, numbered);
    for (query, call) in [
        ("a=1&b2=2", 1),
        ("x=9&b2=2&a=1", 1),
        ("a=1&a=2", 2),
        ("a=2&a=1", 3),
        ("%61=5", 4),
        ("x=1", 5),
        ("y=1", 5),
    ] {
        assert_eq!(site.get(&format!("/?{query}")).await.text(), call.to_string(), "{query}");
    }
    site.get("/?b2=2&z=0&a=1").method("PUT").await;
    assert_eq!(site.get("/?a=1&b2=2").await.text(), "7");
}

#[tokio::test]
async fn query_rules_apply_under_nest_unless_the_query_was_rewritten() {
    let world = World::new(false, http::Version::HTTP_11).await;
    let site = world.routed(defaults, |cache, gate| {
        let layer = Site::layer(cache).ignore_query(["utm_*"]).sort_query(true);
        let routes = axum::Router::new().fallback(async move || gate.pass().await.to_string());
        let routes = routes.layer(layer);
        let rewrite = async |mut request: axum::extract::Request| {
            *request.uri_mut() = format!("{}&rewritten", request.uri()).parse().unwrap();
            request
        };
        let rewritten = routes.clone().layer(axum::middleware::map_request(rewrite));
        axum::Router::new().nest("/api", routes).nest("/old", rewritten)
    });
    for (target, call) in [
        ("/api/p?a=1&b=2", "1"),
        ("/api/p?b=2&utm_source=x&a=1", "1"),
        ("/api/p?a=2&b=2", "2"),
        ("/api/p", "3"),
        ("/api/p?utm_source=x", "3"),
        ("/old/p?utm_source=x", "4"),
        ("/old/p?utm_source=y", "5"),
    ] {
        assert_eq!(site.get(target).await.text(), call, "{target}");
    }
    site.caches[0].invalidate_url("http://shop.example/api/p").await.unwrap();
    assert_eq!(site.get("/api/p?utm_source=x").await.text(), "6");
}
