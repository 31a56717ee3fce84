//! What a batch of cold keys costs one Redis, and how long it takes with Redis 2 ms away.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::release::{Release, with_crate};
use crate::support::{HOUR, Redis, Relay, ms};
use crate::traffic::count_commands;
use crate::{heading, median, row};

/// The median leaves out the batch that loads the scripts, and those that a heartbeat falls into.
const ROUNDS: usize = 7;

pub async fn run() -> anyhow::Result<()> {
    heading(&["A batch of cold keys", "Commands", "With those in scripts", "Time"]);
    for size in [40, 400] {
        for release in [Release::Today, Release::Baseline] {
            measure(release, size).await?;
        }
    }
    Ok(())
}

async fn measure(release: Release, size: usize) -> anyhow::Result<()> {
    let redis = Redis::start().await;
    let mut counts = Vec::new();
    with_crate!(release, stampede, {
        let cache = stampede::Cache::new(&stampede::Store::open(&redis.url())?, "bench")?;
        for round in 0..ROUNDS {
            let keys = (0..size).map(|key| format!("{round}:{key}"));
            let commands = count_commands(&redis);
            let batch = cache.get_or_compute_many(keys, stampede::Policy::fresh_for(HOUR), load);
            assert_eq!(batch.await?.len(), size);
            // What is sent after the caller has its values counts too.
            sleep(ms(50)).await;
            counts.push(commands());
        }
    });
    let [sent, all] = median(&counts).map(|count| count.to_string());
    let time = format!("{:.1?}", time(release, size).await?);
    row(format!("{size} keys, {release}"), [sent, all, time]);
    Ok(())
}

/// Apart from the count, since `MONITOR` slows Redis down.
async fn time(release: Release, size: usize) -> anyhow::Result<Duration> {
    let redis = Redis::start().await;
    let relay = Relay::to(redis.port, ms(2), 10_000);
    let mut times = Vec::new();
    with_crate!(release, stampede, {
        let cache = stampede::Cache::new(&stampede::Store::open(&relay.url())?, "bench")?;
        for round in 0..3 * ROUNDS {
            let keys = (0..size).map(|key| format!("{round}:{key}"));
            let began = Instant::now();
            cache.get_or_compute_many(keys, stampede::Policy::fresh_for(HOUR), load).await?;
            times.push(began.elapsed());
        }
    });
    Ok(median(&times))
}

async fn load(keys: Vec<String>) -> std::io::Result<Vec<(String, u32)>> {
    Ok(keys.into_iter().map(|key| (key, 7)).collect())
}
