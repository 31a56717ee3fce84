//! In what two runs, or a run and an entry, give different responses.

use bytes::Bytes;
use http::header::{
    CONTENT_DISPOSITION, CONTENT_ENCODING, CONTENT_LANGUAGE, CONTENT_LOCATION, CONTENT_TYPE, LINK,
    LOCATION,
};
use http::{HeaderMap, HeaderName, StatusCode};

use super::codings::{Sink, decoder};
use super::rules::fields::members;
use super::rules::is_failure;
use super::stored::Stored;
use crate::engine::Sample;

/// The headers that describe the content. Validators are not among them: they add nothing to the body,
/// and a file's differ from host to host. Nor is the encoding, since bodies are compared decoded.
const COMPARED: [HeaderName; 6] =
    [CONTENT_DISPOSITION, CONTENT_LANGUAGE, CONTENT_LOCATION, CONTENT_TYPE, LINK, LOCATION];

/// A compressed body is decoded up to this many times its size, and up to so many bytes.
const MAX_RATIO: usize = 1024;
const MAX_DECODED: usize = 32 << 20;

struct Answer<'a> {
    status: StatusCode,
    /// `None` if the response could not be stored.
    content: Option<Content<'a>>,
}

struct Content<'a> {
    headers: HeaderMap,
    body: &'a Bytes,
}

pub(super) fn differences(one: &Sample, other: &Sample) -> Option<Vec<String>> {
    let one = Answer::of(one)?;
    let other = Answer::of(other)?;
    if one.status != other.status {
        return Some(vec!["status".to_owned()]);
    }
    let (one, other) = match (one.content, other.content) {
        (Some(one), Some(other)) => (one, other),
        (None, None) => return Some(Vec::new()),
        _ => return None,
    };
    let differs = |name: &&HeaderName| one.headers.get_all(*name) != other.headers.get_all(*name);
    let mut all: Vec<_> = COMPARED.iter().filter(differs).map(HeaderName::to_string).collect();
    if !one.has_body_of(&other)? {
        all.push("body".to_owned());
    }
    Some(all)
}

impl<'a> Answer<'a> {
    /// Returns `None` for a failure, even one that may be stored.
    fn of(sample: &'a Sample) -> Option<Self> {
        let answer = match sample {
            Sample::Storable { meta, body } => {
                let head = Stored::of_meta(meta)?.head?;
                Self { status: head.status, content: Some(Content { headers: head.headers, body }) }
            }
            Sample::Unstorable { status } => {
                Self { status: StatusCode::from_u16(*status).ok()?, content: None }
            }
        };
        (!is_failure(answer.status)).then_some(answer)
    }
}

impl Content<'_> {
    /// How a body was compressed is no difference, and nor is the order of a map in JSON. Returns
    /// `None` for two encodings of which one cannot be read.
    fn has_body_of(&self, other: &Self) -> Option<bool> {
        let is_encoded_alike =
            self.headers.get_all(CONTENT_ENCODING) == other.headers.get_all(CONTENT_ENCODING);
        if is_encoded_alike && self.body == other.body {
            return Some(true);
        }
        let (Some(plain), Some(others)) = (self.decoded(), other.decoded()) else {
            return is_encoded_alike.then_some(false);
        };
        if plain == others {
            return Some(true);
        }
        let json = |text: &[u8]| serde_json::from_slice::<serde_json::Value>(text).ok();
        Some(self.is_json() && json(&plain).is_some_and(|value| json(&others) == Some(value)))
    }

    fn is_json(&self) -> bool {
        let Some(kind) = self.headers.get(CONTENT_TYPE) else { return false };
        let kind = kind.as_bytes().split(|byte| *byte == b';').next().unwrap_or_default();
        kind.trim_ascii().to_ascii_lowercase().ends_with(b"json")
    }

    fn decoded(&self) -> Option<Bytes> {
        if !self.headers.contains_key(CONTENT_ENCODING) {
            return Some(self.body.clone());
        }
        // A full slice refuses further writes, which bounds the memory.
        let mut plain = vec![0; MAX_DECODED.min(self.body.len().saturating_mul(MAX_RATIO))];
        let mut room = &mut plain[..];
        let sink: Sink<'_> = Box::new(&mut room);
        let mut sink = members(&self.headers, CONTENT_ENCODING).try_fold(sink, decoder)?;
        sink.write_all(self.body).ok()?;
        sink.flush().ok()?;
        drop(sink);
        let unused = room.len();
        plain.truncate(plain.len() - unused);
        Some(plain.into())
    }
}
