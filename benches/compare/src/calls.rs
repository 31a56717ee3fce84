//! Hits and bypasses through `Service::call`, with no sockets.

use std::convert::Infallible;
use std::hint::black_box;
use std::sync::{Barrier, LazyLock};
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Request, Response, Uri, header};
use http_body_util::Full;
use tokio::runtime::Handle;
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_http_cache::prelude::{CacheLayer, InMemoryBackend};

use crate::support::{HOUR, Redis, chrome_headers};
use crate::{cores, heading, median, ratio, row};

const ROUNDS: usize = 41;
const CALLS: u32 = 20_000;

pub fn request(uri: Uri) -> Request<String> {
    let mut request = Request::new(String::new());
    *request.uri_mut() = uri;
    request.headers_mut().insert(header::HOST, HeaderValue::from_static("shop.example"));
    request
}

pub fn page(
    size: usize,
) -> impl Service<Request<String>, Response = Response<Full<Bytes>>, Error = Infallible, Future: Send>
+ Clone {
    service_fn(move |_| async move {
        let head = Response::builder().header("content-type", "application/json");
        Ok(head.body(Full::new(vec![7; size].into())).unwrap())
    })
}

fn plain() -> Request<String> {
    request(Uri::from_static("/products/7"))
}

/// Chrome's 25 headers, behind a CDN and a load balancer.
fn from_browser() -> Request<String> {
    static HEADERS: LazyLock<HeaderMap> = LazyLock::new(|| {
        let lines = chrome_headers(7).into_iter();
        lines.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
    });
    let mut request = plain();
    *request.headers_mut() = HEADERS.clone();
    request
}

fn with_cookie() -> Request<String> {
    let mut request = plain();
    request.headers_mut().insert(header::COOKIE, HeaderValue::from_static("id=1"));
    request
}

struct Entrant {
    label: &'static str,
    /// Returns the nanoseconds of CPU time for each call, making and dropping the request included.
    time: Box<dyn Fn() -> f64>,
}

/// Each of the services gets a thread and a core.
async fn entrant<S>(label: &'static str, ask: fn() -> Request<String>, services: Vec<S>) -> Entrant
where
    S: Service<Request<String>> + Clone + Send + 'static,
{
    for service in services.clone() {
        assert!(service.oneshot(ask()).await.is_ok());
    }
    let time = move || {
        let runtime = &Handle::current();
        let start = &Barrier::new(services.len());
        let total: Duration = std::thread::scope(|scope| {
            let spawn = |(core, service)| {
                scope.spawn(move || {
                    cores::pin_this_thread(&[core]);
                    start.wait();
                    runtime.block_on(time_calls(service, ask))
                })
            };
            let threads: Vec<_> = services.iter().cloned().enumerate().map(spawn).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).sum()
        });
        total.as_nanos() as f64 / f64::from(CALLS) / services.len() as f64
    };
    Entrant { label, time: Box::new(time) }
}

async fn time_calls<S>(mut service: S, ask: fn() -> Request<String>) -> Duration
where
    S: Service<Request<String>>,
{
    let began = cores::time_of_this_thread();
    for _ in 0..CALLS {
        assert!(black_box(service.call(ask()).await).is_ok());
    }
    cores::time_of_this_thread() - began
}

/// The entrants take turns, and the first is the baseline.
fn table(title: &str, entrants: &[Entrant]) {
    let mut times = vec![Vec::new(); entrants.len()];
    for _ in 0..ROUNDS {
        for (entrant, times) in entrants.iter().zip(&mut times) {
            times.push((entrant.time)());
        }
    }
    heading(&[title, "CPU time, ns", "Speed against the first"]);
    for (entrant, own) in entrants.iter().zip(&times) {
        row(entrant.label, [format!("{:.0}", median(own)), ratio(&times[0], own)]);
    }
}

/// A layer of that crate, with a cache and a namespace of its own.
macro_rules! layer {
    ($stampede:ident, $redis:expr) => {{
        let store = $stampede::Store::open(&$redis.url()).unwrap();
        let namespace = fastrand::u64(..).to_string();
        let cache = $stampede::Cache::builder(&store, &namespace).near_ttl(HOUR).build().unwrap();
        $stampede::StampedeLayer::new(&cache, $stampede::Policy::fresh_for(HOUR))
    }};
}

fn verifying(redis: &Redis) -> tower_stampede::StampedeLayer {
    let store = tower_stampede::Store::open(&redis.url()).unwrap();
    let cache =
        tower_stampede::Cache::builder(&store, "verifying").near_ttl(HOUR).verify_hits(0.001);
    tower_stampede::StampedeLayer::new(
        &cache.build().unwrap(),
        tower_stampede::Policy::fresh_for(HOUR),
    )
}

pub async fn run() {
    let redis = Redis::start().await;
    let today = |size| layer!(tower_stampede, redis).layer(page(size));
    let baseline = |size| layer!(baseline, redis).layer(page(size));
    let peer = CacheLayer::new(InMemoryBackend::new(100)).with_ttl(HOUR).layer(page(1 << 10));
    let router = || Router::<()>::new().route("/products/{id}", get(async || vec![7_u8; 1 << 10]));
    let today_in_router =
        || -> Router { router().layer(layer!(tower_stampede, redis)).with_state(()) };
    let baseline_in_router =
        || -> Router { router().layer(layer!(baseline, redis)).with_state(()) };

    let entrants = [
        entrant("baseline, 1 KiB", plain, vec![baseline(1 << 10)]).await,
        entrant("today, 1 KiB", plain, vec![today(1 << 10)]).await,
        entrant(
            "today, 1 KiB, with verify_hits(0.001)",
            plain,
            vec![verifying(&redis).layer(page(1 << 10))],
        )
        .await,
        entrant("today, 1 MiB", plain, vec![today(1 << 20)]).await,
        entrant("tower-http-cache-memory, 1 KiB", plain, vec![peer]).await,
    ];
    table("A near hit", &entrants);

    let entrants = [
        entrant("baseline", from_browser, vec![baseline(1 << 10)]).await,
        entrant("today", from_browser, vec![today(1 << 10)]).await,
    ];
    table("A browser's hit", &entrants);

    let entrants = [
        entrant("baseline", from_browser, vec![baseline_in_router()]).await,
        entrant("today", from_browser, vec![today_in_router()]).await,
    ];
    table("A browser's hit in a `Router`", &entrants);

    let entrants = [
        entrant("today, sharing nothing", plain, vec![today(1 << 10), today(1 << 10)]).await,
        entrant("today, one key", plain, vec![today(1 << 10); 2]).await,
        entrant("baseline, one key", plain, vec![baseline(1 << 10); 2]).await,
    ];
    table("Near hits on 2 threads", &entrants);

    let entrants = [
        entrant("baseline", with_cookie, vec![baseline(1 << 10)]).await,
        entrant("today", with_cookie, vec![today(1 << 10)]).await,
        entrant("no layer", with_cookie, vec![page(1 << 10)]).await,
    ];
    table("A bypass", &entrants);

    let entrants = [
        entrant("baseline", with_cookie, vec![baseline_in_router()]).await,
        entrant("today", with_cookie, vec![today_in_router()]).await,
        entrant("no layer", with_cookie, vec![router().with_state::<()>(())]).await,
    ];
    table("A bypass in a `Router`", &entrants);
}
