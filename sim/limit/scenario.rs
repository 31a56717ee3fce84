//! The model's databases and traffic.

use std::ops::Range;
use std::time::Duration;

use crate::limit::order::Kind;

const UNBOUNDED: usize = 1 << 30;

pub(crate) const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub(crate) const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// What a query does, and for how long on an idle database.
#[derive(Clone, Copy)]
pub(crate) enum Cost {
    Work(Duration),
    /// It needs no core.
    Wait(Duration),
    Fail(Duration),
}

#[derive(Clone, Copy)]
pub(crate) struct Route {
    pub name: &'static str,
    pub kind: Kind,
    pub per_second: f64,
    /// Zero if each request is for a new URL.
    pub keys: usize,
    pub zipf: f64,
    /// Takes the time, and a number that is uniform in [0, 1).
    pub cost: fn(Duration, f64) -> Cost,
    /// So many requests come at once, after 3 s.
    pub burst: usize,
}

#[derive(Clone)]
pub(crate) struct Scenario {
    pub name: &'static str,
    pub cores: fn(Duration) -> usize,
    /// Queries beyond this many fail at once.
    pub pool: usize,
    pub routes: Vec<Route>,
    pub processes: usize,
    /// The standard deviation of the logarithm of a query's cost.
    pub noise: f64,
    pub length: Duration,
    pub patience: Duration,
    /// The callers who arrive in this time count.
    pub scored: Range<Duration>,
    pub distance: Duration,
    pub store_is_down: Range<Duration>,
}

impl Scenario {
    fn new(name: &'static str, cores: fn(Duration) -> usize, routes: &[Route]) -> Self {
        Self {
            name,
            cores,
            pool: usize::MAX,
            routes: routes.to_vec(),
            processes: 4,
            noise: 0.0,
            length: secs(20),
            patience: secs(2),
            scored: Duration::ZERO..Duration::MAX,
            distance: ms(2),
            store_is_down: Duration::ZERO..Duration::ZERO,
        }
    }

    /// Each request's time, route and key.
    pub(super) fn arrivals(&self, seed: u64) -> Vec<(Duration, usize, usize)> {
        let mut rng = fastrand::Rng::with_seed(!seed);
        let mut all = Vec::new();
        for (index, route) in self.routes.iter().enumerate() {
            let mut total = 0.0;
            let mut totals = Vec::new();
            for rank in 1..=route.keys {
                total += (rank as f64).powf(-route.zipf);
                totals.push(total);
            }
            let steady = (route.per_second * self.length.as_secs_f64()) as usize;
            for number in 0..steady + route.burst {
                let at = if number < steady { self.length.mul_f64(rng.f64()) } else { secs(3) };
                let point = rng.f64() * total;
                let popular = totals.partition_point(|total| *total < point);
                all.push((at, index, if route.keys == 0 { number } else { popular }));
            }
        }
        all.sort_unstable();
        all
    }

    pub(super) fn cost(&self, route: usize, now: Duration, rng: &mut fastrand::Rng) -> Cost {
        let normal = (0..12).map(|_| rng.f64()).sum::<f64>() - 6.0;
        let factor = (self.noise * normal - self.noise * self.noise / 2.0).exp();
        match (self.routes[route].cost)(now, rng.f64()) {
            Cost::Work(time) => Cost::Work(time.mul_f64(factor)),
            other => other,
        }
    }
}

fn cold(per_second: f64, cost: fn(Duration, f64) -> Cost) -> Route {
    Route { name: "page", kind: Kind::Page, per_second, keys: 0, zipf: 0.0, cost, burst: 0 }
}

fn pages(per_second: f64, cost: fn(Duration, f64) -> Cost) -> Route {
    Route { keys: 5000, zipf: 0.9, ..cold(per_second, cost) }
}

fn signed_in(per_second: f64, cost: fn(Duration, f64) -> Cost) -> Route {
    Route { name: "account", kind: Kind::Uncached, ..cold(per_second, cost) }
}

/// Splits a route's traffic over so many.
fn many_routes(count: usize, all: Route) -> Vec<Route> {
    let per_second = all.per_second / count as f64;
    (0..count).map(|number| Route { name: number.to_string().leak(), per_second, ..all }).collect()
}

fn takes<const MILLIS: u64>(_: Duration, _: f64) -> Cost {
    Cost::Work(ms(MILLIS))
}

fn two_speeds<const QUICK: u64, const SLOW: u64>(_: Duration, draw: f64) -> Cost {
    Cost::Work(ms(if draw < 0.5 { QUICK } else { SLOW }))
}

/// More work than the database can do.
pub(crate) fn overloads() -> Vec<Scenario> {
    let new = Scenario::new;
    let few_pages = Route { keys: 2000, ..pages(120.0, takes::<50>) };
    let rush = [few_pages, signed_in(180.0, takes::<50>)];
    let crawl = [
        Route { per_second: 90.0, ..few_pages },
        Route { name: "search", ..cold(210.0, takes::<50>) },
    ];
    let cheap = Route { zipf: 0.7, ..pages(230.0, takes::<15>) };
    let reports = [cheap, Route { name: "report", per_second: 20.0, cost: takes::<900>, ..cheap }];
    let writes = Route { name: "write", kind: Kind::Write, ..cold(9.0, takes::<50>) };
    let health = Route { name: "health", ..signed_in(6.0, |_, _| Cost::Wait(Duration::ZERO)) };
    let files = Route { per_second: 300.0, ..health };
    let hanging = Route { name: "hanging", ..cold(30.0, |_, _| Cost::Wait(Duration::MAX)) };
    let failing = Route { name: "failing", ..cold(50.0, |_, _| Cost::Fail(ms(5))) };
    let small = [pages(300.0, takes::<50>)];
    let rare = [cold(250.0, takes::<100>)];
    let some_fail = |_, draw| if draw < 0.1 { Cost::Fail(ms(50)) } else { Cost::Work(ms(50)) };
    vec![
        new("many routes", |_| 4, &many_routes(16, cold(320.0, takes::<50>))),
        new("many more routes", |_| 4, &many_routes(50, cold(320.0, takes::<50>))),
        new("many slow routes", |_| 32, &many_routes(16, signed_in(200.0, two_speeds::<100, 500>))),
        new("small", |_| 4, &small),
        new("crawler", |_| 4, &crawl),
        new("reports", |_| 8, &reports),
        new("large", |_| 96, &[pages(300.0, takes::<600>)]),
        new("shrinks", |now| if now < secs(10) { 32 } else { 4 }, &rare),
        new("grows", |now| if now < secs(10) { 4 } else { 32 }, &rare),
        Scenario { processes: 12, ..new("crawler on 12", |_| 4, &crawl) },
        Scenario { processes: 32, ..new("small on 32", |_| 4, &small) },
        Scenario {
            processes: 1,
            distance: ms(20),
            ..new("distant store", |_| 4, &[cold(200.0, takes::<50>)])
        },
        Scenario {
            store_is_down: secs(8)..secs(14),
            ..new("store down", |_| 4, &[cold(200.0, takes::<50>)])
        },
        new("signed in", |_| 4, &rush),
        new("writes and checks", |_| 4, &[rush[0], rush[1], writes, health]),
        new("beside files", |_| 4, &[small[0], files]),
        new("one core", |_| 1, &[pages(150.0, takes::<30>)]),
        new("two speeds, small", |_| 4, &[pages(300.0, two_speeds::<5, 95>)]),
        Scenario {
            patience: secs(5),
            length: secs(30),
            ..new("slow queries", |_| 4, &[Route { keys: 300, ..pages(40.0, takes::<700>) }])
        },
        Scenario { pool: 10, ..new("full pool", |_| UNBOUNDED, &[cold(400.0, takes::<50>)]) },
        new("a route hangs, small", |_| 4, &[small[0], hanging]),
        new("a route fails", |_| 4, &[small[0], failing]),
        new("a tenth fail", |_| 4, &[pages(300.0, some_fail)]),
    ]
}

/// The database has room for all the work.
pub(crate) fn sound_origins() -> Vec<Scenario> {
    let new = |name, routes: &[Route]| Scenario::new(name, |_| UNBOUNDED, routes);
    let patient = |name, cost| Scenario { patience: secs(5), ..new(name, &[cold(100.0, cost)]) };
    let after_outage = |name, cost| Scenario {
        patience: secs(3),
        scored: secs(12)..secs(17),
        ..new(name, &[cold(100.0, cost)])
    };
    fn outage<const MILLIS: u64>(now: Duration, during: Cost) -> Cost {
        if (secs(5)..secs(11)).contains(&now) { during } else { Cost::Work(ms(MILLIS)) }
    }
    let slow = [cold(120.0, takes::<800>), signed_in(80.0, takes::<800>)];
    let polls = Route { burst: 300, ..signed_in(0.0, |_, _| Cost::Wait(secs(8))) };
    let hanging = Route { name: "hanging", ..cold(30.0, |_, _| Cost::Wait(Duration::MAX)) };
    let some_fail = |_, draw| if draw < 0.1 { Cost::Fail(ms(500)) } else { Cost::Work(ms(500)) };
    let mut beside_files = many_routes(6, signed_in(2400.0, |_, _| Cost::Wait(Duration::ZERO)));
    beside_files.push(cold(60.0, takes::<500>));
    vec![
        Scenario { processes: 1, length: secs(10), ..new("beside many files", &beside_files) },
        new("many sound routes", &many_routes(40, cold(200.0, two_speeds::<5, 300>))),
        patient("two speeds", two_speeds::<2, 1000>),
        patient("spread", |_, draw| Cost::Work(ms(2).mul_f64(1000_f64.powf(draw)))),
        patient("few slow", |_, draw| Cost::Work(ms(if draw < 0.9 { 5 } else { 1000 }))),
        Scenario { length: secs(30), ..new("slow", &slow) },
        new(
            "slower",
            &[cold(200.0, |now, _| Cost::Work(ms(if now < secs(5) { 50 } else { 500 })))],
        ),
        after_outage("never answered", |now, _| outage::<50>(now, Cost::Wait(Duration::MAX))),
        after_outage("answered late", |now, _| {
            outage::<50>(now, Cost::Wait(secs(11).saturating_sub(now)))
        }),
        after_outage("slow 504s", |now, _| outage::<50>(now, Cost::Fail(secs(2)))),
        after_outage("never answered, slow", |now, _| {
            outage::<500>(now, Cost::Wait(Duration::MAX))
        }),
        after_outage("slow 504s, slow", |now, _| outage::<500>(now, Cost::Fail(secs(2)))),
        Scenario { patience: secs(11), ..new("long polls", &[cold(50.0, takes::<20>), polls]) },
        new("a route hangs", &[cold(100.0, takes::<50>), hanging]),
        new("a tenth fail, sound", &[cold(100.0, some_fail)]),
        Scenario {
            store_is_down: secs(8)..secs(15),
            distance: ms(20),
            ..new("store down, sound", &[cold(200.0, takes::<100>)])
        },
    ]
}
