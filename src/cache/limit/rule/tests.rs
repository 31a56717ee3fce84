//! The rule in a model of a fleet and a database. Each case runs with steady and with noisy durations.

use super::model::{Cap, Score};
use super::scenario::{Behaviour, Kind, Origin, Scenario, kind, origin, scenario};

const NOISES: [f64; 2] = [0.0, 0.5];

fn pages(seconds: f64) -> Kind {
    kind("/page", 300.0, 5000, 0.9, seconds)
}

/// Nearly every request is a miss.
fn cold_pages(per_second: f64, seconds: f64) -> Kind {
    kind("/page", per_second, 100_000, 0.3, seconds)
}

fn crawl(behaviour: Behaviour) -> [Kind; 2] {
    [
        kind("/page", 90.0, 2000, 0.9, 0.05),
        Kind { behaviour, ..kind("/search", 210.0, 0, 0.0, 0.05) },
    ]
}

fn pages_and_reports() -> [Kind; 2] {
    [kind("/page", 230.0, 5000, 0.7, 0.015), kind("/report", 20.0, 5000, 0.7, 0.9)]
}

fn changing(mut scenario: Scenario, changes: &[(f64, Origin)]) -> Scenario {
    scenario.origins.extend(changes);
    scenario
}

fn runs(scenario: &Scenario) -> [Score; 2] {
    NOISES.map(|noise| Scenario { noise, ..scenario.clone() }.run(Cap::Adaptive, 1))
}

#[track_caller]
fn assert_near_ideal(scenario: Scenario, least: f64) {
    for (noise, score) in NOISES.into_iter().zip(runs(&scenario)) {
        let ideal = Scenario { noise, ..scenario.clone() }.run(Cap::Ideal, 1);
        let ratio = (score.all / ideal.all).min(score.first / ideal.first);
        assert!(ratio >= least, "{ratio:.2} of the ideal with noise {noise}: {:?}", score.limits);
    }
}

fn median(limits: &[usize]) -> usize {
    let mut sorted = limits.to_vec();
    sorted.sort_unstable();
    sorted[sorted.len() / 2]
}

fn usual_seconds(score: &Score, route: &str) -> f64 {
    score.rule.usual_durations().find(|(name, _)| *name == route).unwrap().1.as_secs_f64()
}

#[test]
fn an_overloaded_database_serves_nearly_as_much_as_under_the_ideal() {
    assert_near_ideal(scenario(4, &[pages(0.05)]), 0.9);
    assert_near_ideal(scenario(4, &crawl(Behaviour::Query)), 0.9);
    assert_near_ideal(scenario(8, &pages_and_reports()), 0.9);
}

#[test]
fn a_large_or_merely_slow_origin_is_hardly_held_back() {
    assert_near_ideal(scenario(96, &[pages(0.6)]), 0.85);
    assert_near_ideal(Scenario { seconds: 30.0, ..scenario(9999, &[cold_pages(200.0, 0.8)]) }, 0.9);
}

#[test]
fn other_capacities_and_fleets_do_as_well() {
    assert_near_ideal(scenario(1, &[pages(0.02)]), 0.85);
    assert_near_ideal(scenario(32, &[pages(0.6)]), 0.85);
    assert_near_ideal(Scenario { processes: 16, ..scenario(4, &crawl(Behaviour::Query)) }, 0.85);
    assert_near_ideal(Scenario { processes: 1, ..scenario(8, &pages_and_reports()) }, 0.9);
}

#[test]
fn a_small_origin_with_slow_queries_is_not_buried_at_the_start() {
    assert_near_ideal(scenario(2, &[pages(0.2)]), 0.8);
    assert_near_ideal(scenario(4, &[pages(0.6)]), 0.8);
}

#[test]
fn the_limit_follows_a_capacity_that_changes() {
    let traffic = [cold_pages(300.0, 0.1)];
    assert_near_ideal(changing(scenario(32, &traffic), &[(8.0, origin(4))]), 0.85);
    assert_near_ideal(changing(scenario(4, &traffic), &[(8.0, origin(32))]), 0.85);
}

#[test]
fn a_quick_route_without_queries_does_not_hide_the_overload() {
    let files = Kind { behaviour: Behaviour::Sleep, ..cold_pages(200.0, 0.005) };
    assert_near_ideal(scenario(8, &[kind("/report", 60.0, 5000, 0.7, 0.4), files]), 0.85);
}

#[test]
fn invented_routes_win_no_share_and_push_out_no_real_one() {
    for names in [50, u64::MAX] {
        let scenario = scenario(4, &crawl(Behaviour::Invented(names)));
        assert_near_ideal(scenario.clone(), 0.9);
        for score in runs(&scenario) {
            assert!(usual_seconds(&score, "/page") > 0.03);
            assert!(score.rule.usual_durations().count() <= 48);
        }
    }
}

#[test]
fn quick_errors_count_as_overload_and_never_as_usual() {
    let pooled = Origin { pool: 16, ..origin(16) };
    let scenario = changing(scenario(16, &[cold_pages(300.0, 0.1)]), &[(0.0, pooled)]);
    assert_near_ideal(scenario.clone(), 0.9);
    for score in runs(&scenario) {
        assert!((12..=16).contains(&median(&score.limits)), "{:?}", score.limits);
        assert!((0.07..0.12).contains(&usual_seconds(&score, "/page")));
    }
}

#[test]
fn errors_do_not_become_usual_when_the_pool_shrinks_far_below_the_limit() {
    for pool in [4, 10, 20] {
        for seconds_to_refuse in [0.0, 0.01, 0.03] {
            let shrunk = Origin { pool, seconds_to_refuse, ..origin(999) };
            let traffic = scenario(999, &[cold_pages(500.0, 0.12)]);
            for score in runs(&changing(traffic, &[(5.0, shrunk)])) {
                let limit = median(&score.limits[13..]);
                assert!((pool / 2..=pool + 1).contains(&limit), "pool {pool}: {:?}", score.limits);
            }
        }
    }
}

#[test]
fn errors_that_begin_without_an_overload_do_not_keep_the_limit_low() {
    for (broken, seconds) in [(0.1, 0.05), (0.3, 0.5), (0.6, 0.5)] {
        let traffic = scenario(999, &[cold_pages(200.0, seconds)]);
        let traffic = changing(traffic, &[(8.0, Origin { broken, ..origin(999) })]);
        assert_near_ideal(Scenario { seconds: 30.0, ..traffic }, 0.85);
    }
}

#[test]
fn what_always_fails_hangs_or_is_not_found_leaves_the_rest_alone() {
    let bad = |behaviour, route, per_second, keys| Kind {
        behaviour,
        ..kind(route, per_second, keys, 0.0, 0.003)
    };
    for bad in [
        bad(Behaviour::Fail, "/bad", 200.0, 0),
        bad(Behaviour::Fail, "/page", 100.0, 1),
        bad(Behaviour::NotFound, "/page", 200.0, 0),
        bad(Behaviour::Hang, "/bad", 20.0, 0),
    ] {
        for score in runs(&scenario(16, &[cold_pages(120.0, 0.1), bad])) {
            assert!(score.first > 0.9, "{} with {:?}", score.first, score.limits);
        }
    }
}

#[test]
fn the_limit_is_soon_back_after_the_origin_was_down_for_a_minute() {
    let changes = [(5.0, Origin { pool: 0, ..origin(64) }), (65.0, origin(64))];
    let traffic = scenario(64, &[cold_pages(200.0, 0.4)]);
    for score in runs(&Scenario { seconds: 76.0, ..changing(traffic, &changes) }) {
        assert!(usual_seconds(&score, "/page") > 0.25);
        assert!(median(&score.limits[70..75]) >= 52, "{:?}", &score.limits[64..]);
    }
}

#[test]
fn queries_that_have_become_slower_become_usual() {
    let slower = Origin { cost: 3.0, ..origin(999) };
    for score in runs(&changing(scenario(999, &[cold_pages(200.0, 0.1)]), &[(8.0, slower)])) {
        assert!(score.all > 0.9 && median(&score.limits[14..]) >= 60, "{:?}", score.limits);
        assert!(usual_seconds(&score, "/page") > 0.2);
    }
}

#[test]
fn an_overload_at_the_start_does_not_stay_usual() {
    let changes = [(0.0, Origin { others: 40.0, ..origin(8) }), (8.0, origin(8))];
    let traffic = scenario(8, &[cold_pages(200.0, 0.05)]);
    for score in runs(&Scenario { seconds: 30.0, ..changing(traffic, &changes) }) {
        assert!(median(&score.limits[22..]) <= 14, "{:?}", score.limits);
        assert!(usual_seconds(&score, "/page") < 0.07);
    }
}

#[test]
fn the_usual_duration_does_not_drift_up_under_a_long_overload() {
    for score in runs(&Scenario { seconds: 120.0, ..scenario(8, &[cold_pages(120.0, 0.1)]) }) {
        assert!((8..=14).contains(&median(&score.limits[90..])), "{:?}", score.limits);
    }
}

#[test]
fn without_the_store_each_process_adapts_its_share() {
    for (before, after) in [(16, 8), (8, 24)] {
        let traffic = scenario(before, &[cold_pages(300.0, 0.1)]);
        let scenario =
            Scenario { store_lost_at: 6.0, ..changing(traffic, &[(10.0, origin(after))]) };
        for score in runs(&scenario) {
            assert!(score.limits[6] <= 2 * before, "{:?}", score.limits);
            assert!(
                (after..=2 * after).contains(&median(&score.limits[14..20])),
                "{:?}",
                score.limits
            );
        }
    }
}

#[test]
fn misses_make_progress_beside_requests_that_go_around_the_cache() {
    let bypass = Kind { behaviour: Behaviour::Bypass, ..cold_pages(70.0, 0.05) };
    assert_near_ideal(scenario(8, &[cold_pages(200.0, 0.05), bypass]), 0.7);
}

#[test]
fn a_limit_that_nothing_presses_against_does_not_move() {
    for score in runs(&scenario(4, &[cold_pages(10.0, 0.05)])) {
        assert!((0.03..0.07).contains(&usual_seconds(&score, "/page")));
        assert!(score.limits.iter().all(|limit| *limit == super::START), "{:?}", score.limits);
    }
}
