//! Keys that a thread hits so often that it gets a handle of its own to their copy.
//!
//! The clock is paused, so a handle goes only if the cache takes it away.

use std::sync::Arc;

use axum::Router;
use http::{HeaderMap, Request};
use http_body_util::BodyExt;
use tower::ServiceExt;
use tower_stampede::{Cache, Computed, Policy, Store};

use crate::support::*;

/// More than enough to make a key hot.
const HITS: usize = 100;

fn cache(near_size: usize) -> Cache {
    Cache::builder(&Store::memory(), "test").near_size(near_size).near_ttl(HOUR).build().unwrap()
}

async fn shared(cache: &Cache, key: &str, value: usize) -> Arc<usize> {
    let compute = async move || Ok::<_, ()>(Computed::new(LASTING, value));
    cache.get_or_compute_arc(key, compute).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_write_reaches_a_hot_key() {
    let cache = cache(1 << 20);
    for version in 0..3 {
        for _ in 0..HITS {
            assert_eq!(*shared(&cache, "key", version).await, version);
        }
        cache.invalidate("key").await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_refresh_replaces_a_hot_key_at_once() {
    let cache = cache(1 << 20);
    let gate = Gate::default();
    let policy = Policy::fresh_for(secs(60)).stale_while_revalidate(HOUR);
    let get = async || {
        let gate = gate.clone();
        let compute = async move || Ok::<_, ()>(gate.pass().await);
        cache.get_or_compute("key", policy, compute).await.unwrap()
    };
    get().await;
    outlast(secs(61)).await;
    gate.close();
    for _ in 0..HITS {
        assert_eq!(get().await, 1);
    }
    gate.open();
    outlast(ms(1)).await;
    assert_eq!(get().await, 2);
    assert_eq!(gate.calls(), 2);
}

#[tokio::test(start_paused = true)]
async fn an_evicted_hot_key_is_freed() {
    let cache = cache(1 << 17);
    for _ in 0..HITS {
        shared(&cache, "hot", 7).await;
    }
    let value = Arc::downgrade(&shared(&cache, "hot", 7).await);
    assert_eq!(value.strong_count(), 1);
    for key in 0..2000 {
        for _ in 0..4 {
            shared(&cache, &key.to_string(), key).await;
        }
    }
    assert_eq!(value.strong_count(), 0);
}

#[tokio::test(start_paused = true)]
async fn hot_pages_keep_their_variants_and_ranges() {
    let cache = cache(8 << 20);
    let page = async |headers: HeaderMap| {
        let language = headers["accept-language"].to_str().unwrap();
        let size = if language == "en" { 10 } else { 200_000 };
        ([("vary", "accept-language")], language.repeat(size))
    };
    let site = Router::new().fallback(page).layer(Site::layer(&cache));
    let get = async |language: &str, range: Option<&str>| {
        let mut request = Request::get("/").header("accept-language", language);
        if let Some(range) = range {
            request = request.header("range", range);
        }
        let response = site.clone().oneshot(request.body(String::new()).unwrap()).await.unwrap();
        response.into_body().collect().await.unwrap().to_bytes()
    };
    for _ in 0..HITS {
        assert_eq!(get("en", None).await, "en".repeat(10));
        assert_eq!(get("de", None).await.len(), 400_000);
        assert_eq!(get("en", Some("bytes=1-2")).await, "ne");
        assert_eq!(get("de", Some("bytes=1-2")).await, "ed");
    }
    assert_eq!(cache.stats().computed, 2);
}
