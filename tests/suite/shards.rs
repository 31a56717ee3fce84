//! Health belongs to a node, and no single answer of a cluster or a sentinel is trusted for good.

use futures_util::future::join_all;
use tower_stampede::{Cache, Lock, Store};

use crate::support::*;

/// Fills keys, and returns them grouped by the shard that they went to.
async fn keys_by_shard(cluster: &Cluster, cache: &Cache) -> [Vec<String>; 3] {
    let mut groups = [const { Vec::new() }; 3];
    for key in (0..30).map(|key| key.to_string()) {
        let entries = |shard: usize| cluster.nodes[shard].keys("*:entry:*").len();
        cache.set(&key, LASTING, 0).await.unwrap();
        let shard = (0..3).find(|shard| entries(*shard) > groups[*shard].len()).unwrap();
        groups[shard].push(key);
    }
    groups
}

#[tokio::test]
async fn a_frozen_shard_degrades_only_its_own_keys() {
    // Each in turn, so that the frozen one is also the one with the tag record, and with the slots.
    let cluster = Cluster::start().await;
    cluster.nodes.iter().for_each(|node| node.run("CONFIG SET cluster-node-timeout 600000"));
    let cache = || Cache::builder(&Store::open(&cluster.url()).unwrap(), "test").max_recomputes(8);
    let caches = [cache().near_size(0).build().unwrap(), cache().near_size(0).build().unwrap()];
    let keys = keys_by_shard(&cluster, &caches[0]).await;
    for frozen in 0..3 {
        cluster.nodes[frozen].process.freeze();
        for (cache, dead) in caches.iter().zip(&keys[frozen]) {
            count(cache, dead, &Gate::default()).await;
            assert!(cache.stats().degraded);
        }
        for key in keys[(frozen + 1) % 3].iter().chain(&keys[(frozen + 2) % 3]).step_by(4) {
            caches[0].invalidate(key).await.unwrap();
            let gate = Gate::closed();
            let herd = [0, 1, 0, 1].map(|index| count(&caches[index], key, &gate));
            until("three wait", async || {
                caches.iter().map(|it| it.stats().waiters_now).sum::<usize>() == 3
            })
            .await;
            gate.open();
            assert_eq!((join_all(herd).await, gate.calls()), (vec![1; 4], 1));
            assert_eq!(caches[1].get(key).await, Some(1));
        }
        cluster.nodes[frozen].process.thaw();
        until("it recovers", async || caches.iter().all(|cache| !cache.stats().degraded)).await;
    }
}

#[tokio::test]
async fn without_the_tags_shard_processes_do_not_take_turns_at_the_lease() {
    let cluster = Cluster::start().await;
    let gate = Gate::closed();
    cluster.nodes.iter().for_each(|node| node.run("CONFIG SET cluster-node-timeout 600000"));
    let caches =
        [(); 3].map(|()| Cache::new(&Store::open(&cluster.url()).unwrap(), "test").unwrap());
    let keys = keys_by_shard(&cluster, &caches[0]).await;
    caches[0].invalidate_tag("row").await.unwrap();
    let dead = (0..3).find(|shard| !cluster.nodes[*shard].keys("*tags*").is_empty()).unwrap();
    let key = &keys[(dead + 1) % 3][0];
    caches[0].invalidate(key).await.unwrap();
    cluster.nodes[dead].process.freeze();

    let herd: Vec<_> =
        (0..9).map(|index| count_tagged(&caches[index % 3], key, &["row"], &gate)).collect();
    gate.reached(1).await;
    until_waiting(&caches, 8).await;
    gate.release(1);
    gate.reached(3).await;
    gate.open();
    join_all(herd).await;
    assert_eq!(gate.calls(), 3);
}

#[tokio::test]
async fn a_clear_holds_while_the_shard_with_the_generation_is_down() {
    let cluster = Cluster::start().await;
    let gate = Gate::default();
    cluster.nodes.iter().for_each(|node| node.run("CONFIG SET cluster-node-timeout 600000"));
    let start = || Cache::new(&Store::open(&cluster.url()).unwrap(), "test").unwrap();
    let clearer = start();
    let keys = keys_by_shard(&cluster, &clearer).await;
    clearer.clear().await.unwrap();
    let dead = (0..3).find(|shard| !cluster.nodes[*shard].keys("*generation").is_empty()).unwrap();
    let newcomer = start();
    newcomer.store().check().await.unwrap();
    cluster.nodes[dead].process.freeze();

    let key = &keys[(dead + 1) % 3][0];
    for (cache, call) in [(&clearer, 1), (&clearer, 1), (&newcomer, 2), (&newcomer, 2)] {
        assert_eq!(count(cache, key, &gate).await, call);
    }
    assert!(newcomer.set(key, LASTING, 9).await.is_err());
}

#[tokio::test]
async fn a_shard_that_takes_no_writes_does_not_hold_up_the_replay_for_the_others() {
    let cluster = Cluster::start().await;
    let cache = Cache::new(&Store::open(&cluster.url()).unwrap(), "test").unwrap();
    let keys = keys_by_shard(&cluster, &cache).await;
    join_all(cluster.nodes[..3].iter().map(Redis::fail_a_snapshot)).await;
    for key in keys[0].iter().chain(&keys[1]).chain(&keys[2][..1]) {
        cache.invalidate(key).await.unwrap_err();
    }
    cluster.nodes[2].run("CONFIG SET stop-writes-on-bgsave-error no");
    let refused = keys[0].len() + keys[1].len();
    until("it is replayed", async || cache.stats().pending_invalidations == refused).await;
}

#[tokio::test]
async fn a_full_shard_does_not_make_health_flap() {
    let cluster = Cluster::start().await;
    let log = Log::capture();
    let cache = Cache::new(&Store::open(&cluster.url()).unwrap(), "test").unwrap();
    for (full, node) in cluster.nodes[..3].iter().enumerate() {
        node.run("CONFIG SET maxmemory 1");
        for key in 0..60 {
            count(&cache, &format!("{full} {key}"), &Gate::default()).await;
            outlast(ms(20)).await;
        }
        assert_eq!(
            (log.lines_with("WARN").len(), log.lines_with("works again").len()),
            (full + 1, full)
        );
        assert!(cache.store().check().await.is_err());
        node.run("CONFIG SET maxmemory 0");
        until("it recovers", async || !cache.stats().degraded).await;
    }
}

#[tokio::test]
async fn a_store_outlives_the_only_node_in_its_url_and_logs_each_change_once() {
    let mut cluster = Cluster::start().await;
    let log = Log::capture();
    cluster.nodes.iter().for_each(|node| node.run("CONFIG SET cluster-require-full-coverage no"));
    let url = format!("redis+cluster://127.0.0.1:{}", cluster.nodes[0].port);
    let stores = [(); 2].map(|()| Store::open(&url).unwrap());
    exercise(&stores, "before").await;
    cluster.nodes[0].process.kill();
    let caches = stores.each_ref().map(|it| Cache::new(it, "test").unwrap());
    let mut key = 0;
    until("the replica has taken over", async || {
        key += 1;
        join_all(caches.iter().map(|it| count(it, &key.to_string(), &Gate::default()))).await;
        !cluster.nodes[3].keys("*:test:*").is_empty()
            && caches.iter().all(|it| !it.stats().degraded)
    })
    .await;
    exercise(&stores, "after").await;
    let lines = [log.lines_with("WARN message=redis"), log.lines_with("works again")];
    assert_eq!(lines.each_ref().map(Vec::len), [2, 2], "{lines:?}");
}

#[tokio::test]
async fn a_plain_url_for_a_cluster_node_is_one_clear_error() {
    let cluster = Cluster::start().await;
    let log = Log::capture();
    for node in &cluster.nodes[..3] {
        let cache = Cache::new(&node.store(), "test").unwrap();
        for key in 0..4 {
            let why = cache.store().check().await.unwrap_err().to_string();
            assert!(why.contains("redis+cluster://"), "{why}");
            assert_eq!(count(&cache, &key.to_string(), &Gate::default()).await, 1);
            outlast(ms(150)).await;
        }
    }
    assert_eq!((log.lines_with("WARN").len(), log.lines_with("works again").len()), (3, 0));
}

/// A sentinel that knows no others, and takes `primary` for the primary.
async fn lone_sentinel(primary: &Redis) -> Redis {
    Redis::configured(
        &format!("sentinel monitor main 127.0.0.1 {} 9", primary.port),
        &["--sentinel"],
    )
    .await
}

#[tokio::test]
async fn the_store_follows_the_majority_of_sentinels_that_disagree() {
    let old = Redis::start().await;
    let new = Redis::start().await;
    let sentinels =
        [lone_sentinel(&old).await, lone_sentinel(&new).await, lone_sentinel(&new).await];
    let hosts = sentinels.each_ref().map(|it| format!("127.0.0.1:{}", it.port)).join(",");
    // At first only the sentinel with the old view answers.
    sentinels[1..].iter().for_each(|sentinel| sentinel.process.freeze());
    let store = Store::open(&format!("redis+sentinel://{hosts}/main")).unwrap();
    let reaches = async |redis: &Redis| {
        let guard = Lock::new(&store, uuid::Uuid::new_v4()).try_acquire().await;
        guard.is_ok() && !redis.keys("lock:*").is_empty()
    };
    until("it uses the old primary", async || reaches(&old).await).await;
    sentinels[1..].iter().for_each(|sentinel| sentinel.process.thaw());
    until("it uses the new primary", async || reaches(&new).await).await;
}

#[tokio::test]
async fn a_sentinel_that_names_a_replica_is_not_believed() {
    let primary = Redis::start().await;
    let replica = Redis::configured(&format!("replicaof 127.0.0.1 {}", free_port()), &[]).await;
    let sentinels = [
        lone_sentinel(&replica).await,
        lone_sentinel(&replica).await,
        lone_sentinel(&primary).await,
    ];
    let hosts = sentinels.each_ref().map(|it| format!("127.0.0.1:{}", it.port)).join(",");
    let store = Store::open(&format!("redis+sentinel://{hosts}/main")).unwrap();
    until("it finds the primary", async || store.check().await.is_ok()).await;
}

#[tokio::test]
async fn slots_without_a_primary_degrade_only_their_own_keys() {
    let mut cluster = Cluster::configured("cluster-require-full-coverage no").await;
    let cache = || Cache::builder(&Store::open(&cluster.url()).unwrap(), "test").near_size(0);
    let cache = cache().build().unwrap();
    let keys = keys_by_shard(&cluster, &cache).await;
    let generation: usize = cluster.nodes[0].ask("CLUSTER KEYSLOT stampede:1:test:generation");
    let lost = (Cluster::first_owner(generation) + 1) % 3;
    let ids = [lost, lost + 3].map(|node| cluster.nodes[node].ask::<String>("CLUSTER MYID"));
    cluster.nodes[lost].process.kill();
    cluster.nodes[lost + 3].process.kill();
    let others = || (0..6).filter(|node| node % 3 != lost);
    for node in others() {
        for id in &ids {
            cluster.nodes[node].run(&format!("CLUSTER FORGET {id}"));
        }
    }
    until("it has loaded the slots", async || {
        cache.get::<u8>(&keys[lost][0]).await;
        cache.store().check().await.is_err_and(|why| why.to_string().contains("slot"))
    })
    .await;

    let log = Log::capture();
    for lost_key in &keys[lost] {
        assert_eq!(count(&cache, lost_key, &Gate::default()).await, 1);
        assert!(cache.stats().degraded);
        for key in keys[(lost + 1) % 3].iter().chain(&keys[(lost + 2) % 3]) {
            assert_eq!(cache.get(key).await, Some(0));
        }
    }
    assert_eq!(log.lines_with("WARN"), [""; 0]);

    let slots = (0..16384).filter(|slot| Cluster::first_owner(*slot) == lost);
    let slots: String = slots.map(|slot| format!(" {slot}")).collect();
    cluster.nodes[(lost + 1) % 3].run(&format!("CLUSTER ADDSLOTS{slots}"));
    until("the slots are back", async || cache.set(&keys[lost][0], LASTING, 1).await.is_ok()).await;
    until("it recovers", async || !cache.stats().degraded).await;
}

#[tokio::test]
async fn a_plain_url_is_degraded_once_its_cluster_gains_a_shard() {
    let first = Redis::configured("cluster-enabled yes", &[]).await;
    let second = Redis::configured("cluster-enabled yes", &[]).await;
    let slots: String = (0..16384).map(|slot| format!(" {slot}")).collect();
    first.run(&format!("CLUSTER ADDSLOTS{slots}"));
    first.run(&format!("CLUSTER MEET 127.0.0.1 {}", second.port));
    let is_ready = |node: &Redis| node.ask::<String>("CLUSTER INFO").contains("cluster_state:ok");
    until("the cluster is ready", async || is_ready(&first) && is_ready(&second)).await;
    let log = Log::capture();
    let cache = Cache::builder(&first.store(), "test").near_size(0).build().unwrap();
    cache.set("key", LASTING, 0).await.unwrap();

    // A single slot moves, so that only this key can show it.
    let slot: usize = first.ask(&format!("CLUSTER KEYSLOT {}", first.keys("*:entry:*")[0]));
    let id: String = second.ask("CLUSTER MYID");
    first.run("FLUSHALL");
    second.run(&format!("CLUSTER SETSLOT {slot} NODE {id}"));
    second.run("CLUSTER BUMPEPOCH");
    first.run(&format!("CLUSTER SETSLOT {slot} NODE {id}"));
    for _ in 0..4 {
        assert_eq!(count(&cache, "key", &Gate::default()).await, 1);
        outlast(ms(150)).await;
        assert!(cache.stats().degraded);
        let why = cache.store().check().await.unwrap_err().to_string();
        assert!(why.contains("redis+cluster://"), "{why}");
    }
    assert_eq!(log.lines_with("redis+cluster://").len(), 1);
    assert_eq!(log.lines_with("works again").len(), 0);
}
