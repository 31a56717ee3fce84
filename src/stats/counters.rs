//! Does the counting, and logs the failures among what it counts.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::events::{Event, FailureKind, Level, METRICS, Metric, Timer};
#[cfg(feature = "metrics")]
use super::report::Reporter;
use super::snapshot::Stats;
use crate::route::Route;
use crate::stripe::{STRIPES, stripe};

/// The shortest time between two log lines about one kind of failure.
const FAILURE_LOG_PAUSE: Duration = Duration::from_secs(10);

/// How many remarks about routes are remembered, and so logged. Routes that a client may have
/// invented have a bound of their own, so that they cannot silence the others.
const MAX_REMARKS: usize = 1000;

/// Something that is logged once for each route.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Remark {
    route: Arc<str>,
    subject: &'static str,
}

/// What all of a cache's layers count together.
#[derive(Default)]
struct Totals {
    stripes: Stripes,
    timers: [TimerTotal; 2],
    levels: [AtomicUsize; 2],
    backlog: AtomicUsize,
    has_proof: AtomicBool,
    refusal_log: Mutex<FailureLog>,
    too_many_dependencies_logged_at: Mutex<Option<Instant>>,
    /// The types that were logged as unreadable.
    unreadable: Mutex<BTreeSet<&'static str>>,
    declared_remarks: Mutex<BTreeSet<Remark>>,
    other_remarks: Mutex<BTreeSet<Remark>>,
}

struct Stripes([Stripe; STRIPES]);

impl Default for Stripes {
    fn default() -> Self {
        Self([const { Stripe([const { AtomicU64::new(0) }; Event::COUNT]) }; STRIPES])
    }
}

/// Threads count on cache lines of their own, so that hits do not contend.
#[repr(align(128))]
struct Stripe([AtomicU64; Event::COUNT]);

#[derive(Default)]
struct TimerTotal {
    count: AtomicU64,
    micros: AtomicU64,
}

/// The log's state for one kind of failure.
#[derive(Default)]
struct FailureLog {
    logged_at: Option<Instant>,
    failures_since: u64,
}

impl FailureLog {
    /// Counts a failure. If a log line is due, returns how many there were since the last.
    fn count(&mut self) -> Option<u64> {
        self.failures_since += 1;
        if self.logged_at.is_some_and(|at| at.elapsed() < FAILURE_LOG_PAUSE) {
            return None;
        }
        self.logged_at = Some(Instant::now());
        Some(std::mem::take(&mut self.failures_since))
    }
}

pub(crate) struct Counters {
    totals: Arc<Totals>,
    namespace: String,
    layer: Option<String>,
    failure_logs: Mutex<[FailureLog; FailureKind::COUNT]>,
    #[cfg(feature = "metrics")]
    reporter: Reporter,
}

impl Counters {
    pub(crate) fn new(namespace: &str) -> Self {
        Self {
            totals: Arc::default(),
            namespace: namespace.to_owned(),
            layer: None,
            failure_logs: Mutex::default(),
            #[cfg(feature = "metrics")]
            reporter: Reporter::new(namespace),
        }
    }

    /// Counts into the same totals, with a `layer` label on its metrics and log lines.
    pub(crate) fn named(&self, layer: String) -> Self {
        Self {
            #[cfg(feature = "metrics")]
            reporter: self.reporter.named(&layer),
            totals: self.totals.clone(),
            namespace: self.namespace.clone(),
            layer: Some(layer),
            failure_logs: Mutex::default(),
        }
    }

    pub(crate) fn namespace(&self) -> &str {
        &self.namespace
    }

    pub(crate) fn name(&self) -> Option<&str> {
        self.layer.as_deref()
    }

    pub(crate) fn count(&self, event: Event) {
        self.totals.add(event);
        #[cfg(feature = "metrics")]
        self.reporter.count(event, Instant::now());
    }

    /// For hits, which know the time already. Reading the clock again would slow a near hit down.
    #[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
    pub(crate) fn count_at(&self, event: Event, now: Instant) {
        self.totals.add(event);
        #[cfg(feature = "metrics")]
        self.reporter.count(event, now);
    }

    /// A stale copy may hide the failure from every caller, so it is counted and logged here.
    pub(crate) fn count_failure(&self, kind: FailureKind, status: u16, key: impl Display) {
        self.count(kind.event());
        let Some(failures) = self.failure_logs.lock()[kind as usize].count() else { return };
        tracing::warn!(
            namespace = self.namespace.as_str(),
            layer = self.layer,
            kind = METRICS[kind.event() as usize].label(),
            status = (kind == FailureKind::Status).then_some(status),
            key = %key,
            failures,
            "a compute failed"
        );
    }

    /// For a caller that has reached `wait` or `max_waiters`.
    pub(crate) fn count_refusal(&self) {
        self.count(Event::Refused);
        let Some(refusals) = self.totals.refusal_log.lock().count() else { return };
        tracing::warn!(
            namespace = self.namespace.as_str(),
            layer = self.layer,
            refusals,
            "a caller was refused, because it waited too long or too many wait"
        );
    }

    pub(crate) fn count_unstored(&self, reason: Event, route: &Route) {
        self.count(reason);
        if self.totals.is_first_remark(route, reason.label()) {
            tracing::info!(
                namespace = self.namespace.as_str(),
                layer = self.layer,
                route = &**route.name(),
                reason = reason.label(),
                "a compute was not stored; this is logged once for each route and reason"
            );
        }
    }

    /// The keys themselves are left out, as they are everywhere in the log.
    pub(crate) fn log_unasked_keys(&self, keys: usize, route: &Route) {
        if self.totals.is_first_remark(route, "unasked keys") {
            tracing::warn!(
                namespace = self.namespace.as_str(),
                route = &**route.name(),
                keys,
                "a batch's closure returned keys that it was not given, and they are ignored"
            );
        }
    }

    /// Whether this is the first time that the route gives cause for a log line on that subject.
    pub(crate) fn is_first_remark(&self, route: &Route, subject: &'static str) -> bool {
        self.totals.is_first_remark(route, subject)
    }

    pub(crate) fn set_backlog(&self, len: usize) {
        self.totals.backlog.store(len, Relaxed);
        #[cfg(feature = "metrics")]
        self.reporter.set_backlog(len);
    }

    pub(crate) fn set_has_proof(&self, has_proof: bool) {
        self.totals.has_proof.store(has_proof, Relaxed);
        #[cfg(feature = "metrics")]
        self.reporter.set_has_proof(has_proof);
    }

    pub(crate) fn count_too_many_dependencies(&self, key: impl Display, most: usize) {
        self.count(Event::TooManyDependencies);
        let mut logged_at = self.totals.too_many_dependencies_logged_at.lock();
        if logged_at.is_none_or(|at| at.elapsed() >= FAILURE_LOG_PAUSE) {
            *logged_at = Some(Instant::now());
            let namespace = self.namespace.as_str();
            tracing::warn!(namespace, key = %key, most, "an entry has too many dependencies, so it is fresh for 30 s at most");
        }
    }

    /// Logs once for each type. serde's message is left out, because it can quote the value.
    pub(crate) fn count_unreadable<T>(&self) {
        self.count(Event::UnreadableValue);
        let value_type = std::any::type_name::<T>();
        if self.totals.unreadable.lock().insert(value_type) {
            tracing::error!(
                value_type,
                "a value does not decode as its type, or not as it was written, so it is not cached"
            );
        }
    }

    pub(crate) fn time(&self, timer: Timer, time: Duration) {
        let total = &self.totals.timers[timer as usize];
        total.count.fetch_add(1, Relaxed);
        total.micros.fetch_add(u64::try_from(time.as_micros()).unwrap_or(0), Relaxed);
        #[cfg(feature = "metrics")]
        self.reporter.time(timer, time);
    }

    /// Raises a level by one, until the guard is dropped.
    pub(crate) fn raise(self: &Arc<Self>, which: Level) -> Raised {
        let level = self.totals.levels[which as usize].fetch_add(1, Relaxed) + 1;
        #[cfg(feature = "metrics")]
        self.reporter.add(which, 1.0);
        Raised { level, counters: self.clone(), which }
    }

    pub(crate) fn read(&self) -> Stats {
        let totals = &*self.totals;
        let computes = &totals.timers[Timer::Compute as usize];
        let waits = &totals.timers[Timer::Wait as usize];
        Stats {
            near_hits: totals.of(Event::NearHit),
            hits: totals.of(Event::Hit),
            stale: totals.of(Event::Stale),
            collapsed: totals.of(Event::Collapsed),
            computed: totals.of(Event::Computed),
            bypassed: totals.by_label(Metric::Bypass),
            failed_computes: totals.by_label(Metric::Failure),
            unstored_computes: totals.by_label(Metric::Unstored),
            verified_hits: totals.by_label(Metric::Verified),
            pending_invalidations: totals.backlog.load(Relaxed),
            refused: totals.of(Event::Refused),
            computes: computes.count.load(Relaxed),
            compute_time: Duration::from_micros(computes.micros.load(Relaxed)),
            waits: waits.count.load(Relaxed),
            wait_time: Duration::from_micros(waits.micros.load(Relaxed)),
            waiters_now: totals.levels[Level::Waiters as usize].load(Relaxed),
            computes_now: totals.levels[Level::Computes as usize].load(Relaxed),
            takeovers: totals.of(Event::Takeover),
            refused_fills: totals.of(Event::RefusedFill),
            failed_invalidations: totals.of(Event::FailedInvalidation),
            unreadable_values: totals.of(Event::UnreadableValue),
            too_many_dependencies: totals.of(Event::TooManyDependencies),
            has_proof: totals.has_proof.load(Relaxed),
            // The limiter and the store have their own figures.
            ..Stats::default()
        }
    }
}

impl Totals {
    fn is_first_remark(&self, route: &Route, subject: &'static str) -> bool {
        let remarks =
            if route.is_declared() { &self.declared_remarks } else { &self.other_remarks };
        let mut remarks = remarks.lock();
        remarks.len() < MAX_REMARKS
            && remarks.insert(Remark { route: route.name().clone(), subject })
    }

    fn add(&self, event: Event) {
        self.stripes.0[stripe()].0[event as usize].fetch_add(1, Relaxed);
    }

    fn of(&self, event: Event) -> u64 {
        self.at(event as usize)
    }

    fn at(&self, index: usize) -> u64 {
        self.stripes.0.iter().map(|stripe| stripe.0[index].load(Relaxed)).sum()
    }

    /// The counts of all events whose metric is of this variant, such as `Metric::Bypass`.
    fn by_label(&self, variant: fn(&'static str) -> Metric) -> BTreeMap<&'static str, u64> {
        let mut counts = BTreeMap::new();
        for (index, metric) in METRICS.iter().enumerate() {
            if *metric == variant(metric.label()) {
                counts.insert(metric.label(), self.at(index));
            }
        }
        counts
    }
}

pub(crate) struct Raised {
    /// The level that this one brought it to.
    pub level: usize,
    counters: Arc<Counters>,
    which: Level,
}

impl Drop for Raised {
    fn drop(&mut self) {
        self.counters.totals.levels[self.which as usize].fetch_sub(1, Relaxed);
        #[cfg(feature = "metrics")]
        self.counters.reporter.add(self.which, -1.0);
    }
}
