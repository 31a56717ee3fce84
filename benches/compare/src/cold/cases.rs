//! The databases and the traffic.

use std::ops::Range;
use std::time::Duration;

use super::trouble::Trouble;
use crate::support::{ms, secs};

#[derive(Clone)]
pub struct Case {
    pub label: &'static str,
    pub cores: usize,
    /// The database has these cores from half-time on.
    pub later_cores: usize,
    pub processes: usize,
    pub length: Duration,
    pub per_second: usize,
    /// The standard deviation of the logarithm of a query's cost.
    pub noise: f64,
    pub routes: Vec<Route>,
    /// How long a client waits.
    pub patience: Duration,
    /// The requests that are sent in this time count.
    pub scored: Range<Duration>,
    /// The round trip to Redis.
    pub distance: Duration,
    pub trouble: Option<Trouble>,
}

#[derive(Clone, Copy)]
pub struct Route {
    /// The first segment of its paths.
    pub name: &'static str,
    pub share: f64,
    /// Zero if each request is for a new URL.
    pub keys: usize,
    pub zipf: f64,
    pub cost: Cost,
    pub access: Access,
    /// So many requests come at once, after 3 s.
    pub burst: usize,
}

#[derive(Clone, Copy)]
pub enum Cost {
    Fixed(Duration),
    HalfAndHalf(Duration, Duration),
    /// Its logarithm is uniform.
    Between(Duration, Duration),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Public,
    SignedIn,
    /// One URL, whose response says `no-store`.
    NoStore,
    Write,
    /// A large file, which its client takes slowly.
    Download,
}

const UNBOUNDED: usize = 10_000;

pub const PAGE: &str = "page";

pub struct Request {
    pub route: Route,
    pub path: String,
    pub at: Duration,
}

fn case(label: &'static str, cores: usize, per_second: usize, routes: &[Route]) -> Case {
    let routes = routes.to_vec();
    Case {
        label,
        cores,
        later_cores: cores,
        processes: 4,
        length: secs(20),
        per_second,
        noise: 0.0,
        routes,
        patience: secs(2),
        scored: Duration::ZERO..Duration::MAX,
        distance: Duration::ZERO,
        trouble: None,
    }
}

fn pages(cost: Duration) -> Route {
    let cost = Cost::Fixed(cost);
    Route { name: PAGE, share: 1.0, keys: 5000, zipf: 0.9, cost, access: Access::Public, burst: 0 }
}

fn new_pages(cost: Duration) -> Route {
    Route { keys: 0, ..pages(cost) }
}

fn signed_in(share: f64, cost: Duration) -> Route {
    Route { name: "account", share, access: Access::SignedIn, ..new_pages(cost) }
}

fn rare_pages(cost: Duration) -> Route {
    Route { keys: 100_000, zipf: 0.3, ..pages(cost) }
}

fn crawl() -> [Route; 2] {
    let page = Route { share: 0.3, keys: 2000, ..pages(ms(50)) };
    [page, Route { name: "search", share: 0.7, keys: 0, ..page }]
}

fn pages_and_reports() -> [Route; 2] {
    let page = Route { share: 0.92, zipf: 0.7, ..pages(ms(15)) };
    [page, Route { name: "report", share: 0.08, cost: Cost::Fixed(ms(900)), ..page }]
}

pub fn main_cases() -> Vec<Case> {
    vec![
        case("A small database", 4, 300, &[pages(ms(50))]),
        case("A crawler", 4, 300, &crawl()),
        case("Cheap pages beside reports", 8, 250, &pages_and_reports()),
        case("A large database", 96, 300, &[pages(ms(600))]),
        Case {
            length: secs(30),
            ..case("Slow but never overloaded", UNBOUNDED, 200, &[rare_pages(ms(800))])
        },
    ]
}

pub fn other_cases() -> Vec<Case> {
    let page = Route { share: 0.8, ..pages(ms(50)) };
    let beside_bypasses = [page, signed_in(0.2, ms(50))];
    vec![
        Case { later_cores: 4, ..case("32 cores, then 4", 32, 250, &[rare_pages(ms(100))]) },
        Case { later_cores: 32, ..case("4 cores, then 32", 4, 250, &[rare_pages(ms(100))]) },
        Case { noise: 0.5, ..case("Noisy pages and reports", 8, 250, &pages_and_reports()) },
        Case { processes: 12, ..case("A crawler on 12 processes", 4, 300, &crawl()) },
        case("Bypasses take half of 6 cores", 6, 300, &beside_bypasses),
    ]
}

/// More requests that cannot be cached than the database can serve.
pub fn rushes() -> Vec<Case> {
    let page = Route { share: 0.4, keys: 2000, ..pages(ms(50)) };
    let account = signed_in(0.6, ms(50));
    let no_store = Route { access: Access::NoStore, ..account };
    let write = Route { name: "write", share: 0.03, access: Access::Write, ..account };
    let health = Route { name: "health", share: 0.02, ..no_store };
    let health = Route { cost: Cost::Fixed(Duration::from_micros(100)), ..health };
    vec![
        case("60% signed in", 4, 300, &[page, account]),
        case("60% ask for one `no-store` URL", 4, 300, &[page, no_store]),
        case(
            "60% signed in, on the pages' route",
            4,
            300,
            &[page, Route { name: PAGE, ..account }],
        ),
        case("With writes and health checks", 4, 300, &[page, account, write, health]),
    ]
}

pub fn sound_origins() -> Vec<Case> {
    let uneven = |label, cost| Case {
        patience: secs(5),
        ..case(label, UNBOUNDED, 100, &[Route { cost, ..new_pages(ms(0)) }])
    };
    let after = |label, trouble: Trouble| Case {
        patience: secs(3),
        scored: trouble.time().end + secs(1)..trouble.time().end + secs(6),
        trouble: Some(trouble),
        ..case(label, UNBOUNDED, 100, &[new_pages(ms(50))])
    };
    let slow = [Route { share: 0.6, ..new_pages(ms(800)) }, signed_in(0.4, ms(800))];
    let polls = [new_pages(ms(20)), Route { burst: 300, ..signed_in(0.0, secs(8)) }];
    let file = Route { name: "file", share: 0.04, access: Access::Download, ..new_pages(ms(1)) };
    let reports = [new_pages(ms(20)), Route { name: "report", share: 0.2, ..new_pages(secs(5)) }];
    vec![
        uneven("Half take 2 ms, and half 1 s", Cost::HalfAndHalf(ms(2), secs(1))),
        uneven("From 2 ms to 2 s", Cost::Between(ms(2), secs(2))),
        Case { length: secs(30), ..case("800 ms, 40% signed in", UNBOUNDED, 200, &slow) },
        Case {
            length: secs(36),
            patience: secs(6),
            processes: 2,
            scored: Trouble::Deploy.time().start..Duration::MAX,
            trouble: Some(Trouble::Deploy),
            ..case("Reports of 5 s after a restart", UNBOUNDED, 48, &reports)
        },
        after("After 2 s without answers", Trouble::Unanswered(secs(2))),
        after("After 6 s without answers", Trouble::Unanswered(secs(6))),
        after("After 6 s of slow 504s", Trouble::SlowErrors),
        Case { patience: secs(11), ..case("300 long polls of 8 s", UNBOUNDED, 50, &polls) },
        Case {
            patience: secs(20),
            processes: 1,
            ..case("Slow downloads", UNBOUNDED, 52, &[new_pages(ms(30)), file])
        },
    ]
}

pub fn faults() -> Vec<Case> {
    let with =
        |label, cores, trouble| Case { trouble, ..case(label, cores, 200, &[new_pages(ms(50))]) };
    let sound = |label, trouble| with(label, UNBOUNDED, Some(trouble));
    vec![
        Case { processes: 1, distance: ms(20), ..with("Redis is 20 ms away; 4 cores", 4, None) },
        Case { distance: ms(20), ..sound("It is also read-only for 7 s", Trouble::ReadOnly) },
        sound("The limit's hash slot moves for 7 s", Trouble::SlotMoves),
        sound("A process is frozen for 6 s", Trouble::FrozenProcess),
        sound("A process is killed", Trouble::KilledProcess),
        sound("Redis restarts", Trouble::Restart),
        with("Redis is frozen for 6 s; 4 cores", 4, Some(Trouble::FrozenRedis)),
    ]
}

impl Case {
    /// The same for every contender.
    pub fn requests(&self) -> Vec<Request> {
        let mut rng = fastrand::Rng::with_seed(1);
        let shares = running_totals(self.routes.iter().map(|route| route.share));
        let popularity = |route: &Route| {
            running_totals((1..=route.keys).map(|rank| (rank as f64).powf(-route.zipf)))
        };
        let popularities: Vec<_> = self.routes.iter().map(popularity).collect();
        let steady = self.per_second * self.length.as_secs() as usize;
        let mut plan = Vec::new();
        for number in 0..steady {
            let at = self.length.mul_f64(number as f64 / steady as f64);
            plan.push((at, pick(&shares, &mut rng)));
        }
        for (index, route) in self.routes.iter().enumerate() {
            plan.extend(std::iter::repeat_n((secs(3), index), route.burst));
        }
        plan.sort_unstable();
        let request = |(number, (at, index)): (usize, (Duration, usize))| {
            let route = self.routes[index];
            let path = if route.keys == 0 {
                format!("/{}/q?facet={number}", route.name)
            } else {
                format!("/{}/{}", route.name, pick(&popularities[index], &mut rng))
            };
            Request { route, path, at }
        };
        plan.into_iter().enumerate().map(request).collect()
    }

    pub fn route_of(&self, path: &str) -> Route {
        *self.routes.iter().find(|route| path[1..].starts_with(route.name)).unwrap()
    }

    pub fn cost(&self, route: Route) -> Duration {
        let cost = match route.cost {
            Cost::Fixed(cost) => cost,
            Cost::HalfAndHalf(quick, slow) => fastrand::choice([quick, slow]).unwrap(),
            Cost::Between(least, most) => {
                least.mul_f64(most.div_duration_f64(least).powf(fastrand::f64()))
            }
        };
        let normal = (0..12).map(|_| fastrand::f64()).sum::<f64>() - 6.0;
        cost.mul_f64((self.noise * normal - self.noise * self.noise / 2.0).exp())
    }
}

fn running_totals(weights: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut total = 0.0;
    let add = |weight| {
        total += weight;
        total
    };
    weights.map(add).collect()
}

fn pick(totals: &[f64], rng: &mut fastrand::Rng) -> usize {
    let point = rng.f64() * totals[totals.len() - 1];
    totals.partition_point(|total| *total < point)
}
