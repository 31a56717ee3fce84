//! Validators, preconditions and ranges (RFC 9110, sections 13 and 14). Pure functions.

use std::ops::Range;
use std::time::Duration;

use http::header::{
    AGE, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_RANGE, DATE, ETAG, IF_MODIFIED_SINCE,
    IF_NONE_MATCH, IF_RANGE, LAST_MODIFIED, RANGE, VARY,
};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

use super::fields::{date, members, number, remove_hop_by_hop};

/// The request headers that ask for less than the whole response.
pub(crate) const CONDITIONS: [HeaderName; 4] = [IF_NONE_MATCH, IF_MODIFIED_SINCE, RANGE, IF_RANGE];

pub(crate) fn has_conditions(request: &HeaderMap) -> bool {
    request.keys().any(|name| CONDITIONS.contains(name))
}

fn opaque(etag: &[u8]) -> &[u8] {
    let etag = etag.trim_ascii();
    etag.strip_prefix(b"W/").unwrap_or(etag)
}

fn etag(headers: &HeaderMap) -> Option<&[u8]> {
    headers.get(ETAG).map(|etag| etag.as_bytes().trim_ascii())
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

/// The bytes asked for, which are none if the range cannot be satisfied. `None` means the whole
/// body: several ranges, a malformed one, or an `If-Range` that does not hold.
pub(crate) fn range(request: &HeaderMap, response: &HeaderMap, len: usize) -> Option<Range<usize>> {
    let mut ranges = members(request, RANGE);
    let range = ranges.next()?;
    if ranges.any(|other| other != range) || len == 0 || !if_range_holds(request, response) {
        return None;
    }
    let (unit, range) = range.split_at_checked(6)?;
    let (first, last) = range.split_at(range.iter().position(|byte| *byte == b'-')?);
    let position =
        |digits| number(digits).map(|number| usize::try_from(number).unwrap_or(usize::MAX));
    match (first.trim_ascii(), last[1..].trim_ascii()) {
        _ if !unit.eq_ignore_ascii_case(b"bytes=") => None,
        (b"", count) => Some(len.saturating_sub(position(count)?)..len),
        (first, b"") => Some(position(first)?.min(len)..len),
        (first, last) => {
            let first = position(first)?;
            let last = position(last)?;
            (first <= last).then(|| first.min(len)..last.saturating_add(1).min(len))
        }
    }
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
