//! `get`, which reads a value without computing it.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use tokio::time::Instant;

use super::reading::{Fit, decode_body, first_target, fit, look_further, other_names};
use crate::cache::nesting::RunningCompute;
use crate::cache::{Cache, EntryCopy, Freshness, Name, Read, Source, Target};

/// What one search for a value has found.
struct Search<T> {
    value: Option<T>,
    /// An entry was passed over because of its integer types.
    has_other_integers: bool,
    /// An entry was passed over because it did not decode.
    has_unreadable: bool,
}

impl Cache {
    /// Returns the value stored under `key` if it may be served, and never computes or waits for a
    /// compute. Without Redis it returns what the near cache has.
    pub async fn get<T: DeserializeOwned + 'static>(&self, key: &str) -> Option<T> {
        if let Some(value) = self.get_near(key) {
            return Some(value);
        }
        let mut search = self.search(key, Fit::Exact).await;
        // An integer's type is often left to inference here.
        if search.value.is_none() && search.has_other_integers {
            search = self.search(key, Fit::OtherIntegers).await;
        }
        if search.value.is_none() && search.has_unreadable {
            self.engine.counters.count_unreadable::<T>();
        }
        search.value
    }

    fn get_near<T: DeserializeOwned + 'static>(&self, key: &str) -> Option<T> {
        let now = Instant::now();
        let copy = self.engine.near_hit(Name::of_value(key).as_bytes(), now)?;
        if fit::<T>(&copy) != Fit::Exact {
            return None;
        }
        let value = decode_body(&copy)?;
        self.engine.count_hit(&copy, Source::Near, now);
        Some(value)
    }

    /// Takes the first entry that fits at least as well as `worst`.
    async fn search<T: DeserializeOwned + 'static>(&self, key: &str, worst: Fit) -> Search<T> {
        let mut has_other_integers = false;
        let mut has_unreadable = false;
        let read = |copy: &Arc<EntryCopy>, _| {
            let fit = fit::<T>(copy);
            if fit > worst {
                has_other_integers |= fit == Fit::OtherIntegers;
            } else if let Some(value) = decode_body(copy) {
                return Read::Output(value);
            } else {
                has_unreadable = true;
            }
            look_further::<T, T>(copy)
        };
        let is_foreign = |copy: &EntryCopy| fit::<T>(copy) == Fit::OtherOutline;
        let target = self.start_of_search::<T>(key);
        let value = self.engine.peek(target, Freshness::Stale, is_foreign, read).await;
        Search { value, has_other_integers, has_unreadable }
    }

    /// A compute that looks at the value which it replaces has to start at its own name. Only then
    /// does the engine see that this value is no input.
    fn start_of_search<T: DeserializeOwned + 'static>(&self, key: &str) -> Arc<Target> {
        let engine = &self.engine;
        if let Some(running) = RunningCompute::current() {
            for name in other_names::<T>(key) {
                let target = name.target(&engine.namespace);
                if running.is_of(&engine.identity, target.key.variant) {
                    return target;
                }
            }
        }
        first_target::<T>(engine, key, Instant::now())
    }
}
