//! Runs a job's compute under its time-out, and keeps the result for the job's own caller.

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout;
use tracing::{Instrument, Span};

use super::findings::Findings;
use super::job::{ComputeInput, Job, Output};
use super::nesting::{CallSite, RunningCompute};
use super::outcome::Outcome;
use super::parts::Parts;
use super::permit::Permit;
use crate::coherence::EntryCopy;
use crate::config::Timeouts;
use crate::limit::{Kind, SlotSource};
use crate::route::Route;
use crate::stats::Counters;
use crate::store::Target;

/// A job that its caller and a flight can both reach.
pub(crate) struct SharedJob<J: Job> {
    pub job: Mutex<J>,
    /// Set when the compute has returned or panicked. It stays empty after a time-out.
    pub computed: Mutex<Option<Box<std::thread::Result<J::Computed>>>>,
    /// Notified when the compute has returned, panicked or timed out.
    pub finished: Notify,
    pub context: JobContext,
}

/// Where a job comes from.
pub(crate) struct JobContext {
    pub cache: Arc<Parts>,
    /// The compute, of any cache, that the caller runs inside.
    pub parent: Option<Arc<RunningCompute>>,
    pub slot_source: SlotSource,
    pub timeouts: Timeouts,
    pub counters: Arc<Counters>,
    /// Made when the job computes, since most jobs only wait.
    pub findings: OnceLock<Arc<Findings>>,
    pub span: Span,
    /// The job replaces a value that is still being served.
    pub is_refresh: bool,
    /// Set when the job is started.
    pub running: OnceLock<Arc<RunningCompute>>,
}

impl JobContext {
    pub(crate) fn findings(&self) -> &Arc<Findings> {
        self.findings.get_or_init(Arc::default)
    }

    fn call(&self) -> CallSite<'_> {
        CallSite {
            cache: &self.cache,
            parent: self.parent.as_ref(),
            parent_slot: self.slot_source.parent.as_ref(),
            timeout: self.timeouts.compute,
            is_refresh: self.is_refresh,
        }
    }
}

/// A [`SharedJob`] of any type.
pub(crate) trait AnyJob: Send + Sync {
    /// `replaces` is the copy that the compute replaces, and may revalidate.
    fn run(
        self: Arc<Self>,
        target: Arc<Target>,
        replaces: Option<Arc<EntryCopy>>,
        permit: Permit,
    ) -> BoxFuture<'static, Output>;

    fn context(&self) -> &JobContext;

    fn kind(&self) -> Kind;

    fn route(&self, target: &Target) -> Route;
}

impl<J: Job> SharedJob<J> {
    pub(crate) fn new(job: J, context: JobContext) -> Arc<Self> {
        Arc::new(Self {
            job: Mutex::new(job),
            computed: Mutex::default(),
            finished: Notify::new(),
            context,
        })
    }

    async fn compute(&self, input: ComputeInput) -> Output {
        let compute = AssertUnwindSafe(async {
            let compute = self.job.lock().compute(input);
            compute.await
        });
        let JobContext { cache, timeouts, .. } = &self.context;
        // In the shadow, the caller gets its own answer however long that takes.
        let limit = if cache.config.shadow { Duration::MAX } else { timeouts.compute };
        let Ok(result) = timeout(limit, compute.catch_unwind()).await else {
            return Outcome::TIMED_OUT.into();
        };
        match result {
            Ok((computed, output)) => {
                *self.computed.lock() = Some(Box::new(Ok(computed)));
                output
            }
            Err(panic) => {
                *self.computed.lock() = Some(Box::new(Err(panic)));
                Outcome::PANICKED.into()
            }
        }
    }
}

impl<J: Job> AnyJob for SharedJob<J> {
    fn run(
        self: Arc<Self>,
        target: Arc<Target>,
        replaces: Option<Arc<EntryCopy>>,
        permit: Permit,
    ) -> BoxFuture<'static, Output> {
        let key = &target.key;
        let running = RunningCompute::new(&self.context.call(), key.variant, permit);
        let _ = self.context.running.set(running.clone());
        // If our level is filtered out, the compute must still run inside the caller's span.
        let span = self.context.span.in_scope(|| {
            let namespace = key.namespace.as_str();
            tracing::info_span!("compute", namespace, key = %key.variant, ?permit).or_current()
        });
        let findings = self.context.findings().clone();
        let input = ComputeInput { findings, target, copy: replaces, permit };
        let this_compute = running.clone();
        let run = async move {
            let mut output = self.compute(input).await;
            this_compute.note_return();
            // Its caller may not get the value from an entry, which would have brought these tags.
            match &output {
                Output::Ended(Outcome::Value(draft)) => this_compute.add_own_tags(&draft.tags),
                Output::Streaming(stream) => this_compute.add_own_tags(&stream.head.tags),
                Output::Ended(_) => {}
            }
            self.finished.notify_one();
            if let Output::Streaming(stream) = &mut output
                && let Some(pump) = stream.pump.take()
            {
                tokio::spawn(this_compute.around(pump).in_current_span());
            }
            output
        };
        Box::pin(running.around(run).instrument(span))
    }

    fn context(&self) -> &JobContext {
        &self.context
    }

    fn kind(&self) -> Kind {
        J::KIND
    }

    fn route(&self, target: &Target) -> Route {
        self.job.lock().route(target)
    }
}
