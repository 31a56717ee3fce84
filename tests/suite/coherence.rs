//! Near copies need no checks while the process can prove that it has missed no invalidation.

use futures_util::future::join_all;
use tower_stampede::{Cache, Store};

use crate::support::*;

const NEAR_TTL: std::time::Duration = ms(600);

fn cache_on(store: &Store) -> Cache {
    Cache::builder(store, "test").near_ttl(NEAR_TTL).build().unwrap()
}

/// Whether `key` is a near hit though it has not been asked for during a whole `near_ttl`.
async fn is_proven(cache: &Cache, key: &str) -> bool {
    cache.get::<usize>(key).await.unwrap();
    outlast(NEAR_TTL).await;
    let before = cache.stats().near_hits;
    cache.get::<usize>(key).await.unwrap();
    cache.stats().near_hits > before
}

async fn proven(cache: &Cache, gate: &Gate) {
    count_tagged(cache, "key", &["row"], gate).await;
    until("the proof holds", async || is_proven(cache, "key").await).await;
}

#[tokio::test]
async fn warm_keys_cost_a_few_commands_a_second_however_many_there_are() {
    let redis = Redis::start().await;
    let gate = Gate::default();
    let relay = Relay::to(redis.port, ms(120), 1000);
    let cache = // A renewal of the first fills would count among the commands.
        Cache::builder(&Store::open(&relay.url()).unwrap(), "test").lease(HOUR).build().unwrap();
    let writer = cache_on(&redis.store());
    let all =
        || join_all((0..200).map(|key| count_tagged(&cache, &key.to_string(), &["row"], &gate)));
    until("it listens", async || {
        cache.get::<u8>("none").await.is_none() && redis.keys("*:invalidations").len() == 1
    })
    .await;
    outlast(secs(1)).await;
    all().await;
    writer.invalidate("another key").await.unwrap();

    let commands = redis.monitor();
    let began = std::time::Instant::now();
    let before = cache.stats().near_hits;
    for _ in 0..3 {
        outlast(ms(1100)).await;
        all().await;
    }
    let commands = commands();
    assert_eq!(cache.stats().near_hits - before, 600);
    assert!(commands.len() as f64 <= 10.0 * began.elapsed().as_secs_f64() + 6.0, "{commands:#?}");
}

#[tokio::test]
async fn one_lost_message_ends_the_proof_within_near_ttl() {
    let redis = Redis::start().await;
    let gate = Gate::default();
    let wire = Wire::to(&redis).await;
    let reader = cache_on(&wire.store);
    let writer = cache_on(&redis.store());
    wire.lose_messages_with(":invalidated");
    for way in ["key", "tag", "set", "flush"] {
        proven(&reader, &gate).await;
        let old = count(&reader, "key", &gate).await;
        match way {
            "key" => writer.invalidate("key").await.unwrap(),
            "tag" => writer.invalidate_tag("row").await.unwrap(),
            "set" => writer.set("key", LASTING, 99).await.unwrap(),
            _ => redis.run("FLUSHALL"),
        }
        outlast(NEAR_TTL).await;
        assert_ne!(count_tagged(&reader, "key", &["row"], &gate).await, old, "{way}");
    }
}

#[tokio::test]
async fn a_failed_proof_downloads_no_body_again() {
    let redis = Redis::start().await;
    let wire = Wire::to(&redis).await;
    let (cache, body) = (cache_on(&wire.store), bytes::Bytes::from(vec![7; 4096]));
    wire.lose_messages();
    cache.set("key", LASTING, body.clone()).await.unwrap();
    outlast(NEAR_TTL).await;
    let before = wire.bytes_received();
    assert_eq!((cache.get("key").await, cache.stats().hits), (Some(body), 1));
    assert!(wire.bytes_received() - before < 1000);
}

#[tokio::test]
async fn there_is_no_proof_without_the_right_to_subscribe() {
    let log = Log::capture();
    let redis = Redis::configured("user app on >pw ~* resetchannels +@all", &[]).await;
    let url = format!("redis://app:pw@127.0.0.1:{}", redis.port);
    let cache = cache_on(&Store::open(&url).unwrap());
    count(&cache, "key", &Gate::default()).await;
    assert!(!is_proven(&cache, "key").await && !is_proven(&cache, "key").await);
    assert!(!cache.stats().degraded);
    let is_logged = async || !log.lines_with("the subscription to invalidations").is_empty();
    until("the reason is logged", is_logged).await;
}

#[tokio::test]
async fn the_proof_needs_no_right_to_pubsub() {
    let redis = Redis::configured("user app on >pw ~* &* +@all -pubsub", &[]).await;
    let url = format!("redis://app:pw@127.0.0.1:{}", redis.port);
    proven(&cache_on(&Store::open(&url).unwrap()), &Gate::default()).await;
}

#[tokio::test]
async fn a_write_survives_a_restart_from_an_older_snapshot() {
    // The writer may be gone by then, and a process that only heard of the write has to replay it.
    for writer_stays in [true, false] {
        let mut redis = Redis::start().await;
        let gate = Gate::default();
        let [reader, writer] = [(); 2].map(|()| cache_on(&redis.store()));
        proven(&reader, &gate).await;
        for key in ["written", "untouched"] {
            count(&reader, key, &gate).await;
        }
        redis.run("SAVE");
        writer.invalidate("written").await.and(writer.invalidate_tag("row").await).unwrap();
        until("the reader hears", async || reader.get::<usize>("key").await.is_none()).await;
        let _writer = writer_stays.then_some(writer);

        redis.restart().await;
        assert_eq!(redis.keys("*:entry:*").len(), 3);
        until("it reconnects", async || reader.store().check().await.is_ok()).await;
        assert_eq!(reader.get::<usize>("written").await, None);
        let newcomer = Cache::builder(&redis.store(), "test").near_size(0).build().unwrap();
        for key in ["written", "key"] {
            until("it is replayed", async || newcomer.get::<usize>(key).await.is_none()).await;
        }
        assert_eq!((newcomer.get("untouched").await, gate.calls()), (Some(3), 3));
    }
}

#[tokio::test]
async fn a_reconnect_that_lost_nothing_replays_nothing() {
    let redis = Redis::start().await;
    let gate = Gate::default();
    let cache = cache_on(&redis.store());
    proven(&cache, &gate).await;
    cache.invalidate("key").await.unwrap();
    assert_eq!(count(&cache, "key", &gate).await, 2);
    redis.run("CLIENT KILL TYPE normal");
    cache.invalidate("another key").await.unwrap();
    outlast(2 * NEAR_TTL).await;
    assert_eq!(count(&cache, "key", &gate).await, 2);
}

#[tokio::test]
async fn writes_to_other_keys_during_an_outage_leave_near_copies_alone() {
    let mut redis = Redis::start().await;
    let gate = Gate::default();
    let cache = cache_on(&redis.store());
    let all = || join_all((0..500).map(|key| count(&cache, &key.to_string(), &gate)));
    all().await;
    redis.process.kill();
    for key in 0..20_000 {
        cache.invalidate(&format!("other {key}")).await.unwrap_err();
    }
    all().await;
    assert_eq!(gate.calls(), 500);
}
