//! Works a type's shape out, with one probe for each of its parts.

use std::any::TypeId;
use std::collections::{BTreeMap, HashMap};

use parking_lot::RwLock;
use serde::de::DeserializeOwned;

use super::probe::{self, Step};
use super::question::{Question, Request};
use crate::store::Digest;

/// Deeper than real types go. It bounds a `Deserialize` that never repeats itself.
const MAX_DEPTH: usize = 64;

/// Bounds the time that one type takes.
const MAX_PROBES: usize = 100_000;

pub(crate) type ShapeDigest = [u8; 8];

#[derive(Clone, Copy)]
pub(crate) struct Shape {
    /// Takes all integer types for the same.
    pub outline: ShapeDigest,
    /// The integer types within the outline.
    pub integers: ShapeDigest,
    /// Whether some part does not say what it asks for, as with `flatten` and with untagged or
    /// internally tagged enums.
    pub is_partial: bool,
}

impl Shape {
    /// Works each type's shape out once.
    pub(crate) fn of<T: DeserializeOwned + 'static>() -> Self {
        static KNOWN: RwLock<BTreeMap<TypeId, Shape>> = RwLock::new(BTreeMap::new());
        if let Some(shape) = KNOWN.read().get(&TypeId::of::<T>()) {
            return *shape;
        }
        let mut walk = Walk {
            probe: probe::question_at::<T>,
            path: Vec::new(),
            enclosing: Vec::new(),
            finished: HashMap::new(),
            probes: 0,
        };
        let shape = walk.shape();
        KNOWN.write().insert(TypeId::of::<T>(), shape);
        shape
    }

    fn leaf(kind: &str) -> Self {
        Self::of_parts(kind, &[])
    }

    fn unknown() -> Self {
        Self { is_partial: true, ..Self::leaf("any") }
    }

    fn of_parts(kind: &str, parts: &[(&str, Self)]) -> Self {
        let mut outline = format!("{kind:?}").into_bytes();
        let mut integers = Vec::new();
        for (name, part) in parts {
            outline.extend(format!("{name:?}").bytes());
            outline.extend(part.outline);
            integers.extend(part.integers);
        }
        let is_partial = parts.iter().any(|(_, part)| part.is_partial);
        Self { outline: digest(&outline), integers: digest(&integers), is_partial }
    }
}

fn digest(bytes: &[u8]) -> ShapeDigest {
    let whole = Digest::of(bytes);
    std::array::from_fn(|index| whole.0[index])
}

/// Visits each part of a type.
struct Walk {
    probe: fn(&[Step]) -> Option<Question>,
    /// From the whole type to the present part.
    path: Vec<Step>,
    /// What the parts along that path ask. A recursive type asks one of these again.
    enclosing: Vec<Question>,
    /// A type that several fields have is walked once.
    finished: HashMap<Question, Shape>,
    probes: usize,
}

impl Walk {
    fn shape(&mut self) -> Shape {
        self.probes += 1;
        if self.path.len() > MAX_DEPTH || self.probes > MAX_PROBES {
            return Shape::unknown();
        }
        let Some(question) = (self.probe)(&self.path) else { return Shape::unknown() };
        if let Some(levels) = self.enclosing.iter().rev().position(|outer| *outer == question) {
            return Shape::leaf(&format!("up {levels}"));
        }
        if let Some(shape) = self.finished.get(&question) {
            return *shape;
        }
        self.enclosing.push(question);
        let shape = self.shape_of(question.request);
        self.enclosing.pop();
        self.finished.insert(question, shape);
        shape
    }

    fn shape_of(&mut self, request: Request) -> Shape {
        match request {
            Request::Any => Shape::unknown(),
            Request::Plain(kind) => Shape::leaf(kind),
            Request::Integer(kind) => {
                Shape { integers: digest(kind.as_bytes()), ..Shape::leaf("integer") }
            }
            // The body has no trace of a newtype.
            Request::Newtype => self.part(Step::Item(0)),
            Request::Option => self.items("option", 1),
            Request::List => self.items("list", 1),
            Request::Tuple(len) => self.items("tuple", len),
            Request::Map => self.items("map", 2),
            Request::Struct(fields) => self.named("struct", fields),
            Request::Enum(variants) => self.named("enum", variants),
        }
    }

    fn items(&mut self, kind: &str, count: usize) -> Shape {
        let indexes = 0..count.min(MAX_PROBES);
        let parts: Vec<_> = indexes.map(|index| ("", self.part(Step::Item(index)))).collect();
        Shape::of_parts(kind, &parts)
    }

    fn named(&mut self, kind: &str, names: &[&'static str]) -> Shape {
        let mut names = names.to_vec();
        names.sort_unstable();
        let parts: Vec<_> =
            names.into_iter().map(|name| (name, self.part(Step::Name(name)))).collect();
        Shape::of_parts(kind, &parts)
    }

    fn part(&mut self, step: Step) -> Shape {
        self.path.push(step);
        let shape = self.shape();
        self.path.pop();
        shape
    }
}
