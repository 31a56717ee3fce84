//! Tells the layer's [advice](super::advice) of each hit, and of each request that caution has kept
//! from being one.

use http::request::Parts;
use http::{HeaderMap, HeaderName};
use tokio::time::Instant;

use super::advice::{BYPASS_SAMPLE, Cause, RouteName, name_of_credential};
use super::key::extensions::unknown_types;
use super::key::url::{original_uri, route_pattern};
use super::lists::{TypeKind, type_kind};
use super::options::Options;
use crate::route::Route;
use crate::stats::Event;
use crate::store::Digest;

/// The route's pattern, or else the path's first segment.
fn route_name<'a>(request: &'a Parts, options: &Options) -> RouteName<'a> {
    if let Some(text) = route_pattern(request) {
        return RouteName { text, is_declared: true };
    }
    let path = original_uri(request, options).path();
    let end = path.match_indices('/').nth(1).map_or(path.len(), |(end, _)| end);
    RouteName { text: &path[..end], is_declared: false }
}

#[inline]
pub(super) fn note_hit(request: &Parts, options: &Options) {
    options.memory.advice.note_hit(|| route_name(request, options));
}

pub(super) fn note_bypass(request: &Parts, options: &Options, reason: Event) {
    let rules = &options.credentials;
    let is_caution = matches!(reason, Event::BypassCredentials | Event::BypassExtension);
    if !is_caution || !options.memory.advice.samples_bypass() {
        return;
    }
    match reason {
        // A user who has chosen the treatment, or has named the credential, needs no advice.
        Event::BypassCredentials if rules.mode.is_none() => {
            let lines = request.headers.iter().filter(|(name, line)| rules.covers(name, line));
            let credentials = lines.flat_map(|(name, line)| rules.split(name, line));
            let unnamed = credentials.filter(|credential| !rules.names(*credential));
            let names =
                unnamed.map(|credential| name_of_credential(credential.header, credential.value));
            note_loss(options, route_name(request, options), BYPASS_SAMPLE, names);
        }
        Event::BypassExtension => {
            let types = unknown_types(&request.extensions, options);
            let names = types.iter().map(|name| match type_kind(name) {
                TypeKind::Nested | TypeKind::OtherAxum => (Cause::Router, name.as_str()),
                TypeKind::Harmless | TypeKind::Unknown => (Cause::Extension, name.as_str()),
            });
            note_loss(options, route_name(request, options), BYPASS_SAMPLE, names);
        }
        _ => {}
    }
}

/// For a compute whose response may be stored.
pub(super) fn note_miss(
    options: &Options,
    route: &Route,
    family: Digest,
    keyed: &[HeaderName],
    request: &HeaderMap,
    fresh_until: Instant,
) {
    let differing = options.memory.advice.differing_headers(family, keyed, request, fresh_until);
    if !differing.is_empty() {
        let names = differing.iter().map(|name| (Cause::Header, name.as_str()));
        note_loss(options, route.into(), 1, names);
    }
}

pub(super) fn note_token(options: &Options, route: &Route, header: &HeaderName) {
    note_loss(options, route.into(), 1, [(Cause::Token, header.as_str())].into_iter());
}

fn note_loss<'a>(
    options: &Options,
    route: RouteName<'_>,
    losses: u32,
    names: impl Iterator<Item = (Cause, &'a str)>,
) {
    options.memory.advice.note_loss(options.engine.namespace.as_str(), route, losses, names);
}

impl<'a> From<&'a Route> for RouteName<'a> {
    fn from(route: &'a Route) -> Self {
        Self { text: route.name(), is_declared: route.is_declared() }
    }
}
