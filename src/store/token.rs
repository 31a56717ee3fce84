//! The token that says who holds a lease, a lock or a share.

use std::fmt;
use std::sync::LazyLock;

use bytes::Bytes;

pub(super) static PROCESS_ID: LazyLock<u32> = LazyLock::new(|| uuid::Uuid::new_v4().as_fields().0);

/// Names one acquisition of a lease or a lock, or a process that has a share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Token(uuid::Uuid);

impl Token {
    pub(crate) fn new() -> Self {
        Self(uuid::Uuid::new_v4())
    }

    /// A token whose last digits are the same throughout this process, so that an operator can find
    /// the holder of a lease.
    pub(crate) fn of_this_process() -> Self {
        let mut bytes = uuid::Uuid::new_v4().into_bytes();
        bytes[12..].copy_from_slice(&PROCESS_ID.to_be_bytes());
        Self(uuid::Uuid::from_bytes(bytes))
    }

    /// What a cache's lease holds: with the epoch in it, an invalidation voids it unseen.
    pub(crate) fn with_epoch(&self, epoch: &[u8]) -> Bytes {
        [self.to_string().as_bytes(), b" ", epoch].concat().into()
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
