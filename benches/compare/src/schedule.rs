//! The order of a full run.

use anyhow::ensure;
use clap::ValueEnum;
use futures_util::future::try_join_all;
use tokio::process::Command;

use crate::Part::{self, *};

/// Parts that run one after another.
type Lane = &'static [Part];

/// Stages run one after another, and the lanes of a stage run side by side.
const STAGES: [&[Lane]; 3] = [
    // These measure speed, so each has the machine to itself.
    &[&[Calls, Values, Hits, Bypass, NearOff, Threads, Locks, Messages, FanOut]],
    // These mostly wait.
    &[&[Tail], &[Overload], &[Herds, Bounds], &[Waiters, Warm, Cluster, Busy, Chart]],
    // Each of these needs up to a core.
    &[&[Zipf, Batch, Upkeep], &[Cold, Rush, Sound, Faults, Loads, Memory]],
];

/// Each part is a process, so a part that fails costs the others nothing.
pub async fn run_all(rounds: usize) -> anyhow::Result<()> {
    let mut failed = Vec::new();
    for lanes in STAGES {
        let lanes = try_join_all(lanes.iter().map(|lane| run_lane(lane, rounds))).await?;
        failed.extend(lanes.into_iter().flatten());
    }
    ensure!(failed.is_empty(), "these parts failed: {}", failed.join(" "));
    Ok(())
}

/// Returns the names of the parts that failed.
async fn run_lane(lane: Lane, rounds: usize) -> anyhow::Result<Vec<String>> {
    let mut failed = Vec::new();
    for part in lane {
        let name = part.to_possible_value().unwrap().get_name().to_owned();
        let mut command = Command::new(std::env::current_exe()?);
        command.args([&name, "--rounds", &rounds.to_string()]);
        let child = command.stdout(std::process::Stdio::piped()).spawn()?;
        let output = child.wait_with_output().await?;
        print!("\n## {name}\n{}", String::from_utf8_lossy(&output.stdout));
        if !output.status.success() {
            failed.push(name);
        }
    }
    Ok(failed)
}
