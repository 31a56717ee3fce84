//! What only a job's compute can tell the statistics.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::{Counters, Event, FailureKind};
use crate::cache::ending::{Ending, SharedEnding};
use crate::cache::near::FillResult;

#[derive(Default)]
pub(crate) struct Findings {
    /// The counters of a named layer inside the job's own.
    inner_layer: Mutex<Option<Arc<Counters>>>,
    refusal: OnceLock<Event>,
}

impl Findings {
    /// Has the compute, and later the hits on its entry, count under an inner layer's name.
    pub(crate) fn passed_through(&self, layer: &Arc<Counters>) {
        if layer.name().is_some() {
            *self.inner_layer.lock() = Some(layer.clone());
        }
    }

    /// The counters for the job's compute, given those of the job's own handle or layer.
    pub(crate) fn counters(&self, own: &Arc<Counters>) -> Arc<Counters> {
        let inner = self.inner_layer.lock().clone();
        inner.filter(|inner| inner.is_of_same_cache(own)).unwrap_or_else(|| own.clone())
    }

    /// Says why the job offers no value for storing.
    pub(crate) fn refuse(&self, reason: Event) {
        self.refusal.get_or_init(|| reason);
    }

    /// Returns `None` if the value was stored, or if the compute had no result at all.
    pub(in crate::cache) fn why_unstored(
        &self,
        ending: &SharedEnding,
        max_body: usize,
    ) -> Option<Event> {
        if let Some(refusal) = self.refusal.get() {
            return Some(*refusal);
        }
        match ending {
            Ending::Value(copy)
                if copy.content.live_body.is_some() || copy.content.entry.body.len() > max_body =>
            {
                Some(Event::UnstoredStream)
            }
            Ending::Value(copy) if copy.fill == FillResult::Refused => Some(Event::UnstoredVoided),
            Ending::Value(_) | Ending::Failed(FailureKind::Error | FailureKind::Panic, _) => None,
            Ending::Failed(FailureKind::Timeout, _) => Some(Event::UnstoredTimeout),
            Ending::Failed(FailureKind::Body, _) => Some(Event::UnstoredBroken),
            // A job refuses a response by its head, so these were judged by their body.
            Ending::Failed(FailureKind::Status, _) | Ending::Declined { .. } => {
                Some(Event::UnstoredRejected)
            }
            Ending::Unshareable | Ending::Oversize => Some(Event::UnstoredStream),
            Ending::Voided => Some(Event::UnstoredVoided),
        }
    }
}
