//! Validators, preconditions and ranges (RFC 9110, sections 13 and 14). Pure functions.

use std::ops::Range;
use std::time::Duration;

use http::header::{
    ACCEPT_ENCODING, AGE, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_RANGE, DATE, ETAG, IF_MATCH,
    IF_MODIFIED_SINCE, IF_NONE_MATCH, IF_RANGE, IF_UNMODIFIED_SINCE, LAST_MODIFIED, RANGE, VARY,
};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

use super::fields::{date, members, number, pair, remove_hop_by_hop};

/// The request headers that ask for less than the whole response.
pub(crate) const CONDITIONS: [HeaderName; 6] =
    [IF_NONE_MATCH, IF_MODIFIED_SINCE, IF_MATCH, IF_UNMODIFIED_SINCE, RANGE, IF_RANGE];

pub(crate) fn has_conditions(request: &HeaderMap) -> bool {
    request.keys().any(|name| {
        matches!(
            name,
            &IF_NONE_MATCH
                | &IF_MODIFIED_SINCE
                | &IF_MATCH
                | &IF_UNMODIFIED_SINCE
                | &RANGE
                | &IF_RANGE
        )
    })
}

fn opaque(etag: &[u8]) -> &[u8] {
    let etag = etag.trim_ascii();
    etag.strip_prefix(b"W/").unwrap_or(etag)
}

fn etag(headers: &HeaderMap) -> Option<&[u8]> {
    headers.get(ETAG).map(|etag| etag.as_bytes().trim_ascii())
}

pub(crate) fn fails_if_match(
    request: &HeaderMap,
    status: StatusCode,
    response: &HeaderMap,
) -> bool {
    let is_current = |held: &[u8]| held.starts_with(b"\"") && Some(held) == etag(response);
    status.is_success()
        && request.contains_key(IF_MATCH)
        && !members(request, IF_MATCH).any(is_current)
}

pub(crate) fn is_not_modified(
    request: &HeaderMap,
    status: StatusCode,
    response: &HeaderMap,
) -> bool {
    if !status.is_success() {
        return false;
    }
    if request.contains_key(IF_NONE_MATCH) {
        let current = etag(response).map(opaque);
        return members(request, IF_NONE_MATCH)
            .any(|held| held == b"*" || Some(opaque(held)) == current);
    }
    date(request, IF_MODIFIED_SINCE).is_some_and(|since| {
        let field = if response.contains_key(LAST_MODIFIED) { LAST_MODIFIED } else { DATE };
        date(response, field).is_some_and(|modified| modified <= since)
    })
}

/// The one range that a request asks for.
enum Wanted {
    Span(Range<usize>),
    Last(usize),
}

/// Returns `None` for no range, several, or a malformed one.
fn wanted(request: &HeaderMap) -> Option<Wanted> {
    let mut ranges = members(request, RANGE);
    let range = ranges.next()?;
    if ranges.any(|other| other != range) {
        return None;
    }
    let (unit, range) = range.split_at_checked(6)?;
    let (first, last) = range.split_at(range.iter().position(|byte| *byte == b'-')?);
    let position =
        |digits| number(digits).map(|number| usize::try_from(number).unwrap_or(usize::MAX));
    match (first.trim_ascii(), last[1..].trim_ascii()) {
        _ if !unit.eq_ignore_ascii_case(b"bytes=") => None,
        (b"", count) => Some(Wanted::Last(position(count)?)),
        (first, b"") => Some(Wanted::Span(position(first)?..usize::MAX)),
        (first, last) => {
            let first = position(first)?;
            let last = position(last)?;
            (first <= last).then(|| Wanted::Span(first..last.saturating_add(1)))
        }
    }
}

/// Where the part of the body begins that the request wants, if the request alone tells that.
pub(crate) fn first_byte_wanted(request: &HeaderMap) -> Option<usize> {
    match wanted(request) {
        Some(Wanted::Span(span)) => Some(span.start),
        _ if request.contains_key(RANGE) => None,
        _ => Some(0),
    }
}

/// The bytes asked for, which are none if the range cannot be satisfied. `None` means the whole
/// body: several ranges, a malformed one, or one that may belong to other bytes than these.
pub(crate) fn range(request: &HeaderMap, response: &HeaderMap, len: usize) -> Option<Range<usize>> {
    let range = match wanted(request)? {
        Wanted::Span(span) => span.start.min(len)..span.end.min(len),
        Wanted::Last(count) => len.saturating_sub(count)..len,
    };
    // A layer further out may have compressed the part that the client has, and kept the validator.
    let may_continue = range.start > 0 && (!range.is_empty() || request.contains_key(IF_RANGE));
    let may_continue_other_coding =
        may_continue && takes_coding(request) && !response.contains_key(CONTENT_ENCODING);
    (len > 0 && !may_continue_other_coding && if_range_holds(request, response)).then_some(range)
}

fn takes_coding(request: &HeaderMap) -> bool {
    members(request, ACCEPT_ENCODING).any(|member| {
        let mut pieces = member.split(|byte| *byte == b';').map(<[u8]>::trim_ascii);
        let is_identity = pieces.next().is_some_and(|name| name.eq_ignore_ascii_case(b"identity"));
        let is_zero = |weight: &[u8]| weight.iter().all(|byte| b"0.".contains(byte));
        !is_identity && !pieces.any(|parameter| pair(parameter).1.is_some_and(is_zero))
    })
}

/// Needs a strong validator, or a client could join parts of two versions.
fn if_range_holds(request: &HeaderMap, response: &HeaderMap) -> bool {
    let Some(held) = request.get(IF_RANGE).map(|held| held.as_bytes().trim_ascii()) else {
        return true;
    };
    if held.starts_with(b"\"") {
        return etag(response) == Some(held);
    }
    let modified =
        date(response, LAST_MODIFIED).filter(|modified| Some(*modified) == date(request, IF_RANGE));
    modified
        .zip(date(response, DATE))
        .is_some_and(|(modified, sent)| modified + Duration::from_secs(1) <= sent)
}

/// Makes `request` conditional on the stored response, and says whether that has a validator.
pub(crate) fn add_validators(request: &mut HeaderMap, stored: &HeaderMap) -> bool {
    let mut added = false;
    for (validator, condition) in [(ETAG, IF_NONE_MATCH), (LAST_MODIFIED, IF_MODIFIED_SINCE)] {
        if let Some(value) = stored.get(validator) {
            added |= request.try_insert(condition, value.clone()).is_ok();
        }
    }
    added
}

/// The stored headers as a 304 updates them, or `None` if it speaks of another response.
pub(crate) fn updated(mut stored: HeaderMap, mut news: HeaderMap) -> Option<HeaderMap> {
    let is_same = match (etag(&stored), etag(&news)) {
        (Some(old), Some(new)) => opaque(old) == opaque(new),
        _ => (date(&stored, LAST_MODIFIED).zip(date(&news, LAST_MODIFIED)))
            .is_none_or(|(old, new)| old >= new),
    };
    remove_hop_by_hop(&mut news);
    // A 304 may skip the layers that shaped the stored body, so it can only add to `Vary`.
    let is_known = |name: &[u8]| members(&stored, VARY).any(|old| old.eq_ignore_ascii_case(name));
    let added = members(&news, VARY).filter(|name| !is_known(name));
    for name in added.flat_map(HeaderValue::from_bytes).collect::<Vec<_>>() {
        stored.try_append(VARY, name).ok()?;
    }
    for name in [CONTENT_LENGTH, CONTENT_ENCODING, CONTENT_RANGE, ETAG, VARY] {
        news.remove(name);
    }
    for name in news.keys().chain([&AGE, &DATE]) {
        stored.remove(name);
    }
    for (name, value) in &news {
        stored.try_append(name, value.clone()).ok()?;
    }
    is_same.then_some(stored)
}
