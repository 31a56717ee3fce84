//! The `ETag`s that the layer generates. The origin does not know them, so they never count as
//! validators.

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, ETAG};
use http::response::Parts;
use http::{HeaderMap, HeaderValue};
use sha2::{Digest as _, Sha256};

use super::fields::members;
use crate::store::Digest;

const PREFIX: &str = "\"stampede-";

/// A response extension: an inner layer generates `ETag`s for this response.
#[derive(Clone, Copy)]
pub(crate) struct WantsEtag;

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
pub(crate) fn has_generated(headers: &HeaderMap) -> bool {
    headers
        .get(ETAG)
        .map(HeaderValue::as_bytes)
        .is_some_and(|etag| etag.strip_prefix(b"W/").unwrap_or(etag).starts_with(PREFIX.as_bytes()))
}

/// Whether the response has an `ETag` that is the origin's, and not an inner layer's.
pub(crate) fn has_origins(response: &Parts) -> bool {
    let is_inner_layers =
        response.extensions.get::<WantsEtag>().is_some() && has_generated(&response.headers);
    response.headers.contains_key(ETAG) && !is_inner_layers
}
