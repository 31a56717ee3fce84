//! The caller's addresses, and what to look for in its response.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use http::request::Parts;
use memchr::memmem;

use super::scan::Watch;
use crate::http::key::nesting::OuterLayer;
use crate::http::lists::{HeaderKind, header_kind};
use crate::http::options::Options;
use crate::http::rules::fields::pair;
use crate::store::Digest;

/// No real request has more. A response is searched once for each.
const MAX_ADDRESSES: usize = 32;

/// Returns what to look for in the response to a request that `layer` forwards, if anything.
pub(crate) fn watch(request: &Parts, layer: &OuterLayer, variant: Digest) -> Option<Arc<Watch>> {
    // All who share the entry have the same host and key parts, so the page may show those.
    let host = layer.url.as_ref().and_then(|url| url.as_url().host);
    let keyed = || layer.parts.iter().flatten().map(Vec::as_slice).chain(host);
    let mut own = of_caller(request);
    own.retain(|address| !keyed().any(|part| memmem::find(part, address.as_bytes()).is_some()));
    if own.is_empty() {
        return None;
    }
    let memory = layer.options.memory.clone();
    let last = memory.sightings.get(&variant);
    Some(Watch::new(own, last, move |sighting| match sighting {
        Some(sighting) => memory.sightings.insert(variant, sighting),
        None => drop(memory.sightings.remove(&variant)),
    }))
}

/// Whether the response to this request is bound to stay with its caller, as the last one did.
pub(crate) fn rules_out_sharing(request: &Parts, options: &Options, variant: Digest) -> bool {
    let own = of_caller(request);
    let was_shown = || {
        let last = options.memory.sightings.get(&variant);
        last.is_some_and(|last| own.contains(&last.address))
    };
    own.len() > MAX_ADDRESSES || (!own.is_empty() && was_shown())
}

/// The caller's public addresses, as the connection and the proxies give them and in their usual form.
fn of_caller(request: &Parts) -> Vec<Arc<str>> {
    let mut texts = Vec::new();
    for (name, line) in &request.headers {
        let members = line.as_bytes().split(|byte| b",;".contains(byte));
        match header_kind(name.as_str()) {
            HeaderKind::Address => texts.extend(members),
            HeaderKind::Forwarded => {
                let clients = members.map(pair).filter(|(key, _)| key.eq_ignore_ascii_case(b"for"));
                texts.extend(clients.filter_map(|(_, client)| client));
            }
            _ => {}
        }
    }
    let peer = peer(request).map(|peer| peer.ip().to_string());
    let texts = texts.into_iter().flat_map(str::from_utf8).chain(peer.as_deref());

    let mut addresses = Vec::new();
    for word in texts.flat_map(|text| text.split([' ', '\t', '"', '[', ']', '%'])) {
        let without_port = word.rsplit_once(':').map(|(address, _)| address);
        for text in [word].into_iter().chain(without_port) {
            let Ok(address) = text.parse().map(|address: IpAddr| address.to_canonical()) else {
                continue;
            };
            for spelling in [address.to_string().into(), Arc::from(text)] {
                let has_room = addresses.len() <= MAX_ADDRESSES;
                if is_public(address) && has_room && !addresses.contains(&spelling) {
                    addresses.push(spelling);
                }
            }
        }
    }
    addresses
}

fn peer(request: &Parts) -> Option<SocketAddr> {
    let extensions = &request.extensions;
    let peer = extensions.get().copied();
    #[cfg(feature = "axum")]
    let peer = {
        use axum::extract::connect_info::{ConnectInfo, MockConnectInfo};
        let connected = extensions.get().map(|ConnectInfo(peer)| *peer);
        connected.or(extensions.get().map(|MockConnectInfo(peer)| *peer)).or(peer)
    };
    peer
}

/// The others belong to the site's own proxies as a rule, and pages mention them for other reasons.
fn is_public(address: IpAddr) -> bool {
    let is_private = match address {
        IpAddr::V4(address) => address.is_private() || address.is_link_local(),
        IpAddr::V6(address) => address.is_unique_local() || address.is_unicast_link_local(),
    };
    !(is_private || address.is_loopback() || address.is_unspecified())
}
