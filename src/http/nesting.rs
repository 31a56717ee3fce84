//! A layer inside another layer.

use std::sync::Arc;

use http::Extensions;

use super::key::RequestKey;
use crate::cache::{Engine, Event};

/// A request extension: the layers that will store the answer to this request.
#[derive(Clone, Default)]
struct Enclosing(Vec<Outer>);

#[derive(Clone)]
struct Outer {
    engine: Arc<Engine>,
    private: bool,
    own_parts: Vec<u8>,
}

/// A response extension: an inner layer tells callers apart whom an outer one would not.
#[derive(Clone, Copy)]
pub(super) struct Personal;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Nesting {
    /// No outer layer has any bearing on this one.
    Free,
    /// An outer layer of the same cache does this one's job, and only needs its policy.
    Covered,
    /// Work as usual, and keep the outer layers from storing the answer.
    Finer,
}

pub(super) fn enter(request: &mut Extensions, engine: &Arc<Engine>, key: &RequestKey) {
    let outer =
        Outer { engine: engine.clone(), private: key.private, own_parts: key.own_parts().to_vec() };
    request.get_or_insert_default::<Enclosing>().0.push(outer);
}

pub(super) fn of(
    request: &Extensions,
    engine: &Engine,
    key: Result<&RequestKey, Event>,
) -> Nesting {
    let Some(Enclosing(outers)) = request.get() else { return Nesting::Free };
    let is_as_fine = |outer: &Outer| match key {
        Ok(key) => {
            (outer.private || !key.private)
                && (key.own_parts().is_empty() || key.own_parts() == outer.own_parts)
        }
        Err(reason) => reason == Event::BypassCredentials && outer.private,
    };
    if !outers.iter().all(is_as_fine) {
        Nesting::Finer
    } else if outers.iter().any(|outer| outer.engine.shares_entries_with(engine)) {
        Nesting::Covered
    } else {
        Nesting::Free
    }
}
