//! The HTTP job's compute: forwards the request, and makes an entry of the response.

use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, ETAG, LAST_MODIFIED};
use http::response::Parts;
use http::{HeaderMap, Method, Request, Response, StatusCode};
use http_body::Body;
use tokio::time::Instant;
use tower::BoxError;

use super::address::{self, Watch};
use super::body::{BoxBody, ResponseBody};
use super::entry::{OwnBody, PendingEntry};
use super::forwarded::{Fate, Forwarded};
use super::inner::Inner;
use super::key::RequestKey;
use super::key::nesting::OuterLayer;
use super::rules::request::{forbids_storing, remove_upgrade_offer};
use super::rules::{self, Context, Storable, conditional, etag, fields, grpc, tokens};
use super::shared_request::{
    has_own_demands, make_shareable, may_answer_own_demand, offer_readable_codings,
};
use super::status::Forward;
use super::stored::{ResponseHead, Stored};
use super::stream::WholeBody;
use super::tags::call_tagged;
use super::{losses, named};
use crate::engine::{ComputeInput, Outcome, Output};
use crate::route::Route;
use crate::stats::{Event, FailureKind};
use crate::store::{Failure, OutcomeRecord};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Revalidation {
    None,
    /// The response is the copy, with the headers of the 304.
    Confirmed,
    /// The response is the copy as it was: the 304 named another validator, and so renews nothing.
    Mismatched,
}

struct StoredResponse {
    head: ResponseHead,
    body: Bytes,
}

/// Why a response is not stored.
struct Refusal {
    why: Event,
    /// What it means for the waiters.
    outcome: OutcomeRecord,
}

/// One request's way to the inner service.
pub(super) struct Compute {
    pub layer: Arc<OuterLayer>,
    pub key: RequestKey,
    pub route: Route,
    pub input: ComputeInput,
}

/// The request as its client sent it.
struct Asked {
    method: Method,
    headers: HeaderMap,
    at: SystemTime,
    watch: Option<Arc<Watch>>,
}

impl Compute {
    pub(super) async fn run<S: Inner<B>, B: Send + 'static>(
        mut self,
        inner: S,
        request: Request<B>,
    ) -> (Result<Forwarded<S::Body>, S::Error>, Output) {
        let (asked, request) = self.prepare(request);
        let forwarded = self.forward(inner, request, &asked).await;
        let invalidating = forwarded.as_ref().ok();
        let invalidating =
            invalidating.and_then(|(it, _)| named::invalidate_for_read(&self.layer, it));
        let has_invalidated = invalidating.is_some();
        if let Some(invalidating) = invalidating {
            invalidating.await;
        }
        if self.layer.is_taken_over() {
            self.input.findings.note_taken_over();
            let fate = Fate::TakenOver;
            let forwarded =
                forwarded.map(|(response, _)| Forwarded { response, forward: Forward::Miss, fate });
            return (forwarded, Outcome::Unshareable.into());
        }
        let (response, revalidation) = match forwarded {
            Ok(forwarded) => forwarded,
            Err(error) => {
                return (Err(error), Outcome::Failed(FailureKind::Error, Failure::ERROR).into());
            }
        };
        let forward = match (&self.input.copy, revalidation) {
            (_, Revalidation::Confirmed) => Forward::Revalidated,
            (_, Revalidation::Mismatched) if !self.input.permit.is_shared() => Forward::Revalidated,
            (Some(_), _) => Forward::Stale,
            (None, _) => Forward::Miss,
        };
        let (mut head, body) = response.into_parts();
        let context = self.context(&asked, has_invalidated);
        let judged = if self.keeps_own_demands(&asked.headers) && may_answer_own_demand(head.status)
        {
            // A 304 or a 416, say, is no answer for the key's other callers, who start again.
            Err(Refusal { why: Event::UnstoredStatus, outcome: OutcomeRecord::Voided })
        } else {
            self.judge(&head, &context, revalidation)
        };
        let (body, fate, output) = match judged {
            Ok(storable) => self.store(&mut head, body, storable, &context, asked).await,
            Err(Refusal { why, outcome }) => {
                self.input.findings.refuse(why);
                let body = self.without_body_if_head(&mut head, body, &asked);
                if !matches!(outcome, OutcomeRecord::Voided) {
                    self.input.findings.note_unstorable(head.status.as_u16());
                }
                (body, Fate::Unstored(why), Output::Ended(outcome.into()))
            }
        };
        let fate = if !self.input.permit.is_shared() {
            Fate::Alone
        } else if self.is_shadow() {
            Fate::Shadow
        } else {
            fate
        };
        (Ok(Forwarded { response: Response::from_parts(head, body), forward, fate }), output)
    }

    fn is_shadow(&self) -> bool {
        self.layer.options.engine.config.shadow
    }

    /// Whether the request reaches the origin with a condition or a deadline, although it may fill.
    pub(super) fn keeps_own_demands(&self, request: &HeaderMap) -> bool {
        self.is_shadow() && self.input.permit.is_shared() && has_own_demands(request)
    }

    fn prepare<B>(&self, request: Request<B>) -> (Asked, Request<B>) {
        let (mut head, body) = request.into_parts();
        let asked = Asked {
            method: head.method.clone(),
            headers: head.headers.clone(),
            at: SystemTime::now(),
            watch: address::watch(&head, &self.layer, self.input.target.key.variant),
        };
        remove_upgrade_offer(&mut head.headers);
        if self.input.permit.is_shared() {
            make_shareable(&mut head, &self.layer.options);
            if asked.watch.is_some() {
                offer_readable_codings(&mut head.headers);
            }
        }
        (asked, Request::from_parts(head, body))
    }

    /// Calls the inner service, which is readied only now so that hits and waiters take none of its
    /// capacity. It revalidates the old copy, unless the request has conditions of its own or a body.
    async fn forward<S: Inner<B>, B>(
        &self,
        inner: S,
        mut request: Request<B>,
        asked: &Asked,
    ) -> Result<(Response<ResponseBody<S::Body>>, Revalidation), S::Error> {
        let engine = &self.layer.options.engine;
        let headers = request.headers_mut();
        let mut revalidated = None;
        if let Some(copy) = &self.input.copy
            && !asked.has_body()
            && !conditional::has_conditions(headers)
            && let Some(Stored { head: Some(head), .. }) = Stored::decode(&copy.content.entry)
            && head.status.is_success()
            && (head.headers.contains_key(ETAG) || head.headers.contains_key(LAST_MODIFIED))
            && Box::pin(engine.may_revalidate(copy)).await
            && conditional::add_validators(headers, &head.headers)
        {
            revalidated = Some(StoredResponse { head, body: copy.content.entry.body.clone() });
        }
        self.layer.note_edits(asked.method.clone(), &asked.headers, headers);

        let mut response = call_tagged(inner, request).await?.map(ResponseBody::passed);

        let is_unchanged =
            response.status() == StatusCode::NOT_MODIFIED && !self.layer.is_taken_over();
        let Some(StoredResponse { head, body }) = revalidated.filter(|_| is_unchanged) else {
            return Ok((response, Revalidation::None));
        };
        let updated =
            conditional::updated(head.headers.clone(), std::mem::take(response.headers_mut()));
        let revalidation =
            if updated.is_some() { Revalidation::Confirmed } else { Revalidation::Mismatched };
        if let Some(copy) = self.input.copy.as_ref().filter(|_| updated.is_some()) {
            engine.note_revalidated(copy);
        }
        *response.status_mut() = head.status;
        *response.headers_mut() = updated.unwrap_or(head.headers);
        *response.body_mut() = if self.input.permit.is_shared() {
            // The body goes into the new entry before it goes to a client.
            ResponseBody::whole(body, head.trailers)
        } else {
            WholeBody::new(body, head.trailers).send(&engine.config)
        };
        if let Some(policy) = head.policy {
            response.extensions_mut().get_or_insert(policy);
        }
        Ok((response, revalidation))
    }

    fn context(&self, asked: &Asked, has_invalidated: bool) -> Context {
        let options = &self.layer.options;
        Context {
            policy: options.policy,
            control_header: options.control_header.clone(),
            private: self.key.private,
            has_fallback: self.input.copy.as_ref().is_some_and(|copy| copy.is_fallback()),
            has_body: asked.has_body(),
            has_invalidated,
            asked_at: asked.at,
            answered_at: SystemTime::now(),
        }
    }

    /// Applies the rules for storing, and those that need the layer's options or the old copy.
    fn judge(
        &self,
        head: &Parts,
        context: &Context,
        revalidation: Revalidation,
    ) -> Result<Storable, Refusal> {
        let Self { layer, input, .. } = self;
        if revalidation == Revalidation::Mismatched {
            return Err(Refusal {
                why: Event::UnstoredValidator,
                outcome: OutcomeRecord::Declined { gone: true },
            });
        }
        if let Some(outcome) = grpc::error_in_head(&head.headers) {
            return Err(Refusal { why: Event::UnstoredRejected, outcome });
        }
        let refusal =
            |why| Refusal { why, outcome: rules::outcome_if_unstored(head.status, &head.headers) };
        let mut storable = rules::judge(head, context).map_err(refusal)?;
        let options = &layer.options;
        if !context.private
            && let Some(header) =
                tokens::find(&head.headers, &options.credentials.declared, &options.omitted)
        {
            losses::note_token(options, &self.route, header);
            return Err(refusal(Event::UnstoredToken));
        }
        // Error pages seldom carry `Vary`. Stored without it, this one would be served for all variants.
        if !input.target.is_base() && storable.vary.is_empty() && head.status.as_u16() >= 400 {
            return Err(refusal(Event::UnstoredVary));
        }
        // A 304 need not name the tags again.
        if let Some(copy) = input.copy.as_ref().filter(|_| revalidation == Revalidation::Confirmed)
        {
            storable.tags.extend(copy.head().named_tags());
        }
        storable.tags.sort_by_key(|tag| tag.digest);
        storable.tags.dedup_by_key(|tag| tag.digest);
        Ok(storable)
    }

    /// Offers a storable response to the engine. Also returns the body for the compute's own caller.
    async fn store<B: Body<Error: Into<BoxError>> + Send + 'static>(
        &mut self,
        head: &mut Parts,
        body: ResponseBody<B>,
        storable: Storable,
        context: &Context,
        asked: Asked,
    ) -> (ResponseBody<B>, Fate, Output) {
        let options = &*self.layer.options;
        let findings = &self.input.findings;
        let is_head = asked.method == Method::HEAD;
        let body = self.without_body_if_head(head, body, &asked);
        let fresh_until =
            Instant::now() + storable.lifetime.fresh.min(options.engine.config.max_lifetime);
        self.key.select(&storable.vary, &asked.headers, options);
        // In the shadow, the caller's own response gains and loses no header.
        let mut copy_of_head = self.is_shadow().then(|| head.clone());
        let head = copy_of_head.as_mut().unwrap_or(head);
        let mut entry = PendingEntry::new(options, &self.key, head, storable, context, findings);
        if !self.input.permit.is_shared() {
            // Only its body could show that the page is fit for sharing again, and that is not read.
            let is_suspect = asked.watch.is_some_and(|watch| watch.follows_sighting());
            let outcome = if is_suspect {
                Outcome::Unshareable
            } else {
                Outcome::Value(entry.draft(Vec::new(), None))
            };
            return (body, Fate::Alone, outcome.into());
        }
        if !self.input.permit.is_only_compared() {
            let family = self.input.target.key.family;
            let keyed = &self.key.keyed_headers;
            losses::note_miss(options, &self.route, family, keyed, &asked.headers, fresh_until);
        }

        if is_head {
            entry.go_without_etag();
        } else if etag::asks_for_generated(&asked.headers) {
            entry.wait_for_etag();
        }
        if forbids_storing(&asked.headers) {
            entry.share_without_storing();
        }
        let promised = fields::content_length(&head.headers)
            .filter(|_| !is_head && head.status != StatusCode::NO_CONTENT);
        let is_too_large =
            promised.unwrap_or(body.size_hint().lower()) > options.engine.config.max_body as u64;
        let mut body: BoxBody = Box::pin(body);
        if let Some(watch) = asked.watch {
            body = match entry.watch(watch, body) {
                Ok(watched) => watched,
                Err(unreadable) => {
                    findings.refuse(Event::UnstoredAddress);
                    let fate = Fate::Unstored(Event::UnstoredAddress);
                    return (ResponseBody::boxed(unreadable), fate, Outcome::Unshareable.into());
                }
            };
        }
        let (OwnBody { body, generated_etag }, output) =
            entry.read_body(body, promised, options).await;
        let why = findings.refusal().or(match output {
            Output::Ended(Outcome::Failed(FailureKind::Status, _)) => Some(Event::UnstoredRejected),
            Output::Ended(Outcome::Failed(..)) => Some(Event::UnstoredBroken),
            Output::Ended(Outcome::Declined { .. }) => Some(Event::UnstoredRejected),
            Output::Ended(Outcome::Unshareable) => Some(Event::UnstoredStream),
            _ if is_too_large => Some(Event::UnstoredStream),
            _ => None,
        });
        if let Some(etag) = generated_etag.filter(|_| why.is_none()) {
            let _ = head.headers.try_insert(ETAG, etag);
        }
        (body, why.map_or(Fate::Stored, Fate::Unstored), output)
    }

    /// The holder of a HEAD was forwarded as a GET, and keeps only the length of the body.
    fn without_body_if_head<B: Body<Error: Into<BoxError>>>(
        &self,
        head: &mut Parts,
        body: ResponseBody<B>,
        asked: &Asked,
    ) -> ResponseBody<B> {
        if asked.method != Method::HEAD || !self.input.permit.is_shared() {
            return body;
        }
        if let Some(len) = body.size_hint().exact().filter(|len| *len > 0) {
            let _ = head.headers.try_insert(CONTENT_LENGTH, len.into());
        }
        ResponseBody::empty()
    }
}

impl Asked {
    fn has_body(&self) -> bool {
        !matches!(self.method, Method::GET | Method::HEAD)
    }
}
