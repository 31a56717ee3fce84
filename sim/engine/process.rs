//! One process of the service: its cache, and each call that a client can make, with its record.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::StatusCode;
use http::header::ACCEPT_LANGUAGE;
use http_body_util::BodyExt;
use tower::{Layer, ServiceExt, service_fn};

use super::history::{
    Answer, Lifetime, Method, Outcome, Request, RequestId, ServedAs, Span, Strength, Version,
    VersionId, When, Write,
};
use super::item::{Item, Scope};
use super::node::Node;
use super::origin::{self, body_of, id_of_body};
use super::scenario::Scenario;
use super::world::World;
use crate::{Cache, CacheStatus, Policy, StampedeLayer, Store};

#[derive(Clone)]
pub(super) struct Process {
    pub node: Node,
    pub cache: Cache,
    pub layer: StampedeLayer,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Caller {
    Client,
    Compute(VersionId),
}

fn answer_of(body: &[u8], served_as: ServedAs) -> Answer {
    id_of_body(body).map_or(Answer::Corrupt, |version| Answer::Value(version, served_as))
}

impl Process {
    pub(super) fn start(node: Node) -> Self {
        let builder = Cache::builder(&Store::with_backend(node.clone()), "sim");
        let cache = node.world.scenario.configure(builder, node.process).build().unwrap();
        let policy = Policy::fresh_for(Duration::ZERO);
        let layer = StampedeLayer::new(&cache, policy).status_extension(true);
        let layer = layer.trust_vary(node.world.scenario.trust_vary);
        Self { node, cache, layer }
    }

    pub(super) fn id(&self) -> usize {
        self.node.process
    }

    pub(super) fn world(&self) -> &World {
        &self.node.world
    }

    pub(super) fn scenario(&self) -> &Scenario {
        &self.node.world.scenario
    }

    /// The future is boxed because a compute reads too.
    pub(super) fn read(&self, item: Item, method: Method, caller: Caller) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            let request = self.begin_request(item, method, caller);
            let answer = match method {
                Method::Get => {
                    let found = self.cache.get::<Bytes>(&item.name()).await;
                    found.map_or(Answer::Nothing, |body| answer_of(&body, ServedAs::FreshOrStale))
                }
                Method::Http => self.get_page(item, request.id).await,
                Method::Refresh => self.refresh(item, request.id).await,
                Method::GetOrCompute | Method::Batch => self.get_or_compute(item, request.id).await,
            };
            request.answer(answer);
        })
    }

    async fn get_or_compute(&self, item: Item, request: RequestId) -> Answer {
        let process = self.clone();
        let compute = move || origin::value(process, item, request);
        match self.cache.get_or_compute_detailed(&item.name(), compute).await {
            Ok((body, None)) => answer_of(&body, ServedAs::FreshOrStale),
            Ok((body, Some(_))) => answer_of(&body, ServedAs::Fallback),
            Err(_) => Answer::Error,
        }
    }

    async fn refresh(&self, item: Item, request: RequestId) -> Answer {
        let write = self.begin_write(Scope::Resource(item), Strength::MarkStale);
        let process = self.clone();
        let compute = move || origin::value(process, item, request);
        let result = self.cache.refresh(&item.name(), compute).await;
        // `refresh` does not say whether the store took its mark.
        let is_marked = self.world().record(|history, now| {
            !history.is_troubled(self.id(), history.writes[write].began.at, now.at)
        });
        self.end_write(write, is_marked);
        result.map_or(Answer::Error, |body| answer_of(&body, ServedAs::FreshOrStale))
    }

    async fn get_page(&self, item: Item, request: RequestId) -> Answer {
        let Item::Page { language, .. } = item else { unreachable!("{item:?} is no page") };
        let process = self.clone();
        let service = service_fn(move |_| origin::page(process.clone(), item, request));
        let get = http::Request::get(item.name()).header(ACCEPT_LANGUAGE, u16::from(language));
        let get = get.body(String::new()).unwrap();
        let Ok(response) = self.layer.layer(service).oneshot(get).await else {
            return Answer::Error;
        };
        let served_as = match response.extensions().get() {
            Some(CacheStatus::Hit) => ServedAs::Fresh,
            Some(CacheStatus::StaleIfError) => ServedAs::Fallback,
            _ => ServedAs::FreshOrStale,
        };
        if response.status().is_server_error() {
            return Answer::Error;
        }
        debug_assert!(matches!(response.status(), StatusCode::OK | StatusCode::FORBIDDEN));
        match response.into_body().collect().await {
            Ok(body) => answer_of(&body.to_bytes(), served_as),
            Err(_) => Answer::Error,
        }
    }

    pub(super) fn read_batch<'a>(&'a self, items: &'a [Item], caller: Caller) -> BoxFuture<'a, ()> {
        Box::pin(async move {
            let begin = |item: &Item| self.begin_request(*item, Method::Batch, caller);
            let requests: Vec<_> = items.iter().map(begin).collect();
            let ids = requests.iter().map(|request| request.id);
            let asked: Vec<_> = items.iter().copied().zip(ids).collect();
            let process = self.clone();
            let compute = move |keys: Vec<String>| {
                let find = |key: &String| asked.iter().find(|(item, _)| item.name() == *key);
                origin::batch(process.clone(), keys.iter().filter_map(find).copied().collect())
            };
            let keys: Vec<_> = items.iter().map(|item| item.name()).collect();
            let result = self.cache.get_or_compute_many_with(keys, compute).await;
            for (item, request) in items.iter().zip(requests) {
                request.answer(match result.as_ref().map(|values| values.get(&item.name())) {
                    Ok(Some(body)) => answer_of(body, ServedAs::Unknown),
                    Ok(None) => Answer::Nothing,
                    Err(_) => Answer::Error,
                });
            }
        })
    }

    fn begin_request(&self, item: Item, method: Method, caller: Caller) -> OpenRequest<'_> {
        let id = self.world().record(|history, began| {
            let id = history.requests.len();
            history.requests.push(Request {
                process: self.id(),
                item,
                method,
                is_nested: caller != Caller::Client,
                nested_in: if let Caller::Compute(version) = caller { Some(version) } else { None },
                began,
                ended: When::NEVER,
                answer: Answer::Cancelled,
            });
            if let Caller::Compute(version) = caller {
                history.versions[version].inputs.push(id);
            }
            id
        });
        OpenRequest { world: self.world(), id }
    }

    pub(super) async fn write(&self, scope: Scope, strength: Strength) {
        use Strength::{Invalidate, MarkStale};
        let cache = &self.cache;
        let write = self.begin_write(scope, strength);
        let result = match (scope, strength) {
            (Scope::Resource(item), Invalidate) if item.is_page() => {
                cache.invalidate_url(&item.name()).await
            }
            (Scope::Resource(item), MarkStale) if item.is_page() => {
                cache.mark_url_stale(&item.name()).await
            }
            (Scope::Resource(item), Invalidate) => cache.invalidate(&item.name()).await,
            (Scope::Resource(item), MarkStale) => cache.mark_stale(&item.name()).await,
            (Scope::Tag(tag), Invalidate) => cache.invalidate_tag(tag).await,
            (Scope::Tag(tag), MarkStale) => cache.mark_tag_stale(tag).await,
            (Scope::All, _) => cache.clear().await,
        };
        self.end_write(write, result.is_ok());
    }

    pub(super) async fn set(&self, item: Item) {
        let write = self.begin_write(Scope::Resource(item), Strength::Invalidate);
        let lifetime = Lifetime::draw(self.scenario());
        let id = self.world().record(|history, _| {
            let id = history.versions.len();
            history.versions.push(Version {
                id,
                process: self.id(),
                item,
                compute: None,
                began: When::NEVER,
                ended: When::NEVER,
                result: Outcome::Storable,
                lifetime,
                inputs: Vec::new(),
            });
            id
        });
        let setting = Setting { world: self.world(), id };
        let result =
            self.cache.set_with(&item.name(), lifetime.computed(item, body_of(id, 0))).await;
        drop(setting);
        self.end_write(write, result.is_ok());
    }

    fn begin_write(&self, scope: Scope, strength: Strength) -> usize {
        let process = self.id();
        self.world().record(|history, began| {
            let returned = When::NEVER;
            history.writes.push(Write { process, scope, strength, began, returned, is_ok: false });
            history.writes.len() - 1
        })
    }

    fn end_write(&self, index: usize, is_ok: bool) {
        self.world().record(|history, now| {
            history.writes[index].returned = now;
            history.writes[index].is_ok = is_ok;
        });
    }

    pub(super) async fn catch_up(&self) {
        let process = self.id();
        let began = self.world().record(|_, now| now);
        if self.cache.catch_up().await.is_ok() {
            self.world().record(|history, returned| {
                history.catch_ups.push(Span { process, began, returned });
            });
        }
    }

    pub(super) async fn shut_down(&self, grace: Duration) {
        let process = self.id();
        let began = self.world().record(|_, now| now);
        self.cache.shutdown(grace).await;
        self.world().record(|history, returned| {
            history.shutdown = Some(Span { process, began, returned });
        });
    }
}

/// Records when a request ends, also if it is cancelled.
struct OpenRequest<'a> {
    world: &'a World,
    id: RequestId,
}

impl OpenRequest<'_> {
    fn answer(self, answer: Answer) {
        self.world.record(|history, _| history.requests[self.id].answer = answer);
    }
}

impl Drop for OpenRequest<'_> {
    fn drop(&mut self) {
        self.world.record(|history, now| history.requests[self.id].ended = now);
    }
}

/// Records when a `set` ends, also if it is cancelled.
struct Setting<'a> {
    world: &'a World,
    id: VersionId,
}

impl Drop for Setting<'_> {
    fn drop(&mut self) {
        self.world.record(|history, now| {
            history.versions[self.id].began = now;
            history.versions[self.id].ended = now;
        });
    }
}
