//! What each way costs in Redis.

use bytes::Bytes;
use tower_stampede::{Cache, Lock};

use crate::support::*;

/// With the scripts loaded.
async fn wired(near_ttl: u64) -> (Redis, Wire, Cache) {
    let redis = Redis::start().await;
    exercise(&[redis.store(), redis.store()], "warm").await;
    let wire = Wire::to(&redis).await;
    let cache = Cache::builder(&wire.store, "test").near_ttl(secs(near_ttl)).lease(HOUR).build();
    wire.store.check().await.unwrap();
    until("it listens", async || redis.subscribers("stampede:1:test:invalidated") == 1).await;
    (redis, wire, cache.unwrap())
}

#[tokio::test]
async fn a_miss_takes_three_and_a_hit_one() {
    let ((_redis, wire, cache), gate) = (wired(0).await, Gate::default());
    assert_eq!(wire.round_trips_of(count(&cache, "key", &gate)).await, 3);
    assert_eq!(wire.round_trips_of(count(&cache, "key", &gate)).await, 1);
    assert_eq!(wire.round_trips_of(count_tagged(&cache, "tagged", &["a"], &gate)).await, 4);
    assert_eq!(wire.round_trips_of(count(&cache, "tagged", &gate)).await, 2);
}

#[tokio::test]
async fn a_miss_sends_five_commands_and_its_scripts_run_ten() {
    let (redis, _wire, cache) = wired(0).await;
    count(&cache, "starts the namespace's records", &Gate::default()).await;
    let commands = redis.monitor();
    count(&cache, "key", &Gate::default()).await;
    let mut all = commands();
    all.retain(|line| !line.contains("PING"));
    let sent = all.iter().filter(|line| !line.contains(" lua]")).count();
    assert_eq!(sent, 5, "three for the read, the lease, the fill: {all:#?}");
    // Redis 6.2 needs one more to extend the epoch, unless it lasts long enough already.
    let most = if redis.info("redis_version").starts_with("6.") { 11 } else { 10 };
    assert!((10..=most).contains(&(all.len() - sent)), "{all:#?}");
}

#[tokio::test]
async fn a_near_hit_takes_none() {
    let (_redis, wire, cache) = wired(3600).await;
    let gate = Gate::default();
    count(&cache, "key", &gate).await;
    assert_eq!(wire.round_trips_of(count(&cache, "key", &gate)).await, 0);
}

#[tokio::test]
async fn a_large_near_copy_is_confirmed_without_fetching_it_again() {
    let ((_redis, wire, cache), large) = (wired(0).await, Bytes::from(vec![7; 1 << 20]));
    // Not by `set`: its invalidation comes back as a message, which drops the copy if it is late.
    let computed = std::future::ready(Ok::<_, ()>(large.clone()));
    cache.get_or_compute("key", LASTING, || computed).await.unwrap();
    let before = wire.bytes_received();
    assert_eq!(cache.get("key").await, Some(large));
    let received = wire.bytes_received() - before;
    assert!((1..1000).contains(&received), "{received} bytes");
}

#[tokio::test]
async fn four_reads_of_a_key_overlap_and_later_callers_share_the_next() {
    let (redis, wire, cache) = wired(0).await;
    let gate = Gate::default();
    count(&cache, "key", &gate).await;
    let commands = redis.monitor();
    wire.hold_replies_with("msgpack");
    let mut callers = Vec::new();
    for _ in 0..50 {
        callers.push(count(&cache, "key", &gate));
        tokio::task::yield_now().await;
    }
    wire.release_replies();
    assert_eq!(futures_util::future::join_all(callers).await, [1; 50]);
    assert_eq!(commands().iter().filter(|line| line.contains("\"PTTL\"")).count(), 5);
}

#[tokio::test]
async fn a_lock_takes_two() {
    let (_redis, wire, _) = wired(0).await;
    assert_eq!(
        wire.round_trips_of(Lock::new(&wire.store, "room").lease(HOUR).run(async {})).await,
        2
    );
}

#[tokio::test]
async fn ten_thousand_waiters_send_the_commands_of_ten() {
    let (redis, _wire, holder) = wired(0).await;
    let store = redis.store();
    store.check().await.unwrap();
    let caches = [Cache::builder(&store, "test").poll(HOUR).build().unwrap()];
    let mut costs = Vec::new();
    for waiters in [10, 10_000] {
        let key = waiters.to_string();
        let gate = Gate::closed();
        let _holder = count(&holder, &key, &gate);
        gate.reached(1).await;
        let lease = &redis.keys("*:lease:*")[0];
        let commands = redis.monitor();
        let mut herd = vec![count(&caches[0], &key, &gate)];
        until("it listens", async || redis.subscribers(lease) == 1).await;
        herd.extend((1..waiters).map(|_| count(&caches[0], &key, &gate)));
        until_waiting(&caches, waiters).await;
        gate.open();
        assert!(futures_util::future::join_all(herd).await.iter().all(|call| *call == 1));
        let is_sent = |line: &&String| !line.contains(" lua]") && line.contains(":entry:");
        costs.push(commands().iter().filter(is_sent).count());
    }
    // The fill may come before or after the look that follows the subscription.
    assert!(costs[1] <= costs[0] + 3 && costs[1] < 15, "{costs:?}");
}

#[tokio::test]
async fn a_fill_that_nobody_waits_for_delivers_no_message() {
    let (_redis, wire, cache) = wired(0).await;
    count(&cache, "key", &Gate::default()).await;
    // Redis delivers in order, so a message about the fill would come before this one.
    cache.invalidate("other").await.unwrap();
    until("the invalidation arrives", async || wire.messages().contains(":invalidated")).await;
    assert_eq!(wire.messages().matches("message").count(), 1, "{}", wire.messages());
}

#[tokio::test]
async fn a_call_that_is_sent_again_gets_the_right_reply() {
    let (_redis, wire, cache) = wired(0).await;
    let lock = Lock::new(&wire.store, "room").lease(HOUR);
    wire.close_in_place_of("won");
    let released_twice = lock.run(async { wire.close_in_place_of(":1") });
    assert_eq!((released_twice.await, wire.has_closed()), (Ok(()), true));

    let gate = Gate::closed();
    wire.close_in_place_of("won");
    let herd = [(); 2].map(|()| count(&cache, "key", &gate));
    gate.reached(1).await;
    wire.close_in_place_of(":1\r");
    gate.open();
    assert_eq!(futures_util::future::join_all(herd).await, [1; 2]);
    assert!(wire.has_closed());
    assert_eq!((cache.stats().refused_fills, cache.stats().redis_errors), (0, 0));
}
