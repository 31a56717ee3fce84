//! One origin, read as a page, a value or a batch.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::{Extension, Router};
use futures_util::future::BoxFuture;
use http::{Request, StatusCode};
use http_body_util::BodyExt;
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;
use tower::ServiceExt;
use tower_stampede::{Cache, Computed, Policy, StampedeLayer, Tags};

use crate::support::*;

/// How long after the first run the second may come.
pub const SECOND_RUN: Duration = secs(1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    Page,
    Value,
    Batch,
}

pub const WAYS: [Way; 3] = [Way::Page, Way::Value, Way::Batch];

#[derive(Clone, Copy, Debug)]
pub enum Answer {
    Text(&'static str),
    /// The number of the call.
    Clock,
    Error,
    Panic,
    Never,
}

/// Its answers have the tag `row`.
#[derive(Clone)]
pub struct Reader {
    pub cache: Cache,
    pub way: Way,
    pub policy: Policy,
    /// A run passes this after it has read the answer.
    pub gate: Gate,
    answer: Arc<Mutex<Answer>>,
}

impl Reader {
    /// The origin answers `old` at first.
    pub fn new(cache: &Cache, way: Way) -> Self {
        let answer = Arc::new(Mutex::new(Answer::Text("old")));
        Self { cache: cache.clone(), way, policy: LASTING, gate: Gate::default(), answer }
    }

    /// The same origin in another process.
    pub fn on(&self, cache: &Cache) -> Self {
        Self { cache: cache.clone(), ..self.clone() }
    }

    pub fn write(&self, answer: Answer) {
        *self.answer.lock() = answer;
    }

    /// Each way has keys of its own.
    pub fn key(&self, name: &str) -> String {
        format!("{:?}:{name}", self.way)
    }

    pub async fn read(&self) -> String {
        soon(self.try_read("key")).await.expect("the read failed")
    }

    pub fn spawn(&self, name: &str) -> AbortOnDropHandle<Option<String>> {
        AbortOnDropHandle::new(tokio::spawn(self.try_read(name)))
    }

    pub fn try_read(&self, name: &str) -> BoxFuture<'static, Option<String>> {
        let key = self.key(name);
        let cache = self.cache.clone();
        let reader = self.clone();
        Box::pin(async move {
            match reader.way {
                Way::Page => reader.page(&key).await,
                Way::Value => cache.get_or_compute_with(&key, || reader.value()).await.ok(),
                Way::Batch => {
                    let load = move |keys: Vec<String>| {
                        let value = reader.clone().value();
                        async { value.await.map(|value| keys.into_iter().zip([value])) }
                    };
                    cache.get_or_compute_many_with([&key], load).await.ok()?.remove(&key)
                }
            }
        })
    }

    /// Invalidates what [`read`](Self::read) reads.
    pub async fn invalidate(&self) {
        let key = self.key("key");
        let invalidated = match self.way {
            Way::Page => {
                self.cache.invalidate_url(&format!("http://shop.example/pages/{key}")).await
            }
            Way::Value | Way::Batch => self.cache.invalidate(&key).await,
        };
        invalidated.unwrap();
    }

    /// Reads until the origin has had one more call.
    pub async fn read_until_run(&self) {
        let before = self.gate.calls();
        until("a run begins", async || {
            if self.gate.calls() == before {
                self.read().await;
            }
            self.gate.calls() > before
        })
        .await;
    }

    /// Reads until one more check has this result.
    pub async fn read_until(&self, result: &str) {
        until_verified(&self.cache, result, async || drop(self.read().await)).await;
    }

    async fn page(self, key: &str) -> Option<String> {
        let layer = StampedeLayer::new(&self.cache, self.policy);
        let handler = async move || {
            let text = self.query().await.or(Err(StatusCode::SERVICE_UNAVAILABLE))?;
            Ok::<_, StatusCode>((Extension(Tags::new(["row"])), text))
        };
        let router = Router::new().route("/pages/{key}", axum::routing::get(handler)).layer(layer);
        let request = Request::get(format!("http://shop.example/pages/{key}")).body(Body::empty());
        let (head, body) = router.oneshot(request.unwrap()).await.unwrap().into_parts();
        let body = body.collect().await.unwrap().to_bytes();
        head.status.is_success().then(|| String::from_utf8(body.into()).unwrap())
    }

    async fn value(self) -> Result<Computed<String>, ()> {
        Ok(Computed::new(self.policy, self.query().await?).tag("row"))
    }

    async fn query(&self) -> Result<String, ()> {
        let answer = *self.answer.lock();
        let call = self.gate.pass().await;
        match answer {
            Answer::Text(text) => Ok(text.to_owned()),
            Answer::Clock => Ok(call.to_string()),
            Answer::Error => Err(()),
            Answer::Panic => panic!("a planted panic"),
            Answer::Never => std::future::pending().await,
        }
    }
}

pub fn verified(cache: &Cache, result: &str) -> u64 {
    cache.stats().verified_hits.get(result).copied().unwrap_or(0)
}

pub fn alarms(cache: &Cache) -> u64 {
    verified(cache, "outdated") + verified(cache, "unstable")
}

/// Repeats `read` until one more check has this result.
pub async fn until_verified(cache: &Cache, result: &str, read: impl AsyncFn()) {
    let before = verified(cache, result);
    until(&format!("a hit is {result}"), async || {
        read().await;
        verified(cache, result) > before
    })
    .await;
}
