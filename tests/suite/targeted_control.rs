//! A targeted field (RFC 9213) in place of `Cache-Control` and `Expires`.

use axum::Router;
use axum::response::AppendHeaders;
use http::HeaderName;
use tower_stampede::{Cache, Policy, StampedeLayer};

use crate::support::*;

const FIELD: &str = "cdn-cache-control";

fn layer(cache: &Cache) -> StampedeLayer {
    let layer = StampedeLayer::new(cache, Policy::fresh_for(secs(500)).jitter(0.0).unwrap());
    layer.cache_control_header(HeaderName::from_static(FIELD)).status_ttl(true)
}

/// Returns the lifetime to the nearest 100 s, or why the response is not stored.
async fn treatment(headers: Vec<(&'static str, &'static str)>) -> String {
    let world = World::new(false, Default::default()).await;
    let sent = headers.clone();
    let site = world.site_with(defaults, layer, move |_, _| AppendHeaders(sent.clone()));
    let first = site.get("/").await;
    if let Some((_, why)) = first.outcome().split_once("detail=") {
        return why.to_owned();
    }
    let hit = site.get("/").await;
    for (name, value) in headers.into_iter().filter(|(name, _)| *name != "age") {
        assert!(hit.headers.get_all(name).iter().any(|line| line == value), "{name} was changed");
    }
    let ttl: u32 = hit.outcome().strip_prefix("hit; ttl=").unwrap().parse().unwrap();
    ttl.next_multiple_of(100).to_string()
}

#[tokio::test]
async fn a_valid_field_decides_and_any_other_is_ignored() {
    for (lines, expected) in [
        (&["max-age=3600"][..], "3600"),
        (&["max-age=3600;note=1, unknown=(a b)"], "3600"),
        (&["max-age=100", "max-age=3600"], "3600"),
        (&["max-age=100, s-maxage=3600"], "3600"),
        (&["none"], "500"),
        (&["must-revalidate, max-age=1.5"], "500"),
        (&["no-store=?0, max-age=3600"], "3600"),
        (&["max-age=3600", "no-store"], "no-store"),
        (&["private, max-age=\"x\""], "private"),
        (&["private=\"x-own\""], "private"),
        (&["no-cache"], "stale"),
        (&["max-age=0"], "stale"),
        (&[], "200"),
        (&[""], "200"),
        (&["max-age=3600,"], "200"),
        (&["max-age =3600"], "200"),
        (&["Max-Age=3600"], "200"),
        (&["max-age=\"3600\""], "200"),
        (&["max-age=3600.0"], "200"),
        (&["max-age=-1"], "200"),
    ] {
        let mut headers = vec![("cache-control", "max-age=200")];
        headers.extend(lines.iter().map(|line| (FIELD, *line)));
        assert_eq!(treatment(headers).await, expected, "{lines:?}");
    }
}

#[tokio::test]
async fn the_field_replaces_cache_control_and_expires_and_nothing_else() {
    for (field, other, expected) in [
        ("max-age=3600", ("cache-control", "no-cache"), "3600"),
        ("max-age=3600", ("cache-control", "private, no-store"), "3600"),
        ("content=\"ESI/1.0\"", ("cache-control", "private"), "private"),
        ("public, stale-if-error=60", ("cache-control", "no-store"), "no-store"),
        ("public", ("expires", "0"), "500"),
        ("", ("expires", "0"), "stale"),
        ("max-age=3600", ("age", "600"), "3000"),
        ("max-age=3600", ("set-cookie", "a=1"), "set-cookie"),
        ("max-age=3600", ("vary", "*"), "vary"),
    ] {
        assert_eq!(treatment(vec![(FIELD, field), other]).await, expected, "{other:?}");
    }
}

#[tokio::test]
async fn an_inner_layers_field_counts_and_credentials_still_bypass() {
    let world = World::new(false, Default::default()).await;
    let site = world.routed(defaults, |cache, gate| {
        let answer = async move |uri: http::Uri| {
            let [ours, theirs] = match uri.path() {
                "/kept" => ["max-age=60", "no-cache"],
                _ => ["no-store", "max-age=60"],
            };
            ([(FIELD, ours), ("cache-control", theirs)], gate.pass().await.to_string())
        };
        Router::new().fallback(answer).layer(layer(cache)).layer(Site::layer(cache))
    });
    for (path, call) in [("/kept", "1"), ("/kept", "1"), ("/other", "2"), ("/other", "3")] {
        assert_eq!(site.get(path).await.text(), call);
    }
    assert_eq!(site.get("/kept").header("cookie", "id=1").await.text(), "4");
    let beyond = site.get("/kept").header("range", "bytes=9-").await;
    assert_eq!((beyond.status, beyond.header(FIELD)), (416, ""));
}
