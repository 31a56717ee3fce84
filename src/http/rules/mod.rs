//! HTTP's rules for caches, as pure functions. [`judge`] says whether a response may be stored.

pub(super) mod conditional;
pub(super) mod control;
pub(super) mod etag;
pub(super) mod fields;
pub(super) mod grpc;
pub(super) mod request;
mod status;
mod storing;
#[cfg(test)]
mod tests;
pub(super) mod tokens;

pub(super) use self::status::is_failure;
pub(super) use self::storing::{Context, Storable, judge, outcome_if_unstored};
