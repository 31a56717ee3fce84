//! A layer inside another layer.

use std::sync::Arc;

use http::{Extensions, HeaderName};

use super::key::RequestKey;
use super::layer::Options;
use crate::cache::{Event, Name};

/// A request extension: the layers that will store the answer to this request.
#[derive(Clone, Default)]
struct Enclosing(Vec<Outer>);

#[derive(Clone)]
struct Outer {
    options: Arc<Options>,
    private: bool,
    own_parts: Vec<u8>,
}

/// A request extension: how many layers with key parts of their own it has passed.
#[derive(Clone, Copy)]
struct Depth(u8);

/// A response extension: the headers that inner layers would have left out of their entry.
#[derive(Clone, Default)]
pub(super) struct Omitted(pub Vec<HeaderName>);

/// A response extension: an inner layer tells callers apart whom an outer one would not.
#[derive(Clone, Copy)]
pub(super) struct Personal;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Nesting {
    /// No outer layer has any bearing on this one.
    Free,
    /// An outer layer of the same cache does this one's job, and only needs its policy and omissions.
    Covered,
    /// Work as usual, and keep the outer layers from storing the answer.
    Finer,
}

pub(super) fn enter(request: &mut Extensions, options: &Arc<Options>, key: &RequestKey) {
    let outer = Outer {
        options: options.clone(),
        private: key.private,
        own_parts: key.own_parts().to_vec(),
    };
    request.get_or_insert_default::<Enclosing>().0.push(outer);
}

/// For each request that goes on inward, whether this layer will store its answer or not.
pub(super) fn deepen(request: &mut Extensions, options: &Options) {
    if !options.key_parts.is_empty() {
        let Depth(depth) = request.get_or_insert(Depth(0));
        *depth = depth.saturating_add(1);
    }
}

/// Keeps one layer's "tenant 1" apart from an inner layer's "role 1".
pub(super) fn push_depth(name: &mut Name, request: &Extensions) {
    if let Some(Depth(depth)) = request.get() {
        name.push(b'n', &[*depth]);
    }
}

pub(super) fn of(
    request: &Extensions,
    options: &Options,
    key: Result<&RequestKey, Event>,
) -> Nesting {
    let Some(Enclosing(outers)) = request.get() else { return Nesting::Free };
    // Equal values say nothing, unless the same functions made them.
    let has_our_parts = |outer: &Outer| {
        let [ours, theirs] = [options, &outer.options].map(|options| options.key_parts.iter());
        ours.map(|part| Arc::as_ptr(part).addr()).eq(theirs.map(|part| Arc::as_ptr(part).addr()))
    };
    let is_as_fine = |outer: &Outer| match key {
        Ok(key) if key.own_parts().is_empty() => true,
        Ok(key) => {
            (outer.private || !key.private)
                && key.own_parts() == outer.own_parts
                && has_our_parts(outer)
        }
        Err(reason) => {
            reason == Event::BypassCredentials
                && outer.options.per_user
                && options.key_parts.is_empty()
        }
    };
    // The nearest one has dealt with those beyond it.
    if !outers.last().is_none_or(is_as_fine) {
        Nesting::Finer
    } else if outers.iter().any(|outer| outer.options.engine.shares_entries_with(&options.engine)) {
        Nesting::Covered
    } else {
        Nesting::Free
    }
}
