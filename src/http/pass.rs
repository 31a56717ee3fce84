//! A request that runs its own compute, because the answers for its key cannot be shared.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::{HeaderMap, Method, Response};
use http_body::{Body, Frame, SizeHint};
use tokio::time::Instant;
use tower::BoxError;

use super::answer::{self, Wish};
use super::body::BoxBody;
use super::origin::{Answer, Fetched, Inner, Origin, Revalidation};
use super::{ResponseBody, fields, rules, status};
use crate::cache::{Engine, Event, Snapshot, Target};

/// `marked` is where the marker lies that sent the request here, if one did.
pub(super) async fn pass<S: Inner<B>, B: Send + 'static>(
    origin: Origin<S, B>,
    copy: Option<Arc<Snapshot>>,
    marked: Option<Arc<Target>>,
) -> Answer<S, B> {
    let (engine, method) = (origin.options.engine.clone(), origin.request.method.clone());
    let Fetched { response, context, revalidation, .. } = origin.fetch(copy).await?;
    let (mut head, mut body) = response.into_parts();

    let is_shareable =
        || rules::judge(&head, &context).is_ok_and(|storable| storable.lifetime.is_shareable());
    if let Some(target) = marked.filter(|_| method == Method::GET && is_shareable()) {
        let limits = &engine.limits;
        body = ResponseBody::boxed(Box::pin(Trial {
            body: Box::pin(body),
            promised: fields::content_length(&head.headers),
            len: 0,
            deadline: Instant::now() + limits.max_body_time,
            marker: Some((engine.clone(), target)),
        }));
    }
    let confirmed = revalidation != Revalidation::None;
    let status =
        if confirmed { status::REVALIDATED } else { status::bypassed(Event::BypassUnshareable) };
    status::append(&mut head.headers, status);
    let mut response = Response::from_parts(head, body);
    if confirmed {
        answer::fit(&mut response, Wish { method: &method, headers: &HeaderMap::new() });
    }
    Ok(response)
}

/// Clears the marker if the body, too, turns out to be one that could have been stored.
struct Trial {
    body: BoxBody,
    promised: Option<u64>,
    len: u64,
    deadline: Instant,
    marker: Option<(Arc<Engine>, Arc<Target>)>,
}

impl Trial {
    fn conclude(&mut self) {
        if let Some((engine, target)) = self.marker.take()
            && self.len <= engine.limits.max_body as u64
            && Instant::now() < self.deadline
            && tokio::runtime::Handle::try_current().is_ok()
        {
            engine.unmark(&target);
        }
    }
}

impl Body for Trial {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let frame = ready!(self.body.as_mut().poll_frame(cx));
        match &frame {
            Some(Ok(frame)) => self.len += frame.data_ref().map_or(0, Bytes::len) as u64,
            Some(Err(_)) => self.marker = None,
            None => self.conclude(),
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for Trial {
    /// A server stops polling once it knows that it has all.
    fn drop(&mut self) {
        if self.body.is_end_stream() || self.promised == Some(self.len) {
            self.conclude();
        }
    }
}
