//! Turns a value into tokens.

use serde::de::value::Error;
use serde::{Serialize, Serializer, ser};

use super::token::Token;

/// Gives each token of `value` to `output`.
pub(in crate::values) fn write<T: Serialize>(
    value: &T,
    output: &mut dyn FnMut(Token<'_>),
) -> Result<(), Error> {
    value.serialize(&mut Writer { output })
}

struct Writer<'o> {
    output: &'o mut dyn FnMut(Token<'_>),
}

/// A list or a map that has been begun.
struct Open<'w, 'o> {
    writer: &'w mut Writer<'o>,
    /// How many `End`s complete the value. A variant's content is inside a map of its own.
    ends: usize,
}

impl<'o> Writer<'o> {
    fn put(&mut self, tokens: &[Token<'_>]) -> Result<(), Error> {
        for token in tokens {
            (self.output)(*token);
        }
        Ok(())
    }

    fn open(&mut self, tokens: &[Token<'_>]) -> Result<Open<'_, 'o>, Error> {
        self.put(tokens)?;
        let ends = tokens.iter().filter(|token| matches!(token, Token::List | Token::Map)).count();
        Ok(Open { writer: self, ends })
    }
}

macro_rules! numbers {
    ($($method:ident($type:ty) => $token:ident,)+) => {$(
        fn $method(self, number: $type) -> Result<(), Error> {
            self.put(&[Token::Type(stringify!($type)), Token::$token(number.into())])
        }
    )+};
}

impl<'w, 'o> Serializer for &'w mut Writer<'o> {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Open<'w, 'o>;
    type SerializeTuple = Open<'w, 'o>;
    type SerializeTupleStruct = Open<'w, 'o>;
    type SerializeTupleVariant = Open<'w, 'o>;
    type SerializeMap = Open<'w, 'o>;
    type SerializeStruct = Open<'w, 'o>;
    type SerializeStructVariant = Open<'w, 'o>;

    numbers! {
        serialize_u8(u8) => Unsigned,
        serialize_u16(u16) => Unsigned,
        serialize_u32(u32) => Unsigned,
        serialize_u64(u64) => Unsigned,
        serialize_u128(u128) => WideUnsigned,
        serialize_i8(i8) => Signed,
        serialize_i16(i16) => Signed,
        serialize_i32(i32) => Signed,
        serialize_i64(i64) => Signed,
        serialize_i128(i128) => WideSigned,
        serialize_f32(f32) => F32,
        serialize_f64(f64) => F64,
    }

    fn serialize_bool(self, flag: bool) -> Result<(), Error> {
        self.put(&[Token::Bool(flag)])
    }

    fn serialize_char(self, letter: char) -> Result<(), Error> {
        self.put(&[Token::Type("char"), Token::Text(letter.encode_utf8(&mut [0; 4]))])
    }

    fn serialize_str(self, text: &str) -> Result<(), Error> {
        self.put(&[Token::Text(text)])
    }

    fn serialize_bytes(self, bytes: &[u8]) -> Result<(), Error> {
        self.put(&[Token::Bytes(bytes)])
    }

    fn serialize_none(self) -> Result<(), Error> {
        self.put(&[Token::None])
    }

    fn serialize_some<T: Serialize + ?Sized>(self, content: &T) -> Result<(), Error> {
        self.put(&[Token::Some])?;
        content.serialize(self)
    }

    fn serialize_unit(self) -> Result<(), Error> {
        self.put(&[Token::Unit])
    }

    fn serialize_unit_struct(self, name: &'static str) -> Result<(), Error> {
        self.put(&[Token::Type(name), Token::Unit])
    }

    fn serialize_unit_variant(
        self,
        name: &'static str,
        _: u32,
        variant: &'static str,
    ) -> Result<(), Error> {
        self.put(&[Token::Type(name), Token::Text(variant)])
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        name: &'static str,
        content: &T,
    ) -> Result<(), Error> {
        self.put(&[Token::Type(name)])?;
        content.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        name: &'static str,
        _: u32,
        variant: &'static str,
        content: &T,
    ) -> Result<(), Error> {
        self.put(&[Token::Type(name), Token::Map, Token::Text(variant)])?;
        content.serialize(&mut *self)?;
        self.put(&[Token::End])
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Open<'w, 'o>, Error> {
        self.open(&[Token::List])
    }

    fn serialize_tuple(self, _: usize) -> Result<Open<'w, 'o>, Error> {
        self.open(&[Token::Type("tuple"), Token::List])
    }

    fn serialize_tuple_struct(self, name: &'static str, _: usize) -> Result<Open<'w, 'o>, Error> {
        self.open(&[Token::Type(name), Token::List])
    }

    fn serialize_tuple_variant(
        self,
        name: &'static str,
        _: u32,
        variant: &'static str,
        _: usize,
    ) -> Result<Open<'w, 'o>, Error> {
        self.open(&[Token::Type(name), Token::Map, Token::Text(variant), Token::List])
    }

    fn serialize_map(self, _: Option<usize>) -> Result<Open<'w, 'o>, Error> {
        self.open(&[Token::Map])
    }

    fn serialize_struct(self, name: &'static str, _: usize) -> Result<Open<'w, 'o>, Error> {
        self.open(&[Token::Type(name), Token::Map])
    }

    fn serialize_struct_variant(
        self,
        name: &'static str,
        _: u32,
        variant: &'static str,
        _: usize,
    ) -> Result<Open<'w, 'o>, Error> {
        self.open(&[Token::Type(name), Token::Map, Token::Text(variant), Token::Map])
    }
}

/// Implements one of serde's traits for the parts of a list or a map.
macro_rules! parts {
    ($trait:ident: $($method:ident),+) => {
        impl ser::$trait for Open<'_, '_> {
            type Ok = ();
            type Error = Error;

            $(fn $method<T: Serialize + ?Sized>(&mut self, part: &T) -> Result<(), Error> {
                part.serialize(&mut *self.writer)
            })+

            fn end(self) -> Result<(), Error> {
                self.close()
            }
        }
    };
}

/// Implements one of serde's traits for named fields.
macro_rules! fields {
    ($trait:ident) => {
        impl ser::$trait for Open<'_, '_> {
            type Ok = ();
            type Error = Error;

            fn serialize_field<T: Serialize + ?Sized>(
                &mut self,
                name: &'static str,
                content: &T,
            ) -> Result<(), Error> {
                self.writer.put(&[Token::Text(name)])?;
                content.serialize(&mut *self.writer)
            }

            fn skip_field(&mut self, name: &'static str) -> Result<(), Error> {
                self.writer.put(&[Token::SkippedField(name)])
            }

            fn end(self) -> Result<(), Error> {
                self.close()
            }
        }
    };
}

parts!(SerializeSeq: serialize_element);
parts!(SerializeTuple: serialize_element);
parts!(SerializeTupleStruct: serialize_field);
parts!(SerializeTupleVariant: serialize_field);
parts!(SerializeMap: serialize_key, serialize_value);
fields!(SerializeStruct);
fields!(SerializeStructVariant);

impl Open<'_, '_> {
    fn close(self) -> Result<(), Error> {
        for _ in 0..self.ends {
            self.writer.put(&[Token::End])?;
        }
        Ok(())
    }
}
