//! Processes add users to one game room's list by read, change, write: first without the lock,
//! and then with it.
//!
//! ```text
//! cargo run --release --example rooms -- --redis redis://127.0.0.1
//! ```

use anyhow::ensure;
use clap::Parser;
use redis::AsyncTypedCommands;
use redis::aio::MultiplexedConnection;
use tokio::process::Command;
use tower_stampede::{Lock, Store};

/// Counts the updates that processes lose without a lock, and with it.
#[derive(Parser)]
struct Flags {
    #[arg(long, value_name = "URL", default_value = "redis://127.0.0.1")]
    redis: String,
    #[arg(long, default_value_t = 4)]
    processes: usize,
    /// Users that each process adds
    #[arg(long, default_value_t = 250)]
    users: usize,
    /// Makes this process one of those that add users, to this room
    #[arg(long, hide = true)]
    join: Option<String>,
    #[arg(long, hide = true)]
    locked: bool,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let flags = Flags::parse();
    let store = Store::open(&flags.redis)?;
    store.check().await?;
    let mut redis = redis::Client::open(&*flags.redis)?.get_multiplexed_async_connection().await?;

    let Some(room) = &flags.join else { return compare(&flags, &mut redis).await };
    let lock = Lock::new(&store, room);
    for number in 0..flags.users {
        let user = format!("user-{}-{number}", std::process::id());
        let added = add_user(&mut redis, room, &user);
        if flags.locked { lock.run(added).await?? } else { added.await? }
    }
    Ok(())
}

async fn add_user(redis: &mut MultiplexedConnection, room: &str, user: &str) -> anyhow::Result<()> {
    let users = redis.get(room).await?.unwrap_or_default();
    Ok(redis.set_ex(room, format!("{users} {user}"), 60).await?)
}

async fn compare(flags: &Flags, redis: &mut MultiplexedConnection) -> anyhow::Result<()> {
    let room = format!("rooms-example:{}", std::process::id());
    for (label, extra) in [("without the lock", None), ("with the lock", Some("--locked"))] {
        let mut worker = Command::new(std::env::current_exe()?);
        worker
            .args(std::env::args_os().skip(1))
            .args(["--join", &room])
            .args(extra)
            .kill_on_drop(true);
        let workers: Vec<_> =
            (0..flags.processes).map(|_| worker.spawn()).collect::<Result<_, _>>()?;
        for mut worker in workers {
            ensure!(worker.wait().await?.success(), "a process failed");
        }
        let kept = redis.get_del(&room).await?.unwrap_or_default().split_whitespace().count();
        let added = flags.processes * flags.users;
        println!("{label}: {} of {added} updates lost", added - kept);
    }
    Ok(())
}
