//! One run: clients act at random, the world does its worst, and then everything has to end.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::history::{Method, Strength};
use super::item::{Item, Scope};
use super::node::Node;
use super::process::{Caller, Process};
use super::scenario::{LATENCY, PROCESSES, Theme, chance, ms, one_of, up_to};
use super::world::World;

const CLIENTS_PER_PROCESS: usize = 3;
const ACTIONS_PER_CLIENT: usize = 10;

/// Returns an error if a caller hangs or anything is left over.
pub(super) async fn run(world: &Arc<World>) -> Result<(), String> {
    let start = |process| Process::start(Node { process, world: world.clone() });
    let processes: Vec<_> = (0..PROCESSES).map(start).collect();

    let mut tasks = Vec::new();
    for process in &processes {
        for _ in 0..CLIENTS_PER_PROCESS {
            tasks.push(tokio::spawn(act(process.clone())));
        }
    }
    tasks.push(tokio::spawn(play_theme(processes[0].clone())));
    tasks.push(tokio::spawn(shut_down(processes[1].clone())));
    let joined = timeout(ms(200_000), join_all(tasks)).await.or(Err("a caller hangs"))?;
    if let Some(Err(panic)) = joined.into_iter().find(Result::is_err) {
        return Err(panic.to_string());
    }

    sleep(ms(400_000)).await;
    for Process { cache, .. } in &processes {
        let engine = &cache.engine;
        let stats = cache.stats();
        let counts = [
            ("flights", engine.flights.len()),
            ("copies", engine.parts.near.len()),
            ("markers", engine.parts.markers.len()),
            ("reads", engine.parts.reader.len()),
            ("waiters", stats.waiters_now),
            ("computes", stats.computes_now),
            ("slots and tickets", engine.parts.limiter.len()),
        ];
        if let Some((what, count)) = counts.into_iter().find(|(_, count)| *count > 0) {
            return Err(format!("{count} {what} are left"));
        }
    }
    drop(processes);
    sleep(ms(1000)).await;
    let tasks = tokio::runtime::Handle::current().metrics().num_alive_tasks();
    let records = world.lock().shards.live_records();
    // The generation that a clear leaves stays for good.
    if tasks > 0 || records > usize::from(world.scenario.has_clears) {
        return Err(format!("{tasks} tasks and {records} records are left"));
    }
    Ok(())
}

async fn act(process: Process) {
    for _ in 0..ACTIONS_PER_CLIENT {
        sleep(up_to(ms(250))).await;
        let patience = if chance(8) { up_to(ms(100)) } else { Duration::MAX };
        let _ = timeout(patience, act_once(&process)).await;
    }
}

async fn act_once(process: &Process) {
    let scenario = process.scenario();
    let item = one_of(scenario.items);
    let may_write = scenario.theme != Theme::NoWrites;
    match fastrand::u8(..100) {
        0..14 if may_write => write(process, item).await,
        14..16 if may_write && !item.is_page() => process.set(item).await,
        16..19 if may_write && !item.is_page() => {
            process.read(item, Method::Refresh, Caller::Client).await;
        }
        19..21 if scenario.has_clears => process.write(Scope::All, Strength::Invalidate).await,
        21..24 if scenario.theme == Theme::RoughNetwork => process.world().harm(process.id()),
        24..30 => {
            process.catch_up().await;
            read(process, item).await;
        }
        30..38 if matches!(item, Item::Row(_)) => {
            let mut rows = Item::ROWS.to_vec();
            fastrand::shuffle(&mut rows);
            process.read_batch(&rows[..fastrand::usize(2..=3)], Caller::Client).await;
        }
        38..42 if !item.is_page() => process.read(item, Method::Get, Caller::Client).await,
        42..45 if may_write => write_all_at_once(process).await,
        45..50 => keep_arriving(process, item).await,
        _ => read(process, item).await,
    }
}

/// Single invalidations that come together share a call to the store.
async fn write_all_at_once(process: &Process) {
    join_all(process.scenario().items.iter().map(|item| write(process, *item))).await;
}

/// Callers come one after the other, so some join a flight whose value has come and gone.
async fn keep_arriving(process: &Process, item: Item) {
    let arrive = async |turn| {
        sleep(turn * ms(40)).await;
        read(process, item).await;
    };
    join_all((0..8).map(arrive)).await;
}

async fn read(process: &Process, item: Item) {
    let method = if item.is_page() { Method::Http } else { Method::GetOrCompute };
    process.read(item, method, Caller::Client).await;
}

/// Writes the item or one of its inputs. Like a user who has saved, the client often looks at once.
async fn write(process: &Process, item: Item) {
    let written =
        fastrand::choice(item.inputs()).filter(|_| chance(60)).map_or(item, |input| *input);
    let scope = written.tag().filter(|_| chance(40)).map_or(Scope::Resource(written), Scope::Tag);
    let is_soft = chance(process.scenario().soft_writes);
    process.write(scope, if is_soft { Strength::MarkStale } else { Strength::Invalidate }).await;
    if chance(40) {
        read(process, item).await;
    }
}

/// A client writes what a compute has just read, and then asks for the input that the compute reads
/// next. By chance alone, a write would seldom fall between two reads of one compute.
pub(super) async fn write_between(process: &Process, written: Item, next: Item) {
    let scope = match written.tag() {
        _ if process.scenario().has_clears && chance(30) => Scope::All,
        Some(tag) if chance(50) => Scope::Tag(tag),
        _ => Scope::Resource(written),
    };
    let is_soft = scope != Scope::All && chance(process.scenario().soft_writes);
    let strength = if is_soft { Strength::MarkStale } else { Strength::Invalidate };
    // In their own tasks, these calls are no part of the compute.
    let writer = process.clone();
    let write = tokio::spawn(async move { writer.write(scope, strength).await });
    write.await.expect("a write does not panic");
    let reader = process.clone();
    tokio::spawn(async move {
        sleep(up_to(4 * LATENCY)).await;
        read(&reader, next).await;
    });
}

pub(super) async fn play_theme(process: Process) {
    let world = process.world();
    match world.scenario.theme {
        Theme::BusyKey => {
            let scope = one_of(&[Scope::Resource(Item::Row(0)), Scope::Tag("rows")]);
            for _ in 0..60 {
                process.write(scope, Strength::Invalidate).await;
                sleep(ms(15)).await;
            }
        }
        Theme::Failover => {
            sleep(ms(200) + up_to(ms(600))).await;
            world.fail_over(up_to(ms(600))).await;
        }
        Theme::Evictions => {
            for _ in 0..8 {
                sleep(up_to(ms(500))).await;
                world.evict();
            }
        }
        Theme::SoundStore | Theme::RoughNetwork | Theme::NoWrites => {}
    }
}

async fn shut_down(process: Process) {
    if process.scenario().has_shutdown {
        sleep(up_to(ms(1500))).await;
        // A shutdown has the most to give back while a compute runs.
        let computes = async {
            while process.cache.stats().computes_now == 0 {
                sleep(ms(10)).await;
            }
        };
        let _ = timeout(ms(500), computes).await;
        process.shut_down(up_to(one_of(&[ms(10), ms(200)]))).await;
    }
}
