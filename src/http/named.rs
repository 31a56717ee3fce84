//! The invalidations that a response names.

use futures_util::future::BoxFuture;
use http::Response;
use http::header::{CONTENT_LOCATION, LOCATION};

use super::invalidations::{Invalidations, Resolved, name_for_tool, same_host};
use super::key::nesting::OuterLayer;
use super::tags::TagField;
use crate::coherence::Named;
use crate::stats::Event;
use crate::store::{Digest, Invalidation};

/// For a read that has changed something, such as an admin's link. Returns `None` for any other.
pub(super) fn invalidate_for_read<B>(
    layer: &OuterLayer,
    response: &Response<B>,
) -> Option<BoxFuture<'static, ()>> {
    response.extensions().get::<Invalidations>().filter(|named| **named != Invalidations::new())?;
    let all = in_extension(layer, response);
    let engine = layer.options.engine.clone();
    // The change has happened, so the response goes out. The engine logs, counts and replays.
    Some(Box::pin(async move { drop(engine.invalidate(&all).await) }))
}

pub(super) fn in_extension<B>(layer: &OuterLayer, response: &Response<B>) -> Vec<Named> {
    let Some(named) = response.extensions().get::<Invalidations>() else { return Vec::new() };
    let options = &layer.options;
    let Resolved { all, error } = named.resolve(base(layer).as_ref(), options.resource_query());
    if let Some(error) = error {
        tracing::warn!(%error, "a response names a URL that cannot be invalidated");
        options.engine.counters.count(Event::FailedInvalidation);
    }
    all
}

/// The tags in `Cache-Group-Invalidation` (RFC 9875).
pub(super) fn in_header<B>(layer: &OuterLayer, response: &Response<B>) -> Vec<Named> {
    let TagField { names, malformed } =
        TagField::read(response.headers(), "cache-group-invalidation");
    if malformed > 0 {
        tracing::warn!(
            malformed,
            "Cache-Group-Invalidation has malformed tags, which may have been misread; \
             write each tag in ASCII and in quotes"
        );
        layer.options.engine.counters.count(Event::FailedInvalidation);
    }
    let named = |name: Vec<u8>| {
        Named::tag(Invalidation::Tag(Digest::of(&name)), &String::from_utf8_lossy(&name))
    };
    names.into_iter().map(named).collect()
}

pub(super) fn locations<B>(layer: &OuterLayer, response: &Response<B>) -> Vec<Named> {
    let Some(base) = base(layer) else { return Vec::new() };
    let rules = layer.options.resource_query();
    let lines =
        [LOCATION, CONTENT_LOCATION].into_iter().flat_map(|name| response.headers().get_all(name));
    lines.filter_map(|line| same_host(&base, line.as_bytes(), rules)).flatten().collect()
}

/// The invalidations of the request's own URL.
pub(super) fn own_url(layer: &OuterLayer) -> Vec<Named> {
    let Some(url) = &layer.url else { return Vec::new() };
    let rules = layer.options.resource_query();
    let name = base(layer).map(|mut base| {
        base.set_query(url.as_url().query);
        name_for_tool(&base, rules)
    });
    let named = |what| name.as_ref().map_or(Named::from(what), |name| Named::url(what, name));
    url.as_url().resources(rules).map(Invalidation::Resource).map(named).collect()
}

/// The URL that a response's own are relative to.
fn base(layer: &OuterLayer) -> Option<url::Url> {
    let url = layer.url.as_ref()?.as_url();
    let host = String::from_utf8_lossy(url.bare_host());
    url::Url::parse(&format!("http://{host}{}", url.path)).ok()
}
