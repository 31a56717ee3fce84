//! A computed response, as its own caller gets it.

use http::Response;
use http_body::Body;
use tower::BoxError;

use super::answer::{self, RequestHead};
use super::body::ResponseBody;
use super::options::Options;
use super::status::{self, Forward};
use crate::engine::Unstored;
use crate::stats::Event;

/// The inner service's response, on its way to the caller whose request it answers.
pub(super) struct Forwarded<B> {
    pub response: Response<ResponseBody<B>>,
    pub forward: Forward,
    pub fate: Fate,
}

/// What becomes of a response beside going to its own caller.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fate {
    Stored,
    Unstored(Event),
    /// It was never to be shared.
    Alone,
    /// Under `shadow`, its caller gets it as it is, whatever the cache makes of it.
    Shadow,
    /// An inner layer has decided.
    TakenOver,
}

impl<B: Body<Error: Into<BoxError>> + Send + 'static> Forwarded<B> {
    pub(super) fn into_response(
        self,
        request: RequestHead<'_>,
        unstored: Option<Unstored>,
        options: &Options,
    ) -> Response<ResponseBody<B>> {
        let Self { mut response, forward, fate } = self;
        let status = match (fate, unstored) {
            (Fate::TakenOver, _) => return response,
            (Fate::Shadow, _) => {
                status::append(response.headers_mut(), status::SHADOW);
                return response;
            }
            (Fate::Stored, None) => status::computed(forward, Ok(())),
            (Fate::Stored, Some(Unstored::Voided)) => {
                status::computed(forward, Err(Event::UnstoredVoided))
            }
            (Fate::Stored, Some(Unstored::Oversize)) => {
                status::computed(forward, Err(Event::UnstoredStream))
            }
            (Fate::Stored, Some(Unstored::Rejected)) => {
                status::computed(forward, Err(Event::UnstoredRejected))
            }
            (Fate::Unstored(why), _) => status::computed(forward, Err(why)),
            (Fate::Alone, _) if forward == Forward::Revalidated => status::REVALIDATED,
            (Fate::Alone, _) => status::bypassed(Event::BypassUnshareable),
        };
        status::append(response.headers_mut(), status);
        // Unless the layer changed the request, the service has already dealt with its conditions.
        if fate != Fate::Alone || forward == Forward::Revalidated {
            answer::fit(&mut response, request, None, options);
        }
        response
    }
}
