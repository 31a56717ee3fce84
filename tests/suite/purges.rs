//! Invalidations in groups, of a whole namespace, and through the tags that things inherit.

use axum::{Extension, Router};
use http::StatusCode;
use tower_stampede::{Cache, Computed, Error, Invalidations, Store, Tags};

use crate::support::*;

crate::on_both_stores!(
    one_call_takes_any_mix,
    clear_reaches_every_entry_and_wins_against_a_compute,
    tags_of_the_layer_and_of_the_handler_add_up,
    a_write_names_invalidations_that_clients_do_not_see,
    a_value_that_is_set_can_have_tags,
    a_page_inherits_the_tags_of_its_values,
    a_write_can_leave_its_location_alone,
    refresh_returns_the_new_value_while_others_keep_the_old,
    refreshes_that_keep_coming_share_their_computes,
    a_page_built_from_a_value_that_is_marked_stale_is_fresh_for_a_second,
);

async fn one_call_takes_any_mix(world: World) {
    let site = world.site(numbered);
    let gate = Gate::default();
    let cache = &site.caches[0];
    let values = async || {
        [
            count(cache, "hard", &gate).await,
            count_tagged(cache, "tagged", &["row"], &gate).await,
            count(cache, "soft", &gate).await,
        ]
    };
    assert_eq!((values().await, site.get("/").await.text()), ([1, 2, 3], "1"));
    let all = Invalidations::new().url("/relative").key("hard").tag("row").stale_key("soft");
    let error = cache.invalidate_all(all.url("http://shop.example/")).await;
    assert!(matches!(error, Err(Error::Invalid { .. })));
    assert_eq!((values().await, site.get("/").await.text()), ([4, 5, 3], "2"));
    until("the soft one is refreshed", async || values().await == [4, 5, 6]).await;
}

async fn clear_reaches_every_entry_and_wins_against_a_compute(world: World) {
    let site = world.site(numbered);
    let gate = Gate::default();
    let neighbour = Cache::new(&world.store(), "other").unwrap();
    neighbour.set("key", LASTING, 7).await.unwrap();
    site.herd(2, "/").all_get("1").await;
    let slow = Gate::closed();
    let [first, second] = &site.caches;
    count(first, "key", &gate).await;
    let under_way = count(second, "slow", &slow);
    slow.reached(1).await;

    first.clear().await.unwrap();
    slow.open();
    under_way.await;
    assert_eq!((count(first, "key", &gate).await, count(first, "slow", &slow).await), (2, 2));
    assert_eq!(site.get("/").await.text(), "2");
    until("the other process hears", async || site.at(1, "/").await.text() == "2").await;
    assert_eq!(world.cache().get("key").await, Some(2));
    assert_eq!(Cache::new(&world.store(), "other").unwrap().get("key").await, Some(7));
}

#[tokio::test]
async fn clear_costs_the_same_for_any_size_and_holds_when_its_message_is_lost() {
    let redis = Redis::start().await;
    let wire = Wire::to(&redis).await;
    let gate = Gate::default();
    let cache = Cache::builder(&redis.store(), "test").near_size(0).build().unwrap();
    let deaf = Cache::new(&wire.store, "test").unwrap();
    cache.clear().await.unwrap();
    let mut costs = Vec::new();
    for keys in [1, 200] {
        for key in 0..keys {
            cache.set(&key.to_string(), LASTING, 0).await.unwrap();
        }
        let commands = redis.monitor();
        cache.clear().await.unwrap();
        costs.push(commands().len());
    }
    assert!(costs[1] <= costs[0] + 10, "{costs:?}");

    count(&deaf, "key", &gate).await;
    wire.lose_messages_with(":invalidate");
    cache.clear().await.unwrap();
    outlast(secs(1)).await;
    assert_eq!(count(&deaf, "key", &gate).await, 2);
}

async fn tags_of_the_layer_and_of_the_handler_add_up(world: World) {
    let layer =
        |cache: &Cache| Site::layer(cache).tag_with(|request| [request.uri.path().to_owned()]);
    let site = world.site_with(defaults, layer, |call, _| {
        let mut tags = Tags::new(["first"]);
        tags.extend(["second"]);
        ([("cache-groups", "\"header\"")], Extension(tags), call.to_string())
    });
    for (index, tag) in ["/page", "first", "second", "header", "unrelated"].into_iter().enumerate()
    {
        assert_eq!(site.get("/page").await.text(), (index + 1).to_string());
        site.caches[0].invalidate_tag(tag).await.unwrap();
    }
    assert_eq!(site.get("/page").await.outcome(), "hit");
}

async fn a_write_names_invalidations_that_clients_do_not_see(world: World) {
    let site = world.site(|call, _| {
        (Extension(Invalidations::new().url("/list").key("secret")), call.to_string())
    });
    site.caches[0].set("secret", LASTING, 1).await.unwrap();
    site.get("/list").await;
    assert_eq!(site.get("/list").await.text(), "1", "a read invalidates nothing");
    let written = site.get("/item").method("PUT").await;
    assert!(!format!("{written:?}").contains("secret"));
    assert_eq!(
        (site.get("/list").await.text(), site.caches[0].get::<u8>("secret").await),
        ("3", None)
    );
}

async fn a_value_that_is_set_can_have_tags(world: World) {
    let (cache, other) = (world.cache(), world.cache_with(|cache| cache.near_size(0)));
    for value in 0..2 {
        cache.set_with("key", Computed::new(LASTING, value).tag("tenant:a")).await.unwrap();
        assert_eq!(other.get("key").await, Some(value));
        cache.invalidate_tag("tenant:a").await.unwrap();
        assert_eq!((cache.get::<u8>("key").await, other.get::<u8>("key").await), (None, None));
    }
}

async fn a_page_inherits_the_tags_of_its_values(world: World) {
    let site = world.routed(defaults, |cache, gate| {
        let reader = cache.clone();
        let page = async move || count_inside(reader, gate).await.to_string();
        let pages = |inherit| Router::new().fallback(page.clone()).layer(Site::layer(cache));
        pages(true).nest_service("/plain", pages(false))
    });
    // The first page computes the value, and the second finds it.
    for path in ["/first", "/second", "/plain"] {
        assert_eq!(site.get(path).await.text(), "1");
    }
    site.caches[0].invalidate_tag("product:7").await.unwrap();
    for (path, text) in [("/second", "2"), ("/first", "2"), ("/plain", "1")] {
        assert_eq!(site.get(path).await.text(), text);
    }
}

async fn a_write_can_leave_its_location_alone(world: World) {
    let layer = |cache: &Cache| Site::layer(cache).invalidate_locations(false);
    let site = world.site_with(defaults, layer, |call, request| {
        let status = if request.method.is_safe() { StatusCode::OK } else { StatusCode::SEE_OTHER };
        (status, [("location", "/")], call.to_string())
    });
    site.get("/").await;
    site.get("/login").await;
    site.get("/login").method("POST").await;
    assert_eq!((site.get("/").await.text(), site.get("/login").await.text()), ("1", "4"));
}

async fn refresh_returns_the_new_value_while_others_keep_the_old(world: World) {
    let cache = world.cache();
    let other = world.cache();
    let gate = Gate::default();
    count(&cache, "key", &gate).await;
    gate.close();
    let inner = gate.clone();
    let refresh =
        cache.refresh("key", async move || Ok::<_, ()>(Computed::new(LASTING, inner.pass().await)));
    let meanwhile = async {
        gate.reached(2).await;
        let old = [count(&cache, "key", &gate).await, count(&other, "key", &gate).await];
        gate.open();
        old
    };
    assert_eq!(tokio::join!(refresh, meanwhile), (Ok(2), [1, 1]));
    assert!(cache.refresh::<usize, _, _, _>("key", async || Err("down")).await.is_err());
    assert_eq!(cache.get("key").await, Some(2));
}

async fn refreshes_that_keep_coming_share_their_computes(world: World) {
    let cache = world.cache();
    let gate = Gate::default();
    count(&cache, "key", &gate).await;
    gate.close();
    let refresh = || {
        let cache = cache.clone();
        let gate = gate.clone();
        let compute = async move || Ok::<_, ()>(Computed::new(LASTING, gate.pass().await));
        tokio::spawn(async move { cache.refresh("key", compute).await.unwrap() })
    };
    let first = refresh();
    gate.reached(2).await;
    let herd = [(); 8].map(|()| refresh());
    for (call, waiters) in [(2, 8), (3, 7), (4, 6)] {
        gate.reached(call).await;
        until_waiting(std::slice::from_ref(&cache), waiters).await;
        // As one more refresh would.
        cache.mark_stale("key").await.unwrap();
        gate.release(call);
    }
    assert_eq!(soon(first).await.unwrap(), 2);
    for refresh in herd {
        assert!((3..=4).contains(&soon(refresh).await.unwrap()));
    }
    assert_eq!(gate.calls(), 4);
}

async fn a_page_built_from_a_value_that_is_marked_stale_is_fresh_for_a_second(world: World) {
    let site = world.routed(defaults, |cache, gate| {
        let reader = cache.clone();
        let page = async move || count_inside(reader, gate).await.to_string();
        Router::new().fallback(page).layer(Site::layer(cache))
    });
    assert_eq!(site.get("/first").await.text(), "1");
    site.gate.close();
    site.caches[0].invalidate_all(Invalidations::new().stale_tag("product:7")).await.unwrap();
    assert_eq!(site.get("/second").await.text(), "1");
    site.gate.open();
    until("the page has the new value", async || site.get("/second").await.text() == "2").await;
}

/// Like [`count`], but in the caller's task, so that a page can inherit the tag.
async fn count_inside(cache: Cache, gate: Gate) -> usize {
    let row = async move || Ok::<_, ()>(Computed::new(LASTING, gate.pass().await).tag("product:7"));
    cache.get_or_compute_with("product", row).await.unwrap()
}

/// Returns a cache with two stored keys, whose invalidations Redis has refused.
async fn with_a_backlog(redis: &mut Redis, url: &str) -> Cache {
    let cache = Cache::new(&Store::open(url).unwrap(), "test").unwrap();
    cache.set("key", LASTING, 1).await.unwrap();
    cache.set_with("tagged", Computed::new(LASTING, 1).tag("row")).await.unwrap();
    Outage::PasswordRefused.begin(redis);
    assert!(cache.invalidate_all(Invalidations::new().key("key").tag("row")).await.is_err());
    assert_eq!(cache.stats().pending_invalidations, 2);
    cache
}

#[tokio::test]
async fn shutdown_replays_a_whole_group_within_its_grace() {
    let (mut redis, url) = Outage::redis().await;
    let cache = with_a_backlog(&mut redis, &url).await;
    let recovery = async {
        outlast(ms(300)).await;
        Outage::PasswordRefused.end(&mut redis).await;
    };
    tokio::join!(cache.shutdown(PATIENCE), recovery);
    assert_eq!(cache.stats().pending_invalidations, 0);
    let other = Cache::new(&redis.store(), "test").unwrap();
    assert_eq!((other.get::<u8>("key").await, other.get::<u8>("tagged").await), (None, None));
}

#[tokio::test]
async fn shutdown_reports_the_invalidations_that_it_lost() {
    let (mut redis, url) = Outage::redis().await;
    let log = Log::capture();
    with_a_backlog(&mut redis, &url).await.shutdown(BRIEF).await;
    assert!(matches!(&log.lines_with("are lost")[..], [line] if line.contains("invalidations=2")));
}
