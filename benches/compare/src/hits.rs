//! Hits over sockets, with the server and `wrk` each pinned to a core.

use anyhow::{Context, ensure};
use tokio::process::Command;

use crate::contender::{Contender, Kind::*};
use crate::support::Redis;
use crate::{heading, median, ratio, row};

const ROUNDS: usize = 15;
const PLAIN: &str = "Accept: */*";
const COOKIE: &str = "Cookie: id=1";

pub async fn run() -> anyhow::Result<()> {
    let redis = Redis::start().await;
    // Redis shares the core of `wrk`, so that each server has one to itself.
    Command::new("taskset")
        .args(["-a", "-p", "-c", "1", &redis.process.id().to_string()])
        .output()
        .await?;
    let origin = Contender::start(Bare, &redis.url(), None, "1", "").await;
    let hits = [
        Bare,
        BareWithHeaders,
        Stampede,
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
    let tables = [("Hits", PLAIN, &hits[..]), ("Bypassed requests", COOKIE, &[Bare, Stampede])];
    for (title, header, kinds) in tables {
        let mut entrants = Vec::new();
        for &kind in kinds {
            let upstream = matches!(kind, Nginx | Varnish).then_some(origin.address);
            let contender = Contender::start(kind, &redis.url(), upstream, "0", "").await;
            ensure!(
                contender.client.get("/page").await.body.len() == 1024,
                "{kind:?} gives another page"
            );
            entrants.push((kind, contender, Vec::new()));
        }
        for round in 1..=ROUNDS {
            eprintln!("  round {round} of {ROUNDS}");
            for (_, contender, rates) in &mut entrants {
                rates.push(wrk(contender, header).await?);
            }
            entrants.reverse();
        }
        entrants.sort_by_key(|(kind, ..)| kinds.iter().position(|listed| listed == kind));
        heading(&[title, "Requests a second", "Of bare axum"]);
        for (kind, _, rates) in &entrants {
            row(kind.name(), [format!("{:.0}", median(rates)), ratio(rates, &entrants[0].2)]);
        }
    }
    Ok(())
}

async fn wrk(contender: &Contender, header: &str) -> anyhow::Result<f64> {
    let mut wrk = Command::new("taskset");
    wrk.args("-c 1 wrk -t 1 -c 64 -d 1s -H".split(' ')).args([header, "-H", "Host: shop.example"]);
    let report = String::from_utf8(
        wrk.arg(format!("http://{}/page", contender.address)).output().await?.stdout,
    )?;
    ensure!(!report.contains("Non-2xx"), "{report}");
    let rate = report.lines().find_map(|line| line.strip_prefix("Requests/sec:"));
    Ok(rate.context("wrk gave no rate")?.trim().parse()?)
}
