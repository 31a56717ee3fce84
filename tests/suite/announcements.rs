//! What invalidations cost, and where their replays go.

use futures_util::future::join_all;
use tokio::task::JoinSet;
use tower_stampede::{Cache, Invalidations, Store};

use crate::support::*;

fn keys(count: usize) -> Invalidations {
    (0..count).fold(Invalidations::new(), |all, key| all.key(key.to_string()))
}

#[tokio::test]
async fn a_clear_in_one_database_is_never_replayed_into_another() {
    let redis = Redis::start().await;
    let open = |db: u8| Cache::new(&Store::open(&format!("{}/{db}", redis.url())).unwrap(), "test");
    let production = open(1).unwrap();
    let staging = open(2).unwrap();
    until_listening(&redis, 2).await;
    let gate = Gate::default();
    for _ in 0..8 {
        count(&production, "key", &gate).await;
        count(&staging, "key", &Gate::default()).await;
        staging.clear().await.unwrap();
        staging.invalidate("key").await.unwrap();
        redis.run("CLIENT KILL TYPE normal");
        until("it reconnects", async || production.store().check().await.is_ok()).await;
        production.get::<usize>("key").await;
        outlast(BRIEF).await;
    }
    assert_eq!(open(1).unwrap().get("key").await, Some(1));
}

#[tokio::test]
async fn a_fleet_replays_each_lost_invalidation_about_once() {
    let mut redis = Redis::start().await;
    let fleet = [(); 8].map(|()| Cache::new(&redis.store(), "test").unwrap());
    until_listening(&redis, 8).await;
    let gate = Gate::default();
    for cache in &fleet {
        count(cache, "999", &gate).await;
    }
    outlast(secs(1)).await;
    let counter = "GET stampede:1:test:invalidations";
    let before: u64 = redis.ask(counter);
    redis.run("SAVE");
    fleet[0].invalidate_all(keys(1000)).await.unwrap();
    for cache in &fleet {
        until("it has heard", async || cache.get::<usize>("999").await.is_none()).await;
    }

    redis.restart().await;
    until_listening(&redis, 8).await;
    for cache in &fleet {
        until("it reconnects", async || cache.store().check().await.is_ok()).await;
        assert_eq!(cache.get::<usize>("999").await, None);
        until("it has replayed", async || cache.stats().pending_invalidations == 0).await;
    }
    assert!(redis.keys("*:entry:*").is_empty());
    let replayed = redis.ask::<u64>(counter) - before;
    assert!((1000..2500).contains(&replayed), "{replayed}");
}

#[tokio::test]
async fn a_hundred_thousand_tags_are_invalidated_in_one_call_while_hits_go_on() {
    let redis = Redis::start().await;
    let writer = Cache::new(&redis.store(), "test").unwrap();
    let reader = Cache::builder(&redis.store(), "test").near_size(0).build().unwrap();
    let gate = Gate::default();
    count_tagged(&reader, "tagged", &["99999"], &gate).await;
    count(&reader, "other", &gate).await;
    let tags = (0..100_000).fold(Invalidations::new(), |all, tag| all.tag(tag.to_string()));
    let hits = async {
        loop {
            assert_eq!(count(&reader, "other", &gate).await, 2);
        }
    };
    tokio::select! {
        sent = writer.invalidate_all(tags) => sent.unwrap(),
        () = hits => {}
    }
    assert_eq!(reader.get::<usize>("tagged").await, None);
}

#[tokio::test]
async fn a_list_is_one_message() {
    let redis = Redis::start().await;
    let cache = Cache::new(&redis.store(), "test").unwrap();
    until_listening(&redis, 1).await;
    let commands = redis.monitor();
    cache.invalidate_all(keys(100).tag("row").stale_tag("lists")).await.unwrap();
    let is_message = |line: &&String| line.contains("lua] \"PUBLISH\"");
    assert_eq!(commands().iter().filter(is_message).count(), 1);
}

#[tokio::test]
async fn many_single_invalidations_at_once_all_arrive() {
    let redis = Redis::start().await;
    let [reader, writer] =
        [(); 2].map(|()| Cache::builder(&redis.store(), "test").near_ttl(HOUR).build().unwrap());
    until_listening(&redis, 2).await;
    let names: Vec<_> = (0..300).map(|key| key.to_string()).collect();
    join_all(names.iter().map(|key| count(&reader, key, &Gate::default()))).await;
    join_all(names.iter().map(|key| writer.invalidate(key))).await;
    for key in &names {
        until("it is gone", async || reader.get::<usize>(key).await.is_none()).await;
    }
}

#[tokio::test]
async fn single_invalidations_that_come_together_share_their_messages() {
    let redis = Redis::start().await;
    let cache = Cache::new(&redis.store(), "test").unwrap();
    let keys: Vec<_> = (0..300).map(|key| key.to_string()).collect();
    join_all(keys.iter().map(|key| count(&cache, key, &Gate::default()))).await;
    until_listening(&redis, 1).await;
    let commands = redis.monitor();
    // All these tasks run before the one that calls Redis. `join_all` would start only two in each
    // turn of the scheduler, and the number of calls would then depend on how soon Redis answers.
    let mut writers = JoinSet::new();
    for key in keys {
        let cache = cache.clone();
        writers.spawn(async move { cache.invalidate(&key).await });
    }
    assert!(writers.join_all().await.iter().all(Result::is_ok));
    assert!(redis.keys("*:entry:*").is_empty());
    let messages = commands().iter().filter(|line| line.contains("\"PUBLISH\"")).count();
    assert_eq!(messages, 2, "a call takes 256 invalidations");
}
