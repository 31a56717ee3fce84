//! What goes wrong during a run, and the servers that it happens to.

use std::ops::Range;
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};

use crate::contender::Contender;
use crate::support::{Cluster, Redis, Relay, ms, secs};

#[derive(Clone, Copy, PartialEq)]
pub enum Trouble {
    /// The origin never answers the calls that begin in this time.
    Unanswered(Duration),
    /// The origin gives a 504 after 2 s.
    SlowErrors,
    ReadOnly,
    SlotMoves,
    FrozenRedis,
    Restart,
    FrozenProcess,
    KilledProcess,
    /// The first process has had all requests. It is killed, and the second gets them.
    Deploy,
}

pub enum Stores {
    One { redis: Box<Redis>, relay: Option<Relay> },
    Cluster(Cluster),
}

impl Stores {
    pub async fn start(distance: Duration, trouble: Option<Trouble>) -> Self {
        if trouble == Some(Trouble::SlotMoves) {
            return Self::Cluster(Cluster::start().await);
        }
        let redis = Box::new(Redis::start().await);
        let relay = (!distance.is_zero()).then(|| Relay::to(redis.port, distance, 1000));
        Self::One { redis, relay }
    }

    pub fn url(&self) -> String {
        match self {
            Self::One { redis, relay } => relay.as_ref().map_or(redis.url(), Relay::url),
            Self::Cluster(cluster) => cluster.url(),
        }
    }
}

impl Trouble {
    pub fn time(self) -> Range<Duration> {
        let begins = if self == Self::Deploy { secs(30) } else { secs(7) };
        let lasts = match self {
            Self::Unanswered(time) => time,
            Self::ReadOnly | Self::SlotMoves => secs(7),
            _ => secs(6),
        };
        begins..begins + lasts
    }

    /// Whether a load balancer would take the first process out.
    pub fn stops_first_process(self) -> bool {
        matches!(self, Self::FrozenProcess | Self::KilledProcess | Self::Deploy)
    }

    pub async fn make(self, began: Instant, stores: &mut Stores, first: &mut Contender) {
        sleep_until(began + self.time().start).await;
        let end = began + self.time().end;
        match (self, stores) {
            (Self::ReadOnly, Stores::One { redis, .. }) => {
                redis.run("CONFIG SET min-replicas-to-write 1");
                sleep_until(end).await;
                redis.run("CONFIG SET min-replicas-to-write 0");
            }
            (Self::FrozenRedis, Stores::One { redis, .. }) => {
                redis.process.freeze();
                sleep_until(end).await;
                redis.process.thaw();
            }
            (Self::Restart, Stores::One { redis, .. }) => {
                redis.process.kill();
                sleep(ms(500)).await;
                redis.restart().await;
            }
            (Self::SlotMoves, Stores::Cluster(cluster)) => {
                let slot = cluster.nodes[0].ask("CLUSTER KEYSLOT {proxy}");
                cluster.migrate(slot, async || sleep_until(end).await).await;
            }
            (Self::FrozenProcess, _) => {
                first.process.freeze();
                sleep_until(end).await;
                first.process.thaw();
            }
            (Self::KilledProcess | Self::Deploy, _) => first.process.kill(),
            _ => {}
        }
    }
}
