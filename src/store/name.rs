//! What a caller asks for.

use std::sync::Arc;

use smallvec::SmallVec;

use super::entry::{Dependency, Head, Validity};
use super::invalidation::Invalidation;
use super::keys::{Digest, Key, Namespace};

/// Labelled parts: those of the resource, then of the family, then of the variant. A near hit
/// needs only these bytes, so it pays for no digest. They may hold credentials, hence no `Debug`.
///
/// The *base* is the name where a caller looks first. It is the family with those parts of the
/// variant that the caller knows before it has seen an entry.
#[derive(Clone)]
pub(crate) struct Name {
    /// The first `len` bytes count. Copying into a buffer is much quicker than extending a `SmallVec`.
    buffer: SmallVec<[u8; INLINE]>,
    len: usize,
    resource_len: usize,
    family_len: usize,
    base_len: usize,
    /// The resource of a URL's normal spelling, if the URL is spelt in another way.
    pub canonical: Option<Digest>,
}

/// The bytes in front of each part of a name: its label and its length.
const PART_HEADER: usize = 6;

/// Most names fit into this many bytes, and need no allocation.
const INLINE: usize = 96;

/// A longer name gets this much at once, which is enough for a browser's headers.
const FIRST_ALLOCATION: usize = 512;

impl Default for Name {
    fn default() -> Self {
        let buffer = SmallVec::from_buf([0; INLINE]);
        Self { buffer, len: 0, resource_len: 0, family_len: 0, base_len: 0, canonical: None }
    }
}

impl Name {
    /// The name of a key of `get_or_compute`.
    pub(crate) fn of_value(key: &str) -> Self {
        let mut name = Self::default();
        name.push(b'k', key.as_bytes());
        name.end_resource();
        name
    }

    /// The label and the length keep any two lists of parts apart.
    pub(crate) fn push(&mut self, label: u8, part: &[u8]) {
        self.add_part(label, part.len()).copy_from_slice(part);
    }

    pub(crate) fn push_lowercase(&mut self, label: u8, part: &[u8]) {
        for (place, byte) in self.add_part(label, part.len()).iter_mut().zip(part) {
            *place = byte.to_ascii_lowercase();
        }
    }

    /// Returns the room for the part's bytes.
    #[inline]
    pub(crate) fn add_part(&mut self, label: u8, len: usize) -> &mut [u8] {
        let start = self.len;
        self.len += PART_HEADER + len;
        if self.len > self.buffer.len() {
            // glibc has no quick path for a zeroed allocation.
            let size = self.len.max(FIRST_ALLOCATION).next_power_of_two();
            let mut larger = Vec::with_capacity(size);
            larger.extend_from_slice(&self.buffer[..start]);
            larger.resize(size, 0);
            self.buffer = SmallVec::from_vec(larger);
        }
        let (header, room) = self.buffer[start..self.len].split_at_mut(PART_HEADER);
        let [a, b, c, d, e, ..] = (len as u64).to_le_bytes();
        header.copy_from_slice(&[label, a, b, c, d, e]);
        room
    }

    pub(crate) fn end_resource(&mut self) {
        self.resource_len = self.len;
        self.end_family();
    }

    pub(crate) fn end_family(&mut self) {
        self.family_len = self.len;
        self.end_base();
    }

    pub(crate) fn end_base(&mut self) {
        self.base_len = self.len;
    }

    pub(crate) fn back_to_base(&mut self) {
        self.len = self.base_len;
    }

    /// Moves the base into another family of the same resource.
    pub(crate) fn add_to_family(&mut self, label: u8, part: &[u8]) {
        self.back_to_base();
        self.push(label, part);
        let added = self.len - self.base_len;
        self.buffer[self.family_len..self.len].rotate_right(added);
        self.family_len += added;
        self.end_base();
    }

    #[inline]
    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.buffer[..self.len]
    }

    pub(crate) fn resource(&self) -> Digest {
        Digest::of(&self.buffer[..self.resource_len])
    }

    pub(crate) fn target(&self, namespace: &Namespace) -> Arc<Target> {
        let resource = self.resource();
        let is_plain = self.family_len == self.resource_len && namespace.version().is_none();
        let family = if is_plain {
            resource
        } else {
            namespace.digest_of_entry(&self.buffer[..self.family_len])
        };
        let variant = if self.len == self.family_len {
            family
        } else {
            namespace.digest_of_entry(self.as_bytes())
        };
        let key = Key { namespace: namespace.clone(), resource, family, variant };
        let resources = [resource].into_iter().chain(self.canonical).collect();
        Arc::new(Target { name: self.as_bytes().into(), base_len: self.base_len, key, resources })
    }
}

/// A name together with its place in the store.
pub(crate) struct Target {
    pub name: Arc<[u8]>,
    base_len: usize,
    pub key: Key,
    /// The resources whose invalidation covers the entry: its own, then the canonical one if any.
    resources: SmallVec<[Digest; 2]>,
}

impl Target {
    /// The key that [`Name::of_value`] was given.
    pub(crate) fn value_key(&self) -> &str {
        self.texts(b'k').next().unwrap_or_default()
    }

    /// The parts of the name that have this label.
    pub(crate) fn texts(&self, wanted: u8) -> impl Iterator<Item = &str> {
        let mut rest = &self.name[..];
        let parts = std::iter::from_fn(move || {
            let (&[label, a, b, c, d, e], after_header) = rest.split_first_chunk()?;
            let len = u64::from_le_bytes([a, b, c, d, e, 0, 0, 0]) as usize;
            let part;
            (part, rest) = after_header.split_at_checked(len)?;
            Some((label, part))
        });
        parts
            .filter(move |(label, _)| *label == wanted)
            .filter_map(|(_, part)| str::from_utf8(part).ok())
    }

    pub(crate) fn is_base(&self) -> bool {
        self.name.len() == self.base_len
    }

    /// Where a caller looks first, before it knows all that selects a variant.
    pub(crate) fn base(self: &Arc<Self>) -> Arc<Self> {
        if self.is_base() {
            return self.clone();
        }
        let name = &self.name[..self.base_len];
        Arc::new(Self {
            name: name.into(),
            base_len: self.base_len,
            key: self.key.sibling(self.key.namespace.digest_of_entry(name)),
            resources: self.resources.clone(),
        })
    }

    /// What the invalidations that `has_happened` mean for an entry of this target. Without the
    /// entry's head, its tags and dependencies are left out.
    #[inline]
    pub(crate) fn validity(
        &self,
        head: Option<&Head>,
        has_happened: impl Fn(Invalidation) -> bool,
    ) -> Validity {
        let dependencies = head.map_or(&[][..], |head| &head.dependencies);
        let tags = head.map_or(&[][..], |head| &head.tags);
        let any_resource = |kind: fn(Digest) -> Invalidation| {
            self.resources.iter().any(|resource| has_happened(kind(*resource)))
                || dependencies.iter().any(|read| has_happened(kind(read.resource)))
        };
        let any_tag =
            |kind: fn(Digest) -> Invalidation| tags.iter().any(|tag| has_happened(kind(*tag)));
        if any_resource(Invalidation::Resource)
            || any_tag(Invalidation::Tag)
            || has_happened(Invalidation::Clear)
        {
            Validity::Invalidated
        } else if any_resource(Invalidation::MarkStale) || any_tag(Invalidation::MarkTagStale) {
            Validity::MarkedStale
        } else {
            Validity::Current
        }
    }

    /// The resources whose epochs an entry depends on beside its own: that of its canonical URL, and
    /// those that it was built from.
    pub(crate) fn dependencies(&self, head: &Head) -> impl Iterator<Item = Dependency> {
        let canonical = self.resources.get(1).zip(head.canonical_epoch());
        let canonical =
            canonical.map(|(resource, epoch)| Dependency { resource: *resource, epoch });
        canonical.into_iter().chain(head.dependencies.iter().copied())
    }

    /// The digest of everything whose invalidation would cover an entry.
    pub(crate) fn covered_by(&self, head: &Head) -> Vec<Digest> {
        let mut all = vec![Invalidation::Clear.digest()];
        all.extend(&self.resources);
        all.extend(&head.tags);
        all.extend(head.dependencies.iter().map(|read| read.resource));
        all
    }

    /// Another variant of the same resource, known only by its digest.
    pub(crate) fn sibling(&self, variant: Digest) -> Arc<Self> {
        let name = variant.0.into();
        let resources = self.resources.clone();
        Arc::new(Self { name, base_len: 0, key: self.key.sibling(variant), resources })
    }

    pub(crate) fn canonical(&self) -> Option<Key> {
        Some(Key::plain(self.key.namespace.clone(), *self.resources.get(1)?))
    }
}
