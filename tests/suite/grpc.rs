//! A gRPC status is treated like its equivalent in HTTP.

use std::convert::Infallible;

use axum::Router;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, StatusCode, Version};
use http_body::Frame;
use http_body_util::StreamBody;
use tower_stampede::{CacheBuilder, Policy, StampedeLayer};

use crate::support::*;

/// Where a response has its status.
#[derive(Clone, Copy, Debug)]
enum Form {
    TrailersOnly,
    ReadyTrailers,
    LateTrailers,
}

const FORMS: [Form; 3] = [Form::TrailersOnly, Form::ReadyTrailers, Form::LateTrailers];
const GRPC: (&str, &str) = ("content-type", "application/grpc");

fn response(form: Form, status: &str, message: String) -> Response {
    if let Form::TrailersOnly = form {
        return [GRPC, ("grpc-status", status), ("grpc-message", &message)].into_response();
    }
    let mut trailers = HeaderMap::new();
    trailers.insert("grpc-status", status.parse().unwrap());
    let end = stream::once(async move {
        if let Form::LateTrailers = form {
            outlast(ms(1)).await;
        }
        Frame::trailers(trailers)
    });
    let frames = stream::iter([Frame::data(Bytes::from(message))]).chain(end);
    ([GRPC], Body::new(StreamBody::new(frames.map(Ok::<_, Infallible>)))).into_response()
}

fn site(
    world: &World,
    settings: impl Fn(CacheBuilder) -> CacheBuilder,
    answer: impl Fn(usize) -> Response + Clone + Send + Sync + 'static,
) -> Site {
    world.routed(settings, |cache, gate| {
        let answer = answer.clone();
        let layer = StampedeLayer::new(cache, Policy::fresh_for(BRIEF).stale_if_error(HOUR));
        Router::new()
            .fallback(async move || answer(gate.pass().await))
            .layer(layer.body_reads(|_| true))
    })
}

fn call(site: &Site, index: usize, method: &str) -> Ask {
    site.at(index, method).method("POST").header(GRPC.0, GRPC.1).body("tea")
}

fn status(reply: &Reply) -> &str {
    assert_eq!((reply.status, reply.header(GRPC.0)), (200, GRPC.1), "{reply:?}");
    reply.trailers.as_ref().unwrap_or(&reply.headers)["grpc-status"].to_str().unwrap()
}

#[tokio::test]
async fn each_status_does_to_the_stale_copy_what_its_http_equivalent_does() {
    let failures = ["2", "4", "8", "12", "13", "14", "15", "99", "junk"];
    let refusals = ["5", "7", "16"];
    let bad_requests = ["1", "3", "6", "9", "10", "11"];
    for form in FORMS {
        for code in failures.into_iter().chain(refusals).chain(bad_requests) {
            let world = World::new(false, Version::HTTP_2).await;
            let site = site(&world, defaults, move |call| match call {
                1 => response(Form::ReadyTrailers, "0", "old".into()),
                2 => response(form, code, "error".into()),
                _ => response(form, "14", "down".into()),
            });
            call(&site, 0, "/Get").await;
            outlast(BRIEF).await;
            let expected = if failures.contains(&code) { "0" } else { code };
            assert_eq!(status(&call(&site, 0, "/Get").await), expected, "{form:?} {code}");
            let expected = if refusals.contains(&code) { "14" } else { "0" };
            assert_eq!(status(&call(&site, 0, "/Get").await), expected, "{form:?} {code}");
        }
    }
}

#[tokio::test]
async fn a_failure_reaches_the_waiters_of_every_process_without_its_message() {
    let world = World::new(true, Version::HTTP_2).await;
    for form in FORMS {
        for code in ["14", "15"] {
            let site = site(&world, defaults, move |_| response(form, code, "secret".into()));
            let herd = site.held(50, |index| call(&site, index, &format!("/{form:?}{code}"))).await;
            site.gate.open();
            let replies = herd.replies().await;
            assert!(replies.iter().all(|reply| status(reply) == code), "{replies:?}");
            let told = replies.iter().filter(|reply| format!("{reply:?}").contains("secret"));
            assert_eq!((told.count(), site.gate.calls()), (1, 1), "{form:?}");
        }
    }
}

#[tokio::test]
async fn a_failure_that_may_not_be_stored_is_still_a_failure() {
    let world = World::new(false, Version::HTTP_2).await;
    let site = site(&world, defaults, |call| match call {
        1 => response(Form::ReadyTrailers, "0", "old".into()),
        _ => [GRPC, ("grpc-status", "14"), ("cache-control", "no-store")].into_response(),
    });
    call(&site, 0, "/Get").await;
    outlast(BRIEF).await;
    assert_eq!(call(&site, 0, "/Get").header("cache-control", "no-store").await.text(), "old");
    assert_eq!(call(&site, 0, "/Get").await.text(), "old");
}

#[tokio::test]
async fn the_layers_own_errors_are_grpc_statuses() {
    let world = World::new(false, Version::HTTP_2).await;
    let unavailable = |_| StatusCode::SERVICE_UNAVAILABLE.into_response();

    let hasty = site(&world, |cache| cache.wait(BRIEF), unavailable);
    let _holder = hasty.held(1, |_| call(&hasty, 0, "/Refused")).await;
    assert_eq!(status(&call(&hasty, 0, "/Refused").await), "14");

    let slow = site(&world, |cache| cache.compute_timeout(BRIEF), unavailable);
    slow.gate.close();
    for reply in Herd::of(4, |index| call(&slow, index, "/Slow")).replies().await {
        assert_eq!(status(&reply), "4");
    }

    let failing = site(&world, defaults, unavailable);
    let holder = failing.held(1, |_| call(&failing, 0, "/Down")).await;
    let waiter = call(&failing, 1, "/Down").spawn();
    failing.waiting(1).await;
    failing.gate.open();
    assert_eq!(holder.replies().await[0].status, 503);
    assert_eq!(status(&waiter.await.unwrap()), "14");
}

#[tokio::test]
async fn grpc_web_bypasses() {
    let world = World::new(false, Version::HTTP_11).await;
    for kind in ["application/grpc-web+proto", "application/grpc-web-text"] {
        let site = site(&world, defaults, move |_| [(GRPC.0, kind)].into_response());
        let reply = site.get("/Get").method("POST").header(GRPC.0, kind).body("tea").await;
        assert_eq!(reply.outcome(), "fwd=bypass; detail=request");
    }
}

#[tokio::test]
async fn one_callers_deadline_fails_no_other() {
    let world = World::new(true, Version::HTTP_2).await;
    let site = world.routed(defaults, |cache, gate| {
        let answer = async move |request: HeaderMap| {
            gate.pass().await;
            let code = if request.contains_key("grpc-timeout") { "4" } else { "0" };
            response(Form::ReadyTrailers, code, "tea".into())
        };
        Router::new().fallback(answer).layer(Site::layer(cache).body_reads(|_| true))
    });
    let _hasty = site.held(1, |_| call(&site, 0, "/Get").header("grpc-timeout", "100m")).await;
    let patient = Herd::of(20, |index| call(&site, index, "/Get").header("grpc-timeout", "30S"));
    site.waiting(20).await;
    site.gate.open();
    assert!(patient.replies().await.iter().all(|reply| status(reply) == "0"));
    assert_eq!(site.gate.calls(), 1);
}

#[tokio::test]
async fn every_waiter_is_told_when_to_retry() {
    let world = World::new(true, Version::HTTP_2).await;
    for (sent, told) in [("2500", "2500"), ("-1", "-1"), ("never", "-1")] {
        let site = site(&world, defaults, move |_| {
            let mut trailers = HeaderMap::new();
            trailers.insert("grpc-status", 14.into());
            trailers.insert("grpc-retry-pushback-ms", sent.parse().unwrap());
            let frames = stream::iter([Ok::<_, Infallible>(Frame::<Bytes>::trailers(trailers))]);
            ([GRPC], Body::new(StreamBody::new(frames))).into_response()
        });
        let herd = site.held(20, |index| call(&site, index, &format!("/{sent}"))).await;
        site.gate.open();
        let replies = herd.replies().await;
        let told = replies.iter().filter(|reply| reply.header("grpc-retry-pushback-ms") == told);
        assert_eq!(told.count(), 19, "{replies:?}");
    }

    let dates = [
        ("date", "Sun, 06 Nov 1994 08:49:37 GMT"),
        ("retry-after", "Sun, 06 Nov 1994 09:49:37 GMT"),
    ];
    let site = world.site(move |_, _| (StatusCode::SERVICE_UNAVAILABLE, dates));
    let herd = site.held(20, |index| site.at(index, "/page")).await;
    site.gate.open();
    let replies = herd.replies().await;
    assert_eq!(replies.iter().filter(|reply| reply.header("retry-after") == "3600").count(), 19);
}
