//! The layer among axum's extractors and tower's other layers.

use std::convert::Infallible;
use std::net::SocketAddr;

use axum::body::Body;
use axum::extract::{ConnectInfo, Path, State};
use axum::routing::get;
use axum::{Extension, Router};
use http::{Request, Response};
use tower::{Service, ServiceBuilder, ServiceExt, service_fn};
use tower_stampede::{Cache, Policy, StampedeLayer, Store};

use crate::support::*;

crate::on_both_stores!(extractors_work_in_a_background_refresh);

fn request(path: &str) -> Request<Body> {
    Request::get(path).body(Body::empty()).unwrap()
}

fn layer() -> (Cache, StampedeLayer) {
    let cache = Cache::new(&Store::memory(), "test").unwrap();
    (cache.clone(), Site::layer(&cache))
}

async fn extractors_work_in_a_background_refresh(world: World) {
    let handler = async |Path(id): Path<u32>,
                         State(gate): State<Gate>,
                         Extension(word): Extension<&'static str>,
                         ConnectInfo(peer): ConnectInfo<SocketAddr>| {
        format!("{} {id} {word} {}", gate.pass().await, peer.ip())
    };
    let policy = Policy::fresh_for(BRIEF).stale_while_revalidate(HOUR);
    let site = world.routed(defaults, |cache, gate| {
        let router = Router::new().route("/{id}", get(handler)).with_state(gate);
        let layer = StampedeLayer::new(cache, policy).ignore_extension::<&str>();
        router.layer(layer).layer(Extension("outer"))
    });
    site.get("/7").await;
    outlast(BRIEF).await;
    site.gate.close();
    site.gate.release(2);
    assert_eq!(site.get("/7").await.outcome(), "hit; detail=stale");
    until("it is refreshed", async || site.get("/7").await.text() == "2 7 outer 127.0.0.1").await;
}

#[tokio::test]
async fn the_holder_gets_the_inner_error_and_the_waiters_a_500() {
    #[derive(Debug, PartialEq)]
    struct NotClone;

    let (cache, layer) = layer();
    let gate = Gate::closed();
    let inner = gate.clone();
    let service = ServiceBuilder::new().layer(layer).service_fn(move |_: Request<Body>| {
        let gate = inner.clone();
        async move {
            gate.pass().await;
            Err::<Response<Body>, _>(NotClone)
        }
    });
    let holder = tokio::spawn(service.clone().oneshot(request("/")));
    gate.reached(1).await;
    let waiter = tokio::spawn(service.oneshot(request("/")));
    until("one waits", async || cache.stats().waiters_now == 1).await;
    gate.open();
    assert_eq!(holder.await.unwrap().unwrap_err(), NotClone);
    assert_eq!(waiter.await.unwrap().unwrap().status(), 500);
}

fn gated(
    gate: &Gate,
) -> impl Service<Request<Body>, Response = Response<Body>, Error = Infallible, Future: Send>
+ Clone
+ use<> {
    let gate = gate.clone();
    service_fn(move |_| {
        let gate = gate.clone();
        async move { Ok(Response::new(gate.pass().await.to_string().into())) }
    })
}

#[tokio::test]
async fn hits_and_waiters_take_no_permit_from_a_limit_or_a_buffer() {
    let (cache, layer) = layer();
    let gate = Gate::default();
    let stack = ServiceBuilder::new().layer(layer).buffer(1).concurrency_limit(1).timeout(HOUR);
    let service = stack.service(gated(&gate));
    let ask = |path| tokio::spawn(service.clone().oneshot(request(path)));
    ask("/warm").await.unwrap().unwrap();

    gate.close();
    let herd: Vec<_> = (0..20).map(|_| ask("/cold")).collect();
    gate.reached(2).await;
    until("the others wait", async || cache.stats().waiters_now == 19).await;
    assert_eq!(soon(ask("/warm")).await.unwrap().unwrap().status(), 200);
    gate.open();
    for caller in herd {
        assert_eq!(soon(caller).await.unwrap().unwrap().status(), 200);
    }
    assert_eq!(gate.calls(), 2);
}

#[tokio::test]
async fn an_inner_timeout_reaches_the_holder_as_its_own_error() {
    let stack = ServiceBuilder::new().layer(layer().1).timeout(BRIEF);
    let error = stack.service(gated(&Gate::closed())).oneshot(request("/")).await.unwrap_err();
    assert!(error.is::<tower::timeout::error::Elapsed>());
}

#[tokio::test]
async fn an_outer_timeout_does_not_cancel_the_fill() {
    let gate = Gate::closed();
    let layer = layer().1;
    let patient = ServiceBuilder::new().layer(layer).service(gated(&gate));
    let hasty = ServiceBuilder::new().timeout(BRIEF).service(patient.clone());
    while gate.calls() == 0 {
        assert!(hasty.clone().oneshot(request("/")).await.is_err());
    }
    gate.open();
    assert_eq!(patient.oneshot(request("/")).await.unwrap().status(), 200);
    assert_eq!(gate.calls(), 1);
}

#[tokio::test]
async fn a_caller_that_is_not_polled_holds_up_nobody() {
    let store = Store::memory();
    let gate = Gate::default();
    let caches = [(); 2].map(|()| Cache::builder(&store, "test").wait(HOUR).compute_timeout(HOUR));
    let caches = caches.map(|cache| cache.max_local_computes(1).build().unwrap());
    let [mut first, mut second] = caches
        .each_ref()
        .map(|cache| ServiceBuilder::new().layer(Site::layer(cache)).service(gated(&gate)));
    // The caller waits for the process's only slot, and is no longer polled when it gets it.
    let blocker = Gate::closed();
    let _blocking = count(&caches[0], "blocker", &blocker);
    blocker.reached(1).await;
    let mut idle = Box::pin(first.call(request("/")));
    tokio::select! {
        _ = &mut idle => panic!("it has no slot"),
        () = until_waiting(&caches, 1) => {}
    }
    blocker.open();
    until("its flight has the lease", async || {
        let stats = caches[0].stats();
        stats.computes + stats.computes_now as u64 == 2
    })
    .await;

    assert_eq!(soon(second.call(request("/"))).await.unwrap().status(), 200);
    assert_eq!(idle.await.unwrap().status(), 200);
    assert_eq!(gate.calls(), 1);
}

#[test]
fn the_services_give_access_to_their_inner_service() {
    let cache = tower_stampede::Cache::new(&tower_stampede::Store::memory(), "test").unwrap();
    let mut plain = tower::Layer::layer(&Site::layer(&cache), 1);
    *plain.get_mut() += 1;
    assert_eq!((*plain.get_ref(), plain.into_inner()), (2, 2));
    let mut reads = tower::Layer::layer(&Site::layer(&cache).body_reads(|_| true), 1);
    *reads.get_mut() += 1;
    assert_eq!((*reads.get_ref(), reads.into_inner()), (2, 2));
}
