//! Redis in trouble.

use tower_stampede::{Cache, Error, Store};

use crate::support::*;

macro_rules! in_each_outage {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            in_each_outage!($name: killed Killed, frozen Frozen, full Full, read_only ReadOnly,
                password_refused PasswordRefused);
        }
    )+};
    ($name:ident: $($test:ident $outage:ident),+) => {$(
        #[tokio::test]
        async fn $test() {
            super::$name(crate::support::Outage::$outage).await;
        }
    )+};
}

in_each_outage!(
    each_process_computes_once_and_the_fleet_recovers,
    a_fleet_starts_without_redis,
    trouble_in_the_middle_of_a_compute_fails_no_request,
    check_says_why,
    an_invalidation_holds_locally_and_is_replayed,
);

fn store(url: &str) -> Store {
    Store::open(url).unwrap()
}

async fn each_process_computes_once_and_the_fleet_recovers(outage: Outage) {
    let (mut redis, url) = Outage::redis().await;
    let fleet = Fleet::of_four(&url, "").await;
    fleet.herd(8, "/warm").all_get("answer 1").await;

    outage.begin(&mut redis);
    assert!(fleet.calls_for_herd(100, "/cold").await <= 4);
    let calls = fleet.gate.calls();
    // Past `near_ttl`.
    outlast(secs(1)).await;
    fleet.herd(8, "/warm").all_get("answer 1").await;
    assert!(fleet.herd(8, "/cold").replies().await.iter().all(|reply| reply.outcome() == "hit"));
    assert_eq!(fleet.gate.calls(), calls);
    fleet.until_metric("stampede_degraded", 4).await;

    outage.end(&mut redis).await;
    fleet.until_metric("stampede_degraded", 0).await;
    assert_eq!(fleet.calls_for_herd(100, "/later").await, 1);
    for proxy in &fleet.proxies {
        let log = proxy.process.output();
        let lines: Vec<_> = log.lines().filter(|line| line.contains("tower_stampede")).collect();
        assert!(
            matches!(lines[..], [down, up] if down.contains("cause=") && up.contains("again")),
            "{log}"
        );
        assert!(!log.contains(Outage::PASSWORD));
    }
}

async fn a_fleet_starts_without_redis(outage: Outage) {
    let (mut redis, url) = Outage::redis().await;
    outage.begin(&mut redis);
    let fleet = Fleet::of_four(&url, "").await;
    assert!(fleet.calls_for_herd(100, "/").await <= 4);
    outage.end(&mut redis).await;
    fleet.until_metric("stampede_degraded", 0).await;
    assert_eq!(fleet.calls_for_herd(100, "/later").await, 1);
}

async fn trouble_in_the_middle_of_a_compute_fails_no_request(outage: Outage) {
    let (mut redis, url) = Outage::redis().await;
    let fleet = Fleet::of_four(&url, "--lease 1h --wait 10s").await;
    fleet.gate.close();
    let herd = fleet.herd(100, "/");
    fleet.until_metric("stampede_waiters", 99).await;
    outage.begin(&mut redis);
    fleet.gate.open();
    assert!(herd.replies().await.iter().all(|reply| reply.status == 200));
    assert!(fleet.gate.calls() <= 4);
}

async fn check_says_why(outage: Outage) {
    let (mut redis, url) = Outage::redis().await;
    let store = store(&url);
    store.check().await.unwrap();
    outage.begin(&mut redis);
    let expected = match outage {
        Outage::Killed => "refused",
        Outage::Frozen => "no answer",
        Outage::Full => "maxmemory",
        Outage::ReadOnly => "read only",
        Outage::PasswordRefused => "password",
    };
    let why = store.check().await.unwrap_err().to_string();
    assert!(why.contains(expected) && !why.contains(Outage::PASSWORD), "{why}");
    outage.end(&mut redis).await;
    until("it passes", async || store.check().await.is_ok()).await;
}

async fn an_invalidation_holds_locally_and_is_replayed(outage: Outage) {
    let (mut redis, url) = Outage::redis().await;
    let cache = Cache::new(&store(&url), "test").unwrap();
    let gate = Gate::default();
    let ask = async || {
        (count(&cache, "key", &gate).await, count_tagged(&cache, "tagged", &["row"], &gate).await)
    };
    assert_eq!(ask().await, (1, 2));
    redis.run("SAVE");

    outage.begin(&mut redis);
    for result in [cache.invalidate("key").await, cache.invalidate_tag("row").await] {
        // A full Redis still takes invalidations.
        assert_eq!(matches!(result, Err(Error::Unavailable { .. })), outage != Outage::Full);
    }
    assert_eq!(ask().await, (3, 4));

    outage.end(&mut redis).await;
    let other = Cache::builder(&redis.store(), "test").near_size(0).build().unwrap();
    for key in ["key", "tagged"] {
        until("it is replayed", async || other.get::<usize>(key).await.is_none()).await;
    }
}

#[tokio::test]
async fn a_redis_that_takes_no_writes_still_serves_its_hits() {
    for outage in [Outage::Full, Outage::ReadOnly] {
        let (mut redis, url) = Outage::redis().await;
        let gate = Gate::default();
        count_tagged(&Cache::new(&store(&url), "test").unwrap(), "key", &["row"], &gate).await;
        outage.begin(&mut redis);
        let newcomer = Cache::new(&store(&url), "test").unwrap();
        assert_eq!(count(&newcomer, "key", &gate).await, 1);
        assert!(newcomer.stats().degraded);
    }
}

#[tokio::test]
async fn an_entry_that_runs_out_on_a_replica_is_a_miss() {
    let (mut redis, url) = Outage::redis().await;
    let cache = Cache::builder(&store(&url), "test").near_size(0).build().unwrap();
    cache.set("key", tower_stampede::Policy::fresh_for(secs(1)), 0).await.unwrap();
    Outage::ReadOnly.begin(&mut redis);
    outlast(secs(1)).await;
    assert_eq!(count(&cache, "key", &Gate::default()).await, 1);
}

#[tokio::test]
async fn known_trouble_costs_a_request_no_call() {
    let (mut redis, url) = Outage::redis().await;
    let cache = Cache::new(&store(&url), "test").unwrap();
    count(&cache, "warm", &Gate::default()).await;
    Outage::Frozen.begin(&mut redis);
    for key in ["a", "b", "c"] {
        count(&cache, key, &Gate::default()).await;
    }
    assert_eq!(cache.stats().redis_errors, 1);
}

#[tokio::test]
async fn a_write_is_answered_though_redis_did_not_take_its_invalidation() {
    let fleet = Fleet::of_four(&format!("redis://127.0.0.1:{}", free_port()), "").await;
    let proxy = &fleet.proxies[0];
    assert_eq!(proxy.client.get("/").await.text(), "answer 1");
    assert_eq!(proxy.client.get("/").method("POST").await.text(), "answer 2");
    assert_eq!(proxy.client.get("/").await.text(), "answer 3");
    assert_eq!(proxy.metric("stampede_failed_invalidations_total").await, 1);
    assert_eq!(proxy.metric("stampede_pending_invalidations").await, 1);
    assert!(proxy.process.output().contains("did not take an invalidation"));

    fleet.upstream.set_status(500);
    proxy.client.get("/failing").await;
    assert_eq!(proxy.metric("stampede_failed_computes_total").await, 1);
}

#[tokio::test]
async fn closed_connections_lost_scripts_and_lost_data_are_no_outage() {
    let redis = Redis::start().await;
    let fleet = Fleet::of_four(&redis.url(), "").await;
    assert_eq!(fleet.calls_for_herd(20, "/").await, 1);
    let mishaps =
        ["CLIENT KILL TYPE normal", "CLIENT KILL TYPE pubsub", "SCRIPT FLUSH", "FLUSHALL"];
    for (index, mishap) in mishaps.into_iter().enumerate() {
        redis.run(mishap);
        assert_eq!(fleet.calls_for_herd(20, &format!("/{index}")).await, 1, "{mishap}");
    }
    assert!(fleet.proxies.iter().all(|proxy| !proxy.process.output().contains("WARN")));
}

#[tokio::test]
async fn junk_under_any_key_costs_one_call() {
    let world = World::new(true, Default::default()).await;
    let redis = world.redis.as_ref().unwrap();
    let settings = |cache: tower_stampede::CacheBuilder| cache.near_size(0).max_recomputes(4);
    let site = world.site_with(settings, Site::layer, |call, _| {
        ([("vary", "accept"), ("cache-groups", "\"row\"")], call.to_string())
    });
    site.get("/").await;
    let mut keys = redis.keys("*");
    for entry in redis.keys("*:entry:*") {
        keys.extend(["lease", "outcome"].map(|kind| entry.replace("entry", kind)));
    }
    keys.extend(["slots", "deadlines"].map(|kind| format!("stampede:1:{{test}}:{kind}")));

    for junk in [
        "SET KEY junk",
        "SET KEY ",
        "SET KEY STP\u{1}0123456789abcdefg",
        "RPUSH KEY junk",
        "ZADD KEY 1 junk",
    ] {
        for key in &keys {
            redis.run(&format!("DEL {key}"));
            redis.run(&junk.replace("KEY", key));
            // A hit would touch only some of the keys.
            for must_miss in [false, true] {
                if must_miss {
                    site.caches[0].invalidate_tag("row").await.unwrap();
                }
                let before = site.gate.calls();
                assert!(site.herd(4, "/").replies().await.iter().all(|reply| reply.status == 200));
                assert_eq!(site.get("/").await.outcome(), "hit", "{junk} {key}");
                assert!(site.gate.calls() <= before + 1, "{junk} {key}");
            }
        }
    }
    assert!(site.caches.iter().all(|cache| cache.stats().redis_errors == 0));
}

#[tokio::test]
async fn the_rights_in_the_manual_are_enough() {
    let redis = Redis::start().await;
    redis.add_the_manuals_user("");
    let url = format!("redis://stampede:PASSWORD@127.0.0.1:{}/3", redis.port);
    exercise(&[Redis::patient_store(&url), Redis::patient_store(&url)], "test").await;
    assert_eq!(redis.ask::<Vec<redis::Value>>("ACL LOG"), []);
    assert!(!redis.info("db3").is_empty() && redis.keys("*").is_empty());
}

#[tokio::test]
async fn a_stale_copy_that_redis_never_took_is_refreshed() {
    for outage in [Outage::Full, Outage::ReadOnly, Outage::Killed] {
        let (mut redis, url) = Outage::redis().await;
        let gate = Gate::default();
        outage.begin(&mut redis);
        let cache = Cache::new(&store(&url), "test").unwrap();
        let policy = tower_stampede::Policy::fresh_for(BRIEF).stale_while_revalidate(HOUR);
        until("it is refreshed", async || {
            let gate = gate.clone();
            cache.get_or_compute("key", policy, async move || Ok::<_, ()>(gate.pass().await)).await
                != Ok(1)
        })
        .await;
    }
}

#[tokio::test]
async fn a_frozen_redis_does_not_use_up_wait() {
    let (mut redis, url) = Outage::redis().await;
    let cache =
        Cache::builder(&store(&url), "test").max_recomputes(8).wait(secs(0)).build().unwrap();
    assert_eq!(count(&cache, "idle", &Gate::default()).await, 1);
    Outage::Frozen.begin(&mut redis);
    assert_eq!(count(&cache, "frozen", &Gate::default()).await, 1);
}
