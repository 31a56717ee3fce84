//! Processes of the proxy example, in front of one upstream.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use http::{StatusCode, Version};
use parking_lot::Mutex;

use super::{Client, Gate, Herd, Process, Server, example, until};

/// Answers `answer N` to its Nth call.
pub struct Upstream {
    pub gate: Gate,
    pub server: Server,
    behaviour: Arc<Mutex<(StatusCode, Duration)>>,
}

impl Upstream {
    pub fn start() -> Self {
        let gate = Gate::default();
        let behaviour = Arc::new(Mutex::new(Default::default()));
        let shared = (gate.clone(), behaviour.clone());
        let answer = async move || {
            let inside = shared.0.enter().await;
            let (status, delay): (StatusCode, Duration) = *shared.1.lock();
            if !delay.is_zero() {
                tokio::time::sleep(delay).await;
            }
            (status, [("x-call", inside.number)], format!("answer {}", inside.number))
        };
        Self { gate, behaviour, server: Server::start(Router::new().fallback(answer)) }
    }

    pub fn set_status(&self, status: u16) {
        self.behaviour.lock().0 = status.try_into().unwrap();
    }

    /// For benchmarks. Tests use the gate.
    pub fn set_delay(&self, delay: Duration) {
        self.behaviour.lock().1 = delay;
    }
}

pub struct Proxy {
    pub process: Process,
    pub client: Client,
    metrics: Client,
}

impl Proxy {
    pub async fn start(upstream: &Server, flags: &str) -> Self {
        Self::start_with(example("proxy"), upstream, flags).await
    }

    pub async fn start_with(
        mut command: std::process::Command,
        upstream: &Server,
        flags: &str,
    ) -> Self {
        command.args(["--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0", "--threads", "1"]);
        command
            .arg(format!("--upstream=http://{}", upstream.address))
            .args(flags.split_whitespace());
        let mut process = Process::spawn(&mut command);
        let client = |address: String| Client::new(address.parse().unwrap(), Version::HTTP_11);
        let metrics = client(process.printed("metrics on ").await);
        Self { client: client(process.printed("listening on ").await), metrics, process }
    }

    pub async fn metrics(&self) -> String {
        self.metrics.get("/metrics").await.text().to_owned()
    }

    /// Added up over all labels.
    pub async fn metric(&self, name: &str) -> usize {
        let value = |line: &str| {
            let rest = line.strip_prefix(name)?.strip_prefix(['{', ' '])?;
            rest.rsplit(' ').next()?.parse::<usize>().ok()
        };
        self.metrics().await.lines().filter_map(value).sum()
    }
}

pub struct Fleet {
    pub proxies: Vec<Proxy>,
    pub upstream: Upstream,
    pub gate: Gate,
}

impl Fleet {
    pub async fn of_four(redis: &str, flags: &str) -> Self {
        Self::of(4, redis, flags).await
    }

    pub async fn of(processes: usize, redis: &str, flags: &str) -> Self {
        let upstream = Upstream::start();
        let flags = format!("--redis {redis} {flags}");
        let proxies = (0..processes).map(|_| Proxy::start(&upstream.server, &flags));
        let proxies = futures_util::future::join_all(proxies).await;
        Self { proxies, gate: upstream.gate.clone(), upstream }
    }

    pub fn herd(&self, count: usize, path: &str) -> Herd {
        Herd::of(count, |index| self.proxies[index % self.proxies.len()].client.get(path))
    }

    pub async fn metric(&self, name: &str) -> usize {
        let each = self.proxies.iter().map(|proxy| proxy.metric(name));
        futures_util::future::join_all(each).await.into_iter().sum()
    }

    pub async fn until_metric(&self, name: &str, value: usize) {
        until(&format!("{name} is {value}"), async || self.metric(name).await == value).await;
    }

    /// Sends a herd for a cold key, holds the origin until all have come, and gives its calls.
    pub async fn calls_for_herd(&self, count: usize, path: &str) -> usize {
        let before = self.gate.calls();
        self.gate.close();
        let herd = self.herd(count, path);
        until("all wait or compute", async || {
            let computing = self.gate.calls() - before;
            computing > 0 && computing + self.metric("stampede_waiters").await == count
        })
        .await;
        self.gate.open();
        for reply in herd.replies().await {
            assert_eq!(reply.status, 200, "{reply:?}");
        }
        self.gate.calls() - before
    }
}
