//! A cluster has the proof that no message was missed, and the replay of lost invalidations.

use std::time::Duration;

use futures_util::future::join_all;
use tower_stampede::{Cache, Store};

use crate::support::*;

const NEAR_TTL: Duration = ms(600);

fn open(cluster: &Cluster) -> Cache {
    Cache::builder(&Store::open(&cluster.url()).unwrap(), "test")
        .near_ttl(NEAR_TTL)
        .build()
        .unwrap()
}

async fn read_all(cache: &Cache, gate: &Gate) -> Vec<usize> {
    join_all((0..30).map(|key| count_tagged(cache, &key.to_string(), &["row"], gate))).await
}

/// Returns the values once they are near hits after a whole `near_ttl` without a request.
async fn proven(cache: &Cache, gate: &Gate) -> Vec<usize> {
    until("the proof holds", async || {
        read_all(cache, gate).await;
        outlast(NEAR_TTL).await;
        let before = cache.stats().near_hits;
        read_all(cache, gate).await;
        cache.stats().near_hits == before + 30 && cache.stats().has_proof
    })
    .await;
    read_all(cache, gate).await
}

fn all_differ(old: &[usize], new: &[usize]) -> bool {
    old.iter().zip(new).all(|(old, new)| old != new)
}

async fn invalidate_each(cache: &Cache) {
    for key in 0..30 {
        cache.invalidate(&key.to_string()).await.unwrap();
    }
}

#[tokio::test]
async fn warm_keys_cost_at_most_forty_commands_a_second() {
    let cluster = Cluster::start().await;
    let cache = Cache::new(&Store::open(&cluster.url()).unwrap(), "test").unwrap();
    let gate = Gate::default();
    let all = async || {
        for keys in Vec::from_iter(0..1000).chunks(50) {
            let read = |key: &u32| count_tagged(&cache, &key.to_string(), &["row"], &gate);
            join_all(keys.iter().map(read)).await;
        }
    };
    proven(&cache, &gate).await;
    all().await;
    outlast(secs(1)).await;

    let monitors = Vec::from_iter(cluster.nodes[..3].iter().map(Redis::monitor));
    let began = std::time::Instant::now();
    for _ in 0..4 {
        outlast(secs(1)).await;
        all().await;
    }
    let commands: Vec<_> = monitors.into_iter().flat_map(|lines| lines()).collect();
    // One more heartbeat may fall into the time than its length accounts for.
    let most = 40.0 * began.elapsed().as_secs_f64() + 30.0;
    assert!(commands.len() as f64 <= most, "{}: {commands:#?}", commands.len());
}

#[tokio::test]
async fn a_lost_message_ends_the_proof_within_near_ttl() {
    let cluster = Cluster::configured("user mute on >pw ~* resetchannels +@all").await;
    let reader = open(&cluster);
    let url = cluster.url().replace("://", "://mute:pw@");
    let mute = Cache::builder(&Store::open(&url).unwrap(), "test").near_size(0).build().unwrap();
    let gate = Gate::default();
    for way in ["keys", "tag", "clear"] {
        let old = proven(&reader, &gate).await;
        match way {
            "keys" => invalidate_each(&mute).await,
            "tag" => mute.invalidate_tag("row").await.unwrap(),
            _ => mute.clear().await.unwrap(),
        }
        outlast(NEAR_TTL).await;
        assert!(all_differ(&old, &read_all(&reader, &gate).await), "{way}");
    }
}

#[tokio::test]
async fn a_flushed_shard_ends_the_proof() {
    let cluster = Cluster::start().await;
    let reader = open(&cluster);
    let gate = Gate::default();
    for shard in &cluster.nodes[..3] {
        proven(&reader, &gate).await;
        let lost = shard.keys("*:entry:*").len();
        let before = gate.calls();
        shard.run("FLUSHALL");
        outlast(NEAR_TTL).await;
        read_all(&reader, &gate).await;
        assert!(lost > 0 && gate.calls() >= before + lost);
    }
}

#[tokio::test]
async fn invalidations_that_a_failover_loses_are_replayed() {
    let mut cluster = Cluster::start().await;
    let reader = open(&cluster);
    let gate = Gate::default();
    let old = proven(&reader, &gate).await;
    let primary = cluster.nodes[1].keys("*").len();
    until("the replica has all", async || cluster.nodes[4].keys("*").len() == primary).await;
    // The replica cannot log in again, so it misses what follows.
    cluster.nodes[4].run("CONFIG SET masterauth wrong");
    cluster.nodes[1].run("CLIENT KILL TYPE replica");
    invalidate_each(&open(&cluster)).await;
    reader.catch_up().await.unwrap();
    cluster.nodes[1].process.kill();
    assert!(!cluster.nodes[4].keys("*:entry:*").is_empty());
    cluster.nodes[4].run("CLUSTER FAILOVER TAKEOVER");

    until("they are replayed", async || cluster.nodes[4].keys("*:entry:*").is_empty()).await;
    assert!(all_differ(&old, &read_all(&open(&cluster), &gate).await));
    proven(&reader, &gate).await;
}

#[tokio::test]
async fn no_write_is_missed_while_slots_move() {
    let cluster = Cluster::start().await;
    let reader = open(&cluster);
    let writer = open(&cluster);
    let gate = Gate::default();
    proven(&reader, &gate).await;
    let from = &cluster.nodes[0];
    let moved = [from.keys("*:invalidations:*"), from.keys("*:epoch")[..3].to_vec()].concat();
    for key in moved {
        let slot = from.ask(&format!("CLUSTER KEYSLOT {key}"));
        let write_and_read = async || {
            let old = read_all(&reader, &gate).await;
            let writes = (0..30).map(async |key| writer.invalidate(&key.to_string()).await);
            let written = join_all(writes).await;
            if reader.catch_up().await.is_ok() {
                let new = read_all(&reader, &gate).await;
                assert!((0..30).all(|key| written[key].is_err() || old[key] != new[key]));
            }
        };
        cluster.migrate(slot, write_and_read).await;
    }
    until("all is sent", async || writer.stats().pending_invalidations == 0).await;
    let old = proven(&reader, &gate).await;
    invalidate_each(&writer).await;
    reader.catch_up().await.unwrap();
    assert!(all_differ(&old, &read_all(&reader, &gate).await));
}
