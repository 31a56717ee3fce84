//! A seeded simulation of the real engine, on paused time. `docs/internals.md` describes it.
//!
//! A seed draws a [`scenario`]. In its [`run`], several [`process`]es serve [`item`]s from an
//! [`origin`], and reach the [`shards`] through the [`world`]'s network. The [`checks`] then hold the
//! clients' [`history`] and the store's [`ledger`] against the promises. Some seeds also run an [`audit`].

mod audit;
mod checks;
mod history;
mod item;
mod ledger;
mod node;
mod origin;
mod process;
mod run;
mod scenario;
mod shards;
mod trace;
mod world;

use std::ops::Range;
use std::sync::Arc;
use std::thread;

use parking_lot::Mutex;

use self::checks::{Check, Tally};
use self::scenario::Scenario;
use self::trace::{Trace, short};
use self::world::World;

const DEFAULT_SEEDS: Range<u64> = 0..400;

/// One seed in so many has an audit.
const SEEDS_PER_AUDIT: u64 = 6;

/// A run stops after this many seeds have failed, unless `STAMPEDE_FAILURES` gives another number.
const MAX_FAILURES: usize = 10;

struct Simulated {
    world: Arc<World>,
    /// Whether everything ended.
    outcome: Result<(), String>,
}

fn on_paused_time<T>(seed: u64, work: impl Future<Output = T>) -> T {
    fastrand::seed(seed);
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_time().start_paused(true).build().unwrap();
    runtime.block_on(work)
}

fn simulate(seed: u64, trace: Trace) -> Simulated {
    on_paused_time(seed, async {
        let world = World::new(Scenario::draw(), trace);
        trace.note(format_args!("{:?}", world.scenario));
        let outcome = run::run(&world).await;
        Simulated { world, outcome }
    })
}

fn check(seed: u64, trace: Trace) -> Tally {
    let Simulated { world, outcome } = simulate(seed, trace);
    let state = world.lock();
    trace.history(&state.history);
    let mut tally = Tally::default();
    tally.expect(Check::NothingLeft, outcome.is_ok(), || outcome.unwrap_err());
    checks::check_all(&world.scenario, &state.history, &state.ledger, &mut tally);
    if seed.is_multiple_of(SEEDS_PER_AUDIT) && tally.breach.is_none() {
        on_paused_time(seed, audit::run(trace, &mut tally));
    }
    tally
}

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("STAMPEDE_SEEDS") else { return DEFAULT_SEEDS };
    let parse = || {
        let (first, end) = text.split_once("..")?;
        Some(first.parse().ok()?..end.parse().ok()?)
    };
    parse().expect("STAMPEDE_SEEDS must be like 0..1000")
}

fn max_failures() -> usize {
    let Ok(text) = std::env::var("STAMPEDE_FAILURES") else { return MAX_FAILURES };
    text.parse().expect("STAMPEDE_FAILURES must be a number")
}

#[test]
fn the_promises_hold_for_every_seed() {
    let all = seeds();
    let trace = if all.start + 1 == all.end { Trace::On } else { Trace::Off };
    let max_failures = max_failures();
    let remaining = Mutex::new(all.clone());
    let total = Mutex::new(Tally::default());
    let failures = Mutex::new(Vec::new());
    let next_seed = || remaining.lock().next().filter(|_| failures.lock().len() < max_failures);
    let work = || {
        while let Some(seed) = next_seed() {
            let tally = check(seed, trace);
            if let Some(breach) = &tally.breach {
                failures.lock().push(format!("seed {seed}: {}", short(breach)));
            }
            total.lock().add(&tally);
        }
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });

    let total = total.into_inner();
    println!("seeds {all:?}\n{total}");
    let failures = failures.into_inner();
    assert!(failures.is_empty(), "\n{}", failures.join("\n"));
    if all == DEFAULT_SEEDS {
        assert_eq!(total.unused(), [], "these checks never applied");
    }
}

#[test]
fn a_seed_gives_the_same_history_every_time() {
    // Each call and message takes a step, so the steps of these events show any other order of them.
    let history = |seed| {
        let world = simulate(seed, Trace::Off).world;
        let history = &world.lock().history;
        format!("{:?}", (&history.versions, &history.requests, &history.writes))
    };
    let all = seeds();
    let differs = |seed: &u64| history(*seed) != history(*seed);
    let sample = all.clone().step_by(25);
    assert_eq!(sample.filter(differs).collect::<Vec<_>>(), [0_u64; 0], "these seeds differ");
    assert_ne!(history(all.start), history(all.start + 1));
}
