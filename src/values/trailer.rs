//! What follows a computed value in its entry's body: the shape of its type.
//!
//! A reader of MessagePack stops at the end of the value, so one that knows no shapes still reads it.

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::codec;
use super::fingerprint::field_names;
use super::shape::{Shape, ShapeDigest};
use crate::coherence::EntryCopy;

/// Its first byte starts no value in MessagePack, and is in no text.
const MARK: &[u8] = b"\xc1SHP";

#[derive(Clone, Copy)]
pub(super) struct Trailer {
    pub outline: ShapeDigest,
    pub integers: ShapeDigest,
    /// If the shape is partial, the hash of the value's field names. Otherwise zero.
    pub field_names: u64,
}

impl Trailer {
    pub(super) fn of<T: Serialize + DeserializeOwned + 'static>(value: &T) -> Self {
        let Shape { outline, integers, is_partial } = Shape::of::<T>();
        let field_names = if is_partial { field_names(value).unwrap_or_default() } else { 0 };
        Self { outline, integers, field_names }
    }

    pub(super) fn encode(&self) -> Bytes {
        [MARK, &self.outline, &self.integers, &self.field_names.to_be_bytes()].concat().into()
    }

    /// `Bytes` have none. Nor has a value from `set`, which knows no `Deserialize`.
    pub(super) fn find(copy: &EntryCopy) -> Option<Self> {
        if copy.head().meta == codec::RAW {
            return None;
        }
        let (rest, field_names) = copy.content.entry.body.split_last_chunk()?;
        let (rest, integers) = rest.split_last_chunk()?;
        let (rest, outline) = rest.split_last_chunk()?;
        let field_names = u64::from_be_bytes(*field_names);
        rest.ends_with(MARK).then_some(Self { outline: *outline, integers: *integers, field_names })
    }
}
