//! The `ETag`s that the layer generates.

use axum::Router;
use axum::body::Body;
use futures_util::{StreamExt, stream};
use http::StatusCode;
use tower_http::compression::CompressionLayer;
use tower_stampede::{Cache, Policy, StampedeLayer};

use crate::support::*;

crate::on_both_stores!(
    every_process_and_every_recompute_gives_the_same_one,
    the_body_the_variant_and_the_encoding_count,
    only_a_stored_200_without_one_gets_one,
    a_streaming_response_goes_without_and_its_hits_do_not,
    the_origin_never_sees_it_and_no_layer_keeps_an_entry_for_it,
    an_inner_layer_generates_it_for_the_outer_one,
);

fn layer(cache: &Cache) -> StampedeLayer {
    Site::layer(cache).generate_etags(true)
}

async fn every_process_and_every_recompute_gives_the_same_one(world: World) {
    let site = world.site_with(defaults, layer, |_, _| "a teapot");
    let first = site.get("/").await;
    let etag = first.header("etag");
    assert!(etag.starts_with('"'), "{first:?}");
    for index in 0..2 {
        let hit = site.at(index, "/").await;
        assert_eq!((hit.header("etag"), hit.header("stampede-digest")), (etag, ""));
        assert_eq!(site.at(index, "/").header("if-none-match", etag).await.status, 304);
        let part = |held| site.at(index, "/").header("range", "bytes=2-4").header("if-range", held);
        assert_eq!((part(etag).await.text(), part("\"old\"").await.text()), ("tea", "a teapot"));
    }
    site.caches[1].clear().await.unwrap();
    let recomputed = site.at(1, "/").header("if-none-match", etag).await;
    assert_eq!((recomputed.status, recomputed.header("etag"), site.gate.calls()), (304, etag, 2));
}

async fn the_body_the_variant_and_the_encoding_count(world: World) {
    let site = world.site_with(defaults, layer, |call, _| {
        let encoding = if call == 3 { "br" } else { "gzip" };
        ([("vary", "x-kind"), ("content-encoding", encoding)], if call == 2 { "b" } else { "a" })
    });
    let mut etags = std::collections::HashSet::new();
    for kind in ["1", "1", "1", "2"] {
        site.caches[0].clear().await.unwrap();
        assert!(etags.insert(site.get("/").header("x-kind", kind).await.header("etag").to_owned()));
    }
}

async fn only_a_stored_200_without_one_gets_one(world: World) {
    let site = world.site_with(defaults, layer, |_, request| match request.uri.path() {
        "/own" => (StatusCode::OK, [("etag", "\"own\"")]),
        "/private" => (StatusCode::OK, [("cache-control", "private")]),
        _ => (StatusCode::NOT_FOUND, [("stampede-digest", "\"forged\"")]),
    });
    for (path, etag) in [("/own", "\"own\""), ("/private", ""), ("/missing", "")].repeat(2) {
        assert_eq!(site.get(path).await.header("etag"), etag, "{path}");
    }
    let site = world.site_with(defaults, layer, |_, _| "text");
    assert_eq!(site.get("/head").method("HEAD").await.header("etag"), "");
    assert_eq!(world.site(|_, _| "text").get("/off").await.header("etag"), "");
}

async fn a_streaming_response_goes_without_and_its_hits_do_not(world: World) {
    let rest = Gate::closed();
    let site = world.site_with(defaults, layer, {
        let rest = rest.clone();
        move |_, _| {
            let rest = rest.clone();
            let late = stream::once(async move { rest.pass().await.to_string() });
            Body::from_stream(stream::iter(["row ".to_owned()]).chain(late).map(anyhow::Ok))
        }
    });
    let streaming = site.get("/").stream().await.unwrap();
    assert!(!streaming.headers().contains_key("etag"));
    rest.open();
    let hit = site.at(1, "/").await;
    assert_eq!((hit.text(), hit.headers.contains_key("etag")), ("row 1", true));
}

async fn the_origin_never_sees_it_and_no_layer_keeps_an_entry_for_it(world: World) {
    for is_nested in [false, true] {
        let site = world.routed(defaults, |cache, gate| {
            let answer = async move |request: http::HeaderMap| {
                gate.pass().await;
                assert!(!request.contains_key("if-none-match"));
                "a teapot, of which the name is long enough to compress"
            };
            let brief = |cache| {
                StampedeLayer::new(cache, Policy::fresh_for(BRIEF).stale_if_error(secs(60)))
            };
            let routes = Router::new().fallback(answer).layer(brief(cache).generate_etags(true));
            if !is_nested {
                return routes;
            }
            let outer = Cache::new(cache.store(), "outer").unwrap();
            routes.layer(CompressionLayer::new()).layer(brief(&outer))
        });
        let path = format!("/{is_nested}");
        let get = || site.get(&path).header("accept-encoding", "gzip");
        get().await;
        let etag = get().await.header("etag").to_owned();
        outlast(2 * BRIEF).await;
        assert!(get().await.outcome().starts_with("fwd=stale; stored"));
        assert_eq!(get().header("if-none-match", &etag).await.status, 304);

        let storing = Cache::new(&world.store(), "test").unwrap();
        let found = storing.inspect_url(&format!("http://shop.example{path}")).await.unwrap();
        assert!(
            !found.is_empty() && found.iter().all(|entry| entry.kept_for < secs(100)),
            "{found:?}"
        );
    }
}

async fn an_inner_layer_generates_it_for_the_outer_one(world: World) {
    let site = world.routed(defaults, |cache, _| {
        Router::new().fallback("text").layer(Site::layer(cache)).layer(layer(cache))
    });
    let first = site.get("/").await;
    assert_eq!(site.at(1, "/").header("if-none-match", first.header("etag")).await.status, 304);
}

#[tokio::test]
async fn compression_outside_gives_both_encodings_one_etag_which_still_gives_304() {
    let world = World::new(false, Default::default()).await;
    let site = world.routed(defaults, |cache, _| {
        Router::new()
            .fallback("tea ".repeat(100))
            .layer(layer(cache))
            .layer(CompressionLayer::new())
    });
    let get = || site.get("/").header("accept-encoding", "gzip");
    let first = get().await;
    assert_eq!(first.header("content-encoding"), "gzip");
    assert_eq!(first.header("etag"), site.get("/").await.header("etag"));
    let weakened = format!("W/{}", first.header("etag"));
    assert_eq!(get().header("if-none-match", &weakened).await.status, 304);
    assert_eq!(get().header("if-none-match", first.header("etag")).await.status, 304);
}

#[tokio::test]
async fn the_proxy_has_flags_for_etags_and_a_targeted_field() {
    let page = ([("cache-control", "no-store"), ("cdn-cache-control", "max-age=60")], "text");
    let upstream = Server::start(Router::new().fallback(page));
    let proxy = Proxy::start(&upstream, "--etags --control-header CDN-Cache-Control").await;
    proxy.client.get("/").await;
    until("it is a hit", async || proxy.client.get("/").await.outcome() == "hit").await;
    let hit = proxy.client.get("/").await;
    assert_eq!(proxy.client.get("/").header("if-none-match", hit.header("etag")).await.status, 304);
}
