//! Requests for a range, on a miss and beside compression.

use std::convert::Infallible;

use axum::Router;
use axum::body::Body;
use futures_util::{StreamExt, stream};
use tower_http::compression::CompressionLayer;
use tower_stampede::{Cache, CacheBuilder};

use crate::support::*;

crate::on_both_stores!(
    a_herd_of_ranges_shares_one_compute_of_the_whole,
    a_range_beyond_what_can_be_stored_goes_to_the_service,
    a_compressed_download_is_never_resumed_with_plain_bytes,
    if_match_with_a_generated_etag_is_answered_from_the_entry,
);

const DIGITS: &str = "0123456789";

fn with_etags(cache: &Cache) -> tower_stampede::StampedeLayer {
    Site::layer(cache).generate_etags(true)
}

/// A body of known length that arrives byte by byte.
fn trickle() -> ([(&'static str, usize); 1], Body) {
    let bytes = stream::iter(DIGITS.chars()).then(async |digit| {
        tokio::task::yield_now().await;
        Ok::<_, Infallible>(digit.to_string())
    });
    ([("content-length", DIGITS.len())], Body::from_stream(bytes))
}

async fn a_herd_of_ranges_shares_one_compute_of_the_whole(world: World) {
    let ranges = [("0-", 206, DIGITS), ("2-4", 206, "234"), ("7-99", 206, "789"), ("10-", 416, "")];
    for first in 0..ranges.len() {
        for (path, control) in [("/stored", "public"), ("/private", "private")] {
            let site = world.site(move |_, _| ([("cache-control", control)], trickle()));
            let range = |index: usize| ranges[(first + index) % ranges.len()];
            let ask = |index| {
                let ask = site.at(index / 4, &format!("{path}/{first}"));
                ask.header("range", &format!("bytes={}", range(index).0))
            };
            let count = if control == "public" { 8 } else { 1 };
            let holder = site.held(1, ask).await;
            let waiters = Herd::of(count - 1, |index| ask(index + 1));
            site.waiting(count - 1).await;
            site.gate.open();
            let replies = holder.replies().await.into_iter().chain(waiters.replies().await);
            for (index, reply) in replies.enumerate() {
                let (_, status, text) = range(index);
                assert_eq!((reply.status, reply.text()), (status, text), "{reply:?}");
            }
            assert_eq!(site.gate.calls(), 1);
        }
    }
}

async fn a_range_beyond_what_can_be_stored_goes_to_the_service(world: World) {
    let settings = |cache: CacheBuilder| cache.max_body(1000);
    let site = world.site_with(settings, Site::layer, |_, request| header_of(request, "range"));
    for range in ["bytes=1001-", "bytes=-5", "bytes=0-1,5-6"] {
        let reply = site.get("/").header("range", range).await;
        assert_eq!((reply.text(), reply.outcome()), (range, "fwd=bypass; detail=request"));
    }
}

async fn a_compressed_download_is_never_resumed_with_plain_bytes(world: World) {
    let site = world.routed(defaults, |cache, _| {
        let file = Router::new().fallback(DIGITS.repeat(100));
        file.layer(with_etags(cache)).layer(CompressionLayer::new())
    });
    let whole = site.get("/").header("accept-encoding", "gzip").await;
    assert_eq!(whole.header("content-encoding"), "gzip");
    for condition in ["if-range", "if-match", "referer"] {
        let resume = |coding| {
            let ask = site.get("/").header("range", "bytes=995-").header("accept-encoding", coding);
            ask.header(condition, whole.header("etag"))
        };
        let compressed = resume("gzip").await;
        assert_eq!((compressed.status, &compressed.body), (200, &whole.body));
        for coding in ["identity", "identity;q=1, *;q=0", "gzip; q=0.0", ""] {
            let plain = resume(coding).await;
            assert_eq!((plain.status, plain.text()), (206, "56789"), "{coding}");
        }
    }
}

async fn if_match_with_a_generated_etag_is_answered_from_the_entry(world: World) {
    let site = world.site_with(defaults, with_etags, |call, request| {
        assert_eq!(header_of(request, "if-match"), "");
        if call <= 2 { DIGITS } else { "a new version" }
    });
    let etag = site.get("/").await.header("etag").to_owned();
    let resume = || site.get("/").header("range", "bytes=8-").header("if-match", &etag);
    // From the entry, from a compute of the same bytes, and from a compute of others.
    for (status, text, calls) in [(206, "89", 1), (206, "89", 2), (412, "", 3)] {
        let reply = resume().await;
        assert_eq!((reply.status, reply.text(), site.gate.calls()), (status, text, calls));
        site.caches[0].invalidate_url("http://shop.example/").await.unwrap();
    }
}
