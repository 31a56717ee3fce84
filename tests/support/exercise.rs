//! One pass over all that a store has to do.

use axum::Router;
use tower_stampede::{Cache, Lock, Store};

use super::{Gate, HOUR, Server, Site, count_tagged, until, until_waiting};

/// The two stores stand for two processes. With polls an hour apart, messages have to work.
pub async fn exercise(stores: &[Store; 2], namespace: &str) {
    let caches = stores.each_ref().map(|store| {
        let cache = Cache::builder(store, namespace).poll(HOUR).lease(HOUR).near_size(0);
        cache.max_recomputes(2).build().unwrap()
    });
    let gate = Gate::closed();
    let ask = |index: usize| count_tagged(&caches[index % 2], "key", &["row"], &gate);
    let herd: Vec<_> = (0..10).map(ask).collect();
    until_waiting(&caches, 9).await;
    gate.open();
    assert_eq!(futures_util::future::join_all(herd).await, [1; 10]);

    caches[0].invalidate_tag("row").await.unwrap();
    assert_eq!(ask(1).await, 2);
    caches[1].invalidate("key").await.unwrap();
    assert_eq!(ask(0).await, 3);
    caches[0].mark_stale("key").await.unwrap();
    until("it is refreshed", async || ask(1).await == 4).await;

    for cache in &caches {
        let gate = gate.clone();
        let varying = async move || ([("vary", "accept")], gate.pass().await.to_string());
        let server = Server::start(Router::new().fallback(varying).layer(Site::layer(cache)));
        for variant in ["5", "6"] {
            let ask = server.client(Default::default()).get("/").header("accept", variant);
            assert_eq!(ask.await.text(), variant);
        }
    }

    let [first, second] = stores.each_ref().map(|store| Lock::new(store, namespace).lease(HOUR));
    let guard = first.acquire().await.unwrap();
    guard.extend(2 * HOUR).await.unwrap();
    assert!(second.try_acquire().await.unwrap().is_none());
    let (next, released) = tokio::join!(second.acquire(), guard.release());
    assert!(released.unwrap() && next.unwrap().release().await.unwrap());
}
