//! Short names for the bounds that the layer puts on its inner service.

use http::{Request, Response};
use http_body::Body;
use tower::{BoxError, Service};

use super::body::ResponseBody;

pub(super) trait Inner<ReqBody>:
    Service<Request<ReqBody>, Response = Response<Self::Body>, Error: Send + 'static, Future: Send>
    + Send
    + 'static
{
    type Body: Body<Error: Into<BoxError>> + Send + 'static;
}

impl<S, ReqBody, ResBody> Inner<ReqBody> for S
where
    S: Service<Request<ReqBody>, Response = Response<ResBody>, Error: Send + 'static, Future: Send>
        + Send
        + 'static,
    ResBody: Body<Error: Into<BoxError>> + Send + 'static,
{
    type Body = ResBody;
}

/// What the layer returns for the inner service `S`.
pub(super) type Answer<S, B> =
    Result<Response<ResponseBody<<S as Inner<B>>::Body>>, <S as Service<Request<B>>>::Error>;
