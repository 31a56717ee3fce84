//! What a value's `Serialize` writes, as a flat list. Unlike MessagePack, the list tells
//! `Some(None)` from `None`.

mod read;
mod token;
mod write;

pub(super) use self::read::read;
pub(super) use self::token::Token;
pub(super) use self::write::write;
