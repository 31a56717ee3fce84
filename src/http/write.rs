//! Invalidation by URL: on request, and after a write (RFC 9111, section 4.4, and RFC 9875).

use std::sync::Arc;

use http::header::{CONTENT_LOCATION, LOCATION};
use http::{Request, Uri};
use tower::ServiceExt;

use super::fields::Names;
use super::key::Url;
use super::layer::Options;
use super::origin::{Answer, Inner};
use super::{ResponseBody, status, tags};
use crate::cache::Event;
use crate::store::{Digest, Invalidation};
use crate::{Cache, Error};

impl Cache {
    /// Removes every response stored for this absolute URL, whatever its scheme, variant or user,
    /// and voids any compute of them. Leave out the query parameters that the layer ignores.
    ///
    /// # Errors
    ///
    /// As [`invalidate`](Self::invalidate), and [`Error::Invalid`] for a URL without a host.
    pub async fn invalidate_url(&self, url: &str) -> Result<(), Error> {
        let all: Vec<_> = absolute(url)?.map(Invalidation::Resource).collect();
        self.engine.invalidate(&all).await
    }

    /// Makes every response stored for this URL stale, so that each is served while one refresh runs.
    ///
    /// # Errors
    ///
    /// As [`invalidate_url`](Self::invalidate_url).
    pub async fn mark_url_stale(&self, url: &str) -> Result<(), Error> {
        let all: Vec<_> = absolute(url)?.map(Invalidation::MarkStale).collect();
        self.engine.invalidate(&all).await
    }
}

fn absolute(text: &str) -> Result<impl Iterator<Item = Digest> + use<>, Error> {
    let url = url::Url::parse(text).ok().filter(url::Url::has_host);
    let url = url.ok_or_else(|| {
        Error::invalid("url", "must be absolute, like `https://shop.example/products/7`")
    })?;
    Ok(resources(&url, text, &Names::default()).into_iter())
}

fn host_of(url: &url::Url) -> &[u8] {
    url[url::Position::BeforeHost..url::Position::AfterPort].as_bytes()
}

/// Keys hold a target as it was sent. A browser sends `url`, and other clients send `text` as it is.
fn resources(url: &url::Url, text: &str, ignored: &Names) -> Vec<Digest> {
    let resource =
        |path, query| Url { host: Some(host_of(url)), path, query }.resource(ignored).resource();
    let mut all = vec![resource(url.path(), url.query())];
    let as_written = text.trim().parse::<Uri>().ok().filter(|uri| uri.path().starts_with('/'));
    all.extend(as_written.as_ref().map(|uri| resource(uri.path(), uri.query())));
    all.dedup();
    all
}

/// The response leaves only when its invalidations have been sent, so the writer reads its write.
pub(super) async fn write<S: Inner<B>, B>(
    options: Arc<Options>,
    inner: S,
    request: Request<B>,
) -> Answer<S, B> {
    let (request, body) = request.into_parts();
    let target = Url::of(&request).filter(|_| options.invalidate_on_write).map(|url| {
        let host = String::from_utf8_lossy(url.host_and_default_port().0);
        (url.resource(&options.ignored_query).resource(), format!("http://{host}{}", url.path))
    });
    let mut response = inner.oneshot(Request::from_parts(request, body)).await?;
    let engine = &options.engine;

    let groups =
        tags::in_field(response.headers(), "cache-group-invalidation").unwrap_or_else(|| {
            tracing::warn!(
                "a malformed Cache-Group-Invalidation invalidates nothing; quote each tag"
            );
            engine.counters.count(Event::FailedInvalidation);
            Vec::new()
        });
    let mut all: Vec<_> = groups.into_iter().map(Invalidation::Tag).collect();
    if let Some((own, base)) = target.filter(|_| (200..400).contains(&response.status().as_u16())) {
        let fields = [LOCATION, CONTENT_LOCATION]
            .into_iter()
            .flat_map(|name| response.headers().get_all(name));
        let named =
            fields.filter_map(|field| same_host(&base, field.as_bytes(), &options.ignored_query));
        all.extend(named.flatten().chain([own]).map(Invalidation::Resource));
    }
    all.sort_unstable();
    all.dedup();
    // The write has happened, so its response goes out. The engine logs, counts and replays.
    let _ = engine.invalidate(&all).await;

    status::append(response.headers_mut(), status::bypassed(Event::BypassMethod));
    Ok(response.map(ResponseBody::passed))
}

/// One host must not be able to empty another's entries.
fn same_host(base: &str, reference: &[u8], ignored: &Names) -> Option<Vec<Digest>> {
    let (base, text) = (url::Url::parse(base).ok()?, str::from_utf8(reference).ok()?);
    let url = base.join(text).ok()?;
    let bare =
        |url| Url { host: Some(host_of(url)), path: "", query: None }.host_and_default_port().0;
    (bare(&url) == bare(&base)).then(|| resources(&url, text, ignored))
}
