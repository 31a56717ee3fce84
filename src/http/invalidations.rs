//! Invalidation by URL, and of several things at once.

use http::Uri;

use super::key::url::Url;
use super::options::query::QueryRules;
use crate::cache::Cache;
use crate::coherence::Named;
use crate::error::Error;
use crate::store::{Digest, Invalidation, Name};

/// Any mix of keys, URLs and tags to invalidate, for [`Cache::invalidate_all`].
///
/// As an extension of a write's response, it has the layer invalidate them before the response
/// leaves. Clients do not see it, and its URLs may then be relative to the request's. On a route
/// that no layer wraps, the extension does nothing.
///
/// ```
/// use axum::Extension;
/// use tower_stampede::Invalidations;
///
/// async fn change_price() -> Extension<Invalidations> {
///     Extension(Invalidations::new().key("price:7").url("/products/7").stale_tag("listings"))
/// }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Invalidations {
    items: Vec<Item>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Item {
    Key(String),
    StaleKey(String),
    Url(String),
    StaleUrl(String),
    Tag(String),
    StaleTag(String),
}

/// What can be sent of a list.
#[derive(Default)]
pub(super) struct Resolved {
    pub all: Vec<Named>,
    /// The error of a URL that had to be left out.
    pub error: Option<Error>,
}

impl Invalidations {
    /// An empty list.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds what [`Cache::invalidate`] does.
    pub fn key(self, key: impl AsRef<str>) -> Self {
        self.with(Item::Key(key.as_ref().to_owned()))
    }

    /// Adds what [`Cache::mark_stale`] does.
    pub fn stale_key(self, key: impl AsRef<str>) -> Self {
        self.with(Item::StaleKey(key.as_ref().to_owned()))
    }

    /// Adds what [`Cache::invalidate_url`] does.
    pub fn url(self, url: impl Into<String>) -> Self {
        self.with(Item::Url(url.into()))
    }

    /// Adds what [`Cache::mark_url_stale`] does.
    pub fn stale_url(self, url: impl Into<String>) -> Self {
        self.with(Item::StaleUrl(url.into()))
    }

    /// Adds what [`Cache::invalidate_tag`] does.
    pub fn tag(self, tag: impl AsRef<str>) -> Self {
        self.with(Item::Tag(tag.as_ref().to_owned()))
    }

    /// Adds what [`Cache::mark_tag_stale`] does.
    pub fn stale_tag(self, tag: impl AsRef<str>) -> Self {
        self.with(Item::StaleTag(tag.as_ref().to_owned()))
    }

    /// The keys in the list, as they were written, with those that are only marked stale.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.items.iter().filter_map(|item| match item {
            Item::Key(name) | Item::StaleKey(name) => Some(name.as_str()),
            _ => None,
        })
    }

    /// The URLs in the list, as they were written, with those that are only marked stale.
    pub fn urls(&self) -> impl Iterator<Item = &str> {
        self.items.iter().filter_map(|item| match item {
            Item::Url(name) | Item::StaleUrl(name) => Some(name.as_str()),
            _ => None,
        })
    }

    /// The tags in the list, as they were written, with those that are only marked stale.
    pub fn tags(&self) -> impl Iterator<Item = &str> {
        self.items.iter().filter_map(|item| match item {
            Item::Tag(name) | Item::StaleTag(name) => Some(name.as_str()),
            _ => None,
        })
    }

    fn with(mut self, item: Item) -> Self {
        self.items.push(item);
        self
    }

    pub(super) fn resolve(&self, base: Option<&url::Url>, rules: &QueryRules) -> Resolved {
        let mut resolved = Resolved::default();
        for item in &self.items {
            let kind = match item {
                Item::Key(_) | Item::Url(_) => Invalidation::Resource,
                Item::StaleKey(_) | Item::StaleUrl(_) => Invalidation::MarkStale,
                Item::Tag(_) => Invalidation::Tag,
                Item::StaleTag(_) => Invalidation::MarkTagStale,
            };
            match item {
                Item::Key(key) | Item::StaleKey(key) => {
                    resolved.all.push(Named::key(kind(Name::of_value(key).resource()), key));
                }
                Item::Tag(tag) | Item::StaleTag(tag) => {
                    resolved.all.push(Named::tag(kind(Digest::of(tag)), tag));
                }
                Item::Url(text) | Item::StaleUrl(text) => match parse(text, base) {
                    Ok(url) => resolved.all.extend(of_url(kind, &url, text, rules)),
                    Err(error) => resolved.error = Some(error),
                },
            }
        }
        resolved
    }
}

impl Cache {
    /// Makes all these invalidations. All are queued before the first is awaited, so neither an
    /// outage nor a cancellation loses any.
    ///
    /// moka's method of this name empties a cache. Here that is [`clear`](Self::clear).
    ///
    /// # Errors
    ///
    /// As [`invalidate_url`](Self::invalidate_url). A bad URL does not keep the others from being made.
    pub async fn invalidate_all(&self, all: Invalidations) -> Result<(), Error> {
        let Resolved { all, error } = all.resolve(None, &QueryRules::default());
        let sent = self.engine.invalidate(&all).await;
        error.map_or(sent, Err)
    }

    /// Removes every response stored for this absolute URL, whatever its scheme, spelling, variant,
    /// user or request body, and voids any compute of them. Write the query as the layer's key has
    /// it: without the parameters that the layer ignores, and sorted if the layer sorts them.
    ///
    /// # Errors
    ///
    /// As [`invalidate`](Self::invalidate), and [`Error::Invalid`] for a URL without a host.
    pub async fn invalidate_url(&self, url: &str) -> Result<(), Error> {
        self.invalidate_all(Invalidations::new().url(url)).await
    }

    /// Makes every response stored for this URL stale, so that each is served while one refresh runs.
    ///
    /// # Errors
    ///
    /// As [`invalidate_url`](Self::invalidate_url).
    pub async fn mark_url_stale(&self, url: &str) -> Result<(), Error> {
        self.invalidate_all(Invalidations::new().stale_url(url)).await
    }
}

pub(super) fn parse(text: &str, base: Option<&url::Url>) -> Result<url::Url, Error> {
    let url = url::Url::options().base_url(base).parse(text).ok().filter(url::Url::has_host);
    url.ok_or_else(|| {
        Error::invalid("url", "must be absolute, like `https://shop.example/products/7`")
    })
}

/// The tool does not know the layer's rules for queries, so they are applied here.
pub(super) fn name_for_tool(url: &url::Url, rules: &QueryRules) -> String {
    let mut name =
        format!("{}://{}", url.scheme(), &url[url::Position::BeforeHost..url::Position::AfterPath]);
    if let Some(query) = url.query().and_then(|query| rules.apply(query)) {
        name.push('?');
        name.push_str(&query);
    }
    name
}

fn host_of(url: &url::Url) -> &[u8] {
    url[url::Position::BeforeHost..url::Position::AfterPort].as_bytes()
}

/// Keys hold a target as it was sent. A browser sends `url`, and other clients send `text` as it is.
pub(super) fn spellings<T>(url: &url::Url, text: &str, each: impl Fn(Url<'_>) -> T) -> Vec<T> {
    let host = Some(host_of(url));
    let as_written = text.trim().parse::<Uri>().ok().filter(|uri| uri.path().starts_with('/'));
    let as_written = as_written.map(|uri| each(Url { host, path: uri.path(), query: uri.query() }));
    [each(Url { host, path: url.path(), query: url.query() })]
        .into_iter()
        .chain(as_written)
        .collect()
}

fn of_url(
    kind: fn(Digest) -> Invalidation,
    url: &url::Url,
    text: &str,
    rules: &QueryRules,
) -> Vec<Named> {
    let mut all: Vec<_> =
        spellings(url, text, |url| url.resources(rules)).into_iter().flatten().collect();
    all.sort_unstable();
    all.dedup();
    let name = name_for_tool(url, rules);
    all.into_iter().map(|resource| Named::url(kind(resource), &name)).collect()
}

/// The invalidations of a `Location`. One host must not be able to empty another's entries.
pub(super) fn same_host(
    base: &url::Url,
    reference: &[u8],
    rules: &QueryRules,
) -> Option<Vec<Named>> {
    let text = str::from_utf8(reference).ok()?;
    let url = base.join(text).ok()?;
    let bare = |url| Url { host: Some(host_of(url)), path: "", query: None }.bare_host();
    (bare(&url) == bare(base)).then(|| of_url(Invalidation::Resource, &url, text, rules))
}
