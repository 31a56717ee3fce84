//! `replica_lag`: a value from a replica that has not yet got the write is soon computed again.

use std::time::Duration;

use futures_util::future::join_all;
use tower_stampede::{Cache, CacheBuilder, Store};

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
    each_write_is_covered(&world.cache_with(lagging), || world.cache_with(lagging)).await;
}

#[tokio::test]
async fn writes_are_covered_on_a_cluster() {
    let cluster = Cluster::start().await;
    let open = || lagging(Cache::builder(&Store::open(&cluster.url()).unwrap(), "test"));
    each_write_is_covered(&open().build().unwrap(), || open().build().unwrap()).await;
}

#[tokio::test]
async fn the_tool_takes_the_setting() {
    let world = World::new(true, Default::default()).await;
    let url = world.redis.as_ref().unwrap().url();
    let chain = Chain::new(&world.cache_with(|cache| cache.replica_lag(secs(3))), Via::Values);
    assert_eq!(stampede(&url, "invalidate --tag row --replica-lag 3s").await.0, 0);
    is_computed_again(&chain, async || chain.read(0).await).await;
    let (code, text) = stampede(&url, "--replica-lag soon clear").await;
    assert!(code == 2 && text.contains("replica"), "{text}");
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
