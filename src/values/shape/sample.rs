//! Small values of any type. A probe needs them to get past the first items of a tuple.

use serde::de::value::{MapDeserializer, SeqDeserializer, StrDeserializer};
use serde::de::{DeserializeSeed, EnumAccess, IntoDeserializer, VariantAccess, Visitor};
use serde::{Deserializer, forward_to_deserialize_any};

use super::question::{Names, Stop};

/// Ends the sample of a recursive enum.
const MAX_DEPTH: usize = 8;

#[derive(Clone, Copy)]
pub(super) struct Sample {
    depth: usize,
}

impl Sample {
    /// Fails if the type turns the sample down.
    pub(super) fn build<'de, S: DeserializeSeed<'de>>(seed: S) -> Result<S::Value, Stop> {
        // A type may panic at a sample, and this program could not catch that.
        if cfg!(panic = "abort") {
            return Err(Stop(None));
        }
        seed.deserialize(Self { depth: 0 })
    }

    fn inner(self) -> Result<Self, Stop> {
        if self.depth < MAX_DEPTH { Ok(Self { depth: self.depth + 1 }) } else { Err(Stop(None)) }
    }
}

impl IntoDeserializer<'_, Stop> for Sample {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

macro_rules! samples {
    ($($($method:ident)+ => $visit:ident $arguments:tt,)+) => {$($(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Stop> {
            visitor.$visit $arguments
        }
    )+)+};
}

impl<'de> Deserializer<'de> for Sample {
    type Error = Stop;

    samples! {
        deserialize_any => visit_u8(1),
        deserialize_bool => visit_bool(false),
        deserialize_char deserialize_str deserialize_string => visit_str("1"),
        // As long as a UUID.
        deserialize_bytes deserialize_byte_buf => visit_bytes(&[0; 16]),
        deserialize_unit => visit_unit(),
        deserialize_option => visit_none(),
        deserialize_seq => visit_seq(SeqDeserializer::new(std::iter::empty::<Self>())),
        deserialize_map => visit_map(MapDeserializer::new(std::iter::empty::<(Self, Self)>())),
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Stop> {
        visitor.visit_unit()
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Stop> {
        visitor.visit_newtype_struct(self.inner()?)
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value, Stop> {
        visitor.visit_seq(SeqDeserializer::new(std::iter::repeat_n(self.inner()?, len)))
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        len: usize,
        visitor: V,
    ) -> Result<V::Value, Stop> {
        self.deserialize_tuple(len, visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: Names,
        visitor: V,
    ) -> Result<V::Value, Stop> {
        self.deserialize_tuple(fields.len(), visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        variants: Names,
        visitor: V,
    ) -> Result<V::Value, Stop> {
        let name = variants.first().ok_or(Stop(None))?;
        visitor.visit_enum(Variant { name, content: self.inner()? })
    }

    fn is_human_readable(&self) -> bool {
        false
    }

    forward_to_deserialize_any! {
        u8 u16 u32 u64 u128 i8 i16 i32 i64 i128 f32 f64 identifier ignored_any
    }
}

struct Variant {
    name: &'static str,
    content: Sample,
}

impl<'de> EnumAccess<'de> for Variant {
    type Error = Stop;
    type Variant = Sample;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Sample), Stop> {
        Ok((seed.deserialize(StrDeserializer::new(self.name))?, self.content))
    }
}

impl<'de> VariantAccess<'de> for Sample {
    type Error = Stop;

    fn unit_variant(self) -> Result<(), Stop> {
        Ok(())
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Stop> {
        seed.deserialize(self)
    }

    fn tuple_variant<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value, Stop> {
        self.deserialize_tuple(len, visitor)
    }

    fn struct_variant<V: Visitor<'de>>(self, fields: Names, visitor: V) -> Result<V::Value, Stop> {
        self.deserialize_tuple(fields.len(), visitor)
    }
}
