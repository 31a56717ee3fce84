//! A process with the cache on can rely on the entries and leases of one in the shadow.

use axum::Router;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use http::request::Parts;
use tower_stampede::Cache;

use super::{open, shadow};
use crate::support::*;
use crate::verified_hits::reader::*;

crate::on_both_stores!(
    an_invalidation_during_the_run_voids_its_entry,
    an_entry_ends_with_its_input,
    the_misses_of_a_batch_follow_inputs_although_it_has_hits,
    variants_stay_apart_and_private_answers_are_not_stored,
    the_answer_to_a_condition_is_not_stored_as_the_page,
    one_callers_deadline_fails_no_waiter,
    a_page_that_is_gone_is_reported_although_each_request_has_a_deadline,
    a_caller_who_leaves_frees_the_lease_and_fails_no_waiter,
);

async fn an_invalidation_during_the_run_voids_its_entry(world: World) {
    for way in WAYS {
        let reader = Reader::new(&open(&world, shadow), way);
        for kind in ["key", "tag", "clear"] {
            let other = reader.on(&open(&world, defaults));
            reader.invalidate().await;
            reader.write(Answer::Text("old"));
            reader.gate.close();
            let calls = reader.gate.calls();
            let caller = reader.spawn("key");
            reader.gate.reached(calls + 1).await;
            reader.write(Answer::Text("new"));
            match kind {
                "key" => other.invalidate().await,
                "tag" => other.cache.invalidate_tag("row").await.unwrap(),
                _ => other.cache.clear().await.unwrap(),
            }
            reader.gate.open();
            assert_eq!(caller.await.unwrap().unwrap(), "old");
            assert_eq!(other.read().await, "new", "{way:?} {kind}");
        }
    }
}

async fn an_entry_ends_with_its_input(world: World) {
    for via in Via::ALL {
        for (input, by_tag) in [("miss", false), ("miss", true), ("hit", false), ("hit", true)] {
            let chain = Chain::new(&open(&world, shadow), via);
            let other = chain.on(&open(&world, defaults));
            let write = async || {
                let row = chain.row.write();
                let cache = &other.cache;
                let sent = if by_tag {
                    cache.invalidate_tag("row").await
                } else {
                    cache.invalidate("level 0").await
                };
                sent.unwrap();
                row
            };
            chain.cache.clear().await.unwrap();
            other.cache.catch_up().await.unwrap();
            if input == "hit" {
                chain.read(0).await;
            }
            chain.read(1).await;
            assert_eq!((other.read(1).await, chain.upper_computes.calls()), (0, 1));
            assert_eq!(write().await, other.read(1).await, "{via:?} {input}");

            // Now the write comes during the run.
            chain.cache.invalidate("level 1").await.unwrap();
            other.cache.catch_up().await.unwrap();
            chain.upper_computes.close();
            let caller = tokio::spawn(chain.try_read(1));
            chain.upper_computes.reached(3).await;
            let row = write().await;
            chain.upper_computes.open();
            caller.await.unwrap().unwrap();
            assert_eq!(other.read(1).await, row, "{via:?} {input}");
        }
    }
}

async fn the_misses_of_a_batch_follow_inputs_although_it_has_hits(world: World) {
    let chain = Chain::new(&open(&world, shadow), Via::Values);
    let read = async |chain: &Chain, keys: &[&str]| {
        let inner = chain.clone();
        let load = move |keys: Vec<String>| {
            let row = inner.try_read(0);
            async { row.await.map(|row| keys.into_iter().map(move |key| (key, row))) }
        };
        chain.cache.get_or_compute_many(keys.to_vec(), LASTING, load).await.unwrap()
    };
    read(&chain, &["hit"]).await;
    read(&chain, &["hit", "miss"]).await;
    let other = chain.on(&open(&world, defaults));
    assert_eq!(other.cache.get("miss").await, Some(0_usize));
    chain.row.write();
    other.cache.invalidate("level 0").await.unwrap();
    assert_eq!(read(&other, &["miss"]).await["miss"], 1);
}

/// The first server is in the shadow, and the second has the cache on.
struct Rollout {
    gate: Gate,
    caches: [Cache; 2],
    clients: [Client; 2],
    _servers: [Server; 2],
}

impl Rollout {
    fn new(world: &World, answer: fn(usize, &Parts) -> Response) -> Self {
        let gate = Gate::default();
        let caches = [open(world, shadow), open(world, defaults)];
        let servers = caches.each_ref().map(|cache| {
            let gate = gate.clone();
            let handler = async move |request: Request| {
                let request = request.into_parts().0;
                answer(gate.pass().await, &request)
            };
            Server::start(Router::new().fallback(handler).layer(Site::layer(cache)))
        });
        let clients = servers.each_ref().map(|server| server.client(world.version));
        Self { gate, caches, clients, _servers: servers }
    }

    fn shadowed(&self, path: &str) -> Ask {
        self.clients[0].get(path)
    }

    fn cached(&self, path: &str) -> Ask {
        self.clients[1].get(path)
    }
}

async fn variants_stay_apart_and_private_answers_are_not_stored(world: World) {
    let site = Rollout::new(&world, |call, request| {
        let text = format!("{call} {}", header_of(request, "accept-language"));
        let header = match request.uri.path() {
            "/private" => ("cache-control", "private"),
            "/cookie" => ("set-cookie", "id=1"),
            _ => ("vary", "accept-language"),
        };
        ([header], text).into_response()
    });
    for language in ["de", "fr"] {
        site.shadowed("/").header("accept-language", language).await;
    }
    for (language, text) in [("fr", "2 fr"), ("de", "1 de"), ("it", "3 it")] {
        assert_eq!(site.cached("/").header("accept-language", language).await.text(), text);
    }
    for path in ["/private", "/cookie"] {
        assert_ne!(site.shadowed(path).await.text(), site.cached(path).await.text());
    }
}

async fn the_answer_to_a_condition_is_not_stored_as_the_page(world: World) {
    let site = Rollout::new(&world, |_, request| {
        let status = match () {
            () if request.headers.contains_key("range") => StatusCode::RANGE_NOT_SATISFIABLE,
            () if request.headers.contains_key("if-match") => StatusCode::PRECONDITION_FAILED,
            () if request.headers.contains_key("if-none-match") => StatusCode::NOT_MODIFIED,
            () => StatusCode::OK,
        };
        (status, [("cache-control", "max-age=3600")]).into_response()
    });
    for (name, value) in [("range", "bytes=9-"), ("if-match", "\"1\""), ("if-none-match", "\"1\"")]
    {
        let path = format!("/{name}");
        assert_ne!(site.shadowed(&path).header(name, value).await.status, 200);
        let reply = site.cached(&path).await;
        assert_eq!(reply.status, 200, "{name}");
        assert!(reply.outcome().contains("stored"), "{reply:?}");
    }
}

async fn one_callers_deadline_fails_no_waiter(world: World) {
    let site = Rollout::new(&world, |_, request| {
        if !request.headers.contains_key("x-envoy-expected-rq-timeout-ms") {
            return "page".into_response();
        }
        let cut_off = futures_util::stream::iter([Err::<String, _>("the deadline has passed")]);
        match request.uri.path() {
            "/head" => StatusCode::GATEWAY_TIMEOUT.into_response(),
            _ => axum::body::Body::from_stream(cut_off).into_response(),
        }
    });
    for path in ["/head", "/body"] {
        let calls = site.gate.calls();
        site.gate.close();
        let hasty = site.shadowed(path).header("x-envoy-expected-rq-timeout-ms", "1");
        let hasty = tokio::spawn(hasty.attempt());
        site.gate.reached(calls + 1).await;
        let waiter = site.cached(path).spawn();
        until_waiting(&site.caches[1..], 1).await;
        site.gate.open();
        assert!(!hasty.await.unwrap().is_ok_and(|reply| reply.status == 200));
        assert_eq!(waiter.await.unwrap().text(), "page", "{path}");
    }
}

async fn a_page_that_is_gone_is_reported_although_each_request_has_a_deadline(world: World) {
    let site = Rollout::new(&world, |call, _| {
        if call == 1 { StatusCode::OK } else { StatusCode::NOT_FOUND }.into_response()
    });
    let ask = async || drop(site.shadowed("/").header("x-envoy-expected-rq-timeout-ms", "9").await);
    until_verified(&site.caches[0], "outdated", ask).await;
    assert_eq!(site.cached("/").await.status, 404);
}

async fn a_caller_who_leaves_frees_the_lease_and_fails_no_waiter(world: World) {
    for way in WAYS {
        let reader =
            Reader::new(&open(&world, |it| shadow(it).lease(HOUR).compute_timeout(HOUR)), way);
        reader.gate.close();
        let caller = reader.spawn("key");
        reader.gate.reached(1).await;
        let other = reader.on(&open(&world, |it| it.wait(HOUR)));
        let waiter = other.spawn("key");
        until_waiting(std::slice::from_ref(&other.cache), 1).await;
        assert_eq!(reader.gate.calls(), 1);
        drop(caller);
        reader.gate.reached(2).await;
        assert_eq!(reader.gate.inside(), 1, "the run ends with its caller");
        reader.gate.open();
        assert_eq!(waiter.await.unwrap().unwrap(), "old", "{way:?}");
    }
}
