//! A tower layer that stops cache stampedes across processes.
//!
//! When a popular entry is missing or expired, one request in the whole fleet takes a lease in
//! Redis and computes it. The others wait for its answer, or get the stale copy. If Redis fails,
//! each process computes once for itself, and no request fails because of it.
//!
//! # In front of a service
//!
//! A hit skips everything inside the [`StampedeLayer`], so authentication goes outside it. A
//! request with credentials or an extension of an unknown type bypasses the cache, unless the key
//! says who asks. Every header that is not known to be harmless is in the key.
//!
//! ```
//! # use std::time::Duration;
//! use axum::{Router, middleware, routing::get};
//! use tower_stampede::{Cache, Policy, StampedeLayer, Store};
//! # async fn product() {}
//! # async fn orders() {}
//! # async fn authenticate(request: axum::extract::Request) -> axum::extract::Request { request }
//! # #[derive(Clone)] struct User { id: u64 }
//!
//! let cache = Cache::new(&Store::open("redis://127.0.0.1")?, "shop")?;
//! let layer = StampedeLayer::new(&cache, Policy::fresh_for(Duration::from_secs(30)));
//!
//! let catalog = Router::new().route("/products/{id}", get(product)).layer(layer.clone());
//! let account = Router::new()
//!     .route("/orders", get(orders))
//!     .layer(layer.per_user(|user: &User| user.id))
//!     .layer(middleware::map_request(authenticate));
//! let app: Router = catalog.merge(account);
//! # Ok::<(), tower_stampede::Error>(())
//! ```
//!
//! # Beyond the layer
//!
//! - [`Cache::get_or_compute`] gives any query the same protection, and
//!   [`Cache::get_or_compute_many`] a batch of them.
//! - [`Cache::invalidate_all`] invalidates keys, URLs and tags, and wins against a compute that is
//!   already under way.
//! - [`Lock`] guards a critical section.
//! - [`Cache::stats`] tells what happened, and [`Cache::shutdown`] hands leases over in a deploy.
//!
//! All of it needs a tokio runtime with its time and I/O drivers. The [`manual`] has the rules
//! and the limits; start with its [guide](manual::guide).
//!
//! # Features
//!
//! | Feature | Default | Effect |
//! |---|---|---|
//! | `axum` | on | Keys on the URL as it was before `Router::nest` took its prefix off. This is for axum 0.8; other routers need [`StampedeLayer::original_uri`]. |
//! | `tls` | off | `rediss://` URLs, on rustls. |
//! | `metrics` | off | Reports to the `metrics` facade. |
//! | `cli` | off | The command-line tool `stampede`, which [inspects and purges](manual::operations) a cache. Turns `tls` on. |
#![forbid(unsafe_code)]
#![warn(missing_docs, missing_debug_implementations, unreachable_pub)]

mod cache;
mod coherence;
mod config;
mod engine;
mod error;
#[cfg(feature = "metrics")]
mod gauge;
mod http;
mod limit;
mod lock;
mod near;
mod policy;
mod redis;
mod route;
mod shared_calls;
#[cfg(test)]
#[path = "../sim/engine/mod.rs"]
mod simulation;
mod stats;
mod store;
mod stripe;
mod upkeep;
mod values;

pub use crate::cache::{Cache, CacheBuilder, EntryState, Inspection};
pub use crate::config::Settings;
pub use crate::error::{ComputeError, Error};
pub use crate::http::{
    BodyRead, BodyReadLayer, CacheStatus, Credentials, Invalidations, RequestBody, ResponseBody,
    ResponseFuture, Stampede, StampedeLayer, Tags,
};
pub use crate::lock::{Lock, LockGuard};
pub use crate::policy::Policy;
pub use crate::redis::Login;
pub use crate::stats::Stats;
pub use crate::store::{Diagnosis, Store, StoreBuilder};
pub use crate::values::Computed;

/// The manual. These modules hold no code, and exist only in the documentation.
#[cfg(any(doc, doctest))]
pub mod manual {
    /// Makes a module of each page. A page links to another by a label, which its last lines define
    /// as a file. The first definition of a label wins, so those given here lead to the modules.
    macro_rules! pages {
        ($($module:ident $label:literal,)+) => {
            pages!(concat!($("[", $label, "]: crate::manual::", stringify!($module), "\n",)+); $($module $label)+);
        };
        ($links:expr; $($module:ident $label:literal)+) => {$(
            #[doc = concat!($links, "\n", include_str!(concat!("../docs/", $label, ".md")))]
            pub mod $module {}
        )+};
    }

    pages! {
        cold_starts "cold-starts",
        guide "guide",
        http "http",
        internals "internals",
        invalidation "invalidation",
        operations "operations",
        performance "performance",
        recipes "recipes",
    }
}

/// Makes doctests of the README's snippets.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
mod readme {}
