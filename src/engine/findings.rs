//! What only a job's compute can tell the statistics and the checks.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::outcome::{Outcome, SharedOutcome};
use crate::coherence::CopyStatus;
use crate::stats::{Event, FailureKind};

#[derive(Default)]
pub(crate) struct Findings {
    is_taken_over: AtomicBool,
    refusal: OnceLock<Event>,
    unstorable_status: OnceLock<u16>,
}

impl Findings {
    /// Says that an inner layer answers the request, and counts it.
    pub(crate) fn note_taken_over(&self) {
        self.is_taken_over.store(true, Relaxed);
    }

    pub(crate) fn is_taken_over(&self) -> bool {
        self.is_taken_over.load(Relaxed)
    }

    /// Says why the job offers no value for storing.
    pub(crate) fn refuse(&self, reason: Event) {
        self.refusal.get_or_init(|| reason);
    }

    pub(crate) fn refusal(&self) -> Option<Event> {
        self.refusal.get().copied()
    }

    /// Says what the origin has answered in place of a value that could be stored.
    pub(crate) fn note_unstorable(&self, status: u16) {
        self.unstorable_status.get_or_init(|| status);
    }

    pub(super) fn unstorable_status(&self) -> Option<u16> {
        self.unstorable_status.get().copied()
    }

    /// Returns `None` if the value was stored, or if the compute had no result at all.
    pub(super) fn why_unstored(&self, outcome: &SharedOutcome, max_body: usize) -> Option<Event> {
        if self.is_taken_over() {
            return None;
        }
        if let Some(refusal) = self.refusal.get() {
            return Some(*refusal);
        }
        match outcome {
            Outcome::Value(copy)
                if copy.content.live_body.is_some() || copy.content.entry.body.len() > max_body =>
            {
                Some(Event::UnstoredStream)
            }
            Outcome::Value(copy) if copy.status == CopyStatus::Refused => {
                Some(Event::UnstoredVoided)
            }
            Outcome::Value(_) | Outcome::Failed(FailureKind::Error | FailureKind::Panic, _) => None,
            Outcome::Failed(FailureKind::Timeout, _) => Some(Event::UnstoredTimeout),
            Outcome::Failed(FailureKind::Body, _) => Some(Event::UnstoredBroken),
            // A job refuses a response by its head, so these were judged by their body.
            Outcome::Failed(FailureKind::Status, _) | Outcome::Declined { .. } => {
                Some(Event::UnstoredRejected)
            }
            Outcome::Unshareable | Outcome::NotStorable => Some(Event::UnstoredStream),
            Outcome::Voided => Some(Event::UnstoredVoided),
        }
    }
}
