//! Who may share: sorts a request's headers, and decides what its credentials and extensions mean.
//!
//! Two callers share an answer only if nothing that a layer can see tells them apart, other than what
//! is known to be harmless or what the user has said to ignore.

use http::request::Parts;
use http::{HeaderName, HeaderValue, Method};
use smallvec::SmallVec;

use super::extensions::{is_known, unknown_types};
use super::nesting::OuterLayers;
use super::view::View;
use crate::http::lists::{HeaderKind, header_kind};
use crate::http::options::Options;
use crate::http::options::credentials::{Credential, Credentials};
use crate::stats::Event;

/// The headers of a request that may tell it from others.
#[derive(Default)]
pub(super) struct SortedHeaders<'a> {
    pub credentials: Vec<Credential<'a>>,
    /// The headers that select a variant, in the order of their names.
    pub keyed: SmallVec<[&'a HeaderName; 4]>,
    /// The lines in which proxies say what the client asked for, each with its place in the key.
    pub forwarding: SmallVec<[(u8, &'a HeaderValue); 4]>,
    pub has_forwarded: bool,
}

impl<'a> SortedHeaders<'a> {
    pub(super) fn of(request: &'a Parts, options: &Options) -> Self {
        let rules = &options.credentials;
        let mut sorted = Self::default();
        for (name, line) in &request.headers {
            let kind = header_kind(name.as_str());
            match kind {
                HeaderKind::Forwarding(place) => sorted.forwarding.push((place, line)),
                HeaderKind::Forwarded => sorted.has_forwarded = true,
                _ => {}
            }
            if rules.covers_kind(kind, name, line) {
                sorted.credentials.extend(rules.split(name, line));
            } else if is_keyed(kind, name, &request.method, options) {
                sorted.keyed.push(name);
            }
        }
        sorted.keyed.sort_unstable_by_key(|name| name.as_str());
        sorted.keyed.dedup();
        sorted.forwarding.sort_by_key(|(place, _)| *place);
        sorted
    }
}

/// Whether a header that holds no credentials selects a variant.
#[inline]
pub(super) fn is_keyed(
    kind: HeaderKind,
    name: &HeaderName,
    method: &Method,
    options: &Options,
) -> bool {
    let may_matter = match kind {
        HeaderKind::Unknown => true,
        HeaderKind::DescribesBody => matches!(*method, Method::GET | Method::HEAD),
        _ => false,
    };
    may_matter
        && !options.trust_vary
        && !options.key_headers.contains(name)
        && !options.ignored_headers.contain(name.as_ref(), <[u8]>::eq_ignore_ascii_case)
}

/// Returns the credentials that go into the key, or the reason to bypass.
///
/// For each credential and each extension of an unknown type, the innermost layer that has been told
/// what to do decides. An outer layer's word covers only what it saw, since a middleware between the
/// layers may have learnt more about the user.
#[inline]
pub(super) fn keyed_credentials<'a>(
    request: &'a Parts,
    credentials: Vec<Credential<'a>>,
    own: View<'_>,
    outer: &'a OuterLayers,
) -> Result<Vec<Credential<'a>>, Event> {
    // Most hits have neither.
    if credentials.is_empty()
        && outer.is_empty()
        && unknown_types(&request.extensions, own.options).is_empty()
    {
        return Ok(credentials);
    }
    apply_treatments(request, credentials, own, outer)
}

fn apply_treatments<'a>(
    request: &'a Parts,
    mut credentials: Vec<Credential<'a>>,
    own: View<'_>,
    outer: &'a OuterLayers,
) -> Result<Vec<Credential<'a>>, Event> {
    let rules = &own.options.credentials;
    for line in outer.iter().flat_map(|layer| &layer.lines) {
        if rules.covers(&line.name, &line.value) {
            for credential in rules.split(&line.name, &line.value) {
                if !credentials.contains(&credential) {
                    credentials.push(credential);
                }
            }
        }
    }

    // Nobody's word covers the entry of anonymous requests. Otherwise a user whom authentication did
    // not recognise could fill it.
    let knows_user = own.knows_user() || outer.iter().any(|layer| layer.view().knows_user());
    let is_anonymous = own.is_anonymous()
        || (!knows_user && outer.iter().any(|layer| layer.view().is_anonymous()));
    let own_treatment = if is_anonymous { Some(Credentials::Bypass) } else { own.treatment() };

    let mut keyed = Vec::new();
    for credential in credentials {
        let is_named = rules.names(credential);
        let mut witnesses = outer.iter().rev().filter(|layer| {
            layer.saw(credential) && (!is_named || layer.options.credentials.names(credential))
        });
        let treatment = own_treatment.or_else(|| witnesses.find_map(|it| it.view().treatment()));
        match treatment.unwrap_or_default() {
            Credentials::Bypass => return Err(Event::BypassCredentials),
            Credentials::Separate => keyed.push(credential),
            Credentials::Shared => {}
        }
    }

    if own_treatment.is_none_or(|treatment| treatment == Credentials::Bypass) {
        let present = unknown_types(&request.extensions, own.options);
        let seen_outside = outer.iter().flat_map(|layer| &layer.unknown_types);
        for name in present.iter().chain(seen_outside.filter(|name| !is_known(name, own.options))) {
            let mut witnesses = outer.iter().rev().filter(|layer| layer.saw_type(name));
            let treatment =
                own_treatment.or_else(|| witnesses.find_map(|it| it.view().treatment()));
            if treatment.unwrap_or_default() == Credentials::Bypass {
                return Err(Event::BypassExtension);
            }
        }
    }
    Ok(keyed)
}
