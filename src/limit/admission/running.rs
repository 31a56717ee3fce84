//! The requests that run, and how they count against one limit.

use std::sync::Arc;
use std::time::Duration;

use crate::limit::order::Kind;

pub(super) struct Running {
    pub lane: Arc<str>,
    pub kind: Kind,
    /// Otherwise it runs beyond the share, and its duration says nothing about the limit.
    pub has_own_slot: bool,
    pub granted: Duration,
    /// When it went to the origin, if it is there now.
    pub began: Option<Duration>,
    /// It no longer counts against the adaptive limit.
    pub is_written_off: bool,
}

/// A call in a spawned task cannot be seen to be nested, and its page would hold the slot that it
/// waits for. So a value may borrow the slot of a running page, one for each page.
#[derive(Default)]
pub(super) struct Count {
    all: usize,
    pages: usize,
    borrowers: usize,
}

impl Count {
    pub(super) fn slots(&self) -> usize {
        self.all - self.borrowers.min(self.pages)
    }

    pub(super) fn has_room(&self, slots: usize, may_borrow: bool) -> bool {
        self.slots() < slots || (may_borrow && self.borrowers < self.pages)
    }

    pub(super) fn add(&mut self, request: &Running) {
        self.all += 1;
        self.pages += usize::from(!request.kind.is_value());
        self.borrowers += usize::from(request.kind.is_value() && !request.has_own_slot);
    }

    pub(super) fn remove(&mut self, request: &Running) {
        self.all -= 1;
        self.pages -= usize::from(!request.kind.is_value());
        self.borrowers -= usize::from(request.kind.is_value() && !request.has_own_slot);
    }
}
