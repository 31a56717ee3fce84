//! The name under which a request's answer is kept.

use std::borrow::Cow;
use std::ops::Range;

use http::header::{
    ACCEPT, ACCEPT_CHARSET, ACCEPT_ENCODING, ACCEPT_LANGUAGE, COOKIE, FORWARDED, HOST,
};
use http::request::Parts;
use http::uri::Scheme;
use http::{HeaderMap, HeaderName, Uri};
use percent_encoding::percent_decode_str;
use smallvec::SmallVec;

use super::credentials::Credentials;
use super::fields::{Names, pair};
use super::layer::Options;
use super::nesting;
use crate::cache::{Event, Name};

/// Headers by which a proxy says what the client asked for. Services build redirects from them.
const FORWARDING: [&str; 6] = [
    "x-forwarded-host",
    "x-forwarded-proto",
    "x-forwarded-port",
    "x-forwarded-scheme",
    "x-forwarded-ssl",
    "x-forwarded-prefix",
];

pub(super) struct RequestKey {
    pub name: Name,
    /// The entry belongs to one user, so it may hold a `private` response.
    pub private: bool,
    /// Where in the name the credentials and the user's own key parts lie.
    own_parts: Range<usize>,
}

impl RequestKey {
    /// Gives the key, or the reason to bypass.
    pub(super) fn of(request: &Parts, options: &Options) -> Result<Self, Event> {
        let rules = &options.credentials;
        let separate = match rules.mode {
            Credentials::Bypass if options.per_user => false,
            Credentials::Shared => false,
            _ if rules.find(&request.headers).next().is_none() => false,
            Credentials::Bypass => return Err(Event::BypassCredentials),
            Credentials::Separate => true,
        };
        let url = Url::of(request).ok_or(Event::BypassRequest)?;
        let mut name = url.resource(&options.ignored_query);
        push_route(&mut name, request, &url);

        if !options.key_parts.is_empty() {
            nesting::push_depth(&mut name, &request.extensions);
        }
        let start = name.as_bytes().len();
        if separate {
            let mut credentials: Vec<_> = rules.find(&request.headers).collect();
            credentials.sort_by_key(|(header, value)| {
                (*header, (*header == COOKIE).then(|| pair(value).0))
            });
            for (header, value) in credentials {
                name.push(b'c', header.as_bytes());
                name.push(b'=', value);
            }
        }
        for part in &options.key_parts {
            // The label keeps a user's entry apart from that of, say, a tenant with the same id.
            let label = if options.per_user { b'u' } else { b'k' };
            name.push(label, &part(request).ok_or(Event::BypassDeclined)?);
        }
        name.end_family();
        let own_parts = start..name.as_bytes().len();
        Ok(Self { name, private: separate || options.per_user, own_parts })
    }

    pub(super) fn own_parts(&self) -> &[u8] {
        &self.name.as_bytes()[self.own_parts.clone()]
    }

    /// Makes the name that of this request's variant of a response with this `Vary`.
    pub(super) fn select(&mut self, vary: &[HeaderName], headers: &HeaderMap) {
        self.name.clear_variant();
        for header in vary {
            self.name.push(b'v', header.as_ref());
            self.name.push(b'=', &selecting_value(headers, header));
        }
    }
}

/// What an invalidation covers: a URL without its scheme.
pub(super) struct Url<'a> {
    /// With the port, if one was written.
    pub host: Option<&'a [u8]>,
    pub path: &'a str,
    pub query: Option<&'a str>,
}

impl<'a> Url<'a> {
    /// Gives `None` if the host is in doubt.
    pub(super) fn of(request: &'a Parts) -> Option<Self> {
        let uri = original_uri(request);
        let mut hosts =
            request.headers.get_all(HOST).iter().map(|host| host.as_bytes().trim_ascii());
        let host = uri.authority().map(|host| host.as_str().as_bytes()).or_else(|| hosts.next());
        let agree = host.is_none_or(|host| {
            !host.contains(&b'@') && hosts.all(|other| other.eq_ignore_ascii_case(host))
        });
        agree.then(|| Self { host, path: uri.path(), query: uri.query() })
    }

    /// The host, and its port if that is some scheme's default.
    pub(super) fn host_and_default_port(&self) -> (&'a [u8], &'a [u8]) {
        let host = self.host.unwrap_or(b"localhost");
        let bare = host.strip_suffix(b":80").or(host.strip_suffix(b":443")).unwrap_or(host);
        host.split_at(bare.len())
    }

    pub(super) fn resource(&self, ignored: &Names) -> Name {
        let mut name = Name::default();
        name.push_lowercase(b'h', self.host_and_default_port().0);
        name.push(b'p', self.path.as_bytes());
        if let Some(query) = self.query.and_then(|query| without(query, ignored)) {
            name.push(b'q', query.as_bytes());
        }
        name.end_resource();
        name
    }
}

fn original_uri(request: &Parts) -> &Uri {
    #[cfg(feature = "axum")]
    if let Some(axum::extract::OriginalUri(uri)) = request.extensions.get() {
        return uri;
    }
    &request.uri
}

fn without<'a>(query: &'a str, ignored: &Names) -> Option<Cow<'a, str>> {
    if ignored.is_empty() {
        return Some(query.into());
    }
    let counts = |parameter: &&str| {
        let name = Cow::from(percent_decode_str(parameter.split('=').next().unwrap_or_default()));
        // Some services split at `;` too, and would find another parameter in there.
        parameter.contains(';') || !ignored.contain(&name, <[u8]>::eq)
    };
    let kept: Vec<_> = query.split('&').filter(counts).collect();
    (!kept.is_empty()).then(|| kept.join("&").into())
}

/// Adds all else that tells a service where the request went. An invalidation covers all of it.
fn push_route(name: &mut Name, request: &Parts, url: &Url<'_>) {
    match url.host_and_default_port().1 {
        _ if url.host.is_none() => name.push(b':', b"no host"),
        [] => {}
        port => name.push(b':', port),
    }
    let uri = original_uri(request);
    if let Some(scheme) = uri.scheme().filter(|scheme| **scheme != Scheme::HTTP) {
        name.push_lowercase(b's', scheme.as_str().as_bytes());
    }
    // A rewrite may depend on anything, and cannot be told from `nest` taking a prefix off.
    let (path, query) = (request.uri.path(), request.uri.query());
    if (path, query) != (url.path, url.query) {
        name.push(b'r', path.as_bytes());
        name.push(b'q', query.unwrap_or_default().as_bytes());
    }

    let headers = &request.headers;
    if !headers.keys().any(|key| key == FORWARDED || key.as_str().starts_with("x-forwarded-")) {
        return;
    }
    for (label, header) in (b'0'..).zip(FORWARDING) {
        let lines = headers.get_all(header).iter().map(|line| line.as_bytes());
        for member in
            lines.flat_map(|line| line.split(|byte| *byte == b',')).map(<[u8]>::trim_ascii)
        {
            match header {
                "x-forwarded-prefix" => name.push(label, member),
                _ => name.push_lowercase(label, member),
            }
        }
    }
    push_forwarded(name, headers);
}

/// Only `host` and `proto`: `for` differs from client to client.
fn push_forwarded(name: &mut Name, headers: &HeaderMap) {
    let lines = || headers.get_all(FORWARDED).iter().map(|line| line.as_bytes());
    let hops = lines().flat_map(|line| line.split(|byte| *byte == b','));
    for (index, hop) in hops.enumerate() {
        for parameter in hop.split(|byte| *byte == b';') {
            // A separator in quotes is read in different ways, so then all of it counts.
            if parameter.contains(&b'\\')
                || parameter.iter().filter(|byte| **byte == b'"').count() % 2 == 1
            {
                return lines().for_each(|line| name.push(b'F', line));
            }
        }
        for wanted in ["host", "proto"] {
            let parameters = hop.split(|byte| *byte == b';').map(pair);
            for (_, value) in
                parameters.filter(|(key, _)| key.eq_ignore_ascii_case(wanted.as_bytes()))
            {
                name.push(b'f', &index.to_le_bytes());
                name.push(b'=', wanted.as_bytes());
                name.push_lowercase(b'=', value.unwrap_or_default());
            }
        }
    }
}

/// A header's value in a form that ordinary variants share. Only an absent header gives nothing.
pub(super) fn selecting_value(headers: &HeaderMap, name: &HeaderName) -> SmallVec<[u8; 64]> {
    let is_accept = [ACCEPT_ENCODING, ACCEPT_LANGUAGE, ACCEPT, ACCEPT_CHARSET].contains(name);
    let mut value = SmallVec::new();
    for line in headers.get_all(name).iter().map(|line| line.as_bytes().trim_ascii()) {
        if is_accept && !line.contains(&b'"') {
            for member in line.split(|byte| *byte == b',') {
                for (index, part) in member.split(|byte| *byte == b';').enumerate() {
                    value.push(if index == 0 { b',' } else { b';' });
                    value.extend(part.trim_ascii().iter().map(u8::to_ascii_lowercase));
                }
            }
        } else {
            value.extend_from_slice(if name == COOKIE { b"; " } else { b", " });
            value.extend_from_slice(line);
        }
    }
    value
}
