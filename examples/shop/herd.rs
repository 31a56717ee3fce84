//! The herd of clients.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::ensure;
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use tokio::task::JoinSet;

const PAUSE: Duration = Duration::from_millis(50);

pub struct Measured {
    /// In rising order.
    pub times: Vec<Duration>,
    pub errors: usize,
}

impl Measured {
    pub fn percentile(&self, percent: usize) -> Duration {
        self.times.get(self.times.len() * percent / 100).copied().unwrap_or_default()
    }

    pub fn slowest(&self) -> Duration {
        self.times.last().copied().unwrap_or_default()
    }
}

/// All clients start at once, spread over the servers.
pub async fn send(servers: &[SocketAddr], clients: usize, duration: Duration) -> Measured {
    let end = Instant::now() + duration;
    let shop = async move |server| {
        let client = client();
        let mut results = Vec::new();
        while Instant::now() < end {
            let began = Instant::now();
            let failed = get(&client, server, "/bestsellers", None).await.is_err();
            results.push((began.elapsed(), failed));
            tokio::time::sleep(PAUSE).await;
        }
        results
    };
    let mut herd = JoinSet::new();
    for server in servers.iter().copied().cycle().take(clients) {
        herd.spawn(async move { shop(server).await });
    }
    let results = herd.join_all().await.concat();
    let mut times: Vec<_> = results.iter().map(|(time, _)| *time).collect();
    times.sort();
    Measured { times, errors: results.iter().filter(|(_, failed)| *failed).count() }
}

pub async fn queries_reported(servers: &[SocketAddr]) -> anyhow::Result<i64> {
    let mut total = 0;
    for server in servers {
        total +=
            str::from_utf8(&get(&client(), *server, "/queries", None).await?)?.parse::<i64>()?;
    }
    Ok(total)
}

pub fn client() -> Client<HttpConnector, String> {
    Client::builder(TokioExecutor::new()).build_http()
}

pub async fn get(
    client: &Client<HttpConnector, String>,
    server: SocketAddr,
    path: &str,
    cookie: Option<&str>,
) -> anyhow::Result<Bytes> {
    // Behind a load balancer all servers see one host, and the host is part of the key.
    let mut request =
        http::Request::get(format!("http://{server}{path}")).header("host", "shop.example");
    if let Some(cookie) = cookie {
        request = request.header("cookie", cookie);
    }
    let response = client.request(request.body(String::new())?).await?;
    ensure!(response.status().is_success(), "status {}", response.status());
    Ok(response.into_body().collect().await?.to_bytes())
}
