//! The service: sorts requests, and answers near hits on the spot.

use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::TryFutureExt;
use futures_util::future::OptionFuture;
use http::request::Parts;
use http::{Method, Request, Response};
use http_body::Body;
use tokio::time::Instant;
use tower::{BoxError, Service};

use super::answer::{self, RequestHead};
use super::inner::Inner;
use super::job::{PendingRequest, Unsent, match_variant, may_refresh};
use super::key::nesting::{self, Nesting, Omitted, OuterLayer, Role};
use super::key::{BodyDigest, Identity, RequestKey};
use super::options::Options;
use super::rules::etag::{self, WantsEtag};
use super::rules::request::{is_plain_read, is_plain_read_with_body, switches_protocol};
use super::stored::Prepared;
use super::tags::call_tagged;
use super::{CacheStatus, ResponseBody, ResponseFuture, status, write};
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
        let (mut request, mut body) = request.into_parts();
        let options = &self.options;
        let outer = nesting::outer_layers(&request.extensions);
        let identity = Identity::of(&request, options, outer);
        let is_plain = match request.method {
            Method::GET | Method::HEAD => is_plain_read(&request, &mut body),
            _ if request.extensions.get::<BodyDigest>().is_some() => {
                is_plain_read_with_body(&request)
            }
            _ => {
                // A layer further in may take the request for a read, and then needs this one's key parts.
                nesting::enter(&mut request, options, identity, Role::Passing);
                return self.other_method(Request::from_parts(request, body));
            }
        };
        let nesting = nesting::classify(outer, options, &identity);
        let key = if is_plain {
            RequestKey::of(&request, options, &identity, outer, nesting)
        } else {
            Err(Event::BypassRequest)
        };
        if outer.is_empty() {
            return self.read(request, body, identity, key);
        }

        if key.is_ok() && nesting != Nesting::Covered && outer.iter().any(|layer| layer.is_head) {
            request.method = Method::HEAD;
        }
        let options = options.clone();
        let nesting = if key.is_err() { Nesting::Finer } else { nesting };
        let is_computing = outer.iter().any(OuterLayer::is_computing);
        let taken_over = (is_computing && nesting.is_finer()).then(|| nesting::take_over(outer));
        let answer = match nesting {
            Nesting::Covered => {
                nesting::enter(&mut request, &options, identity, Role::Passing);
                let options = options.clone();
                let inner = self.inner.clone();
                ResponseFuture::working(async move {
                    let mut response =
                        call_tagged(&options, inner, Request::from_parts(request, body)).await?;
                    response.extensions_mut().get_or_insert(options.policy);
                    Ok(response.map(ResponseBody::passed))
                })
            }
            Nesting::StandingIn { .. } => {
                let stand_in = Self::new(self.inner.clone(), nesting::stand_in(&options, outer));
                stand_in.read(request, body, identity, key)
            }
            Nesting::Independent | Nesting::Finer | Nesting::FinerQuery { .. } => {
                self.read(request, body, identity, key)
            }
        };
        if !is_computing {
            return answer;
        }
        ResponseFuture::working(async move {
            OptionFuture::from(taken_over).await;
            let mut response = answer.await?;
            if options.generate_etags || etag::has_generated(response.headers()) {
                response.extensions_mut().insert(WantsEtag);
            }
            let Omitted(omitted) = response.extensions_mut().get_or_insert_default();
            omitted.extend_from_slice(&options.omitted);
            Ok(response)
        })
    }

    fn read<B>(
        &self,
        mut request: Parts,
        body: B,
        identity: Identity,
        key: Result<RequestKey, Event>,
    ) -> ResponseFuture<S, B, S::Body>
    where
        S: Inner<B>,
        B: Send + 'static,
    {
        let mut key = match key {
            Ok(key) => key,
            Err(reason) => {
                nesting::enter(&mut request, &self.options, identity, Role::Passing);
                return self.bypass(Request::from_parts(request, body), reason);
            }
        };
        let engine = &self.options.engine;
        let now = Instant::now();
        let job = |key, request| {
            let unsent = Unsent { inner: self.inner.clone(), body };
            PendingRequest::new(&self.options, key, identity, request, unsent)
        };
        // The first copy is the response, or a Vary index that leads to the second.
        for _ in 0..2 {
            let Some(copy) = engine.near_hit(key.name.as_bytes(), now) else { break };
            let prepared = Prepared::of_hit(&copy);
            let Ok(stored) = match_variant(&copy, prepared, &mut key, &request.headers) else {
                continue;
            };
            let response = answer::from_copy(
                &copy,
                stored,
                Source::Near,
                RequestHead::of(&request),
                now,
                &self.options,
            );
            engine.count_hit(&copy, Source::Near, now);
            if may_refresh(&request, &copy, now) {
                engine.refresh(&copy, self.options.timeouts, || job(key, request));
            }
            return ResponseFuture::ready(response);
        }
        ResponseFuture::working(Box::new(job(key, request)).answer())
    }

    fn other_method<B>(&self, request: Request<B>) -> ResponseFuture<S, B, S::Body>
    where
        S: Inner<B>,
        B: Send + 'static,
    {
        let method = request.method();
        if method.is_safe() || method == "QUERY" || method == Method::CONNECT {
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
            Event::BypassMethod => request.method() == Method::CONNECT,
            Event::BypassRequest => switches_protocol(request.headers()),
            _ => false,
        };
        let status = (!is_other_protocol).then(|| status::bypassed(reason));
        ResponseFuture::passing(self.inner.clone(), request, status)
    }
}

impl<S: fmt::Debug> fmt::Debug for Stampede<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stampede").field("inner", &self.inner).finish_non_exhaustive()
    }
}
