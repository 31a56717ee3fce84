//! Sends a case's requests on time, and says what came of them.

use std::time::Duration;

use futures_util::future::{BoxFuture, join_all};
use tokio::time::{Instant, sleep_until, timeout};

use super::cases::{Access, Case, PAGE, Request, Route};
use super::database::Database;
use crate::support::{ms, secs};

/// The requests that count, each with its time if it got a 200 soon enough.
pub struct Score(Vec<(Request, Option<Duration>)>);

/// `ask` says whether the request got a 200.
pub async fn score(
    case: &Case,
    database: &Database,
    began: Instant,
    ask: impl Fn(&Request) -> BoxFuture<'static, bool>,
) -> Score {
    let requests = case.requests();
    let mut answers = Vec::new();
    let mut longest_lag = Duration::ZERO;
    for (index, request) in requests.iter().enumerate() {
        let due = began + request.at;
        sleep_until(due).await;
        longest_lag = longest_lag.max(due.elapsed());
        if index == requests.len() / 2 {
            database.set_cores(case.later_cores);
        }
        let answer = timeout(case.patience, ask(request));
        answers
            .push(tokio::spawn(async move { (answer.await == Ok(true)).then(|| due.elapsed()) }));
    }
    if longest_lag > ms(200) {
        let label = case.label;
        eprintln!("  {label}: the machine is too busy, and sent a request {longest_lag:.1?} late");
    }
    let times = join_all(answers).await.into_iter().map(Result::unwrap);
    let all = requests.into_iter().zip(times);
    Score(all.filter(|(request, _)| case.scored.contains(&request.at)).collect())
}

fn is_page(route: Route) -> bool {
    route.name == PAGE && route.access == Access::Public
}

impl Score {
    fn share(&self, is_counted: impl Fn(&Request) -> bool) -> f64 {
        let counted = self.0.iter().filter(|(request, _)| is_counted(request));
        counted.clone().filter(|(_, time)| time.is_some()).count() as f64 / counted.count() as f64
    }

    pub fn all(&self) -> f64 {
        self.share(|_| true)
    }

    pub fn pages(&self) -> f64 {
        self.share(|request| is_page(request.route))
    }

    pub fn of_route(&self, name: &str) -> f64 {
        self.share(|request| request.route.name == name)
    }

    pub fn p99_of_pages(&self) -> Duration {
        let pages = self.0.iter().filter(|(request, _)| is_page(request.route));
        let mut times: Vec<_> = pages.filter_map(|(_, time)| *time).collect();
        times.sort_unstable();
        times.get(times.len() * 99 / 100).copied().unwrap_or_default()
    }

    /// The lowest share of the requests of any 2 s.
    pub fn worst(&self, case: &Case) -> f64 {
        let windows = (2..=case.length.as_secs()).map(|end| secs(end - 2)..secs(end));
        let shares = windows.map(|window| self.share(|request| window.contains(&request.at)));
        shares.fold(1.0, f64::min)
    }
}

impl std::fmt::Display for Score {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:.0}% / {:.0}%", 100.0 * self.all(), 100.0 * self.pages())
    }
}
