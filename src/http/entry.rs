//! Makes an entry of a storable response, as its body arrives.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::header::{AGE, DATE, ETAG, SET_COOKIE};
use http::response::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use http_body::Frame;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::address::Watch;
use super::body::{BoxBody, ResponseBody};
use super::key::RequestKey;
use super::lists::{is_about_one_request, is_token_header};
use super::options::{Options, StoreIf};
use super::rules::grpc::{self, is_grpc};
use super::rules::{Context, Storable, etag, fields};
use super::stored::{GENERATED_ETAG, ResponseHead, Stored};
use super::stream::{Collected, FrameFilter, Pump, WholeBody};
use crate::engine::{Audience, Draft, Findings, Outcome, Output, Stream};
use crate::error::LONGEST;
use crate::stats::{Event, FailureKind};
use crate::store::{Digest, Failure, Target};

/// The body broke off, or reports an error.
const BAD_BODY: Outcome = Outcome::Failed(FailureKind::Body, Failure::ERROR);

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
    omitted: Vec<HeaderName>,
    /// The response's head, if the whole response has to be judged before anyone shares it.
    judged: Option<Parts>,
    store_if: Vec<Arc<StoreIf>>,
    watch: Option<Arc<Watch>>,
    findings: Arc<Findings>,
    has_fallback: bool,
    may_be_stored: bool,
    needs_etag: bool,
    /// Whether the head waits for the `ETag` however long the body takes.
    waits_for_etag: bool,
}

impl PendingEntry {
    /// Also gives `response` the `Date` that later callers will see.
    pub(super) fn new(
        options: &Options,
        key: &RequestKey,
        response: &mut Parts,
        storable: Storable,
        context: &Context,
        findings: &Arc<Findings>,
    ) -> Self {
        fields::remove_hop_by_hop(&mut response.headers);
        fields::copy_values(&mut response.headers);
        if fields::date(&response.headers, DATE).is_none()
            && let Ok(now) = HeaderValue::try_from(httpdate::fmt_http_date(context.answered_at))
        {
            let _ = response.headers.try_insert(DATE, now);
        }
        let mut headers = response.headers.clone();
        fields::remove_if(&mut headers, |name| {
            options.omitted.contains(name)
                || [AGE, GENERATED_ETAG].contains(name)
                || is_about_one_request(name.as_str())
        });
        let head = ResponseHead {
            status: response.status,
            age: storable.age,
            policy: response.extensions.get().copied(),
            headers,
            generated_etag: None,
            trailers: None,
        };
        let judged =
            (!options.store_if.is_empty() || is_grpc(&response.headers)).then(|| response.clone());
        Self {
            target: key.name.target(&options.engine.namespace),
            storable,
            head,
            omitted: options.omitted.clone(),
            judged,
            store_if: options.store_if.clone(),
            watch: None,
            findings: findings.clone(),
            has_fallback: context.has_fallback,
            may_be_stored: true,
            needs_etag: options.generate_etags
                && response.status == StatusCode::OK
                && !response.headers.contains_key(ETAG),
            waits_for_etag: false,
        }
    }

    /// The entry of a HEAD has no body to make an `ETag` of.
    pub(super) fn go_without_etag(&mut self) {
        self.needs_etag = false;
    }

    /// For a request whose condition names a generated `ETag`, and would fail without one.
    pub(super) fn wait_for_etag(&mut self) {
        self.waits_for_etag = self.needs_etag;
    }

    pub(super) fn share_without_storing(&mut self) {
        self.may_be_stored = false;
        self.findings.refuse(Event::UnstoredNoStore);
    }

    /// Has the response searched for its caller's address. Returns `Err` if the body cannot be.
    pub(super) fn watch(&mut self, watch: Arc<Watch>, body: BoxBody) -> Result<BoxBody, BoxBody> {
        watch.search_fields(&self.head.headers);
        self.watch.insert(watch).search_body(&self.head.headers, body)
    }

    /// Returns the body for the compute's own caller. A body that is ready is stored first, so that
    /// this caller is told what really happened. Any other is shared while it streams.
    pub(super) async fn read_body<B>(
        mut self,
        body: BoxBody,
        promised: Option<u64>,
        options: &Options,
    ) -> (OwnBody<B>, Output) {
        let config = &options.engine.config;
        // In the shadow, the caller's body is neither held back nor cut off.
        let stall_limit = if config.shadow { LONGEST } else { options.timeouts.compute };
        let (mut pump, own) = Pump::new(body, promised, config, stall_limit);
        let collected = if config.shadow {
            self.collect(&mut pump).now_or_never()
        } else if self.waits_for_etag {
            Some(self.collect(&mut pump).await)
        } else if self.needs_etag && (promised.is_some() || own.len.is_some()) {
            timeout(ETAG_WAIT, self.collect(&mut pump)).await.ok()
        } else {
            self.collect(&mut pump).now_or_never()
        };
        let generated_etag = self.head.generated_etag.clone();
        let own_body = |body| OwnBody { body, generated_etag };
        // A whole body states its length, which in the shadow would add a header.
        let may_state_len = !config.shadow || own.len.is_some();
        let outcome = match collected {
            Some(Collected::Whole(chunks, trailers)) if chunks.len() <= 1 && may_state_len => {
                let data = chunks.first().cloned().unwrap_or_default();
                let body = WholeBody::new(data, trailers.clone()).send(&options.engine.config);
                return (own_body(body), self.judge(chunks, trailers).into());
            }
            collected => collected.and_then(|collected| self.outcome(collected)),
        };
        if let Some(outcome) = outcome {
            if pump.needs_relay() {
                tokio::spawn(pump.relay());
            }
            return (own_body(own.into_body()), outcome.into());
        }

        let mut head = self.draft(Vec::new(), None);
        let mut shared = own.clone();
        shared.filter = Some(self.filter_for_waiters());
        head.live_body = Some(Arc::new(shared));
        let (report, collected) = oneshot::channel();
        let broken = |_| Some(BAD_BODY);
        let stream = Stream {
            head,
            audience: self.audience(),
            collected: collected.map(move |outcome| outcome.unwrap_or_else(broken)).boxed(),
            drained: pump.drain().boxed(),
            origin_idle: pump.origin_idle().boxed(),
            pump: Some(Box::pin(async move {
                let collected = self.collect(&mut pump).await;
                let _ = report.send(self.outcome(collected));
                pump.relay().await;
            })),
        };
        (own_body(own.into_body()), Output::Streaming(Box::new(stream)))
    }

    fn audience(&self) -> Audience {
        if self.judged.is_some() {
            Audience::Nobody
        } else if self.watch.is_some() {
            Audience::Holder
        } else {
            Audience::Everyone
        }
    }

    /// A body that is too large or too slow to store is shared before its end has been searched. If
    /// the address comes later, the waiters' bodies break off before it.
    fn filter_for_waiters(&self) -> FrameFilter {
        let omitted = self.omitted.clone();
        let watch = self.watch.clone();
        Arc::new(move |frame: &mut Frame<Bytes>| {
            if watch.as_ref().is_some_and(|watch| watch.has_found_own()) {
                return Err("the shared response shows another caller's address".into());
            }
            if let Some(trailers) = frame.trailers_mut() {
                hide_trailers(trailers, &omitted);
            }
            Ok(())
        })
    }

    async fn collect(&mut self, pump: &mut Pump) -> Collected {
        let collected = pump.collect().await;
        if self.needs_etag
            && let Collected::Whole(body, _) = &collected
        {
            // The name has no version, so a page that a deploy leaves as it is keeps its `ETag`.
            let variant = Digest::of(&self.target.name);
            self.head.generated_etag = etag::generate(&variant, &self.head.headers, body);
        }
        collected
    }

    /// Returns `None` for a body that goes on but cannot be stored.
    fn outcome(&self, collected: Collected) -> Option<Outcome> {
        match collected {
            Collected::Whole(chunks, trailers) => Some(self.judge(chunks, trailers)),
            Collected::Broken => Some(BAD_BODY),
            Collected::Oversize if self.judged.is_none() => {
                let watch = self.watch.as_ref()?;
                if watch.has_found_own() {
                    return self.outcome_if_address_is_shown();
                }
                watch.depended_on_address().then_some(Outcome::Unshareable)
            }
            // The body may only have stalled, which must not cost the stale copy.
            Collected::Oversize if self.has_fallback => Some(BAD_BODY),
            Collected::Oversize => Some(Outcome::Unshareable),
        }
    }

    fn outcome_if_address_is_shown(&self) -> Option<Outcome> {
        let sighting = self.watch.as_ref()?.conclude()?;
        self.findings.refuse(Event::UnstoredAddress);
        // After a voided compute the waiters start again, and the stale copy stays.
        Some(if sighting.depends_on_address { Outcome::Unshareable } else { Outcome::Voided })
    }

    /// Turns down a response that shows its caller's address, or reports an error in spite of its status.
    fn judge(&self, body: Vec<Bytes>, trailers: Option<Box<HeaderMap>>) -> Outcome {
        if let Some(outcome) = self.outcome_if_address_is_shown() {
            return outcome;
        }
        let Some(head) = &self.judged else { return Outcome::Value(self.draft(body, trailers)) };
        if is_grpc(&head.headers)
            && let Some(error) = grpc::error_at_end(head.status, &head.headers, trailers.as_deref())
        {
            return error.into();
        }
        let is_accepted =
            self.store_if.iter().all(|accept| accept(head, &body.concat(), trailers.as_deref()));
        if is_accepted {
            Outcome::Value(self.draft(body, trailers))
        } else if self.has_fallback {
            BAD_BODY
        } else {
            Outcome::Declined { gone: false }
        }
    }

    pub(super) fn draft(
        &self,
        body: Vec<Bytes>,
        mut trailers: Option<Box<HeaderMap>>,
    ) -> Box<Draft> {
        if let Some(trailers) = &mut trailers {
            hide_trailers(trailers, &self.omitted);
        }
        let Storable { lifetime, early_refresh, vary, tags, .. } = &self.storable;
        // A process without notes shares the entries that only `Vary` selects. It would take notes for
        // tags, and the entry would then end with the tag record.
        let is_not_in_vary = |name: &&str| !vary.iter().any(|header| header == *name);
        let keyed_headers = self.target.texts(b'v').filter(is_not_in_vary);
        Box::new(Draft {
            keyed_headers: keyed_headers.map(str::to_owned).collect(),
            target: self.target.clone(),
            meta: Stored::encode(vary, Some(&ResponseHead { trailers, ..self.head.clone() })),
            index_meta: Stored::encode(vary, None),
            body,
            live_body: None,
            lifetime: *lifetime,
            ended: None,
            early_refresh: *early_refresh,
            may_be_stored: self.may_be_stored,
            tags: tags.clone(),
        })
    }
}

/// Clients take no cookie from a trailer, but a cache must not hand one round either.
fn hide_trailers(trailers: &mut HeaderMap, omitted: &[HeaderName]) {
    fields::remove_if(trailers, |name| {
        name == SET_COOKIE
            || omitted.contains(name)
            || is_token_header(name.as_str())
            || is_about_one_request(name.as_str())
    });
}
