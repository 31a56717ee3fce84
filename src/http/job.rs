//! A read as a job for the engine.

use std::sync::Arc;

use futures_util::future::{BoxFuture, FutureExt};
use http::request::Parts;
use http::{HeaderMap, Method, Request};
use tokio::time::Instant;

use super::answer::{self, RequestHead};
use super::compare::differences;
use super::compute::Compute;
use super::forwarded::Forwarded;
use super::future::ResponseFuture;
use super::inner::{Answer, Inner};
use super::key::nesting::{self, OuterLayer, RouteMemory};
use super::key::{RequestKey, resource_url};
use super::options::{Options, PartValues};
use super::pass::Pass;
use super::rules::conditional::first_byte_wanted;
use super::rules::control::has_directive;
use super::rules::outcome_if_unstored;
use super::rules::request::forbids_storing;
use super::status::Protocol;
use super::stored::{Prepared, PreparedResponse};
use super::{address, admit, losses, status};
use crate::coherence::{EntryCopy, Freshness};
use crate::engine::{
    Compare, ComputeInput, Engine, FetchError, Job, Outcome, Output, Read, Selector, Source,
    Unstored,
};
use crate::limit::Kind;
use crate::route::Route;
use crate::stats::Event;
use crate::store::{Failure, OutcomeRecord, Target};

/// A request that may yet go to the inner service.
pub(super) struct PendingRequest<S, B> {
    pub options: Arc<Options>,
    pub key: RequestKey,
    pub head: Parts,
    /// `None` once the request has been forwarded.
    pub unsent: Option<Unsent<S, B>>,
}

pub(super) struct Unsent<S, B> {
    pub inner: S,
    pub body: B,
    pub parts: PartValues,
    pub route: RouteMemory,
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
    options: &Options,
) -> Result<&'a PreparedResponse, Mismatch> {
    let stored = prepared.ok_or(Mismatch::Unreadable)?;
    key.select(&stored.vary, request, options);
    if key.name.as_bytes() != &*copy.target.name {
        return Err(Mismatch::OtherVariant);
    }
    stored.response.as_ref().ok_or(Mismatch::Unreadable)
}

pub(super) enum Mismatch {
    OtherVariant,
    Unreadable,
}

/// Whether the request may join a flight if it misses. A flight fetches the whole body, so a range
/// that begins beyond what can be stored is left to the service.
fn may_compute(request: &HeaderMap, options: &Options) -> bool {
    first_byte_wanted(request).is_some_and(|first| first <= options.engine.config.max_body)
        && !has_directive(request, "only-if-cached")
}

impl<S: Inner<B>, B: Send + 'static> PendingRequest<S, B> {
    pub(super) fn new(
        options: &Arc<Options>,
        mut key: RequestKey,
        head: Parts,
        unsent: Unsent<S, B>,
    ) -> Self {
        let url = resource_url(&head, options);
        key.name.canonical = url.and_then(|url| url.canonical(options.resource_query()));
        key.name.back_to_base();
        Self { options: options.clone(), key, head, unsent: Some(unsent) }
    }

    /// Answers a request that the near cache could not. The box keeps the request out of the future,
    /// which every waiter holds.
    pub(super) async fn answer(self: Box<Self>) -> Answer<S, B> {
        let engine = self.options.engine.clone();
        let headers = &self.head.headers;
        let may_fill = self.head.method != Method::HEAD && !forbids_storing(headers);
        if !may_fill || !may_compute(headers, &self.options) {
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
                Err(error) => return Ok(status::of_error(error, protocol, &engine.config)),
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
        let hit =
            engine.peek(target.clone(), Freshness::Stale, is_vary_index, read, |_, _| ()).await;
        if engine.config.shadow {
            let (inner, request, layer) = self.take_request();
            let pass = Pass {
                layer,
                reason: Event::BypassRequest,
                has_status: true,
                is_counted: hit.is_some(),
            };
            drop(hit);
            return ResponseFuture::passing(inner, request, pass).await;
        }
        if let Some(answer) = hit {
            if let Some(copy) = old_copy
                && copy.needs_refresh(Instant::now())
                && may_stand_for(&self.head, &copy, &self.options)
            {
                engine.refresh(&copy, self.options.timeouts, || *self);
            }
            return answer;
        }
        if may_compute(&self.head.headers, &self.options) {
            return self.answer_apart(engine, target).await;
        }
        if has_directive(&self.head.headers, "only-if-cached") {
            engine.counters.count(Event::Refused);
            let protocol = Protocol::of(&self.head.headers);
            return Ok(status::failure(
                Failure::TIMEOUT,
                protocol,
                &engine.config,
                status::NOT_CACHED,
            ));
        }
        let route = admit::route_of(&self.head, &self.options);
        let (inner, request, layer) = self.take_request();
        let pass =
            Pass { layer, reason: Event::BypassRequest, has_status: true, is_counted: false };
        let answer = admit::read(inner, request, pass, route).await;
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
                OutcomeRecord::Failed(_)
            )
        {
            return answer;
        }
        let read = |copy: &Arc<EntryCopy>, _| self.answer_from(copy, Source::Fallback);
        engine
            .peek(target, Freshness::StaleIfError, is_vary_index, read, |_, _| ())
            .await
            .unwrap_or(answer)
    }

    /// Joins the flight that HEAD requests, or those that forbid storing, have for themselves. If that
    /// fails, the stale entry of the plain GET may still stand in.
    async fn answer_apart(mut self: Box<Self>, engine: &Engine, get: Arc<Target>) -> Answer<S, B> {
        let mut reader = Self {
            options: self.options.clone(),
            key: self.key.clone(),
            head: copy_of_head(&self.head),
            unsent: None,
        };
        if self.head.method == Method::HEAD {
            self.key.for_head();
        }
        if forbids_storing(&self.head.headers) {
            self.key.for_no_store();
        }
        let answer = self.fetch(engine).await;
        reader.stale_if_failed(engine, get, answer).await
    }

    fn answer_from(&mut self, copy: &EntryCopy, source: Source) -> Read<Answer<S, B>> {
        let Self { key, head, options, .. } = self;
        let stored = match match_variant(copy, Prepared::of(copy), key, &head.headers, options) {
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
        if self.unsent.is_some() {
            losses::note_hit(&self.head, &self.options);
        } else if source == Source::Fallback {
            status::replace(response.headers_mut(), status::stale_after(None));
        }
        Read::Output(Ok(response))
    }

    /// Takes the request out for the inner service, and keeps its method and headers.
    fn take_request(&mut self) -> (S, Request<B>, Arc<OuterLayer>) {
        let Unsent { inner, body, parts, route } =
            self.unsent.take().expect("the engine runs a job at most once");
        let kept = copy_of_head(&self.head);
        let mut head = std::mem::replace(&mut self.head, kept);
        let layer = nesting::enter(&mut head, &self.options, parts, route);
        (inner, Request::from_parts(head, body), layer)
    }
}

/// Whether this request may run in the background, to refresh or verify `copy`. A router may send a
/// HEAD to another handler than a GET.
pub(super) fn may_stand_for(request: &Parts, copy: &EntryCopy, options: &Options) -> bool {
    request.method != Method::HEAD
        && !forbids_storing(&request.headers)
        && !address::rules_out_sharing(request, options, copy.target.key.variant)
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

    const KIND: Kind = Kind::Page;
    const COMPARE: Compare = differences;

    fn read(&mut self, copy: &EntryCopy, source: Source) -> Read<Self::Output> {
        match self.answer_from(copy, source) {
            Read::Output(answer) => Read::Output(Progress::Done(answer)),
            Read::Redirect(target) => Read::Redirect(target),
            Read::Unreadable => Read::Unreadable,
        }
    }

    fn route(&self, _: &Target) -> Route {
        admit::route_of(&self.head, &self.options)
    }

    fn compute(&mut self, input: ComputeInput) -> BoxFuture<'static, (Self::Computed, Output)> {
        let route = self.route(&input.target);
        let (inner, request, layer) = self.take_request();
        let findings = input.findings.clone();
        let compute = Compute { layer: layer.clone(), key: self.key.clone(), route, input };
        // One caller's deadline must not fail the waiters of other processes.
        let is_failure_own = compute.keeps_own_demands(request.headers());
        let mut compute = Box::pin(compute.run(inner, request));
        Box::pin(async move {
            tokio::select! {
                biased;
                () = layer.taken_over() => {
                    findings.note_taken_over();
                    let rest = compute.map(|(forwarded, _)| forwarded).boxed();
                    (Progress::TakenOver(rest), Outcome::Unshareable.into())
                }
                (forwarded, output) = &mut compute => {
                    let output = if is_failure_own { output.void_if_failed() } else { output };
                    (Progress::Done(forwarded), output)
                }
            }
        })
    }

    fn finish(&mut self, computed: Self::Computed, unstored: Option<Unstored>) -> Self::Output {
        match computed {
            Progress::Done(forwarded) => {
                let request = RequestHead::of(&self.head);
                Progress::Done(
                    forwarded.map(|it| it.into_response(request, unstored, &self.options)),
                )
            }
            Progress::TakenOver(rest) => {
                Progress::TakenOver(rest.map(|forwarded| Ok(forwarded?.response)).boxed())
            }
        }
    }

    fn needs_refresh(&self, copy: &EntryCopy, now: Instant) -> bool {
        copy.needs_refresh(now) && !self.computes_alone(&copy.target)
    }

    fn computes_alone(&self, target: &Target) -> bool {
        address::rules_out_sharing(&self.head, &self.options, target.key.variant)
    }

    fn selector(&self, target: &Target) -> Option<Selector> {
        Some(Selector::Headers(target.texts(b'v').map(str::to_owned).collect()))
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
            let failure = own.response.status().as_u16();
            status::replace(stale.headers_mut(), status::stale_after(Some(failure)));
        }
    }
}
