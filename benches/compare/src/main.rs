//! Measures tower-stampede beside its peers. It starts all servers on loopback, and stops by itself.
//!
//! Needs Linux, and `redis-server`, `wrk`, `nginx` and `varnishd` on the path. Run
//! `unpack-baseline.sh` and `cargo build` first, since `cargo run` does not build the proxy example
//! that lies beside this binary.

#[path = "../../../tests/support/mod.rs"]
mod support;

mod access_log;
mod batch;
mod bounds;
mod busy_fleet;
mod busy_key;
mod calls;
mod chart;
mod cluster;
mod cold;
mod contender;
mod cores;
mod fan_out;
mod herds;
mod hits;
mod large;
mod loads;
mod locks;
mod memory;
mod messages;
mod misses;
mod overload;
mod recipe;
mod release;
mod schedule;
mod server;
mod soak;
mod stale;
mod tail;
mod traffic;
mod upkeep;
mod values;
mod zipf;

use std::fmt::Display;
use std::path::PathBuf;
use std::time::Instant;

use clap::{Parser, ValueEnum};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

#[derive(Parser)]
#[command(about, args_conflicts_with_subcommands = true)]
struct Flags {
    /// [default: all but `cold-peers`, `log` and `soak`]
    parts: Vec<Part>,
    /// Rounds of the parts `hits`, `bypass`, `near-off` and `threads`
    #[arg(long, default_value_t = 11)]
    rounds: usize,
    /// Length of the part `soak`
    #[arg(long, default_value_t = 10)]
    minutes: u64,
    /// The access log for the part `log`, in the common or the combined format
    #[arg(long)]
    log: Option<PathBuf>,
    #[command(subcommand)]
    child: Option<Child>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Part {
    Hits,
    Bypass,
    NearOff,
    Threads,
    Calls,
    Values,
    Zipf,
    Tail,
    Warm,
    Cluster,
    Busy,
    Misses,
    Batch,
    FanOut,
    Log,
    Herds,
    Overload,
    Waiters,
    Locks,
    Messages,
    Upkeep,
    Loads,
    Cold,
    ColdPeers,
    Rush,
    Sound,
    Faults,
    Bounds,
    Memory,
    Chart,
    Soak,
}

#[derive(clap::Subcommand)]
enum Child {
    #[command(hide = true)]
    Serve(server::Flags),
    #[command(hide = true)]
    Traffic { keys: usize },
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let Flags { parts, rounds, minutes, log, child } = Flags::parse();
    // The largest herd has 10,000 connections.
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    if cfg!(feature = "metrics") {
        metrics_exporter_prometheus::PrometheusBuilder::new().install_recorder()?;
    }
    match child {
        Some(Child::Serve(flags)) => return server::serve(flags).await,
        Some(Child::Traffic { keys }) => return zipf::traffic(keys).await,
        None if parts.is_empty() => return schedule::run_all(rounds).await,
        None => {}
    }
    for part in parts {
        let began = Instant::now();
        match part {
            Part::Hits => hits::peers(rounds).await?,
            Part::Bypass => hits::bypass(rounds).await?,
            Part::NearOff => hits::near_off(rounds).await?,
            Part::Threads => hits::threads(rounds).await?,
            Part::Calls => calls::run().await,
            Part::Values => values::run().await?,
            Part::Zipf => zipf::run()?,
            Part::Tail => tail::long_tail().await?,
            Part::Warm => tail::warm_keys().await,
            Part::Cluster => cluster::run().await,
            Part::Busy => busy_fleet::run().await,
            Part::Misses => misses::run().await,
            Part::Batch => batch::run().await?,
            Part::FanOut => fan_out::run().await?,
            Part::Log => access_log::run(log.as_deref()).await?,
            Part::Herds => herds::origin_calls().await,
            Part::Overload => overload::run().await,
            Part::Waiters => herds::waiters().await,
            Part::Locks => locks::run().await?,
            Part::Messages => messages::run().await,
            Part::Upkeep => upkeep::run().await?,
            Part::Loads => loads::run().await,
            Part::Cold => cold::run().await,
            Part::ColdPeers => cold::peers().await,
            Part::Rush => cold::rushes().await,
            Part::Sound => cold::sound_origins().await,
            Part::Faults => cold::faults().await,
            Part::Bounds => bounds::run().await,
            Part::Memory => memory::run(&std::env::current_exe()?.with_file_name("proxy")).await,
            Part::Chart => chart::run().await?,
            Part::Soak => soak::run(minutes).await,
        }
        eprintln!("{part:?} took {:.0?}", began.elapsed());
    }
    Ok(())
}

fn heading(columns: &[&str]) {
    println!("\n| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}

fn row(label: impl Display, cells: impl IntoIterator<Item: Display>) {
    let cells: Vec<_> = cells.into_iter().map(|cell| cell.to_string()).collect();
    println!("| {label} | {} |", cells.join(" | "));
}

fn percentile<T: Copy + PartialOrd>(samples: &[T], percent: usize) -> T {
    let mut sorted = samples.to_vec();
    sorted.sort_by(|a, b| a.partial_cmp(b).unwrap());
    sorted[sorted.len() * percent / 100]
}

fn median<T: Copy + PartialOrd>(samples: &[T]) -> T {
    percentile(samples, 50)
}

/// The median of the rounds' own ratios, which cancels the machine's drift.
fn ratio(samples: &[f64], baseline: &[f64]) -> String {
    let ratios: Vec<_> = samples.iter().zip(baseline).map(|(sample, base)| sample / base).collect();
    format!("{:.2}", median(&ratios))
}
