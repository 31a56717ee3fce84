//! What this process knows of the namespace's generation, which [`Cache::clear`](crate::Cache::clear)
//! changes.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::log::{InvalidationLog, Moment};
use crate::store::{Generation, GenerationCheck, Head, Invalidation, Namespace, Store};

pub(crate) struct Generations {
    store: Store,
    namespace: Namespace,
    log: Arc<InvalidationLog>,
    latest: Mutex<Option<Known>>,
}

#[derive(Clone)]
pub(crate) struct Known {
    pub generation: Generation,
    /// When the call that told it was sent.
    pub asked: Moment,
    /// This process has made the record last until then.
    lasts_until: Instant,
}

impl Generations {
    pub(super) fn new(store: &Store, namespace: &Namespace, log: &Arc<InvalidationLog>) -> Self {
        Self {
            store: store.clone(),
            namespace: namespace.clone(),
            log: log.clone(),
            latest: Mutex::default(),
        }
    }

    /// Returns the generation as the store told it less than `max_age` ago, unless the store is
    /// unavailable. It is then the last one known, and `None` if there is none or a clear has been
    /// heard since.
    ///
    /// Entries end with the record that they name, so the record is made to last for `keep`.
    pub(crate) async fn get(&self, max_age: Duration, keep: Duration) -> Option<Known> {
        let extension = self.extension_for(keep);
        if extension.is_zero()
            && let Some(known) = self.known()
            && known.asked.at.elapsed() < max_age
        {
            return Some(known);
        }
        let asked = self.log.now();
        let namespace = self.namespace.clone();
        let reply = if extension.is_zero() {
            self.store.read_generation(namespace).await
        } else {
            self.store.keep_generation(namespace, extension).await
        };
        match reply {
            Ok(generation) => Some(self.note(generation, asked, extension)),
            Err(_) => self.known(),
        }
    }

    /// Lets the fill of this entry check the generation and make it last, if the store can do that.
    pub(crate) fn check_for_fill(&self, head: &Head) -> Option<GenerationCheck> {
        let expected = self.known()?.generation;
        let is_of_entry = expected.exists() && expected.admits(head);
        let keep = self.extension_for(head.lifetime.kept);
        (is_of_entry && self.store.is_one_server()).then_some(GenerationCheck { expected, keep })
    }

    /// The sequence number from when the store last showed that no clear covers this entry, or zero.
    pub(crate) fn read_at(&self, head: &Head) -> u64 {
        let known = self.known().filter(|known| known.generation.admits(head));
        known.map_or(0, |known| known.asked.sequence)
    }

    fn known(&self) -> Option<Known> {
        let known = self.latest.lock().clone();
        known.filter(|known| !self.log.has_since(known.asked.sequence, Invalidation::Clear))
    }

    /// For how long to extend the record so that it lasts for `keep`, or zero if it does already. It is
    /// a little more than is needed, so that the record is seldom extended.
    pub(crate) fn extension_for(&self, keep: Duration) -> Duration {
        let lasts = |known: Known| known.lasts_until >= Instant::now() + keep;
        if keep.is_zero() || self.known().is_some_and(lasts) {
            return Duration::ZERO;
        }
        keep + keep / 4
    }

    /// Notes the reply of a call that has made the record last for `extension`.
    pub(crate) fn note(&self, generation: Generation, asked: Moment, extension: Duration) -> Known {
        let mut told = Known { generation, asked, lasts_until: asked.at + extension };
        let mut known = self.latest.lock();
        match &mut *known {
            Some(same) if same.generation == told.generation => {
                same.lasts_until = same.lasts_until.max(told.lasts_until);
                told.lasts_until = same.lasts_until;
                if same.asked.sequence < asked.sequence {
                    same.asked = asked;
                }
            }
            Some(newer) if newer.asked.sequence > asked.sequence => {}
            _ => *known = Some(told.clone()),
        }
        told
    }
}
