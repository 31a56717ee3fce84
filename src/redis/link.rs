//! One runtime's way to Redis, whatever the topology.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use redis::{Pipeline, RedisError, Value};

use super::address::Topology;
use super::cluster::Cluster;
use super::error::StoreError;
use super::health::Health;
use super::hub::Hub;
use super::node::{Context, Node, Replies, State, Traffic};
use super::sentinel::Sentinels;
use super::slots::is_elsewhere;
use super::supervisor::{Locator, Supervisor};
use super::{probe, subscriber};

enum Route {
    /// A single server, or the primary that the sentinels name.
    One(Supervisor),
    Cluster(Cluster),
}

pub(crate) struct Link {
    context: Arc<Context>,
    route: Route,
}

impl Link {
    pub(super) fn new(context: Arc<Context>) -> Self {
        let address = &context.dialer.address;
        let one = |name, locator| {
            let node = Node::new(&context, name);
            Route::One(Supervisor::new(node, locator))
        };
        let route = match &address.topology {
            Topology::Single => {
                one(address.nodes[0].to_string(), Locator::Fixed(address.nodes[0].clone()))
            }
            Topology::Sentinel { name } => {
                one(name.clone(), Locator::Sentinels(Sentinels::new(&context.dialer, name)))
            }
            Topology::Cluster => Route::Cluster(Cluster::new(context.clone())),
        };
        Self { context, route }
    }

    /// Sends commands whose keys are all in the hash slot of `key`.
    pub(crate) async fn send(
        &self,
        key: &str,
        traffic: Traffic,
        commands: &Pipeline,
    ) -> Result<Replies, StoreError> {
        match &self.route {
            Route::One(Supervisor { node, .. }) => {
                let replies = node.send(traffic, commands).await?;
                if replies.values.iter().any(is_elsewhere) {
                    return Err(node.leave_cluster_node(key));
                }
                Ok(replies)
            }
            Route::Cluster(cluster) => Box::pin(cluster.send(key, traffic, commands)).await,
        }
    }

    pub(crate) fn health(&self, key: impl FnOnce() -> String) -> Health {
        match &self.route {
            Route::One(supervisor) => supervisor.node.health(),
            Route::Cluster(cluster) => cluster.health(&key()),
        }
    }

    /// The health of the server that is worst off.
    pub(crate) fn worst_health(&self) -> Health {
        self.context.health.worst()
    }

    /// Whether a script may use keys of different hash slots. While the link connects, this waits.
    pub(crate) async fn is_one_server(&self) -> Result<bool, StoreError> {
        let Route::One(Supervisor { node, .. }) = &self.route else { return Ok(false) };
        if matches!(*node.state.borrow(), State::Connecting) {
            node.send(Traffic::Control, redis::pipe().cmd("PTTL").arg(node.probe_key())).await?;
        }
        Ok(self.is_known_one_server())
    }

    pub(crate) fn is_cluster(&self) -> bool {
        matches!(self.route, Route::Cluster(_))
    }

    pub(crate) fn is_known_one_server(&self) -> bool {
        let Route::One(Supervisor { node, .. }) = &self.route else { return false };
        matches!(&*node.state.borrow(), State::Up(connections) if connections.is_one_server)
    }

    pub(crate) async fn primaries(&self) -> Result<Vec<Arc<Node>>, StoreError> {
        match &self.route {
            Route::One(supervisor) => Ok(vec![supervisor.node.clone()]),
            Route::Cluster(cluster) => cluster.primaries().await,
        }
    }

    pub(crate) async fn primary_of(&self, key: &str) -> Result<Arc<Node>, StoreError> {
        match &self.route {
            Route::One(supervisor) => Ok(supervisor.node.clone()),
            Route::Cluster(cluster) => cluster.primary_of(key).await,
        }
    }

    /// Runs the probe on every primary, and fails if some keys have none.
    pub(crate) async fn probe(&self) -> Result<(), StoreError> {
        let nodes = self.primaries().await?;
        let checks = nodes
            .iter()
            .map(async |node| node.send(Traffic::Control, &node.probe_commands()).await);
        try_join_all(checks).await?;
        match &self.route {
            Route::Cluster(cluster) => cluster.check_coverage().await,
            Route::One(_) if self.is_known_one_server() => Ok(()),
            // This may be a cluster of one shard, which may have gained another since.
            Route::One(_) => {
                let keys = &self.context.probe.scattered_keys;
                self.send(&keys[0], Traffic::Values, &probe::reads(keys)).await?;
                Ok(())
            }
        }
    }

    /// Makes an error of a reply that the caller had no use for.
    pub(crate) fn value(&self, value: Option<Value>) -> Result<Value, StoreError> {
        let value = value.ok_or_else(StoreError::odd_reply)?;
        value.extract_error().map_err(|error| self.refusal(&error))
    }

    /// Converts an error, and keeps passwords out of its text.
    pub(crate) fn refusal(&self, error: &RedisError) -> StoreError {
        self.context.refusal(error)
    }

    /// Keeps the connections and the subscription alive until it is aborted.
    pub(super) async fn maintain(&self, hub: &Hub) {
        /// A link whose runtime is dropped in an outage must not count as degraded for ever.
        struct Forget<'a>(&'a Context);
        impl Drop for Forget<'_> {
            fn drop(&mut self) {
                self.0.health.forget();
            }
        }
        let _forget = Forget(&self.context);
        match &self.route {
            Route::One(supervisor) => self.maintain_one(supervisor, hub).await,
            Route::Cluster(cluster) => self.maintain_cluster(cluster, hub).await,
        }
    }

    async fn maintain_one(&self, supervisor: &Supervisor, hub: &Hub) {
        let Context { dialer, timeout, .. } = &*self.context;
        let dial = async || {
            let mut servers = supervisor.server.subscribe();
            let known =
                servers.wait_for(Option::is_some).await.ok().and_then(|server| server.clone());
            dialer.data_messages(known.as_ref().unwrap_or(&dialer.address.nodes[0])).await
        };
        let moved = async || {
            let _ = supervisor.server.subscribe().changed().await;
        };
        let announcements = async {
            if let Locator::Sentinels(sentinels) = &supervisor.locator {
                sentinels.listen(*timeout).await;
            }
        };
        tokio::join!(supervisor.run(), subscriber::run(hub, *timeout, dial, moved), announcements);
    }

    async fn maintain_cluster(&self, cluster: &Cluster, hub: &Hub) {
        let Context { dialer, timeout, .. } = &*self.context;
        let listened_to: Mutex<Option<Arc<Node>>> = Mutex::default();
        let dial = async || {
            // This waits for the first attempt to load the slots.
            let _ = cluster.primaries().await;
            // Every node gets every message, so any that is alive will do.
            let chosen = cluster.healthy_primary();
            *listened_to.lock() = chosen.as_ref().map(|primary| primary.node.clone());
            let endpoint =
                chosen.as_ref().map_or(&dialer.address.nodes[0], |primary| &primary.endpoint);
            dialer.data_messages(endpoint).await
        };
        let has_failed = || listened_to.lock().take_if(|node| node.is_gone()).is_some();
        let moved = async || {
            while !has_failed() {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        };
        tokio::join!(cluster.run(), subscriber::run(hub, *timeout, dial, moved));
    }
}
