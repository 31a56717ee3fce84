//! The Redis back end: the commands and Lua scripts that carry out each [`Call`].
//!
//! It decides what to send. The client in [`crate::redis`] has the connections, and finds the server.

mod commands;
mod dependencies;
mod downloads;
mod handover;
mod inspect;
mod invalidations;
mod leases;
mod runs;
mod script;
mod shares;
mod transfer;

use std::sync::Arc;

use futures_util::future::BoxFuture;

use self::downloads::Downloads;
use super::backend::{Backend, Scope};
use super::call::Call;
use super::keys::{Digest, PROBE};
use super::reply::Reply;
use crate::error::Error;
use crate::redis::{Client, Health, Hub, Options, Probe, StoreError};

pub(super) struct Redis {
    client: Client,
    downloads: Downloads,
}

impl Redis {
    pub(super) fn open(url: &str, options: Options) -> Result<Self, Error> {
        Ok(Self { client: Client::open(url, options, probe())?, downloads: Downloads::default() })
    }
}

fn probe() -> Probe {
    // Digests, because some proxies put keys with similar names on the same shard.
    let scattered_keys = (0..32).map(|index| format!("{PROBE}:{}", Digest::of([index]))).collect();
    Probe { key: PROBE, script: include_str!("scripts/probe.lua"), scattered_keys }
}

impl Backend for Redis {
    fn call(&self, call: Call) -> BoxFuture<'_, Result<Reply, StoreError>> {
        Box::pin(async move { commands::run(&self.client.link(), &self.downloads, &call).await })
    }

    fn hub(&self) -> &Arc<Hub> {
        self.client.hub()
    }

    fn connects(&self) -> u64 {
        self.client.connects()
    }

    fn is_one_server(&self) -> bool {
        self.client.link().is_known_one_server()
    }

    fn health(&self, scope: Scope<'_>) -> Health {
        let Some(link) = self.client.existing_link() else { return Health::Healthy };
        match scope {
            Scope::All => link.worst_health(),
            Scope::Key(key) => link.health(|| key.epoch()),
            Scope::Invalidation(namespace, what) => link.health(|| what.record(namespace)),
            Scope::Tags(namespace) => link.health(|| namespace.tags()),
        }
    }
}
