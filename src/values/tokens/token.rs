//! One item of the list.

use serde::{Deserialize, Serialize, Serializer};

/// The short names are a part of the stored format.
///
/// A struct is a map. An enum's variant is its name, or a map from its name to its content.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Token<'a> {
    #[serde(rename = "b")]
    Bool(bool),
    #[serde(rename = "u")]
    Unsigned(u64),
    #[serde(rename = "i")]
    Signed(i64),
    #[serde(rename = "U")]
    WideUnsigned(u128),
    #[serde(rename = "I")]
    WideSigned(i128),
    #[serde(rename = "f")]
    F32(f32),
    #[serde(rename = "d")]
    F64(f64),
    #[serde(rename = "s")]
    Text(&'a str),
    #[serde(rename = "x", serialize_with = "write_bytes")]
    Bytes(&'a [u8]),
    #[serde(rename = "0")]
    Unit,
    #[serde(rename = "n")]
    None,
    /// Comes before the option's content.
    #[serde(rename = "?")]
    Some,
    /// The items follow, up to `End`.
    #[serde(rename = "[")]
    List,
    /// Keys and values follow in turn, up to `End`.
    #[serde(rename = "{")]
    Map,
    #[serde(rename = ".")]
    End,
    /// The type of the next value. It can tell two variants of an untagged enum apart.
    #[serde(skip)]
    Type(&'a str),
    /// A field that `skip_serializing_if` has left out.
    #[serde(skip)]
    SkippedField(&'a str),
}

fn write_bytes<S: Serializer>(bytes: &&[u8], output: S) -> Result<S::Ok, S::Error> {
    output.serialize_bytes(bytes)
}
