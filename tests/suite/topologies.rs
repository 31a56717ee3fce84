//! Sentinel, Cluster and Unix sockets.

use tower_stampede::{Cache, Lock, Store};

use crate::support::*;

fn two_stores(url: &str) -> [Store; 2] {
    [(); 2].map(|()| Store::open(url).unwrap())
}

/// Requests go on all the while, and none may fail.
async fn until_writes_reach(stores: &[Store; 2], reached: impl Fn(&str) -> bool) {
    for (index, store) in stores.iter().enumerate() {
        let cache = Cache::new(store, "probe").unwrap();
        let mut round = 0;
        until("the new primary is in use", async || {
            round += 1;
            let name = format!("probe-{index}-{round}");
            assert_eq!(count(&cache, &name, &Gate::default()).await, 1);
            let guard = Lock::new(store, &name).try_acquire().await;
            guard.is_ok() && !cache.stats().degraded && reached(&format!("lock:{name}"))
        })
        .await;
    }
}

fn takes_writes_of_db_2(redis: &Redis, key: &str) -> bool {
    let mut exists = redis::pipe();
    exists.cmd("SELECT").arg(2).ignore().exists(key);
    redis.info("role") == "master" && exists.query(&mut redis.connection().unwrap()) == Ok((true,))
}

#[tokio::test]
async fn sentinel_through_a_killed_primary() {
    let mut servers = Sentinels::start().await;
    let stores = two_stores(&servers.url());
    exercise(&stores, "before").await;
    servers.primary.process.kill();
    until_writes_reach(&stores, |key| takes_writes_of_db_2(&servers.replica, key)).await;
    exercise(&stores, "after").await;
}

#[tokio::test]
async fn sentinel_through_a_manual_failover() {
    let servers = Sentinels::start().await;
    let stores = two_stores(&servers.url());
    exercise(&stores, "before").await;
    // Otherwise the sentinels would in the end demote it, and the refusals would tell the stores.
    servers.primary.run("ACL SETUSER default -slaveof -replicaof");
    servers.sentinels[0].run("SENTINEL FAILOVER main");
    servers.until_replica_is_primary().await;
    until_writes_reach(&stores, |key| takes_writes_of_db_2(&servers.replica, key)).await;
    assert_eq!(servers.primary.info("role"), "master");
    exercise(&stores, "after").await;
}

#[tokio::test]
async fn cluster_spreads_keys_whatever_they_hold() {
    let cluster = Cluster::start().await;
    let stores = two_stores(&cluster.url());
    exercise(&stores, "test").await;
    for (namespace, start) in [("tagged", "{same}"), ("brace", "}"), ("empty", "{}")] {
        let cache = Cache::new(&stores[0], namespace).unwrap();
        for key in 0..40 {
            cache.set(&format!("{start}{key}"), LASTING, key).await.unwrap();
        }
        let pattern = format!("*:{namespace}:*:entry:*");
        assert!(cluster.nodes[..3].iter().all(|node| !node.keys(&pattern).is_empty()));
    }
    for name in ["", "}", "{a}b"] {
        assert_eq!(Lock::new(&stores[0], name).prefix("").run(async {}).await, Ok(()));
    }
}

async fn cluster_through_a_failover(fail: fn(&mut Process)) {
    let mut cluster = Cluster::start().await;
    let stores = two_stores(&cluster.url());
    exercise(&stores, "before").await;
    fail(&mut cluster.nodes[0].process);
    let heir = &cluster.nodes[3];
    let reached = |key: &str| heir.info("role") == "master" && !heir.keys(key).is_empty();
    until_writes_reach(&stores, reached).await;
    exercise(&stores, "after").await;
}

#[tokio::test]
async fn cluster_through_a_killed_primary() {
    cluster_through_a_failover(Process::kill).await;
}

#[tokio::test]
async fn cluster_through_a_frozen_primary() {
    cluster_through_a_failover(|process| process.freeze()).await;
}

#[tokio::test]
async fn cluster_through_a_slot_migration_under_load() {
    let cluster = Cluster::start().await;
    cluster.nodes.iter().for_each(|node| node.add_the_manuals_user("+cluster|slots +asking"));
    let stores = two_stores(&cluster.url().replace("//", "//stampede:PASSWORD@"));
    let caches = stores
        .each_ref()
        .map(|store| Cache::builder(store, "test").near_ttl(secs(0)).build().unwrap());
    let gate = Gate::default();
    count(&caches[0], "key", &gate).await;
    let epoch = cluster.nodes[..3].iter().flat_map(|node| node.keys("*:epoch")).next().unwrap();
    let lock = Lock::new(&stores[0], &epoch).lease(HOUR);
    let guard = lock.acquire().await.unwrap();

    let load = async || {
        let herd = (0..20).map(|index| count(&caches[index % 2], "key", &gate));
        assert_eq!(futures_util::future::join_all(herd).await, [1; 20]);
        assert!(!matches!(lock.try_acquire().await, Ok(Some(_))));
    };
    load().await;
    cluster.migrate(cluster.nodes[0].ask(&format!("CLUSTER KEYSLOT {epoch}")), &load).await;
    load().await;
    assert!(guard.release().await.unwrap());
    until("all is sound", async || caches.iter().all(|cache| !cache.stats().degraded)).await;
    exercise(&stores, "after").await;
}

#[tokio::test]
async fn a_unix_socket_with_a_user_and_a_database() {
    let redis = Redis::configured("user app on >p@ss/word ~* &* +@all", &[]).await;
    let url = format!("redis+unix://app:p%40ss%2Fword@{}?db=5", redis.socket().display());
    exercise(&two_stores(&url), "test").await;
    assert!(!redis.info("db5").is_empty());
}

#[tokio::test]
async fn a_password_alone() {
    let redis = Redis::start().await;
    redis.run("CONFIG SET requirepass hunter2");
    exercise(&two_stores(&format!("redis://:hunter2@127.0.0.1:{}", redis.port)), "test").await;
    let why = two_stores(&redis.url())[0].check().await.unwrap_err().to_string();
    assert!(why.contains("NOAUTH"), "{why}");
}

#[tokio::test]
async fn the_urls_of_the_redis_crate_work() {
    let redis = Redis::configured("user app on >a+b/c= ~* &* +@all", &[]).await;
    let port = redis.port;
    let socket = redis.socket();
    for url in [
        format!("valkey://app:a+b%2Fc=@127.0.0.1:{port}/1?protocol=resp3"),
        format!("redis://127.0.0.1:{port}?user=app&pass=a+b/c="),
        format!("unix://{}?db=2&user=app&pass=a+b/c=&protocol=3", socket.display()),
    ] {
        assert_eq!(Store::open(&url).unwrap().check().await, Ok(()), "{url}");
    }
}
