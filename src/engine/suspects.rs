//! Which hits get a run, and the first runs that wait for a second.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use quick_cache::sync::{Cache, DefaultLifecycle};
use quick_cache::{DefaultHashBuilder, OptionsBuilder, Weighter};
use tokio::time::Instant;

use super::sample::Sample;
use crate::coherence::{CopyStatus, EntryCopy, Freshness};
use crate::config::Config;
use crate::error::Error;
use crate::store::Digest;

/// How long a write that has committed has for its invalidation to reach the store.
const TIME_TO_INVALIDATE: Duration = Duration::from_secs(1);

const MAX_SUSPECTS: usize = 4096;

pub(crate) struct Verifier {
    share: f64,
    /// By variant. They take at most twice `max_body`, and the room for their structures.
    suspects: Cache<Digest, Arc<Suspect>, BySize>,
    /// The variants that have a run in the background.
    running: Mutex<HashSet<Digest>>,
}

/// A run that differs from its entry.
pub(super) struct Suspect {
    pub entry_id: Bytes,
    pub sample: Sample,
    pub differences: Vec<String>,
    pub began: Instant,
    pub ended: Instant,
    /// Set if the run was a batch's.
    pub second_run: Option<SecondRun>,
}

/// The one second run that all suspects of a batch share. Their keys may next be hit by as many
/// different batches, and each of those would otherwise run its closure.
#[derive(Clone, Default)]
pub(crate) struct SecondRun(Arc<OnceLock<f64>>);

impl SecondRun {
    /// The run goes to the first batch that asks. A batch is known by its draw, which all its keys share.
    fn goes_to(&self, draw: f64) -> bool {
        *self.0.get_or_init(|| draw) == draw
    }
}

/// About what a suspect costs beside its sample.
const OVERHEAD: usize = 512;

#[derive(Clone)]
struct BySize;

impl Weighter<Digest, Arc<Suspect>> for BySize {
    fn weight(&self, _: &Digest, suspect: &Arc<Suspect>) -> u64 {
        (OVERHEAD + suspect.sample.len()) as u64
    }
}

impl Suspect {
    fn is_of(&self, copy: &EntryCopy) -> bool {
        copy.content.entry.has_id(&self.entry_id)
    }

    fn is_due(&self, now: Instant) -> bool {
        now >= self.ended + TIME_TO_INVALIDATE
    }

    fn is_owed_run(&self, draw: f64) -> bool {
        self.second_run.as_ref().is_none_or(|run| run.goes_to(draw))
    }
}

/// Whether the cache claims that the copy is what the origin would answer. It makes no such claim for
/// an entry that may be from before a write, or that the store has not confirmed.
pub(super) fn claims_to_be_current(copy: &EntryCopy, now: Instant) -> bool {
    copy.freshness(now) == Freshness::Fresh
        && copy.status == CopyStatus::Confirmed
        && copy.content.live_body.is_none()
        && copy.lapses_at().is_none()
        && !copy.head().is_provisional
}

impl Verifier {
    /// Returns `None` if the settings call for no checks.
    pub(crate) fn new(config: &Config) -> Result<Option<Arc<Self>>, Error> {
        let share = config.verify_hits.0;
        if share == 0.0 && !config.shadow {
            return Ok(None);
        }
        // With one shard, the largest body fits. The suspects of entries that have ended stay in the hot
        // part, so the other half is kept for new suspects.
        let options = OptionsBuilder::new()
            .shards(1)
            .hot_allocation(0.5)
            .weight_capacity((2 * config.max_body + MAX_SUSPECTS * OVERHEAD) as u64)
            .estimated_items_capacity(MAX_SUSPECTS)
            .build()
            .map_err(|error| Error::invalid("max_body", error))?;
        let hasher = DefaultHashBuilder::default();
        let suspects = Cache::with_options(options, BySize, hasher, DefaultLifecycle::default());
        Ok(Some(Arc::new(Self { share, suspects, running: Mutex::default() })))
    }

    /// A suspect gets the first hit that comes late enough, and none before that.
    pub(super) fn wants_run(&self, copy: &EntryCopy, now: Instant, draw: f64) -> bool {
        let is_drawn = draw < self.share;
        let is_chosen = match self.suspect_of(copy) {
            Some(suspect) => suspect.is_due(now) && (suspect.is_owed_run(draw) || is_drawn),
            None => is_drawn,
        };
        is_chosen && claims_to_be_current(copy, now)
    }

    fn suspect_of(&self, copy: &EntryCopy) -> Option<Arc<Suspect>> {
        self.suspects.peek(&copy.target.key.variant).filter(|suspect| suspect.is_of(copy))
    }

    /// An earlier suspect stays, or a busy key would never get its second run.
    pub(super) fn add_suspect(&self, copy: &EntryCopy, suspect: Suspect) {
        if self.suspect_of(copy).is_none() {
            self.suspects.insert(copy.target.key.variant, Arc::new(suspect));
        }
    }

    /// Returns the first run, if one that begins now is the second. If that fails, the entry is no
    /// longer a suspect, so a failing origin gets no more runs than its share.
    pub(super) fn take_suspect(&self, copy: &EntryCopy, now: Instant) -> Option<Arc<Suspect>> {
        let is_due = |suspect: &Arc<Suspect>| suspect.is_of(copy) && suspect.is_due(now);
        let (_, suspect) = self.suspects.remove_if(&copy.target.key.variant, is_due)?;
        Some(suspect)
    }

    /// Returns `None` if the variant has a run already.
    pub(super) fn claim(self: &Arc<Self>, variant: Digest) -> Option<Turn> {
        let is_free = self.running.lock().insert(variant);
        is_free.then(|| Turn { verifier: self.clone(), variant })
    }
}

/// The right to a variant's one run in the background.
pub(super) struct Turn {
    verifier: Arc<Verifier>,
    variant: Digest,
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.verifier.running.lock().remove(&self.variant);
    }
}
