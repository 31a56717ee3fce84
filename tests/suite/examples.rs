//! The examples do what they say.

use axum::Router;
use axum::extract::Request;
use axum::routing::get;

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

async fn until_verified(proxy: &Proxy, result: &str) {
    let is_counted = |line: &str| {
        line.starts_with("stampede_verified_hits_total{")
            && line.contains(&format!("result=\"{result}\""))
            && !line.ends_with(" 0")
    };
    until(&format!("a hit is counted as {result}"), async || {
        proxy.client.get(&format!("/{result}")).await;
        proxy.metrics().await.lines().any(is_counted)
    })
    .await;
}

#[tokio::test]
async fn the_proxy_counts_each_result_of_a_check() {
    for flag in ["--verify-hits 1", "--shadow"] {
        let [changed, clock] = [Gate::default(), Gate::default()];
        let pages = Router::new()
            .route("/same", get(async || "same"))
            .route("/outdated", get(async move || changed.pass().await.min(2).to_string()))
            .route("/unstable", get(async move || clock.pass().await.to_string()));
        let upstream = Server::start(pages);
        let proxy = Proxy::start(&upstream, flag).await;
        let results = ["same", "outdated", "unstable"].map(|result| until_verified(&proxy, result));
        futures_util::future::join_all(results).await;
        let output = proxy.process.output();
        assert!(output.contains("was outdated") && output.contains("is unstable"), "{output}");
    }
}

#[tokio::test]
async fn a_proxy_in_the_shadow_fills_for_the_proxies_of_its_version() {
    let redis = Redis::start().await;
    let upstream = Upstream::start();
    let start = async |flags| {
        Proxy::start(&upstream.server, &format!("--redis {} {flags}", redis.url())).await
    };
    let shadow = start("--app-version old --shadow").await;
    let old = start("--app-version old").await;
    let new = start("--app-version new").await;
    assert_eq!(shadow.client.get("/").await.text(), "answer 1");
    until("it is stored", async || !redis.keys("*:entry:*").is_empty()).await;
    assert_eq!(shadow.client.get("/").await.text(), "answer 2");
    assert_eq!(old.client.get("/").await.text(), "answer 1");
    assert_eq!(new.client.get("/").await.text(), "answer 3");
}

#[tokio::test]
async fn the_proxy_names_an_impossible_version_or_share() {
    for (flag, name) in [("--app-version=", "`version`"), ("--verify-hits=NaN", "`verify_hits`")] {
        let upstream = Upstream::start();
        let mut command = tokio::process::Command::from(example("proxy"));
        command.args(["--listen=127.0.0.1:0", flag]);
        command.arg(format!("--upstream=http://{}", upstream.server.address));
        let output = soon(command.kill_on_drop(true).output()).await.unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains(name), "{output:?}");
        assert!(!output.status.success());
    }
}
