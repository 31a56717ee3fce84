//! `get`, which reads a value without computing it.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use tokio::time::Instant;

use super::reading::{
    Fit, decode_body, first_target, fit, look_further, near_hit, other_names, selector,
};
use crate::cache::Cache;
use crate::coherence::{EntryCopy, Freshness};
use crate::engine::{Read, RunningCompute, Source};
use crate::store::Target;

impl Cache {
    /// Returns the value stored under `key` if it may be served, and never computes or waits for a
    /// compute. Without Redis it returns what the near cache has.
    pub async fn get<T: DeserializeOwned + 'static>(&self, key: &str) -> Option<T> {
        if let Some(value) = self.get_near(key) {
            return Some(value);
        }
        let mut is_unreadable = false;
        // An integer's type is often left to inference here, so any will do.
        let is_foreign = |copy: &EntryCopy| fit::<T>(copy) == Fit::OtherOutline;
        let read = |copy: &Arc<EntryCopy>, _| {
            if !is_foreign(copy) {
                if let Some(value) = decode_body(copy) {
                    return Read::Output(value);
                }
                is_unreadable = true;
            }
            look_further::<T, T>(copy)
        };
        let target = self.start_of_search::<T>(key);
        let on_miss = |target: &Arc<Target>, read| {
            if tracing::enabled!(tracing::Level::DEBUG) {
                self.engine.log_miss(target, read, selector(target));
            }
        };
        let value = self.engine.peek(target, Freshness::Stale, is_foreign, read, on_miss).await;
        if value.is_none() && is_unreadable {
            self.engine.counters.count_unreadable::<T>();
        }
        // In the shadow, the hit is only counted.
        value.filter(|_| !self.engine.config.shadow)
    }

    /// Returns a near copy's value, if that has exactly the type's shape.
    fn get_near<T: DeserializeOwned + 'static>(&self, key: &str) -> Option<T> {
        let now = Instant::now();
        let read = |copy: &EntryCopy| {
            if fit::<T>(copy) == Fit::Exact { decode_body(copy) } else { None }
        };
        let (copy, value) = near_hit::<T, T>(&self.engine, key, now, read)?;
        self.engine.count_hit(&copy, Source::Near, now);
        Some(value)
    }

    /// A compute that looks at the value which it replaces has to start at its own name. Only then
    /// does the engine see that this value is no input.
    fn start_of_search<T: DeserializeOwned + 'static>(&self, key: &str) -> Arc<Target> {
        let engine = &self.engine;
        if let Some(running) = RunningCompute::current() {
            for name in other_names::<T>(key) {
                let target = name.target(&engine.namespace);
                if running.is_of(&engine.parts, target.key.variant) {
                    return target;
                }
            }
        }
        first_target::<T>(engine, key, Instant::now())
    }
}
