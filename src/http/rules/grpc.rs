//! gRPC reports errors under HTTP status 200. Each of its statuses is treated like the HTTP status
//! that `google/rpc/code.proto` gives for it.

use http::{HeaderMap, HeaderName, StatusCode};

use super::fields::{content_type_starts_with, members, number};
use super::status::outcome_of_status;
use crate::store::{Failure, OutcomeRecord};

pub(crate) const GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");
pub(crate) const PUSHBACK: HeaderName = HeaderName::from_static("grpc-retry-pushback-ms");

const OK: u8 = 0;
const CANCELLED: u8 = 1;
const UNKNOWN: u8 = 2;
const INVALID_ARGUMENT: u8 = 3;
const DEADLINE_EXCEEDED: u8 = 4;
const NOT_FOUND: u8 = 5;
const ALREADY_EXISTS: u8 = 6;
const PERMISSION_DENIED: u8 = 7;
const RESOURCE_EXHAUSTED: u8 = 8;
const FAILED_PRECONDITION: u8 = 9;
const ABORTED: u8 = 10;
const OUT_OF_RANGE: u8 = 11;
const UNIMPLEMENTED: u8 = 12;
const INTERNAL: u8 = 13;
const UNAVAILABLE: u8 = 14;
const UNAUTHENTICATED: u8 = 16;

/// Whether the content type is one of gRPC or of gRPC-Web.
pub(crate) fn is_grpc(headers: &HeaderMap) -> bool {
    content_type_starts_with(headers, "application/grpc")
}

/// gRPC-Web has its status inside the body, where the layer does not look.
pub(crate) fn is_grpc_web(headers: &HeaderMap) -> bool {
    content_type_starts_with(headers, "application/grpc-web")
}

/// What the error of a trailers-only response, which has its status in its head, means for the
/// waiters. Returns `None` for any other response.
pub(crate) fn error_in_head(headers: &HeaderMap) -> Option<OutcomeRecord> {
    if !is_grpc(headers) {
        return None;
    }
    error(status_in(headers)?, headers, headers)
}

/// What a whole gRPC response means for the waiters, or `None` if the call succeeded.
pub(crate) fn error_at_end(
    status: StatusCode,
    headers: &HeaderMap,
    trailers: Option<&HeaderMap>,
) -> Option<OutcomeRecord> {
    let last_fields = trailers.unwrap_or(headers);
    match status_in(last_fields) {
        Some(code) => error(code, headers, last_fields),
        None if status.is_success() => error(UNKNOWN, headers, last_fields),
        None => Some(outcome_of_status(status, headers)),
    }
}

/// The status that tells a gRPC client of this failure.
pub(crate) fn status_of(failure: Failure) -> u8 {
    failure.grpc_status.unwrap_or(match failure.status {
        408 | 504 => DEADLINE_EXCEEDED,
        429 => RESOURCE_EXHAUSTED,
        501 => UNIMPLEMENTED,
        502 | 503 => UNAVAILABLE,
        _ => INTERNAL,
    })
}

/// A malformed status counts as `UNKNOWN`, as it does for clients. An error wins over an `OK`.
fn status_in(fields: &HeaderMap) -> Option<u8> {
    let parse = |text| number(text).and_then(|code| u8::try_from(code).ok()).unwrap_or(UNKNOWN);
    members(fields, GRPC_STATUS).map(parse).max()
}

/// Anything but a number tells a client not to retry, and so does -1.
fn pushback_in(fields: &HeaderMap) -> Option<i32> {
    let text = fields.get(PUSHBACK)?.as_bytes().trim_ascii();
    Some(number(text).map_or(-1, |millis| millis.try_into().unwrap_or(i32::MAX)))
}

/// `last_fields` are the trailers, or the head if there are none.
fn error(code: u8, headers: &HeaderMap, last_fields: &HeaderMap) -> Option<OutcomeRecord> {
    let equivalent = match code {
        OK => return None,
        // Its equivalent is 499, which has no name and is treated like 400.
        CANCELLED => StatusCode::BAD_REQUEST,
        INVALID_ARGUMENT | FAILED_PRECONDITION | OUT_OF_RANGE => StatusCode::BAD_REQUEST,
        UNAUTHENTICATED => StatusCode::UNAUTHORIZED,
        PERMISSION_DENIED => StatusCode::FORBIDDEN,
        NOT_FOUND => StatusCode::NOT_FOUND,
        ALREADY_EXISTS | ABORTED => StatusCode::CONFLICT,
        RESOURCE_EXHAUSTED => StatusCode::TOO_MANY_REQUESTS,
        UNIMPLEMENTED => StatusCode::NOT_IMPLEMENTED,
        UNAVAILABLE => StatusCode::SERVICE_UNAVAILABLE,
        DEADLINE_EXCEEDED => StatusCode::GATEWAY_TIMEOUT,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    };
    Some(match outcome_of_status(equivalent, headers) {
        OutcomeRecord::Failed(failure) => {
            let grpc_pushback = pushback_in(last_fields);
            OutcomeRecord::Failed(Failure { grpc_status: Some(code), grpc_pushback, ..failure })
        }
        declined => declined,
    })
}
