//! A key that is written faster than it can be computed.

use axum::http::request::Parts;
use bytes::Bytes;
use futures_util::future::join_all;
use tower_stampede::{Cache, Computed, Store};

use crate::support::*;

crate::on_both_stores!(
    a_voided_value_reaches_those_in_other_processes_who_came_before_it,
    a_voided_response_reaches_only_requests_for_its_variant,
);

async fn write(cache: &Cache, way: &str) {
    let written = match way {
        "key" => cache.invalidate("key").await,
        _ => cache.invalidate_tag("row").await,
    };
    written.unwrap();
}

/// Returns the number of the compute, which the value repeats `len` times.
fn ask(cache: &Cache, gate: &Gate, len: usize) -> tokio::task::JoinHandle<u8> {
    let cache = cache.clone();
    let gate = gate.clone();
    let compute = async move || {
        let value = Bytes::from(vec![gate.pass().await as u8; len]);
        Ok::<_, ()>(Computed::new(LASTING, value).tag("row"))
    };
    tokio::spawn(async move { cache.get_or_compute_with("key", compute).await.unwrap()[len - 1] })
}

async fn hand_over(open: impl Fn() -> Cache) {
    for (way, len) in [("key", 1), ("tag", 1), ("key", 600 << 10)] {
        let caches = [(); 6].map(|()| open());
        caches[0].clear().await.unwrap();
        let gate = Gate::closed();
        let first = ask(&caches[0], &gate, len);
        gate.reached(1).await;
        let early = Vec::from_iter(caches[1..].iter().map(|cache| ask(cache, &gate, len)));
        until_waiting(&caches, 5).await;
        // A process works out when a compute began only to within a few round trips.
        outlast(ms(500)).await;

        // The first compute began before the others arrived, so one of them has to run the second.
        write(&caches[0], way).await;
        gate.release(1);
        assert_eq!(soon(first).await.unwrap(), 1);
        gate.reached(2).await;
        until_waiting(&caches, 4).await;
        write(&caches[0], way).await;
        let late = Vec::from_iter(caches.iter().map(|cache| ask(cache, &gate, len)));
        until("the late ones wait", async || {
            caches.iter().map(|cache| cache.stats().waiters_now).sum::<usize>() >= 9
        })
        .await;
        gate.release(2);

        // One process runs the third compute, and the others' early callers need not wait for it.
        until("the second value is handed over", async || {
            early.iter().filter(|caller| caller.is_finished()).count() >= 4
        })
        .await;
        gate.open();
        let early: Vec<_> = join_all(early).await.into_iter().map(Result::unwrap).collect();
        assert!(early.iter().filter(|value| **value == 2).count() >= 4, "{way}: {early:?}");
        for caller in late {
            assert_eq!(caller.await.unwrap(), 3, "{way}");
        }
    }
}

async fn a_voided_value_reaches_those_in_other_processes_who_came_before_it(world: World) {
    hand_over(|| world.cache()).await;
}

#[tokio::test]
async fn a_voided_value_is_handed_over_on_a_cluster() {
    let cluster = Cluster::start().await;
    hand_over(|| Cache::new(&Store::open(&cluster.url()).unwrap(), "test").unwrap()).await;
}

async fn a_voided_response_reaches_only_requests_for_its_variant(world: World) {
    let language =
        |request: &Parts| request.headers["accept-language"].to_str().unwrap().to_owned();
    let site =
        world.trusting_site(move |_, request| ([("vary", "accept-language")], language(request)));
    let languages = ["de", "fr", "en", "it", "es"];
    let herd =
        site.held(10, |index| site.at(index, "/").header("accept-language", languages[index % 5]));
    let herd = herd.await;
    outlast(ms(200)).await;
    for call in 1..4 {
        site.gate.reached(call).await;
        site.caches[0].invalidate_url("http://shop.example/").await.unwrap();
        site.gate.release(call);
    }
    site.gate.open();
    for (index, reply) in herd.replies().await.iter().enumerate() {
        assert_eq!(reply.text(), languages[index % 5]);
    }
}
