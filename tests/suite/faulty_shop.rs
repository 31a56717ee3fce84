//! A copy of the shop example with planted faults, which `verify_hits` and `shadow` must report.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, put};
use axum::{Json, Router};
use parking_lot::Mutex;
use tower_stampede::{Cache, CacheBuilder};

use crate::support::*;

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    WriteForgetsTag,
    PageDependsOnUserAgent,
    KeyLacksUser,
}

#[derive(Clone)]
struct Shop {
    fault: Option<Fault>,
    /// Each product's cents.
    database: Arc<Mutex<BTreeMap<i64, i64>>>,
    cache: Cache,
    /// A write passes it between its commit and its invalidation.
    committed: Gate,
}

impl Shop {
    fn new(fault: Option<Fault>, cache: &Cache) -> Self {
        let database = Arc::new(Mutex::new((1..=4).map(|id| (id, 990_000 + id)).collect()));
        Self { fault, database, cache: cache.clone(), committed: Gate::default() }
    }

    /// The routes that a layer or a proxy caches. Tags are in headers, so that they reach a proxy.
    fn pages(&self) -> Router {
        Router::new()
            .route("/bestsellers", get(bestsellers))
            .route("/products/{id}", get(product))
            .route("/products/{id}/price", put(set_price))
            .with_state(self.clone())
    }

    fn serve(&self) -> Server {
        let accounts = Router::new().route("/basket/{user}", get(basket)).with_state(self.clone());
        Server::start(self.pages().layer(Site::layer(&self.cache)).merge(accounts))
    }
}

fn tag(id: &i64) -> String {
    format!("\"product:{id}\"")
}

async fn bestsellers(State(shop): State<Shop>) -> Response {
    let products = shop.database.lock().clone();
    let tags: Vec<_> = products.keys().map(tag).collect();
    ([("cache-groups", tags.join(", "))], Json(products)).into_response()
}

async fn product(State(shop): State<Shop>, Path(id): Path<i64>, request: Request) -> Response {
    let Some(cents) = shop.database.lock().get(&id).copied() else {
        return StatusCode::NOT_FOUND.into_response();
    };
    let mut page = format!("{cents} cents");
    if shop.fault == Some(Fault::PageDependsOnUserAgent) {
        page += &format!(" for {}", header_of(&request.into_parts().0, "user-agent"));
    }
    ([("cache-groups", tag(&id))], page).into_response()
}

async fn set_price(State(shop): State<Shop>, Path(id): Path<i64>, cents: String) -> Response {
    shop.database.lock().insert(id, cents.parse().unwrap());
    shop.committed.pass().await;
    let mut headers = HeaderMap::new();
    if shop.fault != Some(Fault::WriteForgetsTag) {
        headers.insert("cache-group-invalidation", tag(&id).parse().unwrap());
    }
    (StatusCode::NO_CONTENT, headers).into_response()
}

async fn basket(State(shop): State<Shop>, Path(user): Path<String>) -> String {
    let key = match shop.fault {
        Some(Fault::KeyLacksUser) => "basket:".to_owned(),
        _ => format!("basket:{user}"),
    };
    let load = async move || Ok::<_, ()>(format!("the basket of {user}"));
    shop.cache.get_or_compute(&key, LASTING, load).await.unwrap()
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    VerifyHits,
    Shadow,
}

impl Mode {
    fn apply(self, cache: CacheBuilder) -> CacheBuilder {
        match self {
            Self::VerifyHits => cache.verify_hits(0.2),
            Self::Shadow => cache.shadow(true),
        }
    }
}

/// A shop in this process, whose log is read.
struct Trial {
    mode: Mode,
    cache: Cache,
    client: Client,
    log: Log,
    _server: Server,
    _world: World,
}

impl Trial {
    async fn new(fault: Fault, mode: Mode) -> Self {
        let world = World::new(true, Default::default()).await;
        let cache = world.cache_with(|cache| mode.apply(cache));
        let server = Shop::new(Some(fault), &cache).serve();
        let client = server.client(Default::default());
        Self { mode, cache, client, log: Log::capture(), _server: server, _world: world }
    }

    fn count(&self, result: &str) -> u64 {
        self.cache.stats().verified_hits.get(result).copied().unwrap_or(0)
    }

    /// Asks until a hit has this result, and returns the warning. `ask` also returns the right answer.
    async fn warning(&self, result: &str, mut ask: impl FnMut() -> (Ask, String)) -> String {
        until(&format!("a hit is {result}"), async || {
            let (ask, right) = ask();
            let reply = ask.await;
            assert!(self.mode != Mode::Shadow || reply.text() == right, "{reply:?}");
            self.count(result) > 0
        })
        .await;
        let mut warnings = self.log.lines_with("WARN");
        warnings.retain(|line| line.contains(result));
        assert_eq!(warnings.len(), 1, "{warnings:#?}");
        for content in ["cents", "basket of", "phone", "alice", "/products/1"] {
            assert_eq!(self.log.lines_with(content), [""; 0]);
        }
        warnings.remove(0)
    }
}

#[track_caller]
fn assert_has(line: &str, fields: &[&str]) {
    assert!(fields.iter().all(|field| line.contains(field)), "{line}");
}

async fn a_write_that_forgets_a_tag_is_reported_and_healed(mode: Mode) {
    let trial = Trial::new(Fault::WriteForgetsTag, mode).await;
    let page = || trial.client.get("/products/1");
    page().await;
    trial.client.get("/products/1/price").method("PUT").body("5").await;
    let warning = trial.warning("outdated", || (page(), "5 cents".into())).await;
    assert_has(&warning, &["route=\"/products/{id}\"", "age=", "tags=[\"product:1\"]", "body"]);
    assert_eq!(page().await.text(), "5 cents");
    assert_eq!((trial.count("outdated"), trial.count("unstable")), (1, 0));
}

async fn a_page_that_depends_on_the_user_agent_is_reported(mode: Mode) {
    let trial = Trial::new(Fault::PageDependsOnUserAgent, mode).await;
    let visit = |agent: &str| {
        let ask = trial.client.get("/products/1").header("user-agent", agent);
        (ask, format!("990001 cents for {agent}"))
    };
    visit("desktop").0.await;
    let warning = trial.warning("outdated", || visit("phone")).await;
    assert_has(&warning, &["route=\"/products/{id}\"", "body"]);

    let mut models = 0..;
    let another_visitor = || visit(&format!("phone {}", models.next().unwrap()));
    let warning = trial.warning("unstable", another_visitor).await;
    assert_has(&warning, &["route=\"/products/{id}\"", "body"]);
}

async fn a_value_whose_key_lacks_the_user_is_reported(mode: Mode) {
    let trial = Trial::new(Fault::KeyLacksUser, mode).await;
    let visit = |user: &str| {
        (trial.client.get(&format!("/basket/{user}")), format!("the basket of {user}"))
    };
    visit("bob").0.await;
    let warning = trial.warning("outdated", || visit("alice")).await;
    assert_has(&warning, &["route=\"basket\""]);

    let mut numbers = 0..;
    let another_user = || visit(&format!("alice{}", numbers.next().unwrap()));
    assert_has(&trial.warning("unstable", another_user).await, &["route=\"basket\""]);
}

/// Each write is held after its commit while all processes read, so each has runs that differ from
/// their entries. Reads go on for long enough that those could get a second run.
async fn the_sound_shop_gives_no_report_with_writes_on_four_processes(mode: Mode) {
    let redis = Redis::start().await;
    let shop = Shop::new(None, &Cache::new(&redis.store(), "unused").unwrap());
    let upstream = Server::start(shop.pages());
    let flag = if mode == Mode::Shadow { "--shadow" } else { "--verify-hits 1" };
    let flags = format!("--redis {} --redis-timeout 10s --ttl 1h {flag}", redis.url());
    let proxies = (0..4).map(|_| Proxy::start(&upstream, &flags));
    let proxies = futures_util::future::join_all(proxies).await;
    let read_all = async |id| {
        for (index, proxy) in proxies.iter().enumerate() {
            for path in ["/bestsellers".to_owned(), format!("/products/{id}")] {
                assert_eq!(proxy.client.get(&path).in_chrome(index).await.status, 200);
            }
        }
    };
    for round in 0..8 {
        let id = 1 + round % 4;
        read_all(id).await;
        shop.committed.close();
        let write = proxies[round % 4].client.get(&format!("/products/{id}/price"));
        let write = write.method("PUT").body(round.to_string()).spawn();
        shop.committed.reached(round + 1).await;
        read_all(id).await;
        shop.committed.open();
        assert_eq!(write.await.unwrap().status, 204);
        read_all(id).await;
    }
    for _ in 0..2 {
        outlast(secs(1)).await;
        for id in 1..=4 {
            read_all(id).await;
        }
    }
    for proxy in &proxies {
        let checks = async || proxy.metric("stampede_verified_hits_total").await;
        until("hits are checked", async || checks().await > 0).await;
        let metrics = proxy.metrics().await;
        let mut results =
            metrics.lines().filter(|it| it.starts_with("stampede_verified_hits_total"));
        assert!(results.all(|line| line.contains("\"same\"") || line.ends_with(" 0")), "{metrics}");
        let output = proxy.process.output();
        assert!(!output.contains("outdated") && !output.contains("unstable"), "{output}");
    }
}

macro_rules! in_both_modes {
    ($($case:ident),+ $(,)?) => {$(
        mod $case {
            #[tokio::test]
            async fn under_verify_hits() {
                super::$case(super::Mode::VerifyHits).await;
            }

            #[tokio::test]
            async fn under_shadow() {
                super::$case(super::Mode::Shadow).await;
            }
        }
    )+};
}

in_both_modes!(
    a_write_that_forgets_a_tag_is_reported_and_healed,
    a_page_that_depends_on_the_user_agent_is_reported,
    a_value_whose_key_lacks_the_user_is_reported,
    the_sound_shop_gives_no_report_with_writes_on_four_processes,
);
