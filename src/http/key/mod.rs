//! The name under which a request's answer is kept.

pub(super) mod nesting;
pub(super) mod url;

use std::sync::Arc;

use http::header::{ACCEPT, ACCEPT_CHARSET, ACCEPT_ENCODING, ACCEPT_LANGUAGE, COOKIE, FORWARDED};
use http::request::Parts;
use http::uri::Scheme;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Uri};
use smallvec::SmallVec;

use self::nesting::{Nesting, OuterLayer};
use self::url::{Url, original_uri};
use crate::cache::{Event, Name};
use crate::http::options::credentials::Credentials;
use crate::http::options::query::QueryRules;
use crate::http::options::{Options, PartKind};
use crate::http::rules::fields::pair;
use crate::store::Digest;

/// Headers by which a proxy says what the client asked for. Services build redirects from them.
const FORWARDING: [&str; 6] = [
    "x-forwarded-host",
    "x-forwarded-proto",
    "x-forwarded-port",
    "x-forwarded-scheme",
    "x-forwarded-ssl",
    "x-forwarded-prefix",
];

/// Who asks, as one layer sees it.
#[derive(Clone, Default)]
pub(crate) struct Identity {
    /// The value of each of the layer's key parts.
    pub parts: Vec<Option<Vec<u8>>>,
    /// Whether credentials make the request bypass, or select its entry.
    pub checks_credentials: bool,
    /// The header lines that hold credentials, if the layer checks them.
    pub credentials: Vec<HeaderLine>,
    /// The request has neither a user nor credentials, and the layer shares such requests' entry.
    pub is_anonymous: bool,
}

#[derive(Clone, PartialEq)]
pub(crate) struct HeaderLine {
    pub name: HeaderName,
    pub value: HeaderValue,
}

impl Identity {
    pub(super) fn of(request: &Parts, options: &Options, outer: &[OuterLayer]) -> Self {
        let rules = &options.credentials;
        let parts: Vec<_> = options.key_parts.iter().map(|part| (part.read)(request)).collect();
        if options.share_anonymous && lacks_user(options, &parts) {
            // No setting waives credentials here, or a user whom authentication did not recognise
            // could fill the entry of all anonymous requests.
            let seen_outside = outer.iter().flat_map(OuterLayer::suspect_lines).cloned();
            let mut credentials = suspect_lines(request, options, outer, &[]);
            for line in seen_outside {
                if !credentials.contains(&line) {
                    credentials.push(line);
                }
            }
            credentials.retain(|line| rules.split(&line.name, &line.value).next().is_some());
            let is_anonymous = credentials.is_empty();
            return Self { parts, checks_credentials: true, credentials, is_anonymous };
        }
        let is_waived = options.waives_credentials() && parts.iter().all(Option::is_some);
        // An outer layer that knows who asks waives the credentials that it knows about itself.
        // That ends at a layer further in that has acted on credentials of its own.
        let waiver = outer
            .iter()
            .rfind(|layer| layer.waives_credentials() || !layer.identity.credentials.is_empty())
            .filter(|layer| layer.waives_credentials())
            .map(|layer| &layer.options.credentials);
        let waiver = waiver.filter(|_| rules.mode == Credentials::Bypass);
        let checks_credentials = match rules.mode {
            Credentials::Bypass => !is_waived && waiver.is_none_or(|waiver| rules.adds_to(waiver)),
            Credentials::Separate => true,
            Credentials::Shared => false,
        };
        let mut credentials = Vec::new();
        if checks_credentials {
            let counts = |name: &HeaderName, value: &HeaderValue| {
                waiver.is_none_or(|waiver| rules.adds(name, waiver))
                    && rules.split(name, value).next().is_some()
            };
            let lines = request.headers.iter().filter(|(name, value)| {
                is_suspect(name, value, options, outer) && counts(name, value)
            });
            credentials.extend(lines.map(HeaderLine::new));
            for line in nesting::outer_credentials(outer) {
                if !credentials.contains(line) && counts(&line.name, &line.value) {
                    credentials.push(line.clone());
                }
            }
        }
        Self { parts, checks_credentials, credentials, is_anonymous: false }
    }
}

impl HeaderLine {
    fn new((name, value): (&HeaderName, &HeaderValue)) -> Self {
        Self { name: name.clone(), value: value.clone() }
    }
}

/// Whether the layer has `per_user`, and the request has none of the extensions that name a user.
fn lacks_user(options: &Options, values: &[Option<Vec<u8>>]) -> bool {
    let mut parts = options.key_parts.iter().zip(values);
    options.per_user() && !parts.any(|(part, value)| part.kind == PartKind::User && value.is_some())
}

/// Whether this layer, or one around it, takes the header for one that may hold credentials.
fn is_suspect(
    name: &HeaderName,
    value: &HeaderValue,
    options: &Options,
    outer: &[OuterLayer],
) -> bool {
    value.is_sensitive()
        || options.credentials.covers(name)
        || outer.iter().any(|layer| layer.options.credentials.covers(name))
}

/// The request's lines that may hold credentials, without those that are `known`.
fn suspect_lines(
    request: &Parts,
    options: &Options,
    outer: &[OuterLayer],
    known: &[HeaderLine],
) -> Vec<HeaderLine> {
    let mut lines = Vec::new();
    for (name, value) in &request.headers {
        let is_known = || known.iter().any(|line| line.name == name && line.value == value);
        if is_suspect(name, value, options, outer) && !is_known() {
            lines.push(HeaderLine::new((name, value)));
        }
    }
    lines
}

#[derive(Clone)]
pub(crate) struct RequestKey {
    pub name: Name,
    /// The entry belongs to one user, so it may hold a `private` response.
    pub private: bool,
    /// The layer whose query rules name the resource, if that is not this one.
    pub resource_layer: Option<Arc<Options>>,
}

impl RequestKey {
    /// Returns the key, or the reason to bypass.
    pub(super) fn of(
        request: &Parts,
        options: &Options,
        identity: &Identity,
        outer: &[OuterLayer],
        nesting: Nesting,
    ) -> Result<Self, Event> {
        if !options.engine.limits.enabled {
            return Err(Event::BypassDisabled);
        }
        let separate = !identity.credentials.is_empty();
        if separate
            && options.credentials.mode == Credentials::Bypass
            && !options.waives_credentials()
        {
            return Err(Event::BypassCredentials);
        }
        let uri = original_uri(request, options);
        let url = Url::of(uri, request).ok_or(Event::BypassRequest)?;
        let resource_layer = match nesting {
            Nesting::FinerQuery { outer: index } => Some(outer[index].options.clone()),
            Nesting::StandingIn { outer: index } if outer[index].options.query != options.query => {
                Some(outer[index].options.clone())
            }
            _ => None,
        };
        let mut name = url.resource(&resource_layer.as_deref().unwrap_or(options).query);
        if resource_layer.is_some() {
            let query = url.query.and_then(|query| options.query.apply(query));
            name.push(b'Q', query.unwrap_or_default().as_bytes());
        }
        push_route(&mut name, request, uri, &url, &options.query);

        // These two keep a nested layer's key apart from that of every layer around it. Otherwise an
        // outer layer would serve this layer's entry to requests that never pass what lies between.
        let reads_same_keys = |layer: &OuterLayer| {
            layer.options.key_parts.is_empty()
                && layer.options.engine.shares_entries_with(&options.engine)
        };
        let depth = outer.iter().filter(|layer| !layer.options.key_parts.is_empty()).count();
        if depth > 0 && !options.key_parts.is_empty() {
            name.push(b'n', &[depth as u8]);
        } else if options.key_parts.is_empty()
            && (nesting.is_finer() || outer.iter().any(reads_same_keys))
        {
            name.push(b'l', &outer.len().to_le_bytes()[..2]);
        }
        if separate {
            push_credentials(&mut name, options, identity);
        }
        for (part, value) in options.key_parts.iter().zip(&identity.parts) {
            if identity.is_anonymous && part.kind == PartKind::User {
                name.push(b'a', b"");
                continue;
            }
            // The label keeps a user's entry apart from that of, say, a tenant with the same id.
            let label = if options.per_user() { b'u' } else { b'k' };
            name.push(label, value.as_ref().ok_or(Event::BypassDeclined)?);
        }
        if outer.iter().any(OuterLayer::refused) {
            return Err(Event::BypassDeclined);
        }
        let has_user = options.per_user() && !identity.is_anonymous;
        // Whatever this layer waives, an outer layer's anonymous requests share with nobody else.
        if !has_user && !outer.iter().any(OuterLayer::knows_user) {
            if outer.iter().any(OuterLayer::has_seen_stranger) {
                return Err(Event::BypassCredentials);
            }
            if outer.iter().any(|layer| layer.identity.is_anonymous) {
                name.push(b'A', b"");
            }
        }
        let inherited = outer.iter().flat_map(|layer| &layer.identity.parts);
        for (index, part) in (0_u32..).zip(inherited) {
            if let Some(part) = part {
                name.push(b'o', &index.to_le_bytes());
                name.push(b'=', part);
            }
        }
        if request.method != Method::GET && request.method != Method::HEAD {
            push_body(&mut name, request)?;
        }
        name.end_family();
        let private = separate || has_user || outer.iter().any(OuterLayer::knows_user);
        Ok(Self { name, private, resource_layer })
    }

    /// Names the entry that only HEAD requests use. A router may have sent a HEAD to a handler of
    /// its own, so what the service answers to a HEAD must never serve a GET.
    pub(super) fn for_head(&mut self) {
        self.name.add_to_family(b'm', b"HEAD");
    }

    /// Makes the name that of this request's variant of a response with this `Vary`.
    pub(super) fn select(&mut self, vary: &[HeaderName], headers: &HeaderMap) {
        self.name.back_to_base();
        for header in vary {
            self.name.push(b'v', header.as_ref());
            self.name.push(b'=', &selecting_value(headers, header));
        }
    }
}

/// A request extension: the digest of the body of a POST or QUERY that is declared to be a read.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct BodyDigest(pub Digest);

fn push_body(name: &mut Name, request: &Parts) -> Result<(), Event> {
    let BodyDigest(digest) = request.extensions.get().ok_or(Event::BypassMethod)?;
    name.push(b'm', request.method.as_str().as_bytes());
    // gRPC names its encodings in headers of its own, and sends no `Vary`.
    for header in ["content-type", "content-encoding", "grpc-encoding", "grpc-accept-encoding"] {
        let mut value = selecting_value(&request.headers, &HeaderName::from_static(header));
        // Letter case and spaces matter only in a boundary, or inside quotes.
        if !value.contains(&b'"')
            && !value.windows(8).any(|word| word.eq_ignore_ascii_case(b"boundary"))
        {
            value.retain(|byte| !byte.is_ascii_whitespace());
            value.make_ascii_lowercase();
        }
        name.push(b't', &value);
    }
    name.push(b'b', &digest.0);
    Ok(())
}

fn push_credentials(name: &mut Name, options: &Options, identity: &Identity) {
    let lines = identity.credentials.iter();
    let mut credentials: Vec<_> = lines
        .flat_map(|line| {
            options
                .credentials
                .split(&line.name, &line.value)
                .map(|value| (line.name.as_str(), value))
        })
        .collect();
    credentials
        .sort_by_key(|(header, value)| (*header, (*header == COOKIE).then(|| pair(value).0)));
    for (header, value) in credentials {
        name.push(b'c', header.as_bytes());
        name.push(b'=', value);
    }
}

/// Adds all else that tells a service where the request went. An invalidation covers all of it.
fn push_route(name: &mut Name, request: &Parts, uri: &Uri, url: &Url<'_>, rules: &QueryRules) {
    match url.host.map(|host| &host[url.bare_host().len()..]) {
        None => name.push(b':', b"no host"),
        Some([]) => {}
        Some(default_port) => name.push(b':', default_port),
    }
    if let Some(scheme) = uri.scheme().filter(|scheme| **scheme != Scheme::HTTP) {
        name.push_lowercase(b's', scheme.as_str().as_bytes());
    }
    // A rewrite may depend on anything, and cannot be told from `nest` taking a prefix off.
    let path = request.uri.path();
    let query = request.uri.query();
    if query != url.query {
        // The rules speak of the client's parameters, and a rewrite may have given them a meaning.
        name.push(b'r', path.as_bytes());
        name.push(b'q', query.unwrap_or_default().as_bytes());
    } else if path != url.path {
        let kept = query.and_then(|query| rules.apply(query));
        name.push(b'r', path.as_bytes());
        name.push(b'q', kept.unwrap_or_default().as_bytes());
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
                for line in lines() {
                    name.push(b'F', line);
                }
                return;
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

/// A header's value in a form that ordinary variants share. Only an absent header returns nothing.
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
