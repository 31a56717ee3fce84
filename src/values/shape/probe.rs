//! Finds out what a type's `Deserialize` asks for at one place.
//!
//! A probe leads the type straight to that place, and fails there with the question as its error.
//! So no value is built, and a field that takes only certain values, such as a URL, hides no other.

use std::any::type_name;
use std::panic::catch_unwind;

use serde::Deserializer;
use serde::de::value::StrDeserializer;
use serde::de::{
    DeserializeOwned, DeserializeSeed, EnumAccess, MapAccess, SeqAccess, VariantAccess, Visitor,
};

use super::question::{Names, Question, Request, Stop};
use super::sample::Sample;

/// The way into one part of a value.
#[derive(Clone, Copy)]
pub(super) enum Step {
    /// A tuple's item, a map's key (0) or value (1), or the only content (0).
    Item(usize),
    /// A field or a variant.
    Name(&'static str),
}

pub(super) fn question_at<T: DeserializeOwned>(path: &[Step]) -> Option<Question> {
    // A `Deserialize` may trust its input, and panic at a sample.
    catch_unwind(|| T::deserialize(Probe { path }).err()?.0).ok()?
}

#[derive(Clone, Copy)]
struct Probe<'p> {
    path: &'p [Step],
}

/// Gives a visitor the one part that is on the path.
#[derive(Clone, Copy)]
struct Part<'p> {
    step: Step,
    rest: Probe<'p>,
}

impl<'p> Probe<'p> {
    /// Returns the part to go on with. At the end of the path, stops with what `V` has asked.
    fn enter<V>(self, request: Request) -> Result<Part<'p>, Stop> {
        match self.path.split_first() {
            Some((step, path)) => Ok(Part { step: *step, rest: Probe { path } }),
            None => Err(Stop(Some(Question { request, asker: type_name::<V>() }))),
        }
    }
}

macro_rules! without_parts {
    ($($($method:ident)+ => $request:expr,)+) => {$($(
        fn $method<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Stop> {
            self.enter::<V>($request)?;
            Err(Stop(None))
        }
    )+)+};
}

impl<'de> Deserializer<'de> for Probe<'_> {
    type Error = Stop;

    without_parts! {
        deserialize_any deserialize_identifier deserialize_ignored_any => Request::Any,
        deserialize_bool => Request::Plain("bool"),
        deserialize_f32 => Request::Plain("f32"),
        deserialize_f64 => Request::Plain("f64"),
        deserialize_char => Request::Plain("char"),
        deserialize_str deserialize_string => Request::Plain("text"),
        deserialize_bytes deserialize_byte_buf => Request::Plain("bytes"),
        deserialize_unit => Request::Plain("unit"),
        deserialize_u8 => Request::Integer("u8"),
        deserialize_u16 => Request::Integer("u16"),
        deserialize_u32 => Request::Integer("u32"),
        deserialize_u64 => Request::Integer("u64"),
        deserialize_u128 => Request::Integer("u128"),
        deserialize_i8 => Request::Integer("i8"),
        deserialize_i16 => Request::Integer("i16"),
        deserialize_i32 => Request::Integer("i32"),
        deserialize_i64 => Request::Integer("i64"),
        deserialize_i128 => Request::Integer("i128"),
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Stop> {
        self.deserialize_unit(visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Stop> {
        visitor.visit_newtype_struct(self.enter::<V>(Request::Newtype)?.rest)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Stop> {
        visitor.visit_some(self.enter::<V>(Request::Option)?.rest)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Stop> {
        visitor.visit_seq(self.enter::<V>(Request::List)?)
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value, Stop> {
        visitor.visit_seq(self.enter::<V>(Request::Tuple(len))?)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        len: usize,
        visitor: V,
    ) -> Result<V::Value, Stop> {
        self.deserialize_tuple(len, visitor)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Stop> {
        visitor.visit_map(self.enter::<V>(Request::Map)?)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: Names,
        visitor: V,
    ) -> Result<V::Value, Stop> {
        visitor.visit_map(self.enter::<V>(Request::Struct(fields))?)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        variants: Names,
        visitor: V,
    ) -> Result<V::Value, Stop> {
        visitor.visit_enum(self.enter::<V>(Request::Enum(variants))?)
    }

    /// In their compact forms, types such as `Uuid` take more samples.
    fn is_human_readable(&self) -> bool {
        false
    }
}

impl<'de> SeqAccess<'de> for Part<'_> {
    type Error = Stop;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Stop> {
        match &mut self.step {
            Step::Item(items_before @ 1..) => {
                *items_before -= 1;
                Sample::build(seed).map(Some)
            }
            _ => seed.deserialize(self.rest).map(Some),
        }
    }
}

impl<'de> MapAccess<'de> for Part<'_> {
    type Error = Stop;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Stop> {
        let key = match self.step {
            Step::Name(field) => seed.deserialize(StrDeserializer::new(field)),
            Step::Item(0) => seed.deserialize(self.rest),
            Step::Item(_) => Sample::build(seed),
        };
        key.map(Some)
    }

    /// A type that ignores the probe's error must not be given the same entry for ever.
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Stop> {
        seed.deserialize(self.rest)?;
        Err(Stop(None))
    }

    /// Collections read whole entries, so their values are reached without a sample of a key.
    fn next_entry_seed<K: DeserializeSeed<'de>, S: DeserializeSeed<'de>>(
        &mut self,
        key: K,
        value: S,
    ) -> Result<Option<(K::Value, S::Value)>, Stop> {
        if !matches!(self.step, Step::Item(1)) {
            self.next_key_seed(key)?;
        }
        self.next_value_seed(value)?;
        Ok(None)
    }
}

impl<'de, 'p> EnumAccess<'de> for Part<'p> {
    type Error = Stop;
    type Variant = Probe<'p>;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Probe<'p>), Stop> {
        let Step::Name(variant) = self.step else { return Err(Stop(None)) };
        Ok((seed.deserialize(StrDeserializer::new(variant))?, self.rest))
    }
}

impl<'de> VariantAccess<'de> for Probe<'_> {
    type Error = Stop;

    fn unit_variant(self) -> Result<(), Stop> {
        self.enter::<()>(Request::Plain("unit variant"))?;
        Ok(())
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Stop> {
        seed.deserialize(self)
    }

    fn tuple_variant<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value, Stop> {
        self.deserialize_tuple(len, visitor)
    }

    fn struct_variant<V: Visitor<'de>>(self, fields: Names, visitor: V) -> Result<V::Value, Stop> {
        self.deserialize_struct("", fields, visitor)
    }
}
