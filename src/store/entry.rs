//! Format 1 of a stored entry. `docs/internals.md` lays it out.

use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};

use super::keys::Digest;
use super::notes::{Notes, Tag};
use crate::policy::{Lifetime, millis};

const MAGIC: &[u8; 4] = b"STP\x01";
/// The magic of an entry with dependencies.
const DEPENDENT_MAGIC: &[u8; 4] = b"STP\x02";

/// An entry that names no generation has a random UUID, of version 4. One of version 8 starts with the
/// id of the generation, and has flags beside its version.
const VERSION_BYTE: usize = 6;
const VERSION_8: u8 = 0x80;
const IS_PROVISIONAL: u8 = 1;
const HAS_ERROR_WINDOW: u8 = 2;
/// Without this flag, the byte after the version is random.
const HAS_MORE_FLAGS: u8 = 4;

const MORE_FLAGS_BYTE: usize = 7;
const IS_IN_DOUBT: u8 = 1;
const MUST_REVALIDATE: u8 = 2;
const TRACKS_DEPENDENCIES: u8 = 4;

const EPOCH_TAG: &[u8; 8] = b"STPepoch";

/// What an entry holds of the generation's record that it relies on.
pub(crate) type GenerationId = [u8; 6];

/// An entry's first bytes, the magic and a UUID, tell it from every other fill.
pub(crate) const ID_LEN: usize = 20;

/// The state of a namespace's tag record when a compute began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct TagPosition {
    /// Random, and new whenever the record is created, so that its loss shows.
    pub record: u64,
    pub sequence: u64,
}

impl TagPosition {
    /// Of two records one has been lost, so the result is then a position in none.
    pub(crate) fn earlier(self, other: Self) -> Self {
        if self.record != other.record {
            return Self::default();
        }
        Self { record: self.record, sequence: self.sequence.min(other.sequence) }
    }
}

/// All that an entry holds but its body.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Head {
    /// The resource's epoch when the compute began: `id:revision`.
    pub epoch: Bytes,
    pub lifetime: Lifetime,
    /// Zero unless the entry is to be refreshed early.
    pub compute_time: Duration,
    pub tag_position: TagPosition,
    pub tags: Vec<Digest>,
    pub notes: Notes,
    /// The keys and URLs that the entry was built from.
    pub dependencies: Vec<Dependency>,
    /// The record of the generation when the compute began, if the compute could read it.
    pub generation: Option<GenerationId>,
    /// The entry may hold data from before an invalidation. So once it is no longer fresh, nothing
    /// that is built from it is fresh either.
    pub is_provisional: bool,
    /// An invalidation of the entry may go unnoticed, and its lifetime was cut for that.
    pub is_in_doubt: bool,
    /// Whether `dependencies` were looked for.
    pub tracks_dependencies: bool,
    /// Tells the reader what the body is: a response's head, or a value's encoding.
    pub meta: Bytes,
}

/// A resource that an entry was built from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Dependency {
    pub resource: Digest,
    /// The [`epoch_tag`] of the resource's epoch when it was read.
    pub epoch: Digest,
}

impl Dependency {
    /// What it means for the entry that the resource is now at this epoch.
    pub(crate) fn validity(&self, epoch: &[u8]) -> Validity {
        let current = epoch_tag(epoch);
        if epoch.is_empty() || self.epoch.0[..16] != current.0[..16] {
            Validity::Invalidated
        } else if self.epoch != current {
            Validity::MarkedStale
        } else {
            Validity::Current
        }
    }
}

/// An entry, whose parts all share one buffer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    pub head: Head,
    pub body: Bytes,
    pub encoded: Bytes,
}

/// What the invalidations since an entry's compute began mean for the entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Validity {
    Current,
    MarkedStale,
    Invalidated,
}

impl Entry {
    pub(crate) fn new(mut head: Head, body: &[Bytes]) -> Self {
        let Lifetime { fresh, servable, on_error, kept, .. } = head.lifetime;
        let body_len: usize = body.iter().map(Bytes::len).sum();
        let tags = head.encode_tags();
        let len = ID_LEN + 11 * 8 + head.epoch.len() + tags.len() + head.meta.len() + body_len;

        let mut out = Vec::with_capacity(len);
        out.put_slice(if head.dependencies.is_empty() { MAGIC } else { DEPENDENT_MAGIC });
        out.put_slice(&head.new_uuid());
        for time in [fresh, servable, on_error, kept, head.compute_time] {
            out.put_u64(millis(time));
        }
        out.put_u64(head.tag_position.record);
        out.put_u64(head.tag_position.sequence);
        put_field(&mut out, &head.epoch);
        put_field(&mut out, &tags);
        put_field(&mut out, &head.meta);
        let meta = out.len() - head.meta.len()..out.len();
        out.put_u64(body_len as u64);
        for chunk in body {
            out.put_slice(chunk);
        }

        let encoded = Bytes::from(out);
        head.meta = encoded.slice(meta);
        Self { head, body: encoded.slice(encoded.len() - body_len..), encoded }
    }

    pub(crate) fn decode(encoded: Bytes) -> Option<Self> {
        if encoded.len() < ID_LEN || !has_magic(&encoded) {
            return None;
        }
        let input = &mut encoded.slice(ID_LEN..);
        let mut head = Head::default();
        let mut time = || input.try_get_u64().ok().map(Duration::from_millis);
        head.lifetime.fresh = time()?;
        head.lifetime.servable = time()?;
        head.lifetime.on_error = time()?;
        head.lifetime.kept = time()?;
        head.compute_time = time()?;
        head.tag_position.record = input.try_get_u64().ok()?;
        head.tag_position.sequence = input.try_get_u64().ok()?;
        head.epoch = take_field(input)?;
        head.decode_tags(take_field(input)?, encoded.starts_with(DEPENDENT_MAGIC))?;
        head.decode_uuid(&encoded[MAGIC.len()..ID_LEN]);
        head.meta = take_field(input)?;
        let body = take_field(input)?;
        input.is_empty().then_some(Self { head, body, encoded })
    }

    /// Whether `start` is the start of an entry that goes on.
    pub(crate) fn may_be_longer(start: &[u8]) -> bool {
        has_magic(start) && Self::encoded_len(start).is_none_or(|len| len > start.len())
    }

    /// The length of the whole entry, if `start` reaches as far as the length of its body.
    pub(crate) fn encoded_len(start: &[u8]) -> Option<usize> {
        // After the numbers come the epoch, the tags, the meta and the body, each with its length.
        (0..4).try_fold(ID_LEN + 7 * 8, |offset: usize, _| {
            let len = start.get(offset..)?.try_get_u64().ok()?;
            (offset + 8).checked_add(len.try_into().ok()?)
        })
    }

    pub(crate) fn id(&self) -> Bytes {
        id_of(&self.encoded)
    }

    /// A number in [0, 1) that is random for each fill, and the same in every process.
    pub(crate) fn random(&self) -> f64 {
        let bytes = [self.encoded[ID_LEN - 2], self.encoded[ID_LEN - 1]];
        f64::from(u16::from_be_bytes(bytes)) / 65536.0
    }

    /// Whether `stored` begins with this entry's id.
    pub(crate) fn has_id(&self, stored: &[u8]) -> bool {
        stored.get(..ID_LEN) == self.encoded.get(..ID_LEN)
    }
}

impl Head {
    pub(crate) fn validity(&self, epoch: &[u8]) -> Validity {
        epoch_validity(&self.epoch, epoch)
    }

    /// The epoch of the canonical resource, as an [`epoch_tag`], if the entry has one.
    pub(crate) fn canonical_epoch(&self) -> Option<Digest> {
        self.tags.iter().copied().find(is_epoch_tag)
    }

    /// The tags that users can invalidate, with their names as far as those are known.
    pub(crate) fn named_tags(&self) -> Vec<Tag> {
        let mut tags = self.notes.name_tags(&self.tags);
        tags.retain(|tag| !is_epoch_tag(&tag.digest));
        tags
    }

    fn new_uuid(&self) -> [u8; 16] {
        let mut uuid = uuid::Uuid::new_v4().into_bytes();
        let Some(generation) = self.generation else { return uuid };
        uuid[..VERSION_BYTE].copy_from_slice(&generation);
        let flag = |flag: u8, is_set: bool| if is_set { flag } else { 0 };
        uuid[VERSION_BYTE] = VERSION_8
            | flag(IS_PROVISIONAL, self.is_provisional)
            | flag(HAS_ERROR_WINDOW, self.lifetime.has_error_window)
            | HAS_MORE_FLAGS;
        uuid[MORE_FLAGS_BYTE] = flag(IS_IN_DOUBT, self.is_in_doubt)
            | flag(MUST_REVALIDATE, self.lifetime.must_revalidate)
            | flag(TRACKS_DEPENDENCIES, self.tracks_dependencies);
        uuid
    }

    fn decode_uuid(&mut self, uuid: &[u8]) {
        let flags = uuid[VERSION_BYTE];
        if flags & 0xf0 != VERSION_8 {
            self.lifetime.has_error_window = self.lifetime.on_error > self.lifetime.servable;
            return;
        }
        self.generation = uuid.first_chunk().copied();
        self.is_provisional = flags & IS_PROVISIONAL != 0;
        self.lifetime.has_error_window = flags & HAS_ERROR_WINDOW != 0;
        if flags & HAS_MORE_FLAGS != 0 {
            let more = uuid[MORE_FLAGS_BYTE];
            self.is_in_doubt = more & IS_IN_DOUBT != 0;
            self.lifetime.must_revalidate = more & MUST_REVALIDATE != 0;
            self.tracks_dependencies = more & TRACKS_DEPENDENCIES != 0;
        }
    }

    /// Dependencies go before the tags: their number, and then two digests for each.
    fn encode_tags(&self) -> Vec<u8> {
        let mut out = Vec::new();
        if !self.dependencies.is_empty() {
            out.put_u32(self.dependencies.len() as u32);
        }
        for dependency in &self.dependencies {
            out.put_slice(&dependency.resource.0);
            out.put_slice(&dependency.epoch.0);
        }
        out.extend(self.tags.iter().flat_map(|tag| tag.0));
        out.extend(self.notes.pieces().flat_map(|piece| piece.0));
        out
    }

    fn decode_tags(&mut self, mut field: Bytes, has_dependencies: bool) -> Option<()> {
        let dependencies = if has_dependencies { field.try_get_u32().ok()? } else { 0 };
        let (digests, []) = field.as_chunks() else { return None };
        let (pairs, tags) = digests.split_at_checked((dependencies as usize).checked_mul(2)?)?;
        let dependency = |[resource, epoch]: &[_; 2]| Dependency {
            resource: Digest(*resource),
            epoch: Digest(*epoch),
        };
        self.dependencies = pairs.as_chunks().0.iter().map(dependency).collect();
        self.tags = tags.iter().copied().map(Digest).collect();
        self.notes = Notes::extract(&mut self.tags);
        Some(())
    }
}

fn has_magic(start: &[u8]) -> bool {
    start.starts_with(MAGIC) || start.starts_with(DEPENDENT_MAGIC)
}

/// What it means for an entry or a lease of the epoch `held` that its resource is now at `current`.
pub(crate) fn epoch_validity(held: &[u8], current: &[u8]) -> Validity {
    match epoch_id(current) {
        Some(_) if held == current => Validity::Current,
        Some(current) if epoch_id(held) == Some(current) => Validity::MarkedStale,
        _ => Validity::Invalidated,
    }
}

fn epoch_id(epoch: &[u8]) -> Option<&[u8]> {
    epoch.iter().position(|byte| *byte == b':').map(|end| &epoch[..end])
}

/// Format 1 has no field for a second epoch, so an entry holds the epoch of its canonical resource
/// as a tag: 8 fixed bytes, 8 from the digest of the epoch's id, and 4 from the whole epoch's.
pub(crate) fn epoch_tag(epoch: &[u8]) -> Digest {
    let mut tag = Digest::of(epoch);
    tag.0[..8].copy_from_slice(EPOCH_TAG);
    tag.0[8..16].copy_from_slice(&Digest::of(epoch_id(epoch).unwrap_or_default()).0[..8]);
    tag
}

fn is_epoch_tag(tag: &Digest) -> bool {
    tag.0.starts_with(EPOCH_TAG)
}

/// The id of whatever lies under an entry's key, junk included.
pub(crate) fn id_of(stored: &Bytes) -> Bytes {
    Bytes::copy_from_slice(&stored[..stored.len().min(ID_LEN)])
}

fn put_field(out: &mut Vec<u8>, field: &[u8]) {
    out.put_u64(field.len() as u64);
    out.put_slice(field);
}

fn take_field(input: &mut Bytes) -> Option<Bytes> {
    let len = usize::try_from(input.try_get_u64().ok()?).ok()?;
    (len <= input.len()).then(|| input.split_to(len))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn random_bytes(rng: &mut fastrand::Rng, most: usize) -> Bytes {
        (0..rng.usize(..=most)).map(|_| rng.u8(..)).collect()
    }

    fn random_entry(rng: &mut fastrand::Rng) -> Entry {
        let tag = Tag::new("x".repeat(rng.usize(..40)));
        let notes = Notes::new(rng.bool().then_some("2026-12-30 é")).with_tags([&tag]);
        let mut time = || Duration::from_millis(rng.u64(..));
        let head = Head {
            notes,
            lifetime: Lifetime {
                fresh: time(),
                servable: time(),
                on_error: time(),
                kept: time(),
                has_error_window: true,
                must_revalidate: time() > time(),
                jitter: 0,
            },
            compute_time: time(),
            generation: Some([rng.u8(..); 6]),
            is_provisional: rng.bool(),
            is_in_doubt: rng.bool(),
            tracks_dependencies: rng.bool(),
            dependencies: (0..rng.u8(..3))
                .map(|key| Dependency { resource: Digest::of([key]), epoch: epoch_tag(&[key]) })
                .collect(),
            epoch: random_bytes(rng, 40),
            tag_position: TagPosition { record: rng.u64(..), sequence: rng.u64(..) },
            tags: (0..rng.u8(..4)).map(|tag| Digest::of([tag])).collect(),
            meta: random_bytes(rng, 60),
        };
        Entry::new(head, &[random_bytes(rng, 50), random_bytes(rng, 50)])
    }

    #[test]
    fn entries_round_trip_and_no_part_of_one_decodes() {
        for seed in 0..500 {
            let entry = random_entry(&mut fastrand::Rng::with_seed(seed));
            assert_eq!(Entry::decode(entry.encoded.clone()).as_ref(), Some(&entry), "seed {seed}");
            assert_eq!(Entry::encoded_len(&entry.encoded), Some(entry.encoded.len()));
            for len in 0..entry.encoded.len() {
                assert_eq!(Entry::decode(entry.encoded.slice(..len)), None, "seed {seed}");
            }
        }
    }

    #[test]
    fn damaged_entries_never_panic_or_outgrow_their_bytes() {
        for seed in 0..20_000 {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let mut bytes = random_entry(rng).encoded.to_vec();
            for _ in 0..rng.u8(1..6) {
                let at = rng.usize(..bytes.len());
                bytes[at] = rng.u8(..);
            }
            let size = bytes.len();
            if let Some(Entry { head, body, .. }) = Entry::decode(bytes.into()) {
                let held = head.tags.capacity() * Digest::LEN + head.meta.len() + body.len();
                assert!(held < size, "seed {seed}");
            }
        }
    }

    /// What a process that knows no notes stores on top of these entries. It takes their pieces for
    /// tags, adds its own tag, and sorts them all.
    fn built_without_notes(inputs: &[&[&str]], own_tag: &str) -> Head {
        let mut tags = std::collections::BTreeSet::from([Digest::of(own_tag)]);
        for names in inputs {
            let named: Vec<_> = names.iter().map(Tag::new).collect();
            tags.extend(named.iter().map(|tag| tag.digest));
            tags.extend(Notes::new(None).with_tags(&named).pieces());
        }
        let head = Head { tags: tags.into_iter().collect(), ..Head::default() };
        Entry::decode(Entry::new(head, &[]).encoded).unwrap().head
    }

    #[test]
    fn a_revalidation_by_a_process_without_notes_keeps_the_names() {
        let head = built_without_notes(&[&["product:1234567", "catégorie:7"]], "new");
        let mut described: Vec<_> = head.named_tags().iter().map(Tag::describe).collect();
        described.sort();
        let unnamed = format!("#{:.8}", Digest::of("new").to_string());
        assert_eq!(described, ["\"catégorie:7\"", "\"product:1234567\"", &unnamed]);
        assert_eq!(head.notes.version(), None);
    }

    #[test]
    fn the_mixed_notes_of_several_inputs_give_no_version_and_lose_no_tag() {
        for seed in 0..2000 {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let mut name = || -> String {
                (0..rng.usize(..30)).map(|_| ['a', 'b', ':', 'é'][rng.usize(..4)]).collect()
            };
            let names = [name(), name(), name(), name()];
            let [a, b, c, own] = names.each_ref().map(String::as_str);
            let head = built_without_notes(&[&[a, b], &[c]], own);
            let digests = std::collections::BTreeSet::from(names.each_ref().map(Digest::of));
            assert_eq!(head.tags, Vec::from_iter(digests), "seed {seed}");
            assert_eq!(head.named_tags().len(), head.tags.len(), "seed {seed}");
            assert_eq!(head.notes.version(), None, "seed {seed}");
        }
    }

    /// A process that knows no notes would take the entry for a tagged one, whose tag record nobody keeps.
    #[test]
    fn an_entry_without_version_or_tags_has_no_notes() {
        assert_eq!(Notes::new(None).with_headers(&[]).with_tags([]).pieces().count(), 0);
    }

    #[test]
    fn a_lost_epoch_invalidates_and_a_new_revision_marks_stale() {
        let entry = Head { epoch: "a-1:0".into(), ..Head::default() };
        assert_eq!(entry.validity(b"a-1:0"), Validity::Current);
        assert_eq!(entry.validity(b"a-1:1"), Validity::MarkedStale);
        assert_eq!(entry.validity(b"a-2:0"), Validity::Invalidated);
        assert_eq!(entry.validity(b""), Validity::Invalidated);
        assert_eq!(Head::default().validity(b""), Validity::Invalidated);
    }
}
