//! Stops cache stampedes.
#![forbid(unsafe_code)]
#![warn(missing_docs, missing_debug_implementations, unreachable_pub)]

mod cache;
mod error;
mod http;
mod lock;
mod policy;
mod store;

pub use crate::cache::{Cache, CacheBuilder, Computed, Settings, Stats};
pub use crate::error::{ComputeError, Error};
pub use crate::http::{Credentials, ResponseBody, ResponseFuture, Stampede, StampedeLayer, Tags};
pub use crate::lock::{Lock, LockGuard};
pub use crate::policy::Policy;
pub use crate::store::{Store, StoreBuilder};
