//! A failure shows, also when a stale copy hides it from the caller.

use http::StatusCode;
use tower_stampede::{Cache, ComputeError, Computed, Error, Policy, StampedeLayer};

use crate::support::*;

crate::on_both_stores!(
    a_hidden_failure_is_returned_counted_and_logged,
    a_hidden_status_is_counted_and_logged_once
);

const FORGIVING: Policy = Policy::fresh_for(BRIEF).stale_if_error(HOUR);

async fn a_hidden_failure_is_returned_counted_and_logged(world: World) {
    let log = Log::capture();
    let cache = world.cache();
    for key in ["error", "panic", "timeout"] {
        cache.set(key, FORGIVING, 1).await.unwrap();
    }
    outlast(BRIEF).await;
    type Value = Result<Computed<u8>, &'static str>;
    let failed = cache.get_or_compute_detailed("error", async || Value::Err("down")).await;
    assert_eq!(failed, Ok((1, Some(ComputeError::Own("down")))));
    let panicked = cache.get_or_compute_with("panic", async || -> Value { panic!("a bug") }).await;
    assert_eq!(panicked, Ok(1));
    let hasty = cache.with_compute_timeout(BRIEF).unwrap();
    let late = hasty.get_or_compute_detailed("timeout", std::future::pending::<Value>).await;
    assert_eq!(late, Ok((1, Some(ComputeError::Cache(Error::ComputeTimeout)))));

    for kind in ["error", "panic", "timeout"] {
        assert_eq!(cache.stats().failed_computes[kind], 1);
        assert_eq!(log.lines_with(&format!("kind={kind:?}")).len(), 1, "{kind}");
    }
}

async fn a_hidden_status_is_counted_and_logged_once(world: World) {
    let layer = |cache: &Cache| StampedeLayer::new(cache, FORGIVING).name("reports");
    let site = world.site_with(defaults, layer, |call, _| {
        if call <= 3 { StatusCode::OK } else { StatusCode::BAD_GATEWAY }
    });
    let log = Log::capture();
    for _ in 0..2 {
        for path in ["/a", "/b", "/c"] {
            assert_eq!(site.get(path).await.status, 200);
        }
        outlast(BRIEF).await;
    }
    assert_eq!(site.caches[0].stats().failed_computes["status"], 3);
    assert!(matches!(&log.lines_with("kind=\"status\"")[..], [line] if line.contains("reports")));
}
