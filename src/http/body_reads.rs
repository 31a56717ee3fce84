//! The layer for reads that carry a body. It buffers the body and puts its digest on the request,
//! and the plain layer inside it does the rest.

use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::request::Parts;
use http::{Method, Request, Response};
use http_body::Body;
use tower::{BoxError, Layer, Service};

use super::body::ResponseBody;
use super::future::ResponseFuture;
use super::key::BodyDigest;
use super::layer::StampedeLayer;
use super::request_body::{BodyLimits, RequestBody, Room, Unbuffered};
use super::service::Stampede;
use super::write::{Effect, SharedEffect};
use crate::store::Digest;

type IsCandidate = dyn Fn(&Parts) -> bool + Send + Sync;
type BodyKey = dyn Fn(&Parts, &Bytes) -> Option<Digest> + Send + Sync;

#[derive(Clone)]
struct BodyRules {
    is_candidate: Arc<IsCandidate>,
    key: Option<Arc<BodyKey>>,
    config: BodyLimits,
}

impl StampedeLayer {
    /// Also caches the POST and QUERY requests for which `is_read` holds, keyed on their body.
    ///
    /// Their bodies are buffered, so `is_read` must not hold for uploads or streaming calls. Such a
    /// request invalidates nothing, and [`invalidate_url`](crate::Cache::invalidate_url) covers every body.
    ///
    /// ```
    /// # use axum::{Router, routing::post};
    /// # use tower_stampede::StampedeLayer;
    /// # fn app(layer: StampedeLayer) -> Router {
    /// Router::new()
    ///     .route("/search", post(async |query: String| query))
    ///     .layer(layer.body_reads(|request| request.uri.path() == "/search"))
    /// # }
    /// ```
    pub fn body_reads(
        self,
        is_read: impl Fn(&Parts) -> bool + Send + Sync + 'static,
    ) -> BodyReadLayer {
        let config = BodyLimits { size: 256 << 10, time: Duration::from_secs(5) };
        let rules = BodyRules { is_candidate: Arc::new(is_read), key: None, config };
        BodyReadLayer { layer: self, rules: Arc::new(rules) }
    }
}

/// A [`StampedeLayer`] that also caches reads with a body. [`StampedeLayer::body_reads`] makes it.
#[derive(Clone)]
#[must_use]
pub struct BodyReadLayer {
    layer: StampedeLayer,
    rules: Arc<BodyRules>,
}

impl BodyReadLayer {
    /// Puts what `key` returns in the place of the body in the key. With `None` the request is a
    /// write, as a GraphQL mutation is.
    pub fn body_key<K: AsRef<[u8]>>(
        mut self,
        key: impl Fn(&Parts, &Bytes) -> Option<K> + Send + Sync + 'static,
    ) -> Self {
        Arc::make_mut(&mut self.rules).key =
            Some(Arc::new(move |request, body| key(request, body).map(Digest::of)));
        self
    }

    /// How much of a request body is buffered, and for how long: 256 KiB and 5 s by default. A request
    /// beyond either passes through whole. With a [`body_key`](Self::body_key), which has not seen it, a
    /// POST then counts as a write.
    ///
    /// A process buffers at most 64 MiB of bodies over 16 KiB. A request that finds no room within
    /// `time` passes through too.
    pub fn max_request_body(mut self, bytes: usize, time: Duration) -> Self {
        Arc::make_mut(&mut self.rules).config = BodyLimits { size: bytes, time };
        self
    }
}

impl<S> Layer<S> for BodyReadLayer {
    type Service = BodyRead<S>;

    fn layer(&self, inner: S) -> BodyRead<S> {
        BodyRead { inner: self.layer.layer(inner), rules: self.rules.clone() }
    }
}

/// The service that a [`BodyReadLayer`] makes. Its inner service gets a [`RequestBody`].
#[derive(Clone)]
pub struct BodyRead<S> {
    inner: Stampede<S>,
    rules: Arc<BodyRules>,
}

impl<S> BodyRead<S> {
    /// Returns a reference to the inner service.
    pub fn get_ref(&self) -> &S {
        self.inner.get_ref()
    }

    /// Returns a mutable reference to the inner service. Each request gets a clone of that service.
    pub fn get_mut(&mut self) -> &mut S {
        self.inner.get_mut()
    }

    /// Returns the inner service.
    pub fn into_inner(self) -> S {
        self.inner.into_inner()
    }
}

impl<S, ReqBody, ResBody> Service<Request<ReqBody>> for BodyRead<S>
where
    S: Service<Request<RequestBody>, Response = Response<ResBody>> + Clone + Send + 'static,
    S::Error: Send,
    S::Future: Send,
    ReqBody: Body + Send + 'static,
    ReqBody::Error: Into<BoxError>,
    ResBody: Body + Send + 'static,
    ResBody::Error: Into<BoxError>,
{
    type Response = Response<ResponseBody<ResBody>>;
    type Error = S::Error;
    type Future = ResponseFuture<S, RequestBody, ResBody>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<ReqBody>) -> Self::Future {
        let (mut request, body) = request.into_parts();
        let body = RequestBody::new(body);
        if !(request.method == Method::POST || request.method == "QUERY")
            || !(self.rules.is_candidate)(&request)
        {
            return self.inner.call(Request::from_parts(request, body));
        }
        let Self { mut inner, rules } = self.clone();
        let effect = request.extensions.get_or_insert_default::<SharedEffect>().clone();
        effect.set(Effect::AwaitingBody);
        ResponseFuture::working(async move {
            let outer_digest = request.extensions.remove::<BodyDigest>();
            let room = if outer_digest.is_some() { Room::FoundOutside } else { Room::Needed };
            let body = rules.examine(&mut request, body, room, effect).await;
            inner.call(Request::from_parts(request, body)).await
        })
    }
}

impl BodyRules {
    /// Buffers the body. If the request is a read, this puts the body's digest on it.
    async fn examine(
        &self,
        request: &mut Parts,
        mut body: RequestBody,
        room: Room,
        effect: SharedEffect,
    ) -> RequestBody {
        let whole = match body.buffer(self.config, room).await {
            Ok(whole) => whole,
            Err(Unbuffered::Broken) => {
                effect.set(Effect::OnlyNamed);
                return body;
            }
            // Only a `body_key` could have told that the request is a write.
            Err(_) if self.key.is_none() => {
                effect.set(Effect::OnlyNamed);
                return body;
            }
            Err(Unbuffered::NoRoom | Unbuffered::BeyondLimits) => {
                body.report_arrival_to(effect);
                return body;
            }
        };
        let digest = match &self.key {
            Some(key) => key(request, &whole.to_bytes()),
            None => Some(Digest::of(&whole)),
        };
        let Some(digest) = digest else {
            effect.set(Effect::Write);
            return whole.into();
        };
        effect.set(Effect::Read);
        request.extensions.insert(BodyDigest(digest));
        whole.deduplicated(digest).into()
    }
}

impl fmt::Debug for BodyReadLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BodyReadLayer").field("layer", &self.layer).finish_non_exhaustive()
    }
}

impl<S: fmt::Debug> fmt::Debug for BodyRead<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BodyRead").field("inner", &self.inner).finish_non_exhaustive()
    }
}
