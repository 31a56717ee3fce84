//! `Cache-Status` (RFC 9211), and the responses that the layer makes up itself.

use http::header::{CACHE_CONTROL, CONTENT_TYPE, Entry, RETRY_AFTER};
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};

use super::body::ResponseBody;
use super::rules::grpc::{self, GRPC_STATUS, PUSHBACK};
use crate::config::Config;
use crate::engine::FetchError;
use crate::stats::Event;
use crate::store::Failure;

pub(super) const CACHE_STATUS: HeaderName = http::header::CACHE_STATUS;

macro_rules! status {
    ($parameters:literal) => {
        const { HeaderValue::from_static(concat!("stampede; ", $parameters)) }
    };
}

pub(super) const HIT: HeaderValue = status!("hit");
pub(super) const STALE: HeaderValue = status!("hit; detail=stale");
pub(super) const STALE_IF_ERROR: HeaderValue = status!("hit; detail=stale-if-error");
pub(super) const COLLAPSED: HeaderValue = status!("fwd=miss; collapsed");
pub(super) const REVALIDATED: HeaderValue = status!("fwd=stale; fwd-status=304");
pub(super) const TIMED_OUT: HeaderValue = status!("fwd=miss; detail=timeout");
pub(super) const SHADOW: HeaderValue = status!("fwd=bypass; detail=shadow");
pub(super) const REFUSED: HeaderValue = status!("detail=refused");
pub(super) const CYCLE: HeaderValue = status!("detail=cycle");
pub(super) const NOT_CACHED: HeaderValue = status!("detail=only-if-cached");

/// A response extension that says how the layer answered, if
/// [`status_extension`](super::StampedeLayer::status_extension) is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CacheStatus {
    /// From a fresh entry.
    Hit,
    /// From a stale entry, during a refresh.
    Stale,
    /// From a stale entry, in place of a failure or of a wait.
    StaleIfError,
    /// From another request's compute, or from its failure.
    Collapsed,
    /// By the service, for all callers of the key.
    Computed,
    /// By the service, for this request alone.
    Bypassed,
    /// By the layer, with an error of its own.
    Refused,
}

impl CacheStatus {
    /// Reads the `Cache-Status` that this layer has just added.
    pub(super) fn of(headers: &HeaderMap) -> Option<Self> {
        let ours = headers
            .get_all(CACHE_STATUS)
            .iter()
            .next_back()?
            .to_str()
            .ok()?
            .strip_prefix("stampede; ")?;
        let kinds = [
            ("detail=stale-if-error", Self::StaleIfError),
            ("hit; detail=stale", Self::Stale),
            ("hit", Self::Hit),
            ("collapsed", Self::Collapsed),
            ("fwd=bypass", Self::Bypassed),
            ("fwd=method", Self::Bypassed),
            ("fwd=", Self::Computed),
        ];
        Some(
            kinds
                .into_iter()
                .find(|(text, _)| ours.contains(text))
                .map_or(Self::Refused, |(_, kind)| kind),
        )
    }
}

pub(super) fn bypassed(reason: Event) -> HeaderValue {
    match reason {
        Event::BypassMethod => status!("fwd=method"),
        Event::BypassCredentials => status!("fwd=bypass; detail=credentials"),
        Event::BypassExtension => status!("fwd=bypass; detail=extension"),
        Event::BypassDeclined => status!("fwd=bypass; detail=declined"),
        Event::BypassDisabled => status!("fwd=bypass; detail=disabled"),
        Event::BypassUnshareable => status!("fwd=bypass; detail=unshareable"),
        _ => status!("fwd=bypass; detail=request"),
    }
}

/// Why the holder went to the origin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Forward {
    Miss,
    Stale,
    Revalidated,
}

/// The status of the holder's own response, which was stored or else returns the reason.
pub(super) fn computed(forward: Forward, stored: Result<(), Event>) -> HeaderValue {
    let forward = match forward {
        Forward::Miss => "miss",
        Forward::Stale => "stale",
        Forward::Revalidated => "stale; fwd-status=304",
    };
    let text = match stored {
        Ok(()) => format!("stampede; fwd={forward}; stored"),
        Err(why) => format!("stampede; fwd={forward}; detail={}", why.label()),
    };
    HeaderValue::try_from(text).unwrap_or(status!("fwd=miss"))
}

/// The status of a stale copy for the request that went to the origin and got this failure.
pub(super) fn stale_after(failure: Option<u16>) -> HeaderValue {
    let status = failure.map(|status| format!("; fwd-status={status}")).unwrap_or_default();
    let text = format!("stampede; fwd=stale{status}; detail=stale-if-error");
    HeaderValue::try_from(text).unwrap_or(status!("fwd=stale"))
}

/// Ours goes after those of caches nearer the origin. A full map goes without.
pub(super) fn append(headers: &mut HeaderMap, status: HeaderValue) {
    let _ = headers.try_append(CACHE_STATUS, status);
}

/// Replaces the status that this layer put last.
pub(super) fn replace(headers: &mut HeaderMap, status: HeaderValue) {
    if let Ok(Entry::Occupied(mut field)) = headers.try_entry(CACHE_STATUS)
        && let Some(ours) = field.iter_mut().last()
    {
        *ours = status;
    }
}

pub(super) fn add_ttl(headers: &mut HeaderMap, seconds: i64) {
    let ours = headers.get_all(CACHE_STATUS).iter().next_back().and_then(|line| line.to_str().ok());
    if let Some(Ok(status)) = ours.map(|ours| format!("{ours}; ttl={seconds}").try_into()) {
        replace(headers, status);
    }
}

/// How a client expects to hear of a failure.
#[derive(Clone, Copy)]
pub(super) enum Protocol {
    Http,
    Grpc,
}

impl Protocol {
    pub(super) fn of(request: &HeaderMap) -> Self {
        if grpc::is_grpc(request) { Self::Grpc } else { Self::Http }
    }
}

pub(super) fn of_error<B>(
    error: FetchError,
    protocol: Protocol,
    config: &Config,
) -> Response<ResponseBody<B>> {
    match error {
        FetchError::HolderFailed(theirs) => failure(theirs, protocol, config, COLLAPSED),
        FetchError::TimedOut => failure(Failure::TIMEOUT, protocol, config, TIMED_OUT),
        FetchError::Refused => failure(Failure::of_status(503), protocol, config, REFUSED),
        FetchError::Cycle => failure(Failure::of_status(508), protocol, config, CYCLE),
    }
}

/// A response that has nothing of the origin's but its status and `Retry-After`. For gRPC it is a
/// trailers-only response.
pub(super) fn failure<B>(
    failure: Failure,
    protocol: Protocol,
    config: &Config,
    status: HeaderValue,
) -> Response<ResponseBody<B>> {
    let seconds = match failure.retry_after {
        0 => config.retry_after.as_millis().div_ceil(1000).max(1) as u64,
        stated => stated.into(),
    };
    let mut response = Response::new(ResponseBody::empty());
    match protocol {
        Protocol::Http => {
            *response.status_mut() =
                StatusCode::from_u16(failure.status).unwrap_or(StatusCode::BAD_GATEWAY);
        }
        Protocol::Grpc => {
            let headers = response.headers_mut();
            headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
            headers.insert(GRPC_STATUS, u16::from(grpc::status_of(failure)).into());
            headers.insert("grpc-message", status.clone());
            if let Some(millis) = failure.grpc_pushback {
                headers.insert(PUSHBACK, millis.into());
            }
        }
    }
    let headers = response.headers_mut();
    headers.insert(RETRY_AFTER, seconds.into());
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    append(headers, status);
    response
}
