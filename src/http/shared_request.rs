//! Takes out of a holder's request what concerns only its own caller, since all waiters get the answer.

use http::header::{ACCEPT_ENCODING, COOKIE};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method, StatusCode};

use super::codings::is_readable_coding;
use super::key::nesting::outer_layers;
use super::lists::{HeaderKind, header_kind};
use super::options::{Options, PartValues, cookies};
use super::rules::conditional::CONDITIONS;
use super::rules::fields::{members, remove_if};
use super::rules::is_failure;

/// How many cookies are tried one by one, if a key function reads some of them.
const MAX_COOKIES_TRIED: usize = 32;

/// Under `shadow` the request keeps its conditions and its deadline, since nobody else gets its answer.
pub(super) fn make_shareable(request: &mut Parts, options: &Options) {
    if !options.engine.config.shadow {
        remove_own_demands(request);
    }
    remove_analytics_cookies(request, options);
}

/// Whether the request has a condition, a range or a deadline.
pub(super) fn has_own_demands(request: &HeaderMap) -> bool {
    request
        .keys()
        .any(|name| CONDITIONS.contains(name) || header_kind(name.as_str()) == HeaderKind::Deadline)
}

/// Whether a condition, a range or a deadline can be the cause of this status.
pub(super) fn may_answer_own_demand(status: StatusCode) -> bool {
    matches!(status.as_u16(), 206 | 304 | 412 | 416) || is_failure(status)
}

fn remove_own_demands(request: &mut Parts) {
    if matches!(request.method, Method::GET | Method::HEAD) {
        // The waiters need the whole response, whatever this caller asked for.
        request.method = Method::GET;
        for name in CONDITIONS {
            request.headers.remove(name);
        }
    }
    // One caller's deadline must not fail the others. `compute_timeout` bounds the compute.
    remove_if(&mut request.headers, |name| header_kind(name.as_str()) == HeaderKind::Deadline);
}

/// The layer has to search the response for the caller's address, so it offers only codings that it
/// can read. The client takes any of those that remain.
pub(super) fn offer_readable_codings(request: &mut HeaderMap) {
    let is_readable = |member: &&[u8]| {
        let coding = member.split(|byte| *byte == b';').next().unwrap_or_default();
        is_readable_coding(coding.trim_ascii())
    };
    if members(request, ACCEPT_ENCODING).all(|member| is_readable(&member)) {
        return;
    }
    let readable: Vec<_> = members(request, ACCEPT_ENCODING).filter(is_readable).collect();
    let offer = HeaderValue::from_bytes(&readable.join(&b", "[..])).ok();
    let offer = offer.filter(|offer| !offer.is_empty());
    let _ =
        request.try_insert(ACCEPT_ENCODING, offer.unwrap_or(HeaderValue::from_static("identity")));
}

/// A cookie stays if the key would be another without it.
fn remove_analytics_cookies(request: &mut Parts, options: &Options) {
    let lines: Vec<_> = request.headers.get_all(COOKIE).iter().cloned().collect();
    let all: Vec<_> = lines.iter().flat_map(cookies::split).collect();
    let is_withheld = |cookie: &&[u8]| options.credentials.cookies.is_withheld(cookie);
    if !all.iter().any(is_withheld) {
        return;
    }
    let is_sensitive = lines.iter().any(HeaderValue::is_sensitive);
    let key = key_values(request);
    let others: Vec<_> = all.iter().copied().filter(|cookie| !is_withheld(cookie)).collect();
    set_cookies(&mut request.headers, &others, is_sensitive);
    if key_values(request) == key {
        return;
    }

    let mut kept = all.clone();
    for cookie in all.into_iter().filter(is_withheld).take(MAX_COOKIES_TRIED) {
        let without: Vec<_> = kept.iter().copied().filter(|other| *other != cookie).collect();
        set_cookies(&mut request.headers, &without, is_sensitive);
        if key_values(request) == key {
            kept = without;
        }
    }
    set_cookies(&mut request.headers, &kept, is_sensitive);
}

/// The key parts of each layer that the request has entered.
fn key_values(request: &Parts) -> Vec<PartValues> {
    let layers = outer_layers(&request.extensions).iter();
    layers.map(|layer| layer.options.part_values(request)).collect()
}

fn set_cookies(headers: &mut HeaderMap, cookies: &[&[u8]], is_sensitive: bool) {
    headers.remove(COOKIE);
    if !cookies.is_empty()
        && let Ok(mut line) = HeaderValue::from_bytes(&cookies.join(&b"; "[..]))
    {
        line.set_sensitive(is_sensitive);
        let _ = headers.try_insert(COOKIE, line);
    }
}
