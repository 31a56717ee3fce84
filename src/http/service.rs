//! The service: sorts requests, and answers near hits on the spot.

use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::TryFutureExt;
use http::header::{IF_MATCH, IF_UNMODIFIED_SINCE, UPGRADE};
use http::request::Parts;
use http::{Method, Request, Response};
use http_body::Body;
use tokio::time::Instant;
use tower::{BoxError, Service};

use super::answer::{self, Wish};
use super::key::RequestKey;
use super::layer::Options;
use super::nesting::{self, Nesting, Omitted, Personal};
use super::origin::{Inner, Origin};
use super::read::{self, Match};
use super::{ResponseBody, ResponseFuture, fields, status, write};
use crate::cache::{Event, Source};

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
        if request.method() != Method::GET && request.method() != Method::HEAD {
            return self.other_method(request);
        }
        let (request, body) = request.into_parts();
        let has_body = !body.is_end_stream() && body.size_hint().exact() != Some(0);
        if has_body
            || request
                .headers
                .keys()
                .any(|name| [UPGRADE, IF_MATCH, IF_UNMODIFIED_SINCE].contains(name))
        {
            return self.bypass(Request::from_parts(request, body), Event::BypassRequest);
        }

        let key = RequestKey::of(&request, &self.options);
        match nesting::of(
            &request.extensions,
            &self.options,
            key.as_ref().map_err(|reason| *reason),
        ) {
            Nesting::Free => self.read(request, body, key),
            Nesting::Covered => {
                let options = self.options.clone();
                let call = Self::Future::passing(
                    self.inner.clone(),
                    Request::from_parts(request, body),
                    None,
                );
                Self::Future::working(call.map_ok(move |mut response| {
                    response.extensions_mut().get_or_insert(options.policy);
                    let Omitted(omitted) = response.extensions_mut().get_or_insert_default();
                    omitted.extend_from_slice(&options.omitted);
                    response
                }))
            }
            Nesting::Finer => {
                Self::Future::working(self.read(request, body, key).map_ok(|mut response| {
                    response.extensions_mut().insert(Personal);
                    response
                }))
            }
        }
    }
}

impl<S: Clone> Stampede<S> {
    fn read<B>(
        &self,
        mut request: Parts,
        body: B,
        key: Result<RequestKey, Event>,
    ) -> ResponseFuture<S, B, S::Body>
    where
        S: Inner<B>,
        B: Send + 'static,
    {
        let mut key = match key {
            Ok(key) => key,
            Err(reason) => {
                nesting::deepen(&mut request.extensions, &self.options);
                return self.bypass(Request::from_parts(request, body), reason);
            }
        };
        let (engine, now) = (&self.options.engine, Instant::now());
        let origin = |key, mut request: Parts| {
            nesting::deepen(&mut request.extensions, &self.options);
            Origin { options: self.options.clone(), inner: self.inner.clone(), key, request, body }
        };

        // The response, or a signpost and then the variant.
        for _ in 0..2 {
            let Some(copy) = engine.near_hit(key.name.as_bytes(), now) else { break };
            let Match::Answer(head) = read::check(&copy, &mut key, &request.headers) else {
                continue;
            };
            let wish = Wish { method: &request.method, headers: &request.headers };
            let (response, event) = answer::from_copy(&copy, head, Source::Near, wish, now);
            engine.counters.count(event);
            if !read::may_not_store(&request.headers) {
                read::refresh_if_due(engine, &copy, now, || origin(key, request));
            }
            return ResponseFuture::ready(response);
        }
        ResponseFuture::working(read::read(Box::new(origin(key, request))))
    }

    fn other_method<B>(&self, request: Request<B>) -> ResponseFuture<S, B, S::Body>
    where
        S: Inner<B>,
        B: Send + 'static,
    {
        let method = request.method();
        // Every gRPC call is a POST, and none has a URL that could be cached.
        if method.is_safe() || method == "QUERY" || method == Method::CONNECT || is_grpc(&request) {
            return self.bypass(request, Event::BypassMethod);
        }
        self.options.engine.counters.count(Event::BypassMethod);
        ResponseFuture::working(write::write(self.options.clone(), self.inner.clone(), request))
    }

    fn bypass<B>(&self, request: Request<B>, reason: Event) -> ResponseFuture<S, B, S::Body>
    where
        S: Inner<B>,
    {
        self.options.engine.counters.count(reason);
        let is_other_protocol = match reason {
            Event::BypassMethod => request.method() == Method::CONNECT || is_grpc(&request),
            Event::BypassRequest => request.headers().contains_key(UPGRADE),
            _ => false,
        };
        let status = (!is_other_protocol).then(|| status::bypassed(reason));
        ResponseFuture::passing(self.inner.clone(), request, status)
    }
}

fn is_grpc<B>(request: &Request<B>) -> bool {
    fields::content_type_starts_with(request.headers(), "application/grpc")
}

impl<S: fmt::Debug> fmt::Debug for Stampede<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stampede").field("inner", &self.inner).finish_non_exhaustive()
    }
}
