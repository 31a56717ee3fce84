//! Passes a write to the service, and invalidates what it has changed (RFC 9111, section 4.4, and
//! RFC 9875).

use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use http::header::{CONTENT_LOCATION, LOCATION};
use http::{Request, Response};
use tokio::runtime::Handle;
use tower::ServiceExt;
use tracing::Instrument;

use super::inner::{Answer, Inner};
use super::invalidations::{Invalidations, same_host};
use super::key::url::{Url, original_uri};
use super::options::Options;
use super::rules::grpc::is_grpc;
use super::tags::TagField;
use super::{ResponseBody, status};
use crate::cache::{Engine, Event};
use crate::store::Invalidation;

/// A request extension, which a layer further in sets if it finds that the request is a read.
#[derive(Clone, Default)]
pub(super) struct IsRead(pub Arc<AtomicBool>);

pub(super) async fn write<S: Inner<B>, B: Send + 'static>(
    options: Arc<Options>,
    mut inner: S,
    request: Request<B>,
) -> Answer<S, B> {
    inner.ready().await?;
    if !options.finish_writes {
        return call_and_invalidate(options, inner, request).await;
    }
    match tokio::spawn(call_and_invalidate(options, inner, request).in_current_span()).await {
        Ok(answer) => answer,
        Err(error) => resume_unwind(error.try_into_panic().unwrap_or_else(|it| Box::new(it))),
    }
}

/// Invalidates a write's own URL if the write is dropped or panics, since it may have committed.
struct UnfinishedWrite<'a> {
    engine: &'a Arc<Engine>,
    own_url: Vec<Invalidation>,
    is_read: IsRead,
    runtime: Handle,
}

impl UnfinishedWrite<'_> {
    fn take_own_url(&mut self) -> Vec<Invalidation> {
        let own_url = std::mem::take(&mut self.own_url);
        if self.is_read.0.load(SeqCst) { Vec::new() } else { own_url }
    }
}

impl Drop for UnfinishedWrite<'_> {
    fn drop(&mut self) {
        for what in self.take_own_url() {
            tracing::debug!("a write ended without a response; its URL is invalidated");
            self.engine.invalidator.send_in_background(what, &self.runtime);
        }
    }
}

/// The response leaves only when its invalidations have been sent, so the writer reads its write.
async fn call_and_invalidate<S: Inner<B>, B>(
    options: Arc<Options>,
    mut inner: S,
    request: Request<B>,
) -> Answer<S, B> {
    let (engine, (mut request, body)) = (&options.engine, request.into_parts());
    let is_read = request.extensions.get_or_insert_default::<IsRead>().clone();
    // Every gRPC call is a POST, and its URL names a method and not what the call changes.
    let is_grpc = is_grpc(&request.headers);
    let url = Url::of(original_uri(&request, &options), &request);
    let base = url.as_ref().and_then(|url| {
        let host = String::from_utf8_lossy(url.bare_host());
        url::Url::parse(&format!("http://{host}{}", url.path)).ok()
    });
    let url = url.filter(|_| options.invalidate_on_write && !is_grpc);
    let own_url = url
        .iter()
        .flat_map(|url| url.resources(&options.query))
        .map(Invalidation::Resource)
        .collect();
    let mut write = UnfinishedWrite { engine, own_url, is_read, runtime: Handle::current() };

    let mut result = inner.call(Request::from_parts(request, body)).await;

    let mut all = write.take_own_url();
    if let Ok(response) = &mut result {
        match (response.status().as_u16(), &base) {
            (200..400, Some(base)) if options.invalidate_locations && !all.is_empty() => {
                let fields =
                    [LOCATION, CONTENT_LOCATION].map(|name| response.headers().get_all(name));
                let named = fields
                    .into_iter()
                    .flatten()
                    .filter_map(|it| same_host(base, it.as_bytes(), &options.query));
                all.extend(named.flatten().map(Invalidation::Resource));
            }
            // With the last three, a time-out or a gateway gave up on a write that may have committed.
            (200..400 | 408 | 502 | 504, _) => {}
            _ => all.clear(),
        }
        if !write.is_read.0.load(SeqCst) {
            all.extend(named_by(response, base.as_ref(), &options));
        }
    }
    all.sort_unstable();
    all.dedup();
    // The write has happened, so its response goes out. The engine logs, counts and replays.
    let _ = engine.invalidator.send(&all).await;

    let mut response = result?;
    if !is_grpc && !write.is_read.0.load(SeqCst) {
        status::append(response.headers_mut(), status::bypassed(Event::BypassMethod));
    }
    Ok(response.map(ResponseBody::passed))
}

/// The invalidations that a response asks for, in its header and in its extension.
fn named_by<B>(
    response: &Response<B>,
    base: Option<&url::Url>,
    options: &Options,
) -> Vec<Invalidation> {
    let TagField { tags, malformed } =
        TagField::read(response.headers(), "cache-group-invalidation");
    if malformed > 0 {
        tracing::warn!(
            malformed,
            "Cache-Group-Invalidation has malformed tags, which may have been misread; \
             write each tag in ASCII and in quotes"
        );
        options.engine.counters.count(Event::FailedInvalidation);
    }
    let named = response.extensions().get::<Invalidations>();
    let (mut all, error) =
        named.map(|named| named.resolve(base, &options.query)).unwrap_or_default();
    if let Some(error) = error {
        tracing::warn!(%error, "a write names a URL that cannot be invalidated");
        options.engine.counters.count(Event::FailedInvalidation);
    }
    all.extend(tags.into_iter().map(Invalidation::Tag));
    all
}
