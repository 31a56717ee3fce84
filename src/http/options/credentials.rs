//! What in a request may say who asks.

use http::header::{AUTHORIZATION, COOKIE, PROXY_AUTHORIZATION};
use http::{HeaderName, HeaderValue};
use percent_encoding::percent_decode;

use crate::http::rules::fields::{Names, pair};

/// What a [`StampedeLayer`](crate::StampedeLayer) does with a request that carries credentials.
///
/// Credentials are `Authorization`, `Proxy-Authorization`, `Cookie`, `X-Api-Key`, `X-Auth-Token`,
/// `X-Forwarded-User`, any header marked sensitive, and any that you declare.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Credentials {
    /// It goes to the service, and touches nothing in the cache.
    #[default]
    Bypass,
    /// Each set of credentials has its own entry, which may hold a `private` response.
    Separate,
    /// It shares the entry of all other requests, because the route is the same for everyone.
    Shared,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum CookieRule {
    Only(Names),
    AllBut(Names),
}

impl CookieRule {
    pub(crate) fn is_default(&self) -> bool {
        matches!(self, Self::AllBut(names) if names.is_empty())
    }

    /// Whether this rule may count a cookie that `other` ignores.
    pub(crate) fn may_count_more_than(&self, other: &Self) -> bool {
        !other.is_default() && self != other
    }
}

#[derive(Clone, Debug)]
pub(crate) struct CredentialRules {
    pub mode: Credentials,
    pub declared: Vec<HeaderName>,
    pub cookies: CookieRule,
}

impl Default for CredentialRules {
    fn default() -> Self {
        let cookies = CookieRule::AllBut(Names::default());
        Self { mode: Credentials::default(), declared: Vec::new(), cookies }
    }
}

impl CredentialRules {
    /// The credentials in a header line. Each cookie that counts is one, and so is any other line.
    pub(crate) fn split<'a>(
        &'a self,
        name: &HeaderName,
        line: &'a HeaderValue,
    ) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let is_cookie = name == COOKIE;
        let parts = line.as_bytes().split(move |byte| is_cookie && *byte == b';');
        parts.map(<[u8]>::trim_ascii).filter(move |part| !is_cookie || self.counts(part))
    }

    /// Whether these rules make a credential of this header, beyond what `outer` says of it.
    pub(crate) fn adds(&self, name: &HeaderName, outer: &Self) -> bool {
        if name == COOKIE {
            !self.cookies.is_default() && self.cookies != outer.cookies
        } else {
            self.declared.contains(name) && !outer.declared.contains(name)
        }
    }

    pub(crate) fn adds_to(&self, outer: &Self) -> bool {
        self.declared.iter().chain([&COOKIE]).any(|name| self.adds(name, outer))
    }

    /// Whether this header may hold credentials.
    #[inline]
    pub(crate) fn covers(&self, name: &HeaderName) -> bool {
        name == COOKIE
            || name == AUTHORIZATION
            || name == PROXY_AUTHORIZATION
            || matches!(name.as_str(), "x-api-key" | "x-auth-token" | "x-forwarded-user")
            || self.declared.contains(name)
    }

    /// In doubt a cookie counts, since a service may read it more loosely than we do.
    fn counts(&self, cookie: &[u8]) -> bool {
        let mut rest = cookie.iter().skip_while(|byte| **byte != b'=');
        let may_hide_another =
            rest.any(|byte| b", \t".contains(byte)) && rest.any(|byte| *byte == b'=');
        let name = pair(cookie).0;
        match &self.cookies {
            _ if cookie.is_empty() => false,
            _ if may_hide_another => true,
            CookieRule::AllBut(names) => !names.contain(name, <[u8]>::eq),
            CookieRule::Only(names) => {
                let name = std::borrow::Cow::from(percent_decode(name));
                let mut words = name.split(|byte| b", \t".contains(byte));
                words.any(|word| names.contain(word, <[u8]>::eq_ignore_ascii_case))
            }
        }
    }
}
