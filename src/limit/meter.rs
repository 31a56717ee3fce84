//! What an operator sees of the limit and the queue: statistics, metrics and log lines.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

#[cfg(feature = "metrics")]
use crate::gauge::{METADATA, Share};
use crate::stats::Stats;
use crate::store::Namespace;

/// A queue comes and goes many times a second. It is logged as over after this long without one.
const QUIET: Duration = Duration::from_secs(1);

#[cfg(feature = "metrics")]
const LIMIT: &str = "stampede_recompute_limit";
#[cfg(feature = "metrics")]
const QUEUED: &str = "stampede_queued_computes";
#[cfg(feature = "metrics")]
const QUEUE_SECONDS: &str = "stampede_queue_seconds";

pub(super) struct Meter {
    state: Arc<Mutex<State>>,
    #[cfg(feature = "metrics")]
    labels: Vec<metrics::Label>,
    #[cfg(feature = "metrics")]
    queued_gauge: Share,
}

struct State {
    namespace: Namespace,
    limit: Option<usize>,
    queued: usize,
    is_holding: bool,
    waits: u64,
    wait_time: Duration,
    spell: Option<Spell>,
}

/// A time in which computes are held back, from the first log line to the second.
struct Spell {
    began: Instant,
    /// `None` while computes are being held back.
    quiet_since: Option<Instant>,
    longest_queue: usize,
    task: AbortOnDropHandle<()>,
}

impl Meter {
    pub(super) fn new(namespace: &Namespace) -> Self {
        let state = State {
            namespace: namespace.clone(),
            limit: None,
            queued: 0,
            is_holding: false,
            waits: 0,
            wait_time: Duration::ZERO,
            spell: None,
        };
        #[cfg(feature = "metrics")]
        let labels = vec![metrics::Label::new("namespace", namespace.as_str().to_owned())];
        #[cfg(feature = "metrics")]
        let queued_gauge = Share::new(metrics::Key::from_parts(QUEUED, labels.clone()));
        #[cfg(feature = "metrics")]
        {
            describe_metrics();
            queued_gauge.set(0.0);
        }
        Self {
            state: Arc::new(Mutex::new(state)),
            #[cfg(feature = "metrics")]
            queued_gauge,
            #[cfg(feature = "metrics")]
            labels,
        }
    }

    pub(super) fn read_into(&self, stats: &mut Stats) {
        let state = self.state.lock();
        stats.recompute_limit = state.limit;
        stats.queued_now = state.queued;
        stats.queue_waits = state.waits;
        stats.queue_time = state.wait_time;
    }

    pub(super) fn set(&self, limit: Option<usize>, queued: usize, is_holding: bool) {
        let mut state = self.state.lock();
        if let Some(limit) = limit {
            self.set_limit(&mut state, limit);
        }
        self.set_queued(&mut state, queued);
        if std::mem::replace(&mut state.is_holding, is_holding) != is_holding {
            self.set_holding(&mut state, is_holding);
        }
    }

    fn set_limit(&self, state: &mut State, limit: usize) {
        state.limit = Some(limit);
        // The caches of a namespace share one limit, so this gauge is set and not added to.
        #[cfg(feature = "metrics")]
        metrics::with_recorder(|recorder| {
            let key = metrics::Key::from_parts(LIMIT, self.labels.clone());
            recorder.register_gauge(&key, &METADATA).set(limit as f64);
        });
    }

    fn set_queued(&self, state: &mut State, queued: usize) {
        if std::mem::replace(&mut state.queued, queued) == queued {
            return;
        }
        if let Some(spell) = &mut state.spell {
            spell.longest_queue = spell.longest_queue.max(queued);
        }
        #[cfg(feature = "metrics")]
        self.queued_gauge.set(queued as f64);
    }

    pub(super) fn count_wait(&self, time: Duration) {
        #[cfg(feature = "metrics")]
        metrics::histogram!(QUEUE_SECONDS, self.labels.clone()).record(time);
        let mut state = self.state.lock();
        state.waits += 1;
        // The program may have installed its recorder after it built the cache.
        #[cfg(feature = "metrics")]
        if state.waits == 1 {
            describe_metrics();
        }
        state.wait_time += time;
    }

    fn set_holding(&self, state: &mut State, is_holding: bool) {
        // The task is lost if its runtime ends.
        state.spell.take_if(|spell| spell.task.is_finished());
        if let Some(spell) = &mut state.spell {
            spell.quiet_since = if is_holding { None } else { Some(Instant::now()) };
        } else if is_holding && let Ok(runtime) = Handle::try_current() {
            tracing::warn!(
                namespace = state.namespace.as_str(),
                limit = state.limit,
                "the limit on computes is reached, so further ones are queued"
            );
            let task =
                AbortOnDropHandle::new(runtime.spawn(log_the_end(Arc::downgrade(&self.state))));
            let longest_queue = state.queued;
            state.spell =
                Some(Spell { began: Instant::now(), quiet_since: None, longest_queue, task });
        }
    }
}

#[cfg(feature = "metrics")]
fn describe_metrics() {
    metrics::describe_gauge!(LIMIT, "How many requests the fleet may have at the origin at once.");
    metrics::describe_gauge!(QUEUED, "Computes and other requests that are queued for a slot.");
    metrics::describe_histogram!(QUEUE_SECONDS, "Waits for a slot, with or without success.");
}

async fn log_the_end(state: Weak<Mutex<State>>) {
    loop {
        sleep(QUIET / 2).await;
        let Some(state) = state.upgrade() else { return };
        let mut state = state.lock();
        let is_over =
            |spell: &mut Spell| spell.quiet_since.is_some_and(|since| since.elapsed() >= QUIET);
        if let Some(spell) = state.spell.take_if(is_over) {
            let lasted = spell.quiet_since.map(|since| since - spell.began).unwrap_or_default();
            tracing::info!(
                namespace = state.namespace.as_str(),
                limit = state.limit,
                ?lasted,
                longest_queue = spell.longest_queue,
                "computes are no longer queued"
            );
            return;
        }
    }
}
