//! Takes the requests that bypass the cache through the adaptive limit. A slot ends with the
//! response's head, since the rest goes at the client's pace.

use std::pin::pin;
use std::sync::Arc;

use http::request::Parts;
use http::{Request, Response};
use http_body::Body;
use tokio::time::Instant;

use super::future::ResponseFuture;
use super::inner::{Answer, Inner};
use super::key::nesting::OuterLayer;
use super::key::url::{original_uri, route_pattern};
use super::options::Options;
use super::pass::Pass;
use super::rules::grpc::is_grpc;
use super::rules::outcome_if_unstored;
use super::status::{self, Protocol};
use crate::limit::{Kind, OriginOutcome, Slot};
use crate::route::Route;
use crate::stats::Event;
use crate::store::OutcomeRecord;

/// A request's body of this size arrives with its head, or just after it.
const SMALL_BODY: u64 = 64 << 10;

pub(super) fn route_of(request: &Parts, options: &Options) -> Route {
    match route_pattern(request) {
        Some(pattern) => Route::declared(pattern),
        None => Route::of_path(original_uri(request, options).path()),
    }
}

/// An upload would hold its slot for as long as its client likes. gRPC never states a length.
pub(super) fn is_upload(request: &Parts, body: &impl Body) -> bool {
    let is_small = body.size_hint().upper().is_some_and(|size| size <= SMALL_BODY);
    !(body.is_end_stream() || is_small || is_grpc(&request.headers))
}

/// Hands a read on when it has a slot, or refuses it.
pub(super) async fn read<S: Inner<B>, B>(
    inner: S,
    request: Request<B>,
    mut pass: Pass,
    route: Route,
) -> Answer<S, B> {
    let layer = pass.layer.clone();
    let Options { engine, timeouts, .. } = &*layer.options;
    match engine.admit_read(Kind::Page, route, Instant::now() + timeouts.wait).await {
        Ok(slot) => hold(slot, &layer, ResponseFuture::passing(inner, request, pass)).await,
        Err(error) => {
            pass.reason = Event::Refused;
            Ok(status::of_error(error, Protocol::of(request.headers()), &engine.config))
        }
    }
}

/// Keeps the slot until the service has answered, or a layer further in has taken the request over.
pub(super) async fn hold<B, E>(
    slot: Option<Slot>,
    layer: &Arc<OuterLayer>,
    call: impl Future<Output = Result<Response<B>, E>>,
) -> Result<Response<B>, E> {
    let mut call = pin!(call);
    let Some(slot) = slot else { return call.await };
    tokio::select! {
        biased;
        () = layer.taken_over() => slot.cancel(),
        result = &mut call => {
            slot.note_outcome(outcome_of(result.as_ref().ok()));
            return result;
        }
    }
    call.await
}

fn outcome_of<B>(response: Option<&Response<B>>) -> OriginOutcome {
    match response.map(|it| outcome_if_unstored(it.status(), it.headers())) {
        None | Some(OutcomeRecord::Failed(_)) => OriginOutcome::Failure,
        Some(_) => OriginOutcome::Value,
    }
}
