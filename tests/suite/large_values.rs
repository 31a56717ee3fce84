//! Entries that move in pieces: the order of the pieces, their loss, and the memory that they take.

use std::collections::HashMap;

use bytes::Bytes;
use futures_util::future::join_all;
use tower_stampede::{Cache, Store};

use crate::support::*;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

fn cache_on(store: &Store) -> Cache {
    Cache::builder(store, "test").near_size(0).build().unwrap()
}

/// No byte is 0, so that a hole shows.
fn page(len: usize) -> Bytes {
    let cycle: Vec<u8> = (1..=251).collect();
    Bytes::from(cycle.repeat(len / cycle.len() + 1)).slice(..len)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn large_fills_side_by_side_are_all_stored() {
    let redis = Redis::start().await;
    let cache = cache_on(&redis.store());
    let value = page(3 * MIB);
    let writers = (0..3).map(|key| {
        let cache = cache.clone();
        let value = value.clone();
        tokio::spawn(async move {
            for _ in 0..40 {
                cache.set(&key.to_string(), LASTING, value.clone()).await.unwrap();
            }
            assert!(cache.get::<Bytes>(&key.to_string()).await == Some(value));
        })
    });
    for ended in join_all(writers).await {
        ended.unwrap();
    }
}

#[tokio::test]
async fn a_piece_may_overtake_another() {
    let redis = Redis::start().await;
    let relay = Relay::to(redis.port, ms(10), 200);
    let cache = cache_on(&Store::open(&relay.url()).unwrap());
    let value = page(6 * MIB);
    // A piece that meets NOSCRIPT is sent again, behind the pieces that followed it.
    let forget_scripts = async {
        for _ in 0..2000 {
            redis.run("SCRIPT FLUSH");
            outlast(ms(fastrand::u64(..10))).await;
        }
    };
    tokio::select! {
        stored = cache.set("key", LASTING, value.clone()) => stored.unwrap(),
        () = forget_scripts => panic!("the upload never ended"),
    }
    assert!(cache_on(&redis.store()).get::<Bytes>("key").await == Some(value));
}

#[tokio::test]
async fn an_entry_takes_little_more_than_its_size_in_redis() {
    let redis = Redis::start().await;
    let cache = cache_on(&redis.store());
    for kib in [64, 255, 256, 300, 450, 512, 700, 1024, 1300, 2048, 3000, 4096, 7000] {
        cache.set("key", LASTING, page(kib * KIB)).await.unwrap();
        let used: usize = redis.ask(&format!("MEMORY USAGE {}", redis.keys("*:entry:*")[0]));
        assert!(used * 10 < kib * KIB * 13, "{used} bytes for {kib} KiB");
    }
}

#[tokio::test]
async fn pieces_that_a_failover_loses_never_leave_a_hole() {
    let redis = Redis::start().await;
    let relay = Relay::to(redis.port, ms(2), 50);
    let cache = cache_on(&Store::open(&relay.url()).unwrap());
    let has_byte = |key: &str, offset: usize| {
        let byte: Vec<u8> = redis.ask(&format!("GETRANGE {key} {offset} {offset}"));
        byte.first().is_some_and(|byte| *byte != 0)
    };
    // The copy stands for a replica that lags, and takes over later.
    let fail_over = async {
        let has_begun = async || redis.keys("*upload*").iter().any(|key| has_byte(key, MIB));
        until("the upload is under way", has_begun).await;
        let upload = &redis.keys("*upload*")[0];
        redis.run(&format!("COPY {upload} replica"));
        until("it goes on", async || has_byte(upload, 4 * MIB)).await;
        redis.run(&format!("RENAME replica {upload}"));
    };
    let (stored, ()) = tokio::join!(cache.set("key", LASTING, page(7 * MIB)), fail_over);
    assert!(stored.unwrap_err().to_string().contains("lost"));
    assert!(redis.keys("*:entry:*").is_empty());
    until("the rest is deleted", async || redis.keys("*upload*").is_empty()).await;
}

#[tokio::test]
async fn a_value_that_redis_has_no_room_for_leaves_the_room_to_others() {
    let redis = Redis::configured("maxmemory 5mb", &[]).await;
    let cache = cache_on(&redis.store());
    assert!(cache.set("large", LASTING, page(7 * MIB)).await.is_err());
    until("the pieces are deleted", async || redis.keys("*upload*").is_empty()).await;
    until("a small value is stored", async || cache.set("small", LASTING, 1).await.is_ok()).await;
}

#[tokio::test]
async fn downloads_beyond_64_mib_wait_their_turn() {
    let redis = Redis::start().await;
    let writer = cache_on(&redis.store());
    let value = page(5 * MIB);
    for key in 0..20 {
        writer.set(&key.to_string(), LASTING, value.clone()).await.unwrap();
    }
    let reader = cache_on(&redis.store());
    reader.store().check().await.unwrap();
    let commands = redis.monitor();
    let reads = (0..20).map(async |key| {
        let key = key.to_string();
        let read = reader.get_or_compute(&key, LASTING, async || Err::<Bytes, _>("a recompute"));
        assert!(read.await.unwrap() == value);
    });
    join_all(reads).await;

    // For each entry, the places of its first and last piece among the commands.
    let mut spans = HashMap::new();
    let commands = commands();
    for (place, line) in commands.iter().enumerate() {
        if let [_, "GETRANGE", _, key, _, offset, ..] = line.split('"').collect::<Vec<_>>()[..]
            && offset != "0"
        {
            spans.entry(key).or_insert(place..place).end = place;
        }
    }
    let under_way = |place| spans.values().filter(|span| span.contains(&place)).count();
    assert_eq!((0..commands.len()).map(under_way).max(), Some(64 / 5));
    assert_eq!(reader.stats().redis_errors, 0);
}
