//! The rule while far fewer computes run than the limit allows.

use std::time::Duration;

use super::Rule;
use crate::store::{Answer, Occupancy, Report, TimedReport};

const USUAL: Duration = Duration::from_millis(200);

struct Fleet {
    rule: Rule,
    now: Duration,
}

impl Fleet {
    fn new(rule: Rule) -> Self {
        Self { rule, now: Duration::from_secs(1000) }
    }

    /// Runs as many of `wanted` computes side by side as the limit allows.
    fn run(&mut self, wanted: usize, duration: Duration) {
        let running = wanted.min(self.rule.limit());
        self.report(Occupancy { running, has_queue: running < wanted }, duration);
    }

    fn report(&mut self, slots: Occupancy, duration: Duration) {
        self.now += duration;
        let report =
            Report { route: "/page".into(), answer: Answer::Value, duration, held: duration };
        let reports = vec![TimedReport { report, ended: self.now, slots }; slots.running];
        self.rule.update(&reports, slots, usize::MAX, self.now);
    }
}

#[test]
fn a_process_that_queues_under_a_lower_cap_of_its_own_does_not_raise_the_limit() {
    let mut fleet = Fleet::new(Rule::default());
    for _ in 0..100 {
        let running = fleet.rule.limit().min(40);
        fleet.report(Occupancy { running, has_queue: true }, USUAL);
    }
    assert!((40..=320).contains(&fleet.rule.limit()), "{}", fleet.rule.limit());
}

#[test]
fn a_hiccup_under_light_load_does_not_slow_a_later_cold_start() {
    let mut fleet = Fleet::new(Rule::default().with_limit(200));
    for _ in 0..20 {
        fleet.run(6, USUAL);
    }
    while !fleet.rule.is_probing() {
        assert!(fleet.now < Duration::from_secs(1100), "no probe began");
        fleet.run(6, 3 * USUAL);
    }
    for _ in 0..20 {
        fleet.run(3, USUAL);
    }
    for _ in 0..6 {
        fleet.run(1000, USUAL);
    }
    assert!(fleet.rule.limit() >= 150, "{}", fleet.rule.limit());
}
