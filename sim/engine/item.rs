//! The things that the simulated service caches, and what each is built from.

use crate::store::{Digest, Name, Namespace};

const HOST: &str = "shop.example";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Item {
    /// A value that comes straight from the database.
    Row(u8),
    /// A value that is built from other values.
    Summary(u8),
    /// A response that varies by `Accept-Language`.
    Page { path: u8, language: u8 },
}

/// What one invalidation covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Scope {
    /// The item's key, or its URL in every language.
    Resource(Item),
    Tag(&'static str),
    All,
}

const fn page(path: u8, language: u8) -> Item {
    Item::Page { path, language }
}

impl Item {
    pub(super) const ROWS: &[Self] = &[Self::Row(0), Self::Row(1), Self::Row(2)];
    pub(super) const NESTED: &[Self] =
        &[Self::Row(0), Self::Row(2), Self::Summary(0), Self::Summary(1)];
    /// The second reads one row twice, once by way of the first. It may get that row from the memo.
    pub(super) const DIAMOND: &[Self] = &[Self::Summary(0), Self::Summary(2)];
    pub(super) const PAGES: &[Self] = &[page(0, 0), page(0, 1)];
    pub(super) const ALL: &[Self] =
        &[Self::Row(0), Self::Row(1), Self::Summary(0), page(0, 0), page(1, 0), page(1, 1)];

    /// The key of a value, or the URL of a page.
    pub(super) fn name(self) -> String {
        match self {
            Self::Row(number) => format!("row:{number}"),
            Self::Summary(number) => format!("summary:{number}"),
            Self::Page { path, .. } => format!("http://{HOST}/{path}"),
        }
    }

    /// What an invalidation of the item names.
    pub(super) fn resource(self) -> Digest {
        let Self::Page { path, .. } = self else { return Name::of_value(&self.name()).resource() };
        let mut name = Name::default();
        name.push(b'h', HOST.as_bytes());
        name.push(b'p', format!("/{path}").as_bytes());
        name.end_resource();
        name.resource()
    }

    /// Where the store has a value. A page's place depends on its `Vary`.
    pub(super) fn variant(self, namespace: &Namespace) -> Digest {
        Name::of_value(&self.name()).target(namespace).key.variant
    }

    pub(super) fn is_page(self) -> bool {
        matches!(self, Self::Page { .. })
    }

    pub(super) fn tag(self) -> Option<&'static str> {
        match self {
            Self::Row(0 | 1) => Some("rows"),
            Self::Page { path: 0, .. } => Some("pages"),
            _ => None,
        }
    }

    /// What the item's compute reads from the cache.
    pub(super) fn inputs(self) -> &'static [Self] {
        match self {
            Self::Summary(0) => &[Self::Row(0), Self::Row(1)],
            Self::Summary(1) => &[Self::Summary(0), Self::Row(2)],
            Self::Summary(_) => &[Self::Row(0), Self::Summary(0)],
            Self::Page { path: 1, .. } => &[Self::Summary(0)],
            _ => &[],
        }
    }

    pub(super) fn has_resource_of(self, other: Self) -> bool {
        match (self, other) {
            (Self::Page { path, .. }, Self::Page { path: other, .. }) => path == other,
            _ => self == other,
        }
    }
}

impl Scope {
    pub(super) fn covers(self, item: Item) -> bool {
        match self {
            Self::Resource(written) => written.has_resource_of(item),
            Self::Tag(tag) => item.tag() == Some(tag),
            Self::All => true,
        }
    }

    /// Whether it covers the item, or anything that the item is built from.
    pub(super) fn reaches(self, item: Item) -> bool {
        self.covers(item) || item.inputs().iter().any(|input| self.reaches(*input))
    }
}
