//! Whether two runs, or a run and an entry, have the same value.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::codec;
use super::fingerprint::{write_in_same_order, write_the_same};
use crate::engine::Sample;

/// A set of two items keeps its order through so many readings once in 16 million times.
const READINGS: usize = 24;

pub(super) fn differences<T: Serialize + DeserializeOwned + 'static>(
    one: &Sample,
    other: &Sample,
) -> Option<Vec<String>> {
    let differs = |part: &str| Some(vec![part.to_owned()]);
    match (one, other) {
        (Sample::Storable { body: one, .. }, Sample::Storable { body: other, .. })
            if one == other =>
        {
            return Some(Vec::new());
        }
        (Sample::Unstorable { .. }, Sample::Unstorable { .. }) => return Some(Vec::new()),
        (Sample::Storable { .. }, Sample::Storable { .. }) => {}
        _ => return differs("whether there is a value"),
    }
    let first: T = decode(one)?;
    let second: T = decode(other)?;
    if !write_the_same(&first, &second) {
        return differs("value");
    }
    // serde writes a `HashSet` as it writes a `Vec`. But only the set changes its order when the same
    // bytes are read again.
    let keeps_order = |_| decode(one).is_some_and(|again| write_in_same_order(&first, &again));
    if !write_in_same_order(&first, &second) && (0..READINGS).all(keeps_order) {
        return differs("order of a list");
    }
    Some(Vec::new())
}

fn decode<T: DeserializeOwned + 'static>(sample: &Sample) -> Option<T> {
    let Sample::Storable { meta, body } = sample else { return None };
    codec::decode(meta, body)
}
