//! Four processes of the example, with one Redis for their cache and one for their catalog.

use std::net::TcpListener;
use std::process::Stdio;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::Request;
use http_body_util::BodyExt;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use redis::FromRedisValue;
use rpc::grpc::prices_client::PricesClient;
use serde_json::Value;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::task::JoinSet;
use tonic::transport::{Channel, Endpoint};

/// Behind a load balancer all servers see one host, and the host is part of the key.
const HOST: &str = "shop.example";

pub struct Fleet {
    pub servers: Vec<Server>,
    pub catalog: Redis,
    _processes: Vec<Child>,
    _cache: Redis,
}

impl Fleet {
    /// Product 7 costs 500 cents, and there is no other.
    pub async fn start() -> Self {
        let (cache, catalog) = (Redis::start().await, Redis::start().await);
        catalog.ask::<()>("HSET prices 7 500");
        let mut command = Command::new(env!("CARGO_BIN_EXE_rpc"));
        command.args(["127.0.0.1:0", &cache.url, &catalog.url]);
        let (mut servers, mut processes) = (Vec::new(), Vec::new());
        for _ in 0..4 {
            let mut process = command.stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
            let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
            let address = lines.next_line().await.unwrap().expect("a server did not start");
            servers.push(Server { url: format!("http://{address}") });
            processes.push(process);
        }
        Self { servers, catalog, _processes: processes, _cache: cache }
    }

    /// How many `reads` or `writes` have reached the catalog.
    pub fn count(&self, calls: &str) -> usize {
        self.catalog.ask::<Option<usize>>(&format!("GET {calls}")).unwrap_or(0)
    }

    /// Spreads `size` calls over the servers, and holds the catalog until all calls have arrived.
    pub async fn herd<F>(&self, size: usize, call: impl Fn(Server) -> F) -> Vec<F::Output>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        // This is the gate. Each call to the catalog begins with a write, which counts the call.
        self.catalog.ask::<()>("CLIENT PAUSE 60000 WRITE");
        let herd: JoinSet<_> = self.servers.iter().cloned().cycle().take(size).map(call).collect();
        until("all compute or wait", async || self.pending().await == size).await;
        self.catalog.ask::<()>("CLIENT UNPAUSE");
        herd.join_all().await
    }

    async fn pending(&self) -> usize {
        let mut total = 0;
        for server in &self.servers {
            let request = Request::get(format!("{}/pending", server.url)).body(String::new());
            total += serde_json::from_slice::<usize>(&send(request.unwrap()).await).unwrap();
        }
        total
    }
}

#[derive(Clone)]
pub struct Server {
    url: String,
}

impl Server {
    pub async fn graphql(&self, body: Value) -> Value {
        serde_json::from_slice(&send(self.graphql_request(body)).await).unwrap()
    }

    pub async fn first_event(&self, body: Value) -> Bytes {
        let mut events = open(self.graphql_request(body)).await;
        events.frame().await.unwrap().unwrap().into_data().unwrap()
    }

    fn graphql_request(&self, body: Value) -> Request<String> {
        let request = Request::post(format!("{}/graphql", self.url))
            .header("host", HOST)
            .header("content-type", "application/json");
        request.body(body.to_string()).unwrap()
    }

    pub async fn grpc(&self) -> PricesClient<Channel> {
        let endpoint = Endpoint::from_shared(self.url.clone()).unwrap();
        let endpoint = endpoint.origin(format!("http://{HOST}").parse().unwrap());
        PricesClient::new(endpoint.connect().await.unwrap())
    }
}

async fn send(request: Request<String>) -> Bytes {
    open(request).await.collect().await.unwrap().to_bytes()
}

async fn open(request: Request<String>) -> Body {
    let client = Client::builder(TokioExecutor::new()).build_http();
    let response = client.request(request).await.unwrap();
    assert_eq!(response.status(), 200);
    Body::new(response.into_body())
}

pub struct Redis {
    url: String,
    _process: Child,
    _folder: TempDir,
}

impl Redis {
    /// `STAMPEDE_REDIS_SERVER` chooses the binary.
    async fn start() -> Self {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let folder = tempfile::tempdir().unwrap();
        let binary = std::env::var_os("STAMPEDE_REDIS_SERVER").unwrap_or("redis-server".into());
        let mut process = Command::new(binary)
            .args(["--bind", "127.0.0.1", "--port", &port.to_string(), "--save", ""])
            .args(["--logfile", "log"])
            .current_dir(folder.path())
            .kill_on_drop(true)
            .spawn()
            .expect("cannot start redis-server");
        // The log tells that the server on this port is the one that was started here.
        let log = || std::fs::read_to_string(folder.path().join("log")).unwrap_or_default();
        until("redis is ready", async || {
            assert!(process.try_wait().unwrap().is_none(), "redis ended:\n{}", log());
            log().contains("Ready to accept connections")
        })
        .await;
        Self { url: format!("redis://127.0.0.1:{port}"), _process: process, _folder: folder }
    }

    /// The command's words are separated by spaces.
    pub fn ask<T: FromRedisValue>(&self, command: &str) -> T {
        let mut connection = redis::Client::open(&*self.url).unwrap().get_connection().unwrap();
        let words: Vec<_> = command.split(' ').collect();
        redis::cmd(words[0]).arg(&words[1..]).query(&mut connection).expect(command)
    }
}

pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let waiting = async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    let timed_out = tokio::time::timeout(Duration::from_secs(25), waiting).await.is_err();
    assert!(!timed_out, "gave up waiting until {what}");
}
