//! The service: sorts requests, and answers near hits on the spot.

use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::TryFutureExt;
use http::request::Parts;
use http::{Method, Request, Response};
use http_body::Body;
use tokio::time::Instant;
use tower::{BoxError, Service};

use super::answer::{self, RequestHead};
use super::body::ResponseBody;
use super::future::ResponseFuture;
use super::inner::Inner;
use super::job::{PendingRequest, Unsent, match_variant, may_stand_for};
use super::key::nesting::{self, RouteMemory};
use super::key::{BodyDigest, RequestKey};
use super::options::{Options, PartValues};
use super::pass::Pass;
use super::rules::request::{is_plain_read, is_plain_read_with_body, switches_protocol};
use super::status::CacheStatus;
use super::stored::Prepared;
use super::{admit, losses, write};
use crate::engine::Source;
use crate::stats::Event;

/// The service that a [`StampedeLayer`](super::StampedeLayer) makes.
///
/// It is always ready. The inner service is cloned and readied only for a request that needs it,
/// so hits never queue behind misses.
#[derive(Clone)]
pub struct Stampede<S> {
    inner: S,
    options: Arc<Options>,
}

impl<S> Stampede<S> {
    pub(super) fn new(inner: S, options: Arc<Options>) -> Self {
        Self { inner, options }
    }

    /// Returns a reference to the inner service.
    pub fn get_ref(&self) -> &S {
        &self.inner
    }

    /// Returns a mutable reference to the inner service. Each request gets a clone of that service.
    pub fn get_mut(&mut self) -> &mut S {
        &mut self.inner
    }

    /// Returns the inner service.
    pub fn into_inner(self) -> S {
        self.inner
    }
}

impl<S, ReqBody, ResBody> Service<Request<ReqBody>> for Stampede<S>
where
    S: Service<Request<ReqBody>, Response = Response<ResBody>> + Clone + Send + 'static,
    S::Error: Send,
    S::Future: Send,
    ReqBody: Body + Send + 'static,
    ResBody: Body + Send + 'static,
    ResBody::Error: Into<BoxError>,
{
    type Response = Response<ResponseBody<ResBody>>;
    type Error = S::Error;
    type Future = ResponseFuture<S, ReqBody, ResBody>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<ReqBody>) -> Self::Future {
        if !self.options.status_extension {
            return self.dispatch(request);
        }
        Self::Future::working(self.dispatch(request).map_ok(|mut response| {
            if let Some(status) = CacheStatus::of(response.headers()) {
                response.extensions_mut().insert(status);
            }
            response
        }))
    }
}

impl<S: Clone> Stampede<S> {
    fn dispatch<B>(&self, request: Request<B>) -> ResponseFuture<S, B, S::Body>
    where
        S: Inner<B>,
        B: Body + Send + 'static,
    {
        let (mut request, body) = request.into_parts();
        let Some(taken_over) = nesting::take_over(&mut request, &self.options) else {
            return self.sort(&self.options, request, body);
        };
        let answer = self.sort(&taken_over.options, request, body);
        if !taken_over.is_in_compute {
            return answer;
        }
        ResponseFuture::working(async {
            tokio::task::yield_now().await;
            answer.await
        })
    }

    fn sort<B>(
        &self,
        options: &Arc<Options>,
        request: Parts,
        mut body: B,
    ) -> ResponseFuture<S, B, S::Body>
    where
        S: Inner<B>,
        B: Body + Send + 'static,
    {
        let parts = options.part_values(&request);
        let is_plain = match request.method {
            Method::GET | Method::HEAD => is_plain_read(&request, &mut body),
            _ if request.extensions.get::<BodyDigest>().is_some() => {
                is_plain_read_with_body(&request)
            }
            _ => return self.pass(options, request, body, parts, Event::BypassMethod),
        };
        if !is_plain {
            return self.pass(options, request, body, parts, Event::BypassRequest);
        }
        match RequestKey::of(&request, options, &parts) {
            Ok(key) => self.read(options, request, body, parts, key),
            Err(reason) => self.pass(options, request, body, parts, reason),
        }
    }

    fn read<B>(
        &self,
        options: &Arc<Options>,
        request: Parts,
        body: B,
        parts: PartValues,
        mut key: RequestKey,
    ) -> ResponseFuture<S, B, S::Body>
    where
        S: Inner<B>,
        B: Body + Send + 'static,
    {
        let engine = &options.engine;
        let now = Instant::now();
        let job = |key, request, body, parts, route| {
            let unsent = Unsent { inner: self.inner.clone(), body, parts, route };
            PendingRequest::new(options, key, request, unsent)
        };
        // The first copy is the response, or a Vary index that leads to the second.
        for _ in 0..2 {
            let Some(copy) = engine.near_hit(key.name.as_bytes(), now) else { break };
            let prepared = Prepared::of_hit(&copy);
            let Ok(stored) = match_variant(&copy, prepared, &mut key, &request.headers, options)
            else {
                engine.note_use(&copy);
                continue;
            };
            let head = RequestHead::of(&request);
            let response = answer::from_copy(&copy, stored, Source::Near, head, now, options);
            engine.count_hit(&copy, Source::Near, now);
            losses::note_hit(&request, options);
            let needs_refresh = copy.needs_refresh(now);
            if (needs_refresh || engine.wants_check(&copy, now, fastrand::f64))
                && may_stand_for(&request, &copy, options)
            {
                let route = RouteMemory::of(&request, options);
                let job = || job(key, request, body, parts, route);
                if needs_refresh {
                    engine.refresh(&copy, options.timeouts, job);
                } else {
                    engine.check(&copy, options.timeouts, job);
                }
            }
            return ResponseFuture::ready(response);
        }
        let route = RouteMemory::of(&request, options);
        if route.is_nested {
            return self.pass(options, request, body, parts, Event::BypassUnshareable);
        }
        ResponseFuture::working(Box::new(job(key, request, body, parts, route)).answer())
    }

    /// Hands the request on. A layer further in may still cache it.
    fn pass<B>(
        &self,
        options: &Arc<Options>,
        mut request: Parts,
        body: B,
        parts: PartValues,
        reason: Event,
    ) -> ResponseFuture<S, B, S::Body>
    where
        S: Inner<B>,
        B: Body + Send + 'static,
    {
        let route = RouteMemory::of(&request, options);
        if !route.is_nested {
            losses::note_bypass(&request, options, reason);
        }
        let is_counted = options.engine.counts_all_requests()
            && !route.is_nested
            && !admit::is_upload(&request, &body);
        let counted_as = is_counted.then(|| admit::route_of(&request, options));
        let layer = nesting::enter(&mut request, options, parts, route);
        let method = &request.method;
        let is_other_protocol = method == Method::CONNECT
            || (reason == Event::BypassRequest && switches_protocol(&request.headers));
        let is_write = reason == Event::BypassMethod
            && !(method.is_safe() || method == "QUERY" || method == Method::CONNECT);
        let pass = Pass { layer, reason, has_status: !is_other_protocol, is_counted: false };
        let request = Request::from_parts(request, body);
        let inner = self.inner.clone();
        match counted_as {
            _ if is_write => {
                ResponseFuture::working(write::write(pass, inner, request, counted_as))
            }
            Some(route) => ResponseFuture::working(admit::read(inner, request, pass, route)),
            None => ResponseFuture::passing(inner, request, pass),
        }
    }
}

impl<S: fmt::Debug> fmt::Debug for Stampede<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stampede").field("inner", &self.inner).finish_non_exhaustive()
    }
}
