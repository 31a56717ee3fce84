//! Hits and bypasses over sockets. A server with one thread has core 0, and `wrk` and Redis share core 1.

use anyhow::{Context, ensure};
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::Command;

use crate::contender::{Contender, Four, Kind, Kind::*};
use crate::support::{Redis, ms};
use crate::{cores, heading, median, ratio, row};

const PLAIN: &str = "Accept: */*";
const COOKIE: &str = "Cookie: id=1";

/// One contender's figures, with an element for each round.
#[derive(Clone, Default)]
struct Rounds {
    rates: Vec<f64>,
    /// The server's CPU time for each request.
    micros: Vec<f64>,
}

/// Hits beside all peers.
pub async fn peers(rounds: usize) -> anyhow::Result<()> {
    let hits = [
        Bare,
        Handler,
        Stampede,
        Proxy,
        AxumResponseCache,
        Moka,
        TowerHttpCacheMemory,
        HitboxMemory,
        Nginx,
        Varnish,
        StampedeNearOff,
        TowerHttpCacheRedis,
        HitboxRedis,
        Recipe,
    ];
    for kind in &hits[2..] {
        ensure_it_caches(*kind).await?;
    }
    let figures = measure(&hits, PLAIN, rounds).await?;
    let entrants = || hits.iter().zip(&figures);
    let baselines =
        || entrants().filter(|(kind, _)| matches!(kind, Bare | Handler | AxumResponseCache | Moka));
    let names: Vec<_> = baselines().map(|(kind, _)| format!("Of {}", kind.name())).collect();
    let mut columns = vec!["Hits", "Requests a second"];
    columns.extend(names.iter().map(String::as_str));
    heading(&columns);
    for (kind, own) in entrants() {
        let ratios = baselines().map(|(_, baseline)| ratio(&own.rates, &baseline.rates));
        row(kind.name(), std::iter::once(format!("{:.0}", median(&own.rates))).chain(ratios));
    }
    Ok(())
}

pub async fn bypass(rounds: usize) -> anyhow::Result<()> {
    beside_first("Bypassed requests", &[Handler, HeaderOnly, Stampede], COOKIE, rounds).await
}

pub async fn near_off(rounds: usize) -> anyhow::Result<()> {
    beside_first("Hits in Redis", &[Recipe, StampedeNearOff], PLAIN, rounds).await
}

pub async fn threads(rounds: usize) -> anyhow::Result<()> {
    beside_first("Hits on 2 threads", &[TwoCaches, OneCache], PLAIN, rounds).await
}

async fn beside_first(
    title: &str,
    kinds: &[Kind],
    header: &str,
    rounds: usize,
) -> anyhow::Result<()> {
    let figures = measure(kinds, header, rounds).await?;
    heading(&[title, "Requests a second", "Of the first", "CPU time, µs", "Speed by CPU time"]);
    let first = &figures[0];
    for (kind, own) in kinds.iter().zip(&figures) {
        let cells = [
            format!("{:.0}", median(&own.rates)),
            ratio(&own.rates, &first.rates),
            format!("{:.2}", median(&own.micros)),
            ratio(&first.micros, &own.micros),
        ];
        row(kind.name(), cells);
    }
    Ok(())
}

async fn measure(kinds: &[Kind], header: &str, rounds: usize) -> anyhow::Result<Vec<Rounds>> {
    let redis = Redis::start().await;
    cores::pin(redis.process.id(), 1);
    let origin = Contender::start(Bare, &redis.url(), None, "1", "").await;
    let mut figures = vec![Rounds::default(); kinds.len()];
    for _ in 0..rounds {
        let mut order: Vec<_> = kinds.iter().zip(&mut figures).collect();
        fastrand::shuffle(&mut order);
        // A new process each round, since one's luck with its memory layout lasts.
        for (&kind, figures) in order {
            let upstream = matches!(kind, Proxy | Nginx | Varnish).then_some(origin.address);
            let has_two_threads = matches!(kind, OneCache | TwoCaches);
            let server_cores = if has_two_threads { "0,1" } else { "0" };
            let client_cores = if has_two_threads { "0,1" } else { "1" };
            let contender = Contender::start(kind, &redis.url(), upstream, server_cores, "").await;
            let page = contender.client.get("/page").await;
            ensure!(page.body.len() == 1024, "{kind:?} gives another page");
            wrk(&contender, header, client_cores, figures).await?;
        }
    }
    Ok(figures)
}

/// With a constant for an origin, a contender that passes everything through would look fast.
async fn ensure_it_caches(kind: Kind) -> anyhow::Result<()> {
    let (_redis, four) = Four::with_redis(kind, "").await;
    let calls = four.origin.gate.calls();
    four.client(0).get("/warm-up").await;
    ensure!(four.origin.gate.calls() == calls, "{kind:?} does not cache");
    Ok(())
}

/// Adds a round of 0.3 s to `figures`.
async fn wrk(
    contender: &Contender,
    header: &str,
    client_cores: &str,
    figures: &mut Rounds,
) -> anyhow::Result<()> {
    let mut wrk = Command::new("taskset");
    wrk.args(["-c", client_cores]).args("wrk -t 1 -c 64 -d 1s -H".split(' '));
    wrk.args([header, "-H", "Host: shop.example"]);
    wrk.arg(format!("http://{}/page", contender.address));
    let before = cores::time_of(contender.process.id());
    let wrk = wrk.stdout(std::process::Stdio::piped()).spawn()?;
    // `wrk` takes only whole seconds. After this signal it stops at its next tenth of a second.
    tokio::time::sleep(ms(250)).await;
    let id = wrk.id().and_then(|id| Pid::from_raw(id as i32));
    kill_process(id.context("wrk has ended")?, Signal::INT)?;
    let report = String::from_utf8(wrk.wait_with_output().await?.stdout)?;
    let time = cores::time_of(contender.process.id()).saturating_sub(before);

    ensure!(!report.contains("Non-2xx"), "{report}");
    let rate = report.lines().find_map(|line| line.strip_prefix("Requests/sec:"));
    figures.rates.push(rate.context("wrk gave no rate")?.trim().parse()?);
    let count = report.lines().find_map(|line| line.split_once(" requests in "));
    let count: f64 = count.context("wrk gave no count")?.0.trim().parse()?;
    figures.micros.push(time.as_secs_f64() * 1e6 / count);
    Ok(())
}
