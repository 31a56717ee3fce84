//! `get_or_compute`, `get` and `set`.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tower_stampede::{Cache, ComputeError, Computed, Error, Policy};

use crate::support::*;

crate::on_both_stores!(
    a_herd_shares_one_compute,
    serde_values_and_bytes_come_back_as_they_were,
    the_holder_gets_its_own_error_and_the_waiters_a_variant,
    a_panic_reaches_only_its_own_caller,
    a_timeout_reaches_holder_and_waiters,
    a_stale_value_is_served_while_one_refresh_runs,
    a_stale_value_stands_in_for_an_error,
    the_compute_may_decline_storing,
    a_value_too_large_to_store_still_reaches_its_caller,
    get_neither_computes_nor_waits,
    set_voids_a_compute_in_flight,
    a_value_of_an_older_shape_is_one_recompute,
    a_value_that_never_decodes_is_no_loop,
    nested_calls_work_and_a_cycle_is_an_error,
    a_cycle_across_processes_ends_with_the_leases_freed,
    keys_are_only_text,
    types_with_a_readable_form_come_back_inside_tagged_enums_and_flatten,
    a_caller_that_runs_its_own_has_the_same_bounds,
);

type Failure = ComputeError<&'static str>;

async fn ready<T>(cache: &Cache, key: &str, value: T) -> T
where
    T: Serialize + serde::de::DeserializeOwned + Send + 'static,
{
    cache.get_or_compute(key, LASTING, async || Ok::<_, String>(value)).await.unwrap()
}

async fn a_herd_shares_one_compute(world: World) {
    let caches = [world.cache(), world.cache()];
    let gate = Gate::closed();
    let herd: Vec<_> = (0..40).map(|index| count(&caches[index % 2], "key", &gate)).collect();
    until_waiting(&caches, 39).await;
    gate.open();
    for caller in herd {
        assert_eq!(caller.await, 1);
    }
}

async fn serde_values_and_bytes_come_back_as_they_were(world: World) {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    #[serde(tag = "kind")]
    enum Shape {
        Dot,
        Line {
            #[serde(default, skip_serializing_if = "Option::is_none")]
            label: Option<String>,
            points: BTreeMap<String, f64>,
        },
    }
    let writer = world.cache();
    let reader = world.cache();
    let points = [("far".to_owned(), f64::INFINITY)].into();
    let shapes = vec![Shape::Dot, Shape::Line { label: None, points }];
    assert_eq!(reader.get("shapes").await, None::<Vec<Shape>>);
    assert_eq!(ready(&writer, "shapes", shapes.clone()).await, shapes);
    assert_eq!(reader.get("shapes").await, Some(shapes));

    ready(&writer, "none", None::<u8>).await;
    assert_eq!(reader.get("none").await, Some(None::<u8>));

    let raw: Bytes = (0..=255).collect();
    ready(&writer, "raw", raw.clone()).await;
    assert_eq!(reader.get("raw").await, Some(raw));
}

/// Holds `end` behind a gate with a waiter on each cache, and gives the holder's and their results.
async fn herd_ending_in(
    caches: [Cache; 2],
    end: fn() -> Option<Result<usize, &'static str>>,
) -> (Result<Result<usize, Failure>, tokio::task::JoinError>, Vec<Result<usize, Failure>>) {
    let gate = Gate::closed();
    let ask = |cache: &Cache| {
        let cache = cache.clone();
        let gate = gate.clone();
        let compute = async move || {
            gate.pass().await;
            match end() {
                Some(result) => result,
                None => std::future::pending().await,
            }
        };
        tokio::spawn(async move { cache.get_or_compute("key", LASTING, compute).await })
    };
    let holder = ask(&caches[0]);
    gate.reached(1).await;
    let waiters = caches.each_ref().map(ask);
    until_waiting(&caches, 2).await;
    gate.open();
    let waiters = futures_util::future::try_join_all(waiters).await.unwrap();
    assert_eq!(ready(&caches[1], "key", 7).await, 7, "the next caller may try");
    (holder.await, waiters)
}

async fn the_holder_gets_its_own_error_and_the_waiters_a_variant(world: World) {
    let (holder, waiters) =
        herd_ending_in([world.cache(), world.cache()], || Some(Err("mine"))).await;
    assert_eq!(holder.unwrap(), Err(ComputeError::Own("mine")));
    assert_eq!(waiters, vec![Err(ComputeError::Cache(Error::HolderFailed)); 2]);
}

async fn a_panic_reaches_only_its_own_caller(world: World) {
    let (holder, waiters) = herd_ending_in([world.cache(), world.cache()], || panic!("mine")).await;
    assert_eq!(holder.unwrap_err().into_panic().downcast_ref(), Some(&"mine"));
    assert_eq!(waiters, vec![Err(ComputeError::Cache(Error::HolderFailed)); 2]);
}

async fn a_timeout_reaches_holder_and_waiters(world: World) {
    let caches = [(); 2].map(|()| world.cache_with(|cache| cache.compute_timeout(secs(2))));
    let (holder, mut all) = herd_ending_in(caches, || None).await;
    all.push(holder.unwrap());
    assert_eq!(all, vec![Err(ComputeError::Cache(Error::ComputeTimeout)); 3]);
}

async fn a_stale_value_is_served_while_one_refresh_runs(world: World) {
    let caches = [world.cache(), world.cache()];
    let gate = Gate::closed();
    let policy = Policy::fresh_for(BRIEF).stale_while_revalidate(HOUR);
    caches[0].set("key", policy, 0).await.unwrap();
    outlast(BRIEF).await;
    for index in 0..20 {
        assert_eq!(count(&caches[index % 2], "key", &gate).await, 0);
    }
    gate.open();
    for cache in &caches {
        until("it is refreshed", async || count(cache, "key", &gate).await == 1).await;
    }
    assert_eq!(gate.calls(), 1);
}

async fn a_stale_value_stands_in_for_an_error(world: World) {
    let cache = world.cache();
    cache.set("key", Policy::fresh_for(BRIEF).stale_if_error(HOUR), 1).await.unwrap();
    outlast(BRIEF).await;
    assert_eq!(cache.get("key").await, None::<u8>);
    assert_eq!(cache.get_or_compute("key", LASTING, async || Err("down")).await, Ok(1));
}

async fn the_compute_may_decline_storing(world: World) {
    let cache = world.cache();
    for own in 0..3 {
        let compute = async move || Ok::<_, String>(Computed::unshared(own));
        assert_eq!(cache.get_or_compute_with("key", compute).await, Ok(own));
    }
    assert_eq!(cache.get("key").await, None::<u8>);
}

async fn a_value_too_large_to_store_still_reaches_its_caller(world: World) {
    let cache = world.cache_with(|cache| cache.max_body(10));
    let large = "x".repeat(11);
    assert_eq!(ready(&cache, "key", large.clone()).await, large);
    assert_eq!(cache.get("key").await, None::<String>);

    cache.set("key", LASTING, "small").await.unwrap();
    let error = cache.set("key", LASTING, large).await.unwrap_err();
    assert!(error.to_string().contains("max_body"), "{error}");
    assert_eq!(cache.get("key").await, None::<String>);
}

async fn get_neither_computes_nor_waits(world: World) {
    let cache = world.cache();
    let gate = Gate::closed();
    let _holder = count(&cache, "key", &gate);
    gate.reached(1).await;
    assert_eq!(cache.get("key").await, None::<usize>);
}

async fn set_voids_a_compute_in_flight(world: World) {
    let caches = [world.cache(), world.cache()];
    let gate = Gate::closed();
    let holder = count(&caches[0], "key", &gate);
    gate.reached(1).await;
    caches[1].set("key", LASTING, 99).await.unwrap();
    gate.open();
    assert_eq!(holder.await, 1);
    for cache in &caches {
        assert_eq!(count(cache, "key", &gate).await, 99);
    }
}

async fn a_value_of_an_older_shape_is_one_recompute(world: World) {
    let caches = [world.cache(), world.cache()];
    let gate = Gate::closed();
    caches[0].set("key", LASTING, "once it was text").await.unwrap();
    let herd: Vec<_> = (0..10).map(|index| count(&caches[index % 2], "key", &gate)).collect();
    until_waiting(&caches, 9).await;
    gate.open();
    for caller in herd {
        assert_eq!(caller.await, 1);
    }
    assert_eq!(world.cache().get("key").await, Some(1));
}

async fn a_value_that_never_decodes_is_no_loop(world: World) {
    #[derive(Serialize, Deserialize)]
    struct Lossy {
        #[serde(skip_serializing)]
        own: usize,
    }
    let cache = world.cache();
    let herd =
        (0..10).map(async |own| assert_eq!(ready(&cache, "key", Lossy { own }).await.own, own));
    futures_util::future::join_all(herd).await;
    assert_eq!(cache.stats().unreadable_values, 10);
    cache.set("set", LASTING, Lossy { own: 1 }).await.unwrap();
    assert!(cache.get::<Lossy>("set").await.is_none());
    assert_eq!(cache.stats().unreadable_values, 11);
}

async fn types_with_a_readable_form_come_back_inside_tagged_enums_and_flatten(world: World) {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    #[serde(tag = "type")]
    enum Event {
        Login { ip: std::net::IpAddr },
    }
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Row {
        peer: std::net::SocketAddr,
        #[serde(flatten)]
        event: Event,
    }
    let event = Event::Login { ip: [192, 0, 2, 1].into() };
    let row = Row { peer: ([192, 0, 2, 2], 80).into(), event: event.clone() };
    let writer = world.cache();
    let reader = world.cache();
    ready(&writer, "event", event.clone()).await;
    writer.set("row", LASTING, row.clone()).await.unwrap();
    assert_eq!((reader.get("event").await, reader.get("row").await), (Some(event), Some(row)));
}

/// Asks for `outer`, whose compute asks for `inner`.
async fn nested(
    cache: Cache,
    outer: &str,
    inner: &'static str,
    gate: Gate,
) -> Result<u8, ComputeError<Failure>> {
    let same = cache.clone();
    let compute = async move || {
        gate.pass().await;
        same.get_or_compute(inner, LASTING, async || Ok(7)).await
    };
    cache.get_or_compute(outer, LASTING, compute).await
}

async fn nested_calls_work_and_a_cycle_is_an_error(world: World) {
    let cache = world.cache_with(|cache| cache.wait(HOUR).compute_timeout(HOUR));
    assert_eq!(nested(cache.clone(), "a", "b", Gate::default()).await, Ok(7));
    assert_eq!(cache.get("b").await, Some(7));
    let cycle = nested(cache, "c", "c", Gate::default()).await;
    assert_eq!(cycle, Err(ComputeError::Own(ComputeError::Cache(Error::Cycle))));
}

async fn a_cycle_across_processes_ends_with_the_leases_freed(world: World) {
    let settings = |cache: tower_stampede::CacheBuilder| cache.wait(ms(500)).lease(HOUR);
    let gate = Gate::closed();
    let both = [("a", "b"), ("b", "a")].map(|(outer, inner)| {
        tokio::spawn(nested(world.cache_with(settings), outer, inner, gate.clone()))
    });
    gate.reached(2).await;
    gate.open();
    let results = futures_util::future::try_join_all(both).await.unwrap();
    assert!(results.contains(&Err(ComputeError::Own(ComputeError::Cache(Error::Refused)))));
    for key in ["a", "b"] {
        assert_eq!(ready(&world.cache(), key, 7).await, 7);
    }
}

async fn keys_are_only_text(world: World) {
    let cache = world.cache();
    let long = "k".repeat(1 << 20);
    let keys = ["", "}", "{a}", "a\r\nFLUSHALL", "'); return 1 --", "\0", "ключ", &long];
    for (index, key) in keys.into_iter().enumerate() {
        assert_eq!(ready(&cache, key, index).await, index);
    }
    let other_namespace = Cache::new(&world.store(), "other").unwrap();
    assert_eq!(other_namespace.get("").await, None::<usize>);
    assert!(world.redis.iter().flat_map(|redis| redis.keys("*")).all(|key| key.len() < 128));
}

async fn a_caller_that_runs_its_own_has_the_same_bounds(world: World) {
    let cache = world.cache_with(|cache| cache.compute_timeout(secs(1)).pass_for(HOUR));
    cache.get_or_compute_with("key", async || Ok::<_, ()>(Computed::unshared(1))).await.unwrap();
    let hung = cache.get_or_compute("key", LASTING, std::future::pending::<Result<u8, ()>>).await;
    assert_eq!(hung, Err(ComputeError::Cache(Error::ComputeTimeout)));
    let cycle = nested(cache, "key", "key", Gate::default()).await;
    assert_eq!(cycle, Err(ComputeError::Own(ComputeError::Cache(Error::Cycle))));
}

#[test]
fn flatten_keeps_the_sources_of_either_error() {
    let own = anyhow::Error::new(std::io::Error::other("root")).context("loading");
    assert_eq!(format!("{:#}", ComputeError::Own(own).flatten()), "loading: root");
    assert!(ComputeError::<anyhow::Error>::Cache(Error::Refused).flatten().is::<Error>());
}

#[tokio::test]
async fn a_shared_value_is_decoded_once_for_each_copy() {
    let redis = Redis::start().await;
    let cache = tower_stampede::Cache::new(&redis.store(), "test").unwrap();
    let rows = async |row: u8| {
        let compute = async move || Ok::<_, ()>(Computed::new(LASTING, vec![row; 100]));
        cache.get_or_compute_arc("rows", compute).await.unwrap()
    };
    rows(1).await;
    assert!(std::sync::Arc::ptr_eq(&rows(2).await, &rows(3).await));
    cache.invalidate("rows").await.unwrap();
    assert_eq!((rows(4).await[0], rows(5).await[0]), (4, 4));
}
