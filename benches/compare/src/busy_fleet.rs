//! A page of 100 ms that a large fleet reads and writes at random times.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use axum::Router;
use futures_util::future::join_all;
use http::Method;
use tokio::time::{Instant, sleep, sleep_until};

use crate::release::{Release, call};
use crate::support::{Gate, Redis, ms, secs};
use crate::{heading, median, percentile, row};

const SECONDS: usize = 8;
const READS: usize = 480 * SECONDS;
const WRITES: usize = 10 * SECONDS;

struct Answer {
    process: usize,
    asked: Instant,
    took: Duration,
    /// `None` if the request failed.
    version: Option<u64>,
}

pub async fn run() {
    heading(&[
        "A busy key",
        "Computes for each write",
        "Most at once",
        "Median",
        "p99",
        "Slowest",
        "Not served",
        "Too old",
    ]);
    for (release, size) in [(Release::Today, 24), (Release::Today, 96), (Release::Baseline, 24)] {
        measure(release, size).await;
    }
}

async fn measure(release: Release, size: usize) {
    let redis = Redis::start().await;
    let gate = Gate::default();
    let origin = origin(gate.clone());
    let mut fleet = Vec::new();
    for _ in 0..size {
        let process = release.process(&redis.url(), origin.clone());
        call(process.clone(), Method::GET, "/page".into()).await;
        fleet.push(process);
    }
    // Time for each process to send its first heartbeat.
    sleep(secs(1)).await;

    let before = gate.calls();
    let (reads, writes) = tokio::join!(
        at_random_times(&fleet, Method::GET, READS),
        at_random_times(&fleet, Method::POST, WRITES),
    );
    let times: Vec<_> = reads.iter().map(|read| read.took).collect();
    let slowest = times.iter().max().unwrap();
    let failed = reads.iter().chain(&writes).filter(|answer| answer.version.is_none());
    let too_old = reads.iter().filter(|read| writes.iter().any(|write| misses(read, write)));
    let cells = [
        format!("{:.2}", (gate.calls() - before) as f64 / WRITES as f64),
        gate.peak().to_string(),
        format!("{:.0?}", median(&times)),
        format!("{:.0?}", percentile(&times, 99)),
        format!("{slowest:.0?}"),
        failed.count().to_string(),
        too_old.count().to_string(),
    ];
    row(format!("{size} caches, {release}"), cells);
}

/// A write must show at once in its own process, and elsewhere within `near_ttl`.
fn misses(read: &Answer, write: &Answer) -> bool {
    let lag = if read.process == write.process { Duration::ZERO } else { secs(1) };
    let is_due = write.asked + write.took + lag < read.asked;
    is_due && read.version.is_some() && read.version < write.version
}

/// Each request goes to a random process. The seed is fixed, so all fleets get the same times.
async fn at_random_times(fleet: &[Router], method: Method, count: usize) -> Vec<Answer> {
    let mut random = fastrand::Rng::with_seed(count as u64);
    let began = Instant::now();
    let mut tasks = Vec::new();
    for _ in 0..count {
        let due = began + Duration::from_secs_f64(random.f64() * SECONDS as f64);
        let process = (random.f64() * fleet.len() as f64) as usize;
        let response = call(fleet[process].clone(), method.clone(), "/page".into());
        tasks.push(tokio::spawn(async move {
            sleep_until(due).await;
            let asked = Instant::now();
            let response = response.await;
            let version = response.headers().get("x-version");
            let version = version.map(|version| version.to_str().unwrap().parse().unwrap());
            Answer { process, asked, took: asked.elapsed(), version }
        }));
    }
    join_all(tasks).await.into_iter().map(Result::unwrap).collect()
}

fn origin(gate: Gate) -> Router {
    let latest = Arc::new(AtomicU64::new(0));
    Router::new().fallback(async move |method: Method| {
        if method == Method::POST {
            return ([("x-version", latest.fetch_add(1, SeqCst) + 1)], "written");
        }
        let _inside = gate.enter().await;
        let version = latest.load(SeqCst);
        sleep(ms(100)).await;
        ([("x-version", version)], "page")
    })
}
