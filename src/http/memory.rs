//! What a layer and its clones learn from their traffic. All of it is bounded, and safe to lose.

use std::sync::Arc;

use quick_cache::DefaultHashBuilder;
use quick_cache::sync::Cache;

use super::advice::Advice;
use crate::store::Digest;

const MAX_NESTED_ROUTES: usize = 10_000;
const MAX_SIGHTINGS: usize = 1000;

pub(crate) struct Memory {
    /// The routes on which a layer further in has decided, by their hash.
    pub nested_routes: Cache<u64, ()>,
    pub route_hasher: DefaultHashBuilder,
    /// The variants whose last response showed its caller's address.
    pub sightings: Cache<Digest, Sighting>,
    pub advice: Advice,
}

/// A response has shown this address of its caller.
#[derive(Clone)]
pub(crate) struct Sighting {
    pub address: Arc<str>,
    /// The response before it showed another, so every caller gets a page of its own.
    pub depends_on_address: bool,
}

impl Default for Memory {
    fn default() -> Self {
        Self {
            nested_routes: Cache::new(MAX_NESTED_ROUTES),
            route_hasher: DefaultHashBuilder::default(),
            sightings: Cache::new(MAX_SIGHTINGS),
            advice: Advice::default(),
        }
    }
}
