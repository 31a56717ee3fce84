use std::time::Duration;

use super::Run;
use super::scenario::{Scenario, ms, overloads, sound_origins};

const SEED: u64 = 1;

fn named(name: &str) -> Scenario {
    overloads().into_iter().chain(sound_origins()).find(|it| it.name == name).unwrap()
}

/// The share of one route's callers that is served within `time`.
fn served(scenario: &Scenario, route: &str, time: Duration) -> f64 {
    let is_counted = |caller: &super::Caller| scenario.routes[caller.route].name == route;
    Run::of(scenario, SEED, false).served(time, is_counted)
}

fn share_of_ideal(scenario: &Scenario) -> f64 {
    let is_counted = |caller: &super::Caller| scenario.routes[caller.route].name != "health";
    let served = |is_ideal| Run::of(scenario, SEED, is_ideal).served(scenario.patience, is_counted);
    served(false) / served(true)
}

fn assert_all_reach(scenarios: Vec<Scenario>, least: impl Fn(&str) -> f64) {
    let shares: Vec<_> = scenarios.iter().map(|it| (it.name, share_of_ideal(it))).collect();
    let missed: Vec<_> = shares.iter().filter(|(name, share)| *share < least(name)).collect();
    assert!(missed.is_empty(), "{missed:.2?} of {shares:.2?}");
}

#[test]
fn an_overloaded_database_gives_nearly_what_it_can() {
    let least = |name: &str| match name {
        "full pool" => 0.65,
        "one core" | "slow queries" | "many more routes" => 0.8,
        _ => 0.85,
    };
    assert_all_reach(overloads(), least);
}

#[test]
fn uneven_costs_do_not_mislead_the_rule() {
    let noisy = |name| Scenario { noise: 0.5, ..named(name) };
    let scenarios = ["small", "crawler", "signed in", "large", "slow", "slower"].map(noisy);
    assert_all_reach(scenarios.into(), |_| 0.85);
}

#[test]
fn a_sound_database_is_not_throttled() {
    assert_all_reach(sound_origins(), |name| if name == "slower" { 0.85 } else { 0.95 });
}

#[test]
fn writes_and_health_checks_get_through_a_rush() {
    let scenario = named("writes and checks");
    assert!(served(&scenario, "write", scenario.patience) >= 0.97);
    assert!(served(&scenario, "health", scenario.patience) >= 0.99);
}

#[test]
fn long_polls_do_not_hold_pages_up() {
    assert!(served(&named("long polls"), "page", ms(200)) >= 0.99);
}

#[test]
fn trivial_requests_do_not_keep_the_limit_from_growing() {
    let scenario = named("beside many files");
    assert!(served(&scenario, "page", scenario.patience) >= 0.9);
}
