//! The response body.

use std::fmt;
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use futures_util::stream::{self, BoxStream, Fuse, StreamExt};
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;
use tower::BoxError;

type Frames = BoxStream<'static, Result<Frame<Bytes>, BoxError>>;

pub(super) type BoxBody = Pin<Box<dyn Body<Data = Bytes, Error = BoxError> + Send>>;

pin_project! {
    /// The body of a [`Stampede`](super::Stampede) response: the service's own, or a stored one.
    pub struct ResponseBody<B> {
        #[pin]
        kind: Kind<B>,
    }
}

pin_project! {
    #[project = KindProj]
    enum Kind<B> {
        Whole { data: Bytes, trailers: Option<Box<HeaderMap>> },
        // Of a HEAD or a 304. A length of zero would become a false `Content-Length`.
        Absent,
        Passed { #[pin] body: B },
        Streaming { frames: Fuse<Frames>, left: Option<u64> },
    }
}

impl<B> ResponseBody<B> {
    pub(super) fn empty() -> Self {
        Self::whole(Bytes::new(), None)
    }

    pub(super) fn absent() -> Self {
        Self { kind: Kind::Absent }
    }

    pub(super) fn whole(data: Bytes, trailers: Option<Box<HeaderMap>>) -> Self {
        Self { kind: Kind::Whole { data, trailers } }
    }

    pub(super) fn passed(body: B) -> Self {
        Self { kind: Kind::Passed { body } }
    }

    pub(super) fn streaming(frames: Frames, len: Option<u64>) -> Self {
        Self { kind: Kind::Streaming { frames: frames.fuse(), left: len } }
    }

    pub(super) fn boxed(mut body: BoxBody) -> Self {
        let left = body.size_hint().exact();
        let frames = stream::poll_fn(move |cx| body.as_mut().poll_frame(cx));
        Self::streaming(frames.boxed(), left)
    }
}

impl<B: Body<Error: Into<BoxError>> + Send + 'static> ResponseBody<B> {
    /// The bytes in `range`, without the trailers. The rest of the body is not read.
    pub(super) fn cut(self, range: Range<usize>) -> Self {
        let left = Some(range.len() as u64);
        let mut body: Option<BoxBody> = Some(Box::pin(self));
        let mut offset = 0;
        let frames = stream::poll_fn(move |cx| {
            while let Some(rest) = &mut body {
                let Some(frame) = ready!(rest.as_mut().poll_frame(cx)?) else { break };
                let Ok(data) = frame.into_data() else { continue };
                let start = range.start.saturating_sub(offset).min(data.len());
                let end = (range.end - offset).min(data.len());
                offset += data.len();
                if offset >= range.end {
                    body = None;
                }
                if start < end {
                    return Poll::Ready(Some(Ok(Frame::data(data.slice(start..end)))));
                }
            }
            Poll::Ready(None)
        });
        Self::streaming(frames.boxed(), left)
    }
}

impl<B> Default for ResponseBody<B> {
    fn default() -> Self {
        Self::empty()
    }
}

impl<B> Body for ResponseBody<B>
where
    B: Body<Error: Into<BoxError>>,
{
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        match self.project().kind.project() {
            KindProj::Whole { data, trailers } if data.is_empty() => {
                Poll::Ready(trailers.take().map(|trailers| Ok(Frame::trailers(*trailers))))
            }
            KindProj::Whole { data, .. } => {
                Poll::Ready(Some(Ok(Frame::data(std::mem::take(data)))))
            }
            KindProj::Absent => Poll::Ready(None),
            KindProj::Passed { body } => {
                let to_bytes = |mut data: B::Data| data.copy_to_bytes(data.remaining());
                body.poll_frame(cx).map_ok(|frame| frame.map_data(to_bytes)).map_err(Into::into)
            }
            KindProj::Streaming { frames, left } => {
                let frame = ready!(frames.poll_next_unpin(cx));
                let data = frame.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref());
                *left = left.map(|left| left.saturating_sub(data.map_or(0, Bytes::len) as u64));
                Poll::Ready(frame)
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.kind {
            Kind::Whole { data, trailers } => data.is_empty() && trailers.is_none(),
            Kind::Passed { body } => body.is_end_stream(),
            Kind::Streaming { .. } => false,
            Kind::Absent => true,
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.kind {
            Kind::Passed { body } => body.size_hint(),
            // With a known length, HTTP/1.1 would not be chunked and could carry no trailers.
            Kind::Whole { data, trailers: None } => SizeHint::with_exact(data.len() as u64),
            Kind::Streaming { left: Some(left), .. } => SizeHint::with_exact(*left),
            _ => SizeHint::default(),
        }
    }
}

impl<B> fmt::Debug for ResponseBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseBody").finish_non_exhaustive()
    }
}
