//! The shape of a type: the fields, variants and kinds of values that its `Deserialize` asks for.
//! The names of types and the order of fields are no part of it, so a refactoring keeps the shape.

mod probe;
mod question;
mod sample;
mod walk;

pub(super) use self::walk::{Shape, ShapeDigest};
