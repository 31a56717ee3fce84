//! `adaptive_recomputes` on real stores. How close it comes to the ideal is for the rule's own tests
//! and the benchmarks; these check that the reports and the limit find their way, on bad days too.

use std::collections::HashMap;
use std::ops::RangeBounds;

use futures_util::future::join_all;
use tower_stampede::{Cache, CacheBuilder, Store};

use crate::support::*;

const RULE: &str = "stampede:1:{test}:rule";
const SHARES: &str = "stampede:1:{test}:shares";
const FIRST_LIMIT: usize = 4;

/// Where the limit settles for 3 cores. That is 4 or 5, but a busy machine inflates the usual durations.
const LOW: usize = 12;

crate::on_both_stores!(
    the_limit_follows_the_origin,
    max_recomputes_is_the_ceiling,
    two_versions_keep_to_one_limit,
    a_burst_is_served_whole,
    nested_computes_and_batches_end_under_a_low_limit,
);

fn adaptive(cache: CacheBuilder) -> CacheBuilder {
    cache.adaptive_recomputes(true)
}

fn fleet_of<const N: usize>(store: impl Fn() -> Store) -> [Cache; N] {
    [(); N].map(|()| adaptive(Cache::builder(&store(), "test")).build().unwrap())
}

fn limit(cache: &Cache) -> usize {
    cache.stats().recompute_limit.unwrap()
}

async fn until_limit(cache: &Cache, wanted: impl RangeBounds<usize> + std::fmt::Debug) {
    until(&format!("the limit is in {wanted:?}"), async || wanted.contains(&limit(cache))).await;
}

async fn until_served(load: &Load, more: usize) {
    let wanted = load.served() + more;
    until(&format!("{more} more are served"), async || load.served() >= wanted).await;
}

async fn grows_and_shrinks(caches: &[Cache]) {
    let database = Database::with_cores(100);
    let _load = Load::on(caches, 60, "page", &database);
    until_limit(&caches[0], 30..).await;
    until("30 run at once", async || database.gate.peak() >= 30).await;
    database.capacity.lock().cores = 3;
    until_limit(&caches[1], ..=LOW).await;
    until("few run at once", async || database.peak_over(20).await <= LOW).await;
}

async fn the_limit_follows_the_origin(world: World) {
    let caches: [_; 2] = fleet_of(|| world.store());
    grows_and_shrinks(&caches).await;
    let diagnosis = world.cache().diagnose().await.unwrap();
    assert!(diagnosis.recompute_limit.is_some());
    assert!(diagnosis.usual_durations["page"] >= Database::COST / 2, "{diagnosis:?}");
}

#[tokio::test]
async fn it_works_on_a_cluster() {
    let cluster = Cluster::start().await;
    grows_and_shrinks(&fleet_of::<2>(|| Redis::patient_store(&cluster.url()))).await;
}

#[tokio::test]
async fn the_limit_outlasts_a_sentinel_failover() {
    let mut sentinels = Sentinels::start().await;
    let url = sentinels.url().replace("/main/2", "/main/0");
    let caches: [_; 2] = fleet_of(|| Store::open(&url).unwrap());
    let database = Database::with_cores(8);
    let load = Load::on(&caches, 60, "page", &database);
    until("the primary has a limit", async || !sentinels.primary.keys(RULE).is_empty()).await;
    sentinels.primary.process.kill();
    sentinels.until_replica_is_primary().await;
    until("the new primary has shares", async || sentinels.replica.keys(SHARES).len() == 1).await;
    until_served(&load, 100).await;
    database.capacity.lock().cores = 3;
    let is_low = async || {
        let diagnosis = caches[0].diagnose().await;
        diagnosis.is_ok_and(|diagnosis| diagnosis.recompute_limit.is_some_and(|limit| limit <= LOW))
    };
    until("the fleet's limit has followed", is_low).await;
}

#[tokio::test]
async fn it_needs_only_the_manuals_rights_and_every_key_expires() {
    let redis = Redis::start().await;
    redis.add_the_manuals_user("");
    let url = format!("redis://stampede:PASSWORD@127.0.0.1:{}", redis.port);
    let caches: [_; 2] = fleet_of(|| Redis::patient_store(&url));
    grows_and_shrinks(&caches).await;
    assert_eq!(caches[0].stats().redis_errors, 0);
    for key in redis.keys("stampede:1:{test}:*") {
        assert_ne!(redis.ask::<i64>(&format!("PTTL {key}")), -1, "{key}");
    }
}

async fn max_recomputes_is_the_ceiling(world: World) {
    let caches = [(); 2].map(|()| world.cache_with(|cache| adaptive(cache).max_recomputes(12)));
    let database = Database::with_cores(100);
    let load = Load::on(&caches, 40, "page", &database);
    until("12 run at once", async || database.gate.peak() >= 12).await;
    until_served(&load, 200).await;
    assert_eq!(database.gate.peak(), 12);
}

async fn two_versions_keep_to_one_limit(world: World) {
    let caches = ["old", "new"].map(|it| world.cache_with(|cache| adaptive(cache).version(it)));
    let database = Database::with_cores(100);
    database.gate.close();
    let _old_load = Load::on(&caches[..1], 20, "page", &database);
    database.gate.reached(FIRST_LIMIT).await;
    let new_load = Load::on(&caches[1..], 20, "page", &database);
    until_waiting(&caches, 40 - FIRST_LIMIT).await;
    // With a limit of its own, the new version would start as soon as Redis had answered.
    outlast(ms(300)).await;
    assert_eq!(database.gate.peak(), FIRST_LIMIT);
    database.gate.open();
    until_served(&new_load, 20).await;
}

async fn a_burst_is_served_whole(world: World) {
    // How long the burst takes is for the benchmark.
    let caches = [(); 2].map(|()| world.cache_with(|cache| adaptive(cache).wait(HOUR)));
    let gate = Gate::default();
    join_all((0..1000).map(|key| count(&caches[key % 2], &format!("{key}:"), &gate))).await;
    assert_eq!(gate.calls(), 1000);
}

async fn nested_computes_and_batches_end_under_a_low_limit(world: World) {
    let cache = world.cache_with(adaptive);
    let database = Database::with_cores(100);
    let load = Load::on(std::slice::from_ref(&cache), 8, "page", &database);
    until_served(&load, 30).await;
    database.capacity.lock().cores = 1;
    until_limit(&cache, ..=4).await;
    drop(load);

    let parent = async |number: usize| {
        let inner = cache.clone();
        let compute = async move || {
            let load = async |keys: Vec<String>| {
                Ok::<_, ()>(keys.into_iter().map(|key| (key, 1)).collect::<HashMap<_, usize>>())
            };
            let keys = [number, number + 1, number + 2].map(|key| format!("row:{key}"));
            let rows = inner.get_or_compute_many(keys, LASTING, load).await.unwrap();
            let child = async || Ok::<_, ()>(1_usize);
            Ok::<_, ()>(rows.len() + inner.get_or_compute("child", LASTING, child).await.unwrap())
        };
        cache.get_or_compute(&format!("parent:{number}"), LASTING, compute).await.unwrap()
    };
    assert_eq!(soon(join_all((0..20).map(parent))).await, [4; 20]);
    if let Some(redis) = &world.redis {
        until("no share is left", async || redis.slots_held() == 0).await;
    }
}

#[tokio::test]
async fn a_batch_reports_one_duration_for_its_size() {
    let [cache] = fleet_of(Store::memory).map(|cache| cache.with_name("row"));
    let load = async |keys: Vec<String>| {
        outlast(BRIEF).await;
        Ok::<_, ()>(keys.into_iter().map(|key| (key, 1)).collect::<HashMap<_, usize>>())
    };
    let is_known = async || {
        let keys = [(); 7].map(|()| format!("row:{}", fastrand::u64(..)));
        cache.get_or_compute_many(keys, LASTING, load).await.unwrap();
        let usual = cache.diagnose().await.unwrap().usual_durations;
        usual.get("row (up to 8 keys)").is_some_and(|usual| *usual >= BRIEF)
    };
    until("the batch has a usual duration", is_known).await;
}

#[tokio::test]
async fn quick_errors_lower_the_limit_and_it_returns_when_the_origin_does() {
    let redis = Redis::start().await;
    let caches: [_; 2] = fleet_of(|| redis.store());
    let database = Database::with_cores(100);
    let _load = Load::on(&caches, 60, "page", &database);
    until_limit(&caches[0], 30..).await;
    database.capacity.lock().pool = 10;
    until_limit(&caches[0], 5..=10).await;
    database.capacity.lock().pool = 0;
    let failures = || caches[0].stats().failed_computes["error"];
    let wanted = failures() + 400;
    until("the origin has been down for a while", async || failures() >= wanted).await;
    assert!(caches[0].diagnose().await.unwrap().usual_durations["page"] >= Database::COST / 2);
    database.capacity.lock().pool = usize::MAX;
    until_limit(&caches[0], 30..).await;
}

#[tokio::test]
async fn routes_that_fail_or_hang_leave_the_others_their_slots() {
    let redis = Redis::start().await;
    let caches: [_; 2] = fleet_of(|| redis.store());
    let [sound, failing, hanging] = [(); 3].map(|()| Database::with_cores(100));
    failing.capacity.lock().pool = 0;
    hanging.gate.close();
    let _first = Load::on(&caches, FIRST_LIMIT, "hangs", &hanging);
    hanging.gate.reached(FIRST_LIMIT).await;
    let _hanging = Load::on(&caches, 100, "hangs", &hanging);
    let _failing = Load::on(&caches, 10, "fails", &failing);
    let _pages = Load::on(&caches, 30, "page", &sound);
    until("20 pages run at once", async || sound.gate.inside() >= 20).await;
}

#[tokio::test]
async fn slower_queries_become_usual() {
    let redis = Redis::start().await;
    let caches: [_; 2] = fleet_of(|| redis.store());
    let database = Database::with_cores(100);
    let load = Load::on(&caches, 40, "page", &database);
    until_served(&load, 300).await;
    database.capacity.lock().cost = 3 * Database::COST;
    let usual = async || caches[0].diagnose().await.unwrap().usual_durations["page"];
    until("the usual duration has risen", async || usual().await > 2 * Database::COST).await;
    until_limit(&caches[0], 30..).await;
}

#[tokio::test]
async fn without_redis_each_process_goes_on_from_its_share_and_adapts() {
    let mut redis = Redis::start().await;
    let caches: [_; 2] = fleet_of(|| Store::open(&redis.url()).unwrap());
    let database = Database::with_cores(100);
    let _load = Load::on(&caches, 60, "page", &database);
    until("30 run at once", async || database.gate.peak() >= 30).await;
    database.capacity.lock().cores = 3;
    until_limit(&caches[0], ..=LOW).await;
    redis.process.kill();
    // The shares adapt one by one, and need not stay equal.
    let have_shares = async || caches.iter().map(limit).sum::<usize>() <= LOW + caches.len();
    until("each process has a share", have_shares).await;

    database.capacity.lock().cores = 100;
    until("30 run at once", async || database.gate.inside() >= 30).await;
    redis.restart().await;
    until("the fleet has a limit again", async || !redis.keys(RULE).is_empty()).await;
}

#[tokio::test]
async fn a_limit_that_is_lost_or_junk_is_restored() {
    let redis = Redis::start().await;
    let caches: [_; 2] = fleet_of(|| redis.store());
    let database = Database::with_cores(100);
    let load = Load::on(&caches, 60, "page", &database);
    for cache in &caches {
        // Beyond the number of callers nothing queues, so the limit need not grow further.
        until_limit(cache, 60..).await;
    }
    // With no calls under way, nothing but the loss can change the limit.
    drop(load);
    until("all have ended", async || redis.slots_held() == 0).await;
    let stored_after_a_miss = async |cache: &Cache| {
        count(cache, &fastrand::u64(..).to_string(), &Gate::default()).await;
        cache.diagnose().await.unwrap().recompute_limit
    };
    // A process that went idle before the leader's last decision hears of it with its next miss.
    let agree = async || {
        let stored = join_all(caches.iter().map(stored_after_a_miss)).await;
        caches.iter().all(|cache| stored == [Some(limit(cache)); 2])
    };
    until("both know the fleet's limit", agree).await;
    let before = limit(&caches[0]);
    redis.run("FLUSHALL");
    let restored = async || stored_after_a_miss(&caches[0]).await;
    until("the limit is back", async || restored().await == Some(before)).await;

    for key in ["shares", "rule"] {
        for junk in ["SET KEY junk", "LPUSH KEY junk", "ZADD KEY 1 junk"] {
            let key = format!("stampede:1:{{test}}:{key}");
            redis.run(&format!("DEL {key}"));
            let _ = redis.try_run::<()>(&junk.replace("KEY", &key).split(' ').collect::<Vec<_>>());
            until("the limit is back", async || restored().await.is_some()).await;
        }
    }
    assert_eq!(caches[0].stats().redis_errors, 0);
}

#[tokio::test]
async fn a_record_of_the_cap_can_neither_raise_it_nor_hold_it_for_good() {
    let redis = Redis::start().await;
    let record = "1 999 - gone 99999999999999 999 0 0 ";
    redis.try_run::<()>(&["SET", "stampede:1:{test}:cap", record]).unwrap();
    let cache = Cache::builder(&redis.store(), "test").max_recomputes(2).build().unwrap();
    count(&cache, "key", &Gate::default()).await;
    assert_eq!(limit(&cache), 2);
}

#[tokio::test]
async fn a_full_redis_still_has_a_limit_for_the_fleet() {
    let redis = Redis::start().await;
    let caches: [_; 2] = fleet_of(|| redis.store());
    caches[0].store().check().await.unwrap();
    redis.run("CONFIG SET maxmemory 1");
    grows_and_shrinks(&caches).await;
}

#[tokio::test]
async fn a_process_with_a_larger_fixed_cap_does_not_starve_the_others() {
    let redis = Redis::start().await;
    let fixed = [Cache::builder(&redis.store(), "test").max_recomputes(30).build().unwrap()];
    let database = Database::with_cores(100);
    let _hog = Load::on(&fixed, 60, "page", &database);
    until("it has its slots", async || database.gate.peak() == 30).await;
    let load = Load::on(&fleet_of::<1>(|| redis.store()), 10, "page", &database);
    until_served(&load, 100).await;
}

#[tokio::test]
async fn a_killed_process_loses_no_slot_and_the_tool_shows_the_limit() {
    let redis = Redis::start().await;
    let mut fleet = Fleet::of(2, &redis.url(), "--max-recomputes auto --lease 1s").await;
    let mut doomed = fleet.proxies.remove(0);
    fleet.gate.close();
    for key in 0..FIRST_LIMIT {
        tokio::spawn(doomed.client.get(&format!("/page/doomed{key}")).attempt());
    }
    fleet.gate.reached(FIRST_LIMIT).await;
    doomed.process.kill();
    fleet.gate.open();
    fleet.upstream.set_delay(ms(20));
    let herd = Herd::of(200, |key| fleet.proxies[0].client.get(&format!("/page/{key}")));
    assert!(herd.replies().await.iter().all(|reply| reply.status == 200));
    outlast(secs(1)).await;
    fleet.proxies[0].client.get("/page/last").await;
    until("no share is left", async || redis.slots_held() == 0).await;

    let mut tool = tokio::process::Command::new(env!("CARGO_BIN_EXE_stampede"));
    tool.args(["--redis", &redis.url(), "--namespace", "proxy", "limit"]);
    let shown = String::from_utf8(tool.output().await.unwrap().stdout).unwrap();
    assert!(shown.starts_with("limit: ") && shown.contains("usual duration of "), "{shown}");
}

#[tokio::test]
async fn a_miss_asks_for_no_slot_and_a_hit_for_no_share() {
    let redis = Redis::start().await;
    let [cache] = fleet_of(|| redis.store());
    let gate = Gate::default();
    let exchanges = async |times| {
        let commands = redis.monitor();
        for key in (0..200).cycle().take(times) {
            count(&cache, &format!("page:{key}"), &gate).await;
        }
        commands().iter().filter(|line| line.contains("EVAL") && line.contains(":shares")).count()
    };
    let of_misses = exchanges(200).await;
    assert!((1..50).contains(&of_misses), "{of_misses}");
    until("the share is given back", async || redis.slots_held() == 0).await;
    assert_eq!(exchanges(1000).await, 0);
}
