//! What a `metrics` recorder gets: descriptions, counters from 0, and series that it had dropped.

use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};
use metrics_util::MetricKindMask;
use tower_stampede::{Cache, Store};

use crate::support::*;

const IDLE_TIMEOUT: std::time::Duration = ms(50);
const NEAR_HITS: &str = r#"stampede_requests_total{namespace="test",outcome="near_hit"}"#;
const FAILURES: &str = r#"stampede_failed_computes_total{namespace="test",kind="error"}"#;
const COMPUTES: &str = r#"stampede_computes{namespace="test"}"#;

fn forgetful_recorder() -> PrometheusRecorder {
    PrometheusBuilder::new().idle_timeout(MetricKindMask::ALL, Some(IDLE_TIMEOUT)).build_recorder()
}

fn cache() -> Cache {
    Cache::builder(&Store::memory(), "test").near_ttl(HOUR).build().unwrap()
}

fn value(text: &str, series: &str) -> Option<i64> {
    text.lines().find_map(|line| line.strip_prefix(series)?.trim().parse().ok())
}

async fn until_all_is_dropped(recorder: &PrometheusRecorder) {
    until("all is dropped", async || !recorder.handle().render().contains("stampede")).await;
}

#[tokio::test]
async fn counters_start_at_zero_and_every_metric_is_described() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let cache = cache();
    let text = recorder.handle().render();
    for series in
        [NEAR_HITS, FAILURES, COMPUTES, "stampede_redis_errors_total", "stampede_degraded"]
    {
        assert_eq!(value(&text, series), Some(0), "{series} in {text}");
    }

    count(&cache, "key", &Gate::default()).await;
    let text = recorder.handle().render();
    assert!(text.contains("# HELP stampede_compute_seconds"));
    assert_eq!(text.matches("# HELP").count(), text.matches("# TYPE").count(), "{text}");
}

#[tokio::test]
async fn counters_come_back_after_the_recorder_dropped_them() {
    // The recorder comes after the cache, which the manual allows.
    let cache = cache();
    let recorder = forgetful_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    for _ in 0..2 {
        count(&cache, "key", &Gate::default()).await;
    }
    until_all_is_dropped(&recorder).await;

    count(&cache, "key", &Gate::default()).await;
    let text = recorder.handle().render();
    assert_eq!(value(&text, NEAR_HITS), Some(1), "{text}");
    assert_eq!(value(&text, FAILURES), Some(0), "{text}");
    assert!(text.contains("# HELP stampede_requests_total"));
}

#[tokio::test]
async fn a_gauge_comes_back_with_the_computes_that_began_before_it_was_dropped() {
    let recorder = forgetful_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let cache = cache();
    let gate = Gate::closed();
    let first = count(&cache, "first", &gate);
    gate.reached(1).await;
    until_all_is_dropped(&recorder).await;

    let second = count(&cache, "second", &gate);
    gate.reached(2).await;
    assert_eq!(value(&recorder.handle().render(), COMPUTES), Some(2));
    gate.open();
    tokio::join!(first, second);
    until("both have ended", async || cache.stats().computes_now == 0).await;
    assert_eq!(value(&recorder.handle().render(), COMPUTES), Some(0));
}

#[test]
fn the_manual_names_the_version_of_metrics() {
    let manifest = include_str!("../../Cargo.toml");
    let (_, rest) = manifest.split_once("\nmetrics = { version = \"").unwrap();
    let (version, _) = rest.split_once('"').unwrap();
    assert!(include_str!("../../docs/operations.md").contains(&format!("`metrics` {version}")));
}
