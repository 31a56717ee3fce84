//! How long a cold page takes, beside the baseline. The origin answers at once.

use std::time::Instant;

use axum::Router;
use http::Method;

use crate::release::{Release, call};
use crate::support::Redis;
use crate::{heading, median, ratio, row};

const ROUNDS: usize = 41;
const MISSES: u32 = 300;

pub async fn run() {
    let redis = Redis::start().await;
    heading(&["A miss", "Today, µs", "Baseline, µs", "Time against the baseline"]);
    for (label, url) in [("In memory", "memory://".to_owned()), ("On Redis", redis.url())] {
        let origin = Router::new().fallback(async || vec![7_u8; 1 << 10]);
        let today = Release::Today.process(&url, origin.clone());
        let baseline = Release::Baseline.process(&url, origin);
        let mut of_today = Vec::new();
        let mut of_baseline = Vec::new();
        for round in 0..ROUNDS {
            of_today.push(time_misses(&today, &format!("/today/{round}")).await);
            of_baseline.push(time_misses(&baseline, &format!("/baseline/{round}")).await);
        }
        let micros = |times: &[f64]| format!("{:.0}", median(times));
        row(label, [micros(&of_today), micros(&of_baseline), ratio(&of_today, &of_baseline)]);
    }
}

/// Returns the microseconds for each miss.
async fn time_misses(process: &Router, folder: &str) -> f64 {
    let began = Instant::now();
    for page in 0..MISSES {
        let response = call(process.clone(), Method::GET, format!("{folder}/{page}")).await;
        assert!(response.status().is_success());
    }
    began.elapsed().as_secs_f64() * 1e6 / f64::from(MISSES)
}
