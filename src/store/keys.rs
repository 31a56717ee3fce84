//! The names of records and channels. Users' text appears in them only as a digest.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use sha2::{Digest as _, Sha256};

use super::token::{PROCESS_ID, Token};
use crate::error::Error;

/// The format's version is in every name, so that two versions can share a Redis.
const PREFIX: &str = "stampede:1";

/// Written and deleted at once, to learn whether Redis takes writes.
pub(super) const PROBE: &str = "stampede:1:probe";

pub(super) fn process_name() -> String {
    format!("{} pid {}", gethostname::gethostname().to_string_lossy(), std::process::id())
}

/// The first 160 bits of a SHA-256.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Digest(pub [u8; Digest::LEN]);

impl Digest {
    pub(crate) const LEN: usize = 20;

    pub(crate) fn of(bytes: impl AsRef<[u8]>) -> Self {
        let hash = Sha256::digest(bytes);
        Self(std::array::from_fn(|index| hash[index]))
    }

    pub(super) fn from_hex(hex: &str) -> Option<Self> {
        let byte = |index: usize| u8::from_str_radix(hex.get(2 * index..2 * index + 2)?, 16).ok();
        let bytes: Option<Vec<_>> = (0..Self::LEN).map(byte).collect();
        Some(Self(bytes?.try_into().ok()?))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digit = |nibble: u8| b"0123456789abcdef"[usize::from(nibble)];
        let hex = self.0.map(|byte| [digit(byte >> 4), digit(byte & 15)]);
        f.write_str(str::from_utf8(hex.as_flattened()).map_err(|_| fmt::Error)?)
    }
}

/// One cache's part of a store. All versions share that part, and so are equal.
#[derive(Clone, Debug)]
pub(crate) struct Namespace(Arc<Names>);

#[derive(Debug)]
struct Names {
    name: String,
    version: Option<String>,
}

impl PartialEq for Namespace {
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}

impl Eq for Namespace {}

impl Hash for Namespace {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.as_str().hash(state);
    }
}

impl Namespace {
    pub(crate) fn new(name: &str) -> Result<Self, Error> {
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.:/".contains(&byte);
        if (1..=64).contains(&name.len()) && name.bytes().all(allowed) {
            return Ok(Self(Arc::new(Names { name: name.to_owned(), version: None })));
        }
        let reason = format!("{name:?} must be 1 to 64 ASCII letters, digits or any of `-_.:/`");
        Err(Error::invalid("namespace", reason))
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0.name
    }

    pub(crate) fn with_version(&self, version: Option<&str>) -> Self {
        Self(Arc::new(Names { name: self.0.name.clone(), version: version.map(str::to_owned) }))
    }

    pub(crate) fn version(&self) -> Option<&str> {
        self.0.version.as_deref()
    }

    /// The digest of a family or a variant. The version is in these and in no other name, so all
    /// versions share each resource's epoch.
    pub(super) fn digest_of_entry(&self, name: &[u8]) -> Digest {
        match self.version() {
            // No name starts with a zero, and no version has one.
            Some(version) => Digest::of([b"\0", version.as_bytes(), b"\0", name].concat()),
            None => Digest::of(name),
        }
    }

    /// A pattern for the records of all resources, in every namespace.
    pub(super) fn any_record() -> String {
        format!("{PREFIX}:*:{{*}}:*")
    }

    /// The namespace in the name of a resource's record.
    pub(super) fn of_record(name: &[u8]) -> Option<Self> {
        let rest = str::from_utf8(name).ok()?.strip_prefix(PREFIX)?.strip_prefix(':')?;
        Self::new(rest.split_once(":{")?.0).ok()
    }

    /// The channel that carries invalidations, with their counts.
    pub(crate) fn announcements(&self) -> String {
        format!("{PREFIX}:{}:invalidated:counted", self.0.name)
    }

    /// The channel that carries each invalidation alone, where its script cannot reach a counter.
    pub(crate) fn channel(&self) -> String {
        format!("{PREFIX}:{}:invalidated", self.0.name)
    }

    /// The channel that tells of every lease that is released, by the digest of its variant.
    pub(crate) fn releases(&self) -> String {
        format!("{PREFIX}:{}:leases", self.0.name)
    }

    /// A new channel for one cache. Nothing is sent on it, but its name says which process has which id.
    pub(crate) fn presence_channel(&self) -> String {
        let start = self.presence_prefix(&format!("{:08x}", *PROCESS_ID));
        let token = Token::new();
        format!("{start}{token}:{}", process_name())
    }

    pub(super) fn presence_prefix(&self, process_id: &str) -> String {
        format!("{PREFIX}:{}:heartbeat:{process_id}:", self.0.name)
    }

    pub(crate) fn generation(&self) -> String {
        format!("{PREFIX}:{}:generation", self.0.name)
    }

    pub(crate) fn counter(&self) -> String {
        format!("{PREFIX}:{}:invalidations", self.0.name)
    }

    /// The lost invalidations that have been sent again.
    pub(crate) fn replays(&self) -> String {
        format!("{PREFIX}:{}:replayed", self.0.name)
    }

    /// Like [`replays`](Self::replays), in the hash slot of `record`.
    pub(crate) fn replays_beside(&self, record: &str) -> String {
        let hash_tag = record.split(['{', '}']).nth(1).unwrap_or(record);
        format!("{}:{{{hash_tag}}}", self.replays())
    }

    /// When things were last written, for `replica_lag`.
    pub(crate) fn writes(&self) -> String {
        format!("{PREFIX}:{}:written", self.0.name)
    }

    /// The servers' run ids, and when they changed.
    pub(crate) fn runs(&self) -> String {
        format!("{PREFIX}:{}:runs", self.0.name)
    }

    pub(crate) fn tags(&self) -> String {
        format!("{PREFIX}:{}:tags", self.0.name)
    }

    /// The shares of `max_recomputes`.
    pub(super) fn cap_shares(&self) -> String {
        format!("{PREFIX}:{{{}}}:cap", self.0.name)
    }

    /// The adaptive limit and its shares.
    pub(super) fn shares(&self) -> String {
        format!("{PREFIX}:{{{}}}:shares", self.0.name)
    }

    /// The state of the adaptive limit's rule.
    pub(super) fn rule(&self) -> String {
        format!("{PREFIX}:{{{}}}:rule", self.0.name)
    }

    /// The channel that tells of a process that is short of slots.
    pub(crate) fn shortages(&self) -> String {
        format!("{PREFIX}:{{{}}}:short", self.0.name)
    }
}

/// No name has this digest.
const VOIDED_FAMILY: Digest = Digest([0xff; Digest::LEN]);

/// Where one entry lives. All records of a resource share a Cluster slot.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Key {
    pub namespace: Namespace,
    /// A URL or a user's key: what one invalidation covers.
    pub resource: Digest,
    /// The entries that differ only by the headers that select a variant, and count together against `max_variants`.
    pub family: Digest,
    pub variant: Digest,
}

impl Key {
    /// The entry that a resource has when nothing else selects one.
    pub(crate) fn plain(namespace: Namespace, resource: Digest) -> Self {
        Self { namespace, resource, family: resource, variant: resource }
    }

    pub(crate) fn sibling(&self, variant: Digest) -> Self {
        Self { variant, ..self.clone() }
    }

    pub(crate) fn epoch(&self) -> String {
        format!("{PREFIX}:{}:{{{}}}:epoch", self.namespace.0.name, self.resource)
    }

    /// Where a voided value is kept. It is read like an entry, but no request leads to it.
    pub(crate) fn voided(&self, variant: Digest) -> Self {
        Self { family: VOIDED_FAMILY, variant, ..self.clone() }
    }

    pub(crate) fn entry(&self) -> String {
        let kind = if self.family == VOIDED_FAMILY { "voided" } else { "entry" };
        self.record(kind, self.variant)
    }

    /// The lease, and the channel that tells of its release.
    pub(crate) fn lease(&self) -> String {
        self.record("lease", self.variant)
    }

    pub(crate) fn outcome(&self) -> String {
        self.record("outcome", self.variant)
    }

    /// Where a large entry is put together.
    pub(crate) fn upload(&self, token: Token) -> String {
        format!("{PREFIX}:{}:{{{}}}:upload:{token}", self.namespace.0.name, self.resource)
    }

    pub(crate) fn variants(&self) -> String {
        self.record("variants", self.family)
    }

    /// What the names of all records of the resource start with.
    pub(super) fn prefix(&self) -> String {
        format!("{PREFIX}:{}:{{{}}}:", self.namespace.0.name, self.resource)
    }

    /// The variant whose entry or lease has this name.
    pub(super) fn variant_of(&self, name: &str) -> Option<Digest> {
        let (kind, hex) = name.strip_prefix(&self.prefix())?.split_once(':')?;
        Digest::from_hex(hex).filter(|_| kind == "entry" || kind == "lease")
    }

    fn record(&self, kind: &str, which: Digest) -> String {
        format!("{PREFIX}:{}:{{{}}}:{kind}:{which}", self.namespace.0.name, self.resource)
    }
}

/// The channel that tells of a lock's release.
pub(crate) fn lock_channel(key: &str) -> String {
    format!("{PREFIX}:unlocked:{}", Digest::of(key))
}
