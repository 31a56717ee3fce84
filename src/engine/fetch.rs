//! The ways into the engine: a near hit, a read that never computes, a refresh, and [`Engine::fetch`].

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use tokio::time::Instant;
use tracing::instrument::WithSubscriber;
use tracing::{Instrument, Span};

use super::caller::{Caller, MAX_REDIRECTS};
use super::compute::{JobContext, SharedJob};
use super::handle::Engine;
use super::job::{FetchError, Job, MarkedStale, Read, Selector, Source};
use super::markers::Marker;
use super::nesting::RunningCompute;
use super::reads::ReadResult;
use crate::coherence::{EntryCopy, Freshness};
use crate::config::Timeouts;
use crate::limit::SlotSource;
use crate::near::NearHit;
use crate::stats::Event;
use crate::store::Target;

impl Engine {
    /// Returns the near copy if it may be served now. This is all that a near hit costs. A read inside
    /// a compute or in the shadow has more to do, and gets nothing here.
    #[inline]
    pub(crate) fn near_hit(&self, name: &[u8], now: Instant) -> Option<NearHit> {
        let copy = self.parts.near.valid_hit(name, now)?;
        let is_servable = copy.freshness(now) <= Freshness::Stale
            && (self.config.serve_marked_stale || !copy.is_outdated(now));
        (is_servable && !self.config.shadow && !RunningCompute::is_running()).then_some(copy)
    }

    /// Answers the job from the cache or from a compute, of which the fleet runs one for each key.
    /// The future is boxed, which keeps the future of a near hit small.
    pub(crate) fn fetch<T: Send + 'static>(
        &self,
        target: Arc<Target>,
        job: impl Job<Output = T>,
        timeouts: Timeouts,
    ) -> BoxFuture<'_, Result<T, FetchError>> {
        Box::pin(Caller::new(self, target, job, timeouts).fetch())
    }

    /// Answers from a copy that is no older than `oldest`, and never computes or waits for a compute.
    /// If there is none, `on_miss` gets what the store has shown.
    pub(crate) async fn peek<T>(
        &self,
        mut target: Arc<Target>,
        oldest: Freshness,
        is_index: fn(&EntryCopy) -> bool,
        mut read: impl FnMut(&Arc<EntryCopy>, Source) -> Read<T>,
        on_miss: impl FnOnce(&Arc<Target>, ReadResult),
    ) -> Option<T> {
        if !self.config.enabled {
            return None;
        }
        let marked_stale = self.marked_stale();
        let is_usable = |copy: &Arc<EntryCopy>| {
            let now = Instant::now();
            let is_allowed = match oldest {
                // Such a caller may never start a refresh, and would get a lapsed copy to its end.
                Freshness::Fresh | Freshness::Stale => {
                    !marked_stale.turns_down(copy, now) && !copy.has_lapsed(now)
                }
                Freshness::StaleIfError | Freshness::Expired => {
                    marked_stale.allows_as_fallback(copy)
                }
            };
            (is_allowed && copy.freshness(now) <= oldest) || (is_index(copy) && copy.is_fallback())
        };
        // A compute may look at the value that it replaces. As an input, that would keep it stale for ever.
        let running = RunningCompute::current()
            .filter(|running| !running.is_of(&self.parts, target.key.variant));
        if let Some(running) = &running {
            running.begin_read(&self.parts);
        }
        for _ in 0..=MAX_REDIRECTS {
            let mut source = Source::Near;
            let mut found = self.trusted_copy(&target, running.as_deref()).await.filter(is_usable);
            if found.is_none() {
                source = Source::Store;
                let read = self.read_or_note_absence(&target, running.as_deref(), is_usable).await;
                found = read.copy.clone().filter(is_usable);
                if found.is_none() {
                    on_miss(&target, read);
                    return None;
                }
            }
            let Some(copy) = found else { break };
            match read(&copy, source) {
                Read::Output(output) => {
                    self.count_hit(&copy, source, Instant::now());
                    if let Some(running) = &running {
                        running.note_read(&self.parts, &copy);
                    }
                    return Some(output);
                }
                Read::Redirect(next) => {
                    self.note_use(&copy);
                    target = next;
                }
                Read::Unreadable => {
                    if let Some(running) = &running {
                        running.note_absence(
                            &self.parts,
                            target.key.resource,
                            Some(&copy.head().epoch),
                        );
                    }
                    break;
                }
            }
        }
        None
    }

    /// Refreshes `copy` in the background, unless a refresh is under way or has just failed.
    pub(crate) fn refresh<J: Job>(
        &self,
        copy: &Arc<EntryCopy>,
        timeouts: Timeouts,
        job: impl FnOnce() -> J,
    ) {
        if self.parts.markers.get(copy.target.key.variant) == Some(Marker::BackOff)
            || !self.parts.limiter.has_room_for_refresh()
        {
            return;
        }
        self.flights.refresh(copy, || {
            let span =
                tracing::info_span!(parent: None, "refresh", namespace = self.namespace.as_str());
            span.follows_from(Span::current());
            // A refresh is not nested in the compute that starts it, which does not wait for it.
            let job = job();
            let context =
                JobContext { is_refresh: true, ..self.context(&job, None, timeouts, span) };
            SharedJob::new(job, context)
        });
    }

    pub(crate) fn count_hit(&self, copy: &EntryCopy, source: Source, now: Instant) {
        self.parts.coherence.in_use.note_use(copy);
        let event = match source {
            Source::Flight => Event::Collapsed,
            _ if copy.freshness(now) != Freshness::Fresh => Event::Stale,
            Source::Near => Event::NearHit,
            Source::Store | Source::Fallback => Event::Hit,
        };
        self.counters.count_at(event, now);
    }

    /// For a Vary index that has led a caller on. A variant cannot be found without it.
    pub(crate) fn note_use(&self, index: &EntryCopy) {
        self.parts.coherence.in_use.note_use(index);
    }

    /// Returns the near copy if the caller, who may run inside a compute, need not ask the store.
    pub(super) async fn trusted_copy(
        &self,
        target: &Target,
        running: Option<&RunningCompute>,
    ) -> Option<Arc<EntryCopy>> {
        let copy = self.parts.near.valid_copy(&target.name, Instant::now())?;
        match running {
            Some(running) if !Box::pin(running.may_use(&self.parts, &copy)).await => None,
            _ => Some(copy),
        }
    }

    /// Returns the key's epoch, and makes it last for as long as the running compute may need it.
    pub(super) async fn epoch_for(
        &self,
        running: &RunningCompute,
        target: &Target,
    ) -> Option<Bytes> {
        let horizon = self.config.horizon(running.longest_timeout);
        Box::pin(self.parts.epoch(&target.key, horizon)).await
    }

    /// Reads the store for a caller who does not compute. If there is no `usable` entry, the compute
    /// around that caller depends on the key all the same.
    async fn read_or_note_absence(
        &self,
        target: &Arc<Target>,
        running: Option<&RunningCompute>,
        usable: impl Fn(&Arc<EntryCopy>) -> bool,
    ) -> ReadResult {
        let read = self.parts.reader.read_shared(target).await;
        let is_found = read.copy.as_ref().is_some_and(usable);
        let running = running.filter(|running| !is_found && running.follows_keys_of(&self.parts));
        let Some(running) = running else { return read };
        let epoch = self.epoch_for(running, target).await;
        running.note_absence(&self.parts, target.key.resource, epoch.as_deref());
        // The key may have been set between the two calls.
        if epoch.is_some_and(|epoch| epoch != read.epoch) {
            return self.parts.reader.read_shared(target).await;
        }
        read
    }

    /// Logs why a value's read was a miss. That may ask the store, so the caller does not wait for it.
    pub(crate) fn log_miss(
        &self,
        target: &Arc<Target>,
        read: ReadResult,
        selector: Option<Selector>,
    ) {
        let parts = self.parts.clone();
        let route = self.route_of(target);
        let target = target.clone();
        let log = async move { parts.log_miss(&target, &route, read, None, selector).await };
        tokio::spawn(log.in_current_span().with_current_subscriber());
    }

    /// What the cache's settings make of a copy that is marked stale.
    pub(super) fn marked_stale(&self) -> MarkedStale {
        if self.config.serve_marked_stale { MarkedStale::Served } else { MarkedStale::Fallback }
    }

    pub(super) fn context(
        &self,
        job: &impl Job,
        parent: Option<Arc<RunningCompute>>,
        timeouts: Timeouts,
        span: Span,
    ) -> JobContext {
        let slot_source = SlotSource {
            parent: parent.as_ref().and_then(|parent| parent.lendable_slot(self.parts.id())),
            batch: job.batch(),
        };
        JobContext {
            cache: self.parts.clone(),
            parent,
            slot_source,
            timeouts,
            counters: self.counters.clone(),
            span,
            is_refresh: job.is_refresh(),
            running: Default::default(),
            findings: OnceLock::new(),
        }
    }
}
