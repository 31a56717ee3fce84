//! Whether a response may be stored, and for how long.

use std::time::{Duration, SystemTime};

use http::header::{
    ACCEPT_ENCODING, AGE, CONTENT_ENCODING, DATE, ETAG, EXPIRES, LAST_MODIFIED, SET_COOKIE, VARY,
};
use http::response::Parts;
use http::{HeaderMap, HeaderName, StatusCode};

use super::control::Control;
use super::fields::{content_type_starts_with, date, members, number};
use super::grpc;
use super::status::{is_failure, outcome_of_status};
use crate::http::tags;
use crate::policy::{Lifetime, Policy};
use crate::stats::Event;
use crate::store::{OutcomeRecord, Tag};

/// How long past its lifetime an entry is kept for the sake of its validators.
const KEPT_FOR_REVALIDATION: Duration = Duration::from_secs(300);

/// The circumstances of a response.
pub(crate) struct Context {
    pub policy: Policy,
    /// The targeted field that takes the place of `Cache-Control`.
    pub control_header: Option<HeaderName>,
    /// The entry belongs to one user.
    pub private: bool,
    /// A copy exists that may be served in place of an error.
    pub has_fallback: bool,
    /// The request is a read with a body, such as a unary gRPC call.
    pub has_body: bool,
    /// The response names invalidations, so the request has changed something.
    pub has_invalidated: bool,
    pub asked_at: SystemTime,
    pub answered_at: SystemTime,
}

#[derive(Debug)]
pub(crate) struct Storable {
    pub lifetime: Lifetime,
    /// How old the response was on arrival.
    pub age: Duration,
    pub early_refresh: bool,
    pub vary: Vec<HeaderName>,
    pub tags: Vec<Tag>,
}

/// Returns how to store the response, or why not.
pub(crate) fn judge(response: &Parts, context: &Context) -> Result<Storable, Event> {
    let headers = &response.headers;
    let control = Control::obeyed(headers, context.control_header.as_ref());
    if let Some(why) = forbidden(response, &control, context) {
        return Err(why);
    }
    let vary = vary(headers).ok_or(Event::UnstoredVary)?;
    // An entry that its tags cannot reach would survive their invalidation.
    let tags = tags::of_response(response).ok_or(Event::UnstoredCacheGroups)?;

    let own_policy = response.extensions.get::<Policy>();
    let policy = own_policy.unwrap_or(&context.policy);
    let Aged { lifetime, age } =
        lifetime(response, &control, policy, context).ok_or(Event::UnstoredNoLifetime)?;
    let lifetime = if has_validator(response) {
        lifetime.kept_at_least(lifetime.fresh.saturating_add(KEPT_FOR_REVALIDATION))
    } else {
        lifetime
    };
    if lifetime.kept.is_zero() {
        return Err(Event::UnstoredStale);
    }
    Ok(Storable { lifetime, age, early_refresh: policy.early_refresh, vary, tags })
}

/// Returns why the response may not be stored, whatever its lifetime.
fn forbidden(response: &Parts, control: &Control, context: &Context) -> Option<Event> {
    let status = response.status;
    let headers = &response.headers;
    let is_incomplete = status.is_informational() || matches!(status.as_u16(), 206 | 304);
    let is_not_understood = control.must_understand && status.canonical_reason().is_none();
    let is_stream = content_type_starts_with(headers, "text/event-stream")
        || content_type_starts_with(headers, "multipart/x-mixed-replace")
        || grpc::is_grpc_web(headers)
        || (grpc::is_grpc(headers) && !context.has_body);

    if is_incomplete || is_not_understood || (is_failure(status) && context.has_fallback) {
        Some(Event::UnstoredStatus)
    } else if control.no_store {
        Some(Event::UnstoredNoStore)
    } else if control.private && !context.private {
        Some(Event::UnstoredPrivate)
    } else if context.has_invalidated {
        Some(Event::UnstoredInvalidations)
    } else if headers.contains_key(SET_COOKIE) {
        Some(Event::UnstoredSetCookie)
    } else if is_stream {
        Some(Event::UnstoredStream)
    } else {
        None
    }
}

struct Aged {
    /// What is left of the lifetime.
    lifetime: Lifetime,
    /// How old the response was on arrival.
    age: Duration,
}

fn lifetime(
    response: &Parts,
    control: &Control,
    policy: &Policy,
    context: &Context,
) -> Option<Aged> {
    let headers = &response.headers;
    let mut age = Duration::from_secs(members(headers, AGE).next().and_then(number).unwrap_or(0));
    let dated = date(headers, DATE);
    let expires = (headers.contains_key(EXPIRES) && !control.is_targeted).then(|| {
        let from = dated.unwrap_or(context.answered_at);
        date(headers, EXPIRES).and_then(|end| end.duration_since(from).ok()).unwrap_or_default()
    });

    let fresh = match control.s_maxage.or(control.max_age).or(expires) {
        Some(stated) => {
            // From the request and in whole seconds: neither a slow query nor rounding is age.
            let apparent = dated.and_then(|dated| context.asked_at.duration_since(dated).ok());
            age = age.max(Duration::from_secs(apparent.unwrap_or_default().as_secs()));
            stated
        }
        None => {
            let by_policy = match response.status.as_u16() {
                200 | 203 | 204 | 300 | 301 | 308 => policy.fresh_for,
                404 | 410 => policy.not_found_for.unwrap_or(policy.fresh_for),
                _ => return None,
            };
            if by_policy.is_zero() && !control.no_cache {
                return None;
            }
            policy.jittered(by_policy, fastrand::f64())
        }
    };

    if control.no_cache {
        return Some(Aged { lifetime: Lifetime::default(), age });
    }
    // `s-maxage` implies `proxy-revalidate`, which only the response itself can relax.
    let policy_may_extend = age < fresh && control.s_maxage.is_none();
    let window = |stated: Option<Duration>, by_policy| {
        let window = stated.or(policy_may_extend.then_some(by_policy));
        window.filter(|_| !control.must_revalidate).unwrap_or_default()
    };
    let lifetime = Lifetime::new(
        fresh,
        window(control.stale_while_revalidate, policy.stale_while_revalidate),
        window(control.stale_if_error, policy.stale_if_error),
    );
    let lifetime = Lifetime { must_revalidate: control.must_revalidate, ..lifetime };
    Some(Aged { lifetime: lifetime.aged(age).with_jitter_of(policy, fastrand::f64()), age })
}

/// Returns `None` if no later request can be known to match.
fn vary(headers: &HeaderMap) -> Option<Vec<HeaderName>> {
    let name = |member| HeaderName::from_bytes(member).ok().filter(|name| name != "*");
    let mut names: Vec<_> = members(headers, VARY).map(name).collect::<Option<_>>()?;
    if members(headers, CONTENT_ENCODING).any(|coding| !coding.eq_ignore_ascii_case(b"identity")) {
        names.push(ACCEPT_ENCODING);
    }
    names.sort_by(|a, b| a.as_str().cmp(b.as_str()));
    names.dedup();
    Some(names)
}

fn has_validator(response: &Parts) -> bool {
    response.headers.contains_key(ETAG) || response.headers.contains_key(LAST_MODIFIED)
}

/// What a response that is not stored means for those who wait.
pub(crate) fn outcome_if_unstored(status: StatusCode, headers: &HeaderMap) -> OutcomeRecord {
    grpc::error_in_head(headers).unwrap_or_else(|| outcome_of_status(status, headers))
}
