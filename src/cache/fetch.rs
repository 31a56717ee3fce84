//! The ways into the engine: a near hit, a read that never computes, a refresh, and [`Engine::fetch`].

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::time::Instant;
use tracing::Span;

use super::caller::{Caller, MAX_REDIRECTS};
use super::compute::{JobContext, SharedJob};
use super::engine::Engine;
use super::inherit::TagCollector;
use super::job::{FetchError, Job, Read, Source};
use super::limit::SlotSource;
use super::name::Target;
use super::near::{EntryCopy, Freshness, Marker};
use super::nesting::RunningCompute;
use super::settings::Timeouts;
use super::stats::Event;

impl Engine {
    /// Returns the near copy if it may be served now. This is all that a near hit costs.
    pub(crate) fn near_hit(&self, name: &[u8], now: Instant) -> Option<Arc<EntryCopy>> {
        self.near.valid_copy(name, now).filter(|copy| copy.freshness(now) <= Freshness::Stale)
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
    pub(crate) async fn peek<T>(
        &self,
        mut target: Arc<Target>,
        oldest: Freshness,
        mut read: impl FnMut(&Arc<EntryCopy>, Source) -> Read<T>,
    ) -> Option<T> {
        let is_usable = |copy: &Arc<EntryCopy>| copy.freshness(Instant::now()) <= oldest;
        let collector = self.tag_collector();
        if !self.limits.enabled {
            return None;
        }
        for _ in 0..=MAX_REDIRECTS {
            let (copy, source) = match self.trusted_copy(&target, &collector).filter(is_usable) {
                Some(copy) => (copy, Source::Near),
                None => {
                    (self.near.read_shared(&target).await.copy.filter(is_usable)?, Source::Store)
                }
            };
            match read(&copy, source) {
                Read::Output(output) => {
                    self.count_hit(&copy, source, Instant::now());
                    collector.inspect(|collector| collector.add(&copy));
                    return Some(output);
                }
                Read::Redirect(next) => target = next,
                Read::Unreadable => break,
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
        if self.near.marker(copy.target.key.variant) == Some(Marker::BackOff)
            || !self.flights.limiter.has_room_for_refresh()
        {
            return;
        }
        self.flights.refresh(copy, || {
            let span =
                tracing::info_span!(parent: None, "refresh", namespace = self.namespace.as_str());
            span.follows_from(Span::current());
            // A refresh is not nested in the compute that starts it, which does not wait for it.
            let job = job();
            let context = self.context(&job, None, timeouts, span);
            SharedJob::new(job, context)
        });
    }

    pub(crate) fn count_hit(&self, copy: &EntryCopy, source: Source, now: Instant) {
        let event = match source {
            Source::Flight => Event::Collapsed,
            _ if copy.freshness(now) != Freshness::Fresh => Event::Stale,
            Source::Near => Event::NearHit,
            Source::Store | Source::Fallback => Event::Hit,
        };
        self.counters.count_at(event, now);
    }

    /// A page keeps what it is built from for its own lifetime, so a near copy that is only trusted
    /// for `near_ttl` will not do for it.
    pub(super) fn trusted_copy(
        &self,
        target: &Target,
        collector: &Option<Arc<TagCollector>>,
    ) -> Option<Arc<EntryCopy>> {
        self.near.valid_copy(&target.name, Instant::now()).filter(|_| collector.is_none())
    }

    pub(super) fn context(
        &self,
        job: &impl Job,
        parent: Option<Arc<RunningCompute>>,
        timeouts: Timeouts,
        span: Span,
    ) -> JobContext {
        let slot_source = SlotSource {
            parent: parent.as_ref().and_then(|parent| parent.lendable_slot(self.id())),
            batch: job.batch(),
        };
        let counters = self.counters.clone();
        JobContext { cache_id: self.id(), parent, slot_source, timeouts, counters, span }
    }
}
