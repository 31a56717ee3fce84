//! How long the worst days take, with the default settings, on four processes.

use std::time::Instant;

use crate::contender::{Four, Kind::Stampede};
use crate::support::{Herd, Outage, ms, until};
use crate::{heading, row};

pub async fn run() {
    heading(&[
        "100 requests, origin 400 ms",
        "Origin calls",
        "All answered in",
        "Sound again after recovery",
    ]);
    for outage in Outage::ALL {
        let (mut redis, url) = Outage::redis().await;
        let four = Four::start(Stampede, &url, "").await;
        four.origin.set_delay(ms(400));
        outage.begin(&mut redis);
        let [calls, took] = measure(&four, || four.herd(100, "/cold")).await;
        outage.end(&mut redis).await;
        let ended = Instant::now();
        let are_sound =
            async || four.members.iter().all(|it| it.process.output().contains("works again"));
        until("all are sound", are_sound).await;
        let recovery = format!("{:.2?}", ended.elapsed());
        assert_eq!(measure(&four, || four.herd(100, "/later")).await[0], "1");
        row(format!("Redis: {outage:?}"), [calls, took, recovery]);
    }

    let (_redis, mut four) = Four::with_redis(Stampede, "").await;
    four.origin.set_delay(ms(400));
    let (mut holder, calls) = (four.members.remove(0), four.origin.gate.calls());
    let _doomed = tokio::spawn(holder.client.get("/cold").attempt());
    four.origin.gate.reached(calls + 1).await;
    holder.process.kill();
    row(
        "The holder is killed",
        measure(&four, || four.herd(100, "/cold")).await.into_iter().chain([String::new()]),
    );

    let (_redis, four) = Four::with_redis(Stampede, "--max-recomputes 8").await;
    four.origin.set_delay(ms(100));
    heading(&["The avalanche", "Origin calls", "All answered in", "Most at once"]);
    let cells =
        measure(&four, || Herd::of(200, |key| four.client(key).get(&format!("/{key}")))).await;
    row(
        "200 cold keys of 100 ms, a cap of 8",
        cells.into_iter().chain([four.origin.gate.peak().to_string()]),
    );
}

/// Gives the origin's calls and the time.
async fn measure(four: &Four, herd: impl FnOnce() -> Herd) -> [String; 2] {
    let (before, began) = (four.origin.gate.calls(), Instant::now());
    assert!(herd().replies().await.iter().all(|reply| reply.status == 200));
    [(four.origin.gate.calls() - before).to_string(), format!("{:.2?}", began.elapsed())]
}
