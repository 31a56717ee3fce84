//! The databases and the traffic.

use std::time::Duration;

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
}

#[derive(Clone, Copy)]
pub struct Route {
    /// The first segment of its paths.
    pub name: &'static str,
    pub share: f64,
    /// Zero if each request is for a new URL.
    pub keys: usize,
    pub zipf: f64,
    pub cost: Duration,
}

/// Requests of this route have a cookie, so they go around the cache. They are not scored.
pub const BYPASS: &str = "account";
pub const PAGE: &str = "page";

pub struct Request {
    pub route: &'static str,
    pub path: String,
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
    }
}

fn pages(cost: Duration) -> Route {
    Route { name: PAGE, share: 1.0, keys: 5000, zipf: 0.9, cost }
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
    [page, Route { name: "report", share: 0.08, cost: ms(900), ..page }]
}

pub fn main_cases() -> Vec<Case> {
    vec![
        case("A small database", 4, 300, &[pages(ms(50))]),
        case("A crawler", 4, 300, &crawl()),
        case("Cheap pages beside reports", 8, 250, &pages_and_reports()),
        case("A large database", 96, 300, &[pages(ms(600))]),
        Case {
            length: secs(30),
            ..case("Slow but never overloaded", 10_000, 200, &[rare_pages(ms(800))])
        },
    ]
}

pub fn other_cases() -> Vec<Case> {
    let page = Route { share: 0.8, ..pages(ms(50)) };
    let beside_bypasses = [page, Route { name: BYPASS, share: 0.2, keys: 0, ..page }];
    vec![
        Case { later_cores: 4, ..case("32 cores, then 4", 32, 250, &[rare_pages(ms(100))]) },
        Case { later_cores: 32, ..case("4 cores, then 32", 4, 250, &[rare_pages(ms(100))]) },
        Case { noise: 0.5, ..case("Noisy pages and reports", 8, 250, &pages_and_reports()) },
        Case { processes: 12, ..case("A crawler on 12 processes", 4, 300, &crawl()) },
        case("Bypasses take half of 6 cores", 6, 300, &beside_bypasses),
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
        let request = |number| {
            let index = pick(&shares, &mut rng);
            let Route { name, keys, .. } = self.routes[index];
            let path = if keys == 0 {
                format!("/{name}/q?facet={number}")
            } else {
                format!("/{name}/{}", pick(&popularities[index], &mut rng))
            };
            Request { route: name, path }
        };
        (0..self.per_second * self.length.as_secs() as usize).map(request).collect()
    }

    pub fn cost(&self, path: &str) -> Duration {
        let route = self.routes.iter().find(|route| path[1..].starts_with(route.name)).unwrap();
        let normal = (0..12).map(|_| fastrand::f64()).sum::<f64>() - 6.0;
        route.cost.mul_f64((self.noise * normal - self.noise * self.noise / 2.0).exp())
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
