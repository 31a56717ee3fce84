//! Passes counts on to the `metrics` facade.
//!
//! A recorder may drop a series that was idle, and does not tell those who hold a handle to it.
//! Looking the series up for each count would slow near hits down. So handles are kept for
//! [`HANDLE_LIFETIME`], and the next count after that looks all of them up again. That also brings
//! the counters that are still at 0 into view, so that their first increase shows.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use metrics::{Counter, Key, Label, describe_counter, describe_gauge, describe_histogram};
use tokio::time::Instant;

use super::events::{Event, Level, METRICS, Metric, Timer};
use crate::gauge::{HANDLE_LIFETIME, METADATA, Share};

const REQUESTS: &str = "stampede_requests_total";
const FAILED_COMPUTES: &str = "stampede_failed_computes_total";
const UNSTORED_COMPUTES: &str = "stampede_unstored_computes_total";
const VERIFIED_HITS: &str = "stampede_verified_hits_total";
const COMPUTE_SECONDS: &str = "stampede_compute_seconds";
const WAIT_SECONDS: &str = "stampede_wait_seconds";
const COMPUTES: &str = "stampede_computes";
const WAITERS: &str = "stampede_waiters";
const BACKLOG: &str = "stampede_pending_invalidations";
const HAS_PROOF: &str = "stampede_has_proof";

// The store reports these two.
const REDIS_ERRORS: &str = "stampede_redis_errors_total";
const DEGRADED: &str = "stampede_degraded";

pub(super) struct Reporter {
    id: u64,
    namespace: Label,
    /// In the order of [`Event`].
    counter_keys: [Key; Event::COUNT],
    has_reported: AtomicBool,
    /// In the order of [`Timer`].
    timer_keys: [Key; 2],
    /// In the order of [`Level`].
    levels: [Share; 2],
    /// Shared by all layers of a cache.
    of_cache: Arc<CacheGauges>,
}

struct CacheGauges {
    backlog: Share,
    has_proof: Share,
}

/// One reporter's counters.
struct Handles {
    reporter: u64,
    expires: Instant,
    counters: [Counter; Event::COUNT],
}

thread_local! {
    /// Each thread has its own, so that a near hit takes no lock.
    static HANDLES: RefCell<Vec<Handles>> = const { RefCell::new(Vec::new()) };
}

impl Reporter {
    pub(super) fn new(namespace: &str) -> Self {
        let namespace = Label::new("namespace", namespace.to_owned());
        let gauge = |name| Share::new(Key::from_parts(name, vec![namespace.clone()]));
        let of_cache = CacheGauges { backlog: gauge(BACKLOG), has_proof: gauge(HAS_PROOF) };
        Self::start(namespace, None, Arc::new(of_cache))
    }

    pub(super) fn named(&self, layer: &str) -> Self {
        let layer = Label::new("layer", layer.to_owned());
        Self::start(self.namespace.clone(), Some(layer), self.of_cache.clone())
    }

    fn start(namespace: Label, layer: Option<Label>, of_cache: Arc<CacheGauges>) -> Self {
        let key = |name: &'static str, more: &[(&'static str, &'static str)]| {
            let mut labels = vec![namespace.clone()];
            labels.extend(layer.clone());
            labels.extend(more.iter().map(Label::from));
            Key::from_parts(name, labels)
        };
        let counter_keys = std::array::from_fn(|index| match METRICS[index] {
            Metric::Outcome(outcome) => key(REQUESTS, &[("outcome", outcome)]),
            Metric::Bypass(reason) => key(REQUESTS, &[("outcome", "bypassed"), ("reason", reason)]),
            Metric::Failure(kind) => key(FAILED_COMPUTES, &[("kind", kind)]),
            Metric::Unstored(reason) => key(UNSTORED_COMPUTES, &[("reason", reason)]),
            Metric::Verified(result) => key(VERIFIED_HITS, &[("result", result)]),
            Metric::Own { name, .. } => Key::from_parts(name, vec![namespace.clone()]),
        });
        static REPORTERS: AtomicU64 = AtomicU64::new(0);
        let reporter = Self {
            id: REPORTERS.fetch_add(1, Relaxed),
            counter_keys,
            has_reported: AtomicBool::new(false),
            timer_keys: [key(COMPUTE_SECONDS, &[]), key(WAIT_SECONDS, &[])],
            levels: [Share::new(key(COMPUTES, &[])), Share::new(key(WAITERS, &[]))],
            of_cache,
            namespace,
        };
        // These handles are not kept, since the program may install its recorder next.
        describe_all();
        reporter.register_all(Instant::now());
        reporter
    }

    pub(super) fn count(&self, event: Event, now: Instant) {
        self.with_handles(now, |handles| handles.counters[event as usize].increment(1));
    }

    pub(super) fn add(&self, level: Level, amount: f64) {
        // A compute can fail only after it has begun, so the counters of failures are in view by then.
        self.with_handles(Instant::now(), |_| {});
        self.levels[level as usize].add(amount);
    }

    pub(super) fn set_backlog(&self, len: usize) {
        self.of_cache.backlog.set(len as f64);
    }

    pub(super) fn set_has_proof(&self, has_proof: bool) {
        self.of_cache.has_proof.set(u8::from(has_proof).into());
    }

    pub(super) fn time(&self, timer: Timer, time: Duration) {
        let key = &self.timer_keys[timer as usize];
        metrics::with_recorder(|recorder| recorder.register_histogram(key, &METADATA)).record(time);
    }

    fn with_handles(&self, now: Instant, report: impl FnOnce(&Handles)) {
        // This fails only while the thread ends.
        let _ = HANDLES.try_with(|all| {
            let is_usable =
                |handles: &&Handles| handles.reporter == self.id && now < handles.expires;
            if let Some(handles) = all.borrow().iter().find(is_usable) {
                return report(handles);
            }
            if !self.has_reported.swap(true, Relaxed) {
                describe_all();
            }
            let handles = self.register_all(now);
            report(&handles);
            let mut all = all.borrow_mut();
            all.retain(|other| now < other.expires);
            all.push(handles);
        });
    }

    /// Adding 0 to a series tells the recorder that the series is not idle.
    #[cold]
    fn register_all(&self, now: Instant) -> Handles {
        let counters = self.counter_keys.each_ref().map(|key| {
            metrics::with_recorder(|recorder| recorder.register_counter(key, &METADATA))
        });
        for counter in &counters {
            counter.increment(0);
        }
        for level in &self.levels {
            level.add(0.0);
        }
        self.of_cache.backlog.add(0.0);
        metrics::counter!(REDIS_ERRORS).increment(0);
        metrics::gauge!(DEGRADED).increment(0);
        Handles { reporter: self.id, expires: now + HANDLE_LIFETIME, counters }
    }
}

fn describe_all() {
    describe_counter!(REQUESTS, "Requests and calls, each under one outcome.");
    describe_counter!(FAILED_COMPUTES, "Computes that failed, also if a stale copy hid that.");
    describe_counter!(UNSTORED_COMPUTES, "Computes of holders whose result was not stored.");
    describe_counter!(VERIFIED_HITS, "Hits that were compared with the origin.");
    describe_counter!(REDIS_ERRORS, "Calls that Redis refused or left unanswered.");
    for metric in METRICS {
        if let Metric::Own { name, help } = *metric {
            describe_counter!(name, help);
        }
    }
    describe_histogram!(COMPUTE_SECONDS, "The time of computes, background refreshes included.");
    describe_histogram!(WAIT_SECONDS, "Waits for another caller's compute or for a slot.");
    describe_gauge!(COMPUTES, "Computes that are running.");
    describe_gauge!(WAITERS, "Callers that are waiting.");
    describe_gauge!(HAS_PROOF, "Caches whose near copies need no checks in Redis.");
    describe_gauge!(BACKLOG, "Invalidations that are queued for Redis.");
    describe_gauge!(DEGRADED, "Stores with a server that is unreachable or refuses commands.");
}
