//! The response future.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::future::BoxFuture;
use http::{Request, Response};
use pin_project_lite::pin_project;
use tower::Service;
use tower::util::Oneshot;

use super::body::ResponseBody;
use super::pass::Pass;

type Output<B, E> = Result<Response<ResponseBody<B>>, E>;

pin_project! {
    /// The future of a [`Stampede`](super::Stampede) response.
    pub struct ResponseFuture<S, ReqBody, ResBody>
    where
        S: Service<Request<ReqBody>>,
    {
        #[pin]
        kind: Kind<S, ReqBody, ResBody>,
    }
}

pin_project! {
    #[project = KindProj]
    enum Kind<S, ReqBody, ResBody>
    where
        S: Service<Request<ReqBody>>,
    {
        Ready { response: Option<Response<ResponseBody<ResBody>>> },
        Passing { #[pin] call: Oneshot<S, Request<ReqBody>>, pass: Option<Pass> },
        Invalidating { sent: BoxFuture<'static, ()>, response: Option<Response<ResponseBody<ResBody>>> },
        Working { work: BoxFuture<'static, Output<ResBody, S::Error>> },
    }
}

impl<S: Service<Request<ReqBody>>, ReqBody, ResBody> ResponseFuture<S, ReqBody, ResBody> {
    pub(super) fn ready(response: Response<ResponseBody<ResBody>>) -> Self {
        Self { kind: Kind::Ready { response: Some(response) } }
    }

    pub(super) fn passing(inner: S, request: Request<ReqBody>, pass: Pass) -> Self {
        Self { kind: Kind::Passing { call: Oneshot::new(inner, request), pass: Some(pass) } }
    }

    pub(super) fn working(
        work: impl Future<Output = Output<ResBody, S::Error>> + Send + 'static,
    ) -> Self {
        Self { kind: Kind::Working { work: Box::pin(work) } }
    }
}

impl<S, ReqBody, ResBody> Future for ResponseFuture<S, ReqBody, ResBody>
where
    S: Service<Request<ReqBody>, Response = Response<ResBody>>,
{
    type Output = Result<Response<ResponseBody<ResBody>>, S::Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut kind = self.as_mut().project().kind;
        match kind.as_mut().project() {
            KindProj::Ready { response } => {
                response.take().map_or(Poll::Pending, |response| Poll::Ready(Ok(response)))
            }
            KindProj::Passing { call, pass } => {
                let result = ready!(call.poll(cx));
                let pass = pass.take();
                let mut response = result?.map(ResponseBody::passed);
                let Some(sent) = pass.and_then(|pass| pass.finish_read(&mut response)) else {
                    return Poll::Ready(Ok(response));
                };
                kind.set(Kind::Invalidating { sent, response: Some(response) });
                self.poll(cx)
            }
            KindProj::Invalidating { sent, response } => {
                ready!(sent.as_mut().poll(cx));
                let response = response.take();
                kind.set(Kind::Ready { response });
                self.poll(cx)
            }
            KindProj::Working { work } => work.as_mut().poll(cx),
        }
    }
}

impl<S: Service<Request<ReqBody>>, ReqBody, ResBody> fmt::Debug
    for ResponseFuture<S, ReqBody, ResBody>
{
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
