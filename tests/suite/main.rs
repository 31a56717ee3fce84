//! The tests that need servers. They are one binary, so that they link once.

#[path = "../support/mod.rs"]
mod support;

mod avalanche;
mod batches;
mod body_reads;
mod busy_redis;
mod cli;
mod coherence;
mod defaults;
mod endings;
mod examples;
mod failed_computes;
mod fleet;
mod format;
mod grpc;
mod http_answers;
mod http_bodies;
mod http_keys;
mod http_sharing;
mod http_stacks;
mod http_storing;
mod http_writes;
mod invalidation;
mod lock;
mod logins;
mod nesting;
mod observability;
mod outages;
mod overload;
mod purges;
mod recorders;
mod round_trips;
mod runtimes;
mod services;
mod settings;
mod shards;
mod shutdown;
mod standing_in;
mod tenants;
mod threads;
mod tls;
mod topologies;
mod twemproxy;
mod values;
