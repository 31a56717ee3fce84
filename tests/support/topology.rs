//! Sentinel and Cluster, on real servers.

use std::collections::HashMap;

use super::{Redis, until};

fn hosts(servers: &[Redis]) -> String {
    let hosts: Vec<_> = servers.iter().map(|server| format!("127.0.0.1:{}", server.port)).collect();
    hosts.join(",")
}

async fn until_in_sync(replica: &Redis) {
    until("a replica is in sync", async || replica.info("master_link_status") == "up").await;
}

pub struct Sentinels {
    pub primary: Redis,
    pub replica: Redis,
    pub sentinels: Vec<Redis>,
}

impl Sentinels {
    pub async fn start() -> Self {
        Self::configured("").await
    }

    /// `common` is part of every server's configuration.
    pub async fn configured(common: &str) -> Self {
        let primary = Redis::configured(common, &[]).await;
        let replica =
            Redis::configured(&format!("{common}\nreplicaof 127.0.0.1 {}", primary.port), &[])
                .await;
        until_in_sync(&replica).await;
        let lines = format!(
            "{common}\nsentinel monitor main 127.0.0.1 {} 2\n\
             sentinel down-after-milliseconds main 2000\n\
             sentinel failover-timeout main 4000",
            primary.port
        );
        let mut sentinels = Vec::new();
        for _ in 0..3 {
            sentinels.push(Redis::configured(&lines, &["--sentinel"]).await);
        }
        let knows_all = |sentinel: &Redis| {
            let main: HashMap<String, String> = sentinel.ask("SENTINEL MASTER main");
            let replicas: Vec<HashMap<String, String>> = sentinel.ask("SENTINEL REPLICAS main");
            main["num-other-sentinels"] == "2"
                && replicas.iter().any(|replica| replica["master-link-status"] == "ok")
        };
        until("the sentinels know all", async || sentinels.iter().all(knows_all)).await;
        Self { primary, replica, sentinels }
    }

    pub fn url(&self) -> String {
        format!("redis+sentinel://{}/main/2", hosts(&self.sentinels))
    }

    pub async fn until_replica_is_primary(&self) {
        let agrees = |sentinel: &Redis| {
            let (_, port): (String, u16) = sentinel.ask("SENTINEL GET-MASTER-ADDR-BY-NAME main");
            port == self.replica.port
        };
        until("the failover is done", async || self.sentinels.iter().all(agrees)).await;
    }
}

/// Three primaries, then their replicas in the same order.
pub struct Cluster {
    pub nodes: Vec<Redis>,
}

impl Cluster {
    pub async fn start() -> Self {
        Self::configured("").await
    }

    /// `common` is part of every server's configuration.
    pub async fn configured(common: &str) -> Self {
        let mut nodes = Vec::new();
        for epoch in 1..=6 {
            let lines =
                "cluster-enabled yes\ncluster-node-timeout 3000\ncluster-replica-validity-factor 0";
            let node = Redis::configured(&format!("{common}\n{lines}"), &[]).await;
            node.run(&format!("CLUSTER SET-CONFIG-EPOCH {epoch}"));
            nodes.push(node);
        }
        for (index, node) in nodes.iter().enumerate() {
            let slots = (0..16384).filter(|slot| Self::first_owner(*slot) == index);
            let slots: String = slots.map(|slot| format!(" {slot}")).collect();
            if index < 3 {
                node.run(&format!("CLUSTER ADDSLOTS{slots}"));
            }
            for other in &nodes[..index] {
                node.run(&format!("CLUSTER MEET 127.0.0.1 {}", other.port));
            }
        }
        for (primary, replica) in nodes.iter().zip(&nodes[3..]) {
            let id: String = primary.ask("CLUSTER MYID");
            let follows = async || replica.try_run::<()>(&["CLUSTER", "REPLICATE", &id]).is_ok();
            until("a replica knows its primary", follows).await;
        }
        for replica in &nodes[3..] {
            until_in_sync(replica).await;
        }
        let is_ready = |node: &Redis| {
            node.ask::<String>("CLUSTER INFO").contains("cluster_state:ok")
                && node.ask::<String>("CLUSTER NODES").matches("slave").count() == 3
        };
        until("the cluster is ready", async || nodes.iter().all(is_ready)).await;
        Self { nodes }
    }

    pub fn url(&self) -> String {
        format!("redis+cluster://{}", hosts(&self.nodes[..3]))
    }

    pub fn first_owner(slot: usize) -> usize {
        slot * 3 / 16384
    }

    /// Moves a slot one key at a time, running `between` while it is split.
    pub async fn migrate(&self, slot: usize, mut between: impl AsyncFnMut()) {
        let owner = Self::first_owner(slot);
        let from = &self.nodes[owner];
        let to = &self.nodes[(owner + 1) % 3];
        let [from_id, to_id] = [from, to].map(|node| node.ask::<String>("CLUSTER MYID"));
        to.run(&format!("CLUSTER SETSLOT {slot} IMPORTING {from_id}"));
        from.run(&format!("CLUSTER SETSLOT {slot} MIGRATING {to_id}"));
        while let [key] = &from.ask::<Vec<String>>(&format!("CLUSTER GETKEYSINSLOT {slot} 1"))[..] {
            from.run(&format!("MIGRATE 127.0.0.1 {} {key} 0 5000 REPLACE", to.port));
            between().await;
        }
        for node in [to, from, &self.nodes[(owner + 2) % 3]] {
            node.run(&format!("CLUSTER SETSLOT {slot} NODE {to_id}"));
        }
    }
}
