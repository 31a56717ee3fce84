//! An audit's two stages. First each change is invalidated, and then one may be forgotten.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::{join_all, join3};
use tokio::sync::RwLock;
use tokio::time::{Instant, sleep, timeout};

use super::super::checks::{Check, Tally};
use super::super::history::{Lifetime, Strength};
use super::super::item::{Item, Scope};
use super::super::node::Node;
use super::super::process::Process;
use super::super::run::play_theme;
use super::super::scenario::{
    LATENCY, Mode, PROCESSES, Scenario, Theme, chance, ms, one_of, up_to,
};
use super::super::shards::Topology;
use super::super::trace::Trace;
use super::super::world::World;
use super::client::{Client, Origin};
use super::database::{Database, TIME_TO_INVALIDATE};

/// How long the clients go on writing, and how long they go on reading after that.
const WRITING: Duration = ms(4000);
const AFTERMATH: Duration = ms(2500);

const WRITERS: usize = 2;

const TIME_TO_HEAL: Duration = ms(15_000);

/// Nothing expires during an audit, so only an invalidation can heal.
const LASTING: Lifetime =
    Lifetime { fresh: ms(600_000), while_revalidating: ms(1000), if_error: ms(1000) };

pub(in crate::simulation) async fn run(trace: Trace, tally: &mut Tally) {
    let world = World::new(draw_scenario(), trace);
    let scenario = &world.scenario;
    let forgets = scenario.theme == Theme::SoundStore && chance(60);
    trace.note(format_args!("audit of {scenario:?}"));
    let origin = Arc::new(Origin {
        database: Database::default(),
        mishaps: (scenario.mishaps / 2).into(),
        lifetime: (forgets || chance(50)).then_some(LASTING),
    });
    let start = |process| Client {
        process: Process::start(Node { process, world: world.clone() }),
        origin: origin.clone(),
    };
    let clients: Vec<_> = (0..PROCESSES).map(start).collect();

    invalidate_every_change(&clients).await;
    check_no_false_alarm(&clients, tally);
    if forgets {
        origin.mishaps.store(0, Relaxed);
        forget_one_change(&clients, tally).await;
    }
}

fn draw_scenario() -> Scenario {
    use Theme::{Evictions, Failover, RoughNetwork, SoundStore};
    let mut scenario = Scenario::draw();
    scenario.theme =
        one_of(&[SoundStore, SoundStore, RoughNetwork, RoughNetwork, Failover, Evictions]);
    scenario.message_loss = one_of(&[5, 40, 80]);
    scenario.longest_lifetime = ms(4000);
    scenario.has_replica_lag = chance(50);
    // Otherwise a write would have to name all that is built from its row.
    scenario.track_dependencies = true;
    while scenario.modes == [Mode::Plain; PROCESSES] {
        scenario.modes = std::array::from_fn(|_| Mode::draw());
    }
    scenario
}

async fn invalidate_every_change(clients: &[Client]) {
    let began = Instant::now();
    let turn = RwLock::new(());
    let readers = clients.iter().map(|client| keep_reading(client, began + WRITING + AFTERMATH));
    let writers = (0..WRITERS).map(|_| keep_writing(clients, &turn, began + WRITING));
    let theme = async {
        sleep(up_to(WRITING)).await;
        play_theme(clients[0].process.clone()).await;
    };
    join3(join_all(readers), join_all(writers), theme).await;
}

async fn keep_reading(client: &Client, end: Instant) {
    let process = &client.process;
    while Instant::now() < end {
        sleep(up_to(ms(80))).await;
        if process.scenario().theme == Theme::RoughNetwork && chance(1) {
            process.world().harm(process.id());
        }
        let item = one_of(process.scenario().items);
        let patience = if chance(5) { up_to(ms(100)) } else { Duration::MAX };
        if matches!(item, Item::Row(_)) && chance(25) {
            let _ = timeout(patience, client.read_rows(Item::ROWS)).await;
        } else {
            let _ = timeout(patience, client.read(item)).await;
        }
    }
}

/// A `set` has the `turn` to itself, or it could store a row that another write has changed since.
async fn keep_writing(clients: &[Client], turn: &RwLock<()>, end: Instant) {
    while Instant::now() < end {
        sleep(up_to(ms(1500))).await;
        let client = &clients[fastrand::usize(..PROCESSES)];
        let scenario = client.process.scenario();
        let item = one_of(scenario.items);
        let item =
            fastrand::choice(item.inputs()).filter(|_| chance(60)).map_or(item, |input| *input);
        let latest = TIME_TO_INVALIDATE - time_to_reach_store(scenario.topology);
        let delay = one_of(&[Duration::ZERO, up_to(latest), latest, latest]);
        if matches!(item, Item::Row(_)) && chance(40) {
            let _alone = turn.write().await;
            client.commit(Scope::Resource(item));
            look_twice(clients, item);
            sleep(one_of(&[Duration::ZERO, delay])).await;
            client.set(item).await;
            continue;
        }
        let scope = match item.tag() {
            _ if scenario.has_clears && chance(30) => Scope::All,
            Some(tag) if chance(40) => Scope::Tag(tag),
            _ => Scope::Resource(item),
        };
        let is_soft = chance(scenario.soft_writes);
        let strength = if is_soft { Strength::MarkStale } else { Strength::Invalidate };
        let _shared = turn.read().await;
        client.commit(scope);
        look_twice(clients, item);
        sleep(delay).await;
        client.process.write(scope, strength).await;
    }
}

/// With shards, a write is noted before its invalidation is sent.
fn time_to_reach_store(topology: Topology) -> Duration {
    if topology == Topology::OneServer { LATENCY } else { 3 * LATENCY }
}

/// Gives each process the earliest two runs that it can have after a change. The second then races
/// with the news of a late invalidation.
fn look_twice(clients: &[Client], item: Item) {
    for client in clients {
        let client = client.clone();
        tokio::spawn(async move {
            client.read(item).await;
            sleep(TIME_TO_INVALIDATE + up_to(LATENCY)).await;
            client.read(item).await;
        });
    }
}

fn check_no_false_alarm(clients: &[Client], tally: &mut Tally) {
    let outdated = verdicts(clients, "outdated");
    let unstable = verdicts(clients, "unstable");
    let ledger = &clients[0].process.world().lock().ledger;
    let changes = clients[0].origin.database.changes.lock();
    if !changes.iter().all(|change| change.is_invalidated_in_time(ledger)) {
        return tally.excuse(Check::NoFalseAlarm);
    }
    let details = || format!("{outdated} outdated and {unstable} unstable after {changes:?}");
    tally.expect(Check::NoFalseAlarm, outdated + unstable == 0, details);
}

async fn forget_one_change(clients: &[Client], tally: &mut Tally) {
    // Each round settles one level of entries that were stale or provisional.
    for _ in 0..3 {
        read_everything(clients).await;
        sleep(TIME_TO_INVALIDATE).await;
    }
    let item = one_of(clients[0].process.scenario().items);
    clients[0].commit(Scope::Resource(item));

    let end = Instant::now() + TIME_TO_HEAL;
    let is_reported = || verdicts(clients, "outdated") > 0;
    let mut is_healed = false;
    while !(is_healed && is_reported()) && Instant::now() < end {
        sleep(up_to(ms(300))).await;
        is_healed = read_everything(clients).await;
    }
    tally.expect(Check::Reported, is_reported(), || format!("{item:?}"));
    tally.expect(Check::Healed, is_healed, || format!("{item:?}"));
}

/// Returns whether every process has answered the truth for every item.
async fn read_everything(clients: &[Client]) -> bool {
    let read_all = async |client: &Client| {
        let mut items = client.process.scenario().items.to_vec();
        // Under a cap, the first item's check may leave no slot for the others.
        fastrand::shuffle(&mut items);
        let mut is_true = true;
        for item in items {
            is_true &= client.read(item).await == Some(client.origin.database.truth(item));
        }
        is_true
    };
    !join_all(clients.iter().map(read_all)).await.contains(&false)
}

fn verdicts(clients: &[Client], result: &str) -> u64 {
    clients.iter().map(|client| client.verdicts(result)).sum()
}
