//! Which cookies count as credentials.

use std::borrow::Cow;

use http::HeaderValue;
use memchr::{memchr, memchr3, memrchr};
use percent_encoding::percent_decode;

use crate::http::lists::is_analytics_cookie;
use crate::http::rules::fields::Names;

#[derive(Clone, Debug, Default)]
pub(crate) struct CookieRules {
    /// If there is such a list, exactly its cookies count.
    pub only: Option<Names>,
    pub ignored: Names,
}

impl CookieRules {
    pub(crate) fn add(&mut self, other: &Self) {
        if let Some(only) = &other.only {
            self.only.get_or_insert_default().add(only);
        }
        self.ignored.add(&other.ignored);
    }

    pub(crate) fn counts(&self, cookie: &[u8]) -> bool {
        if self.only.is_some() {
            return self.names(cookie);
        }
        let is_ignored = |name| is_analytics(name) || self.ignored.contain(name, <[u8]>::eq);
        !is_ignored(name_of(cookie)) || hidden_names(cookie).any(|name| !is_ignored(name))
    }

    /// Whether `only_cookies` names the cookie, however loosely a service reads it.
    pub(crate) fn names(&self, cookie: &[u8]) -> bool {
        let Some(only) = &self.only else { return false };
        [name_of(cookie)].into_iter().chain(hidden_names(cookie)).any(|name| {
            let name = Cow::from(percent_decode(name));
            name.split(is_separator).any(|word| only.contain(word, <[u8]>::eq_ignore_ascii_case))
        })
    }

    /// Whether a shared compute goes without the cookie, so that its answer cannot depend on it.
    pub(crate) fn is_withheld(&self, cookie: &[u8]) -> bool {
        is_analytics(name_of(cookie)) && !self.counts(cookie)
    }
}

pub(crate) fn split(line: &HeaderValue) -> impl Iterator<Item = &[u8]> {
    let mut rest = Some(line.as_bytes());
    let cookies = std::iter::from_fn(move || {
        let text = rest?;
        let end = memchr(b';', text);
        rest = end.map(|end| &text[end + 1..]);
        Some(text[..end.unwrap_or(text.len())].trim_ascii())
    });
    cookies.filter(|cookie| !cookie.is_empty())
}

pub(crate) fn name_of(cookie: &[u8]) -> &[u8] {
    let end = cookie.iter().position(|byte| *byte == b'=');
    cookie[..end.unwrap_or(cookie.len())].trim_ascii()
}

fn is_analytics(name: &[u8]) -> bool {
    str::from_utf8(name).is_ok_and(is_analytics_cookie)
}

fn is_separator(byte: &u8) -> bool {
    b", \t".contains(byte)
}

/// Lenient servers also end a cookie at a comma or a space, and so find `session` in
/// `theme=x session=alice`. These are the names that such a server may find in the cookie's value.
fn hidden_names(cookie: &[u8]) -> impl Iterator<Item = &[u8]> {
    let after_separator = memchr3(b',', b' ', b'\t', cookie).map_or(&[][..], |at| &cookie[at..]);
    let before_last_value = &after_separator[..memrchr(b'=', after_separator).unwrap_or(0)];
    before_last_value.split(is_separator).map(name_of).filter(|name| !name.is_empty())
}
