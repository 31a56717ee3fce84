//! A shop with expensive SQL queries, in two acts over real sockets. First a herd asks for one page,
//! without the layer and with it. Then thousands of product pages are cold at once, without
//! `adaptive_recomputes` and with it. It prints what it measured.
//!
//! ```text
//! cargo run --release --example shop
//! cargo run --release --example shop -- --redis redis://127.0.0.1 --processes 4
//! cargo run --release --example shop -- --serve
//! ```

mod cold;
mod database;
mod herd;
mod service;

use std::net::SocketAddr;
use std::num::NonZero;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Parser;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::TcpListener;
use tokio::process::{Child, Command};
use tower_stampede::{Cache, Store};

use crate::database::{Database, PRODUCTS};

/// Sends a herd at a shop, and then visitors at its cold product pages.
#[derive(Parser)]
struct Flags {
    /// Without it, the store is in memory
    #[arg(long, value_name = "URL")]
    redis: Option<String>,
    /// Server processes; more than one needs --redis
    #[arg(long, default_value = "1")]
    processes: NonZero<usize>,
    /// A postgres:// URL, where the shop makes its own tables [default: a temporary SQLite file]
    #[arg(long, value_name = "URL")]
    database: Option<String>,
    /// Clients, each of which asks again 50 ms after each answer
    #[arg(long, default_value = "100")]
    clients: NonZero<usize>,
    /// How long each run lasts
    #[arg(long, default_value = "7s", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// The lifetime of an answer [default: 2s, and 60s with --serve]
    #[arg(long, value_parser = humantime::parse_duration)]
    ttl: Option<Duration>,
    /// Visitors a second in the second act [default: three times what the database can serve]
    #[arg(long)]
    rate: Option<NonZero<u32>>,
    /// Also runs the second act with each of these values of max_recomputes, such as 1,2,4,8
    #[arg(long, value_name = "N,..", value_delimiter = ',')]
    caps: Vec<NonZero<usize>>,
    /// The percentage of the second act's visitors who are signed in
    #[arg(long, default_value = "0", value_parser = clap::value_parser!(u8).range(..=100))]
    signed_in: u8,
    /// Leaves the shop up for curl, with the layer, and sends no herd
    #[arg(long)]
    serve: bool,
    /// Makes this process one of the servers, with the layer in this namespace if one is given
    #[arg(long, hide = true, num_args = 0..=1)]
    worker: Option<Option<String>>,
    #[arg(long, hide = true)]
    worker_cap: Option<usize>,
    #[arg(long, hide = true)]
    worker_adapts: bool,
}

/// How the servers of one run are set up.
#[derive(Clone, Copy)]
enum Setup {
    NoLayer,
    Layer,
    FixedCap(NonZero<usize>),
    AdaptiveLimit,
}

/// They stop when this is dropped, or when this process ends and their input closes.
struct Servers {
    addresses: Vec<SocketAddr>,
    _processes: Vec<Child>,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let flags = Flags::parse();
    ensure!(flags.processes.get() == 1 || flags.redis.is_some(), "several processes need --redis");
    let store = flags.redis.as_deref().map_or(Ok(Store::memory()), Store::open)?;
    if let Some(namespace) = &flags.worker {
        return work(&flags, &store, namespace.as_deref()).await;
    }
    store.check().await?;

    let folder = tempfile::tempdir()?;
    let sqlite = format!("sqlite://{}?mode=rwc", folder.path().join("shop.db").display());
    let url = flags.database.as_ref().unwrap_or(&sqlite);
    println!("seeding the database");
    let database = Database::open(url).await?;
    database.seed().await?;

    if flags.serve {
        let servers = start_servers(&flags, url, Setup::AdaptiveLimit).await?;
        for address in &servers.addresses {
            println!("curl -i -H 'Host: shop.example' http://{address}/bestsellers");
        }
        println!("curl -i -X PUT http://{}/products/7/price -d 1999", servers.addresses[0]);
        return Ok(tokio::signal::ctrl_c().await?);
    }
    one_hot_page(&flags, url, &database).await?;
    many_cold_pages(&flags, url, &database).await
}

async fn one_hot_page(flags: &Flags, url: &str, database: &Database) -> anyhow::Result<()> {
    let Flags { clients, duration, processes, .. } = flags;
    println!("\nOne hot page: {clients} clients for {duration:?} on {processes} process(es)\n");
    println!(
        "{:<18}{:>9}{:>9}{:>11}{:>11}{:>11}{:>8}",
        "", "requests", "queries", "p50", "p99", "slowest", "errors"
    );
    for (label, setup) in [("without the layer", Setup::NoLayer), ("with the layer", Setup::Layer)]
    {
        let servers = start_servers(flags, url, setup).await?;
        let before = database.queries_counted().await?;
        let herd = herd::send(&servers.addresses, clients.get(), *duration).await;
        let queries = match database.queries_counted().await?.zip(before) {
            Some((after, before)) => after - before,
            None => herd::queries_reported(&servers.addresses).await?,
        };
        println!(
            "{label:<18}{:>9}{queries:>9}{:>11.1?}{:>11.1?}{:>11.1?}{:>8}",
            herd.times.len(),
            herd.percentile(50),
            herd.percentile(99),
            herd.slowest(),
            herd.errors
        );
    }
    Ok(())
}

async fn many_cold_pages(flags: &Flags, url: &str, database: &Database) -> anyhow::Result<()> {
    let rate = match flags.rate {
        Some(rate) => rate.get(),
        None => (3.0 * cold::capacity(database).await?).ceil() as u32,
    };
    println!(
        "\n{PRODUCTS} cold pages: {rate} visitors a second for {:?}, who each wait {:?}\n",
        flags.duration,
        cold::PATIENCE
    );
    println!("{:<18}{:>9}{:>9}{:>11}{:>11}", "", "requests", "in time", "their p50", "their p99");
    let mut runs = vec![("no limit".to_owned(), Setup::Layer)];
    runs.extend(flags.caps.iter().map(|cap| (format!("a cap of {cap}"), Setup::FixedCap(*cap))));
    runs.push(("adaptive limit".to_owned(), Setup::AdaptiveLimit));
    for (label, setup) in runs {
        let servers = start_servers(flags, url, setup).await?;
        let visits = cold::send(&servers.addresses, rate, flags.duration, flags.signed_in).await;
        let requests = visits.times.len() + visits.errors;
        println!(
            "{label:<18}{requests:>9}{:>8.0}%{:>11.1?}{:>11.1?}",
            100.0 * visits.times.len() as f64 / requests.max(1) as f64,
            visits.percentile(50),
            visits.percentile(99)
        );
    }
    Ok(())
}

async fn start_servers(flags: &Flags, database: &str, setup: Setup) -> anyhow::Result<Servers> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(std::env::args_os().skip(1));
    if flags.database.is_none() {
        command.args(["--database", database]);
    }
    // A namespace for this run alone, so that the cache starts cold.
    let namespace = format!("shop-{}", fastrand::u32(..));
    command.arg("--worker");
    match setup {
        Setup::NoLayer => &mut command,
        Setup::Layer => command.arg(namespace),
        Setup::FixedCap(cap) => command.arg(namespace).arg(format!("--worker-cap={cap}")),
        Setup::AdaptiveLimit => command.arg(namespace).arg("--worker-adapts"),
    };
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);

    let mut processes = Vec::new();
    let mut addresses = Vec::new();
    for _ in 0..flags.processes.get() {
        let mut process = command.spawn()?;
        let mut lines = BufReader::new(process.stdout.take().context("no output")?).lines();
        addresses.push(lines.next_line().await?.context("a server did not start")?.parse()?);
        processes.push(process);
    }
    Ok(Servers { addresses, _processes: processes })
}

fn build_cache(flags: &Flags, store: &Store, namespace: &str) -> anyhow::Result<Cache> {
    let mut cache = Cache::builder(store, namespace).adaptive_recomputes(flags.worker_adapts);
    if let Some(cap) = flags.worker_cap {
        cache = cache.max_recomputes(cap);
    }
    Ok(cache.build()?)
}

async fn work(flags: &Flags, store: &Store, namespace: Option<&str>) -> anyhow::Result<()> {
    let database = Database::open(flags.database.as_deref().context("no --database")?).await?;
    let cache = namespace.map(|namespace| build_cache(flags, store, namespace)).transpose()?;
    let ttl = flags.ttl.unwrap_or(Duration::from_secs(if flags.serve { 60 } else { 2 }));
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    println!("{}", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, service::router(database, cache, ttl)).into_future());
    tokio::io::copy(&mut tokio::io::stdin(), &mut tokio::io::sink()).await?;
    Ok(())
}
