//! The URL of a request, which is the resource that an invalidation covers.

use http::header::HOST;
use http::request::Parts;
use http::{HeaderValue, Uri};
use percent_encoding::percent_encode_byte;

use crate::http::options::Options;
use crate::http::options::query::QueryRules;
use crate::store::{Digest, Name};

/// A URL without its scheme.
pub(crate) struct Url<'a> {
    /// With the port, if one was written.
    pub host: Option<&'a [u8]>,
    pub path: &'a str,
    pub query: Option<&'a str>,
}

/// The URI as the client sent it, before a router took a prefix off.
pub(crate) fn original_uri<'a>(request: &'a Parts, options: &Options) -> &'a Uri {
    let supplied = options.original_uri.as_ref().and_then(|find| find(request));
    #[cfg(feature = "axum")]
    let supplied =
        supplied.or_else(|| Some(&request.extensions.get::<axum::extract::OriginalUri>()?.0));
    supplied.unwrap_or(&request.uri)
}

/// The pattern of the route that a router has chosen.
#[cfg_attr(not(feature = "axum"), expect(unused_variables))]
pub(crate) fn route_pattern(request: &Parts) -> Option<&str> {
    #[cfg(feature = "axum")]
    return Some(request.extensions.get::<axum::extract::MatchedPath>()?.as_str());
    #[cfg(not(feature = "axum"))]
    None
}

/// A [`Url`] that outlasts its request.
#[derive(Clone)]
pub(crate) struct OwnedUrl {
    uri: Uri,
    host: Option<HeaderValue>,
}

impl OwnedUrl {
    pub(crate) fn of(uri: &Uri, request: &Parts) -> Option<Self> {
        Url::of(uri, request)?;
        Some(Self { uri: uri.clone(), host: request.headers.get(HOST).cloned() })
    }

    pub(crate) fn as_url(&self) -> Url<'_> {
        let in_uri = self.uri.authority().map(|host| host.as_str().as_bytes());
        let host = in_uri.or_else(|| Some(self.host.as_ref()?.as_bytes().trim_ascii()));
        Url { host, path: self.uri.path(), query: self.uri.query() }
    }
}

impl<'a> Url<'a> {
    /// Returns `None` if the request names two hosts.
    pub(crate) fn of(uri: &'a Uri, request: &'a Parts) -> Option<Self> {
        let mut hosts =
            request.headers.get_all(HOST).iter().map(|host| host.as_bytes().trim_ascii());
        let host = uri.authority().map(|host| host.as_str().as_bytes()).or_else(|| hosts.next());
        let agree = host.is_none_or(|host| {
            !host.contains(&b'@') && hosts.all(|other| other.eq_ignore_ascii_case(host))
        });
        agree.then(|| Self { host, path: uri.path(), query: uri.query() })
    }

    /// The host, without its port if that is some scheme's default.
    pub(crate) fn bare_host(&self) -> &'a [u8] {
        let host = self.host.unwrap_or(b"localhost");
        host.strip_suffix(b":80").or(host.strip_suffix(b":443")).unwrap_or(host)
    }

    /// The resource of this exact spelling.
    pub(crate) fn resource(&self, rules: &QueryRules) -> Name {
        let mut name = Name::default();
        name.push_lowercase(b'h', self.bare_host());
        name.push(b'p', self.path.as_bytes());
        if let Some(query) = self.query.and_then(|query| rules.apply(query)) {
            name.push(b'q', query.as_bytes());
        }
        name.end_resource();
        name
    }

    /// The resource of the normal spelling (RFC 3986, section 6.2.2), if that is another one.
    pub(crate) fn canonical(&self, rules: &QueryRules) -> Option<Digest> {
        if self.is_plainly_normal() {
            return None;
        }
        let host = self.host.map(normal_escapes);
        let path = without_dot_segments(&normal_escapes(self.path.as_bytes()));
        let query = self.query.map(|query| normal_escapes(query.as_bytes()));
        let normal =
            Url { host: host.as_ref().map(String::as_bytes), path: &path, query: query.as_deref() };
        let normal = normal.resource(rules);
        (normal.as_bytes() != self.resource(rules).as_bytes()).then(|| normal.resource())
    }

    /// A quick check that most URLs pass: there is nothing to escape or decode, and no segment starts
    /// with a dot.
    fn is_plainly_normal(&self) -> bool {
        let is_plain = |text: &[u8]| text.is_ascii() && !text.contains(&b'%');
        self.host.is_none_or(is_plain)
            && self.query.is_none_or(|query| is_plain(query.as_bytes()))
            && is_plain(self.path.as_bytes())
            && !self.path.starts_with('.')
            && !self.path.contains("/.")
    }

    /// The resources that an invalidation of this URL has to name.
    pub(crate) fn resources(&self, rules: &QueryRules) -> impl Iterator<Item = Digest> + use<> {
        self.canonical(rules).into_iter().chain([self.resource(rules).resource()])
    }
}

/// Decodes the escapes of unreserved characters, and writes all other escapes in upper case.
fn normal_escapes(mut text: &[u8]) -> String {
    let digit = |byte: &u8| char::from(*byte).to_digit(16);
    let mut normal = String::with_capacity(text.len());
    while let Some((&first, rest)) = text.split_first() {
        let escaped = match text {
            [b'%', high, low, ..] => digit(high).zip(digit(low)).map(|(a, b)| (a * 16 + b) as u8),
            _ => None,
        };
        let byte = escaped.unwrap_or(first);
        let is_unreserved = byte.is_ascii_alphanumeric() || b"-._~".contains(&byte);
        if is_unreserved || (escaped.is_none() && byte.is_ascii()) {
            normal.push(byte.into());
        } else {
            normal.push_str(percent_encode_byte(byte));
        }
        text = if escaped.is_some() { &rest[2..] } else { rest };
    }
    normal
}

/// The `url` crate would also rewrite backslashes and escape quotes, which makes other URLs.
fn without_dot_segments(path: &str) -> String {
    let mut kept = Vec::new();
    for segment in path.split('/') {
        match segment {
            ".." if kept.len() > 1 => {
                kept.pop();
            }
            "." | ".." => {}
            _ => kept.push(segment),
        }
    }
    if path.ends_with("/.") || path.ends_with("/..") {
        kept.push("");
    }
    kept.join("/")
}
