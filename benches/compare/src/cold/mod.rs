//! Thousands of cold keys in front of a model of a database. Requests arrive at a fixed rate, whatever
//! the answers. The figure is the share that got a 200 in time: of all requests, and of the pages.

mod cases;
mod database;
mod ideal;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use futures_util::future::{BoxFuture, FutureExt, join, join_all};
use futures_util::{StreamExt, stream};
use http::Uri;
use tokio::time::{Instant, sleep_until, timeout};

use self::cases::{BYPASS, Case, PAGE, Request};
use self::database::Database;
use self::ideal::Ideal;
use crate::contender::{Group, Kind};
use crate::support::secs;
use crate::traffic::fetch;
use crate::{heading, row};

/// How long a client waits.
const PATIENCE: Duration = secs(2);

/// How many fleets are measured at once. More would overload a machine with two cores.
const SIDE_BY_SIDE: usize = 2;

#[derive(Clone, Copy)]
struct Score {
    all: f64,
    pages: f64,
}

/// The adaptive limit beside the ideal.
pub async fn run() {
    heading(&["Case", "Ideal", "auto", "Of the ideal"]);
    let cases = [cases::main_cases(), cases::other_cases()].concat();
    let flags = || "--max-recomputes auto".to_owned();
    let measure = |case| {
        join(ideal(case), fleet(case, Kind::Proxy, flags())).map(move |scores| (case, scores))
    };
    let mut results = stream::iter(&cases).map(measure).buffered(SIDE_BY_SIDE);
    while let Some((case, (ideal, auto))) = results.next().await {
        let ratio = format!("{:.2} / {:.2}", auto.all / ideal.all, auto.pages / ideal.pages);
        row(case.label, [ideal.to_string(), auto.to_string(), ratio]);
    }
}

/// What there is without the adaptive limit. Each cap is the database's number of cores.
pub async fn peers() {
    heading(&["Case", "Defaults", "The right cap", "nginx", "varnish"]);
    for case in cases::main_cases() {
        let connections = format!("--connections {}", case.cores.div_ceil(case.processes));
        let contenders = [
            (Kind::Proxy, String::new()),
            (Kind::Proxy, format!("--max-recomputes {}", case.cores)),
            (Kind::Nginx, connections.clone()),
            (Kind::Varnish, connections),
        ];
        let runs = stream::iter(contenders).map(|(kind, flags)| fleet(&case, kind, flags));
        row(case.label, runs.buffered(SIDE_BY_SIDE).collect::<Vec<_>>().await);
    }
}

async fn ideal(case: &Case) -> Score {
    let database = Database::start(case.cores);
    let cache = Ideal::new(database.clone());
    let ask = |request: &Request| {
        let (cache, database) = (cache.clone(), database.clone());
        let route = request.route;
        let path = request.path.clone();
        let cost = case.cost(&path);
        let answer = async move {
            if route == BYPASS {
                database.query(cost).await
            } else {
                cache.get(route, &path, cost).await
            }
            true
        };
        answer.boxed()
    };
    score(case, &database, ask).await
}

async fn fleet(case: &Case, kind: Kind, flags: String) -> Score {
    let database = Database::start(case.cores);
    let page = {
        let (case, database) = (Arc::new(case.clone()), database.clone());
        async move |uri: Uri| {
            database.query(case.cost(uri.path())).await;
            ([("cache-control", "max-age=600")], "page")
        }
    };
    let group = Group::start(kind, case.processes, Router::new().fallback(page), &flags).await;
    let ask = |request: &Request| {
        let mut ask = group.client(fastrand::usize(..)).get(&request.path);
        if request.route == BYPASS {
            ask = ask.header("cookie", "session=1");
        }
        fetch(ask).map(|answer| answer.is_some()).boxed()
    };
    score(case, &database, ask).await
}

/// `ask` says whether the request got a 200.
async fn score(
    case: &Case,
    database: &Database,
    ask: impl Fn(&Request) -> BoxFuture<'static, bool>,
) -> Score {
    let requests = case.requests();
    let began = Instant::now();
    let mut answers = Vec::new();
    let mut longest_lag = Duration::ZERO;
    for (index, request) in requests.iter().enumerate() {
        let due = began + case.length.mul_f64(index as f64 / requests.len() as f64);
        sleep_until(due).await;
        longest_lag = longest_lag.max(due.elapsed());
        if index == requests.len() / 2 {
            database.set_cores(case.later_cores);
        }
        answers.push(tokio::spawn(timeout(PATIENCE, ask(request))));
    }
    if longest_lag > PATIENCE / 10 {
        eprintln!(
            "  {}: the machine is too busy, and sent a request {longest_lag:.1?} late",
            case.label
        );
    }
    let answers = join_all(answers).await;
    let share = |is_counted: fn(&str) -> bool| {
        let counted =
            requests.iter().zip(&answers).filter(|(request, _)| is_counted(request.route));
        let served = counted.clone().filter(|(_, answer)| matches!(answer, Ok(Ok(true))));
        served.count() as f64 / counted.count() as f64
    };
    Score { all: share(|route| route != BYPASS), pages: share(|route| route == PAGE) }
}

impl std::fmt::Display for Score {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:.0}% / {:.0}%", 100.0 * self.all, 100.0 * self.pages)
    }
}
