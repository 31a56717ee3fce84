//! Builds a request's key from its URL, credentials, key parts, body and headers.

use http::header::COOKIE;
use http::request::Parts;
use http::{HeaderMap, HeaderName, Method};
use smallvec::SmallVec;

use super::destination::{push_forwarding, push_route};
use super::nesting::{OuterLayers, outer_layers};
use super::selecting::{push_header, selecting_cookies, selecting_value};
use super::sharing::{SortedHeaders, is_keyed, keyed_credentials};
use super::url::{Url, original_uri};
use super::view::View;
use crate::http::lists::HeaderKind;
use crate::http::options::credentials::Credential;
use crate::http::options::{Options, PartKind, PartValues, cookies};
use crate::stats::Event;
use crate::store::{Digest, Name};

#[derive(Clone)]
pub(crate) struct RequestKey {
    pub name: Name,
    /// The entry belongs to one user, so it may hold a `private` response.
    pub private: bool,
    /// The headers that select the variant whatever the response's `Vary` says.
    pub keyed_headers: SmallVec<[HeaderName; 2]>,
}

impl RequestKey {
    /// Returns the key, or the reason to bypass.
    pub(crate) fn of(
        request: &Parts,
        options: &Options,
        parts: &PartValues,
    ) -> Result<Self, Event> {
        if !options.engine.config.enabled {
            return Err(Event::BypassDisabled);
        }
        let own = View { options, parts };
        let outer = outer_layers(&request.extensions);
        let is_anonymous = own.is_anonymous();
        let mut required = options.key_parts.iter().zip(parts);
        if required
            .any(|(part, value)| value.is_none() && !(is_anonymous && part.kind == PartKind::User))
        {
            return Err(Event::BypassDeclined);
        }
        let mut headers = SortedHeaders::of(request, options);
        let credentials = std::mem::take(&mut headers.credentials);
        let credentials = keyed_credentials(request, credentials, own, outer)?;
        let private = !credentials.is_empty()
            || own.knows_user()
            || outer.iter().any(|layer| layer.view().knows_user());

        let mut name = name_of_url(request, options, outer).ok_or(Event::BypassRequest)?;
        push_forwarding(&mut name, request, &headers);
        if !credentials.is_empty() {
            push_credentials(&mut name, credentials);
        }
        for value in parts {
            match value {
                // The label keeps a user's entry apart from that of, say, a tenant with the same id.
                Some(value) => name.push(if options.per_user() { b'u' } else { b'k' }, value),
                None => name.push(b'a', b""),
            }
        }
        push_outer_parts(&mut name, request, outer)?;
        if request.method != Method::GET && request.method != Method::HEAD {
            push_body(&mut name, request)?;
        }
        name.end_family();

        for header in &headers.keyed {
            push_header(&mut name, header, &request.headers);
        }
        if !outer.is_empty() {
            push_outer_headers(&mut name, request, options, outer);
        }
        name.end_base();
        Ok(Self { name, private, keyed_headers: headers.keyed.into_iter().cloned().collect() })
    }

    /// Names the entry that only HEAD requests use. A router may have sent a HEAD to a handler of
    /// its own, so what the service answers to a HEAD must never serve a GET.
    pub(crate) fn for_head(&mut self) {
        self.name.add_to_family(b'm', b"HEAD");
    }

    /// Gives requests that forbid storing a flight of their own, so that they cannot keep the answer
    /// of other requests from being stored.
    pub(crate) fn for_no_store(&mut self) {
        self.name.add_to_family(b'm', b"no-store");
    }

    /// Makes the name that of this request's variant of a response with this `Vary`.
    pub(crate) fn select(&mut self, vary: &[HeaderName], headers: &HeaderMap, options: &Options) {
        self.name.back_to_base();
        for header in vary.iter().filter(|header| !self.keyed_headers.contains(header)) {
            if header == COOKIE {
                self.name.push(b'v', header.as_ref());
                self.name.push(b'=', &selecting_cookies(headers, &options.credentials.cookies));
            } else {
                push_header(&mut self.name, header, headers);
            }
        }
    }
}

/// The URL whose invalidation covers a request's entry. Returns `None` if the request names two hosts.
pub(crate) fn resource_url<'a>(request: &'a Parts, options: &Options) -> Option<Url<'a>> {
    match outer_layers(&request.extensions).of_same_cache(options) {
        Some(layer) => Some(layer.url.as_ref()?.as_url()),
        None => Url::of(original_uri(request, options), request),
    }
}

fn name_of_url(request: &Parts, options: &Options, outer: &OuterLayers) -> Option<Name> {
    let uri = original_uri(request, options);
    let url = Url::of(uri, request)?;
    let mut name;
    if outer.is_empty() {
        name = url.resource(&options.query);
    } else {
        name = resource_url(request, options)?.resource(options.resource_query());
        // An outer layer must not find this entry, or it would serve it to requests that never pass
        // what lies between the layers.
        name.push(b'l', &outer.len().to_le_bytes());
        name.push(b'U', url.resource(&options.query).as_bytes());
    }
    push_route(&mut name, request, uri, &url, &options.query);
    Some(name)
}

fn push_credentials(name: &mut Name, mut credentials: Vec<Credential<'_>>) {
    credentials.sort_by_key(|Credential { header, value }| {
        (header.as_str(), (*header == COOKIE).then(|| cookies::name_of(value)))
    });
    for Credential { header, value } in credentials {
        name.push(b'c', header.as_ref());
        name.push(b'=', value);
    }
}

fn push_outer_parts(name: &mut Name, request: &Parts, outer: &OuterLayers) -> Result<(), Event> {
    let mut push = |value: Option<&Vec<u8>>| match value {
        Some(value) => name.push(b'o', value),
        None => name.push(b'O', b""),
    };
    for layer in outer.iter() {
        for (part, value) in layer.options.key_parts.iter().zip(&layer.parts) {
            push(value.as_ref());
            if part.kind != PartKind::Function {
                // A middleware between the layers may have added or replaced the extension.
                push((part.read)(request).as_ref());
            } else if value.is_none() {
                return Err(Event::BypassDeclined);
            }
        }
    }
    Ok(())
}

/// Adds the keyed headers that a middleware between the layers has removed or changed.
fn push_outer_headers(name: &mut Name, request: &Parts, options: &Options, outer: &OuterLayers) {
    let mut gone: Vec<_> = outer.iter().flat_map(|layer| &layer.lines).collect();
    gone.retain(|line| {
        !options.credentials.covers(&line.name, &line.value)
            && is_keyed(HeaderKind::Unknown, &line.name, &request.method, options)
            && !request.headers.get_all(&line.name).iter().any(|value| value == line.value)
    });
    gone.sort_by_key(|line| line.name.as_str());
    for line in gone {
        name.push(b'V', line.name.as_ref());
        name.push(b'=', line.value.as_bytes());
    }
}

/// A request extension: the digest of the body of a POST or QUERY that is declared to be a read.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct BodyDigest(pub Digest);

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
