//! A response's tags (RFC 9875).

use std::fmt;

use http::response::Parts;
use http::{HeaderMap, Request, Response};
use sfv::{BareItem, Item, Parser};
use tower::ServiceExt;

use super::inner::Inner;
use super::key::nesting::outer_layers;
use super::rules::fields::members;
use crate::store::Tag;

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
///
/// A response has only one extension of a type, so a middleware adds its tags to the handler's:
///
/// ```
/// # use tower_stampede::Tags;
/// # let mut response = axum::http::Response::new(());
/// response.extensions_mut().get_or_insert_default::<Tags>().extend(["tenant:3"]);
/// ```
#[derive(Clone, Default)]
pub struct Tags {
    names: Vec<String>,
    /// The tags that layers have added.
    of_layers: Vec<Tag>,
}

impl fmt::Debug for Tags {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Tags").field(&self.names).finish()
    }
}

impl<T: AsRef<str>> Extend<T> for Tags {
    fn extend<I: IntoIterator<Item = T>>(&mut self, tags: I) {
        self.names.extend(Self::new(tags).names);
    }
}

/// Calls the inner service, and adds the tags that the layers give the response.
pub(super) async fn call_tagged<S: Inner<B>, B>(
    inner: S,
    request: Request<B>,
) -> Result<Response<S::Body>, S::Error> {
    let layers = outer_layers(request.extensions());
    let tags: Vec<_> = layers.iter().flat_map(|layer| &layer.tags).cloned().collect();
    let mut response = inner.oneshot(request).await?;
    if !tags.is_empty() {
        response.extensions_mut().get_or_insert_default::<Tags>().of_layers.extend(tags);
    }
    Ok(response)
}

impl Tags {
    /// Any text will do as a tag, for [`Cache::invalidate_tag`](crate::Cache::invalidate_tag).
    pub fn new(tags: impl IntoIterator<Item: AsRef<str>>) -> Self {
        let names = tags.into_iter().map(|tag| tag.as_ref().to_owned()).collect();
        Self { names, of_layers: Vec::new() }
    }

    /// The tags that your program has put in, in that order. Those that a layer adds, as with
    /// [`tag_with`](super::StampedeLayer::tag_with), are not among them. A hit has no extensions.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.names.iter().map(String::as_str)
    }
}

/// Returns `None` if `Cache-Groups` is malformed.
pub(super) fn of_response(response: &Parts) -> Option<Vec<Tag>> {
    let TagField { names, malformed } = TagField::read(&response.headers, "cache-groups");
    let mut tags: Vec<_> = names.iter().map(Tag::new).collect();
    if let Some(extension) = response.extensions.get::<Tags>() {
        tags.extend(extension.names().map(Tag::new));
        tags.extend_from_slice(&extension.of_layers);
    }
    (malformed == 0).then_some(tags)
}

/// A header that lists tags.
#[derive(Default)]
pub(super) struct TagField {
    /// One for each member. Of a malformed member, this is the text between its quotes.
    pub names: Vec<Vec<u8>>,
    pub malformed: usize,
}

impl TagField {
    pub(super) fn read(headers: &HeaderMap, name: &str) -> Self {
        let mut field = Self::default();
        for member in members(headers, name) {
            let tag = well_formed(member);
            field.malformed += usize::from(tag.is_none());
            let text = member.strip_prefix(b"\"").unwrap_or(member);
            let text = text.split(|byte| *byte == b'"').next().unwrap_or(text);
            field.names.push(tag.unwrap_or_else(|| text.to_vec()));
        }
        field
    }
}

/// A tag that lacks its quotes is taken as it is written, so `007` is not the number 7.
fn well_formed(member: &[u8]) -> Option<Vec<u8>> {
    let bare = member.split(|byte| *byte == b';').next()?;
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_.:/".contains(byte);
    match Parser::new(member).parse::<Item>().map(|item| item.bare_item) {
        Ok(BareItem::String(tag)) => Some(tag.as_str().into()),
        Ok(BareItem::Token(tag)) => Some(tag.as_str().into()),
        _ => (!bare.is_empty() && bare.iter().all(is_plain)).then(|| bare.to_vec()),
    }
}
