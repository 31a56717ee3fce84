//! The second act: visitors come at a fixed rate while every product page is cold.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

use crate::database::{Database, PRODUCTS};
use crate::herd::{Measured, client, get};

/// How long a visitor waits for a page.
pub const PATIENCE: Duration = Duration::from_secs(2);

/// How many product pages the database makes in a second, with as many at once as there are cores.
pub async fn capacity(database: &Database) -> anyhow::Result<f64> {
    let began = Instant::now();
    let mut workers = JoinSet::new();
    for _ in 0..std::thread::available_parallelism()?.get() {
        let database = database.clone();
        workers.spawn(async move {
            let mut pages = 0;
            while began.elapsed() < Duration::from_secs(1) {
                database.product(fastrand::i64(1..=PRODUCTS)).await?;
                pages += 1;
            }
            anyhow::Ok(pages)
        });
    }
    let pages = workers.join_all().await.into_iter().sum::<anyhow::Result<u32>>()?;
    Ok(f64::from(pages) / began.elapsed().as_secs_f64())
}

/// A request that fails or runs out of patience counts as an error, and has no time. `signed_in` is
/// the percentage of visitors who have a cookie, and so go around the cache.
pub async fn send(
    servers: &[SocketAddr],
    per_second: u32,
    duration: Duration,
    signed_in: u8,
) -> Measured {
    let client = client();
    let began = Instant::now();
    // Every run has the same visitors.
    let mut rng = fastrand::Rng::with_seed(1);
    let mut visits = JoinSet::new();
    let starts = (0..).map(|visit| Duration::from_secs(1) * visit / per_second);
    for (start, &server) in starts.take_while(|start| *start < duration).zip(servers.iter().cycle())
    {
        sleep_until(began + start).await;
        let path = format!("/products/{}", popular_product(&mut rng));
        let cookie = (rng.u8(..100) < signed_in).then_some("session=1");
        let client = client.clone();
        visits.spawn(async move {
            let asked = Instant::now();
            timeout(PATIENCE, get(&client, server, &path, cookie)).await.ok()?.ok()?;
            Some(asked.elapsed())
        });
    }
    let results = visits.join_all().await;
    let mut times: Vec<_> = results.iter().flatten().copied().collect();
    times.sort();
    Measured { errors: results.len() - times.len(), times }
}

/// Follows Zipf's law, with an exponent of 0.9.
fn popular_product(rng: &mut fastrand::Rng) -> i64 {
    let highest = (PRODUCTS as f64).powf(0.1);
    (1.0 + rng.f64() * (highest - 1.0)).powi(10) as i64
}
