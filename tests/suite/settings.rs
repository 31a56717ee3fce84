//! Settings that cannot work, and settings from a user's configuration.

use std::time::Duration;

use serde::de::DeserializeOwned;
use tower_stampede::{Cache, CacheBuilder, Lock, Policy, Settings, Store, StoreBuilder};

use crate::support::*;

#[track_caller]
fn assert_names<T>(result: Result<T, impl ToString>, name: &str) {
    let error = result.err().expect(name).to_string();
    assert!(error.contains(&format!("`{name}`")) && !error.contains("hunter2"), "{error}");
}

fn read<T: DeserializeOwned>(fields: &str) -> serde_json::Result<T> {
    serde_json::from_str(&format!("{{ {fields} }}"))
}

#[tokio::test]
async fn an_impossible_setting_is_an_error_that_names_it() {
    let store = Store::memory();
    let zero = Duration::ZERO;
    let cache = || Cache::builder(&store, "test");
    let cases: [(CacheBuilder, _); 9] = [
        (cache().lease(zero), "lease"),
        (cache().wait(Duration::MAX), "wait"),
        (cache().poll(zero), "poll"),
        (cache().compute_timeout(zero), "compute_timeout"),
        (cache().max_lifetime(zero), "max_lifetime"),
        (cache().max_recomputes(0), "max_recomputes"),
        (cache().max_body(usize::MAX), "max_body"),
        (Cache::builder(&store, ""), "namespace"),
        (Cache::builder(&store, "a{b}"), "namespace"),
    ];
    for (builder, name) in cases {
        assert_names(builder.build(), name);
    }
    assert_names(LASTING.jitter(f64::NAN), "jitter");
    assert_names(Lock::new(&store, "a").lease(zero).acquire().await, "lease");
    assert_names(Lock::new(&store, "a").wait(Duration::MAX).acquire().await, "wait");
    assert_names(Store::builder("redis://127.0.0.1").redis_timeout(zero).build(), "redis_timeout");
    assert_names(Store::open("redis://:hunter2@127.0.0.1:port"), "url");
    assert_names(Store::open("memory://?limit=much"), "url");
    let junk = Store::builder("rediss://127.0.0.1").root_certificates("junk");
    assert_names(junk.build(), "root_certificates");
}

#[tokio::test]
async fn the_largest_settings_work() {
    let redis = Redis::start().await;
    let years = secs(10 * 365 * 24 * 3600);
    let most = usize::MAX;
    let cache = Cache::builder(&redis.store(), "test").lease(years).wait(years).poll(years);
    let cache = cache.compute_timeout(years).max_lifetime(years).near_ttl(years).near_size(most);
    let cache = cache.max_recomputes(most).max_variants(most).max_local_computes(most);
    let cache = cache.build().unwrap();
    let policy = Policy::fresh_for(Duration::MAX);
    assert_eq!(cache.get_or_compute("key", policy, async || Ok::<_, ()>(1)).await, Ok(1));
    assert_eq!(redis.keys("*:entry:*").len(), 1);
}

#[test]
fn a_configuration_gives_what_the_builders_do() {
    let policy = read(r#""fresh_for": "1h", "stale_if_error": "1m 30s", "jitter": 0"#);
    assert_eq!(LASTING.stale_if_error(secs(90)).jitter(0.0).ok(), policy.ok());

    let cache = || Cache::builder(&Store::memory(), "test");
    let settings = read(r#""lease": "500ms", "max_recomputes": 8"#).unwrap();
    let [configured, built] =
        [cache().settings(settings), cache().lease(ms(500)).max_recomputes(8)];
    assert_eq!(format!("{configured:?}"), format!("{built:?}"));
    assert_eq!(read::<Settings>(r#""max_recomputes": null"#).unwrap(), Settings::default());

    let store: StoreBuilder =
        read(r#""url": "redis://:hunter2@127.0.0.1", "redis_timeout": "1s""#).unwrap();
    assert!(!format!("{store:?}").contains("hunter2"));
}

#[test]
fn an_unknown_or_impossible_field_is_an_error_that_names_it() {
    assert_names(read::<Policy>(r#""fresh_for": "1s", "stale": "1s""#), "stale");
    assert_names(read::<Policy>(r#""fresh_for": 30"#), "fresh_for");
    assert_names(read::<Policy>(r#""fresh_for": "1s", "jitter": 2"#), "jitter");
    assert_names(read::<Policy>(r#""fresh_for": "1s", "jitter": "much""#), "jitter");
    assert_names(read::<Policy>(r#""fresh_for": "1s", "early_refresh": 1"#), "early_refresh");
    assert_names(read::<Policy>(""), "fresh_for");
    assert_names(read::<Settings>(r#""leas": "1s""#), "leas");
    assert_names(read::<Settings>(r#""lease": "0s""#), "lease");
    assert_names(read::<Settings>(r#""wait": "soon""#), "wait");
    assert_names(read::<Settings>(r#""max_waiters": -1"#), "max_waiters");
    assert_names(read::<Settings>(r#""pass_after_wait": "yes""#), "pass_after_wait");
    assert_names(read::<StoreBuilder>(r#""url": 6379"#), "url");
}

#[tokio::test]
async fn the_memory_store_keeps_to_its_limit_and_drops_the_least_used() {
    let cache =
        Cache::builder(&Store::memory_with_limit(100_000), "test").near_size(0).build().unwrap();
    let mut kept = 0;
    for key in 0..100 {
        cache.set(&key.to_string(), LASTING, "x".repeat(10_000)).await.unwrap();
        assert!(cache.get::<String>("0").await.is_some());
    }
    for key in 0..100 {
        kept += cache.get::<String>(&key.to_string()).await.map_or(0, |text| text.len());
    }
    assert!((50_000..=100_000).contains(&kept), "{kept}");
}

#[tokio::test]
async fn a_cache_that_is_switched_off_still_invalidates() {
    let world = World::new(true, Default::default()).await;
    let on = world.site_with(|cache| cache.near_size(0), Site::layer, numbered);
    let settings = |cache: CacheBuilder| cache.settings(read(r#""enabled": false"#).unwrap());
    let off = world.site_with(settings, Site::layer, |_, _| "uncached");
    let gate = Gate::default();
    on.get("/").await;
    on.caches[0].set("key", LASTING, 7).await.unwrap();

    let reply = off.get("/").await;
    assert_eq!((reply.text(), reply.outcome()), ("uncached", "fwd=bypass; detail=disabled"));
    assert_eq!(
        [count(&off.caches[0], "key", &gate).await, count(&off.caches[0], "key", &gate).await],
        [1, 2]
    );
    assert_eq!((on.get("/").await.text(), on.caches[0].get("key").await), ("1", Some(7)));

    off.get("/").method("PUT").await;
    off.caches[0].set("key", LASTING, 8).await.unwrap();
    assert_eq!((on.get("/").await.text(), on.caches[0].get::<u8>("key").await), ("2", None));
}

#[tokio::test(start_paused = true)]
async fn a_policy_beyond_max_lifetime_keeps_its_jitter_and_a_stale_window() {
    let cache = Cache::new(&Store::memory(), "test").unwrap();
    let policy = Policy::fresh_for(7 * 24 * HOUR).stale_if_error(HOUR);
    let pages = axum::Router::new().fallback(async || "page");
    let pages = pages.layer(tower_stampede::StampedeLayer::new(&cache, policy));
    let load =
        async |keys: Vec<String>| Ok::<Vec<_>, ()>(keys.into_iter().map(|key| (key, 1)).collect());
    cache
        .get_or_compute_many((0..20).map(|key| format!("batch {key}")), policy, load)
        .await
        .unwrap();
    let mut ends: [Vec<u64>; 3] = Default::default();
    for key in 0..20 {
        let url = format!("http://shop.example/{key}");
        let request = http::Request::get(&url).body(axum::body::Body::empty()).unwrap();
        tower::ServiceExt::oneshot(pages.clone(), request).await.unwrap();
        cache.get_or_compute(&url, policy, async || Ok::<_, ()>(1)).await.unwrap();
        let batch = format!("batch {key}");
        let found =
            [cache.inspect(&url).await, cache.inspect_url(&url).await, cache.inspect(&batch).await];
        for (ends, found) in ends.iter_mut().zip(found) {
            let entry = found.unwrap().remove(0);
            assert!(entry.kept_for <= 24 * HOUR && entry.kept_for - entry.fresh_for > secs(3599));
            ends.push((entry.age + entry.fresh_for).as_secs());
        }
    }
    let [values, pages, batch] =
        ends.map(|ends| ends.iter().max().unwrap() - ends.iter().min().unwrap());
    assert!(values > 1800 && pages > 1800 && batch <= 1, "{values} {pages} {batch}");
}

#[tokio::test]
async fn an_impossible_version_or_share_is_an_error_that_names_it() {
    let cache = || Cache::builder(&Store::memory(), "test");
    for version in ["", " ", "\n", "a\nb", "a\0b", "a\u{1b}[0m", "a\u{85}b", &"é".repeat(65)] {
        assert_names(cache().version(version).build(), "version");
        let field = format!(r#""version": {}"#, serde_json::Value::from(version));
        assert_names(read::<Settings>(&field), "version");
    }
    for no_text in ["7", "1.10", "true", "[]"] {
        assert_names(read::<Settings>(&format!(r#""version": {no_text}"#)), "version");
    }
    for share in [f64::NAN, f64::INFINITY, 2.0, -1.0, 1.0001] {
        assert_names(cache().verify_hits(share).build(), "verify_hits");
    }
    for share in ["2", "-1", "\"NaN\"", "\"1%\"", "true", "null"] {
        assert_names(read::<Settings>(&format!(r#""verify_hits": {share}"#)), "verify_hits");
    }
    assert_names(read::<Settings>(r#""shadow": "yes""#), "shadow");
}

#[test]
fn a_configuration_sets_the_version_the_share_and_the_shadow() {
    let cache = || Cache::builder(&Store::memory(), "test");
    let settings = read(r#""version": "7", "verify_hits": 1, "shadow": true"#).unwrap();
    let built = cache().version("7").verify_hits(1.0).shadow(true);
    assert_eq!(format!("{:?}", cache().settings(settings)), format!("{built:?}"));
    let off = read::<Settings>(r#""version": null, "verify_hits": 0, "shadow": false"#);
    assert_eq!(off.unwrap(), Settings::default());
}

#[tokio::test]
async fn a_line_break_after_a_version_does_not_count() {
    let store = Store::memory();
    let cache = || Cache::builder(&store, "test");
    let longest = "é".repeat(64);
    cache().version(&longest).build().unwrap().set("key", LASTING, 7).await.unwrap();
    let configured = cache().settings(read(&format!(r#""version": "{longest}\r\n""#)).unwrap());
    for builder in [cache().version(format!("{longest}\n")), configured] {
        let cache = builder.build().unwrap();
        assert_eq!(cache.get("key").await, Some(7));
        assert_eq!(cache.inspect("key").await.unwrap()[0].version.as_ref(), Some(&longest));
    }
}
