//! A Redis client: connections, Sentinel, Cluster, TLS, health and subscriptions.
//!
//! It gets a command to the right server, and knows nothing of caches. The cache's own commands and
//! Lua scripts are in `store/redis/`, which uses this client and gives it a [`Probe`].

mod activity;
mod address;
mod client;
mod cluster;
mod connection;
mod dial;
mod error;
mod health;
mod hub;
mod link;
mod login;
mod node;
mod probe;
mod sentinel;
mod slots;
mod subscriber;
mod supervisor;
mod tls;

pub(crate) use self::client::{Client, Options};
pub(crate) use self::dial::within_limit;
pub(crate) use self::error::{StoreError, StoreErrorKind};
pub(crate) use self::health::Health;
pub(crate) use self::hub::{Hub, Subscription, Watch};
pub(crate) use self::link::Link;
pub use self::login::Login;
pub(crate) use self::login::LoginSource;
pub(crate) use self::node::{Node, Replies, Traffic};
pub(crate) use self::probe::Probe;
pub(crate) use self::slots::{SLOTS, slot_of};
pub(crate) use self::tls::{ClientCertificate, Pem, TlsOptions, read_file};
