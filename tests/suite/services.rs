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

crate::on_both_stores!(
    extractors_work_in_a_background_refresh,
    an_inner_layer_passes_through_and_its_policy_applies,
    an_outer_layer_never_shares_what_an_inner_one_keeps_for_each_user,
    nested_keys_with_equal_values_stay_apart,
    an_inner_layers_omitted_header_is_not_stored,
);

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
        router.layer(StampedeLayer::new(cache, policy)).layer(Extension("outer"))
    });
    site.get("/7").await;
    outlast(BRIEF).await;
    site.gate.close();
    site.gate.release(2);
    assert_eq!(site.get("/7").await.outcome(), "hit; detail=stale");
    until("it is refreshed", async || site.get("/7").await.text() == "2 7 outer 127.0.0.1").await;
}

async fn an_inner_layer_passes_through_and_its_policy_applies(world: World) {
    let site = world.routed(defaults, |cache, gate| {
        Router::new()
            .fallback(async move || gate.pass().await.to_string())
            .layer(Site::layer(cache))
            .layer(StampedeLayer::new(cache, Policy::fresh_for(secs(0))))
    });
    assert_eq!(site.get("/").await.outcome(), "fwd=miss; stored");
    site.herd(2, "/").all_get("1").await;
}

async fn an_outer_layer_never_shares_what_an_inner_one_keeps_for_each_user(world: World) {
    let site = world.routed(defaults, |cache, _| {
        Router::new()
            .fallback(async |Extension(User(name))| name)
            .layer(Site::layer(cache).per_user(|user: &User| user.0.clone()))
            .layer(axum::middleware::map_request(sign_in))
            .layer(Site::layer(cache))
    });
    for name in ["ann", "bob", "ann"] {
        assert_eq!(site.get("/").header("x-name", name).await.text(), name);
    }
}

#[tokio::test]
async fn the_holder_gets_the_inner_error_and_the_waiters_a_500() {
    #[derive(Debug, PartialEq)]
    struct NotClone;

    let ((cache, layer), gate) = (layer(), Gate::closed());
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
    let ((cache, layer), gate) = (layer(), Gate::default());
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
    let (gate, layer) = (Gate::closed(), layer().1);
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
    let gate = Gate::default();
    let mut service = ServiceBuilder::new().layer(layer().1).service(gated(&gate));
    let mut idle = Box::pin(service.call(request("/")));
    assert!(futures_util::FutureExt::now_or_never(&mut idle).is_none());
    assert_eq!(soon(service.call(request("/"))).await.unwrap().status(), 200);
    assert_eq!(idle.await.unwrap().status(), 200);
    assert_eq!(gate.calls(), 1);
}

async fn nested_keys_with_equal_values_stay_apart(world: World) {
    let site = world.routed(defaults, |cache, _| {
        let keyed = |name| Site::layer(cache).key_header(http::HeaderName::from_static(name));
        Router::new()
            .fallback(async |headers: http::HeaderMap| headers["x-role"].as_bytes().to_vec())
            .layer(keyed("x-role"))
            .layer(keyed("x-tenant"))
    });
    for (tenant, role) in [("1", "1"), ("1", "2"), ("2", "3"), ("3", "1")] {
        let reply = site.get("/").header("x-tenant", tenant).header("x-role", role).await;
        assert_eq!(reply.text(), role);
    }
    assert!(site.caches[0].stats().near_hits + site.caches[0].stats().hits > 0);
}

async fn an_inner_layers_omitted_header_is_not_stored(world: World) {
    let site = world.routed(defaults, |cache, _| {
        let inner = Site::layer(cache).omit_header(http::HeaderName::from_static("x-own"));
        Router::new().fallback([("x-own", "1")]).layer(inner).layer(Site::layer(cache))
    });
    assert_eq!(site.get("/").await.header("x-own"), "1");
    assert_eq!(site.get("/").await.header("x-own"), "");
}
