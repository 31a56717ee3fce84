//! The near cache under more keys than it can hold.

use std::time::Instant;

use futures_util::FutureExt;
use tower::{Layer, Service};
use tower_stampede::Cache;

use crate::calls::{page, request};
use crate::support::{HOUR, Redis, Site, resident_bytes};
use crate::{heading, median, row};

pub fn run() -> anyhow::Result<()> {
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

pub async fn traffic(keys: usize) -> anyhow::Result<()> {
    const CLIENTS: usize = 64;
    const REQUESTS: usize = 500_000;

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
