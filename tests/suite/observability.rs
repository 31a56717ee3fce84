//! Statistics, metrics and spans.

use std::sync::Arc;

use parking_lot::Mutex;
use tower::ServiceExt;
use tower_stampede::{Cache, Policy, StampedeLayer, Store};
use tracing::span::{Attributes, Id};
use tracing::{Instrument, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;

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

/// Writes down each span with its ancestors and fields, and each link.
#[derive(Clone, Default)]
struct Spans(Arc<Mutex<Vec<String>>>);

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Spans {
    fn on_new_span(&self, span: &Attributes, id: &Id, context: Context<S>) {
        let path: Vec<_> = context.span_scope(id).unwrap().map(|span| span.name()).collect();
        self.0.lock().extend([path.join(" in "), format!("{span:?}")]);
    }

    fn on_follows_from(&self, id: &Id, cause: &Id, context: Context<S>) {
        let [span, cause] = [id, cause].map(|id| context.span(id).unwrap().name());
        self.0.lock().push(format!("{span} follows {cause}"));
    }
}

#[tokio::test]
async fn a_compute_is_inside_its_request_and_a_refresh_links_to_it() {
    // The subscriber is global, since other tests' threads would switch a local one's spans off.
    let spans = Spans::default();
    let ours = tracing_subscriber::filter::filter_fn(|span| !span.target().starts_with('h'));
    let thread = std::thread::current().id();
    let here = tracing_subscriber::filter::dynamic_filter_fn(move |_, _| {
        std::thread::current().id() == thread
    });
    let subscriber =
        tracing_subscriber::registry().with(spans.clone().with_filter(here).with_filter(ours));
    tracing::subscriber::set_global_default(subscriber).unwrap();

    let (cache, gate) = (Cache::new(&Store::memory(), "test").unwrap(), Gate::default());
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

    let seen = spans.0.lock();
    for expected in
        ["flight in request", "compute in request", "refresh follows request", "compute in refresh"]
    {
        assert!(seen.iter().any(|line| line == expected), "{expected} in {seen:#?}");
    }
    assert!(!seen.concat().contains("secret"));
}
