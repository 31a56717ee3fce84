//! What warm keys cost a Cluster, beside one server and the last release.

use std::time::Duration;

use axum::Router;
use futures_util::{StreamExt, stream};
use http::{Method, Uri};
use tokio::time::{Instant, sleep, sleep_until};

use crate::release::{Release, call};
use crate::support::{Cluster, Gate, Redis, secs};
use crate::traffic::count_commands;
use crate::{heading, row};

const PROCESSES: usize = 4;
const LENGTH: Duration = secs(4);

struct Load {
    keys: usize,
    /// The requests a second in each process.
    rate: usize,
}

const USUAL: Load = Load { keys: 1000, rate: 250 };
const LARGER: Load = Load { keys: 2000, rate: 1000 };

pub async fn run() {
    heading(&[
        "Warm keys with a tag each",
        "Keys",
        "Requests a second",
        "Commands a second for each process",
        "With those in scripts",
        "Computes",
    ]);
    let one = [Redis::start().await];
    measure("One server", Release::Today, &one[0].url(), &one, USUAL).await;
    let cases = [(Release::Today, USUAL), (Release::Today, LARGER), (Release::Baseline, USUAL)];
    let cluster = Cluster::start().await;
    let primaries = &cluster.nodes[..3];
    for (release, load) in cases {
        for primary in primaries {
            primary.run("FLUSHALL");
        }
        measure("3 shards", release, &cluster.url(), primaries, load).await;
    }
}

async fn measure(label: &str, release: Release, url: &str, primaries: &[Redis], load: Load) {
    let gate = Gate::default();
    let start = |_| release.process(url, origin(gate.clone()));
    let processes: Vec<_> = (0..PROCESSES).map(start).collect();
    let read = async |index: usize| {
        let path = format!("/{}", index / PROCESSES % load.keys);
        let response = call(processes[index % PROCESSES].clone(), Method::GET, path).await;
        assert_eq!(response.status(), 200);
    };
    // The second pass confirms what was read before the first heartbeat.
    for _ in 0..2 {
        stream::iter(0..PROCESSES * load.keys).for_each_concurrent(32, read).await;
        sleep(secs(1)).await;
    }

    let computes = gate.calls();
    let counts: Vec<_> = primaries.iter().map(count_commands).collect();
    let began = Instant::now();
    let requests = PROCESSES * load.rate * LENGTH.as_secs() as usize;
    let paced = stream::iter(0..requests).then(async |index| {
        sleep_until(began + LENGTH.mul_f64(index as f64 / requests as f64)).await;
        index
    });
    paced.for_each_concurrent(None, read).await;
    let process_seconds = PROCESSES as f64 * began.elapsed().as_secs_f64();
    let counts: Vec<_> = counts.into_iter().map(|count| count()).collect();
    let rate = |kind: usize| {
        let total: f64 = counts.iter().map(|count| count[kind]).sum();
        format!("{:.1}", total / process_seconds)
    };
    let computes = gate.calls() - computes;
    let cells =
        [load.keys.to_string(), load.rate.to_string(), rate(0), rate(1), computes.to_string()];
    row(format!("{label}, {release}"), cells);
}

fn origin(gate: Gate) -> Router {
    Router::new().fallback(async move |uri: Uri| {
        gate.pass().await;
        ([("cache-groups", format!("\"{uri}\""))], vec![b'x'; 4 << 10])
    })
}
