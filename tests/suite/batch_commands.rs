//! The keys of a batch succeed or fail one by one in Redis.

use std::collections::HashMap;
use std::ops::Range;

use bytes::Bytes;
use tokio_util::task::AbortOnDropHandle;
use tower_stampede::{Cache, CacheBuilder, Computed, Store};

use crate::support::*;

/// Each byte of a value is the number of the query that loaded it.
#[derive(Clone, Default)]
struct Table {
    gate: Gate,
    is_tagged: bool,
    /// The length of each value beyond its first byte, by the key's number.
    padding: Option<fn(usize) -> usize>,
}

impl Table {
    /// Starts at once.
    fn batch(
        &self,
        cache: &Cache,
        keys: Range<usize>,
    ) -> impl Future<Output = HashMap<String, Bytes>> + use<> {
        let table = self.clone();
        let load = move |keys: Vec<String>| {
            let table = table.clone();
            async move {
                let query = table.gate.pass().await;
                Ok::<Vec<_>, ()>(keys.into_iter().map(|key| table.row(key, query)).collect())
            }
        };
        let cache = cache.clone();
        let keys = keys.map(|key| key.to_string());
        let task = tokio::spawn(async move { cache.get_or_compute_many_with(keys, load).await });
        let task = AbortOnDropHandle::new(task);
        async { soon(task).await.unwrap().unwrap() }
    }

    fn row(&self, key: String, query: usize) -> (String, Computed<Bytes>) {
        let padding = self.padding.map_or(0, |padding| padding(key.parse().unwrap()));
        let value = Computed::new(LASTING, Bytes::from(vec![query as u8; 1 + padding]));
        let value = if self.is_tagged { value.tag(&key).tag("table") } else { value };
        (key, value)
    }
}

/// Without heartbeats and renewals, which depend on the time that a test takes.
fn quiet(store: &Store) -> CacheBuilder {
    Cache::builder(store, "test").near_ttl(secs(0)).lease(HOUR)
}

/// Returns a cache whose scripts are loaded.
async fn warmed(cache: CacheBuilder, table: &Table) -> Cache {
    let cache = cache.build().unwrap();
    table.batch(&cache, 9000..9002).await;
    cache
}

#[tokio::test]
async fn the_large_values_of_a_batch_arrive_whole() {
    let redis = Redis::start().await;
    let padding =
        |key| [(16 << 10) - 200, 16 << 10, 100 << 10, 1 << 20].get(key).map_or(0, |len| *len);
    let table = Table { is_tagged: true, padding: Some(padding), ..Table::default() };
    let written = table.batch(&quiet(&redis.store()).build().unwrap(), 0..40).await;

    let reader = quiet(&redis.store()).build().unwrap();
    assert!(table.batch(&reader, 0..40).await == written);
    assert_eq!(table.gate.calls(), 1);
}

#[tokio::test]
async fn a_batch_that_is_partly_warm_or_held_by_another_stores_the_rest_without_waiting() {
    let redis = Redis::start().await;
    let table = Table::default();
    let cache = warmed(quiet(&redis.store()).near_ttl(HOUR), &table).await;
    table.batch(&cache, 0..10).await;
    table.batch(&quiet(&redis.store()).build().unwrap(), 10..20).await;
    let slow = Table { gate: Gate::closed(), ..Table::default() };
    let held = slow.batch(&cache, 20..30);
    slow.gate.reached(1).await;
    let batch = table.batch(&cache, 0..40);
    until("its own keys are stored", async || redis.keys("*:entry:*").len() == 32).await;
    slow.gate.open();
    let (_, values) = tokio::join!(held, batch);
    assert_eq!(["0", "10", "20", "30"].map(|key| values[key][0]), [2, 3, 1, 4]);
}

#[tokio::test]
async fn each_waiting_process_hears_of_its_key() {
    let redis = Redis::start().await;
    let table = Table { gate: Gate::closed(), ..Table::default() };
    let batch = table.batch(&quiet(&redis.store()).build().unwrap(), 0..10);
    table.gate.reached(1).await;
    let waiter = quiet(&redis.store()).poll(HOUR).wait(HOUR).build().unwrap();
    let waiting = table.batch(&waiter, 3..5);
    let listeners =
        || redis.keys("*:lease:*").iter().map(|key| redis.subscribers(key)).sum::<usize>();
    until("it listens", async || listeners() == 2).await;
    until_waiting(std::slice::from_ref(&waiter), 2).await;
    let commands = redis.monitor();
    table.gate.open();
    tokio::join!(batch, waiting);
    let is_release = |line: &&String| line.contains("\"PUBLISH\"") && line.contains(":lease");
    assert_eq!(commands().iter().filter(is_release).count(), 2);
    assert_eq!(table.gate.calls(), 1);
}

#[tokio::test]
async fn the_calls_of_a_batch_that_are_sent_again_get_the_right_replies() {
    let redis = Redis::start().await;
    let wire = Wire::to(&redis).await;
    let cache = warmed(quiet(&wire.store), &Table::default()).await;
    let table = Table { gate: Gate::closed(), ..Table::default() };
    wire.close_in_place_of("won");
    let batch = table.batch(&cache, 0..20);
    table.gate.reached(1).await;
    assert!(wire.has_closed());
    wire.close_in_place_of(":1\r\n");
    table.gate.open();
    assert_eq!(batch.await.len(), 20);
    assert!(wire.has_closed());
    assert_eq!((cache.stats().refused_fills, cache.stats().redis_errors), (0, 0));
    assert_eq!(redis.keys("*:entry:*").len(), 22);
}

#[tokio::test]
async fn a_redis_that_fills_up_during_the_compute_stores_nothing_and_frees_every_lease() {
    let redis = Redis::start().await;
    let table = Table { gate: Gate::closed(), ..Table::default() };
    let cache = quiet(&redis.store()).build().unwrap();
    let batch = table.batch(&cache, 0..20);
    table.gate.reached(1).await;
    redis.run("CONFIG SET maxmemory 1");
    table.gate.open();
    assert_eq!(batch.await.len(), 20);
    assert!(redis.leases().is_empty() && redis.keys("*:entry:*").is_empty());
    assert!(cache.stats().redis_errors >= 20);
}

#[tokio::test]
async fn the_keys_that_a_full_or_read_only_redis_refuses_do_not_fail_the_others() {
    for outage in [Outage::Full, Outage::ReadOnly] {
        let (mut redis, url) = Outage::redis().await;
        let caches = [(); 2].map(|()| quiet(&Store::open(&url).unwrap()).build().unwrap());
        let table = Table::default();
        table.batch(&caches[0], 0..10).await;
        let slow = Table { gate: Gate::closed(), ..Table::default() };
        let held = slow.batch(&caches[0], 10..12);
        slow.gate.reached(1).await;
        caches[1].store().check().await.unwrap();
        outage.begin(&mut redis);

        let batch = table.batch(&caches[1], 0..20);
        table.gate.reached(2).await;
        assert_eq!(redis.leases().len(), 2, "{outage:?}");
        outage.end(&mut redis).await;
        slow.gate.open();
        let (values, _) = tokio::join!(batch, held);
        assert_eq!(["0", "10", "19"].map(|key| values[key][0]), [1, 1, 2], "{outage:?}");
    }
}

#[tokio::test]
async fn a_clear_during_the_compute_voids_every_fill() {
    let redis = Redis::start().await;
    let wire = Wire::to(&redis).await;
    wire.lose_messages();
    let table = Table { gate: Gate::closed(), ..Table::default() };
    let cache = quiet(&wire.store).build().unwrap();
    let batch = table.batch(&cache, 0..5);
    table.gate.reached(1).await;
    quiet(&redis.store()).build().unwrap().clear().await.unwrap();
    table.gate.open();
    batch.await;
    assert_eq!(cache.stats().refused_fills, 5);
    assert!(table.batch(&cache, 0..5).await.values().all(|value| value[0] == 2));
}

#[tokio::test]
async fn the_tag_record_outlasts_each_compute_that_may_need_it() {
    let redis = Redis::start().await;
    let store = redis.store();
    let tags_left = || ms(redis.ask("PTTL stampede:1:test:tags"));
    let cache = Cache::new(&store, "test").unwrap();
    count(&cache, "first", &Gate::default()).await;
    assert!((secs(30)..secs(60)).contains(&tags_left()));
    for tag in ["a", "b", "c"] {
        cache.invalidate_tag(tag).await.unwrap();
    }
    let patient = Cache::builder(&store, "test").compute_timeout(HOUR).build().unwrap();
    count(&patient, "second", &Gate::default()).await;
    count(&cache, "third", &Gate::default()).await;
    assert!(tags_left() > HOUR);
}
