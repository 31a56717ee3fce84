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
    let site = world.site(|call, request| {
        let named = Extension(Invalidations::new().url("/list").key("secret"));
        ((request.method == "PUT").then_some(named), call.to_string())
    });
    site.caches[0].set("secret", LASTING, 1).await.unwrap();
    site.get("/list").await;
    assert_eq!(site.get("/list").await.text(), "1");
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
        Router::new().fallback(page).layer(Site::layer(cache))
    });
    // The first page computes the value, and the second finds it.
    for path in ["/first", "/second"] {
        assert_eq!(site.get(path).await.text(), "1");
    }
    site.caches[0].invalidate_tag("product:7").await.unwrap();
    for path in ["/second", "/first"] {
        assert_eq!(site.get(path).await.text(), "2");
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

#[tokio::test]
async fn shutdown_keeps_to_its_grace_and_names_what_a_silent_redis_has_not_confirmed() {
    let redis = Redis::start().await;
    let cache = Cache::builder(&Redis::patient_store(&redis.url()), "test").lease(HOUR);
    let cache = cache.build().unwrap();
    let gate = Gate::closed();
    let _holder = count(&cache, "held", &gate);
    gate.reached(1).await;
    redis.process.freeze();
    let log = Log::capture();
    let all = Invalidations::new().key("it's").stale_tag("row").url("http://shop.example/a?b=1");
    let writes = async {
        tokio::join!(cache.invalidate_all(all), cache.set("set", LASTING, 1), cache.clear())
    };
    // The clock is paused, so the time that this takes does not depend on the machine.
    tokio::time::pause();
    let began = tokio::time::Instant::now();
    tokio::select! {
        biased;
        _ = writes => panic!("redis has answered"),
        () = cache.shutdown(secs(1)) => {}
    }
    assert!(began.elapsed() <= ms(1010), "{:?}", began.elapsed());
    let [line] = &log.lines_with("are lost")[..] else { panic!("not one line") };
    let purge = r"purge=--key='it'\''s' --key='set' --tag='row' --url='http://shop.example/a?b=1'";
    assert!(line.contains("invalidations=5 unnamed=1") && line.ends_with(purge), "{line}");
}

#[tokio::test]
async fn shutdown_names_a_hundred_invalidations_and_counts_the_rest() {
    let (mut redis, url) = Outage::redis().await;
    let cache = with_a_backlog(&mut redis, &url).await;
    let all = (0..500).fold(Invalidations::new(), |all, key| all.key(key.to_string()));
    cache.invalidate_all(all).await.unwrap_err();
    let log = Log::capture();
    cache.shutdown(BRIEF).await;
    let line = &log.lines_with("are lost")[0];
    assert_eq!(line.matches("='").count(), 100);
    assert!(line.contains("invalidations=502 unnamed=402"), "{line}");
}

#[tokio::test]
async fn on_a_cluster_a_list_of_tags_does_not_make_the_keys_go_two_at_a_time() {
    let cluster = Cluster::start().await;
    let cache = Cache::new(&Redis::patient_store(&cluster.url()), "test").unwrap();
    let list = |keys: usize| {
        let tags = (0..256).fold(Invalidations::new(), |all, tag| all.tag(tag.to_string()));
        (0..keys).fold(tags, |all, key| all.key(key.to_string()))
    };
    cache.invalidate_all(list(30)).await.unwrap();
    let has_notes = |node: &&Redis| !node.keys("*:written").is_empty();
    let mut others = cluster.nodes[..3].iter().filter(|node| !has_notes(node));
    let [frozen, live] = [others.next().unwrap(), others.next().unwrap()];
    let scripts_run = || {
        let stats: redis::InfoDict = live.ask("INFO commandstats");
        let calls: String = stats.get("cmdstat_unlink").unwrap();
        calls["calls=".len()..].split(',').next().unwrap().parse::<usize>().unwrap()
    };
    let before = scripts_run();
    // The keys of the frozen shard stay under way, and would soon fill two places.
    frozen.process.freeze();
    let others_go_on = async {
        until("the live shard has its keys", async || scripts_run() > before + 70).await;
        frozen.process.thaw();
    };
    tokio::join!(cache.invalidate_all(list(300)), others_go_on).0.unwrap();
}
