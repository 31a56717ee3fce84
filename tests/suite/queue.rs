//! The order of the queue for slots, and what an operator sees of it.

use axum::Router;
use axum::routing::get;
use futures_util::future::join_all;
use tower_stampede::{Cache, CacheBuilder, Store};

use crate::support::*;

crate::on_both_stores!(
    the_most_waiters_go_first_and_then_the_newest,
    the_route_with_the_fewest_running_goes_first,
    a_compute_whose_callers_have_gone_is_not_started,
    a_busy_route_does_not_starve_a_quiet_one,
);

fn one_slot(cache: CacheBuilder) -> CacheBuilder {
    cache.max_recomputes(1)
}

/// Asks for the keys one after the other, each once the one before it waits.
async fn queue_up(
    cache: &Cache,
    keys: &[&str],
    gate: &Gate,
) -> Vec<impl Future<Output = usize> + use<>> {
    let mut callers = Vec::new();
    for key in keys {
        let waiting = cache.stats().waiters_now;
        callers.push(count(cache, key, gate));
        until_waiting(std::slice::from_ref(cache), waiting + 1).await;
    }
    callers
}

async fn occupy(cache: &Cache, key: &str) -> (Gate, impl Future + use<>) {
    let gate = Gate::closed();
    let holder = count(cache, key, &gate);
    gate.reached(1).await;
    (gate, holder)
}

async fn the_most_waiters_go_first_and_then_the_newest(world: World) {
    let local_cap = |cache: CacheBuilder| cache.max_local_computes(1);
    let ceiling = |cache| one_slot(cache).adaptive_recomputes(true);
    for (round, cap) in [one_slot, local_cap, ceiling].into_iter().enumerate() {
        let cache = cap(Cache::builder(&world.store(), &round.to_string())).build().unwrap();
        let (occupied, _holder) = occupy(&cache, "occupier").await;
        let keys = ["wanted", "old", "new", "wanted", "newest"];
        let callers = queue_up(&cache, &keys, &Gate::default()).await;
        occupied.open();
        assert_eq!(join_all(callers).await, [1, 4, 3, 1, 2]);
    }
}

async fn the_route_with_the_fewest_running_goes_first(world: World) {
    let cache = world.cache_with(|cache| cache.max_recomputes(2));
    let _search = occupy(&cache, "search:0").await;
    let (occupied, _holder) = occupy(&cache, "other:0").await;
    let callers = queue_up(&cache, &["page:1", "search:1", "search:1"], &Gate::default()).await;
    occupied.open();
    assert_eq!(join_all(callers).await, [1, 2, 2]);
}

async fn a_compute_whose_callers_have_gone_is_not_started(world: World) {
    let cache = world.cache_with(one_slot);
    let gate = Gate::default();
    let (occupied, _holder) = occupy(&cache, "occupier").await;
    let mut callers = queue_up(&cache, &["stays", "leaves"], &gate).await;
    callers.pop();
    until("its ticket is gone", async || cache.stats().queued_now == 1).await;
    occupied.open();
    assert_eq!(join_all(callers).await, [1]);
    assert_eq!(count(&cache, "next", &gate).await, 2);
}

async fn a_busy_route_does_not_starve_a_quiet_one(world: World) {
    let cache = world.cache_with(one_slot);
    let gate = Gate::default();
    let (occupied, _holder) = occupy(&cache, "occupier").await;
    let quiet = queue_up(&cache, &["quiet:1"], &gate).await;
    let _flood: Vec<_> = (0..50).map(|key| count(&cache, &format!("busy:{key}"), &gate)).collect();
    until_waiting(std::slice::from_ref(&cache), 51).await;
    occupied.open();
    assert!(join_all(quiet).await[0] <= 2);
}

#[tokio::test]
async fn a_pages_route_is_its_matched_path_or_else_its_first_segment() {
    let cache = Cache::builder(&Store::memory(), "test").adaptive_recomputes(true).build().unwrap();
    let router = Router::new().route("/shop/{id}", get("page")).fallback("other");
    let server = Server::start(router.layer(Site::layer(&cache)));
    let client = server.client(Default::default());
    let routes = async || {
        for path in ["/shop/", "/search/q?facet="] {
            client.get(&format!("{path}{}", fastrand::u64(..))).await;
        }
        let usual = cache.diagnose().await.unwrap().usual_durations;
        // The name of the other is a digest, since a path may start with a secret.
        usual.len() == 2 && usual.contains_key("/shop/{id}")
    };
    until("both routes have a usual duration", routes).await;
}

#[tokio::test]
async fn the_queue_shows_in_the_statistics_the_metrics_and_the_log() {
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let shows = |line: &str| recorder.handle().render().lines().any(|shown| shown == line);
    let log = Log::capture();
    let cache = one_slot(Cache::builder(&Store::memory(), "test")).build().unwrap();
    let (occupied, _holder) = occupy(&cache, "occupier").await;
    assert_eq!(log.lines_with("queued"), [""; 0]);

    let callers = queue_up(&cache, &["a", "b", "c"], &Gate::default()).await;
    assert_eq!(cache.stats().queued_now, 3);
    assert_eq!(cache.stats().recompute_limit, Some(1));
    assert!(shows(r#"stampede_queued_computes{namespace="test"} 3"#));
    assert!(shows(r#"stampede_recompute_limit{namespace="test"} 1"#));
    outlast(BRIEF).await;
    occupied.open();
    join_all(callers).await;

    let stats = cache.stats();
    assert_eq!((stats.queued_now, stats.queue_waits), (0, 4));
    assert!(stats.queue_time >= 3 * BRIEF);
    assert!(shows(r#"stampede_queue_seconds_count{namespace="test"} 4"#));
    until("the end is logged", async || log.lines_with("no longer queued").len() == 1).await;
    assert_eq!(log.lines_with("limit on computes is reached").len(), 1);
}

#[tokio::test]
async fn many_refusals_make_one_log_line() {
    let log = Log::capture();
    let cache = one_slot(Cache::builder(&Store::memory(), "test")).wait(BRIEF).build().unwrap();
    let _occupied = occupy(&cache, "occupier").await;
    let ask = async |key: u32| {
        cache.get_or_compute(&key.to_string(), LASTING, async || Ok::<_, ()>(1)).await
    };
    assert!(join_all((0..20).map(ask)).await.iter().all(Result::is_err));
    assert_eq!(cache.stats().refused, 20);
    assert_eq!(log.lines_with("was refused").len(), 1);
}
