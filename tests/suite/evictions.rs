//! An eviction is no invalidation, and never undoes one.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use axum::http::StatusCode;
use futures_util::future::join_all;
use tower_stampede::{Cache, Invalidations, Policy, StampedeLayer, Store};

use crate::support::*;

crate::on_both_stores!(
    a_crawl_of_variants_leaves_the_hot_ones_stale_copy,
    set_stores_nothing_after_shutdown
);

fn without_near_cache(redis: &Redis) -> Cache {
    Cache::builder(&redis.store(), "test").near_size(0).build().unwrap()
}

#[tokio::test]
async fn the_loss_of_any_key_brings_back_nothing_that_was_invalidated() {
    let redis = Redis::start().await;
    for way in ["clear", "second clear", "key", "tag"] {
        for lost in ["generation", "tags", "epoch", "invalidations", "entry:*"] {
            redis.run("FLUSHALL");
            let cache = without_near_cache(&redis);
            let gate = Gate::default();
            if way == "second clear" {
                cache.clear().await.unwrap();
            }
            count_tagged(&cache, "key", &["row"], &gate).await;
            match way {
                "key" => cache.invalidate("key").await.unwrap(),
                "tag" => cache.invalidate_tag("row").await.unwrap(),
                _ => cache.clear().await.unwrap(),
            }
            for key in redis.keys(&format!("*:{lost}")) {
                redis.run(&format!("DEL {key}"));
            }
            // The second reader comes after a fill has made the lost record anew.
            for filler in ["one", "two"] {
                let reader = without_near_cache(&redis);
                assert_eq!(reader.get::<usize>("key").await, None, "{way}, {lost}");
                count_tagged(&reader, filler, &["row"], &gate).await;
            }
        }
    }
}

#[tokio::test]
async fn a_copy_from_before_a_gap_in_the_messages_is_no_hit_in_a_later_pause() {
    let redis = Redis::start().await;
    let wire = Wire::to(&redis).await;
    let reader = Cache::builder(&Store::open(&wire.url).unwrap(), "test").near_ttl(ms(200));
    let reader = reader.build().unwrap();
    until_listening(&redis, 1).await;
    let gate = Gate::default();
    let all = || join_all((0..20).map(|key| count(&reader, &key.to_string(), &gate)));
    all().await;

    wire.lose_messages_with(":invalidated");
    let purge = (0..20).fold(Invalidations::new(), |all, key| all.key(key.to_string()));
    without_near_cache(&redis).invalidate_all(purge).await.unwrap();
    redis.run("CLIENT KILL TYPE pubsub");
    outlast(secs(1)).await;
    redis.process.freeze();
    let values = all().await;
    redis.process.thaw();
    assert!(values.iter().all(|value| *value > 20), "{values:?}");
}

/// A page that varies by agent, and whose origin fails once the flag is set.
fn failing_site(world: &World) -> (Site, Arc<AtomicBool>) {
    let is_failing = Arc::new(AtomicBool::new(false));
    let flag = is_failing.clone();
    let policy = Policy::fresh_for(secs(2)).jitter(0.0).unwrap().stale_if_error(HOUR);
    let answer = move |call: usize, _: &_| {
        let status = if flag.load(SeqCst) { StatusCode::BAD_GATEWAY } else { StatusCode::OK };
        (status, [("vary", "user-agent")], call.to_string())
    };
    (world.site_with(defaults, |cache| StampedeLayer::new(cache, policy), answer), is_failing)
}

async fn a_crawl_of_variants_leaves_the_hot_ones_stale_copy(world: World) {
    let (site, is_failing) = failing_site(&world);
    let visit = |agent: &str| site.get("/").header("user-agent", agent);
    if let Some(redis) = &world.redis {
        until_listening(redis, 2).await;
    }
    for _ in 0..3 {
        visit("browser").await;
    }
    for crawler in 0..70 {
        visit(&format!("crawler {crawler}")).await;
    }
    is_failing.store(true, SeqCst);
    outlast(secs(2)).await;
    Herd::of(200, |_| visit("browser")).all_get("1").await;
    assert!(site.gate.calls() <= 74, "{}", site.gate.calls());
}

#[tokio::test]
async fn an_entry_that_was_evicted_and_then_invalidated_unheard_is_no_fallback() {
    let redis = Redis::start().await;
    let wire = Wire::to(&redis).await;
    let cache = Cache::new(&wire.store, "test").unwrap();
    until_listening(&redis, 1).await;
    cache.catch_up().await.unwrap();
    let policy = Policy::fresh_for(ms(100)).stale_if_error(HOUR);
    let chain = Chain { policy, ..Chain::new(&cache, Via::Values) };
    chain.read(0).await;
    redis.run(&format!("DEL {}", redis.keys("*:entry:*")[0]));
    wire.lose_messages_with(":invalidated");
    without_near_cache(&redis).invalidate_tag("row").await.unwrap();
    chain.row.fail();
    outlast(ms(100)).await;
    assert!(chain.try_read(0).await.is_err());
}

#[tokio::test]
async fn near_hits_keep_an_entry_from_looking_idle_to_redis() {
    let redis = Redis::start().await;
    let cache = Cache::builder(&redis.store(), "test").near_ttl(ms(200)).build().unwrap();
    until_listening(&redis, 1).await;
    cache.catch_up().await.unwrap();
    cache.set("hot", LASTING, 1).await.unwrap();
    let hot = [redis.keys("*:entry:*"), redis.keys("*:epoch")].concat();
    cache.set("cold", LASTING, 1).await.unwrap();
    let cold = redis.keys("*:entry:*").into_iter().find(|key| !hot.contains(key)).unwrap();
    let idle = |key: &str| redis.ask::<u64>(&format!("OBJECT IDLETIME {key}"));
    until("the cold entry is idle", async || {
        cache.get::<usize>("hot").await.unwrap();
        idle(&cold) >= 4
    })
    .await;
    assert!(hot.iter().all(|key| idle(key) <= 2));
}

#[tokio::test]
async fn a_process_that_missed_the_second_clear_leaves_a_live_lease_alone() {
    let cluster = Cluster::start().await;
    let redis = Redis::start().await;
    for url in [redis.url(), cluster.url()] {
        let open = || Cache::builder(&Store::open(&url).unwrap(), "test").near_ttl(HOUR);
        let holder = open().build().unwrap();
        holder.clear().await.unwrap();
        let deaf = open().build().unwrap();
        count(&deaf, "learns the generation", &Gate::default()).await;
        // A clear without its message.
        for node in cluster.nodes[..3].iter().chain([&redis]) {
            for key in node.keys("*:generation") {
                node.run(&format!("SET {key} 0123456789abcdef KEEPTTL"));
            }
        }
        let holder = open().build().unwrap();
        let gate = Gate::closed();
        let first = count(&holder, "key", &gate);
        gate.reached(1).await;
        let second = count(&deaf, "key", &gate);
        until_waiting(std::slice::from_ref(&deaf), 1).await;
        outlast(ms(200)).await;
        gate.open();
        assert_eq!((first.await, second.await, gate.calls()), (1, 1, 1), "{url}");
    }
}

async fn set_stores_nothing_after_shutdown(world: World) {
    let cache = world.cache();
    cache.set("key", LASTING, 1).await.unwrap();
    cache.shutdown(BRIEF).await;
    let _ = cache.set("key", LASTING, 2).await;
    assert_eq!(world.cache().get::<usize>("key").await, None);
}

#[tokio::test]
async fn near_hits_keep_a_clusters_generation_and_tags_from_looking_idle() {
    let cluster = Cluster::start().await;
    let store = Store::open(&cluster.url()).unwrap();
    let cache = Cache::builder(&store, "test").near_ttl(ms(400)).build().unwrap();
    let gate = Gate::default();
    until("it has the proof", async || {
        count_tagged(&cache, "hot", &["row"], &gate).await;
        cache.stats().has_proof
    })
    .await;
    let idle = |key: &str| {
        let ask = |node: &Redis| node.try_run::<u64>(&["OBJECT", "IDLETIME", key]).ok();
        cluster.nodes[..3].iter().find_map(ask).unwrap()
    };
    let set = |node: &Redis| node.try_run::<()>(&["SET", "cold", "1"]).is_ok();
    assert!(cluster.nodes[..3].iter().any(set));
    until("an unused key is idle", async || {
        count_tagged(&cache, "hot", &["row"], &gate).await;
        idle("cold") >= 6
    })
    .await;
    for record in ["generation", "tags"] {
        assert!(idle(&format!("stampede:1:test:{record}")) <= 2, "{record}");
    }
}
