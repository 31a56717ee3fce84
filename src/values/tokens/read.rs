//! Turns tokens back into a value.

use serde::de::value::{Error, MapAccessDeserializer, StrDeserializer};
use serde::de::{DeserializeOwned, DeserializeSeed, Error as _, MapAccess, SeqAccess, Visitor};
use serde::{Deserializer, forward_to_deserialize_any};

use super::token::Token;

/// Fails if the value is nested more than `max_depth` times.
pub(in crate::values) fn read<T: DeserializeOwned>(
    tokens: &[Token<'_>],
    max_depth: usize,
) -> Result<T, Error> {
    T::deserialize(&mut Reader { tokens, depth_left: max_depth })
}

struct Reader<'t, 'de> {
    tokens: &'t [Token<'de>],
    depth_left: usize,
}

fn malformed() -> Error {
    Error::custom("the tokens are malformed")
}

impl<'de> Reader<'_, 'de> {
    fn peek(&self) -> Result<Token<'de>, Error> {
        self.tokens.first().copied().ok_or_else(malformed)
    }

    fn next(&mut self) -> Result<Token<'de>, Error> {
        self.tokens.split_off_first().copied().ok_or_else(malformed)
    }

    fn nested<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T, Error>) -> Result<T, Error> {
        self.depth_left = self.depth_left.checked_sub(1).ok_or_else(malformed)?;
        let value = read(self)?;
        self.depth_left += 1;
        Ok(value)
    }

    /// Reads the content of a list or a map, and then its `End`.
    fn until_end<T>(
        &mut self,
        read: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let value = self.nested(read)?;
        if self.next()? == Token::End { Ok(value) } else { Err(malformed()) }
    }
}

impl<'de> Deserializer<'de> for &mut Reader<'_, 'de> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.next()? {
            Token::Bool(flag) => visitor.visit_bool(flag),
            Token::Unsigned(number) => visitor.visit_u64(number),
            Token::Signed(number) => visitor.visit_i64(number),
            Token::WideUnsigned(number) => visitor.visit_u128(number),
            Token::WideSigned(number) => visitor.visit_i128(number),
            Token::F32(number) => visitor.visit_f32(number),
            Token::F64(number) => visitor.visit_f64(number),
            Token::Text(text) => visitor.visit_borrowed_str(text),
            Token::Bytes(bytes) => visitor.visit_borrowed_bytes(bytes),
            Token::Unit => visitor.visit_unit(),
            Token::None => visitor.visit_none(),
            Token::Some => self.nested(|reader| visitor.visit_some(reader)),
            Token::List => self.until_end(|reader| visitor.visit_seq(reader)),
            Token::Map => self.until_end(|reader| visitor.visit_map(reader)),
            Token::End | Token::Type(_) | Token::SkippedField(_) => Err(malformed()),
        }
    }

    /// As in MessagePack, any value but nothing is `Some`, also without that token.
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.peek()? {
            Token::Some | Token::None | Token::Unit => self.deserialize_any(visitor),
            _ => self.nested(|reader| visitor.visit_some(reader)),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        match self.next()? {
            Token::Text(variant) => visitor.visit_enum(StrDeserializer::new(variant)),
            Token::Map => {
                self.until_end(|reader| visitor.visit_enum(MapAccessDeserializer::new(reader)))
            }
            _ => Err(malformed()),
        }
    }

    forward_to_deserialize_any! {
        bool u8 u16 u32 u64 u128 i8 i16 i32 i64 i128 f32 f64 char str string bytes byte_buf unit
        unit_struct seq tuple tuple_struct map struct identifier ignored_any
    }
}

impl<'de> SeqAccess<'de> for Reader<'_, 'de> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        if self.peek()? == Token::End { Ok(None) } else { seed.deserialize(self).map(Some) }
    }
}

impl<'de> MapAccess<'de> for Reader<'_, 'de> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        self.next_element_seed(seed)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        seed.deserialize(self)
    }
}
