//! Whether an entry is one of the caller's type, and where that type's entry is otherwise.
//!
//! The key's own name belongs to the type that fills it first. An entry of another shape, or one
//! that does not decode, leads the caller on to a name that has its shape in it. All those names
//! are of one resource, so the key's invalidation covers them.

use std::any::{Any, TypeId};
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use super::codec;
use super::shape::Shape;
use super::trailer::Trailer;
use crate::coherence::{EntryCopy, Freshness};
use crate::engine::{Engine, Read, Selector};
use crate::near::NearHit;
use crate::store::{Name, Target};

/// How an entry's shape compares with a type's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fit {
    /// Also said of an entry without a shape.
    Exact,
    OtherIntegers,
    OtherOutline,
}

#[inline]
fn is_checked<T: 'static>(copy: &EntryCopy) -> bool {
    copy.content.checked_type.get() == Some(&TypeId::of::<T>())
}

fn set_checked<T: 'static>(copy: &EntryCopy) {
    copy.content.checked_type.get_or_init(TypeId::of::<T>);
}

/// Compares the shapes, which needs no decoding.
pub(super) fn fit<T: DeserializeOwned + 'static>(copy: &EntryCopy) -> Fit {
    if is_checked::<T>(copy) {
        return Fit::Exact;
    }
    let Some(stored) = Trailer::find(copy) else { return Fit::Exact };
    let shape = Shape::of::<T>();
    if shape.outline != stored.outline {
        return Fit::OtherOutline;
    }
    if shape.integers != stored.integers {
        return Fit::OtherIntegers;
    }
    if !shape.is_partial {
        set_checked::<T>(copy);
    }
    Fit::Exact
}

/// Returns the value, whatever the entry's shape.
#[inline]
pub(super) fn decode_body<T: DeserializeOwned + 'static>(copy: &EntryCopy) -> Option<T> {
    codec::decode(&copy.head().meta, &copy.content.entry.body)
}

/// Returns the value, unless the entry has another shape or does not decode.
#[inline]
pub(super) fn decode<T: Serialize + DeserializeOwned + 'static>(copy: &EntryCopy) -> Option<T> {
    if is_checked::<T>(copy) { decode_body(copy) } else { check_and_decode(copy) }
}

fn check_and_decode<T: Serialize + DeserializeOwned + 'static>(copy: &EntryCopy) -> Option<T> {
    if fit::<T>(copy) != Fit::Exact {
        return None;
    }
    let value = decode_body(copy)?;
    // A field that a partial shape cannot show is noticed when the value is written again.
    if let Some(stored) = Trailer::find(copy)
        && !is_checked::<T>(copy)
        && stored.field_names != Trailer::of(&value).field_names
    {
        return None;
    }
    set_checked::<T>(copy);
    Some(value)
}

/// Like [`decode`], but all callers of a copy share the value.
pub(super) fn decode_once<T: Serialize + DeserializeOwned + Send + Sync + 'static>(
    engine: &Engine,
    copy: &EntryCopy,
) -> Option<Arc<T>> {
    let shared = &copy.content.decoded;
    // A caller of another type must not take the one place for a shared value.
    if shared.get().is_none() && fit::<T>(copy) != Fit::Exact {
        return None;
    }
    let mut is_first = false;
    let decoded = shared.get_or_init(|| {
        is_first = true;
        decode::<T>(copy).map(|value| Arc::new(value) as Arc<dyn Any + Send + Sync>)
    });
    if is_first {
        engine.parts.near.reweigh(copy);
    }
    // Another caller may have asked for the same key as another type.
    decoded.clone().and_then(|value| value.downcast().ok()).or_else(|| decode(copy).map(Arc::new))
}

/// Whether the copy only leads the caller on. A caller follows a fresh one anyway, and so need
/// not decode it twice.
pub(super) fn is_stale_and_foreign<T: Serialize + DeserializeOwned + 'static>(
    copy: &EntryCopy,
) -> bool {
    copy.freshness(Instant::now()) != Freshness::Fresh
        && !is_checked::<T>(copy)
        && decode::<T>(copy).is_none()
}

/// The names that a type's entry can have when the key's own name is taken, in the order in which
/// callers look. The second is for a type that has the same outline as another.
pub(super) fn other_names<T: DeserializeOwned + 'static>(key: &str) -> [Name; 2] {
    let shape = Shape::of::<T>();
    let mut by_outline = Name::of_value(key);
    by_outline.add_to_family(b'o', &shape.outline);
    let mut by_integers = by_outline.clone();
    by_integers.add_to_family(b'i', &shape.integers);
    [by_outline, by_integers]
}

/// Where the caller goes on from an entry that is not of its type.
pub(super) fn look_further<T: DeserializeOwned + 'static, V>(copy: &EntryCopy) -> Read<V> {
    let target = &copy.target;
    let mut names = other_names::<T>(target.value_key()).into_iter();
    match names.find(|name| name.as_bytes().len() > target.name.len()) {
        Some(next) => Read::Redirect(next.target(&target.key.namespace)),
        None => Read::Unreadable,
    }
}

/// Only an entry of another shape leads a caller away from the key's own name.
pub(super) fn selector(target: &Target) -> Option<Selector> {
    let own_name = Name::of_value(target.value_key());
    (own_name.as_bytes() != &*target.name).then_some(Selector::Shape)
}

/// Returns the first near hit that `read` accepts, and what `read` made of it. One of the
/// [`other_names`] counts even if the entry that once led there has expired.
#[inline]
pub(super) fn near_hit<T: DeserializeOwned + 'static, V>(
    engine: &Engine,
    key: &str,
    now: Instant,
    read: impl Fn(&EntryCopy) -> Option<V>,
) -> Option<(NearHit, V)> {
    let hit = |name: &Name| {
        let copy = engine.near_hit(name.as_bytes(), now)?;
        let value = read(&copy)?;
        Some((copy, value))
    };
    hit(&Name::of_value(key)).or_else(|| other_names::<T>(key).iter().find_map(hit))
}

/// Where a caller starts: at the key's own name, unless this process has a usable copy only under
/// the first of the [`other_names`].
pub(super) fn first_target<T: DeserializeOwned + 'static>(
    engine: &Engine,
    key: &str,
    now: Instant,
) -> Arc<Target> {
    let near_copy = |name: &Name| {
        engine.parts.near.valid_copy(name.as_bytes(), now).filter(|copy| copy.is_fallback())
    };
    let own = Name::of_value(key);
    if near_copy(&own).is_none()
        && let Some(copy) = near_copy(&other_names::<T>(key)[0])
    {
        return copy.target.clone();
    }
    own.target(&engine.namespace)
}
