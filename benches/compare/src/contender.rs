//! Starts a contender as a process.

use std::net::SocketAddr;
use std::process::Command;

use clap::ValueEnum;
use tempfile::TempDir;

use crate::support::{Client, Herd, Process, Redis, Upstream, free_port, until};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Kind {
    Bare,
    /// The floor for any HTTP cache: a layer that only adds `Age` and `Cache-Status`.
    BareWithHeaders,
    Stampede,
    StampedeNearOff,
    Moka,
    TowerHttpCacheMemory,
    TowerHttpCacheRedis,
    HitboxMemory,
    HitboxRedis,
    Recipe,
    /// GET and SET, with no lock.
    CacheAside,
    Nginx,
    Varnish,
}

impl Kind {
    pub fn name(self) -> String {
        self.to_possible_value().unwrap().get_name().to_owned()
    }
}

pub struct Contender {
    pub process: Process,
    pub address: SocketAddr,
    pub client: Client,
    kind: Kind,
    _folder: TempDir,
}

impl Contender {
    /// `cores` is as for `taskset`. nginx and Varnish take no `flags`, and need an `upstream`.
    pub async fn start(
        kind: Kind,
        redis: &str,
        upstream: Option<SocketAddr>,
        cores: &str,
        flags: &str,
    ) -> Self {
        let (address, folder) =
            (SocketAddr::from(([127, 0, 0, 1], free_port())), tempfile::tempdir().unwrap());
        let mut command = Command::new("taskset");
        command.args(["-c", cores]).current_dir(&folder);
        match kind {
            Kind::Nginx => {
                let settings = include_str!("nginx.conf").replace("LISTEN", &address.to_string());
                let settings = settings.replace("UPSTREAM", &upstream.unwrap().to_string());
                std::fs::write(folder.path().join("nginx.conf"), settings).unwrap();
                command
                    .args(["nginx", "-e", "stderr", "-c", "nginx.conf", "-p"])
                    .arg(folder.path());
            }
            Kind::Varnish => {
                command.args(
                    "varnishd -F -j none -T none -t 3600 -s malloc,64m -p thread_pools=1"
                        .split(' '),
                );
                command.args(["-a", &address.to_string(), "-b", &upstream.unwrap().to_string()]);
                command.arg("-n").arg(folder.path());
            }
            _ => {
                command.arg(std::env::current_exe().unwrap());
                command.args(["serve", &kind.name(), &address.to_string(), redis]);
                command.args(upstream.map(|upstream| format!("--upstream={upstream}")));
                command.args(flags.split_whitespace());
            }
        }
        let mut process = Process::spawn(&mut command);
        until("a contender listens", async || {
            assert!(!process.has_ended(), "{kind:?} ended:\n{}", process.output());
            tokio::net::TcpStream::connect(address).await.is_ok()
        })
        .await;
        Self {
            process,
            address,
            client: Client::new(address, Default::default()),
            kind,
            _folder: folder,
        }
    }
}

impl Drop for Contender {
    /// Killing Varnish would leave its child behind.
    fn drop(&mut self) {
        if self.kind == Kind::Varnish {
            self.process.terminate();
            while !self.process.has_ended() {
                std::thread::sleep(crate::support::ms(10));
            }
        }
    }
}

/// Four processes of one kind, in front of one origin.
pub struct Four {
    pub members: Vec<Contender>,
    pub origin: Upstream,
}

impl Four {
    pub async fn start(kind: Kind, redis: &str, flags: &str) -> Self {
        let origin = Upstream::start();
        let start = |_| Contender::start(kind, redis, Some(origin.server.address), "0,1", flags);
        let members = futures_util::future::join_all((0..4).map(start)).await;
        for member in &members {
            member.client.get("/warm-up").await;
        }
        Self { members, origin }
    }

    pub async fn with_redis(kind: Kind, flags: &str) -> (Redis, Self) {
        let redis = Redis::start().await;
        let four = Self::start(kind, &redis.url(), flags).await;
        (redis, four)
    }

    pub fn client(&self, index: usize) -> &Client {
        &self.members[index % self.members.len()].client
    }

    pub fn herd(&self, count: usize, path: &str) -> Herd {
        Herd::of(count, |index| self.client(index).get(path))
    }
}
