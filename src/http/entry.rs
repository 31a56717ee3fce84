//! Makes an entry of a storable response, as its body arrives.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::header::{AGE, DATE, ETAG, SET_COOKIE};
use http::response::Parts;
use http::{HeaderMap, HeaderValue, StatusCode};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::ResponseBody;
use super::body::BoxBody;
use super::key::RequestKey;
use super::key::nesting::Omitted;
use super::options::{Options, StoreIf};
use super::rules::etag::{self, WantsEtag};
use super::rules::grpc::{self, is_grpc};
use super::rules::{Context, Storable, fields};
use super::stored::{GENERATED_ETAG, INNER_LAYER, ResponseHead, Stored, layer_id};
use super::stream::{Collected, Pump, WholeBody};
use crate::cache::{Audience, Draft, Ending, FailureKind, Findings, Output, Stream, Target};
use crate::store::Failure;

/// The body broke off, or reports an error.
const BAD_BODY: Ending = Ending::Failed(FailureKind::Body, Failure::ERROR);

/// How long a response's head waits for a body of known length, so that it can have an `ETag`. Over
/// a network even a small body arrives just after its head.
const ETAG_WAIT: Duration = Duration::from_millis(50);

/// What the compute's own caller gets.
pub(super) struct OwnBody<B> {
    pub body: ResponseBody<B>,
    pub generated_etag: Option<HeaderValue>,
}

/// An entry whose body is still to come.
pub(super) struct PendingEntry {
    target: Arc<Target>,
    storable: Storable,
    head: ResponseHead,
    omitted: Vec<http::HeaderName>,
    /// The response's head, if the whole response has to be judged before anyone shares it.
    judged: Option<Parts>,
    store_if: Option<Arc<StoreIf>>,
    has_fallback: bool,
    needs_etag: bool,
}

impl PendingEntry {
    /// Also gives `response` the `Date` that later callers will see.
    pub(super) fn new(
        options: &Options,
        key: &RequestKey,
        response: &mut Parts,
        storable: Storable,
        context: &Context,
        _: &Findings,
    ) -> Self {
        let mut omitted = response.extensions.get::<Omitted>().cloned().unwrap_or_default().0;
        omitted.extend_from_slice(&options.omitted);
        fields::remove_hop_by_hop(&mut response.headers);
        fields::copy_values(&mut response.headers);
        if fields::date(&response.headers, DATE).is_none()
            && let Ok(now) = HeaderValue::try_from(httpdate::fmt_http_date(context.answered_at))
        {
            let _ = response.headers.try_insert(DATE, now);
        }
        let mut headers = response.headers.clone();
        for name in omitted.iter().chain([&AGE, &GENERATED_ETAG, &INNER_LAYER]) {
            headers.remove(name);
        }
        let wants_etag = options.generate_etags || response.extensions.get::<WantsEtag>().is_some();
        let has_origins_etag = etag::has_origins(response);
        if !has_origins_etag {
            headers.remove(ETAG);
        }
        let head = ResponseHead {
            status: response.status,
            age: storable.age,
            policy: response.extensions.get().copied(),
            headers,
            generated_etag: None,
            inner_layer: None,
            trailers: None,
        };
        let judged =
            (options.store_if.is_some() || is_grpc(&response.headers)).then(|| response.clone());
        Self {
            target: key.name.target(&options.engine.namespace),
            storable,
            head,
            omitted,
            judged,
            store_if: options.store_if.clone(),
            has_fallback: context.has_fallback,
            needs_etag: wants_etag && !has_origins_etag && response.status == StatusCode::OK,
        }
    }

    /// The entry of a HEAD has no body to make an `ETag` of.
    pub(super) fn without_etag(self) -> Self {
        Self { needs_etag: false, ..self }
    }

    /// Returns the body for the compute's own caller. A body that is ready is stored first, so that
    /// this caller is told what really happened. Any other is shared while it streams.
    pub(super) async fn read_body<B>(
        mut self,
        body: BoxBody,
        promised: Option<u64>,
        options: &Options,
    ) -> (OwnBody<B>, Output) {
        let (mut pump, own) =
            Pump::new(body, promised, &options.engine.limits, options.timeouts.compute);
        let collected = if self.needs_etag && (promised.is_some() || own.len.is_some()) {
            timeout(ETAG_WAIT, self.collect(&mut pump)).await.ok()
        } else {
            self.collect(&mut pump).now_or_never()
        };
        let generated_etag = self.head.generated_etag.clone();
        let own_body = |body| OwnBody { body, generated_etag };
        let ending = match collected {
            Some(Collected::Whole(chunks, trailers)) if chunks.len() <= 1 => {
                let data = chunks.first().cloned().unwrap_or_default();
                let body = WholeBody::new(data, trailers.clone()).send(&options.engine.limits);
                return (own_body(body), self.judge(chunks, trailers).into());
            }
            collected => collected.and_then(|collected| self.ending(collected)),
        };
        if let Some(ending) = ending {
            if pump.needs_relay() {
                tokio::spawn(pump.relay());
            }
            return (own_body(ResponseBody::streaming(own)), ending.into());
        }

        let mut head = self.draft(Vec::new(), None);
        let mut shared = own.clone();
        shared.hidden_trailers = self.hidden_trailers().cloned().collect();
        head.live_body = Some(Arc::new(shared));
        let (report, collected) = oneshot::channel();
        let broken = |_| Some(BAD_BODY);
        let stream = Stream {
            head,
            audience: if self.judged.is_some() { Audience::Nobody } else { Audience::Everyone },
            collected: collected.map(move |ending| ending.unwrap_or_else(broken)).boxed(),
            drained: pump.drain().boxed(),
            origin_idle: pump.origin_idle().boxed(),
            pump: Some(Box::pin(async move {
                let collected = self.collect(&mut pump).await;
                let _ = report.send(self.ending(collected));
                pump.relay().await;
            })),
        };
        (own_body(ResponseBody::streaming(own)), Output::Streaming(Box::new(stream)))
    }

    async fn collect(&mut self, pump: &mut Pump) -> Collected {
        let collected = pump.collect().await;
        if self.needs_etag
            && let Collected::Whole(body, _) = &collected
        {
            self.head.generated_etag =
                etag::generate(&self.target.key.variant, &self.head.headers, body);
        }
        collected
    }

    /// Returns `None` for a body that goes on but cannot be stored.
    fn ending(&self, collected: Collected) -> Option<Ending> {
        match collected {
            Collected::Whole(chunks, trailers) => Some(self.judge(chunks, trailers)),
            Collected::Broken => Some(BAD_BODY),
            Collected::Oversize if self.judged.is_none() => None,
            // The body may only have stalled, which must not cost the stale copy.
            Collected::Oversize if self.has_fallback => Some(BAD_BODY),
            Collected::Oversize => Some(Ending::Unshareable),
        }
    }

    /// Turns down a response that reports an error in spite of its status.
    fn judge(&self, body: Vec<Bytes>, trailers: Option<Box<HeaderMap>>) -> Ending {
        let Some(head) = &self.judged else { return Ending::Value(self.draft(body, trailers)) };
        if is_grpc(&head.headers)
            && let Some(error) = grpc::error_at_end(head.status, &head.headers, trailers.as_deref())
        {
            return error.into();
        }
        let is_accepted = self
            .store_if
            .as_ref()
            .is_none_or(|accept| accept(head, &body.concat(), trailers.as_deref()));
        if is_accepted {
            Ending::Value(self.draft(body, trailers))
        } else if self.has_fallback {
            BAD_BODY
        } else {
            Ending::Declined { gone: false }
        }
    }

    /// Clients take no cookie from a trailer, but a cache must not hand one round either.
    fn hidden_trailers(&self) -> impl Iterator<Item = &http::HeaderName> {
        self.omitted.iter().chain([&SET_COOKIE])
    }

    pub(super) fn draft(
        &self,
        body: Vec<Bytes>,
        mut trailers: Option<Box<HeaderMap>>,
    ) -> Box<Draft> {
        if let Some(trailers) = &mut trailers {
            for name in self.hidden_trailers() {
                trailers.remove(name);
            }
        }
        let Storable { lifetime, early_refresh, vary, tags, .. } = &self.storable;
        Box::new(Draft {
            target: self.target.clone(),
            meta: Stored::encode(vary, Some(&ResponseHead { trailers, ..self.head.clone() })),
            index_meta: Stored::encode(vary, None),
            body,
            live_body: None,
            lifetime: *lifetime,
            ended: None,
            early_refresh: *early_refresh,
            is_not_found: self.head.status.is_client_error(),
            may_be_stored: true,
            tags: tags.clone(),
        })
    }
}
