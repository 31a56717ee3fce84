//! Callers of `get_or_compute`.

use futures_util::future::{FutureExt, LocalBoxFuture};
use tokio_util::task::AbortOnDropHandle;
use tower_stampede::{Cache, Computed, Policy};

use super::{Gate, HOUR, Redis, soon, until};

pub const LASTING: Policy = Policy::fresh_for(HOUR);

/// Starts at once to ask for `key`, whose value is the number of its call at `gate`.
pub fn count(cache: &Cache, key: &str, gate: &Gate) -> LocalBoxFuture<'static, usize> {
    count_tagged(cache, key, &[], gate)
}

pub fn count_tagged(
    cache: &Cache,
    key: &str,
    tags: &'static [&'static str],
    gate: &Gate,
) -> LocalBoxFuture<'static, usize> {
    let cache = cache.clone();
    let key = key.to_owned();
    let gate = gate.clone();
    let compute = async move || {
        let value = Computed::new(LASTING, gate.pass().await);
        Ok::<_, String>(tags.iter().fold(value, |value, tag| value.tag(tag)))
    };
    let task = tokio::spawn(async move { cache.get_or_compute_with(&key, compute).await });
    soon(AbortOnDropHandle::new(task)).map(|result| result.unwrap().unwrap()).boxed_local()
}

/// Returns once so many callers wait, and every flight has heard from the store.
pub async fn until_waiting(caches: &[Cache], count: usize) {
    let waiters = || caches.iter().map(|cache| cache.stats().waiters_now).sum::<usize>();
    until(&format!("{count} wait"), async || waiters() == count).await;
    for cache in caches {
        // On one thread, flights send their calls before this and hear back before it.
        let _ = cache.mark_stale("a key that nobody uses").await;
    }
}

/// Returns once at least so many stores hear the invalidations of the namespace `test`.
pub async fn until_listening(redis: &Redis, stores: usize) {
    until("they listen", async || redis.subscribers("stampede:1:test:invalidated") >= stores).await;
}
