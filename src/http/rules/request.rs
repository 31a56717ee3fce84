//! Whether a GET or HEAD is a plain read, which a cached response may answer.

use std::sync::Once;

use http::header::{CONTENT_LENGTH, IF_MATCH, IF_UNMODIFIED_SINCE, TRANSFER_ENCODING, UPGRADE};
use http::request::Parts;
use http::{HeaderMap, Version};
use http_body::Body;

use super::conditional::has_conditions;
use super::control::has_directive;
use super::etag::must_match_generated;
use super::fields::{content_length, members};
use super::grpc::is_grpc_web;

pub(crate) fn is_plain_read<B: Body + 'static>(request: &Parts, body: &mut B) -> bool {
    let is_special = |name| match name {
        &UPGRADE => switches_protocol(&request.headers),
        // Beside `If-Match`, HTTP ignores `If-Unmodified-Since`.
        &IF_MATCH | &IF_UNMODIFIED_SINCE => !must_match_generated(&request.headers),
        _ => false,
    };
    !request.headers.keys().any(is_special) && !has_body(request, body)
}

/// A condition on a POST does not mean what it does on a GET, so only the service can answer it.
pub(crate) fn is_plain_read_with_body(request: &Parts) -> bool {
    let headers = &request.headers;
    !(has_conditions(headers) || is_grpc_web(headers) || switches_protocol(headers))
}

pub(crate) fn forbids_storing(request: &HeaderMap) -> bool {
    has_directive(request, "no-store")
}

/// Whether `Upgrade` asks for another protocol, such as WebSocket. An offer to carry the same
/// request over HTTP/2 or TLS does not.
pub(crate) fn switches_protocol(headers: &HeaderMap) -> bool {
    members(headers, UPGRADE).any(|offer| {
        let name = offer.split(|byte| *byte == b'/').next().unwrap_or_default();
        !["h2c", "h2", "http", "tls"].iter().any(|same| name.eq_ignore_ascii_case(same.as_bytes()))
    })
}

/// A server may ignore such an offer. If the service took it up, the waiters would get no answer.
pub(crate) fn remove_upgrade_offer(headers: &mut HeaderMap) {
    if headers.remove(UPGRADE).is_some() {
        headers.remove("http2-settings");
        headers.remove(http::header::CONNECTION);
    }
}

/// A wrapper such as tower-http's `TimeoutBody` hides the size hints of an empty body, so missing
/// hints do not mean that there is a body.
fn has_body<B: Body + 'static>(request: &Parts, body: &mut B) -> bool {
    let size = body.size_hint();
    let headers = &request.headers;
    if body.is_end_stream() || size.exact() == Some(0) {
        return false;
    }
    if size.lower() > 0 || headers.contains_key(TRANSFER_ENCODING) {
        return true;
    }
    if headers.contains_key(CONTENT_LENGTH) {
        return content_length(headers) != Some(0);
    }
    #[cfg(feature = "axum")]
    if let Some(body) = (body as &mut dyn std::any::Any).downcast_mut() {
        return peek::has_frames(body);
    }
    // HTTP/1 announces every body in the headers. HTTP/2 need not, and a body of an unknown type
    // cannot be moved once it has been polled.
    if request.version < Version::HTTP_2 {
        return false;
    }
    static WARNING: Once = Once::new();
    WARNING.call_once(|| {
        tracing::warn!(
            body_type = std::any::type_name::<B>(),
            "an HTTP/2 read bypasses the cache because it may have a body; if a layer wraps \
             request bodies, put it inside the cache's layer"
        );
    });
    true
}

#[cfg(feature = "axum")]
mod peek {
    use std::pin::Pin;
    use std::task::{Context, Poll, Waker};

    use bytes::Bytes;
    use http_body::{Body, Frame};

    type Item = Result<Frame<Bytes>, axum::Error>;

    /// Polls the body once, and puts back what it read.
    pub(crate) fn has_frames(body: &mut axum::body::Body) -> bool {
        let mut rest = std::mem::take(body);
        let first = match Pin::new(&mut rest).poll_frame(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(None) => return false,
            Poll::Ready(first) => first,
            Poll::Pending => None,
        };
        *body = axum::body::Body::new(Peeked { first, rest });
        true
    }

    struct Peeked {
        first: Option<Item>,
        rest: axum::body::Body,
    }

    impl Body for Peeked {
        type Data = Bytes;
        type Error = axum::Error;

        fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Item>> {
            match self.first.take() {
                None => Pin::new(&mut self.rest).poll_frame(cx),
                first => Poll::Ready(first),
            }
        }
    }
}
