//! A rolling deploy: a released crate and today's on one Redis. `run.sh` builds and runs this.

#[path = "tests/support/mod.rs"]
mod support;

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use axum::Router;
use bytes::Bytes;
use futures_util::future::BoxFuture;

use crate::support::*;

/// What all versions can do.
trait Version {
    fn router(&self, handler: Router) -> Router;
    fn value(&self, key: &'static str, gate: &Gate) -> BoxFuture<'static, usize>;
    fn bytes(&self, value: Bytes, gate: &Gate) -> BoxFuture<'_, Bytes>;
    fn waiters(&self) -> usize;
    fn invalidate(&self, how: &'static str) -> BoxFuture<'_, ()>;
    fn try_lock(&self) -> BoxFuture<'_, Option<Box<dyn Send>>>;
}

macro_rules! version {
    ($version:ident, $open:ident) => {
        fn $open(redis: &Redis, near_ttl: Duration) -> $version::Cache {
            let store = $version::Store::builder(&redis.url()).redis_timeout(PATIENCE);
            let cache = $version::Cache::builder(&store.build().unwrap(), "test");
            cache.near_ttl(near_ttl).max_recomputes(1).build().unwrap()
        }

        impl Version for $version::Cache {
            fn router(&self, handler: Router) -> Router {
                handler.layer($version::StampedeLayer::new(self, $version::Policy::fresh_for(HOUR)))
            }

            fn value(&self, key: &'static str, gate: &Gate) -> BoxFuture<'static, usize> {
                let cache = self.clone();
                let gate = gate.clone();
                let policy = $version::Policy::fresh_for(HOUR);
                let compute = async move || {
                    Ok::<_, ()>($version::Computed::new(policy, gate.pass().await).tag("row"))
                };
                let task =
                    tokio::spawn(async move { cache.get_or_compute_with(key, compute).await });
                Box::pin(async { soon(task).await.unwrap().unwrap() })
            }

            fn bytes(&self, value: Bytes, gate: &Gate) -> BoxFuture<'_, Bytes> {
                let gate = gate.clone();
                let compute = async move || {
                    gate.pass().await;
                    Ok::<_, ()>(value)
                };
                let policy = $version::Policy::fresh_for(HOUR);
                Box::pin(
                    async move { self.get_or_compute("bytes", policy, compute).await.unwrap() },
                )
            }

            fn waiters(&self) -> usize {
                self.stats().waiters_now
            }

            fn invalidate(&self, how: &'static str) -> BoxFuture<'_, ()> {
                Box::pin(async move {
                    match how {
                        "key" => self.invalidate("key").await.unwrap(),
                        "stale" => self.mark_stale("key").await.unwrap(),
                        _ => self.invalidate_tag("row").await.unwrap(),
                    }
                })
            }

            fn try_lock(&self) -> BoxFuture<'_, Option<Box<dyn Send>>> {
                Box::pin(async {
                    let guard = $version::Lock::new(self.store(), "room").try_acquire().await;
                    guard.unwrap().map(|guard| Box::new(guard) as _)
                })
            }
        }
    };
}

version!(first_release, open_first);
version!(second_release, open_second);
version!(tower_stampede, open_today);

/// What the second release added.
trait SinceSecond: Version {
    fn clear_all(&self) -> BoxFuture<'_, ()>;
    fn mark_rows_stale(&self) -> BoxFuture<'_, ()>;
    /// Each value is the number of the query that loaded it, and has the tag `row`.
    fn batch(&self, keys: [&'static str; 2], gate: &Gate) -> BoxFuture<'static, [usize; 2]>;
}

macro_rules! since_second {
    ($version:ident) => {
        impl SinceSecond for $version::Cache {
            fn clear_all(&self) -> BoxFuture<'_, ()> {
                Box::pin(async { self.clear().await.unwrap() })
            }

            fn mark_rows_stale(&self) -> BoxFuture<'_, ()> {
                Box::pin(async { self.mark_tag_stale("row").await.unwrap() })
            }

            fn batch(
                &self,
                keys: [&'static str; 2],
                gate: &Gate,
            ) -> BoxFuture<'static, [usize; 2]> {
                let cache = self.clone();
                let gate = gate.clone();
                let policy = $version::Policy::fresh_for(HOUR).stale_while_revalidate(HOUR);
                let load = move |missing: Vec<String>| {
                    let gate = gate.clone();
                    async move {
                        let query = gate.pass().await;
                        let row = |key| (key, $version::Computed::new(policy, query).tag("row"));
                        Ok::<Vec<_>, ()>(missing.into_iter().map(row).collect())
                    }
                };
                let task = tokio::spawn(async move {
                    cache.get_or_compute_many_with(keys.map(String::from), load).await
                });
                Box::pin(async move {
                    let rows: HashMap<_, _> = soon(task).await.unwrap().unwrap();
                    keys.map(|key| rows[key])
                })
            }
        }
    };
}

since_second!(second_release);
since_second!(tower_stampede);

/// Runs `test` with each release and today's crate, in both orders.
async fn both_ways(near_ttl: Duration, test: impl AsyncFn(&dyn Version, &dyn Version)) {
    for old_is_first in [true, false] {
        let redis = Redis::start().await;
        let old = open_first(&redis, near_ttl);
        let new = open_today(&redis, near_ttl);
        until_both_listen(&redis).await;
        if old_is_first { test(&old, &new).await } else { test(&new, &old).await }
    }
    since_second(near_ttl, async |first, second| test(first, second).await).await;
}

/// Like [`both_ways`], but without the first release.
async fn since_second(near_ttl: Duration, test: impl AsyncFn(&dyn SinceSecond, &dyn SinceSecond)) {
    for old_is_first in [true, false] {
        let redis = Redis::start().await;
        let old = open_second(&redis, near_ttl);
        let new = open_today(&redis, near_ttl);
        until_both_listen(&redis).await;
        if old_is_first { test(&old, &new).await } else { test(&new, &old).await }
    }
}

async fn until_both_listen(redis: &Redis) {
    until("both listen", async || redis.subscribers("stampede:1:test:invalidated") == 2).await;
}

#[tokio::test]
async fn each_respects_the_others_leases_slots_and_locks() {
    both_ways(HOUR, async |first, second| {
        let gate = Gate::closed();
        let holder = first.value("key", &gate);
        gate.reached(1).await;
        let (waiter, queued) = (second.value("key", &gate), second.value("other", &gate));
        until("both wait", async || second.waiters() == 2).await;
        let _guard = first.try_lock().await.unwrap();
        assert!(second.try_lock().await.is_none());
        gate.open();
        assert_eq!((holder.await, waiter.await, queued.await, gate.peak()), (1, 1, 2, 1));
    })
    .await;
}

#[tokio::test]
async fn the_adaptive_limit_shares_its_slots_with_a_released_cap() {
    let redis = Redis::start().await;
    let first = open_first(&redis, HOUR);
    let second = open_second(&redis, HOUR);
    let new = tower_stampede::Cache::builder(&redis.store(), "test").adaptive_recomputes(true);
    let new = new.max_recomputes(1).build().unwrap();
    let turns: [[&dyn Version; 2]; 4] =
        [[&first, &new], [&new, &first], [&second, &new], [&new, &second]];
    let keys = [["a", "b"], ["c", "d"], ["e", "f"], ["g", "h"]];
    for ([holding, queueing], [held_key, queued_key]) in turns.into_iter().zip(keys) {
        let gate = Gate::closed();
        let holder = holding.value(held_key, &gate);
        gate.reached(1).await;
        let queued = queueing.value(queued_key, &gate);
        let claims = || redis.ask::<usize>("ZCARD stampede:1:{test}:slots");
        until("it queues", async || claims() == 2).await;
        gate.open();
        assert_eq!((holder.await, queued.await, gate.peak()), (1, 2, 1));
        until("no slot is lost", async || claims() == 0).await;
    }
}

#[tokio::test]
async fn each_sees_the_others_invalidations() {
    for near_ttl in [secs(0), HOUR] {
        both_ways(near_ttl, async |first, second| {
            let gate = Gate::default();
            assert_eq!(second.value("key", &gate).await, 1);
            for (how, next) in [("key", 2), ("tag", 3), ("stale", 4)] {
                first.invalidate(how).await;
                until(how, async || second.value("key", &gate).await == next).await;
            }
        })
        .await;
    }
}

#[tokio::test]
async fn each_reads_and_invalidates_the_others_responses() {
    both_ways(secs(0), async |first, second| {
        let gate = Gate::default();
        let handler = Router::new().fallback(async move || {
            ([("vary", "accept"), ("cache-groups", "\"row\"")], gate.pass().await.to_string())
        });
        let servers = [first, second].map(|version| Server::start(version.router(handler.clone())));
        let [first, second] = servers.each_ref().map(|server| server.client(Default::default()));
        for path in ["/page?id=7", "/caf%c3%a9", "/%7Ea"] {
            let stored = first.get(path).await;
            assert_eq!(second.get(path).await.body, stored.body, "{path}");
            second.get(path).method("PUT").await;
            assert_ne!(first.get(path).await.body, stored.body, "{path}");
        }
    })
    .await;
}

#[tokio::test]
async fn the_first_releases_values_still_decode() {
    let redis = Redis::start().await;
    let old = open_first(&redis, secs(0));
    let new = open_today(&redis, secs(0));
    let value = (7, "seven".to_owned(), IpAddr::from([192, 0, 2, 1]));
    let policy = first_release::Policy::fresh_for(HOUR);
    old.set("serde", policy, value.clone()).await.unwrap();
    old.set("raw", policy, Bytes::from("raw")).await.unwrap();
    assert_eq!(
        (new.get("serde").await, new.get("raw").await),
        (Some(value), Some(Bytes::from("raw")))
    );

    new.set("plain", LASTING, (7, "seven")).await.unwrap();
    assert_eq!(old.get("plain").await, Some((7, "seven".to_owned())));
}

#[tokio::test]
async fn readable_values_of_the_second_release_and_of_today_decode_in_both() {
    let redis = Redis::start().await;
    let old = open_second(&redis, secs(0));
    let new = open_today(&redis, secs(0));
    let value = (7, "seven".to_owned(), IpAddr::from([192, 0, 2, 1]));
    old.set("old", second_release::Policy::fresh_for(HOUR), value.clone()).await.unwrap();
    let entry: Vec<u8> = redis.ask(&format!("GET {}", redis.keys("*:entry:*")[0]));
    assert!(String::from_utf8_lossy(&entry).contains("msgpack-readable"));
    new.set("new", LASTING, value.clone()).await.unwrap();
    assert_eq!(new.get("old").await, Some(value.clone()));
    assert_eq!(old.get("new").await, Some(value));
}

#[tokio::test]
async fn each_reads_the_others_large_entries() {
    // One piece, and two. With more, the second release's own upload fails now and then.
    for len in [100 << 10, 500 << 10] {
        both_ways(secs(0), async |first, second| {
            let gate = Gate::default();
            let value: Bytes = (0..len).map(|index| (index % 251) as u8).collect();
            first.bytes(value.clone(), &gate).await;
            assert!(second.bytes(Bytes::new(), &gate).await == value);
            assert_eq!(gate.calls(), 1);
        })
        .await;
    }
}

#[tokio::test]
async fn each_sees_the_others_clear_and_shares_what_is_stored_after_it() {
    for near_ttl in [secs(0), HOUR] {
        since_second(near_ttl, async |first, second| {
            let gate = Gate::default();
            assert_eq!(second.value("key", &gate).await, 1);
            for (key, call) in [("after one", 3), ("after two", 5)] {
                first.clear_all().await;
                until("it is cleared", async || second.value("key", &gate).await == call - 1).await;
                assert_eq!(first.value("key", &gate).await, call - 1);
                assert_eq!(first.value(key, &gate).await, call);
                assert_eq!(second.value(key, &gate).await, call);
            }
        })
        .await;
    }
}

#[tokio::test]
async fn each_refreshes_what_the_other_has_marked_stale_by_its_tag() {
    for near_ttl in [secs(0), HOUR] {
        since_second(near_ttl, async |first, second| {
            let gate = Gate::default();
            assert_eq!(first.batch(["a", "b"], &gate).await, [1, 1]);
            assert_eq!(second.batch(["a", "b"], &gate).await, [1, 1]);
            gate.close();
            first.mark_rows_stale().await;
            until("a refresh begins", async || {
                assert_eq!(second.batch(["a", "b"], &gate).await, [1, 1]);
                gate.calls() > 1
            })
            .await;
            gate.open();
            for version in [second, first] {
                until("both are new", async || {
                    !version.batch(["a", "b"], &gate).await.contains(&1)
                })
                .await;
            }
        })
        .await;
    }
}

#[tokio::test]
async fn a_batch_waits_for_the_keys_that_the_others_batch_holds() {
    since_second(HOUR, async |first, second| {
        let gate = Gate::closed();
        let holder = first.batch(["a", "b"], &gate);
        gate.reached(1).await;
        let waiter = second.batch(["b", "c"], &gate);
        until("it waits", async || second.waiters() > 0).await;
        gate.open();
        assert_eq!((holder.await, waiter.await, gate.peak()), ([1, 1], [1, 2], 1));
    })
    .await;
}

fn tracking(redis: &Redis) -> tower_stampede::Cache {
    let cache = tower_stampede::Cache::builder(&redis.store(), "test");
    cache.near_ttl(HOUR).track_dependencies(true).build().unwrap()
}

#[tokio::test]
async fn a_released_purge_reaches_what_was_built_from_its_key_and_catch_up_sees_it() {
    let redis = Redis::start().await;
    let new = tracking(&redis);
    let gate = Gate::default();
    let outer = async || {
        let inner = new.clone();
        let gate = gate.clone();
        let compute = async move || Ok::<_, ()>(count_tagged_inline(&inner, gate).await);
        new.get_or_compute("outer", LASTING, compute).await.unwrap()
    };
    // Like the tool, these have no near cache.
    let first = open_first(&redis, secs(0));
    let second = open_second(&redis, secs(0));
    for old in [&first as &dyn Version, &second] {
        for how in ["key", "tag"] {
            let before = outer().await;
            old.invalidate(how).await;
            new.catch_up().await.unwrap();
            assert_eq!(outer().await, before + 1, "{how}");
        }
    }
    // They would not check its dependencies.
    assert_eq!(first.get::<usize>("outer").await, None);
    assert_eq!(second.get::<usize>("outer").await, None);
    assert_eq!(second.get("key").await, Some(gate.calls()));
}

/// Reads `key` in the caller's own task, so that a compute around it sees the read.
async fn count_tagged_inline(cache: &tower_stampede::Cache, gate: Gate) -> usize {
    let compute = async move || {
        Ok::<_, ()>(tower_stampede::Computed::new(LASTING, gate.pass().await).tag("row"))
    };
    cache.get_or_compute_with("key", compute).await.unwrap()
}

#[tokio::test]
async fn a_released_process_on_a_cluster_ends_the_proof_and_each_hears_the_other() {
    let cluster = Cluster::start().await;
    let url = cluster.url();
    let new = tower_stampede::Cache::new(&tower_stampede::Store::open(&url).unwrap(), "test");
    let new = new.unwrap();
    let gate = Gate::default();
    new.value("key", &gate).await;
    until("the proof holds", async || new.stats().has_proof).await;
    let old = second_release::Cache::new(&second_release::Store::open(&url).unwrap(), "test");
    let old = old.unwrap();
    assert_eq!(old.value("key", &gate).await, 1);
    until("the proof ends", async || !new.stats().has_proof).await;
    for how in ["key", "tag"] {
        for [writer, reader] in [[&old as &dyn Version, &new], [&new, &old]] {
            let before = gate.calls();
            until("it has a copy", async || reader.value("key", &gate).await == before).await;
            writer.invalidate(how).await;
            until(how, async || reader.value("key", &gate).await == before + 1).await;
        }
    }
}

#[tokio::test]
async fn the_waiters_of_a_voided_compute_get_a_later_value_from_either_version() {
    both_ways(HOUR, async |first, second| {
        let gate = Gate::closed();
        let holder = first.value("key", &gate);
        gate.reached(1).await;
        let waiter = second.value("key", &gate);
        until("it waits", async || second.waiters() == 1).await;
        first.invalidate("tag").await;
        gate.open();
        assert_eq!((holder.await, waiter.await), (1, 2));
    })
    .await;
}
