//! Hits through `Service::call`, with no sockets.

use std::convert::Infallible;
use std::hint::black_box;
use std::time::Instant;

use bytes::Bytes;
use futures_util::FutureExt;
use http::{HeaderValue, Request, Response, Uri, header};
use http_body_util::Full;
use tokio::runtime::Handle;
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_http_cache::prelude::{CacheLayer, InMemoryBackend};
use tower_stampede::Cache;

use crate::support::{HOUR, Redis, Site, resident_bytes};
use crate::{heading, median, ratio, row};

const ROUNDS: usize = 31;
const CALLS: usize = 200_000;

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

/// Gives what measures the nanoseconds for each hit, making and dropping the request included.
async fn timer<S>(threads: Vec<S>) -> Box<dyn Fn() -> f64>
where
    S: Service<Request<String>> + Clone + Send + 'static,
{
    let hot = || request(Uri::from_static("/products/7"));
    for service in threads.clone() {
        assert!(service.oneshot(hot()).await.is_ok());
    }
    Box::new(move || {
        let (began, runtime) = (Instant::now(), &Handle::current());
        std::thread::scope(|scope| {
            for mut service in threads.clone() {
                scope.spawn(move || {
                    runtime.block_on(async {
                        for _ in 0..CALLS {
                            assert!(black_box(service.call(hot()).await).is_ok());
                        }
                    })
                });
            }
        });
        began.elapsed().as_nanos() as f64 / (CALLS * threads.len()) as f64
    })
}

pub async fn run() {
    let redis = Redis::start().await;
    let ours = |name, size| {
        let cache = Cache::builder(&redis.store(), name).near_ttl(HOUR).build().unwrap();
        Site::layer(&cache).layer(page(size))
    };
    let theirs = CacheLayer::new(InMemoryBackend::new(100)).with_ttl(HOUR).layer(page(1 << 10));
    let mut entrants = [
        ("stampede, 1 KiB", timer(vec![ours("a", 1 << 10)]).await, Vec::new()),
        ("stampede, 1 MiB", timer(vec![ours("b", 1 << 20)]).await, Vec::new()),
        (
            "stampede, 1 KiB, one key on 2 threads",
            timer(vec![ours("c", 1 << 10); 2]).await,
            Vec::new(),
        ),
        (
            "stampede, 1 KiB, 2 threads that share nothing",
            timer(vec![ours("d", 1 << 10), ours("e", 1 << 10)]).await,
            Vec::new(),
        ),
        ("tower-http-cache-memory, 1 KiB", timer(vec![theirs]).await, Vec::new()),
    ];
    for _ in 0..ROUNDS {
        entrants.iter_mut().for_each(|(_, time, times)| times.push(time()));
    }
    heading(&["One hit through `Service::call`", "Nanoseconds", "Speed against the first"]);
    for (label, _, times) in &entrants {
        row(label, [format!("{:.0}", median(times)), ratio(&entrants[0].2, times)]);
    }
}

pub fn zipf() -> anyhow::Result<()> {
    heading(&[
        "Zipf traffic over",
        "Near hits",
        "Median near hit",
        "Memory growth, with a limit of 64 MiB",
    ]);
    for keys in ["100000", "1000000"] {
        // A process of its own, so that its memory starts from nothing.
        let status = std::process::Command::new(std::env::current_exe()?)
            .args(["traffic", keys])
            .status()?;
        anyhow::ensure!(status.success(), "the traffic failed");
    }
    Ok(())
}

pub async fn zipf_traffic(keys: usize) -> anyhow::Result<()> {
    const CLIENTS: usize = 64;
    const REQUESTS: usize = 2_000_000;

    let redis = Redis::start().await;
    let cache = Cache::builder(&redis.store(), "zipf").near_ttl(HOUR).build()?;
    let service = Site::layer(&cache).layer(page(1 << 10));
    let before = resident_bytes(std::process::id());
    let client = async |mut service: tower_stampede::Stampede<_>| {
        let mut times = Vec::new();
        for round in 0..REQUESTS / CLIENTS {
            // Log-uniform ranks are Zipf's law with an exponent of 1.
            let key = (keys as f64).powf(fastrand::f64()) as usize;
            let request = request(format!("/products/{key}").parse().unwrap());
            let began = Instant::now();
            let mut call = std::pin::pin!(service.call(request));
            match (&mut call).now_or_never() {
                Some(_) => times.extend((round % 100 == 0).then(|| began.elapsed())),
                None => drop(call.await),
            }
        }
        times
    };
    let clients = futures_util::stream::FuturesUnordered::from_iter(
        vec![service; CLIENTS].into_iter().map(client),
    );
    let times = futures_util::StreamExt::concat(clients).await;
    let growth = (resident_bytes(std::process::id()) - before) >> 20;
    let share = 100 * cache.stats().near_hits as usize / REQUESTS;
    row(
        format!("{keys} keys"),
        [format!("{share}%"), format!("{:?}", median(&times)), format!("{growth} MiB")],
    );
    Ok(())
}
