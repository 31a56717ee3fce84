//! Writes whose callers leave, and reads that turn out to be writes.

use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::routing::get;
use axum::{Extension, Router};
use tower::ServiceExt;
use tower_stampede::{Cache, Invalidations, StampedeLayer, Store};

use crate::support::*;

crate::on_both_stores!(
    a_write_goes_on_after_a_hang_up_and_invalidates_when_it_ends,
    a_read_that_returns_invalidations_makes_them_and_is_not_stored,
);

async fn a_write_goes_on_after_a_hang_up_and_invalidates_when_it_ends(world: World) {
    let commit = Gate::closed();
    let connection = Gate::default();
    let site = world.routed(defaults, |cache, gate| {
        let commit = commit.clone();
        let connection = connection.clone();
        let write = async move || {
            commit.pass().await;
            Extension(Invalidations::new().url("/list"))
        };
        let note_hang_up = move |request, next: axum::middleware::Next| {
            let connection = connection.clone();
            async move {
                let _inside = connection.enter().await;
                next.run(request).await
            }
        };
        Router::new()
            .fallback(get(async move || gate.pass().await.to_string()).put(write))
            .layer(Site::layer(cache))
            .layer(axum::middleware::from_fn(note_hang_up))
    });
    assert_eq!(site.get("/list").await.text(), "1");
    let write = site.get("/item").method("PUT").spawn();
    commit.reached(1).await;
    drop(write);
    until("the server drops the request", async || connection.inside() == 0).await;
    assert_eq!((commit.inside(), site.get("/list").await.text()), (1, "1"));
    commit.open();
    until("the list is new", async || site.at(1, "/list").await.text() == "2").await;
}

tokio::task_local!(static TRACE: u32);

#[tokio::test(start_paused = true)]
async fn a_write_has_compute_timeout_from_the_hang_up_and_none_before() {
    let cache = Cache::new(&Store::memory(), "test").unwrap();
    let plain = Site::layer(&cache);
    let cases: [(&[&StampedeLayer], bool); 3] = [
        (&[&plain], false),
        (&[&plain, &plain], false),
        (&[&plain.clone().finish_writes(true)], true),
    ];
    for (layers, goes_on) in cases {
        let commit = Gate::closed();
        let running = commit.clone();
        let write = async move || {
            assert_eq!(TRACE.get(), 7);
            running.pass().await.to_string()
        };
        let app = Router::new().fallback(write);
        let app = layers.iter().fold(app, |app, layer| app.layer((*layer).clone()));
        let write = TRACE.scope(7, app.oneshot(Request::put("/").body(Body::empty()).unwrap()));
        assert!(tokio::time::timeout(HOUR, write).await.is_err());
        tokio::time::sleep(Duration::from_secs(29)).await;
        assert_eq!(commit.inside(), 1);
        tokio::time::sleep(Duration::from_secs(2)).await;
        assert_eq!(commit.inside(), usize::from(goes_on));
    }
}

async fn a_read_that_returns_invalidations_makes_them_and_is_not_stored(world: World) {
    let site = world.routed(defaults, |cache, gate| {
        Router::new()
            .route("/list", get(async move || gate.pass().await.to_string()))
            .fallback(Extension(Invalidations::new().url("/list")))
            .layer(Site::layer(cache).body_reads(|_| true))
    });
    assert_eq!(site.get("/list").await.text(), "1");
    let purges = [
        (site.get("/purge"), "fwd=miss; detail=invalidations"),
        (site.get("/purge"), "fwd=bypass; detail=unshareable"),
        (site.get("/purge").header("cookie", "admin=1"), "fwd=bypass; detail=credentials"),
        (site.get("/other").header("range", "bytes=-1"), "fwd=bypass; detail=request"),
        (site.get("/search").method("POST").body("q"), "fwd=miss; detail=invalidations"),
    ];
    for ((purge, outcome), call) in purges.into_iter().zip(2..) {
        assert_eq!(purge.await.outcome(), outcome);
        assert_eq!(site.get("/list").await.text(), call.to_string());
    }
}
