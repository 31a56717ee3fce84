//! A process whose computes read the database, and whose writes change it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};
use http::header::{ACCEPT_LANGUAGE, VARY};
use http::{Response, StatusCode};
use http_body::Frame;
use http_body_util::{BodyExt, Full, StreamBody};
use tokio::time::sleep;
use tower::{Layer, ServiceExt, service_fn};

use super::super::history::Lifetime;
use super::super::item::{Item, Scope};
use super::super::origin::PageBody;
use super::super::process::Process;
use super::super::scenario::{
    COMPUTE_TIMEOUT, QUICK_COMPUTE, REPLICA_LAG, chance, ms, one_of, up_to,
};
use super::database::{Change, Database, render};
use crate::Tags;
use crate::values::Computed;

/// What all processes compute from.
pub(super) struct Origin {
    pub database: Database,
    /// The share of computes that fail or hang, in percent.
    pub mishaps: AtomicU8,
    /// Otherwise each entry draws its own.
    pub lifetime: Option<Lifetime>,
}

#[derive(Clone)]
pub(super) struct Client {
    pub process: Process,
    pub origin: Arc<Origin>,
}

impl Client {
    /// Returns `None` for a failure. The future is boxed because a compute reads too.
    pub(super) fn read(&self, item: Item) -> BoxFuture<'_, Option<Bytes>> {
        Box::pin(async move {
            if item.is_page() {
                return self.get_page(item).await;
            }
            let client = self.clone();
            let compute = move || async move {
                let body = client.compute(item).await;
                body.map(|body| client.computed(item, body)).ok_or(())
            };
            let found = self.process.cache.get_or_compute_detailed(&item.name(), compute).await;
            found.ok().map(|(body, _)| body)
        })
    }

    pub(super) async fn read_rows(&self, rows: &'static [Item]) -> Option<Vec<Bytes>> {
        let client = self.clone();
        let compute = move |keys: Vec<String>| {
            let wanted = rows.iter().filter(|row| keys.contains(&row.name()));
            client.clone().compute_rows(wanted.copied().collect())
        };
        let keys: Vec<_> = rows.iter().map(|row| row.name()).collect();
        let mut values = self.process.cache.get_or_compute_many_with(keys, compute).await.ok()?;
        rows.iter().map(|row| values.remove(&row.name())).collect()
    }

    async fn get_page(&self, item: Item) -> Option<Bytes> {
        let Item::Page { language, .. } = item else { unreachable!("{item:?} is no page") };
        let client = self.clone();
        let service = service_fn(move |_| client.clone().compute_page(item));
        let get = http::Request::get(item.name()).header(ACCEPT_LANGUAGE, u16::from(language));
        let get = get.body(String::new()).unwrap();
        let response = self.process.layer.layer(service).oneshot(get).await.ok()?;
        if response.status() != StatusCode::OK {
            return None;
        }
        Some(response.into_body().collect().await.ok()?.to_bytes())
    }

    pub(super) fn commit(&self, scope: Scope) {
        let committed = self.process.world().lock().clock.now();
        let change = Change { scope, committed, process: self.process.id() };
        self.note(format_args!("{change:?}"));
        self.origin.database.changes.lock().push(change);
    }

    pub(super) async fn set(&self, row: Item) {
        let value = self.computed(row, self.origin.database.truth(row));
        let _ = self.process.cache.set_with(&row.name(), value).await;
    }

    async fn compute(&self, item: Item) -> Option<Bytes> {
        let inputs = self.read_inputs(item).await?;
        self.work().await?;
        let body = render(item, self.revision(item), &inputs);
        self.note(format_args!("computes {body:?}"));
        if chance(50) {
            self.work().await?;
        }
        Some(body)
    }

    async fn compute_rows(self, rows: Vec<Item>) -> Result<Vec<(String, Computed<Bytes>)>, ()> {
        self.work().await.ok_or(())?;
        let named_value = |row: Item| {
            let body = render(row, self.revision(row), &[]);
            self.note(format_args!("computes {body:?} in a batch"));
            (row.name(), self.computed(row, body))
        };
        Ok(rows.into_iter().map(named_value).collect())
    }

    async fn compute_page(self, item: Item) -> Result<Response<PageBody>, io::Error> {
        let response = Response::builder()
            .header(VARY, "accept-language")
            .extension(self.lifetime().policy())
            .extension(Tags::new(item.tag()));
        let whole = |body| Full::new(body).map_err(io::Error::other).boxed_unsync();
        let response = match self.compute(item).await {
            Some(body) if chance(50) => response.body(whole(body)),
            Some(body) => response.body(self.streamed(body)),
            None if chance(50) => return Err(io::Error::other("the handler fails")),
            None => response.status(StatusCode::INTERNAL_SERVER_ERROR).body(whole(Bytes::new())),
        };
        Ok(response.unwrap())
    }

    /// A body in two frames, of which the second may fail.
    fn streamed(self, mut first: Bytes) -> PageBody {
        let last = first.split_off(first.len() - 1);
        let rest = async move {
            self.work().await.ok_or_else(|| io::Error::other("the body breaks"))?;
            Ok(Frame::data(last))
        };
        let frames = stream::iter([Ok(Frame::data(first))]).chain(stream::once(rest));
        StreamBody::new(frames).boxed_unsync()
    }

    /// A result that lacked an input would not follow from the data, so the compute then fails.
    async fn read_inputs(&self, item: Item) -> Option<Vec<Bytes>> {
        let inputs = item.inputs();
        if inputs.len() > 1 && inputs.iter().all(|input| input.inputs().is_empty()) && chance(30) {
            return self.read_rows(inputs).await;
        }
        let mut bodies = Vec::new();
        for input in inputs {
            bodies.push(self.read(*input).await?);
        }
        Some(bodies)
    }

    /// Takes some time, and may fail.
    async fn work(&self) -> Option<()> {
        let has_mishap = chance(self.origin.mishaps.load(Relaxed));
        let hangs = has_mishap && chance(10);
        let usual = up_to(one_of(&[ms(2), QUICK_COMPUTE / 2]));
        sleep(if hangs { COMPUTE_TIMEOUT + ms(1) } else { usual }).await;
        self.process.node.awake().await;
        (!has_mishap).then_some(())
    }

    /// Reads from a replica, if the processes are told of one.
    fn revision(&self, item: Item) -> usize {
        let has_replica = self.process.scenario().has_replica_lag;
        let lag = if has_replica { up_to(REPLICA_LAG) } else { Duration::ZERO };
        let now = self.process.world().lock().clock.now();
        self.origin.database.revision(item, now.minus(lag))
    }

    fn lifetime(&self) -> Lifetime {
        self.origin.lifetime.unwrap_or_else(|| Lifetime::draw(self.process.scenario()))
    }

    fn computed(&self, item: Item, body: Bytes) -> Computed<Bytes> {
        self.lifetime().computed(item, body)
    }

    /// How many checks have had that result in this process.
    pub(super) fn verdicts(&self, result: &str) -> u64 {
        self.process.cache.stats().verified_hits.get(result).copied().unwrap_or(0)
    }

    fn note(&self, text: std::fmt::Arguments<'_>) {
        let world = self.process.world();
        let now = world.lock().clock.now();
        world.trace.note(format_args!("{now:?} p{} {text}", self.process.id()));
    }
}
