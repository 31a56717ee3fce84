//! The right to compute, as a door sees it.

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::{Semaphore, oneshot};
use tracing::Instrument;

use super::engine::Engine;
use super::name::Target;
use super::snapshot::Snapshot;
use crate::policy::Lifetime;
use crate::store::{Digest, Failure};

/// A value that a compute offers for storing.
pub(crate) struct Draft {
    /// The permit's own target, or another of its family.
    pub target: Arc<Target>,
    pub lifetime: Lifetime,
    pub early_refresh: bool,
    pub tags: Vec<Digest>,
    pub meta: Bytes,
    pub body: Vec<Bytes>,
    /// The `meta` of an entry that leads callers to `target` from where they look first.
    pub signpost: Bytes,
}

pub(crate) enum Ending {
    /// If it is stale on arrival it is kept, but every caller runs its own.
    Value(Box<Draft>),
    Failed(Failure),
    Unshareable,
    /// Turned down for this caller. `gone` if the old copy must not be served any more.
    Declined {
        gone: bool,
    },
}

type Report = (Ending, oneshot::Sender<bool>);

/// Dropping it unfinished frees the lease, and the waiters look again.
pub(crate) struct Permit {
    pub engine: Arc<Engine>,
    pub target: Arc<Target>,
    /// The copy that this compute replaces.
    pub copy: Option<Arc<Snapshot>>,
    report: oneshot::Sender<Report>,
}

/// A compute that the present task runs, or runs for.
struct Ancestor {
    engine: Arc<Engine>,
    variant: Digest,
    parent: Option<Arc<Ancestor>>,
    /// Its slot, which it lends to one nested compute at a time.
    loan: Arc<Semaphore>,
}

tokio::task_local! {
    static COMPUTE: Arc<Ancestor>;
}

impl Permit {
    pub(super) fn new(
        engine: Arc<Engine>,
        target: Arc<Target>,
        copy: Option<Arc<Snapshot>>,
    ) -> (Self, oneshot::Receiver<Report>) {
        let (report, reported) = oneshot::channel();
        (Self { engine, target, copy, report }, reported)
    }

    /// Runs the compute in a task of its own, which outlives the caller.
    pub(crate) fn spawn<F>(self, compute: impl FnOnce(Self) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let variant = self.target.key.variant;
        let span = tracing::info_span!("compute", namespace = self.engine.namespace.as_str(), key = %variant);
        // With our level filtered out, the caller's span must still come along.
        let span = span.or_current();
        let (engine, target) = (self.engine.clone(), self.target.clone());
        tokio::spawn(as_compute(engine, &target, compute(self)).instrument(span));
    }

    /// Returns when the lease is free and the waiters are told. Says whether the ending counted,
    /// which it does not after an invalidation or the loss of the lease.
    pub(crate) async fn finish(self, ending: Ending) -> bool {
        let (reply, replied) = oneshot::channel();
        let _ = self.report.send((ending, reply));
        replied.await.unwrap_or(false)
    }
}

/// Lets the calls inside `work` know that they are nested.
pub(super) fn as_compute<F: Future>(
    engine: Arc<Engine>,
    target: &Target,
    work: F,
) -> impl Future<Output = F::Output> + use<F> {
    let (parent, loan) = (COMPUTE.try_with(Arc::clone).ok(), Arc::new(Semaphore::new(1)));
    COMPUTE.scope(Arc::new(Ancestor { engine, variant: target.key.variant, parent, loan }), work)
}

/// Whether this task works for a compute of this very variant.
pub(super) fn is_computing(engine: &Arc<Engine>, variant: Digest) -> bool {
    nearest(engine, |ancestor| (ancestor.variant == variant).then_some(())).is_some()
}

/// The slot of the compute that this task works for.
pub(super) fn parents_slot(engine: &Arc<Engine>) -> Option<Arc<Semaphore>> {
    nearest(engine, |ancestor| Some(ancestor.loan.clone()))
}

fn nearest<T>(engine: &Arc<Engine>, pick: impl Fn(&Ancestor) -> Option<T>) -> Option<T> {
    let search = |this: &Arc<Ancestor>| {
        std::iter::successors(Some(this), |ancestor| ancestor.parent.as_ref())
            .filter(|ancestor| Arc::ptr_eq(&ancestor.engine, engine))
            .find_map(|ancestor| pick(ancestor))
    };
    COMPUTE.try_with(search).ok()?
}
