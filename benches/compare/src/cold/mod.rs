//! Thousands of cold keys in front of a model of a database. Requests arrive at a fixed rate, whatever
//! the answers. The figure is the share that got a 200 in time: of all requests, and of the pages.

mod cases;
mod database;
mod ideal;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use futures_util::future::{BoxFuture, FutureExt, join, join_all};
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

#[derive(Clone, Copy)]
struct Score {
    all: f64,
    pages: f64,
}

/// The adaptive limit beside the ideal. Cases run side by side, since they mostly wait.
pub async fn run() {
    heading(&["Case", "Ideal", "auto", "Of the ideal"]);
    for cases in [cases::main_cases(), cases::other_cases()] {
        let pair =
            |case| join(ideal(case), fleet(case, Kind::Proxy, "--max-recomputes auto".into()));
        for (case, (ideal, auto)) in cases.iter().zip(join_all(cases.iter().map(pair)).await) {
            let ratio = format!("{:.2} / {:.2}", auto.all / ideal.all, auto.pages / ideal.pages);
            row(case.label, [ideal.to_string(), auto.to_string(), ratio]);
        }
    }
}

/// What there is without the adaptive limit. Each cap is the database's number of cores.
pub async fn peers() {
    let cases = cases::main_cases();
    let column = async |kind, flags: fn(&Case) -> String| {
        join_all(cases.iter().map(|case| fleet(case, kind, flags(case)))).await
    };
    let connections =
        |case: &Case| format!("--connections {}", case.cores.div_ceil(case.processes));
    let columns = [
        column(Kind::Proxy, |_| String::new()).await,
        column(Kind::Proxy, |case| format!("--max-recomputes {}", case.cores)).await,
        column(Kind::Proxy, |_| "--max-recomputes 32".into()).await,
        column(Kind::Nginx, connections).await,
        column(Kind::Varnish, connections).await,
    ];
    heading(&["Case", "Defaults", "The right cap", "A cap of 32", "nginx", "varnish"]);
    for (index, case) in cases.iter().enumerate() {
        row(case.label, columns.iter().map(|column| column[index]));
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
    for (index, request) in requests.iter().enumerate() {
        sleep_until(began + case.length.mul_f64(index as f64 / requests.len() as f64)).await;
        if index == requests.len() / 2 {
            database.set_cores(case.later_cores);
        }
        answers.push(tokio::spawn(timeout(PATIENCE, ask(request))));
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
