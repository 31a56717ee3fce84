//! Thousands of cold keys in front of a model of a database. Requests arrive at a fixed rate, whatever
//! the answers. The figure is the share that got a 200 in time: of all requests, and of the pages.

mod cases;
mod database;
mod ideal;
mod score;
mod trouble;

use std::sync::{Arc, OnceLock};

use axum::Router;
use axum::response::{IntoResponse, Response};
use futures_util::future::{FutureExt, OptionFuture, join, join_all};
use futures_util::{StreamExt, stream};
use http::{StatusCode, Uri};
use http_body_util::BodyExt;
use tokio::time::{Instant, sleep, sleep_until};

use self::cases::{Access, Case, Request};
use self::database::Database;
use self::ideal::Ideal;
use self::score::{Score, score};
use self::trouble::{Stores, Trouble};
use crate::contender::{Contender, Kind};
use crate::support::{Ask, Client, Server, secs};
use crate::traffic::fetch;
use crate::{heading, row};

/// How many fleets are measured at once. More would overload a machine with two cores.
const SIDE_BY_SIDE: usize = 2;

const DOWNLOAD_BYTES_PER_SECOND: f64 = 2e6;
static FILE: [u8; 24 << 20] = [0; 24 << 20];

/// The adaptive limit beside the ideal.
pub async fn run() {
    beside_the_ideal([cases::main_cases(), cases::other_cases()].concat()).await;
}

pub async fn rushes() {
    beside_the_ideal(cases::rushes()).await;
}

async fn beside_the_ideal(cases: Vec<Case>) {
    heading(&["Case", "Ideal", "auto", "Of the ideal", "Each route"]);
    let measure = async |case| (case, join(ideal(case), adaptive(case)).await);
    let mut results = stream::iter(&cases).map(measure).buffered(SIDE_BY_SIDE);
    while let Some((case, (ideal, auto))) = results.next().await {
        let ratio =
            format!("{:.2} / {:.2}", auto.all() / ideal.all(), auto.pages() / ideal.pages());
        row(case.label, [ideal.to_string(), auto.to_string(), ratio, each_route(case, &auto)]);
    }
}

/// With no limit, every request of these cases would be served.
pub async fn sound_origins() {
    heading(&["Case", "Served", "The pages' p99", "Each route"]);
    let cases = cases::sound_origins();
    let measure = async |case| (case, adaptive(case).await);
    let mut results = stream::iter(&cases).map(measure).buffered(SIDE_BY_SIDE);
    while let Some((case, auto)) = results.next().await {
        let p99 = format!("{:.0?}", auto.p99_of_pages());
        row(case.label, [percent(auto.all()), p99, each_route(case, &auto)]);
    }
}

/// The figures are shares of what the origin can give.
pub async fn faults() {
    heading(&["Case", "Served", "In the worst 2 s"]);
    let cases = cases::faults();
    let measure = async |case| (case, adaptive(case).await);
    let mut results = stream::iter(&cases).map(measure).buffered(SIDE_BY_SIDE);
    while let Some((case, auto)) = results.next().await {
        let capacity = case.cores as f64 / case.cost(case.routes[0]).as_secs_f64();
        let possible = (capacity / case.per_second as f64).min(1.0);
        row(case.label, [auto.all(), auto.worst(case)].map(|share| percent(share / possible)));
    }
}

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

fn each_route(case: &Case, score: &Score) -> String {
    let shares =
        case.routes.iter().map(|it| format!("{} {}", it.name, percent(score.of_route(it.name))));
    shares.collect::<Vec<_>>().join(", ")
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
        let cache = cache.clone();
        let lane = (request.route.name, request.route.access == Access::Public);
        let path = request.path.clone();
        let cost = case.cost(request.route);
        async move { cache.get(lane, &path, cost).await }.map(|()| true).boxed()
    };
    score(case, &database, Instant::now(), ask).await
}

async fn adaptive(case: &Case) -> Score {
    fleet(case, Kind::Proxy, "--max-recomputes auto".to_owned()).await
}

async fn fleet(case: &Case, kind: Kind, flags: String) -> Score {
    let database = Database::start(case.cores);
    let start = Arc::new(OnceLock::new());
    let page = {
        let (case, database, start) = (Arc::new(case.clone()), database.clone(), start.clone());
        async move |uri: Uri| match start.get() {
            Some(began) => answer(&case, &database, *began, uri.path()).await,
            None => "ready".into_response(),
        }
    };
    let origin = Server::start(Router::new().fallback(page));
    let mut stores = Stores::start(case.distance, case.trouble).await;
    let url = stores.url();
    let launch = |_| Contender::start(kind, &url, Some(origin.address), "0,1", &flags);
    let mut members = join_all((0..case.processes).map(launch)).await;
    let clients: Vec<_> = members.iter().map(|member| member.client.clone()).collect();
    for client in in_service(case, &clients, secs(0)) {
        client.get("/warm-up").await;
    }

    let began = *start.get_or_init(Instant::now);
    let ask = |request: &Request| {
        let client = fastrand::choice(in_service(case, &clients, request.at)).unwrap();
        let ask = match request.route.access {
            Access::Public => client.get(&request.path),
            Access::SignedIn => client.get(&request.path).header("cookie", "session=1"),
            Access::NoStore => client.get(&format!("/{}", request.route.name)),
            Access::Write => client.get(&request.path).method("POST").body("a comment"),
            Access::Download => return download(client.get(&request.path)).boxed(),
        };
        fetch(ask).map(|answer| answer.is_some()).boxed()
    };
    let trouble = case.trouble.map(|trouble| trouble.make(began, &mut stores, &mut members[0]));
    join(score(case, &database, began, ask), OptionFuture::from(trouble)).await.0
}

/// The processes that a load balancer sends requests to.
fn in_service<'a>(case: &Case, all: &'a [Client], at: std::time::Duration) -> &'a [Client] {
    match case.trouble {
        Some(trouble) if trouble.stops_first_process() && at >= trouble.time().start => &all[1..],
        Some(Trouble::Deploy) => &all[..1],
        _ => all,
    }
}

async fn answer(case: &Case, database: &Database, began: Instant, path: &str) -> Response {
    match case.trouble.filter(|trouble| trouble.time().contains(&began.elapsed())) {
        Some(Trouble::Unanswered(_)) => std::future::pending().await,
        Some(Trouble::SlowErrors) => {
            sleep(secs(2)).await;
            return StatusCode::GATEWAY_TIMEOUT.into_response();
        }
        _ => {}
    }
    let route = case.route_of(path);
    database.query(case.cost(route)).await;
    let control = if route.access == Access::NoStore { "no-store" } else { "max-age=600" };
    let body = if route.access == Access::Download { &FILE[..] } else { b"page" };
    ([("cache-control", control)], body).into_response()
}

async fn download(ask: Ask) -> bool {
    let began = Instant::now();
    let Ok(response) = ask.stream().await else { return false };
    let mut body = response.into_body();
    let mut bytes = 0;
    while let Some(Ok(frame)) = body.frame().await {
        bytes += frame.data_ref().map_or(0, |data| data.len());
        sleep_until(began + secs(1).mul_f64(bytes as f64 / DOWNLOAD_BYTES_PER_SECOND)).await;
    }
    bytes == FILE.len()
}
