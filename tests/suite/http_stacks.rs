//! The layer among tower-http's layers, and the requests that ordinary clients send.

use std::convert::Infallible;

use axum::Router;
use axum::body::Body;
use axum::routing::get;
use http::{StatusCode, Uri, Version};
use tower::ServiceBuilder;
use tower_http::compression::CompressionLayer;
use tower_http::cors::CorsLayer;
use tower_http::limit::RequestBodyLimitLayer;
use tower_http::request_id::{MakeRequestUuid, PropagateRequestIdLayer, SetRequestIdLayer};
use tower_http::timeout::{RequestBodyTimeoutLayer, ResponseBodyTimeoutLayer, TimeoutLayer};
use tower_http::trace::TraceLayer;

use crate::support::*;

crate::on_both_stores_and_versions!(
    each_common_layer_works_on_either_side,
    the_recommended_stack_works,
    a_wrapped_body_with_content_still_bypasses,
    a_head_handler_never_answers_a_get,
);
crate::on_both_stores!(
    an_offer_of_another_transport_is_a_plain_get,
    a_wrapper_of_any_type_is_seen_through_over_http_1,
    a_supplied_original_uri_keeps_prefixes_apart,
);

fn text() -> String {
    "words ".repeat(500)
}

fn page(gate: Gate) -> Router {
    Router::new().fallback(async move || (gate.pass().await, ([("etag", "\"1\"")], text())).1)
}

fn cors() -> CorsLayer {
    CorsLayer::new()
        .allow_origin(["http://a.example", "http://b.example"].map(|it| it.parse().unwrap()))
}

/// Sends each kind of read with and without `Accept-Encoding`, on a cold key and then on a warm one.
async fn check_reads(site: &Site, path: &str) {
    for encoding in ["gzip", "identity", "gzip", "identity"] {
        let ask = || site.get(path).header("accept-encoding", encoding);
        let unchanged = ask().header("if-none-match", "\"1\"").await;
        assert_eq!((unchanged.status, unchanged.text()), (304, ""), "{path}");
        assert_eq!(unchanged.header("content-encoding"), "", "{path}");
        let head = ask().method("HEAD").await;
        assert_eq!((head.status, head.text()), (200, ""), "{path}");
        assert_ne!(head.header("content-length"), "0", "{path}");
        let beyond = ask().header("range", "bytes=9999-").await;
        assert_eq!((beyond.status, beyond.text()), (416, ""), "{path}");
        let whole = ask().await;
        assert_eq!(whole.outcome(), "hit", "{path}");
        assert!(whole.header("content-encoding") == "gzip" || whole.text() == text(), "{path}");
    }
}

async fn each_common_layer_works_on_either_side(world: World) {
    let layers: [fn(Router) -> Router; 8] = [
        |router| router.layer(CompressionLayer::new()),
        |router| router.layer(cors()),
        |router| router.layer(TimeoutLayer::with_status_code(StatusCode::GATEWAY_TIMEOUT, HOUR)),
        |router| router.layer(RequestBodyTimeoutLayer::new(HOUR)),
        |router| router.layer(ResponseBodyTimeoutLayer::new(HOUR)),
        |router| router.layer(RequestBodyLimitLayer::new(100)),
        |router| router.layer(SetRequestIdLayer::x_request_id(MakeRequestUuid)),
        |router| router.layer(TraceLayer::new_for_http()),
    ];
    for (index, other) in layers.into_iter().enumerate() {
        for is_inside in [true, false] {
            let site = world.routed(defaults, |cache, gate| match is_inside {
                true => other(page(gate)).layer(Site::layer(cache)),
                false => other(page(gate).layer(Site::layer(cache))),
            });
            check_reads(&site, &format!("/{index}/{is_inside}")).await;
            assert_eq!(site.gate.calls(), if index == 0 && is_inside { 2 } else { 1 });
        }
    }
}

async fn the_recommended_stack_works(world: World) {
    let site = world.routed(defaults, |cache, gate| {
        let stack = ServiceBuilder::new()
            .layer(SetRequestIdLayer::x_request_id(MakeRequestUuid))
            .layer(TraceLayer::new_for_http())
            .layer(PropagateRequestIdLayer::x_request_id())
            .layer(TimeoutLayer::with_status_code(StatusCode::GATEWAY_TIMEOUT, HOUR))
            .layer(cors())
            .layer(CompressionLayer::new())
            .layer(Site::layer(cache).ignore_headers(["origin"]));
        let limits = (RequestBodyLimitLayer::new(100), RequestBodyTimeoutLayer::new(HOUR));
        page(gate).layer(limits).layer(stack)
    });
    check_reads(&site, "/").await;
    let ask = |origin| site.get("/").header("origin", origin);
    let first = ask("http://a.example").await;
    let second = ask("http://b.example").await;
    assert_eq!(second.header("access-control-allow-origin"), "http://b.example");
    assert_ne!(first.header("x-request-id"), second.header("x-request-id"));
    assert_eq!(site.gate.calls(), 1);
}

async fn a_wrapped_body_with_content_still_bypasses(world: World) {
    let site = world.routed(defaults, |cache, _| {
        let echo = Router::new().fallback(async |body: String| body);
        echo.layer(Site::layer(cache)).layer(RequestBodyTimeoutLayer::new(HOUR))
    });
    for text in ["a", "b"] {
        assert_eq!(site.get("/").body(text).await.text(), text);
        let mut streamed = site
            .get("/")
            .body(Body::from_stream(futures_util::stream::iter([Ok::<_, Infallible>(text)])));
        if world.version == Version::HTTP_11 {
            streamed = streamed.header("transfer-encoding", "chunked");
        }
        assert_eq!(streamed.await.text(), text);
    }
}

async fn a_wrapper_of_any_type_is_seen_through_over_http_1(world: World) {
    let site = world.routed(defaults, |cache, gate| {
        page(gate).layer((RequestBodyTimeoutLayer::new(HOUR), Site::layer(cache)))
    });
    site.herd(20, "/").all_get(&text()).await;
    assert_eq!(site.gate.calls(), 1);
    assert_eq!(site.get("/").body("a search").await.outcome(), "fwd=bypass; detail=request");
}

async fn a_head_handler_never_answers_a_get(world: World) {
    for is_wrapped in [false, true] {
        let site = world.routed(defaults, |cache, gate| {
            let head = async move || (gate.pass().await, if is_wrapped { "" } else { "OK" }).1;
            let router = Router::new().route("/{any}", get("page").head(head));
            router.layer(ResponseBodyTimeoutLayer::new(HOUR)).layer(Site::layer(cache))
        });
        let path = &format!("/{is_wrapped}");
        let heads = site.held(10, |index| site.at(index, path).method("HEAD")).await;
        assert_eq!(site.get(path).await.text(), "page", "not in flight");
        site.gate.open();
        heads.all_get("").await;

        site.caches[0].invalidate_url(&format!("http://shop.example{path}")).await.unwrap();
        site.get(path).method("HEAD").await;
        assert_eq!(site.get(path).await.text(), "page", "not stored");
        site.caches[0].mark_url_stale(&format!("http://shop.example{path}")).await.unwrap();
        assert_eq!(site.get(path).method("HEAD").await.header("content-length"), "4");
        until("a GET refreshes", async || site.get(path).await.outcome() == "hit").await;
        assert_eq!((site.get(path).await.text(), site.gate.calls()), ("page", 2));
    }
}

async fn an_offer_of_another_transport_is_a_plain_get(world: World) {
    let site = world.site(|_, request| request.headers.contains_key("upgrade").to_string());
    let offer = |index, protocol| {
        let ask = site.at(index, "/").header("connection", "Upgrade, HTTP2-Settings");
        ask.header("http2-settings", "AAMAAABk").header("upgrade", protocol)
    };
    let offers = ["h2c", "H2C", "TLS/1.2, HTTP/1.1", "HTTP/2.0"];
    Herd::of(20, |index| offer(index, offers[index % 4])).all_get("false").await;
    assert_eq!(site.gate.calls(), 1);
    assert_eq!(offer(0, "h2c, websocket").await.text(), "true");
}

async fn a_supplied_original_uri_keeps_prefixes_apart(world: World) {
    /// Stands for the `OriginalUri` of another version of axum.
    #[derive(Clone)]
    struct OtherUri(Uri);

    let as_another_version = async |mut request: axum::extract::Request| {
        let axum::extract::OriginalUri(uri) = request.extensions_mut().remove().unwrap();
        request.extensions_mut().insert(OtherUri(uri));
        request
    };
    let site = world.routed(
        |cache| cache.near_size(0),
        |cache, gate| {
            let layer =
                Site::layer(cache).original_uri(|it| Some(&it.extensions.get::<OtherUri>()?.0));
            let layer = layer.ignore_extension::<OtherUri>();
            let inner = Router::new()
                .route("/x", axum::routing::any(async move || gate.pass().await.to_string()));
            let inner = inner.layer(layer).layer(axum::middleware::map_request(as_another_version));
            Router::new().nest("/public", inner.clone()).nest("/admin", inner)
        },
    );
    site.herd(2, "/admin/x").all_get("1").await;
    site.herd(2, "/public/x").all_get("2").await;
    site.get("/admin/x").method("PUT").await;
    site.herd(2, "/admin/x").all_get("4").await;
}
