//! Makes the response to one request from a stored or a computed one.

use http::header::{
    ACCEPT_ENCODING, AGE, CACHE_CONTROL, CONTENT_ENCODING, CONTENT_LANGUAGE, CONTENT_LENGTH,
    CONTENT_RANGE, CONTENT_TYPE, EXPIRES, TRAILER,
};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode};
use http_body::Body;
use tokio::time::Instant;
use tower::BoxError;

use super::body::ResponseBody;
use super::options::Options;
use super::rules::conditional::{fails_if_match, has_conditions, is_not_modified, range};
use super::rules::fields::content_length;
use super::status;
use super::stored::PreparedResponse;
use super::stream::{Reader, WholeBody};
use crate::coherence::{EntryCopy, Freshness};
use crate::engine::Source;

/// What a request asks of a response.
#[derive(Clone, Copy)]
pub(super) struct RequestHead<'a> {
    pub method: &'a Method,
    pub headers: &'a HeaderMap,
}

impl<'a> RequestHead<'a> {
    pub(super) fn of(request: &'a Parts) -> Self {
        Self { method: &request.method, headers: &request.headers }
    }
}

/// `stored` is the prepared form of `copy`.
pub(super) fn from_copy<B: Body<Error: Into<BoxError>> + Send + 'static>(
    copy: &EntryCopy,
    stored: &PreparedResponse,
    source: Source,
    request: RequestHead<'_>,
    now: Instant,
    options: &Options,
) -> Response<ResponseBody<B>> {
    let PreparedResponse { head, body } = stored;
    let mut headers = head.headers.clone();
    let age = head.age.saturating_add(copy.age(now)).as_secs();
    if let Some(field) = headers.get_mut(AGE).filter(|_| age > 0) {
        *field = digits(age.min(1 << 31));
    }
    match source {
        Source::Flight => status::replace(&mut headers, status::COLLAPSED),
        _ if copy.freshness(now) == Freshness::Fresh => {}
        Source::Fallback => status::replace(&mut headers, status::STALE_IF_ERROR),
        Source::Near | Source::Store => status::replace(&mut headers, status::STALE),
    }

    if options.status_ttl {
        let mut left = copy.head().lifetime.fresh.as_secs_f64() - copy.age(now).as_secs_f64();
        if copy.lapses_at().is_some() {
            left = left.min(copy.fresh_until().saturating_duration_since(now).as_secs_f64());
        }
        status::add_ttl(
            &mut headers,
            if copy.marked_stale { left.min(0.0) } else { left }.floor() as i64,
        );
    }

    let live_body = copy.content.live_body.as_ref().and_then(|live| live.downcast_ref());
    let mut response = Response::new(match live_body {
        Some(reader) => Reader::clone(reader).into_body(),
        None => body.send(&options.engine.config),
    });
    *response.status_mut() = head.status;
    *response.headers_mut() = headers;
    if request.method != Method::GET || has_conditions(request.headers) {
        fit(&mut response, request, live_body.is_none().then_some(body), options);
    }
    response
}

/// Turns a whole response into the answer to a HEAD, or to a request with conditions or a range.
/// `stored` is the response's body, if that is in memory.
pub(super) fn fit<B: Body<Error: Into<BoxError>> + Send + 'static>(
    response: &mut Response<ResponseBody<B>>,
    request: RequestHead<'_>,
    stored: Option<&WholeBody>,
    options: &Options,
) {
    if fails_if_match(request.headers, response.status(), response.headers()) {
        return refuse(response, StatusCode::PRECONDITION_FAILED, options);
    }
    // A compression layer would turn an empty body of unknown size into some bytes, which a 304 or
    // a HEAD must not have. But axum turns a known size into `Content-Length: 0` unless that header
    // is there. So the size is given only where it is needed or harmless.
    let is_sized = if is_not_modified(request.headers, response.status(), response.headers()) {
        *response.status_mut() = StatusCode::NOT_MODIFIED;
        remove_body(response);
        request.headers.contains_key(ACCEPT_ENCODING)
    } else if request.method == Method::HEAD {
        response.headers().contains_key(CONTENT_LENGTH)
    } else {
        return cut_to_range(response, request, stored, options);
    };
    *response.body_mut() = if is_sized { ResponseBody::empty() } else { ResponseBody::absent() };
}

fn cut_to_range<B: Body<Error: Into<BoxError>> + Send + 'static>(
    response: &mut Response<ResponseBody<B>>,
    request: RequestHead<'_>,
    stored: Option<&WholeBody>,
    options: &Options,
) {
    if response.status() != StatusCode::OK || request.method != Method::GET {
        return;
    }
    // A body of unknown length goes out whole, as HTTP allows.
    let promised = content_length(response.headers()).or(response.body().size_hint().exact());
    let Some(len) = stored.map(WholeBody::len).or(promised.and_then(|len| len.try_into().ok()))
    else {
        return;
    };
    let Some(range) = range(request.headers, response.headers(), len) else { return };
    let content_range = if range.is_empty() {
        refuse(response, StatusCode::RANGE_NOT_SATISFIABLE, options);
        format!("bytes */{len}")
    } else {
        *response.status_mut() = StatusCode::PARTIAL_CONTENT;
        *response.body_mut() = match stored {
            Some(body) => body.send_range(range.clone(), &options.engine.config),
            None => std::mem::take(response.body_mut()).cut(range.clone()),
        };
        response.headers_mut().remove(TRAILER);
        let _ = response.headers_mut().try_insert(CONTENT_LENGTH, range.len().into());
        format!("bytes {}-{}/{len}", range.start, range.end - 1)
    };
    if let Ok(value) = HeaderValue::try_from(content_range) {
        let _ = response.headers_mut().try_insert(CONTENT_RANGE, value);
    }
}

fn refuse<B>(response: &mut Response<ResponseBody<B>>, status: StatusCode, options: &Options) {
    *response.status_mut() = status;
    remove_body(response);
    // They would let a cache further out keep the refusal.
    for name in [CACHE_CONTROL, EXPIRES].iter().chain(&options.control_header) {
        response.headers_mut().remove(name);
    }
}

fn remove_body<B>(response: &mut Response<ResponseBody<B>>) {
    *response.body_mut() = ResponseBody::empty();
    for name in [CONTENT_LENGTH, CONTENT_TYPE, CONTENT_ENCODING, CONTENT_LANGUAGE, TRAILER] {
        response.headers_mut().remove(name);
    }
}

/// One allocation, where `HeaderValue::from` makes two.
fn digits(number: u64) -> HeaderValue {
    HeaderValue::from_str(itoa::Buffer::new().format(number)).unwrap_or_else(|_| number.into())
}
