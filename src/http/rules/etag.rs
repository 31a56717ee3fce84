//! The `ETag`s that the layer generates. The origin does not know them, so they never count as
//! validators.

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, IF_MATCH, IF_RANGE};
use http::{HeaderMap, HeaderValue};
use sha2::{Digest as _, Sha256};

use super::fields::members;
use crate::store::Digest;

const PREFIX: &str = "\"stampede-";

pub(crate) fn generate(
    variant: &Digest,
    headers: &HeaderMap,
    body: &[Bytes],
) -> Option<HeaderValue> {
    let mut hash = Sha256::new_with_prefix(variant.0);
    for coding in members(headers, CONTENT_ENCODING) {
        hash.update(coding.to_ascii_lowercase());
        hash.update(b",");
    }
    // No header value has this byte, so it keeps the codings apart from the body.
    hash.update(b"\n");
    for chunk in body {
        hash.update(chunk);
    }
    let start = u128::from_be_bytes(*hash.finalize().first_chunk()?);
    HeaderValue::try_from(format!("{PREFIX}{start:032x}\"")).ok()
}

/// Whether the `ETag` looks generated, also after compression has weakened it.
fn is_generated(etag: &[u8]) -> bool {
    etag.strip_prefix(b"W/").unwrap_or(etag).starts_with(PREFIX.as_bytes())
}

/// Whether the request has an `If-Match` that only the layer can judge.
pub(crate) fn must_match_generated(request: &HeaderMap) -> bool {
    members(request, IF_MATCH).any(is_generated)
}

pub(crate) fn asks_for_generated(request: &HeaderMap) -> bool {
    must_match_generated(request) || members(request, IF_RANGE).any(is_generated)
}
