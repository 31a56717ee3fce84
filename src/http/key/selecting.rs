//! The values of the headers that select a variant, in a form that equal requests share.

use http::header::{ACCEPT, ACCEPT_CHARSET, ACCEPT_ENCODING, ACCEPT_LANGUAGE, COOKIE};
use http::{HeaderMap, HeaderName, HeaderValue};
use memchr::memchr3;
use smallvec::SmallVec;

use crate::http::options::cookies::{self, CookieRules};
use crate::store::Name;

type SelectingValue = SmallVec<[u8; 64]>;

pub(super) fn push_header(name: &mut Name, header: &HeaderName, headers: &HeaderMap) {
    name.push(b'v', header.as_ref());
    let mut lines = headers.get_all(header).iter().map(HeaderValue::as_bytes);
    match (lines.next(), lines.next()) {
        // The same as the next case, without a copy. Nearly every hit of a browser comes here twice.
        (Some(line), None) if is_accept(header) && memchr3(b' ', b'\t', b'"', line).is_none() => {
            let room = name.add_part(b'=', 1 + line.len());
            room[0] = b',';
            room[1..].copy_from_slice(line);
            room.make_ascii_lowercase();
        }
        _ => name.push(b'=', &selecting_value(headers, header)),
    }
}

fn is_accept(name: &HeaderName) -> bool {
    matches!(name, &ACCEPT | &ACCEPT_LANGUAGE | &ACCEPT_ENCODING | &ACCEPT_CHARSET)
}

/// A header's value in a form that ordinary variants share. Only an absent header returns nothing.
pub(crate) fn selecting_value(headers: &HeaderMap, name: &HeaderName) -> SelectingValue {
    let mut value = SelectingValue::new();
    for line in headers.get_all(name).iter().map(|line| line.as_bytes().trim_ascii()) {
        if is_accept(name) && !line.contains(&b'"') {
            push_accepted(&mut value, line);
        } else {
            value.extend_from_slice(if name == COOKIE { b"; " } else { b", " });
            value.extend_from_slice(line);
        }
    }
    value
}

/// Adds a line of an `Accept` header, in lower case and without spaces around its separators.
fn push_accepted(value: &mut SelectingValue, line: &[u8]) {
    let start = value.len();
    value.push(b',');
    for piece in line.split_inclusive(|byte| b",;".contains(byte)) {
        let (text, separator) = match piece {
            [text @ .., separator @ (b',' | b';')] => (text, Some(*separator)),
            text => (text, None),
        };
        value.extend_from_slice(text.trim_ascii());
        value.extend(separator);
    }
    value[start..].make_ascii_lowercase();
}

/// The cookies that a shared compute gets, since `Vary: Cookie` cannot be about the others.
pub(super) fn selecting_cookies(headers: &HeaderMap, rules: &CookieRules) -> SelectingValue {
    let mut value = SelectingValue::new();
    let all = headers.get_all(COOKIE).iter().flat_map(cookies::split);
    for cookie in all.filter(|cookie| !rules.is_withheld(cookie)) {
        value.extend_from_slice(b"; ");
        value.extend_from_slice(cookie);
    }
    value
}
