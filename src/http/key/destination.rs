//! The parts of a key that say where a request went, beside its URL.

use http::header::FORWARDED;
use http::request::Parts;
use http::uri::Scheme;
use http::{HeaderMap, Uri};

use super::sharing::SortedHeaders;
use super::url::Url;
use crate::http::lists::FORWARDED_PREFIX;
use crate::http::options::query::QueryRules;
use crate::http::rules::fields::pair;
use crate::store::Name;

/// Adds all else that tells a service where the request went. An invalidation covers all of it.
pub(super) fn push_route(
    name: &mut Name,
    request: &Parts,
    uri: &Uri,
    url: &Url<'_>,
    rules: &QueryRules,
) {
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
}

/// Adds what proxies say that the client asked for. Services build redirects from it.
pub(super) fn push_forwarding(name: &mut Name, request: &Parts, headers: &SortedHeaders<'_>) {
    for (place, line) in &headers.forwarding {
        for member in line.as_bytes().split(|byte| *byte == b',').map(<[u8]>::trim_ascii) {
            if *place == FORWARDED_PREFIX {
                name.push(*place, member);
            } else {
                name.push_lowercase(*place, member);
            }
        }
    }
    if headers.has_forwarded {
        push_forwarded(name, &request.headers);
    }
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
