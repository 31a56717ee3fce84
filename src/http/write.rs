//! Passes a write to the service, and invalidates what it has changed (RFC 9111, section 4.4, and
//! RFC 9875).

use std::panic::resume_unwind;
use std::sync::Arc;

use http::header::{CONTENT_LOCATION, LOCATION};
use http::{Request, Response};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tower::ServiceExt;
use tracing::Instrument;

use super::inner::{Answer, Inner};
use super::invalidations::{Invalidations, Resolved, same_host};
use super::key::url::{Url, original_uri};
use super::options::Options;
use super::rules::grpc::is_grpc;
use super::tags::TagField;
use super::{ResponseBody, status};
use crate::cache::{Engine, Event};
use crate::store::Invalidation;

/// What a request with an unsafe method invalidates.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Effect {
    /// Its own URL, and what its response names.
    #[default]
    Write,
    /// The request may be a read, and its body has yet to arrive whole. So it is a write only if
    /// the service reports a success even so.
    AwaitingBody,
    /// Only what its response names. The request may be a read, and its body broke off or found
    /// no room.
    OnlyNamed,
    /// Nothing.
    Read,
}

/// A request extension, through which a layer further in says what the request turns out to be.
#[derive(Clone, Default)]
pub(super) struct SharedEffect(Arc<Mutex<Effect>>);

impl SharedEffect {
    pub(super) fn set(&self, effect: Effect) {
        *self.0.lock() = effect;
    }

    fn get(&self) -> Effect {
        *self.0.lock()
    }
}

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
        Err(error) => resume_unwind(error.try_into_panic().unwrap_or_else(|error| Box::new(error))),
    }
}

/// Invalidates a write's own URL if the write is dropped or panics, since it may have committed.
struct UnfinishedWrite<'a> {
    engine: &'a Arc<Engine>,
    own_url: Vec<Invalidation>,
    effect: SharedEffect,
    runtime: Handle,
}

impl Drop for UnfinishedWrite<'_> {
    fn drop(&mut self) {
        if self.effect.get() != Effect::Write {
            return;
        }
        for what in self.own_url.drain(..) {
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
    let engine = &options.engine;
    let (mut request, body) = request.into_parts();
    let effect = request.extensions.get_or_insert_default::<SharedEffect>().clone();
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
    let mut write = UnfinishedWrite { engine, own_url, effect, runtime: Handle::current() };

    let result = inner.call(Request::from_parts(request, body)).await;

    let own_url = std::mem::take(&mut write.own_url);
    let effect = write.effect.get();
    let status = result.as_ref().ok().map(|response| response.status().as_u16());
    let has_succeeded = matches!(status, Some(200..400));
    // With these, a time-out or a gateway gave up on a write that may have committed.
    let may_have_committed = matches!(status, None | Some(408 | 502 | 504));
    let has_changed_url = match effect {
        Effect::Write => has_succeeded || may_have_committed,
        Effect::AwaitingBody => has_succeeded,
        Effect::OnlyNamed | Effect::Read => false,
    };
    let mut all = if has_changed_url { own_url } else { Vec::new() };
    if let Ok(response) = &result {
        if has_succeeded
            && options.invalidate_locations
            && !all.is_empty()
            && let Some(base) = &base
        {
            all.extend(locations(response, base, &options));
        }
        if effect != Effect::Read {
            all.extend(named_by(response, base.as_ref(), &options));
        }
    }
    all.sort_unstable();
    all.dedup();
    // The write has happened, so its response goes out. The engine logs, counts and replays.
    let _ = engine.invalidator.send(&all).await;

    let mut response = result?;
    if !is_grpc && effect != Effect::Read {
        status::append(response.headers_mut(), status::bypassed(Event::BypassMethod));
    }
    Ok(response.map(ResponseBody::passed))
}

fn locations<B>(response: &Response<B>, base: &url::Url, options: &Options) -> Vec<Invalidation> {
    let lines =
        [LOCATION, CONTENT_LOCATION].into_iter().flat_map(|name| response.headers().get_all(name));
    let resources = lines.filter_map(|line| same_host(base, line.as_bytes(), &options.query));
    resources.flatten().map(Invalidation::Resource).collect()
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
    let Resolved { mut all, error } =
        named.map(|named| named.resolve(base, &options.query)).unwrap_or_default();
    if let Some(error) = error {
        tracing::warn!(%error, "a write names a URL that cannot be invalidated");
        options.engine.counters.count(Event::FailedInvalidation);
    }
    all.extend(tags.into_iter().map(Invalidation::Tag));
    all
}
