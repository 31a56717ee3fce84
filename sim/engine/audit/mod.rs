//! Holds the verdicts of `verify_hits` and `shadow` against the truth.
//!
//! In an ordinary run each result has an id of its own, so any two differ. Here the [`client`]s read a
//! [`database`] that changes only by writes, on the same network and store.

mod client;
mod database;
mod stages;

pub(super) use self::stages::run;
