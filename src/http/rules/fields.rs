//! Small readers for header fields.

use std::sync::Arc;
use std::time::SystemTime;

use http::header::{AsHeaderName, CONNECTION, CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderMap, HeaderName, HeaderValue};

/// The members of a comma-separated field, over all its lines. A comma in quotes separates nothing.
pub(crate) fn members(headers: &HeaderMap, name: impl AsHeaderName) -> impl Iterator<Item = &[u8]> {
    let lines = headers.get_all(name).into_iter();
    lines.flat_map(|line| split_line(line.as_bytes())).filter(|member| !member.is_empty())
}

fn split_line(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    // A quote that is never closed must not hide a `private` behind it.
    let closed = unquoted(line).last().is_none_or(|outside| outside);
    let mut outside = unquoted(line);
    let is_separator = move |byte: &u8| (outside.next() == Some(true) || !closed) && *byte == b',';
    line.split(is_separator).map(<[u8]>::trim_ascii)
}

/// For each byte, whether the text is outside quotes after it.
fn unquoted(line: &[u8]) -> impl Iterator<Item = bool> {
    let mut is_quoted = false;
    let mut is_escaped = false;
    line.iter().map(move |byte| {
        match byte {
            _ if is_escaped => is_escaped = false,
            b'\\' => is_escaped = is_quoted,
            b'"' => is_quoted = !is_quoted,
            _ => {}
        }
        !is_quoted
    })
}

/// Splits `name=value`, and takes spaces and quotes off.
pub(crate) fn pair(member: &[u8]) -> (&[u8], Option<&[u8]>) {
    let mut halves = member.splitn(2, |byte| *byte == b'=').map(<[u8]>::trim_ascii);
    let name = halves.next().unwrap_or_default();
    match halves.next() {
        Some([b'"', value @ .., b'"']) => (name, Some(value)),
        value => (name, value),
    }
}

/// Digits only. Too many of them give the largest number, as RFC 9111 asks.
pub(crate) fn number(digits: &[u8]) -> Option<u64> {
    if digits.is_empty() || !digits.iter().all(u8::is_ascii_digit) {
        return None;
    }
    let push =
        |number: u64, digit: &u8| number.saturating_mul(10).saturating_add((digit - b'0').into());
    Some(digits.iter().fold(0, push))
}

/// Takes any letter case.
pub(crate) fn date(headers: &HeaderMap, name: impl AsHeaderName) -> Option<SystemTime> {
    let text = headers.get(name)?.to_str().ok()?;
    httpdate::parse_http_date(text).ok().or_else(|| {
        let mut capitalized = String::new();
        for letter in text.chars() {
            let is_in_word = capitalized.ends_with(char::is_alphabetic);
            capitalized.push(if is_in_word {
                letter.to_ascii_lowercase()
            } else {
                letter.to_ascii_uppercase()
            });
        }
        httpdate::parse_http_date(&capitalized.replace("Gmt", "GMT")).ok()
    })
}

pub(crate) fn content_length(headers: &HeaderMap) -> Option<u64> {
    number(members(headers, CONTENT_LENGTH).next()?)
}

pub(crate) fn content_type_starts_with(headers: &HeaderMap, start: &str) -> bool {
    let matches = |value: &[u8]| {
        value.get(..start.len()).is_some_and(|value| value.eq_ignore_ascii_case(start.as_bytes()))
    };
    headers.get_all(CONTENT_TYPE).iter().any(|value| matches(value.as_bytes().trim_ascii()))
}

/// Removes the fields that concern one connection or one proxy (RFC 9111, section 3.1).
pub(crate) fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let named: Vec<_> = members(headers, CONNECTION).flat_map(HeaderName::from_bytes).collect();
    let always = [
        "connection",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authentication-info",
        "proxy-authorization",
        "proxy-connection",
        "te",
        "transfer-encoding",
        "upgrade",
    ];
    for name in named.iter().map(HeaderName::as_str).chain(always) {
        headers.remove(name);
    }
}

pub(crate) fn remove_if(headers: &mut HeaderMap, is_unwanted: impl Fn(&HeaderName) -> bool) {
    let unwanted: Vec<_> = headers.keys().filter(|name| is_unwanted(name)).cloned().collect();
    for name in unwanted {
        headers.remove(name);
    }
}

/// Gives each value memory of its own. As parsed, a value is a slice of its connection's read
/// buffer, and keeps that whole buffer alive.
pub(crate) fn copy_values(headers: &mut HeaderMap) {
    for value in headers.values_mut() {
        if let Ok(mut copy) = HeaderValue::from_bytes(value.as_bytes()) {
            copy.set_sensitive(value.is_sensitive());
            *value = copy;
        }
    }
}

/// Names of cookies, headers or query parameters. A final `*` matches any ending.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Names(Vec<Arc<str>>);

impl Names {
    pub(crate) fn add(&mut self, other: &Self) {
        self.0.extend_from_slice(&other.0);
    }

    pub(crate) fn extend(&mut self, names: impl IntoIterator<Item: AsRef<str>>) {
        self.0.extend(names.into_iter().map(|name| name.as_ref().trim().into()));
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn contain(&self, name: &[u8], equal: fn(&[u8], &[u8]) -> bool) -> bool {
        self.0.iter().any(|pattern| match pattern.strip_suffix('*') {
            Some(start) => {
                name.get(..start.len()).is_some_and(|name| equal(name, start.as_bytes()))
            }
            None => equal(name, pattern.as_bytes()),
        })
    }
}
