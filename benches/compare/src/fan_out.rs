//! How many invalidations a second one Redis delivers to 1,000 caches.
//!
//! Redis has core 1. The caches and the writer share core 0.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep, sleep_until};
use tower_stampede::{Cache, Invalidations};

use crate::support::{LASTING, Redis, ms, secs, until};
use crate::{cores, heading, median, row};

const CACHES: usize = 1000;
const LENGTH: Duration = secs(2);

#[derive(Clone, Copy)]
struct Load {
    calls_a_second: usize,
    /// The invalidations in each call.
    size: usize,
    share: Share,
}

/// How much of its core Redis may use.
#[derive(Clone, Copy, PartialEq)]
enum Share {
    Whole,
    Half,
}

struct Written {
    /// The time of each call.
    times: Vec<Duration>,
    took: Duration,
    redis_time: Duration,
    ended: Instant,
}

pub async fn run() -> anyhow::Result<()> {
    heading(&[
        "Invalidations for 1,000 caches",
        "Made a second",
        "Of Redis's core",
        "Median call",
        "All caches have the last after",
        "Listeners cut off",
    ]);
    let redis = Redis::start().await;
    cores::pin(redis.process.id(), 1);
    cores::pin_this_thread(&[0]);
    let mut caches = Vec::new();
    for _ in 0..CACHES {
        // One thread does the work of 1,000 processes, and its delays must not look like an outage.
        let cache = Cache::new(&Redis::patient_store(&redis.url()), "bench")?;
        version(&cache, 0).await;
        caches.push(cache);
    }
    let loads = [
        ("Singles, 20 a second", Load { calls_a_second: 20, size: 1, share: Share::Whole }),
        ("`invalidate_all` of 100", Load { calls_a_second: 10, size: 100, share: Share::Whole }),
        ("Singles", Load { calls_a_second: 1000, size: 1, share: Share::Whole }),
        ("Singles, on half a core", Load { calls_a_second: 1000, size: 1, share: Share::Half }),
    ];
    for (number, (label, load)) in (1..).zip(loads) {
        row(label, measure(&redis, &caches, load, number).await?);
    }
    cores::pin_this_thread(&[0, 1]);
    Ok(())
}

/// Returns the version of the key "last" that the cache has. If there is none, it becomes `next`.
async fn version(cache: &Cache, next: usize) -> usize {
    cache.get_or_compute("last", LASTING, async move || Ok::<_, ()>(next)).await.unwrap()
}

async fn measure(
    redis: &Redis,
    caches: &[Cache],
    load: Load,
    number: usize,
) -> anyhow::Result<[String; 5]> {
    // Each cache takes a near copy, and so sends heartbeats.
    for cache in caches {
        version(cache, number).await;
    }
    sleep(ms(500)).await;
    let before = listeners(redis);
    let _rival = (load.share == Share::Half).then(Rival::start);
    let url = redis.url();
    let redis_id = redis.process.id();
    let written = tokio::task::spawn_blocking(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(write(&url, redis_id, load))
    });
    let written = written.await??;

    let is_gone = async |cache: &Cache| cache.get::<usize>("last").await.is_none();
    let all_have_heard = async || !join_all(caches.iter().map(is_gone)).await.contains(&false);
    until("all caches have heard", all_have_heard).await;
    let lag = written.ended.elapsed();
    let seconds = written.took.as_secs_f64();
    let cut_off = before.difference(&listeners(redis)).count();
    Ok([
        format!("{:.0}", (written.times.len() * load.size) as f64 / seconds),
        format!("{:.0}%", 100.0 * written.redis_time.as_secs_f64() / seconds),
        format!("{:.1?}", median(&written.times)),
        format!("{lag:.0?}"),
        cut_off.to_string(),
    ])
}

/// The ids of the connections that have subscribed.
fn listeners(redis: &Redis) -> HashSet<String> {
    let clients: String = redis.ask("CLIENT LIST TYPE pubsub");
    clients.lines().filter_map(|line| line.split(' ').next()).map(str::to_owned).collect()
}

/// Starts each call on time, however long the earlier ones take. Then invalidates the key "last".
async fn write(url: &str, redis_id: u32, load: Load) -> anyhow::Result<Written> {
    let cache = Cache::new(&Redis::patient_store(url), "bench")?;
    cache.invalidate("warm-up").await?;
    let count = load.calls_a_second * LENGTH.as_secs() as usize;
    let redis_time = cores::time_of(redis_id);
    let began = Instant::now();
    let mut calls = Vec::new();
    for call in 0..count {
        let cache = cache.clone();
        let keys = (0..load.size).map(|key| format!("{call}:{key}"));
        let all = keys.fold(Invalidations::new(), Invalidations::key);
        calls.push(tokio::spawn(async move {
            let asked = Instant::now();
            cache.invalidate_all(all).await.map(|()| asked.elapsed())
        }));
        sleep_until(began + LENGTH.mul_f64(calls.len() as f64 / count as f64)).await;
    }
    let mut times = Vec::new();
    for call in calls {
        times.push(call.await??);
    }
    cache.invalidate("last").await?;
    let redis_time = cores::time_of(redis_id) - redis_time;
    Ok(Written { times, took: began.elapsed(), redis_time, ended: Instant::now() })
}

/// A thread that spins on Redis's core until this is dropped, so that the kernel gives each a half.
struct Rival(Arc<AtomicBool>);

impl Rival {
    fn start() -> Self {
        let is_over = Arc::new(AtomicBool::new(false));
        let rival = Self(is_over.clone());
        std::thread::spawn(move || {
            cores::pin_this_thread(&[1]);
            while !is_over.load(Relaxed) {
                std::hint::black_box(());
            }
        });
        rival
    }
}

impl Drop for Rival {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}
