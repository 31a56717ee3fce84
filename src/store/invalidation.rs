//! Invalidations, their messages, and the counts that show whether a process has heard them all.

use std::ops::RangeInclusive;
use std::time::Duration;

use bytes::Bytes;

use super::keys::{Digest, Key, Namespace};

/// A counter starts at a random multiple of this, so the upper bits of a count tell one counter
/// from the next.
const COUNTER_SPAN: u64 = 1 << 32;

/// A letter and a digest.
const MESSAGE_LEN: usize = 1 + Digest::LEN;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Invalidation {
    Resource(Digest),
    MarkStale(Digest),
    Tag(Digest),
    MarkTagStale(Digest),
    /// Everything in the namespace.
    Clear,
    /// A fill has removed this variant's entry. That changes nothing more in the store, and tells
    /// a process of 28a3719 that the entry was not merely evicted.
    Removed(Digest),
}

impl Invalidation {
    pub(crate) fn digest(self) -> Digest {
        match self {
            Self::Resource(digest)
            | Self::MarkStale(digest)
            | Self::Tag(digest)
            | Self::MarkTagStale(digest)
            | Self::Removed(digest) => digest,
            Self::Clear => Digest([0; Digest::LEN]),
        }
    }

    /// Whether the user's data has changed.
    pub(crate) fn is_write(self) -> bool {
        !matches!(self, Self::Removed(_))
    }

    pub(crate) fn is_of_tag(self) -> bool {
        matches!(self, Self::Tag(_) | Self::MarkTagStale(_))
    }

    /// The record that the invalidation writes to, and so the shard that takes it.
    pub(crate) fn record(self, namespace: &Namespace) -> String {
        match self {
            Self::Resource(resource) | Self::MarkStale(resource) => {
                Key::plain(namespace.clone(), resource).epoch()
            }
            // It writes nothing, so this only picks a shard.
            Self::Removed(variant) => Key::plain(namespace.clone(), variant).epoch(),
            Self::Tag(_) | Self::MarkTagStale(_) => namespace.tags(),
            Self::Clear => namespace.generation(),
        }
    }

    pub(crate) fn message(self) -> Bytes {
        let kind = match self {
            Self::Resource(_) => b'r',
            Self::MarkStale(_) => b's',
            Self::Tag(_) => b't',
            Self::MarkTagStale(_) => b'g',
            Self::Clear => b'c',
            Self::Removed(_) => b'x',
        };
        std::iter::once(kind).chain(self.digest().0).collect()
    }

    pub(crate) fn from_message(message: &[u8]) -> Option<Self> {
        let (kind, digest) = message.split_first()?;
        let digest = Digest(digest.try_into().ok()?);
        match kind {
            b'r' => Some(Self::Resource(digest)),
            b's' => Some(Self::MarkStale(digest)),
            b't' => Some(Self::Tag(digest)),
            b'g' => Some(Self::MarkTagStale(digest)),
            b'c' => Some(Self::Clear),
            b'x' => Some(Self::Removed(digest)),
            _ => None,
        }
    }
}

/// An invalidation on its way to the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Outgoing {
    pub what: Invalidation,
    /// Set if the store once counted it, and has lost it since. Every process that heard it sends it
    /// again, and the store takes it only from the first.
    pub lost_as: Option<Count>,
}

impl From<Invalidation> for Outgoing {
    fn from(what: Invalidation) -> Self {
        Self { what, lost_as: None }
    }
}

/// A value of one of a namespace's counters of invalidations. A single server has one counter, and
/// a cluster several.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Count(pub u64);

/// Tells a counter from the others, and from an earlier one under the same key.
pub(crate) type CounterId = u64;

impl Count {
    /// Where the counter with this id starts. Lua's numbers are exact for ids below 2²¹.
    pub(crate) fn first(id: CounterId) -> Self {
        Self(id * COUNTER_SPAN)
    }

    /// Returns `None` for a number that no counter has.
    pub(crate) fn checked(number: u64) -> Option<Self> {
        (COUNTER_SPAN..1 << 53).contains(&number).then_some(Self(number))
    }

    pub(crate) fn counter(self) -> CounterId {
        self.0 / COUNTER_SPAN
    }
}

/// The invalidations of one call, as one message: a count, a space, and then each of them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Announcement {
    /// The count after the last of them. `None` if no process has started the counter.
    pub count: Option<Count>,
    pub all: Vec<Invalidation>,
}

impl Announcement {
    pub(crate) fn message(&self) -> Bytes {
        let mut message = format!("{} ", self.count.map_or(0, |count| count.0)).into_bytes();
        message.extend(self.all.iter().flat_map(|what| what.message()));
        message.into()
    }

    pub(crate) fn from_message(message: &[u8]) -> Option<Self> {
        let (number, rest) = message.split_at(message.iter().position(|byte| *byte == b' ')?);
        let count = Count::checked(str::from_utf8(number).ok()?.parse().ok()?);
        let all = rest[1..].chunks(MESSAGE_LEN).map(Invalidation::from_message);
        Some(Self { count, all: all.collect::<Option<_>>()? })
    }

    /// The numbers that the store has given these invalidations.
    pub(crate) fn numbers(&self) -> Option<RangeInclusive<u64>> {
        let Count(last) = self.count?;
        Some((last + 1).saturating_sub(self.all.len() as u64)..=last)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Heartbeat {
    pub namespace: Namespace,
    /// The id of a counter that has to be started.
    pub new_counter: CounterId,
    /// How long a new counter lasts.
    pub keep: Duration,
    /// Whether an existing counter must last for `keep` too.
    pub extend: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_announcement_round_trips_and_junk_is_none() {
        let all = vec![Invalidation::Tag(Digest([b' '; Digest::LEN])), Invalidation::Clear];
        let sent = Announcement { count: Some(Count(COUNTER_SPAN + 9)), all };
        let message = sent.message();
        assert_eq!(Announcement::from_message(&message).as_ref(), Some(&sent));
        assert_eq!(sent.numbers(), Some(COUNTER_SPAN + 8..=COUNTER_SPAN + 9));
        for junk in [&b""[..], b"7", b"x r", &message[..message.len() - 1]] {
            assert_eq!(Announcement::from_message(junk), None);
        }
    }
}
