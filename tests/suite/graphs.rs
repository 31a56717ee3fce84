//! Within one outer call, each input is computed once, however often it is invalidated meanwhile.

use std::sync::Arc;

use futures_util::future::{BoxFuture, join};
use tower_stampede::{Cache, Computed};

use crate::support::*;

crate::on_both_stores!(
    a_graph_of_shared_inputs_is_computed_once_while_its_leaf_is_written,
    a_later_caller_gets_nothing_that_was_built_from_a_reused_input,
    a_compute_reads_its_own_writes,
);

#[derive(Clone, Copy, Debug)]
enum Reads {
    InTurn,
    Together,
    AsBatch,
}

/// Each of the two values of a level is built from both values of the level below.
struct Graph {
    cache: Cache,
    writer: Cache,
    reads: Reads,
    is_soft: bool,
    computes: Gate,
}

impl Graph {
    fn read(self: &Arc<Self>, level: usize, side: usize) -> BoxFuture<'static, usize> {
        let graph = self.clone();
        let cache = self.cache.clone();
        let compute = async move || Ok::<_, ()>(graph.compute(level).await);
        Box::pin(async move {
            cache.get_or_compute(&format!("{level} {side}"), LASTING, compute).await.unwrap()
        })
    }

    fn read_level(self: &Arc<Self>, level: usize) -> BoxFuture<'static, usize> {
        let graph = self.clone();
        let load = move |keys: Vec<String>| {
            let graph = graph.clone();
            async move {
                let value = graph.compute(level).await;
                Ok::<Vec<_>, ()>(keys.into_iter().map(|key| (key, value)).collect())
            }
        };
        let cache = self.cache.clone();
        let keys = [0, 1].map(|side| format!("{level} {side}"));
        Box::pin(async move {
            cache.get_or_compute_many(keys, LASTING, load).await.unwrap().into_values().sum()
        })
    }

    async fn compute(self: Arc<Self>, level: usize) -> usize {
        self.computes.pass().await;
        let Some(below) = level.checked_sub(1) else { return 1 };
        let sum = match self.reads {
            Reads::InTurn => self.read(below, 0).await + self.read(below, 1).await,
            Reads::Together => {
                let (left, right) = join(self.read(below, 0), self.read(below, 1)).await;
                left + right
            }
            Reads::AsBatch => self.read_level(below).await / 2 + self.read(below, 1).await,
        };
        tokio::spawn(async move { self.write_leaf().await }).await.unwrap();
        sum
    }

    async fn write_leaf(&self) {
        if self.is_soft {
            self.writer.mark_stale("0 0").await.unwrap();
        } else {
            self.writer.invalidate("0 0").await.unwrap();
        }
    }
}

async fn a_graph_of_shared_inputs_is_computed_once_while_its_leaf_is_written(world: World) {
    for reads in [Reads::InTurn, Reads::Together, Reads::AsBatch] {
        for is_soft in [false, true] {
            let cache = world.cache_with(|cache| cache.serve_marked_stale(false));
            cache.clear().await.unwrap();
            let computes = Gate::default();
            let graph = Arc::new(Graph { cache, writer: world.cache(), reads, is_soft, computes });
            assert_eq!(soon(graph.read(8, 0)).await, 256);
            let once_each = if matches!(reads, Reads::AsBatch) { 9 } else { 17 };
            assert_eq!(graph.computes.calls(), once_each, "{reads:?}, soft: {is_soft}");
            assert_eq!(graph.cache.get::<usize>("8 0").await, None);
        }
    }
}

/// 1. The outer compute reads level 0.
/// 2. The row is written, and level 0 invalidated.
/// 3. The outer compute asks for level 1, and then another caller does.
/// 4. Level 1 is built from the old level 0, which only the outer call may get.
async fn a_later_caller_gets_nothing_that_was_built_from_a_reused_input(world: World) {
    let caches = [world.cache_with(|cache| cache.max_local_computes(1))];
    let chain = Chain::new(&caches[0], Via::Values);
    let gate = Gate::closed();
    let held = gate.clone();
    let inner = chain.clone();
    let compute = async move || {
        inner.try_read(0).await?;
        held.pass().await;
        inner.try_read(1).await
    };
    let cache = caches[0].clone();
    let outer = tokio::spawn(async move { cache.get_or_compute("outer", LASTING, compute).await });
    gate.reached(1).await;
    chain.row.write();
    caches[0].invalidate("level 0").await.unwrap();
    // It waits for the only slot, so it has arrived before the compute of level 1 begins.
    let later = tokio::spawn(chain.try_read(1));
    until_waiting(&caches, 1).await;
    gate.open();
    assert_eq!(soon(outer).await.unwrap(), Ok(0));
    assert_eq!(soon(later).await.unwrap(), Ok(1));
}

async fn a_compute_reads_its_own_writes(world: World) {
    let cache = world.cache();
    let chain = Chain::new(&cache, Via::Values);
    let compute = async move || {
        let before = chain.try_read(1).await?;
        chain.row.write();
        chain.cache.invalidate_tag("row").await.unwrap();
        let after = chain.try_read(1).await?;
        chain.cache.set_with("level 0", Computed::new(LASTING, 7_usize)).await.unwrap();
        Ok::<_, ()>([before, after, chain.try_read(1).await?])
    };
    assert_eq!(cache.get_or_compute("outer", LASTING, compute).await, Ok([0, 1, 7]));
}
