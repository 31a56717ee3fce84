//! Caching any serde value.

mod batch;
mod batch_job;
mod batch_run;
mod codec;
mod compare;
mod computed;
mod fingerprint;
mod get;
mod job;
mod reading;
mod shape;
mod single;
mod tokens;
mod trailer;

pub use self::computed::Computed;
