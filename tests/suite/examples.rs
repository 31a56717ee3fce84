//! The examples do what they say.

use axum::Router;
use axum::extract::Request;

use crate::support::*;

fn client(address: &str) -> Client {
    Client::new(address.parse().unwrap(), Default::default())
}

async fn output_of(name: &str, flags: String) -> String {
    let mut command = tokio::process::Command::from(example(name));
    let output = command.args(flags.split(' ')).kill_on_drop(true).output().await.unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[tokio::test]
async fn rooms_loses_no_update_with_the_lock() {
    let redis = Redis::start().await;
    let output = output_of("rooms", format!("--redis {}", redis.url())).await;
    assert!(output.contains("with the lock: 0 of 1000 updates lost"), "{output}");
}

#[tokio::test]
async fn the_shop_reports_a_query_for_each_request_without_the_layer() {
    let redis = Redis::start().await;
    let flags = format!("--redis {} --processes 2 --clients 2 --duration 1s --ttl 1h", redis.url());
    let output = output_of("shop", flags).await;
    let row = |label| {
        let row = output.lines().find_map(|line| line.strip_prefix(label)).unwrap();
        row.split_whitespace().flat_map(str::parse).collect::<Vec<usize>>()
    };
    assert!(
        matches!(row("without the layer")[..], [requests, queries, 0] if requests == queries),
        "{output}"
    );
    assert!(matches!(row("with the layer")[..], [_, 1, 0]), "{output}");
    assert!(
        matches!(row("adaptive limit")[..], [requests] if row("no limit") == [requests]),
        "{output}"
    );
}

#[tokio::test]
async fn a_write_to_the_shop_invalidates_by_tag() {
    let mut shop = Process::spawn(example("shop").args(["--serve", "--ttl", "1h"]));
    let client = client(shop.printed("-X PUT http://").await.split('/').next().unwrap());
    let best = async || {
        let list: serde_json::Value =
            serde_json::from_slice(&client.get("/bestsellers").await.body).unwrap();
        (list[0]["id"].as_i64().unwrap(), list[0]["cents"].as_i64().unwrap())
    };
    let (id, _) = best().await;
    assert_eq!(client.get("/bestsellers").await.outcome(), "hit");
    client.get(&format!("/products/{id}/price")).method("PUT").body("1").await;
    assert_eq!(best().await, (id, 1));
}

#[tokio::test]
async fn the_layer_works_on_plain_hyper() {
    let mut server = Process::spawn(example("hyper").arg("127.0.0.1:0"));
    let client = client(&server.printed("listening on ").await);
    Herd::of(5, |_| client.get("/x")).all_get("a slow report on /x\n").await;
    assert_eq!(client.get("/x").await.outcome(), "hit");
}

#[tokio::test]
async fn the_proxy_forwards_a_request_as_it_came() {
    let echo = async |request: Request| {
        let (head, body) = request.into_parts();
        let body = axum::body::to_bytes(body, 100).await.unwrap();
        let headers = ["host", "x-own", "x-hop"].map(|name| head.headers.get(name));
        format!("{} {} {headers:?} {body:?}", head.method, head.uri)
    };
    let upstream = Server::start(Router::new().fallback(echo));
    let proxy = Proxy::start(&upstream, "").await;
    let ask = proxy.client.get("/a%2Fb?c").method("PUT").header("x-own", "1").body("text");
    assert_eq!(
        ask.header("connection", "x-hop").header("x-hop", "1").await.text(),
        r#"PUT /a%2Fb?c [Some("shop.example"), Some("1"), None] b"text""#
    );

    let chunked = proxy.client.get("/").header("transfer-encoding", "chunked").body("text");
    assert!(chunked.await.text().ends_with(r#"b"text""#));

    let unreachable = Server::start(Router::new());
    let proxy = Proxy::start(&unreachable, "").await;
    drop(unreachable);
    assert_eq!(proxy.client.get("/").await.status, 502);
}
