//! A response's head as an entry's `meta`. `docs/internals.md` lays it out.

use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use http::header::{AGE, CONTENT_LENGTH, ETAG};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

use super::status::{self, CACHE_STATUS};
use super::stream::WholeBody;
use crate::coherence::EntryCopy;
use crate::near::NearHit;
use crate::policy::Policy;
use crate::store::Entry;

const VARY_INDEX: u8 = b'S';
const RESPONSE: u8 = b'R';

/// The header under which a generated `ETag` is stored, so that nothing revalidates with it.
pub(super) const GENERATED_ETAG: HeaderName = HeaderName::from_static("stampede-digest");

/// An entry of format 1 may have this header, which is not for clients.
const INNER_LAYER: HeaderName = HeaderName::from_static("stampede-layer");

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Stored {
    pub vary: Vec<HeaderName>,
    /// `None` in a Vary index, which only says what selects a variant.
    pub head: Option<ResponseHead>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct ResponseHead {
    pub status: StatusCode,
    /// How old the response was on arrival.
    pub age: Duration,
    /// The handler's own, which a 304 need not give again.
    pub policy: Option<Policy>,
    pub headers: HeaderMap,
    pub generated_etag: Option<HeaderValue>,
    pub trailers: Option<Box<HeaderMap>>,
}

/// The form of an entry that is kept beside its copy.
pub(super) struct Prepared {
    pub vary: Vec<HeaderName>,
    /// `None` in a Vary index.
    pub response: Option<PreparedResponse>,
}

pub(super) struct PreparedResponse {
    /// Its headers already have the fields that a hit adds, so that a hit never grows the map.
    pub head: ResponseHead,
    pub body: WholeBody,
}

impl Prepared {
    pub(super) fn of(copy: &EntryCopy) -> Option<&Self> {
        copy.content.parsed(Self::new)
    }

    /// A hit clones the headers and the body. So for a hot key, each thread has a form with
    /// reference counts of its own.
    pub(super) fn of_hit(hit: &NearHit) -> Option<&Self> {
        hit.parsed_for_thread(Self::for_one_thread).or_else(|| Self::of(hit))
    }

    fn for_one_thread(entry: &Entry) -> Option<Self> {
        // The bound on what slow clients keep alive needs one `WholeBody` for a large body.
        if !WholeBody::is_small(&entry.body) {
            return None;
        }
        Self::with_body(entry, Bytes::from_owner(entry.body.clone()))
    }

    fn new(entry: &Entry) -> Option<Self> {
        Self::with_body(entry, entry.body.clone())
    }

    fn with_body(entry: &Entry, body: Bytes) -> Option<Self> {
        let Stored { vary, head } = Stored::decode(entry)?;
        let Some(mut head) = head else { return Some(Self { vary, response: None }) };
        if let Some(etag) = head.generated_etag.take() {
            head.headers.try_insert(ETAG, etag).ok()?;
        }
        head.headers.try_insert(AGE, HeaderValue::from_static("0")).ok()?;
        head.headers.try_append(CACHE_STATUS, status::HIT).ok()?;
        if head.trailers.is_none() && !entry.body.is_empty() {
            head.headers.try_insert(CONTENT_LENGTH, entry.body.len().into()).ok()?;
        }
        let body = WholeBody::new(body, head.trailers.take());
        Some(Self { vary, response: Some(PreparedResponse { head, body }) })
    }
}

impl Stored {
    pub(super) fn encode(vary: &[HeaderName], head: Option<&ResponseHead>) -> Bytes {
        let mut out = vec![if head.is_some() { RESPONSE } else { VARY_INDEX }];
        out.put_u32(vary.len() as u32);
        for name in vary {
            put_field(&mut out, name.as_ref());
        }
        if let Some(head) = head {
            out.put_u16(head.status.as_u16());
            out.put_u64(head.age.as_secs());
            out.put_u8(head.policy.is_some().into());
            for word in head.policy.into_iter().flat_map(Policy::to_words) {
                out.put_u64(word);
            }
            let name = GENERATED_ETAG;
            let generated_etag = head.generated_etag.as_ref().map(|etag| (&name, etag));
            put_fields(&mut out, head.headers.iter().chain(generated_etag).collect());
            put_fields(&mut out, head.trailers.as_deref().into_iter().flatten().collect());
        }
        out.into()
    }

    pub(super) fn decode(entry: &Entry) -> Option<Self> {
        Self::of_meta(&entry.head.meta)
    }

    pub(super) fn of_meta(meta: &[u8]) -> Option<Self> {
        // Header values that were slices of the entry would keep its body alive.
        let input = &mut Bytes::copy_from_slice(meta);
        let kind = input.try_get_u8().ok()?;
        let vary =
            (0..input.try_get_u32().ok()?).map(|_| take_name(input)).collect::<Option<_>>()?;
        let head = match kind {
            VARY_INDEX => None,
            RESPONSE => Some(take_head(input)?),
            _ => return None,
        };
        input.is_empty().then_some(Self { vary, head })
    }
}

fn put_field(out: &mut Vec<u8>, field: &[u8]) {
    out.put_u32(field.len() as u32);
    out.put_slice(field);
}

fn put_fields(out: &mut Vec<u8>, fields: Vec<(&HeaderName, &HeaderValue)>) {
    out.put_u32(fields.len() as u32);
    for (name, value) in fields {
        put_field(out, name.as_ref());
        put_field(out, value.as_bytes());
    }
}

fn take_head(input: &mut Bytes) -> Option<ResponseHead> {
    let status = StatusCode::from_u16(input.try_get_u16().ok()?).ok()?;
    let age = Duration::from_secs(input.try_get_u64().ok()?);
    let policy = match input.try_get_u8().ok()? {
        0 => None,
        _ => Some(Policy::from_words(|| input.try_get_u64().ok())?),
    };
    let mut headers = take_map(input)?;
    let generated_etag = headers.remove(GENERATED_ETAG);
    headers.remove(INNER_LAYER);
    let trailers = Some(take_map(input)?).filter(|map| !map.is_empty()).map(Box::new);
    Some(ResponseHead { status, age, policy, headers, generated_etag, trailers })
}

fn take_field(input: &mut Bytes) -> Option<Bytes> {
    let len = usize::try_from(input.try_get_u32().ok()?).ok()?;
    (len <= input.len()).then(|| input.split_to(len))
}

fn take_name(input: &mut Bytes) -> Option<HeaderName> {
    HeaderName::from_bytes(&take_field(input)?).ok()
}

fn take_map(input: &mut Bytes) -> Option<HeaderMap> {
    let mut map = HeaderMap::new();
    for _ in 0..input.try_get_u32().ok()? {
        let name = take_name(input)?;
        map.try_append(name, HeaderValue::from_maybe_shared(take_field(input)?).ok()?).ok()?;
    }
    Some(map)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn random_map(rng: &mut fastrand::Rng) -> HeaderMap {
        let mut map = HeaderMap::new();
        for _ in 0..rng.u8(..6) {
            let name = HeaderName::from_static(["etag", "link", "x-own"][rng.usize(..3)]);
            let value: Vec<u8> = (0..rng.u8(..20)).map(|_| rng.u8(128..)).collect();
            map.append(name, HeaderValue::from_bytes(&value).unwrap());
        }
        map
    }

    fn random_stored(rng: &mut fastrand::Rng) -> Stored {
        let vary = random_map(rng).keys().cloned().collect();
        let head = rng.bool().then(|| ResponseHead {
            status: StatusCode::from_u16(rng.u16(200..1000)).unwrap(),
            age: Duration::from_secs(rng.u64(..)),
            policy: rng.bool().then(|| {
                let mut time = || Duration::from_millis(rng.u32(..).into());
                let policy = Policy::fresh_for(time()).stale_while_revalidate(time());
                let policy = policy.stale_if_error(time()).not_found_for(time());
                policy.early_refresh(rng.bool()).jitter(rng.f64()).unwrap()
            }),
            headers: random_map(rng),
            generated_etag: rng.bool().then(|| rng.u32(..).into()),
            trailers: Some(random_map(rng)).filter(|map| !map.is_empty()).map(Box::new),
        });
        Stored { vary, head }
    }

    fn decode(meta: Bytes) -> Option<Stored> {
        Stored::decode(&Entry::new(crate::store::Head { meta, ..Default::default() }, &[]))
    }

    #[test]
    fn heads_round_trip() {
        for seed in 0..2000 {
            let stored = random_stored(&mut fastrand::Rng::with_seed(seed));
            let meta = Stored::encode(&stored.vary, stored.head.as_ref());
            assert_eq!(decode(meta), Some(stored), "seed {seed}");
        }
    }

    #[test]
    fn damaged_heads_never_panic_or_reserve_what_they_only_claim() {
        for seed in 0..20_000 {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let stored = random_stored(rng);
            let mut meta = Stored::encode(&stored.vary, stored.head.as_ref()).to_vec();
            for _ in 0..rng.u8(1..4) {
                let at = rng.usize(..meta.len());
                meta[at] = rng.u8(..);
            }
            let size = meta.len();
            if let Some(Stored { vary, head }) = decode(meta.into()) {
                let reserved = vary.capacity() + head.map_or(0, |head| head.headers.capacity());
                assert!(reserved <= size, "seed {seed}");
            }
        }
    }
}
