//! What an answer from an entry looks like.

use std::convert::Infallible;

use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue};
use http_body_util::{BodyExt, Full};
use tower_stampede::Cache;

use crate::support::*;

crate::on_both_stores_and_versions!(
    a_response_comes_back_as_it_was,
    hop_by_hop_and_omitted_headers_are_not_stored,
    age_adds_the_time_in_the_cache_to_that_on_arrival,
    cache_status_tells_each_caller_its_way,
    head_and_conditions_are_answered_from_the_entry,
    a_single_range_is_answered_from_the_entry,
    a_conditional_holder_computes_the_whole_body,
    a_range_from_the_end_that_misses_takes_no_lease,
    a_missing_body_has_no_false_length,
);

const MODIFIED: &str = "Sun, 06 Nov 1994 08:49:37 GMT";
const EARLIER: &str = "Sat, 05 Nov 1994 08:49:37 GMT";

fn digits(world: &World) -> Site {
    world.site(|_, request| {
        assert_eq!(request.method, "GET");
        assert!(!request.headers.contains_key("if-none-match"));
        ([("etag", "\"v1\""), ("last-modified", MODIFIED)], "0123456789")
    })
}

async fn a_response_comes_back_as_it_was(world: World) {
    let binary: Bytes = (0..=255).cycle().take(70_000).collect();
    let odd = HeaderValue::from_bytes(b"caf\xe9").unwrap();
    let sent = binary.clone();
    let trailers = HeaderMap::from_iter([(HeaderName::from_static("x-sum"), odd.clone())]);
    let sent_odd = odd.clone();
    let sent_trailers = trailers.clone();
    let site = world.site(move |_, _| {
        let trailers = std::future::ready(Some(Ok::<_, Infallible>(sent_trailers.clone())));
        let body = Full::new(sent.clone()).with_trailers(trailers).map_frame(|frame| frame);
        let head = Response::builder().status(203).header("trailer", "x-sum");
        let head = head.header("link", "<b>").header("link", "<a>").header("x-odd", &sent_odd);
        head.body(Body::new(body)).unwrap()
    });
    for server in [0, 0, 1] {
        let reply = site.at(server, "/").header("te", "trailers").await;
        assert_eq!((reply.status, &reply.body), (203, &binary));
        assert!(reply.headers.get_all("link").iter().eq(["<b>", "<a>"]));
        assert_eq!((&reply.headers["x-odd"], reply.trailers.as_ref()), (&odd, Some(&trailers)));
    }
    assert_eq!(site.gate.calls(), 1);
}

async fn hop_by_hop_and_omitted_headers_are_not_stored(world: World) {
    let headers = [
        ("connection", "X-Hop"),
        ("x-hop", "1"),
        ("keep-alive", "timeout=5"),
        ("proxy-authenticate", "Basic"),
        ("x-request-id", "7"),
    ];
    let layer = |cache: &Cache| Site::layer(cache).omit_header("x-request-id".parse().unwrap());
    let site = world.site_with(defaults, layer, move |_, _| headers);
    assert_eq!(site.get("/").await.header("x-request-id"), "7");
    for reply in site.herd(2, "/").replies().await {
        assert!(headers.iter().all(|(name, _)| reply.header(name).is_empty()), "{reply:?}");
    }
}

async fn age_adds_the_time_in_the_cache_to_that_on_arrival(world: World) {
    let site = world.site(|_, _| [("cache-control", "max-age=600"), ("age", "100")]);
    let began = std::time::Instant::now();
    let first = site.get("/").await;
    outlast(secs(1)).await;
    for reply in site.herd(2, "/").replies().await {
        let age = reply.header("age").parse().unwrap();
        assert!((101..=100 + began.elapsed().as_secs()).contains(&age), "{age}");
        assert_eq!(reply.header("date"), first.header("date"));
    }
}

async fn cache_status_tells_each_caller_its_way(world: World) {
    let site = world.site(|_, _| [("cache-status", "origin; hit")]);
    let herd = site.held(3, |index| site.at(index, "/")).await;
    site.gate.open();
    let mut replies = herd.replies().await;
    replies.push(site.get("/").await);
    assert!(replies.iter().all(|reply| reply.header("cache-status") == "origin; hit"));
    let mut outcomes: Vec<_> = replies.iter().map(Reply::outcome).collect();
    outcomes.sort_unstable();
    assert_eq!(outcomes, ["fwd=miss; collapsed", "fwd=miss; collapsed", "fwd=miss; stored", "hit"]);
}

async fn head_and_conditions_are_answered_from_the_entry(world: World) {
    let site = digits(&world);
    site.get("/").await;
    let head = site.get("/").method("HEAD").await;
    assert_eq!((head.status, head.text(), head.header("content-length")), (200, "", "10"));
    for (name, value, status) in [
        ("if-none-match", "\"v1\"", 304),
        ("if-none-match", "\"v0\" , W/\"v1\"", 304),
        ("if-none-match", "*", 304),
        ("if-none-match", "\"v0\"", 200),
        ("if-modified-since", MODIFIED, 304),
        ("if-modified-since", EARLIER, 200),
        ("if-modified-since", "yesterday", 200),
    ] {
        let reply = site.at(1, "/").header(name, value).await;
        assert_eq!((reply.status, reply.header("etag")), (status, "\"v1\""), "{value}");
        assert_eq!(reply.body.is_empty(), status == 304);
    }
    let both =
        site.get("/").header("if-none-match", "\"v0\"").header("if-modified-since", MODIFIED);
    assert_eq!(both.await.status, 200);
    assert_eq!(site.gate.calls(), 1);
}

async fn a_single_range_is_answered_from_the_entry(world: World) {
    let site = digits(&world);
    site.get("/").await;
    let whole = (200, "0123456789", "");
    for (range, if_range, expected) in [
        ("bytes=2-4", None, (206, "234", "bytes 2-4/10")),
        ("Bytes=8-", None, (206, "89", "bytes 8-9/10")),
        ("bytes=-3", None, (206, "789", "bytes 7-9/10")),
        ("bytes=9-99999999999999999999999", None, (206, "9", "bytes 9-9/10")),
        ("bytes=10-", None, (416, "", "bytes */10")),
        ("bytes=-0", None, (416, "", "bytes */10")),
        ("bytes=0-1,4-5", None, whole),
        ("bytes=4-2", None, whole),
        ("lines=0-1", None, whole),
        ("bytes=0-0", Some("\"v1\""), (206, "0", "bytes 0-0/10")),
        ("bytes=0-0", Some(MODIFIED), (206, "0", "bytes 0-0/10")),
        ("bytes=0-0", Some("W/\"v1\""), whole),
        ("bytes=0-0", Some("\"v0\""), whole),
        ("bytes=0-0", Some(EARLIER), whole),
    ] {
        let ask = site.at(1, "/").header("range", range);
        let reply = if_range.iter().fold(ask, |ask, held| ask.header("if-range", held)).await;
        let got = (reply.status, reply.text(), reply.header("content-range"));
        assert_eq!(got, expected, "{range} {if_range:?}");
    }
    assert_eq!(site.gate.calls(), 1);
}

async fn a_conditional_holder_computes_the_whole_body(world: World) {
    let site = digits(&world);
    let holder = site.held(1, |_| site.get("/").header("if-none-match", "\"v1\"")).await;
    let herd = site.herd(4, "/");
    site.waiting(4).await;
    site.gate.open();
    let own = &holder.replies().await[0];
    assert_eq!((own.status, own.text()), (304, ""));
    herd.all_get("0123456789").await;
    assert_eq!(site.gate.calls(), 1);
}

async fn a_range_from_the_end_that_misses_takes_no_lease(world: World) {
    let site = world.site(|_, request| format!("{:?}", request.headers.get("range")));
    let ranged = site.held(1, |_| site.get("/").header("range", "bytes=-1")).await;
    site.gate.release(2);
    assert_eq!(site.get("/").await.text(), "None");
    site.gate.open();
    ranged.all_get("Some(\"bytes=-1\")").await;
    site.herd(2, "/").all_get("None").await;
}

async fn a_missing_body_has_no_false_length(world: World) {
    let chunks = || futures_util::stream::iter([Ok::<_, Infallible>("whole")]);
    let site = world.site(move |_, _| Body::from_stream(chunks()));
    let head = site.get("/").method("HEAD").await;
    let stored_head = site.get("/").method("HEAD").await;
    let not_modified = site.get("/").header("if-none-match", "*").await;
    for reply in [head, stored_head, not_modified] {
        assert_eq!(reply.header("content-length"), "");
    }
}
