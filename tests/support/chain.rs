//! Cached values that are built from each other, with a database row at the bottom.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use axum::{Extension, Router};
use futures_util::future::BoxFuture;
use tower_stampede::{Cache, Computed, Policy, StampedeLayer, Tags};

use super::{Gate, HOUR, Server, secs, soon};

/// A row whose value is the number of writes to it.
#[derive(Clone, Default)]
pub struct Row {
    /// A query passes this after it has read the row.
    pub queries: Gate,
    writes: Arc<AtomicUsize>,
    is_failing: Arc<AtomicBool>,
}

impl Row {
    pub fn write(&self) -> usize {
        self.writes.fetch_add(1, SeqCst) + 1
    }

    pub fn fail(&self) {
        self.is_failing.store(true, SeqCst);
    }

    pub fn recover(&self) {
        self.is_failing.store(false, SeqCst);
    }

    pub async fn query(&self) -> Result<usize, ()> {
        let value = self.writes.load(SeqCst);
        self.queries.pass().await;
        if self.is_failing.load(SeqCst) { Err(()) } else { Ok(value) }
    }
}

/// How the levels of a chain are cached.
#[derive(Clone, Copy, Debug)]
pub enum Via {
    Values,
    Batches,
}

impl Via {
    pub const ALL: [Self; 2] = [Self::Values, Self::Batches];
}

/// The key `level N` has the value of the level below, and `level 0` has the row and the tag `row`.
#[derive(Clone)]
pub struct Chain {
    pub cache: Cache,
    pub row: Row,
    pub via: Via,
    pub policy: Policy,
    /// The tags of the other levels, and of the page.
    pub upper_tags: &'static [&'static str],
    /// Passed by each compute of the other levels, once it has its input.
    pub upper_computes: Gate,
}

impl Chain {
    pub fn new(cache: &Cache, via: Via) -> Self {
        Self {
            cache: cache.clone(),
            row: Row::default(),
            via,
            policy: Policy::fresh_for(secs(300)).stale_while_revalidate(HOUR).stale_if_error(HOUR),
            upper_tags: &[],
            upper_computes: Gate::default(),
        }
    }

    pub fn tagged_throughout(self) -> Self {
        Self { upper_tags: &["row"], ..self }
    }

    /// The same chain in another process.
    pub fn on(&self, cache: &Cache) -> Self {
        Self { cache: cache.clone(), ..self.clone() }
    }

    pub async fn read(&self, level: usize) -> usize {
        soon(self.try_read(level)).await.unwrap()
    }

    pub fn try_read(&self, level: usize) -> BoxFuture<'static, Result<usize, ()>> {
        let chain = self.clone();
        let cache = self.cache.clone();
        let key = format!("level {level}");
        Box::pin(async move {
            match chain.via {
                Via::Values => {
                    cache.get_or_compute_with(&key, move || chain.compute(level)).await.or(Err(()))
                }
                Via::Batches => {
                    let load = move |keys: Vec<String>| {
                        let compute = chain.clone().compute(level);
                        async move { compute.await.map(|value| keys.into_iter().zip([value])) }
                    };
                    let values = cache.get_or_compute_many_with([&key], load).await.or(Err(()))?;
                    Ok(values[&key])
                }
            }
        })
    }

    async fn compute(self, level: usize) -> Result<Computed<usize>, ()> {
        let Some(below) = level.checked_sub(1) else {
            return Ok(Computed::new(self.policy, self.row.query().await?).tag("row"));
        };
        let value = Computed::new(self.policy, self.try_read(below).await?);
        self.upper_computes.pass().await;
        Ok(self.upper_tags.iter().fold(value, |value, tag| value.tag(tag)))
    }

    /// Serves a page that shows that level.
    pub fn serve(&self, level: usize) -> Server {
        let chain = self.clone();
        let handler = async move || {
            let Ok(value) = chain.try_read(level).await else {
                return StatusCode::SERVICE_UNAVAILABLE.into_response();
            };
            chain.upper_computes.pass().await;
            (Extension(Tags::new(chain.upper_tags)), value.to_string()).into_response()
        };
        let layer = StampedeLayer::new(&self.cache, self.policy);
        Server::start(Router::new().fallback(handler).layer(layer))
    }

    /// Serves `level 0`, with a validator that knows nothing of the row.
    pub fn serve_with_constant_etag(&self, policy: Policy, revalidations: &Gate) -> Server {
        let chain = self.clone();
        let revalidations = revalidations.clone();
        let handler = async move |headers: HeaderMap| {
            let etag = [("etag", "\"1\"")];
            if headers.contains_key("if-none-match") {
                revalidations.pass().await;
                return (StatusCode::NOT_MODIFIED, etag).into_response();
            }
            let tags = Extension(Tags::new(chain.upper_tags));
            (tags, etag, chain.read(0).await.to_string()).into_response()
        };
        Server::start(
            Router::new().fallback(handler).layer(StampedeLayer::new(&self.cache, policy)),
        )
    }
}

/// The number that a [`Chain`]'s server shows.
pub async fn shown_by(server: &Server) -> usize {
    let reply = server.client(Default::default()).get("/page").await;
    reply.text().parse().unwrap_or_else(|_| panic!("{reply:?}"))
}
