//! `serve_marked_stale(false)`: a copy that was marked stale is only a fallback.

use tower_stampede::{CacheBuilder, Policy};

use crate::support::*;

crate::on_both_stores!(
    callers_wait_for_the_new_value_and_get_the_old_one_only_for_a_failure,
    without_stale_if_error_a_failure_is_returned,
    a_soft_time_out_gives_the_old_value,
    a_result_of_a_fallback_is_not_fresh,
    a_request_after_the_mark_does_not_join_a_body_from_before_it,
    a_copy_that_has_only_expired_is_still_served_at_once,
);

fn strict(settings: CacheBuilder) -> CacheBuilder {
    settings.serve_marked_stale(false).retry_after(BRIEF)
}

async fn callers_wait_for_the_new_value_and_get_the_old_one_only_for_a_failure(world: World) {
    for via in Via::ALL {
        let cache = world.cache_with(strict);
        cache.clear().await.unwrap();
        let chain = Chain::new(&cache, via).tagged_throughout();
        let server = chain.serve(1);
        shown_by(&server).await;
        chain.row.write();
        cache.mark_tag_stale("row").await.unwrap();
        assert_eq!(shown_by(&server).await, 1);

        chain.row.write();
        chain.row.fail();
        cache.mark_tag_stale("row").await.unwrap();
        let client = server.client(world.version);
        Herd::of(50, |_| client.get("/page")).all_get("1").await;
        chain.row.recover();
        until("it has the new row", async || shown_by(&server).await == 2).await;
    }
}

async fn without_stale_if_error_a_failure_is_returned(world: World) {
    let policy = LASTING.stale_while_revalidate(HOUR);
    let chain = Chain { policy, ..Chain::new(&world.cache_with(strict), Via::Values) };
    chain.read(0).await;
    chain.row.fail();
    chain.cache.mark_stale("level 0").await.unwrap();
    assert_eq!(chain.cache.get::<usize>("level 0").await, None);
    assert_eq!(chain.try_read(0).await, Err(()));
}

async fn a_soft_time_out_gives_the_old_value(world: World) {
    let cache = world.cache_with(|cache| strict(cache).soft_timeout(BRIEF));
    let chain = Chain::new(&cache, Via::Values);
    chain.read(0).await;
    chain.row.write();
    chain.row.queries.close();
    cache.mark_stale("level 0").await.unwrap();
    assert_eq!(chain.read(0).await, 0);
    chain.row.queries.open();
    until("it has the new row", async || chain.read(0).await == 1).await;
    assert_eq!(chain.row.queries.calls(), 2);
}

async fn a_result_of_a_fallback_is_not_fresh(world: World) {
    let chain = Chain::new(&world.cache_with(strict), Via::Values);
    chain.read(0).await;
    chain.row.write();
    chain.row.fail();
    chain.cache.mark_stale("level 0").await.unwrap();
    assert_eq!(chain.read(2).await, 0);
    chain.row.recover();
    until("it has the new row", async || chain.read(2).await == 1).await;
}

async fn a_copy_that_has_only_expired_is_still_served_at_once(world: World) {
    let policy = Policy::fresh_for(BRIEF).stale_while_revalidate(HOUR);
    let chain = Chain { policy, ..Chain::new(&world.cache_with(strict), Via::Values) };
    chain.read(0).await;
    chain.row.queries.close();
    outlast(BRIEF).await;
    assert_eq!(chain.read(0).await, 0);
}

async fn a_request_after_the_mark_does_not_join_a_body_from_before_it(world: World) {
    let chunks = Gate::closed();
    let held = chunks.clone();
    let site = world.site_with(strict, Site::layer, move |call, _| {
        let held = held.clone();
        let chunk = async move {
            held.pass().await;
            std::io::Result::Ok(call.to_string())
        };
        (
            [("cache-groups", "row")],
            axum::body::Body::from_stream(futures_util::stream::once(chunk)),
        )
    });
    for (path, new) in [("/url", "2"), ("/tag", "4")] {
        chunks.close();
        let _early = site.get(path).stream().await.unwrap();
        match path {
            "/url" => site.caches[0].mark_url_stale("http://shop.example/url").await.unwrap(),
            _ => site.caches[0].mark_tag_stale("row").await.unwrap(),
        }
        let late = site.get(path).spawn();
        site.waiting(1).await;
        chunks.open();
        assert_eq!(late.await.unwrap().text(), new);
    }
}
