//! What in a request may say who asks.

use http::header::COOKIE;
use http::{HeaderName, HeaderValue};

use super::cookies::{self, CookieRules};
use crate::http::lists::{HeaderKind, header_kind};

/// What a [`StampedeLayer`](crate::StampedeLayer) does with a request that carries credentials.
///
/// Credentials are `Authorization`, `Proxy-Authorization`, `Cookie`, `X-Api-Key`, `X-Auth-Token`,
/// `X-Forwarded-User`, any header marked sensitive, and any that you declare. The cookies of
/// analytics scripts and load balancers are not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Credentials {
    /// It goes to the service, and touches nothing in the cache.
    #[default]
    Bypass,
    /// Each set of credentials has its own entry, which may hold a `private` response.
    Separate,
    /// It shares the entry of requests with other credentials or none, because the route is the same
    /// for everyone.
    Shared,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct CredentialRules {
    /// `None` leaves the choice to the layers around this one.
    pub mode: Option<Credentials>,
    pub declared: Vec<HeaderName>,
    pub cookies: CookieRules,
}

/// One cookie, or a whole line of another header.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Credential<'a> {
    pub header: &'a HeaderName,
    pub value: &'a [u8],
}

impl CredentialRules {
    /// Whether this header line may hold credentials.
    pub(crate) fn covers(&self, name: &HeaderName, line: &HeaderValue) -> bool {
        self.covers_kind(header_kind(name.as_str()), name, line)
    }

    #[inline]
    pub(crate) fn covers_kind(
        &self,
        kind: HeaderKind,
        name: &HeaderName,
        line: &HeaderValue,
    ) -> bool {
        kind == HeaderKind::Credential || line.is_sensitive() || self.declared.contains(name)
    }

    /// The credentials in a line that these rules cover.
    pub(crate) fn split<'a>(
        &self,
        header: &'a HeaderName,
        line: &'a HeaderValue,
    ) -> impl Iterator<Item = Credential<'a>> {
        let counts = move |it: &Credential| header != COOKIE || self.cookies.counts(it.value);
        Credential::all_in(header, line).filter(counts)
    }

    /// Whether the user has called this very header or cookie a credential.
    pub(crate) fn names(&self, credential: Credential<'_>) -> bool {
        if credential.header == COOKIE {
            self.cookies.names(credential.value)
        } else {
            self.declared.contains(credential.header)
        }
    }
}

impl<'a> Credential<'a> {
    pub(crate) fn all_in(
        header: &'a HeaderName,
        line: &'a HeaderValue,
    ) -> impl Iterator<Item = Self> {
        let is_cookie = header == COOKIE;
        let whole = (!is_cookie).then(|| line.as_bytes().trim_ascii());
        let cookies = is_cookie.then(|| cookies::split(line)).into_iter().flatten();
        cookies.chain(whole).map(move |value| Self { header, value })
    }
}
