//! A read as a job for the engine.

use std::sync::Arc;

use futures_util::future::{BoxFuture, FutureExt};
use http::header::RANGE;
use http::request::Parts;
use http::{HeaderMap, Method, Request};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

use super::answer::{self, RequestHead};
use super::compute::{self, Forwarded};
use super::inner::{Answer, Inner};
use super::key::nesting::{self, Role};
use super::key::url::{Url, original_uri};
use super::key::{Identity, RequestKey};
use super::options::Options;
use super::rules::control::has_directive;
use super::rules::outcome_if_unstored;
use super::status::Protocol;
use super::stored::{Prepared, PreparedResponse};
use super::{ResponseBody, status};
use crate::cache::{
    ComputeInput, Ending, Engine, EntryCopy, Event, FetchError, Freshness, Job, Output, Read,
    Route, Source, Target, Unstored,
};
use crate::store::{Failure, Outcome};

/// A request that may yet go to the inner service.
pub(super) struct PendingRequest<S, B> {
    pub options: Arc<Options>,
    pub key: RequestKey,
    pub identity: Identity,
    pub head: Parts,
    /// `None` once the request has been forwarded.
    pub unsent: Option<Unsent<S, B>>,
}

pub(super) struct Unsent<S, B> {
    pub inner: S,
    pub body: B,
}

/// What a compute or the whole job gives.
pub(super) enum Progress<T> {
    Done(T),
    /// An inner layer has taken the request over, so the caller awaits the rest outside the engine.
    TakenOver(BoxFuture<'static, T>),
}

/// Returns the stored response if it is this request's variant. Afterwards `key` names that variant.
pub(super) fn match_variant<'a>(
    copy: &EntryCopy,
    prepared: Option<&'a Prepared>,
    key: &mut RequestKey,
    request: &HeaderMap,
) -> Result<&'a PreparedResponse, Mismatch> {
    let stored = prepared.ok_or(Mismatch::Unreadable)?;
    key.select(&stored.vary, request);
    if key.name.as_bytes() != &*copy.target.name {
        return Err(Mismatch::OtherVariant);
    }
    stored.response.as_ref().ok_or(Mismatch::Unreadable)
}

pub(super) enum Mismatch {
    OtherVariant,
    Unreadable,
}

pub(super) fn forbids_storing(request: &HeaderMap) -> bool {
    has_directive(request, "no-store")
}

/// Whether the request may join a flight if it misses.
fn may_compute(request: &HeaderMap) -> bool {
    !(request.contains_key(RANGE)
        || forbids_storing(request)
        || has_directive(request, "only-if-cached"))
}

impl<S: Inner<B>, B: Send + 'static> PendingRequest<S, B> {
    pub(super) fn new(
        options: &Arc<Options>,
        mut key: RequestKey,
        identity: Identity,
        head: Parts,
        unsent: Unsent<S, B>,
    ) -> Self {
        let url = Url::of(original_uri(&head, options), &head);
        let rules = &key.resource_layer.as_ref().unwrap_or(options).query;
        key.name.canonical = url.and_then(|url| url.canonical(rules));
        key.name.back_to_base();
        Self { options: options.clone(), key, identity, head, unsent: Some(unsent) }
    }

    /// Answers a request that the near cache could not. The box keeps the request out of the future,
    /// which every waiter holds.
    pub(super) async fn answer(self: Box<Self>) -> Answer<S, B> {
        let engine = self.options.engine.clone();
        let headers = &self.head.headers;
        if !may_compute(headers) || self.head.method == Method::HEAD {
            return Box::pin(self.answer_without_filling(&engine)).await;
        }
        self.fetch(&engine).await
    }

    #[expect(clippy::boxed_local, reason = "the box is freed here, before the caller waits")]
    fn fetch(self: Box<Self>, engine: &Engine) -> impl Future<Output = Answer<S, B>> {
        let target = self.key.name.target(&engine.namespace);
        let timeouts = self.options.timeouts;
        let protocol = Protocol::of(&self.head.headers);
        let fetched = engine.fetch(target, *self, timeouts);
        async move {
            let rest = match fetched.await {
                Ok(Progress::Done(answer)) => return answer,
                Ok(Progress::TakenOver(rest)) => rest,
                Err(error) => return Ok(status::of_error(error, protocol, &engine.limits)),
            };
            rest.await
        }
    }

    /// For the requests that may use the entry of a plain GET, but cannot fill it.
    async fn answer_without_filling(mut self: Box<Self>, engine: &Engine) -> Answer<S, B> {
        let target = self.key.name.target(&engine.namespace);
        let mut old_copy = None;
        let read = |copy: &Arc<EntryCopy>, source| {
            let read = self.answer_from(copy, source);
            old_copy = Some(copy.clone());
            read
        };
        if let Some(answer) =
            engine.peek(target.clone(), Freshness::Stale, is_vary_index, read).await
        {
            if let Some(copy) =
                old_copy.filter(|copy| may_refresh(&self.head, copy, Instant::now()))
            {
                engine.refresh(&copy, self.options.timeouts, || *self);
            }
            return answer;
        }
        if may_compute(&self.head.headers) {
            return self.answer_head(engine, target).await;
        }
        if has_directive(&self.head.headers, "only-if-cached") {
            engine.counters.count(Event::Refused);
            let protocol = Protocol::of(&self.head.headers);
            return Ok(status::failure(
                Failure::TIMEOUT,
                protocol,
                &engine.limits,
                status::NOT_CACHED,
            ));
        }
        engine.counters.count(Event::BypassRequest);
        let (inner, request) = self.take_request(Role::Passing);
        let answer = inner.oneshot(request).await.map(|mut response| {
            status::append(response.headers_mut(), status::bypassed(Event::BypassRequest));
            response.map(ResponseBody::passed)
        });
        self.stale_if_failed(engine, target, answer).await
    }

    async fn stale_if_failed(
        &mut self,
        engine: &Engine,
        target: Arc<Target>,
        answer: Answer<S, B>,
    ) -> Answer<S, B> {
        if let Ok(response) = &answer
            && !matches!(
                outcome_if_unstored(response.status(), response.headers()),
                Outcome::Failed(_)
            )
        {
            return answer;
        }
        let read = |copy: &Arc<EntryCopy>, _| self.answer_from(copy, Source::Fallback);
        engine.peek(target, Freshness::StaleIfError, is_vary_index, read).await.unwrap_or(answer)
    }

    /// Computes the entry that HEAD requests have for themselves. If that fails, the stale entry of
    /// the GET may still stand in.
    async fn answer_head(mut self: Box<Self>, engine: &Engine, get: Arc<Target>) -> Answer<S, B> {
        let mut reader = Self {
            options: self.options.clone(),
            key: self.key.clone(),
            identity: Identity::default(),
            head: copy_of_head(&self.head),
            unsent: None,
        };
        self.key.for_head();
        let answer = self.fetch(engine).await;
        reader.stale_if_failed(engine, get, answer).await
    }

    fn answer_from(&mut self, copy: &EntryCopy, source: Source) -> Read<Answer<S, B>> {
        let stored =
            match match_variant(copy, Prepared::of(copy), &mut self.key, &self.head.headers) {
                Ok(stored) => stored,
                Err(Mismatch::Unreadable) => return Read::Unreadable,
                Err(Mismatch::OtherVariant) => {
                    return Read::Redirect(self.key.name.target(&self.options.engine.namespace));
                }
            };
        let mut response = answer::from_copy(
            copy,
            stored,
            source,
            RequestHead::of(&self.head),
            Instant::now(),
            &self.options,
        );
        if source == Source::Fallback && self.unsent.is_none() {
            status::replace(response.headers_mut(), status::stale_after(None));
        }
        Read::Output(Ok(response))
    }

    /// Takes the request out for the inner service, and keeps its method and headers.
    pub(super) fn take_request(&mut self, role: Role) -> (S, Request<B>) {
        let Unsent { inner, body } =
            self.unsent.take().expect("the engine runs a job at most once");
        let kept = copy_of_head(&self.head);
        let mut head = std::mem::replace(&mut self.head, kept);
        let identity = std::mem::take(&mut self.identity);
        nesting::enter(&mut head, &self.options, identity, role);
        (inner, Request::from_parts(head, body))
    }
}

/// Whether this request should start a refresh of `copy`. A HEAD must not fill a GET's entry.
pub(super) fn may_refresh(request: &Parts, copy: &EntryCopy, now: Instant) -> bool {
    copy.needs_refresh(now) && request.method != Method::HEAD && !forbids_storing(&request.headers)
}

fn is_vary_index(copy: &EntryCopy) -> bool {
    Prepared::of(copy).is_some_and(|prepared| prepared.response.is_none())
}

fn copy_of_head(head: &Parts) -> Parts {
    let mut copy = Request::new(()).into_parts().0;
    copy.method = head.method.clone();
    copy.headers = head.headers.clone();
    copy
}

impl<S: Inner<B>, B: Send + 'static> Job for PendingRequest<S, B> {
    type Output = Progress<Answer<S, B>>;
    type Computed = Progress<Result<Forwarded<S::Body>, S::Error>>;

    fn read(&mut self, copy: &EntryCopy, source: Source) -> Read<Self::Output> {
        match self.answer_from(copy, source) {
            Read::Output(answer) => Read::Output(Progress::Done(answer)),
            Read::Redirect(target) => Read::Redirect(target),
            Read::Unreadable => Read::Unreadable,
        }
    }

    fn route(&self, _: &Target) -> Route {
        #[cfg(feature = "axum")]
        if let Some(pattern) = self.head.extensions.get::<axum::extract::MatchedPath>() {
            return Route::declared(pattern.as_str());
        }
        Route::of_path(original_uri(&self.head, &self.options).path())
    }

    fn compute(&mut self, input: ComputeInput) -> BoxFuture<'static, (Self::Computed, Output)> {
        let handover = CancellationToken::new();
        let role = if input.is_shared {
            Role::Storing(handover.clone())
        } else {
            Role::Judging(handover.clone())
        };
        let (inner, request) = self.take_request(role);
        let options = self.options.clone();
        let key = self.key.clone();
        let findings = input.findings.clone();
        let mut compute =
            Box::pin(compute::compute(options, key, inner, request, input, handover.clone()));
        Box::pin(async move {
            tokio::select! {
                biased;
                () = handover.cancelled() => {
                    findings.note_taken_over();
                    let rest = compute.map(|(forwarded, _)| forwarded).boxed();
                    (Progress::TakenOver(rest), Ending::Unshareable.into())
                }
                (forwarded, output) = &mut compute => (Progress::Done(forwarded), output),
            }
        })
    }

    fn finish(&mut self, computed: Self::Computed, unstored: Option<Unstored>) -> Self::Output {
        let answer = move |forwarded: Result<Forwarded<_>, _>, head: &Parts| {
            Ok(forwarded?.into_response(RequestHead::of(head), unstored))
        };
        match computed {
            Progress::Done(forwarded) => Progress::Done(answer(forwarded, &self.head)),
            Progress::TakenOver(rest) => {
                let head = copy_of_head(&self.head);
                Progress::TakenOver(rest.map(move |forwarded| answer(forwarded, &head)).boxed())
            }
        }
    }

    fn only_redirects(&self, copy: &EntryCopy) -> bool {
        is_vary_index(copy)
    }

    fn note_fallback(
        &mut self,
        output: &mut Self::Output,
        _: FetchError,
        own: Option<Self::Computed>,
    ) {
        if let (Progress::Done(Ok(stale)), Some(Progress::Done(Ok(own)))) = (output, own) {
            status::replace(stale.headers_mut(), status::stale_after(Some(own.status().as_u16())));
        }
    }
}
