//! `Cache::catch_up`: a client reads its own writes, whichever process it reaches.

use futures_util::future::join_all;
use tower_stampede::{Cache, Error, Store};

use crate::support::*;

fn trusting(store: &Store) -> Cache {
    Cache::builder(store, "test").near_ttl(HOUR).build().unwrap()
}

async fn write(cache: &Cache, way: &str) {
    let written = match way {
        "key" => cache.invalidate("key").await,
        "tag" => cache.invalidate_tag("row").await,
        "set" => cache.set("key", LASTING, 0).await,
        _ => cache.clear().await,
    };
    written.unwrap();
}

async fn sees_each_write(reader: &Cache, writer: &Cache, before_the_write: impl Fn()) {
    let gate = Gate::default();
    for way in ["key", "tag", "clear", "set"] {
        let old = count_tagged(reader, "key", &["row"], &gate).await;
        before_the_write();
        write(writer, way).await;
        reader.catch_up().await.unwrap();
        assert_ne!(count_tagged(reader, "key", &["row"], &gate).await, old, "{way}");
    }
}

#[tokio::test]
async fn it_holds_when_messages_are_late_or_lost() {
    for delay in [Wire::hold_messages, Wire::lose_messages] {
        let redis = Redis::start().await;
        let wire = Wire::to(&redis).await;
        let reader = trusting(&wire.store);
        until_listening(&redis, 1).await;
        reader.catch_up().await.unwrap();
        sees_each_write(&reader, &trusting(&redis.store()), || delay(&wire)).await;
    }
}

#[tokio::test]
async fn it_holds_without_the_proof_and_on_every_kind_of_store() {
    let redis = Redis::configured("user app on >pw ~* resetchannels +@all", &[]).await;
    let cluster = Cluster::start().await;
    for url in [format!("redis://app:pw@127.0.0.1:{}", redis.port), cluster.url()] {
        let [reader, writer] = [(); 2].map(|()| trusting(&Store::open(&url).unwrap()));
        sees_each_write(&reader, &writer, || {}).await;
    }
    let memory = Store::memory();
    sees_each_write(&trusting(&memory), &trusting(&memory), || {}).await;
}

#[tokio::test]
async fn callers_share_one_round_trip_and_other_copies_stay_hits() {
    let redis = Redis::start().await;
    let wire = Wire::to(&redis).await;
    let reader = trusting(&wire.store);
    until_listening(&redis, 1).await;
    reader.catch_up().await.unwrap();
    let gate = Gate::default();
    let all = || join_all((0..50).map(|key| count(&reader, &key.to_string(), &gate)));
    all().await;
    trusting(&redis.store()).invalidate("7").await.unwrap();

    let commands = redis.count_commands();
    let caught_up = join_all((0..200).map(|_| reader.catch_up())).await;
    assert!(caught_up.iter().all(Result::is_ok));
    assert_eq!(commands(), 1);
    all().await;
    assert_eq!((reader.stats().near_hits, gate.calls()), (49, 51));
}

#[tokio::test]
async fn without_redis_it_is_an_error_and_near_copies_are_still_served() {
    for outage in [Outage::Killed, Outage::Frozen] {
        let (mut redis, url) = Outage::redis().await;
        let cache = trusting(&Store::open(&url).unwrap());
        let gate = Gate::default();
        count(&cache, "key", &gate).await;
        outage.begin(&mut redis);
        let failed = soon(cache.catch_up()).await;
        assert!(matches!(failed, Err(Error::Unavailable { .. })), "{outage:?}: {failed:?}");
        assert_eq!(count(&cache, "key", &gate).await, 1);
    }
}
