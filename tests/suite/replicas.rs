//! `replica_lag`: a value from a replica that has not yet got the write is soon computed again.

use std::time::Duration;

use futures_util::future::join_all;
use tower_stampede::{Cache, CacheBuilder, Invalidations, Store};

use crate::cli::stampede;
use crate::support::*;

crate::on_both_stores!(
    each_kind_of_write_has_an_early_value_computed_again,
    results_of_an_early_value_are_computed_again,
    a_key_that_nobody_wrote_is_computed_once,
    a_herd_stays_coalesced_while_the_replica_lags,
);

const LAG: Duration = ms(700);

fn lagging(settings: CacheBuilder) -> CacheBuilder {
    settings.replica_lag(LAG)
}

/// The row stands for the replica. It gets the write only after the first compute has read it.
async fn is_computed_again(chain: &Chain, read: impl AsyncFn() -> usize) {
    let early = read().await;
    let queries = chain.row.queries.calls();
    chain.row.write();
    outlast(LAG).await;
    until("it has the new row", async || read().await == early + 1).await;
    assert_eq!(chain.row.queries.calls(), queries + 1);
}

async fn each_write_is_covered(reader: &Cache, open_writer: impl Fn() -> Cache) {
    let chain = Chain::new(reader, Via::Values);
    chain.read(0).await;
    for way in ["key", "tag", "stale key", "stale tag", "clear"] {
        let queries = chain.row.queries.calls();
        // The writer is gone at once, so only the store knows of the write.
        let writer = open_writer();
        let written = match way {
            "key" => writer.invalidate("level 0").await,
            "tag" => writer.invalidate_tag("row").await,
            "stale key" => writer.mark_stale("level 0").await,
            "stale tag" => writer.mark_tag_stale("row").await,
            _ => writer.clear().await,
        };
        written.unwrap();
        drop(writer);
        reader.catch_up().await.unwrap();
        chain.read(0).await;
        chain.row.queries.reached(queries + 1).await;
        is_computed_again(&chain, async || chain.read(0).await).await;
    }
}

async fn each_kind_of_write_has_an_early_value_computed_again(world: World) {
    each_write_is_covered(&world.cache_with(lagging), || world.cache()).await;
}

#[tokio::test]
async fn writes_are_covered_on_a_cluster() {
    let cluster = Cluster::start().await;
    let open = || Cache::builder(&Store::open(&cluster.url()).unwrap(), "test");
    each_write_is_covered(&lagging(open()).build().unwrap(), || open().build().unwrap()).await;
}

#[tokio::test]
async fn writes_are_covered_while_the_shard_with_their_record_fails_over() {
    let mut cluster = Cluster::configured("cluster-require-full-coverage no").await;
    let url = cluster.url();
    let open = || Cache::builder(&Store::open(&url).unwrap(), "test");
    let reader = open().replica_lag(secs(60)).build().unwrap();
    let writer = open().build().unwrap();
    let gate = Gate::default();
    count(&reader, "starts the records", &gate).await;
    writer.invalidate("starts the record of writes").await.unwrap();
    let shard = (0..3).find(|shard| !cluster.nodes[*shard].keys("*:written").is_empty()).unwrap();
    cluster.nodes[shard].process.kill();
    let mut written = Vec::new();
    for key in (0..20).map(|key| key.to_string()) {
        if writer.invalidate(&key).await.is_ok() {
            written.push(key);
        }
    }
    drop(writer);
    cluster.nodes[shard + 3].run("CLUSTER FAILOVER TAKEOVER");
    until("the cluster is whole", async || reader.store().check().await.is_ok()).await;
    assert!(written.len() > 5);
    for key in written {
        count(&reader, &key, &gate).await;
        let fresh_for = reader.inspect(&key).await.unwrap()[0].fresh_for;
        assert!(fresh_for < secs(65), "{key} is fresh for {fresh_for:?}");
    }
}

#[tokio::test]
async fn the_record_of_writes_is_bounded_and_forgets_nothing_that_matters() {
    let redis = Redis::start().await;
    let writer = Cache::new(&Redis::patient_store(&redis.url()), "test").unwrap();
    writer.set("first", LASTING, 0).await.unwrap();
    assert_eq!(redis.ask::<usize>("ZCARD stampede:1:test:written"), 1);
    let tags = (0..100_100).fold(Invalidations::new(), |all, tag| all.tag(tag.to_string()));
    writer.invalidate_all(tags).await.unwrap();
    assert!(redis.ask::<usize>("ZCARD stampede:1:test:written") <= 100_000);
    redis.run(&format!("DEL {}", redis.keys("*:entry:*")[0]));
    let reader = Cache::builder(&redis.store(), "test").replica_lag(secs(600)).build().unwrap();
    count(&reader, "first", &Gate::default()).await;
    assert!(reader.inspect("first").await.unwrap()[0].fresh_for <= secs(600));
}

#[tokio::test]
async fn the_tool_needs_no_setting() {
    let world = World::new(true, Default::default()).await;
    let url = world.redis.as_ref().unwrap().url();
    let chain = Chain::new(&world.cache_with(|cache| cache.replica_lag(secs(3))), Via::Values);
    assert_eq!(stampede(&url, "invalidate --tag row").await.0, 0);
    is_computed_again(&chain, async || chain.read(0).await).await;
}

async fn results_of_an_early_value_are_computed_again(world: World) {
    for is_tracking in [true, false] {
        for via in Via::ALL {
            let namespace = format!("{is_tracking}-{via:?}");
            let cache = lagging(Cache::builder(&world.store(), &namespace));
            let cache = cache.track_dependencies(is_tracking).serve_marked_stale(!is_tracking);
            let chain = Chain::new(&cache.build().unwrap(), via);
            let server = chain.serve(1);
            chain.cache.invalidate("level 0").await.unwrap();
            is_computed_again(&chain, async || shown_by(&server).await).await;
        }
    }
}

async fn a_key_that_nobody_wrote_is_computed_once(world: World) {
    let chain = Chain::new(&world.cache_with(lagging), Via::Values);
    chain.cache.invalidate("another key").await.unwrap();
    chain.cache.invalidate_tag("another tag").await.unwrap();
    chain.read(1).await;
    outlast(LAG).await;
    chain.read(1).await;
    assert_eq!((chain.cache.stats().near_hits + chain.cache.stats().hits), 1);
    assert_eq!(chain.row.queries.calls(), 1);
}

async fn a_herd_stays_coalesced_while_the_replica_lags(world: World) {
    let caches = [(); 2].map(|()| world.cache_with(lagging));
    let row = Row::default();
    let ask = |index: usize| {
        let row = row.clone();
        caches[index % 2].get_or_compute("key", LASTING, async move || row.query().await)
    };
    caches[0].invalidate("key").await.unwrap();
    join_all((0..50).map(ask)).await;
    row.write();
    until("all have the new row", async || {
        join_all((0..50).map(ask)).await.iter().all(|answer| *answer == Ok(1))
    })
    .await;
    assert!(row.queries.calls() <= 3, "{}", row.queries.calls());
}
