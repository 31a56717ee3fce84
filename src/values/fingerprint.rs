//! Hashes of what a value writes, for types that need not implement `PartialEq` or `Hash`.
//!
//! The hashes of a list's or a map's items are added up, because a `HashSet` or a `HashMap` that is
//! read back has another order.

use std::hash::{BuildHasher, Hash};
use std::mem::discriminant;

use quick_cache::DefaultHashBuilder;
use serde::Serialize;

use super::tokens::{self, Token};

/// Whether the two values write the same, down to their options and the types of their parts.
pub(super) fn write_the_same<T: Serialize>(one: &T, other: &T) -> bool {
    have_same_fingerprint(one, other, Lists::Unordered)
}

/// Like [`write_the_same`], but only the items of maps may have another order.
pub(super) fn write_in_same_order<T: Serialize>(one: &T, other: &T) -> bool {
    have_same_fingerprint(one, other, Lists::Ordered)
}

fn have_same_fingerprint<T: Serialize>(one: &T, other: &T, lists: Lists) -> bool {
    let hasher = DefaultHashBuilder::default();
    let of = |value| fingerprint(value, &hasher, lists);
    of(one).is_some_and(|first| of(other) == Some(first))
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Lists {
    #[default]
    Unordered,
    Ordered,
}

/// A list or a map whose items are being hashed, or the top level.
#[derive(Default)]
struct Level {
    is_map: bool,
    /// Whether a map's next value is a key or what belongs to it.
    has_key: bool,
    /// The hash of the present item so far.
    item: u64,
    /// The sum of the finished items' hashes.
    sum: u64,
}

/// The levels around the next token.
#[derive(Default)]
struct Nesting {
    lists: Lists,
    present: Level,
    outer: Vec<Level>,
}

impl Nesting {
    fn is_at_key(&self) -> bool {
        self.present.is_map && !self.present.has_key
    }

    /// Moves past `token`. `add` returns an item's hash with one more part.
    fn pass(&mut self, token: Token<'_>, add: impl Fn(u64, Token<'_>) -> u64) {
        let part = match token {
            Token::SkippedField(_) => return,
            Token::End => {
                let outer = self.outer.pop().unwrap_or_default();
                Token::Unsigned(std::mem::replace(&mut self.present, outer).sum)
            }
            _ => token,
        };
        let level = &mut self.present;
        level.item = add(level.item, part);
        match token {
            Token::Type(_) | Token::Some => {}
            Token::List | Token::Map => {
                let inner = Level { is_map: token == Token::Map, ..Level::default() };
                self.outer.push(std::mem::replace(level, inner));
            }
            _ if level.is_map && !level.has_key => level.has_key = true,
            _ => {
                level.sum = if self.lists == Lists::Ordered && !level.is_map {
                    add(level.sum, Token::Unsigned(level.item))
                } else {
                    level.sum.wrapping_add(level.item)
                };
                level.item = 0;
                level.has_key = false;
            }
        }
    }
}

fn fingerprint<T: Serialize>(value: &T, hasher: &DefaultHashBuilder, lists: Lists) -> Option<u64> {
    let add = |item: u64, token: Token<'_>| hasher.hash_one((item, Hashed(token)));
    let mut nesting = Nesting { lists, ..Nesting::default() };
    tokens::write(value, &mut |token| nesting.pass(token, add)).ok()?;
    Some(nesting.present.sum)
}

struct Hashed<'a>(Token<'a>);

impl Hash for Hashed<'_> {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        discriminant(&self.0).hash(state);
        match self.0 {
            Token::Bool(flag) => flag.hash(state),
            Token::Unsigned(number) => number.hash(state),
            Token::Signed(number) => number.hash(state),
            Token::WideUnsigned(number) => number.hash(state),
            Token::WideSigned(number) => number.hash(state),
            Token::F32(number) => number.to_bits().hash(state),
            Token::F64(number) => number.to_bits().hash(state),
            Token::Text(text) | Token::Type(text) | Token::SkippedField(text) => text.hash(state),
            Token::Bytes(bytes) => bytes.hash(state),
            Token::Unit | Token::None | Token::Some | Token::List | Token::Map | Token::End => {}
        }
    }
}

/// A hash of the names of all fields in the value, the skipped ones too. It is stored, so it is
/// the same in every build.
pub(super) fn field_names<T: Serialize>(value: &T) -> Option<u64> {
    let mut sum = 0_u64;
    let mut nesting = Nesting::default();
    let mut add = |token: Token<'_>| {
        match token {
            Token::Text(name) if nesting.is_at_key() => sum = sum.wrapping_add(fnv(name)),
            Token::SkippedField(name) => sum = sum.wrapping_add(fnv(name)),
            _ => {}
        }
        nesting.pass(token, |_, _| 0);
    };
    tokens::write(value, &mut add).ok()?;
    Some(sum)
}

/// FNV-1a. The hashers of `std` and `quick_cache` may change with any release.
fn fnv(text: &str) -> u64 {
    let add = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    text.bytes().fold(0xcbf2_9ce4_8422_2325, add)
}
