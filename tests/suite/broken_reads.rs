//! Reads whose body or connection breaks off.

use std::io;

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::StatusCode;
use http_body_util::BodyExt;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;
use tower::ServiceExt;
use tower_stampede::{Cache, Store};

use crate::support::*;

async fn post(app: &Router, path: &str, body: impl Into<Body>) -> Bytes {
    let request = Request::post(path).body(body.into()).unwrap();
    app.clone().oneshot(request).await.unwrap().collect().await.unwrap().to_bytes()
}

#[tokio::test(start_paused = true)]
async fn a_body_that_never_arrives_whole_invalidates_nothing() {
    for status in [StatusCode::OK, StatusCode::REQUEST_TIMEOUT, StatusCode::BAD_GATEWAY] {
        for (has_outer_layer, has_key) in
            [(false, false), (true, false), (false, true), (true, true)]
        {
            let cache = Cache::new(&Store::memory(), "test").unwrap();
            let gate = Gate::default();
            let search = async move |body: Body| match body.collect().await {
                Ok(_) => Ok(gate.pass().await.to_string()),
                Err(_) => Err(status),
            };
            let mut layer = Site::layer(&cache).body_reads(|_| true);
            if has_key {
                layer = layer.body_key(|_, body| Some(body.clone()));
            }
            let mut app = Router::new().fallback(search).layer(layer);
            if has_outer_layer {
                app = app.layer(Site::layer(&cache));
            }
            assert_eq!(post(&app, "/", "tea").await, "1");

            for len in [10, 300 << 10] {
                let start = || stream::iter([io::Result::Ok(vec![b'x'; len])]);
                let broken = start().chain(stream::iter([Err(io::Error::other("reset"))]));
                post(&app, "/", Body::from_stream(broken)).await;
                // The client hangs up before and after the layer has stopped buffering.
                for patience in [secs(1), secs(10)] {
                    let stalled = Body::from_stream(start().chain(stream::pending()));
                    tokio::time::timeout(patience, post(&app, "/", stalled)).await.unwrap_err();
                }
                outlast(secs(60)).await;
                assert_eq!(post(&app, "/", "tea").await, "1", "{status} {has_outer_layer} {len}");
            }

            assert_eq!(post(&app, "/", vec![b'x'; 300 << 10]).await, "2");
            // Only a `body_key` can say that a request is a write, and it has not seen this one.
            assert_eq!(post(&app, "/", "tea").await, if has_key { "3" } else { "1" });
        }
    }
}

/// Answers the first request of each connection, and closes the connection at the second.
async fn closing_upstream(listener: TcpListener, gate: Gate) {
    loop {
        let mut stream = BufReader::new(listener.accept().await.unwrap().0);
        let gate = gate.clone();
        tokio::spawn(async move {
            let mut head = String::new();
            while !head.ends_with("\r\n\r\n") && stream.read_line(&mut head).await.unwrap() > 0 {}
            gate.pass().await;
            stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok").await.unwrap();
            let _ = stream.read_line(&mut head).await;
        });
    }
}

#[tokio::test]
async fn the_proxy_retries_a_read_and_no_write_on_a_connection_that_was_closed() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let upstream = format!("--upstream=http://{}", listener.local_addr().unwrap());
    let gate = Gate::default();
    tokio::spawn(closing_upstream(listener, gate.clone()));
    let flags = ["--listen=127.0.0.1:0", "--threads=1", "--cache-post=/search", &upstream];
    let mut proxy = Process::spawn(example("proxy").args(flags));
    let client =
        Client::new(proxy.printed("listening on ").await.parse().unwrap(), Default::default());

    for (method, path, status) in
        [("GET", "/a", 200), ("POST", "/search", 200), ("POST", "/b", 502)]
    {
        // This leaves an idle connection.
        assert_eq!(client.get(&format!("/first{path}")).await.status, 200);
        assert_eq!(client.get(path).method(method).await.status, status, "{path}");
    }
    assert_eq!(gate.calls(), 5);
}

#[tokio::test]
async fn a_tmpdir_that_cannot_be_written_is_logged_and_a_lone_slow_client_is_served() {
    const LEN: usize = 32 << 20;
    let upstream = Server::start(Router::new().fallback(async || vec![b'x'; LEN]));
    let folder = tempfile::tempdir().unwrap();
    let mut command = example("proxy");
    command.env("TMPDIR", folder.path().join("missing"));
    let mut proxy = Proxy::start_with(command, &upstream, "--max-body 20000000").await;
    let slow = proxy.client.get("/").stream().await.unwrap();
    assert!(proxy.process.printed("check TMPDIR").await.contains("missing"));
    assert_eq!(soon(slow.collect()).await.unwrap().to_bytes().len(), LEN);
}
