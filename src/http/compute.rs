//! The HTTP job's compute: forwards the request, and makes an entry of the response.

use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, ETAG, LAST_MODIFIED};
use http::response::Parts;
use http::{Method, Request, Response, StatusCode};
use http_body::Body;
use tokio_util::sync::CancellationToken;

use super::ResponseBody;
use super::answer::{self, RequestHead};
use super::entry::{OwnBody, PendingEntry};
use super::inner::Inner;
use super::key::RequestKey;
use super::options::Options;
use super::rules::conditional::{self, CONDITIONS};
use super::rules::request::remove_upgrade_offer;
use super::rules::{self, Context, Storable, fields, grpc};
use super::status::{self, Forward};
use super::stored::{ResponseHead, Stored};
use super::stream::WholeBody;
use super::tags::call_tagged;
use crate::cache::{ComputeInput, Ending, Event, FailureKind, Output, Unstored};
use crate::store::{Failure, Outcome};

/// The inner service's response, on its way to the caller whose request it answers.
pub(super) struct Forwarded<B> {
    response: Response<ResponseBody<B>>,
    forward: Forward,
    /// Whether the response is stored, or the reason why not. `None` if it was never to be shared.
    stored: Option<Result<(), Event>>,
}

impl<B> Forwarded<B> {
    pub(super) fn status(&self) -> StatusCode {
        self.response.status()
    }

    pub(super) fn into_response(
        self,
        request: RequestHead<'_>,
        unstored: Option<Unstored>,
    ) -> Response<ResponseBody<B>> {
        let Self { mut response, forward, stored } = self;
        let status = match stored {
            Some(Ok(())) if unstored == Some(Unstored::Voided) => {
                status::computed(forward, Err(Event::UnstoredVoided))
            }
            Some(Ok(())) if unstored == Some(Unstored::Oversize) => {
                status::computed(forward, Err(Event::UnstoredStream))
            }
            Some(Ok(())) if unstored == Some(Unstored::Rejected) => {
                status::computed(forward, Err(Event::UnstoredRejected))
            }
            Some(stored) => status::computed(forward, stored),
            None if forward == Forward::Revalidated => status::REVALIDATED,
            None => status::bypassed(Event::BypassUnshareable),
        };
        status::append(response.headers_mut(), status);
        // Unless the layer changed the request, the service has already dealt with its conditions.
        if stored.is_some() || forward == Forward::Revalidated {
            answer::fit(&mut response, request);
        }
        response
    }
}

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
    outcome: Outcome,
}

pub(super) async fn compute<S: Inner<B>, B: Send + 'static>(
    options: Arc<Options>,
    mut key: RequestKey,
    inner: S,
    mut request: Request<B>,
    input: ComputeInput,
    handover: CancellationToken,
) -> (Result<Forwarded<S::Body>, S::Error>, Output) {
    let request_headers = request.headers().clone();
    let is_head = request.method() == Method::HEAD;
    remove_upgrade_offer(request.headers_mut());
    let has_body = !is_head && request.method() != Method::GET;
    if input.is_shared && !has_body {
        // The waiters need the whole response, whatever this caller asked for.
        *request.method_mut() = Method::GET;
        for name in CONDITIONS {
            request.headers_mut().remove(name);
        }
    }
    request.extensions_mut().insert(input.findings.clone());
    let asked_at = SystemTime::now();
    let (response, revalidation) = match forward(&options, inner, request, &input).await {
        Ok(forwarded) => forwarded,
        Err(error) => {
            return (Err(error), Ending::Failed(FailureKind::Error, Failure::ERROR).into());
        }
    };
    if let Some(copy) = input.copy.as_ref().filter(|_| revalidation == Revalidation::Confirmed) {
        options.engine.note_revalidated(copy);
    }
    let has_fallback = input.copy.as_ref().is_some_and(|copy| copy.is_fallback());
    let context = Context {
        policy: options.policy,
        control_header: options.control_header.clone(),
        private: key.private,
        has_fallback,
        has_body,
        is_taken_over: handover.is_cancelled(),
        asked_at,
        answered_at: SystemTime::now(),
    };
    let forward = match (&input.copy, revalidation) {
        (_, Revalidation::Confirmed) => Forward::Revalidated,
        (_, Revalidation::Mismatched) if !input.is_shared => Forward::Revalidated,
        (Some(_), _) => Forward::Stale,
        (None, _) => Forward::Miss,
    };
    let forwarded = |head, body, stored| {
        let stored = Some(stored).filter(|_| input.is_shared);
        Ok(Forwarded { response: Response::from_parts(head, body), forward, stored })
    };

    let (mut head, mut body) = response.into_parts();
    if is_head && input.is_shared {
        // The entry of a HEAD keeps only the length of the body.
        if let Some(len) = body.size_hint().exact().filter(|len| *len > 0) {
            let _ = head.headers.try_insert(CONTENT_LENGTH, len.into());
        }
        body = ResponseBody::empty();
    }
    let promised = fields::content_length(&head.headers)
        .filter(|_| !is_head && head.status != StatusCode::NO_CONTENT);
    let is_too_large =
        promised.unwrap_or(body.size_hint().lower()) > options.engine.limits.max_body as u64;
    let storable = match judge(&head, &context, revalidation, &input) {
        Ok(storable) => storable,
        Err(Refusal { why, outcome }) => {
            input.findings.refuse(why);
            return (forwarded(head, body, Err(why)), Output::Ended(outcome.into()));
        }
    };
    key.select(&storable.vary, &request_headers);
    let entry = PendingEntry::new(&options, &key, &mut head, storable, &context, &input.findings);
    if !input.is_shared {
        return (
            forwarded(head, body, Ok(())),
            Ending::Value(entry.draft(Vec::new(), None)).into(),
        );
    }

    let entry = if is_head { entry.without_etag() } else { entry };
    let (OwnBody { body, generated_etag }, output) =
        entry.read_body(Box::pin(body), promised, &options).await;
    let stored = match output {
        Output::Ended(Ending::Failed(FailureKind::Status, _)) => Err(Event::UnstoredRejected),
        Output::Ended(Ending::Failed(..)) => Err(Event::UnstoredBroken),
        Output::Ended(Ending::Declined { .. }) => Err(Event::UnstoredRejected),
        Output::Ended(Ending::Unshareable) => Err(Event::UnstoredStream),
        _ if is_too_large => Err(Event::UnstoredStream),
        _ => Ok(()),
    };
    if let Some(etag) = generated_etag.filter(|_| stored.is_ok()) {
        let _ = head.headers.try_insert(ETAG, etag);
    }
    (forwarded(head, body, stored), output)
}

/// Calls the inner service, which is readied only now so that hits and waiters take none of its
/// capacity. It revalidates the old copy, unless the request has conditions of its own or a body.
async fn forward<S: Inner<B>, B>(
    options: &Options,
    inner: S,
    mut request: Request<B>,
    input: &ComputeInput,
) -> Result<(Response<ResponseBody<S::Body>>, Revalidation), S::Error> {
    let has_body = !matches!(*request.method(), Method::GET | Method::HEAD);
    let headers = request.headers_mut();
    let mut revalidated = None;
    if let Some(copy) = &input.copy
        && !has_body
        && !conditional::has_conditions(headers)
        && let Some(Stored { head: Some(head), .. }) = Stored::decode(&copy.content.entry)
        && head.status.is_success()
        && (head.headers.contains_key(ETAG) || head.headers.contains_key(LAST_MODIFIED))
        && Box::pin(options.engine.may_revalidate(copy)).await
        && conditional::add_validators(headers, &head.headers)
    {
        revalidated = Some(StoredResponse { head, body: copy.content.entry.body.clone() });
    }

    let mut response = call_tagged(options, inner, request).await?.map(ResponseBody::passed);

    let is_unchanged = response.status() == StatusCode::NOT_MODIFIED;
    let Some(StoredResponse { head, body }) = revalidated.filter(|_| is_unchanged) else {
        return Ok((response, Revalidation::None));
    };
    let updated =
        conditional::updated(head.headers.clone(), std::mem::take(response.headers_mut()));
    let revalidation =
        if updated.is_some() { Revalidation::Confirmed } else { Revalidation::Mismatched };
    *response.status_mut() = head.status;
    *response.headers_mut() = updated.unwrap_or(head.headers);
    *response.body_mut() = if input.is_shared {
        // The body goes into the new entry before it goes to a client.
        ResponseBody::whole(body, head.trailers)
    } else {
        WholeBody::new(body, head.trailers).send(&options.engine.limits)
    };
    if let Some(policy) = head.policy {
        response.extensions_mut().get_or_insert(policy);
    }
    Ok((response, revalidation))
}

/// Applies the rules for storing, and those that need the old copy.
fn judge(
    head: &Parts,
    context: &Context,
    revalidation: Revalidation,
    input: &ComputeInput,
) -> Result<Storable, Refusal> {
    if revalidation == Revalidation::Mismatched {
        return Err(Refusal {
            why: Event::UnstoredValidator,
            outcome: Outcome::Declined { gone: true },
        });
    }
    if let Some(outcome) = grpc::error_in_head(&head.headers) {
        return Err(Refusal { why: Event::UnstoredRejected, outcome });
    }
    let refusal =
        |why| Refusal { why, outcome: rules::outcome_if_unstored(head.status, &head.headers) };
    let mut storable = rules::judge(head, context).map_err(refusal)?;
    let key = &input.target.key;
    // Error pages seldom carry `Vary`. Stored without it, this one would be served for all variants.
    if key.variant != key.family && storable.vary.is_empty() && head.status.as_u16() >= 400 {
        return Err(refusal(Event::UnstoredVary));
    }
    // A 304 need not name the tags again.
    if let Some(copy) = input.copy.as_ref().filter(|_| revalidation == Revalidation::Confirmed) {
        storable.tags.extend(&copy.head().tags);
    }
    storable.tags.sort_unstable();
    storable.tags.dedup();
    Ok(storable)
}
