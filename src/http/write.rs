//! Passes a write to the service, and invalidates what it has changed (RFC 9111, section 4.4, and
//! RFC 9875).

use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use futures_util::future::{BoxFuture, FutureExt};
use http::Request;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::time::{Instant, timeout_at};
use tower::ServiceExt;
use tracing::{Instrument, Span};

use super::body::ResponseBody;
use super::inner::{Answer, Inner};
use super::options::Options;
use super::pass::Pass;
use super::rules::grpc::is_grpc;
use super::{admit, named};
use crate::coherence::Named;
use crate::engine::Engine;
use crate::route::Route;

/// What a request with an unsafe method invalidates.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Effect {
    /// Its own URL, and what its response names.
    #[default]
    Write,
    /// The request may be a read, and its body has yet to arrive whole. So it is a write only if
    /// the service reports a success even so.
    AwaitingBody,
    /// Only what its response names. The request is a read that cannot be cached, or its body broke
    /// off.
    OnlyNamed,
    /// Only what its response's extension names.
    Read,
}

/// A request extension, through which a layer further in says what the request turns out to be.
#[derive(Clone, Default)]
pub(super) struct SharedEffect(Arc<EffectState>);

#[derive(Default)]
struct EffectState {
    effect: Mutex<Effect>,
    /// When the request's caller left. Nested layers count their time-out from the same moment.
    abandoned_at: OnceLock<Instant>,
}

impl SharedEffect {
    pub(super) fn set(&self, effect: Effect) {
        *self.0.effect.lock() = effect;
    }

    fn get(&self) -> Effect {
        *self.0.effect.lock()
    }
}

/// Under the adaptive limit, the write is `counted_as` one of that route.
pub(super) async fn write<S: Inner<B>, B: Send + 'static>(
    pass: Pass,
    mut inner: S,
    mut request: Request<B>,
    counted_as: Option<Route>,
) -> Answer<S, B> {
    inner.ready().await?;
    let effect = request.extensions_mut().get_or_insert_default::<SharedEffect>().clone();
    RunningWrite {
        options: pass.layer.options.clone(),
        work: Some(Box::pin(call_and_invalidate(pass, effect.clone(), inner, request, counted_as))),
        effect,
        runtime: Handle::current(),
        span: Span::current(),
    }
    .await
}

/// A write that goes on if its caller leaves, because it may be about to commit. Until then it runs
/// in its caller's task, where task-locals reach it.
struct RunningWrite<T: Send + 'static> {
    /// `None` once the write has ended or panicked.
    work: Option<BoxFuture<'static, T>>,
    options: Arc<Options>,
    effect: SharedEffect,
    runtime: Handle,
    span: Span,
}

impl<T: Send + 'static> Future for RunningWrite<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        let Some(mut work) = self.work.take() else { return Poll::Pending };
        let polled = work.as_mut().poll(cx);
        if polled.is_pending() {
            self.work = Some(work);
        }
        polled
    }
}

impl<T: Send + 'static> Drop for RunningWrite<T> {
    fn drop(&mut self) {
        let Some(work) = self.work.take() else { return };
        if self.effect.get() == Effect::Read {
            return;
        }
        let work = work.map(drop).instrument(self.span.clone());
        let work = self.options.engine.before_shutdown(work);
        if self.options.finish_writes {
            self.runtime.spawn(work);
            return;
        }
        let _clock = self.runtime.enter();
        let abandoned_at = *self.effect.0.abandoned_at.get_or_init(Instant::now);
        self.runtime.spawn(timeout_at(abandoned_at + self.options.timeouts.compute, work));
    }
}

/// Invalidates a write's own URL if the write times out or panics, since it may have committed.
struct UnfinishedWrite<'a> {
    engine: &'a Arc<Engine>,
    own_url: Vec<Named>,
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
            self.engine.parts.invalidator.send_in_background(what, &self.runtime);
        }
    }
}

/// The response leaves only when its invalidations have been sent, so the writer reads its write.
async fn call_and_invalidate<S: Inner<B>, B>(
    mut pass: Pass,
    effect: SharedEffect,
    mut inner: S,
    request: Request<B>,
    counted_as: Option<Route>,
) -> Answer<S, B> {
    let layer = pass.layer.clone();
    let options = &layer.options;
    let engine = &options.engine;
    // Every gRPC call is a POST, and its URL names a method and not what the call changes.
    let is_grpc = is_grpc(request.headers());
    let invalidates_url = options.invalidate_on_write && !is_grpc;
    let own_url = if invalidates_url { named::own_url(&layer) } else { Vec::new() };
    let slot = match counted_as {
        Some(route) => engine.admit_write(route).await,
        None => None,
    };
    let mut write = UnfinishedWrite { engine, own_url, effect, runtime: Handle::current() };

    let result = admit::hold(slot, &layer, inner.call(request)).await;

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
        if has_succeeded && options.invalidate_locations && !all.is_empty() {
            all.extend(named::locations(&layer, response));
        }
        all.extend(named::in_extension(&layer, response));
        if effect != Effect::Read {
            all.extend(named::in_header(&layer, response));
        }
    }
    all.sort_by_key(|named| named.item.what);
    all.dedup_by_key(|named| named.item.what);
    // The write has happened, so its response goes out. The engine logs, counts and replays.
    let _ = engine.invalidate(&all).await;

    let mut response = result?;
    pass.has_status = !is_grpc;
    pass.finish(&mut response);
    Ok(response.map(ResponseBody::passed))
}
