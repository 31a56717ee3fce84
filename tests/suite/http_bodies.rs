//! Bodies that are slow, large, endless or broken.

use std::io;

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use bytes::Bytes;
use futures_util::stream;
use http::StatusCode;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tower_stampede::CacheBuilder;

use crate::support::*;

crate::on_both_stores_and_versions!(
    the_holders_client_gets_bytes_as_they_come,
    a_client_that_does_not_read_delays_nobody,
    a_client_that_hangs_up_mid_body_delays_nobody,
    events_hold_no_lease_while_they_stream,
    grpc_passes_untouched,
    a_body_past_max_body_arrives_whole_and_is_not_stored,
    a_body_past_max_body_time_arrives_whole_and_is_not_stored,
    a_broken_body_is_never_stored,
);

/// `first`, and then `last` once `gate` lets it.
fn two_parts(first: impl Into<Bytes>, gate: &Gate, last: io::Result<&'static str>) -> Body {
    let gate = gate.clone();
    let last = stream::once(async move { (gate.pass().await, last.map(Bytes::from)).1 });
    Body::from_stream(futures_util::StreamExt::chain(stream::iter([Ok(first.into())]), last))
}

fn pausing(world: &World, settings: fn(CacheBuilder) -> CacheBuilder) -> (Site, Gate) {
    let pause = Gate::closed();
    let inner = pause.clone();
    (world.site_with(settings, Site::layer, move |_, _| two_parts("a", &inner, Ok("b"))), pause)
}

fn patient(settings: CacheBuilder) -> CacheBuilder {
    settings.max_body_time(HOUR)
}

async fn next_data(body: &mut Incoming) -> Bytes {
    soon(body.frame()).await.unwrap().unwrap().into_data().unwrap()
}

async fn the_holders_client_gets_bytes_as_they_come(world: World) {
    let (site, pause) = pausing(&world, patient);
    let mut body = site.get("/").stream().await.unwrap().into_body();
    assert_eq!(next_data(&mut body).await, "a");
    let herd = site.herd(4, "/");
    site.waiting(2).await;
    pause.open();
    assert_eq!(body.collect().await.unwrap().to_bytes(), "b");
    herd.all_get("ab").await;
    assert_eq!(site.gate.calls(), 1);
}

async fn a_client_that_does_not_read_delays_nobody(world: World) {
    // More than the sockets' buffers take.
    let chunks =
        || stream::iter(vec![Bytes::from(vec![7; 1 << 16]); 256].into_iter().map(io::Result::Ok));
    let settings = |cache| patient(cache).max_body(16 << 20);
    let site = world.site_with(settings, Site::layer, move |_, _| Body::from_stream(chunks()));
    let _unread = site.get("/").stream().await.unwrap();
    assert_eq!(site.at(1, "/").await.body.len(), 16 << 20);
    assert_eq!(site.gate.calls(), 1);
}

async fn a_client_that_hangs_up_mid_body_delays_nobody(world: World) {
    let (site, pause) = pausing(&world, patient);
    drop(site.get("/").stream().await.unwrap());
    let herd = Herd::of(2, |_| site.at(1, "/"));
    site.waiting(2).await;
    pause.open();
    herd.all_get("ab").await;
    assert_eq!(site.gate.calls(), 1);
}

async fn events_hold_no_lease_while_they_stream(world: World) {
    let never = Gate::closed();
    let site = world.site_with(patient, Site::layer, move |call, _| {
        let kind = [("content-type", "Text/Event-Stream; charset=utf-8")];
        (kind, two_parts(call.to_string(), &never, Ok("")))
    });
    let mut open = Vec::new();
    for call in 1..=3 {
        let mut body = site.at(call, "/").stream().await.unwrap().into_body();
        assert_eq!(next_data(&mut body).await, call.to_string());
        open.push(body);
    }
    assert!(world.redis.iter().all(|redis| redis.leases().is_empty()));
}

async fn grpc_passes_untouched(world: World) {
    let site = world.site(numbered);
    site.get("/").await;
    let call = site.get("/").method("POST").header("content-type", "application/grpc+proto").await;
    assert_eq!((call.text(), call.outcome()), ("2", ""));
    assert_eq!(site.get("/").await.text(), "1");
}

#[tokio::test]
async fn an_upgrade_passes_untouched() {
    let upgrade = async |request: Request| {
        tokio::spawn(async {
            let mut socket = TokioIo::new(hyper::upgrade::on(request).await.unwrap());
            socket.write_all(b"hello").await.unwrap();
        });
        (StatusCode::SWITCHING_PROTOCOLS, [("connection", "upgrade"), ("upgrade", "websocket")])
    };
    let upstream = Server::start(Router::new().fallback(upgrade));
    let proxy = Proxy::start(&upstream, "").await;
    for _ in 0..2 {
        let ask = proxy.client.get("/").header("connection", "upgrade");
        let response = ask.header("upgrade", "websocket").stream().await.unwrap();
        assert!(!response.headers().contains_key("cache-status"));
        let (mut socket, mut text) =
            (TokioIo::new(hyper::upgrade::on(response).await.unwrap()), [0; 5]);
        socket.read_exact(&mut text).await.unwrap();
        assert_eq!(&text, b"hello");
    }
}

async fn a_body_past_max_body_arrives_whole_and_is_not_stored(world: World) {
    let answer = |_, request: &http::request::Parts| match request.uri.path() {
        "/fits" => Body::from("12345"),
        "/known" => Body::from("123456"),
        _ => two_parts("123", &Gate::default(), Ok("456")),
    };
    let site = world.site_with(|cache| cache.max_body(5), Site::layer, answer);
    for _ in 0..3 {
        assert_eq!(site.get("/fits").await.text(), "12345");
        for path in ["/known", "/chunked"] {
            // A request can still join the last one's stream while the holder releases its lease.
            until("it is computed anew", async || {
                let reply = site.get(path).await;
                assert_eq!(reply.text(), "123456");
                reply.outcome() != "fwd=miss; collapsed"
            })
            .await;
        }
    }
    assert_eq!(site.gate.calls(), 7);
}

async fn a_body_past_max_body_time_arrives_whole_and_is_not_stored(world: World) {
    let (site, pause) = pausing(&world, |cache| cache.max_body_time(BRIEF));
    let herd = site.held(4, |index| site.at(index, "/")).await;
    site.gate.open();
    until("each process has given up on storing", async || {
        site.caches.iter().all(|it| it.stats().computes == 1)
    })
    .await;
    pause.open();
    herd.all_get("ab").await;
    assert_eq!(site.gate.calls(), 2);
    // A request can still join the stream while the holder releases its lease.
    until("it is computed anew", async || site.get("/").await.outcome() == "fwd=miss; stored")
        .await;
}

#[tokio::test]
async fn a_huge_body_passes_in_little_memory() {
    let chunks = || stream::repeat_with(|| io::Result::Ok(Bytes::from_static(&[7; 1 << 16])));
    let huge = async move || Body::from_stream(futures_util::StreamExt::take(chunks(), 300 * 16));
    let upstream = Server::start(Router::new().fallback(huge));
    let proxy = Proxy::start(&upstream, "").await;
    let mut body = proxy.client.get("/").stream().await.unwrap().into_body();
    let mut len = 0;
    let mut peak = 0;
    while let Some(frame) = body.frame().await {
        let before = len;
        len += frame.unwrap().into_data().unwrap().len();
        if len >> 23 != before >> 23 {
            peak = proxy.process.resident_bytes().max(peak);
        }
    }
    assert_eq!(len, 300 << 20);
    assert!(peak < 100 << 20, "{peak} bytes");
}

async fn a_broken_body_is_never_stored(world: World) {
    for path in ["/error", "/short"] {
        let pause = Gate::closed();
        let inner = pause.clone();
        let site = world.site_with(patient, Site::layer, move |call, _| {
            let last = match (call, path) {
                (1, "/error") => Err(io::Error::other("as planned")),
                (1, _) => Ok("b"),
                _ => Ok("bc"),
            };
            ([("content-length", "3")], two_parts("a", &inner, last))
        });
        let body = site.get(path).stream().await.unwrap().into_body();
        let herd = Herd::of(2, |_| site.at(1, path));
        site.waiting(2).await;
        pause.open();
        assert!(body.collect().await.is_err());
        assert!(herd.replies().await.iter().all(|reply| reply.status == 500));
        assert_eq!(site.get(path).await.text(), "abc");
    }
}
