//! The meta of a value's entry: the format of its body, and the shape of the type that computed it.

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::fingerprint::field_names;
use super::shape::{Shape, ShapeDigest};

pub(super) struct Meta<'a> {
    pub format: &'a [u8],
    /// `set` knows no `Deserialize`, so its entries have none.
    pub shape: Option<StoredShape>,
}

#[derive(Clone, Copy)]
pub(super) struct StoredShape {
    pub outline: ShapeDigest,
    pub integers: ShapeDigest,
    /// If the shape is partial, the hash of the value's field names. Otherwise zero.
    pub field_names: u64,
}

impl StoredShape {
    pub(super) fn of<T: Serialize + DeserializeOwned + 'static>(value: &T) -> Self {
        let Shape { outline, integers, is_partial } = Shape::of::<T>();
        let field_names = if is_partial { field_names(value).unwrap_or_default() } else { 0 };
        Self { outline, integers, field_names }
    }
}

impl<'a> Meta<'a> {
    pub(super) fn encode(&self) -> Bytes {
        let mut meta = self.format.to_vec();
        if let Some(shape) = self.shape {
            meta.push(b' ');
            meta.extend(shape.outline);
            meta.extend(shape.integers);
            meta.extend(shape.field_names.to_be_bytes());
        }
        meta.into()
    }

    /// Junk becomes a format that nothing decodes.
    #[inline]
    pub(super) fn decode(meta: &'a [u8]) -> Self {
        Self::with_shape(meta).unwrap_or(Self { format: meta, shape: None })
    }

    #[inline]
    fn with_shape(meta: &'a [u8]) -> Option<Self> {
        let (rest, field_names) = meta.split_last_chunk()?;
        let (rest, integers) = rest.split_last_chunk()?;
        let (rest, outline) = rest.split_last_chunk()?;
        let field_names = u64::from_be_bytes(*field_names);
        let shape = StoredShape { outline: *outline, integers: *integers, field_names };
        Some(Self { format: rest.strip_suffix(b" ")?, shape: Some(shape) })
    }
}
