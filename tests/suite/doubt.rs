//! Where an invalidation may have been missed, an entry stays fresh for 30 s more at most.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::Instant;
use tower_stampede::{Cache, CacheBuilder, Store};

use crate::support::*;

const KEYS: usize = 40;

const BOUND: Duration = secs(30);

fn open(url: &str) -> CacheBuilder {
    Cache::builder(&Store::open(url).unwrap(), "test")
}

async fn read_all(cache: &Cache, gate: &Gate) -> Vec<usize> {
    join_all((0..KEYS).map(|key| count_tagged(cache, &key.to_string(), &["row"], gate))).await
}

/// Fills the keys from a process that then ends.
async fn fill(url: &str, gate: &Gate) -> Vec<usize> {
    read_all(&open(url).build().unwrap(), gate).await
}

async fn write(url: &str) {
    open(url).build().unwrap().invalidate_tag("row").await.unwrap();
}

/// The replica cannot log in again, so it misses what follows.
async fn cut_off(replica: &Redis, primary: &Redis) {
    let offset = primary.info("master_repl_offset").parse::<u64>().unwrap();
    let has_all = async || replica.info("master_repl_offset").parse::<u64>().unwrap() >= offset;
    until("the replica has all", has_all).await;
    replica.run("CONFIG SET masterauth wrong");
    primary.run("CLIENT KILL TYPE replica");
}

/// The refreshes are held, so a caller who waited for one would hang.
async fn each_is_refreshed_once_and_nobody_waits(url: &str, gate: &Gate, old: &[usize]) {
    let reader = open(url).build().unwrap();
    until("redis works", async || reader.store().check().await.is_ok()).await;
    gate.close();
    assert_eq!(read_all(&reader, gate).await, old, "the invalidation is lost");
    let began = Instant::now();
    let mut counts = BTreeSet::new();
    while gate.calls() < 2 * KEYS {
        let is_overdue = began.elapsed() > BOUND;
        assert_eq!(read_all(&reader, gate).await, old);
        assert!(!is_overdue, "{} calls", gate.calls());
        counts.insert(gate.calls());
        outlast(ms(500)).await;
    }
    assert!(counts.len() > 5, "the ends are spread: {counts:?}");
    assert_eq!(open(url).build().unwrap().get::<usize>("0").await, None);
    gate.open();
    let is_new = |call: &usize| *call > KEYS;
    until("all are new", async || read_all(&reader, gate).await.iter().all(is_new)).await;
    assert_eq!(gate.calls(), 2 * KEYS);
    assert!(reader.inspect("0").await.unwrap()[0].fresh_for > secs(3000));
}

#[tokio::test]
async fn a_snapshot_lacks_the_last_invalidation() {
    let mut redis = Redis::start().await;
    let gate = Gate::default();
    let old = fill(&redis.url(), &gate).await;
    redis.run("SAVE");
    write(&redis.url()).await;
    redis.restart().await;
    each_is_refreshed_once_and_nobody_waits(&redis.url(), &gate, &old).await;
}

#[tokio::test]
async fn a_sentinels_new_primary_lacks_the_last_invalidation() {
    let mut servers = Sentinels::start().await;
    let gate = Gate::default();
    let old = fill(&servers.url(), &gate).await;
    cut_off(&servers.replica, &servers.primary).await;
    write(&servers.url()).await;
    servers.primary.process.kill();
    servers.until_replica_is_primary().await;
    each_is_refreshed_once_and_nobody_waits(&servers.url(), &gate, &old).await;
}

#[tokio::test]
async fn the_shard_with_the_tags_loses_an_invalidation_of_the_entries_on_all_shards() {
    let mut cluster = Cluster::start().await;
    let gate = Gate::default();
    let old = fill(&cluster.url(), &gate).await;
    let shard = (0..3).find(|shard| !cluster.nodes[*shard].keys("*:tags").is_empty()).unwrap();
    cut_off(&cluster.nodes[shard + 3], &cluster.nodes[shard]).await;
    write(&cluster.url()).await;
    cluster.nodes[shard].process.kill();
    cluster.nodes[shard + 3].run("CLUSTER FAILOVER TAKEOVER");
    each_is_refreshed_once_and_nobody_waits(&cluster.url(), &gate, &old).await;
}

#[tokio::test]
async fn a_reconnect_puts_nothing_in_doubt_and_nor_does_a_restart_without_info() {
    for (rights, restarts, is_in_doubt) in
        [("+@all", false, false), ("+@all", true, true), ("+@all -info", true, false)]
    {
        let mut redis = Redis::configured(&format!("user app on >pw ~* &* {rights}"), &[]).await;
        let cache = open(&format!("redis://app:pw@127.0.0.1:{}", redis.port)).build().unwrap();
        count(&cache, "key", &Gate::default()).await;
        // A process that has seen the old run id does not need the record.
        redis.run("DEL stampede:1:test:runs");
        redis.run("SAVE");
        if restarts {
            redis.restart().await;
        } else {
            redis.run("CLIENT KILL USER app");
        }
        until("it reconnects", async || cache.store().check().await.is_ok()).await;
        let fresh_for = cache.inspect("key").await.unwrap()[0].fresh_for;
        assert_eq!(fresh_for <= BOUND, is_in_doubt, "{rights}, {fresh_for:?}");
    }
}

/// Moves this process's clock on. That is sound only while Redis is away.
async fn skip(time: Duration) {
    tokio::time::pause();
    tokio::time::advance(time).await;
    tokio::time::resume();
}

#[tokio::test]
async fn a_process_that_is_cut_off_refreshes_each_key_once_in_30_seconds() {
    let mut redis = Redis::start().await;
    let gate = Gate::default();
    let cache = open(&redis.url()).build().unwrap();
    let mut old = read_all(&cache, &gate).await;
    redis.process.kill();
    for round in 1..4 {
        skip(secs(2)).await;
        assert_eq!((read_all(&cache, &gate).await, gate.calls()), (old.clone(), round * KEYS));
        skip(BOUND - secs(2)).await;
        assert_eq!(cache.get::<usize>("0").await, None);
        gate.close();
        assert_eq!(read_all(&cache, &gate).await, old);
        gate.open();
        let is_new = |call: &usize| *call > round * KEYS;
        until("all are new", async || read_all(&cache, &gate).await.iter().all(is_new)).await;
        old = read_all(&cache, &gate).await;
    }
}

#[tokio::test]
async fn a_lapsed_copy_stands_in_for_a_failure_unless_marked_copies_are_not_served() {
    for serves_marked in [true, false] {
        let mut redis = Redis::start().await;
        let cache = open(&redis.url()).serve_marked_stale(serves_marked).build().unwrap();
        let chain = Chain { policy: LASTING, ..Chain::new(&cache, Via::Values) };
        chain.read(1).await;
        redis.process.kill();
        chain.row.write();
        chain.row.fail();
        skip(BOUND).await;
        for _ in 0..3 {
            assert_eq!(chain.try_read(1).await.ok(), serves_marked.then_some(0));
        }
        chain.row.recover();
        until("it has the new row", async || chain.try_read(1).await == Ok(1)).await;
    }
}

#[tokio::test]
async fn a_page_that_must_be_revalidated_is_not_served_once_it_has_lapsed() {
    for (control, expected) in [("max-age=3600", "1"), ("max-age=3600, must-revalidate", "2")] {
        let mut world = World::new(true, Default::default()).await;
        let site = world.site(move |call, _| ([("cache-control", control)], call.to_string()));
        let [filler, reader] = site.servers.each_ref().map(|server| server.client(world.version));
        filler.get("/").await;
        assert_eq!(reader.get("/").await.text(), "1");
        world.redis.as_mut().unwrap().process.kill();
        skip(BOUND).await;
        assert_eq!(reader.get("/").await.text(), expected, "{control}");
    }
}
