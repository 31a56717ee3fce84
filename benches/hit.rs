//! What the layer costs a request that needs no Redis. `benches/compare` sets it beside its peers.

use std::time::Duration;

use bytes::Bytes;
use divan::Bencher;
use futures_util::FutureExt;
use http::{Request, Response};
use http_body_util::{Empty, Full};
use tokio::runtime::Runtime;
use tower::{Layer, ServiceExt, service_fn};
use tower_stampede::{Cache, Policy, StampedeLayer, Store};

const HOUR: Duration = Duration::from_secs(3600);

fn main() {
    divan::main();
}

fn cache() -> Cache {
    Cache::builder(&Store::memory(), "bench").near_ttl(HOUR).build().unwrap()
}

fn call(bencher: Bencher, size: usize, header: (&'static str, &'static str)) {
    let body = Bytes::from(vec![7; size]);
    let answer = move |_| {
        let head = Response::builder().header("content-type", "application/json");
        std::future::ready(head.body(Full::new(body.clone())))
    };
    let service = StampedeLayer::new(&cache(), Policy::fresh_for(HOUR)).layer(service_fn(answer));
    let input = || {
        let request = Request::get("/products/7").header("host", "shop.example");
        (service.clone(), request.header(header.0, header.1).body(Empty::<Bytes>::new()).unwrap())
    };
    let (first, request) = input();
    Runtime::new().unwrap().block_on(first.oneshot(request)).unwrap();
    bencher
        .with_inputs(input)
        .bench_values(|(service, request)| service.oneshot(request).now_or_never().unwrap());
}

#[divan::bench(args = [1 << 10, 1 << 20])]
fn near_hit(bencher: Bencher, size: usize) {
    call(bencher, size, ("accept", "*/*"));
}

#[divan::bench]
fn bypass(bencher: Bencher) {
    call(bencher, 1 << 10, ("cookie", "id=1"));
}

#[divan::bench]
fn near_value(bencher: Bencher) {
    let cache = cache();
    let ask = || cache.get_or_compute("key", Policy::fresh_for(HOUR), async || Ok::<_, ()>(7));
    Runtime::new().unwrap().block_on(ask()).unwrap();
    bencher.bench(|| ask().now_or_never().unwrap());
}
