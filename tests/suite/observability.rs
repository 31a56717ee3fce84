//! Statistics, metrics and spans.

use tower::ServiceExt;
use tower_stampede::{Cache, CacheStatus, Policy, StampedeLayer, Store};
use tracing::Instrument;

use crate::support::*;

crate::on_both_stores!(each_request_is_counted_under_one_outcome);

async fn each_request_is_counted_under_one_outcome(world: World) {
    let site = world.site_with(|cache| cache.near_ttl(HOUR).max_waiters(2), Site::layer, numbered);
    site.at(1, "/elsewhere").await;
    site.get("/elsewhere").await;
    let holder = site.held(1, |_| site.get("/")).await;
    let waiters = Herd::of(2, |_| site.get("/"));
    site.waiting(2).await;
    site.get("/").await;
    let busy = site.caches[0].stats();
    assert_eq!((busy.waiters_now, busy.computes_now), (2, 1));
    site.gate.open();
    tokio::join!(holder.replies(), waiters.replies());
    site.get("/").await;
    site.get("/").header("cookie", "a=b").await;
    site.get("/other").method("POST").await;
    site.caches[0].mark_url_stale("http://shop.example/").await.unwrap();
    site.gate.close();
    site.get("/").await;

    let stats = site.caches[0].stats();
    let outcomes =
        [stats.near_hits, stats.hits, stats.stale, stats.collapsed, stats.computed, stats.refused];
    assert_eq!(outcomes, [1, 1, 1, 2, 1, 1]);
    assert_eq!((stats.bypassed["credentials"], stats.bypassed["method"]), (1, 1));
    assert_eq!((stats.computes, stats.waits, stats.waiters_now), (1, 2, 0));
    assert!(!stats.compute_time.is_zero() && !stats.wait_time.is_zero() && !stats.degraded);
}

#[tokio::test]
async fn the_proxy_serves_prometheus_text_without_keys() {
    let upstream = Upstream::start();
    let proxy = Proxy::start(&upstream.server, "").await;
    proxy.client.get("/secret").await;
    proxy.client.get("/secret").header("cookie", "secret=1").await;
    let text = proxy.metrics().await;
    for line in [
        r#"stampede_requests_total{namespace="proxy",outcome="computed"} 1"#,
        r#"stampede_requests_total{namespace="proxy",outcome="bypassed",reason="credentials"} 1"#,
        r#"stampede_compute_seconds_count{namespace="proxy"} 1"#,
        r#"stampede_computes{namespace="proxy"} 0"#,
    ] {
        assert!(text.lines().any(|found| found == line), "{line} in:\n{text}");
    }
    assert!(!text.contains("secret") && !text.contains("shop.example"));
}

#[tokio::test]
async fn a_compute_is_inside_its_request_and_a_refresh_links_to_it() {
    let log = Log::capture();
    let cache = Cache::new(&Store::memory(), "test").unwrap();
    let gate = Gate::default();
    let layer = StampedeLayer::new(&cache, Policy::fresh_for(BRIEF).stale_while_revalidate(HOUR));
    let inner = gate.clone();
    let router = axum::Router::new().fallback(async move || (inner.pass().await, "secret").1);
    let router = router.layer(layer.credentials(tower_stampede::Credentials::Separate));
    for _ in 0..2 {
        let request = http::Request::get("/secret").header("cookie", "secret").body(String::new());
        let asking = async { router.clone().oneshot(request.unwrap()).await };
        asking.instrument(tracing::info_span!("request")).await.unwrap();
        outlast(BRIEF).await;
    }
    gate.reached(2).await;

    let seen = log.lines_with("");
    for expected in
        ["flight in request", "compute in request", "refresh follows request", "compute in refresh"]
    {
        assert!(seen.iter().any(|line| line == expected), "{expected} in {seen:#?}");
    }
    assert!(!seen.concat().contains("secret"));
}

#[test]
fn gauges_are_right_when_the_recorder_comes_late() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (mut redis, url) = runtime.block_on(Outage::redis());
    let gate = Gate::closed();
    Outage::Killed.begin(&mut redis);
    let cache = Cache::new(&Redis::patient_store(&url), "test").unwrap();
    let mut holder = None;
    runtime.block_on(async {
        holder = Some(count(&cache, "key", &gate));
        gate.reached(1).await;
    });

    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let shows = async |line| recorder.handle().render().lines().any(|it| it == line);
    runtime.block_on(async {
        until("the outage shows", async || shows("stampede_degraded 1").await).await;
        gate.open();
        holder.unwrap().await;
        Outage::Killed.end(&mut redis).await;
        until("its end shows", async || shows("stampede_degraded 0").await).await;
    });
    assert!(!recorder.handle().render().contains(" -1"));
}

#[tokio::test]
async fn a_type_that_does_not_read_back_is_named_in_the_log() {
    #[derive(serde::Serialize, serde::Deserialize)]
    struct Lossy {
        #[serde(skip_serializing)]
        _secret: String,
    }
    let log = Log::capture();
    let cache = Cache::new(&Store::memory(), "test").unwrap();
    for key in ["a", "b"] {
        let lossy = async || Ok::<_, ()>(Lossy { _secret: "hunter2".into() });
        assert!(cache.get_or_compute(key, LASTING, lossy).await.is_ok());
    }
    assert!(matches!(&log.lines_with("Lossy")[..], [line] if line.contains("ERROR")));
}

#[tokio::test]
async fn a_layers_name_labels_its_metrics_and_its_status_can_be_typed() {
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let cache = Cache::new(&Store::open("memory://").unwrap(), "test").unwrap();
    let layer = Site::layer(&cache).policy(Policy::fresh_for(secs(100)).jitter(0.0).unwrap());
    let layer = layer.name("reports").status_extension(true).status_ttl(true);
    let router = axum::Router::new().fallback(async || "page").layer(layer);
    for (method, kind, field) in [
        ("GET", CacheStatus::Computed, "stampede; fwd=miss; stored"),
        ("GET", CacheStatus::Hit, "stampede; hit; ttl="),
        ("PUT", CacheStatus::Bypassed, "stampede; fwd=method"),
    ] {
        let request = http::Request::builder().method(method).body(String::new()).unwrap();
        let response = router.clone().oneshot(request).await.unwrap();
        assert_eq!(response.extensions().get(), Some(&kind));
        let rest =
            response.headers()["cache-status"].to_str().unwrap().strip_prefix(field).unwrap();
        assert!(kind != CacheStatus::Hit || (75..=100).contains(&rest.parse::<u8>().unwrap()));
    }
    let text = recorder.handle().render();
    let is_labelled = |line: &str| {
        line.contains(r#"layer="reports""#) && line.contains("near_hit") && line.ends_with(" 1")
    };
    assert!(text.lines().any(is_labelled), "{text}");
    assert_eq!(cache.stats().near_hits, 1);
}
