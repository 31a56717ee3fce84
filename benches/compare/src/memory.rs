//! The proxy's resident memory under small frames, stalled clients and large request bodies.

use std::path::Path;
use std::process::Command;

use axum::Router;
use axum::body::{Body, Bytes};
use futures_util::future::{join, join_all};
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use tokio::time::sleep;

use crate::support::{Gate, Herd, Proxy, Redis, Server, ms, secs};
use crate::{heading, row};

const PAGE: usize = 5 << 20;

/// `proxy` is the binary of the proxy example.
pub async fn run(proxy: &Path) {
    heading(&["One process", "Peak resident memory", "Outcome"]);
    row("100 responses of 1,000 rows of 50 bytes, 2 ms apart", small_frames(proxy).await);
    row("200 clients hit different pages of 5 MiB, and stall for 6 s", stalled_hits(proxy).await);
    row("2,000 different searches of 250 KB at once", large_searches(proxy).await);
}

async fn start(proxy: &Path, origin: &Server, redis: &Redis, flags: &str) -> Proxy {
    let flags = format!("--redis {} --ttl 1h {flags}", redis.url());
    Proxy::start_with(Command::new(proxy), origin, &flags).await
}

fn peak(proxy: &Proxy) -> String {
    let status = std::fs::read_to_string(format!("/proc/{}/status", proxy.process.id())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    let kibibytes: usize = line.trim_end_matches("kB").trim().parse().unwrap();
    format!("{} MiB", kibibytes >> 10)
}

async fn small_frames(binary: &Path) -> [String; 2] {
    let rows = async || {
        Body::from_stream(stream::iter(0..1000).then(async |_| {
            sleep(ms(2)).await;
            anyhow::Ok(&[b'x'; 50][..])
        }))
    };
    let origin = Server::start(Router::new().fallback(rows));
    let redis = Redis::start().await;
    let proxy = start(binary, &origin, &redis, "").await;
    let replies = Herd::of(100, |page| proxy.client.get(&format!("/{page}"))).replies().await;
    let whole = replies.iter().filter(|reply| reply.body.len() == 50_000).count();
    [peak(&proxy), format!("{whole} whole")]
}

async fn stalled_hits(binary: &Path) -> [String; 2] {
    let gate = Gate::default();
    let page = Bytes::from(vec![b'x'; PAGE]);
    let origin = Server::start(Router::new().fallback({
        let gate = gate.clone();
        async move || {
            gate.pass().await;
            page
        }
    }));
    let redis = Redis::start().await;
    let filler = start(binary, &origin, &redis, "").await;
    for page in 0..200 {
        // The second request waits for the fill.
        filler.client.get(&format!("/{page}")).await;
        filler.client.get(&format!("/{page}")).method("HEAD").await;
    }
    let fills = gate.calls();

    let proxy = start(binary, &origin, &redis, "").await;
    let client = async |page| {
        let (response, ()) =
            join(proxy.client.get(&format!("/{page}")).stream(), sleep(secs(6))).await;
        let mut body = response.ok()?;
        let mut len = 0;
        while let Some(frame) = body.frame().await {
            len += frame.ok()?.data_ref()?.len();
        }
        Some(len)
    };
    let lens = join_all((0..200).map(client)).await;
    let whole = lens.into_iter().filter(|len| *len == Some(PAGE)).count();
    [peak(&proxy), format!("{whole} whole, {} recomputes", gate.calls() - fills)]
}

async fn large_searches(binary: &Path) -> [String; 2] {
    let search = async |mut body: Body| {
        while body.frame().await.is_some() {}
        sleep(secs(1)).await;
    };
    let origin = Server::start(Router::new().fallback(search));
    let redis = Redis::start().await;
    let proxy = start(binary, &origin, &redis, "--cache-post /search").await;
    let post = || proxy.client.get("/search").method("POST");
    post().body("tea").await;

    let padding = Bytes::from(vec![b'x'; 250_000 - 4]);
    let herd = Herd::of(2000, |number| {
        let parts = [Bytes::from(format!("{number:04}")), padding.clone()].map(anyhow::Ok);
        post().header("content-length", "250000").body(Body::from_stream(stream::iter(parts)))
    });
    let replies = herd.replies().await;
    let answered = replies.iter().filter(|reply| reply.status == 200).count();
    let passed = replies.iter().filter(|reply| reply.outcome() == "fwd=method").count();
    let purged = if post().body("tea").await.outcome() == "hit" { "nothing" } else { "all" };
    [peak(&proxy), format!("{answered} answered, {passed} passed through, {purged} purged")]
}
