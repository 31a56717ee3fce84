//! How a user's value becomes an entry's `meta` and body: `Bytes` as they are, and all else as
//! MessagePack with field names.

use std::any::Any;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Error;
use crate::store::Entry;

const RAW: &[u8] = b"raw";
const MESSAGE_PACK: &[u8] = b"msgpack";

/// Deeper than real values go, and shallow enough that junk cannot overflow a task's stack.
const MAX_DEPTH: usize = 128;

pub(super) fn encode<T: Serialize + 'static>(value: &T) -> Result<(Bytes, Bytes), Error> {
    if let Some(bytes) = (value as &dyn Any).downcast_ref::<Bytes>() {
        return Ok((RAW.into(), bytes.clone()));
    }
    let body = rmp_serde::to_vec_named(value).map_err(|error| Error::invalid("value", error))?;
    Ok((MESSAGE_PACK.into(), body.into()))
}

pub(super) fn decode<T: DeserializeOwned + 'static>(entry: &Entry) -> Option<T> {
    match &entry.head.meta[..] {
        RAW => (&mut Some(entry.body.clone()) as &mut dyn Any).downcast_mut::<Option<T>>()?.take(),
        MESSAGE_PACK => {
            let mut input = rmp_serde::Deserializer::from_read_ref(&entry.body[..]);
            input.set_max_depth(MAX_DEPTH);
            T::deserialize(&mut input).ok()
        }
        _ => None,
    }
}
