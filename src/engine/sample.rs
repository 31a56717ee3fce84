//! An answer in the form in which a check compares it.

use bytes::Bytes;

use crate::coherence::EntryCopy;

#[derive(Clone)]
pub(crate) enum Sample {
    /// An entry, or what would have become one.
    Storable { meta: Bytes, body: Bytes },
    /// An answer that cannot be stored, of which only the status is known. A key that a batch leaves
    /// out has the status 404.
    Unstorable { status: u16 },
}

/// Names the parts in which two samples differ, and quotes no content. Returns `None` if it cannot tell.
pub(crate) type Compare = fn(&Sample, &Sample) -> Option<Vec<String>>;

impl Sample {
    pub(super) fn of_copy(copy: &EntryCopy) -> Self {
        Self::Storable { meta: copy.head().meta.clone(), body: copy.content.entry.body.clone() }
    }

    pub(super) fn len(&self) -> usize {
        match self {
            Self::Storable { meta, body } => meta.len() + body.len(),
            Self::Unstorable { .. } => 0,
        }
    }
}
