//! Starts a contender as a process.

use std::net::SocketAddr;
use std::process::Command;

use axum::Router;
use clap::ValueEnum;
use futures_util::future::join_all;
use tempfile::TempDir;

use crate::support::{Client, Herd, Process, Redis, Server, Upstream, free_port, until};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Kind {
    /// The limit: `axum::serve` with a constant response, and no router, extractor or boxed future.
    Bare,
    /// A router and a handler, with no cache.
    Handler,
    /// The handler behind a layer that only adds a `Cache-Status`, which is the limit for a bypass.
    HeaderOnly,
    Stampede,
    StampedeNearOff,
    /// Two threads that share a cache.
    OneCache,
    /// Two threads with a cache each.
    TwoCaches,
    /// The proxy example.
    Proxy,
    AxumResponseCache,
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
    /// `cores` is as for `taskset`. Of `flags`, nginx and Varnish know only `--connections N`, the most
    /// to the upstream. They and the proxy need an `upstream`.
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
        let connections = flags.strip_prefix("--connections ");
        match kind {
            Kind::Nginx => {
                let settings = include_str!("nginx.conf").replace("LISTEN", &address.to_string());
                let settings = settings.replace("UPSTREAM", &upstream.unwrap().to_string());
                let settings = settings.replace("CONNECTIONS", connections.unwrap_or("0"));
                std::fs::write(folder.path().join("nginx.conf"), settings).unwrap();
                command
                    .args(["nginx", "-e", "stderr", "-c", "nginx.conf", "-p"])
                    .arg(folder.path());
            }
            Kind::Varnish => {
                command.args(
                    "varnishd -F -j none -T none -t 3600 -s malloc,2g -p thread_pools=1".split(' '),
                );
                let backend = varnish_backend(upstream.unwrap(), connections);
                std::fs::write(folder.path().join("backend.vcl"), backend).unwrap();
                command.args(["-a", &address.to_string()]);
                command.arg("-f").arg(folder.path().join("backend.vcl"));
                command.arg("-n").arg(folder.path());
            }
            Kind::Proxy => {
                command.arg(std::env::current_exe().unwrap().with_file_name("proxy"));
                command.args(["--threads", "1", "--redis", redis]);
                command.arg(format!("--listen={address}"));
                command.arg(format!("--upstream=http://{}", upstream.unwrap()));
                command.args(flags.split_whitespace());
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

    /// Includes child processes, since Varnish serves from a child.
    pub async fn resident_bytes(&self) -> usize {
        let id = self.process.id().to_string();
        let mut ps = tokio::process::Command::new("ps");
        let sizes = ps.args(["-o", "rss=", "-p", &id, "--ppid", &id]).output().await.unwrap();
        let sizes = String::from_utf8(sizes.stdout).unwrap();
        1024 * sizes.split_whitespace().flat_map(str::parse::<usize>).sum::<usize>()
    }
}

fn varnish_backend(upstream: SocketAddr, connections: Option<&str>) -> String {
    let cap = connections.map(|most| format!(".max_connections = {most};")).unwrap_or_default();
    format!("vcl 4.1; backend origin {{ .host = \"{upstream}\"; {cap} }}")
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

/// Processes of one kind with their own Redis, in front of an origin that the caller writes.
pub struct Group {
    pub members: Vec<Contender>,
    pub redis: Redis,
    _origin: Server,
}

impl Group {
    pub async fn start(kind: Kind, size: usize, origin: Router, flags: &str) -> Self {
        let redis = Redis::start().await;
        let origin = Server::start(origin.route("/warm-up", axum::routing::get("ready")));
        let url = redis.url();
        let start = |_| Contender::start(kind, &url, Some(origin.address), "0,1", flags);
        let members = join_all((0..size).map(start)).await;
        for member in &members {
            member.client.get("/warm-up").await;
        }
        Self { members, redis, _origin: origin }
    }

    pub fn client(&self, index: usize) -> &Client {
        &self.members[index % self.members.len()].client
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
        let members = join_all((0..4).map(start)).await;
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
