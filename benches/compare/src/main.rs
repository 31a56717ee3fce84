//! Measures tower-stampede beside its peers. It starts all servers on loopback, and stops by itself.
//!
//! Needs Linux, and `redis-server`, `wrk`, `nginx` and `varnishd` on the path.

#[path = "../../../tests/support/mod.rs"]
mod support;

mod bounds;
mod calls;
mod chart;
mod contender;
mod herds;
mod hits;
mod locks;
mod messages;
mod recipe;
mod server;
mod soak;

use std::fmt::Display;

use clap::{Parser, ValueEnum};

#[derive(Parser)]
#[command(about, args_conflicts_with_subcommands = true)]
struct Flags {
    /// [default: all but the soak]
    parts: Vec<Part>,
    #[command(subcommand)]
    child: Option<Child>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Part {
    Hits,
    Calls,
    Zipf,
    Herds,
    Waiters,
    Locks,
    Messages,
    Bounds,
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
    let Flags { mut parts, child } = Flags::parse();
    if cfg!(feature = "metrics") {
        metrics_exporter_prometheus::PrometheusBuilder::new().install_recorder()?;
    }
    match child {
        Some(Child::Serve(flags)) => return server::serve(flags).await,
        Some(Child::Traffic { keys }) => return calls::zipf_traffic(keys).await,
        None if parts.is_empty() => {
            parts.extend(Part::value_variants().iter().filter(|part| **part != Part::Soak));
        }
        None => {}
    }
    for part in parts {
        eprintln!("measuring {part:?}");
        match part {
            Part::Hits => hits::run().await?,
            Part::Calls => calls::run().await,
            Part::Zipf => calls::zipf()?,
            Part::Herds => herds::origin_calls().await,
            Part::Waiters => herds::waiters().await,
            Part::Locks => locks::run().await?,
            Part::Messages => messages::run().await,
            Part::Bounds => bounds::run().await,
            Part::Chart => chart::run().await?,
            Part::Soak => soak::run().await,
        }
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
