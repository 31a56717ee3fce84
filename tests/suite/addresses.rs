//! A response that shows its caller's address.

use std::convert::Infallible;
use std::io::Write;
use std::net::SocketAddr;

use axum::Router;
use axum::body::Body;
use axum::extract::{ConnectInfo, Request};
use axum::middleware::map_request;
use axum::response::IntoResponse;
use futures_util::{StreamExt, stream};
use http::HeaderName;
use http::request::Parts;
use http_body_util::BodyExt;
use tower_stampede::{Cache, CacheBuilder};

use crate::support::*;

crate::on_both_stores!(
    each_caller_sees_their_own_address,
    the_connections_address_counts,
    private_and_keyed_addresses_do_not_count,
    an_address_is_found_in_the_head_and_in_a_compressed_body,
    a_forged_address_does_not_end_the_protection,
    a_herd_on_a_page_of_addresses_does_not_take_turns,
    waiters_get_no_stream_before_it_is_searched,
    a_body_beyond_the_limit_is_shared_until_it_shows_the_address,
);

fn address(visitor: usize) -> String {
    format!("203.0.113.{}", 100 + visitor)
}

fn shows_address(_: usize, request: &Parts) -> String {
    format!("you are {}", header_of(request, "x-forwarded-for"))
}

async fn each_caller_sees_their_own_address(world: World) {
    let forms = [
        ("x-forwarded-for", "203.0.113.N, 10.0.0.1", "203.0.113.N"),
        ("x-real-ip", "203.0.113.N", "203.0.113.N"),
        ("cf-connecting-ip", "2001:DB8:0:0::N", "2001:db8::N"),
        ("true-client-ip", "::ffff:203.0.113.N", "203.0.113.N"),
        ("forwarded", "for=203.0.113.N;proto=https", "203.0.113.N"),
        ("forwarded", "For=\"[2001:db8::N]:4711\"", "2001:db8::N"),
        ("cloudfront-viewer-address", "203.0.113.N:443", "203.0.113.N"),
    ];
    for (index, (name, sent, shown)) in forms.into_iter().enumerate() {
        let page = move |_, request: &Parts| shown.replace('N', &header_of(request, "user-agent"));
        let site = world.site(page);
        for visitor in ["1", "2", "3", "1"] {
            let ask = site.get(&format!("/{index}")).header("user-agent", visitor);
            let reply = ask.header(name, &sent.replace('N', visitor)).await;
            assert_eq!(reply.text(), shown.replace('N', visitor), "{name}");
        }
        assert!(site.caches[0].stats().unstored_computes["address"] > 0);
    }
}

async fn the_connections_address_counts(world: World) {
    let connect = async |mut request: Request| {
        let peer: SocketAddr = request.headers()["referer"].to_str().unwrap().parse().unwrap();
        request.extensions_mut().insert(ConnectInfo(peer));
        request
    };
    let site = world.routed(defaults, |cache, _| {
        let page = async |ConnectInfo(peer): ConnectInfo<SocketAddr>| peer.ip().to_string();
        Router::new().fallback(page).layer(Site::layer(cache)).layer(map_request(connect))
    });
    for visitor in 0..3 {
        let reply = site.get("/").header("referer", &format!("{}:5000", address(visitor))).await;
        assert_eq!(reply.text(), address(visitor));
    }
}

async fn private_and_keyed_addresses_do_not_count(world: World) {
    let site = world.site(|_, _| "try 127.0.0.1, 10.1.2.3, 192.168.0.1 or fd00::1");
    let local = site.get("/").header("x-forwarded-for", "10.1.2.3, 192.168.0.1, fd00::1");
    assert_eq!(local.await.outcome(), "fwd=miss; stored");

    let name = HeaderName::from_static("x-forwarded-for");
    let keyed = move |cache: &Cache| Site::layer(cache).key_header(name.clone());
    let site = world.site_with(defaults, keyed, shows_address);
    for outcome in ["fwd=miss; stored", "hit"] {
        assert_eq!(site.get("/").header("x-forwarded-for", &address(0)).await.outcome(), outcome);
    }
}

/// A brotli stream with one uncompressed block, which cuts the text in two.
fn brotli_in_two_blocks(text: &[u8]) -> Vec<u8> {
    let (first, second) = text.split_at(text.len() - 4);
    let mut out = Vec::new();
    // The first header has one more bit, for the size of the window.
    out.extend(&((first.len() as u32 - 1) << 4 | 1 << 20).to_le_bytes()[..3]);
    out.extend(first);
    out.extend(&((second.len() as u32 - 1) << 3 | 1 << 19).to_le_bytes()[..3]);
    out.extend(second);
    out.push(0b11);
    out
}

async fn an_address_is_found_in_the_head_and_in_a_compressed_body(world: World) {
    let site = world.site(|call, request| {
        let text = shows_address(call, request).repeat(3);
        let level = flate2::Compression::best();
        let coding = request.uri.path().trim_start_matches('/').to_owned();
        let body = match &*coding {
            "head" => return [("location", text)].into_response(),
            "offer" => return header_of(request, "accept-encoding").into_response(),
            "gzip" => {
                let mut encoder = flate2::write::GzEncoder::new(Vec::new(), level);
                encoder.write_all(text.as_bytes()).unwrap();
                encoder.finish().unwrap()
            }
            "br" => brotli_in_two_blocks(shows_address(call, request).as_bytes()),
            _ => b"unreadable".to_vec(),
        };
        ([("content-encoding", coding)], body).into_response()
    });
    let ask = |path| site.get(path).header("x-forwarded-for", &address(0));
    for path in ["/head", "/gzip", "/br", "/zstd"] {
        assert_eq!(ask(path).await.outcome(), "fwd=miss; detail=address", "{path}");
    }
    let offer = ask("/offer").header("accept-encoding", "zstd, gzip;q=0.5, BR").await;
    assert_eq!(offer.text(), "gzip;q=0.5, BR");
}

async fn a_forged_address_does_not_end_the_protection(world: World) {
    let site = world.site(|_, _| "our resolvers are 8.8.8.8, 1.1.1.1 and 9.9.9.9");
    let ask = |index, from: &str| site.at(index, "/").header("x-forwarded-for", from);
    // The forgers come first, so that each of them gets a turn before the visitors.
    let forged = ["8.8.8.8", "1.1.1.1", "9.9.9.9", "8.8.8.8", "1.1.1.1", "9.9.9.9"];
    let forgers = site.held(6, |index| ask(index, forged[index])).await;
    let visitors = Herd::of(100, |index| ask(index, &address(index)));
    site.waiting(105).await;
    site.gate.open();
    for reply in forgers.replies().await.into_iter().chain(visitors.replies().await) {
        assert_eq!(reply.status, 200);
    }
    assert!(site.gate.calls() <= 7, "{} calls", site.gate.calls());
    assert_eq!(ask(0, "8.8.8.8").await.outcome(), "hit");
}

async fn a_herd_on_a_page_of_addresses_does_not_take_turns(world: World) {
    for (path, different) in [("/one", 1), ("/many", 20)] {
        let site = world.site(shows_address);
        let ask = |index| site.get(path).header("x-forwarded-for", &address(index % different));
        let herd = site.held(20, ask).await;
        site.gate.release(1);
        site.gate.release(2);
        site.gate.reached(20).await;
        site.gate.open();
        for (index, reply) in herd.replies().await.iter().enumerate() {
            assert_eq!(reply.text(), format!("you are {}", address(index % different)));
        }
    }
}

/// Sends `start`, and after the gate the caller's address, cut in two.
fn streaming_site(world: &World, start: &'static str, rest: &Gate) -> Site {
    let rest = rest.clone();
    let settings = |cache: CacheBuilder| cache.max_body(100);
    world.site_with(settings, Site::layer, move |_, request| {
        let mut first = header_of(request, "x-forwarded-for");
        let second = first.split_off(6);
        let rest = rest.clone();
        let later = stream::once(async move { rest.pass().await }).map(move |_| first.clone());
        let chunks = stream::iter([start.to_owned()]).chain(later).chain(stream::iter([second]));
        Body::from_stream(chunks.map(Ok::<_, Infallible>))
    })
}

async fn waiters_get_no_stream_before_it_is_searched(world: World) {
    let rest = Gate::closed();
    let site = streaming_site(&world, "you are ", &rest);
    let ask = |visitor| site.get("/").header("x-forwarded-for", &address(visitor));
    let mut own = ask(0).stream().await.unwrap().into_body();
    assert_eq!(own.frame().await.unwrap().unwrap().into_data().unwrap(), "you are ");
    let waiter = ask(1).spawn();
    site.waiting(1).await;
    rest.open();
    assert_eq!(own.collect().await.unwrap().to_bytes(), address(0));
    assert_eq!(waiter.await.unwrap().text(), format!("you are {}", address(1)));
}

async fn a_body_beyond_the_limit_is_shared_until_it_shows_the_address(world: World) {
    let rest = Gate::closed();
    let site = streaming_site(&world, "x".repeat(200).leak(), &rest);
    let ask = |visitor| site.get("/").header("x-forwarded-for", &address(visitor));
    site.gate.close();
    let own = ask(0).spawn();
    site.gate.reached(1).await;
    let waiter = tokio::spawn(ask(1).stream());
    site.waiting(1).await;
    site.gate.open();
    let shared = waiter.await.unwrap().unwrap().into_body();
    rest.open();
    assert!(own.await.unwrap().text().ends_with(&address(0)));
    assert!(shared.collect().await.is_err());
    assert_eq!(site.gate.calls(), 1);
}
