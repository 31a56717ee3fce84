//! Finding out why a page misses.

use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::routing::get;
use futures_util::{StreamExt, stream};
use http::StatusCode;
use http_body_util::BodyExt;
use metrics_exporter_prometheus::PrometheusBuilder;
use tower::ServiceExt;
use tower_stampede::{Cache, Policy, Store};

use crate::cli::stampede;
use crate::support::*;

async fn fetch(router: &Router, path: &str) -> http::HeaderMap {
    let request = Request::get(path).body(Body::empty()).unwrap();
    let (head, body) = router.clone().oneshot(request).await.unwrap().into_parts();
    let _ = body.collect().await;
    head.headers
}

/// The reasons that have been counted.
fn unstored(cache: &Cache) -> Vec<(&'static str, u64)> {
    cache.stats().unstored_computes.into_iter().filter(|(_, count)| *count > 0).collect()
}

/// A body of unknown length, which begins after its head has left.
fn late(frames: Vec<Result<Vec<u8>, &'static str>>) -> Body {
    Body::from_stream(stream::iter(frames).then(async |frame| {
        tokio::time::sleep(ms(1)).await;
        frame
    }))
}

#[tokio::test(start_paused = true)]
async fn each_reason_is_counted_and_is_logged_once_for_each_route() {
    let log = Log::capture();
    let reasons = [
        "private",
        "set-cookie",
        "status",
        "no-lifetime",
        "stream",
        "broken",
        "rejected",
        "timeout",
        "voided",
        "token",
    ];
    for reason in reasons {
        let cache = Cache::builder(&Store::memory(), "test").max_body(100).build().unwrap();
        let layer = Site::layer(&cache);
        let own_cache = cache.clone();
        let route = match reason {
            "private" => get([("cache-control", "private")]),
            "set-cookie" => get([("set-cookie", "a=1")]),
            "status" => get(StatusCode::NOT_MODIFIED),
            "no-lifetime" => get(StatusCode::FOUND),
            "stream" => get(async || late(vec![Ok(vec![0; 60]); 2])),
            "broken" => get(async || late(vec![Err("reset")])),
            "rejected" => get(async || late(vec![Ok(b"error".into())])),
            "timeout" => get(std::future::pending::<()>),
            "voided" => get(async move || own_cache.clear().await.unwrap()),
            _ => get([("x-csrf-token", "1")]),
        };
        let layer = if reason == "rejected" { layer.store_if(|_, _, _| false) } else { layer };
        let router = Router::new().route("/a/{id}", route.clone()).route("/b", route).layer(layer);
        for path in ["/a/secret1", "/a/secret2", "/b"] {
            fetch(&router, path).await;
        }
        outlast(BRIEF).await;
        assert_eq!(unstored(&cache), [(reason, 3)]);
        let lines = log.lines_with(&format!("reason={reason:?}"));
        assert!(
            matches!(&lines[..], [a, b] if a.contains("/a/{id}") && b.contains("/b")),
            "{lines:?}"
        );
    }
    assert_eq!(log.lines_with("secret"), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn values_and_inner_layers_count_under_their_names() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let store = Store::memory();
    let process = || {
        let cache = Cache::new(&store, "test").unwrap();
        let inner = Site::layer(&cache).name("reports");
        let router = Router::new()
            .route("/report", get("report").layer(inner.clone()))
            .route("/private", get([("cache-control", "private")]).layer(inner))
            .route("/other", get("other"));
        (router.layer(Site::layer(&cache).name("site")), cache)
    };
    let (first, cache) = process();
    let (second, _) = process();
    for (router, path) in [
        (&first, "/report"),
        (&first, "/report"),
        (&second, "/report"),
        (&first, "/other"),
        (&first, "/private"),
    ] {
        assert!(!fetch(router, path).await.contains_key("stampede-layer"));
    }
    for (key, policy) in [("a", LASTING), ("a", LASTING), ("b", Policy::fresh_for(Duration::ZERO))]
    {
        cache
            .with_name("prices")
            .get_or_compute(key, policy, async || anyhow::Ok(1))
            .await
            .unwrap();
    }

    let text = recorder.handle().render();
    let counted = text.lines().filter(|line| line.contains("_total{") && !line.ends_with(" 0"));
    let mut counted: Vec<_> =
        counted.map(|line| line.split_once("layer=").unwrap().1.replace('"', "")).collect();
    counted.sort();
    let expected = [
        "prices,outcome=computed} 2",
        "prices,outcome=near_hit} 1",
        "prices,reason=no-lifetime} 1",
        "reports,outcome=computed} 2",
        "reports,outcome=hit} 1",
        "reports,outcome=near_hit} 1",
        "reports,reason=private} 1",
        "site,outcome=computed} 1",
    ];
    assert_eq!(counted, expected);
    assert_eq!(cache.stats().computed, 5);
}

#[tokio::test]
async fn a_key_that_a_batch_did_not_ask_for_is_logged() {
    let log = Log::capture();
    let cache = Cache::new(&Store::memory(), "test").unwrap();
    for _ in 0..2 {
        let load = async |_| anyhow::Ok([("secret".to_owned(), 1)]);
        assert!(cache.get_or_compute_many(["price:1"], LASTING, load).await.unwrap().is_empty());
    }
    assert!(matches!(&log.lines_with("was not given")[..], [line] if line.contains("price")));
    assert_eq!(log.lines_with("secret"), [""; 0]);
}

#[tokio::test]
async fn the_tool_warns_of_a_namespace_without_keys() {
    let redis = Redis::start().await;
    let fill = async |namespace| {
        let cache = Cache::new(&redis.store(), namespace).unwrap();
        count(&cache, "key", &Gate::default()).await;
    };
    assert!(stampede(&redis.url(), "check").await.1.contains("has no keys; nor has any other"));
    fill("tests").await;
    fill("test:eu").await;
    // The first purge leaves records behind, which must not hide the mistake from the next.
    for command in ["clear", "invalidate --tag a --key b", "clear", "check"] {
        let (code, text) = stampede(&redis.url(), command).await;
        assert!(
            code == 0 && text.contains("test has no keys; these have: test:eu, tests"),
            "{text}"
        );
    }
    fill("test").await;
    assert!(!stampede(&redis.url(), "clear").await.1.contains("warning"));
}
