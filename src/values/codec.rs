//! How a user's value becomes an entry's body: `Bytes` as they are, and all else as MessagePack
//! with field names.

use std::any::Any;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::tokens::{self, Token};
use crate::error::Error;

pub(super) const RAW: &[u8] = b"raw";
/// Only read. 28a3719 gives this name to a value whose compact and readable forms are the same.
const COMPACT: &[u8] = b"msgpack";
/// Types such as `IpAddr` are written as text. Inside `flatten` or a tagged enum, serde reads only
/// that form back.
const READABLE: &[u8] = b"msgpack-readable";
/// One [`Token`] after the other, for a value such as `Some(None)`, which MessagePack would make `None`.
const TOKENS: &[u8] = b"msgpack-tokens";

/// Deeper than real values go, and shallow enough that junk cannot overflow a task's stack.
const MAX_DEPTH: usize = 128;

pub(super) struct Encoded {
    pub format: &'static [u8],
    pub body: Bytes,
}

pub(super) fn encode<T: Serialize + 'static>(value: &T) -> Result<Encoded, Error> {
    if let Some(bytes) = (value as &dyn Any).downcast_ref::<Bytes>() {
        return Ok(Encoded { format: RAW, body: bytes.clone() });
    }
    if has_empty_some(value)? {
        return Ok(Encoded { format: TOKENS, body: encode_tokens(value)? });
    }
    let mut body = Vec::new();
    let mut output = rmp_serde::Serializer::new(&mut body).with_struct_map().with_human_readable();
    value.serialize(&mut output).map_err(invalid)?;
    Ok(Encoded { format: READABLE, body: body.into() })
}

fn invalid(error: impl std::fmt::Display) -> Error {
    Error::invalid("value", error)
}

/// Whether the value holds a `Some` whose content MessagePack writes as it writes `None`.
fn has_empty_some<T: Serialize>(value: &T) -> Result<bool, Error> {
    let mut is_in_some = false;
    let mut is_found = false;
    let mut look = |token: Token<'_>| {
        if !matches!(token, Token::Type(_)) {
            is_found |= is_in_some && matches!(token, Token::None | Token::Unit);
            is_in_some = matches!(token, Token::Some);
        }
    };
    tokens::write(value, &mut look).map_err(invalid)?;
    Ok(is_found)
}

/// Keeps only the `Some`s that a reader cannot infer, so that all else reads as from MessagePack.
fn encode_tokens<T: Serialize>(value: &T) -> Result<Bytes, Error> {
    let mut body = Vec::new();
    let mut put = |token: Token<'_>| {
        rmp_serde::encode::write(&mut body, &token).expect("a `Vec` takes any stored token");
    };
    let mut somes = 0;
    let mut store = |token: Token<'_>| match token {
        Token::Type(_) | Token::SkippedField(_) => {}
        Token::Some => somes += 1,
        _ => {
            if matches!(token, Token::None | Token::Unit) {
                for _ in 0..somes {
                    put(Token::Some);
                }
            }
            somes = 0;
            put(token);
        }
    };
    tokens::write(value, &mut store).map_err(invalid)?;
    Ok(body.into())
}

pub(super) fn decode<T: DeserializeOwned + 'static>(format: &[u8], body: &Bytes) -> Option<T> {
    let input = || {
        let mut input = rmp_serde::Deserializer::from_read_ref(&body[..]);
        input.set_max_depth(MAX_DEPTH);
        input
    };
    match format {
        RAW => (&mut Some(body.clone()) as &mut dyn Any).downcast_mut::<Option<T>>()?.take(),
        COMPACT => T::deserialize(&mut input()).ok(),
        READABLE => T::deserialize(&mut input().with_human_readable()).ok(),
        TOKENS => decode_tokens(body),
        _ => None,
    }
}

fn decode_tokens<T: DeserializeOwned>(body: &[u8]) -> Option<T> {
    let mut input = rmp_serde::Deserializer::from_read_ref(body);
    // The tokens end with the body, or at its trailer.
    let mut all: Vec<_> = std::iter::from_fn(|| Token::deserialize(&mut input).ok()).collect();
    if let Ok(value) = tokens::read(&all, MAX_DEPTH) {
        return Some(value);
    }
    // A field's `deserialize_with` may add the `Some` itself, to tell a null from an absent field.
    all.retain(|token| *token != Token::Some);
    tokens::read(&all, MAX_DEPTH).ok()
}
