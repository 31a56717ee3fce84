//! Response headers that hand their caller a secret, as `Set-Cookie` does.

use http::header::{CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY_REPORT_ONLY};
use http::{HeaderMap, HeaderName, HeaderValue};

use crate::http::lists::is_token_header;

/// Returns such a header, unless it is `omitted` from the entry anyway. A header that carries
/// `credentials` in requests hands them out in a response.
pub(crate) fn find<'a>(
    response: &'a HeaderMap,
    credentials: &[HeaderName],
    omitted: &[HeaderName],
) -> Option<&'a HeaderName> {
    let is_secret = |name: &HeaderName, line: &HeaderValue| {
        is_token_header(name.as_str())
            || line.is_sensitive()
            || credentials.contains(name)
            || has_nonce(name, line)
    };
    let mut kept = response.iter().filter(|(name, _)| !omitted.contains(name));
    kept.find(|(name, line)| is_secret(name, line)).map(|(name, _)| name)
}

fn has_nonce(name: &HeaderName, line: &HeaderValue) -> bool {
    (name == CONTENT_SECURITY_POLICY || name == CONTENT_SECURITY_POLICY_REPORT_ONLY)
        && line.as_bytes().windows(7).any(|word| word.eq_ignore_ascii_case(b"'nonce-"))
}
