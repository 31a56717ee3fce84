//! What a type's `Deserialize` asks for, and the error that carries it out of a probe.

use std::fmt;

use serde::de;

pub(super) type Names = &'static [&'static str];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Request {
    Any,
    Plain(&'static str),
    Integer(&'static str),
    Newtype,
    Option,
    List,
    Tuple(usize),
    Map,
    Struct(Names),
    Enum(Names),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Question {
    pub request: Request,
    /// The type that asks. It only shows that a part was met before, and is no part of a shape.
    pub asker: &'static str,
}

/// Ends a probe. It has no question if the type gave up on the way.
#[derive(Debug)]
pub(super) struct Stop(pub Option<Question>);

impl fmt::Display for Stop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the probe has ended")
    }
}

impl std::error::Error for Stop {}

impl de::Error for Stop {
    fn custom<T: fmt::Display>(_: T) -> Self {
        Self(None)
    }
}
