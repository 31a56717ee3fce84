//! A response's tags (RFC 9875).

use http::HeaderMap;
use http::response::Parts;
use sfv::{BareItem, List, ListEntry, Parser};

use crate::store::Digest;

/// A response extension that names the response's tags, as `Cache-Groups` does, without showing
/// them to clients.
///
/// ```
/// use axum::Extension;
/// use tower_stampede::Tags;
///
/// async fn product() -> (Extension<Tags>, &'static str) {
///     (Extension(Tags::new(["product:7", "catalog"])), "a teapot")
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Tags(Vec<Digest>);

impl Tags {
    /// Any text will do as a tag, for [`Cache::invalidate_tag`](crate::Cache::invalidate_tag).
    pub fn new(tags: impl IntoIterator<Item: AsRef<str>>) -> Self {
        Self(tags.into_iter().map(|tag| Digest::of(tag.as_ref())).collect())
    }
}

/// Gives `None` if `Cache-Groups` is malformed.
pub(super) fn of_response(response: &Parts) -> Option<Vec<Digest>> {
    let mut tags = in_field(&response.headers, "cache-groups")?;
    tags.extend(response.extensions.get::<Tags>().into_iter().flat_map(|tags| &tags.0));
    Some(tags)
}

/// Gives `None` if the field is malformed. Tags that lack their quotes are taken too.
pub(super) fn in_field(headers: &HeaderMap, name: &str) -> Option<Vec<Digest>> {
    let mut tags = Vec::new();
    for line in headers.get_all(name) {
        for member in Parser::new(line.as_bytes().trim_ascii()).parse::<List>().ok()? {
            let ListEntry::Item(item) = member else { return None };
            tags.push(match item.bare_item {
                BareItem::String(tag) => Digest::of(tag.as_str()),
                BareItem::Token(tag) => Digest::of(tag.as_str()),
                BareItem::Integer(tag) => Digest::of(tag.to_string()),
                _ => return None,
            });
        }
    }
    Some(tags)
}
