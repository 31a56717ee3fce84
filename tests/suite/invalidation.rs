//! A write wins.

use tower_stampede::{Cache, Policy};

use crate::support::*;

crate::on_both_stores!(
    an_invalidation_reaches_every_near_cache,
    a_compute_that_read_the_old_row_is_neither_stored_nor_shared,
    those_who_waited_before_the_compute_began_still_get_it,
    unrelated_keys_are_untouched,
    a_soft_invalidation_serves_the_old_value_during_one_refresh,
    a_refresh_lands_though_it_is_marked_stale_meanwhile,
);

#[derive(Clone, Copy, Debug)]
enum By {
    Key,
    Tag,
}

impl By {
    const BOTH: [Self; 2] = [Self::Key, Self::Tag];

    fn key(self) -> String {
        format!("{self:?}")
    }

    fn ask(self, cache: &Cache, gate: &Gate) -> impl Future<Output = usize> + use<> {
        count_tagged(cache, &self.key(), &["other", "row"], gate)
    }

    async fn mark_stale(self, cache: &Cache) {
        match self {
            Self::Key => cache.mark_stale(&self.key()).await.unwrap(),
            Self::Tag => cache.mark_tag_stale("row").await.unwrap(),
        }
    }

    async fn invalidate(self, cache: &Cache) {
        match self {
            Self::Key => cache.invalidate(&self.key()).await.unwrap(),
            Self::Tag => cache.invalidate_tag("row").await.unwrap(),
        }
    }
}

fn cache_on(wire: &Wire, near_ttl: std::time::Duration) -> Cache {
    Cache::builder(&wire.store, "test").near_ttl(near_ttl).build().unwrap()
}

async fn until_listening(redis: &Redis, caches: usize) {
    let listeners = || redis.subscribers("stampede:1:test:invalidated");
    until("the caches listen", async || listeners() >= caches).await;
}

async fn an_invalidation_reaches_every_near_cache(world: World) {
    let [writer, reader] = [(); 2].map(|()| world.cache_with(|cache| cache.near_ttl(HOUR)));
    if let Some(redis) = &world.redis {
        until_listening(redis, 2).await;
    }
    for by in By::BOTH {
        let gate = Gate::default();
        assert_eq!((by.ask(&writer, &gate).await, by.ask(&reader, &gate).await), (1, 1));
        by.invalidate(&writer).await;
        assert_eq!(by.ask(&writer, &gate).await, 2);
        until("the reader hears", async || by.ask(&reader, &gate).await == 2).await;
    }
}

async fn a_compute_that_read_the_old_row_is_neither_stored_nor_shared(world: World) {
    for by in By::BOTH {
        let caches = [(); 2].map(|()| world.cache_with(|cache| cache.near_size(0)));
        let gate = Gate::closed();
        let holder = by.ask(&caches[0], &gate);
        gate.reached(1).await;
        by.invalidate(&caches[1]).await;

        let later = caches.each_ref().map(|cache| by.ask(cache, &gate));
        let arrived = || caches.iter().map(|cache| cache.stats().waiters_now).sum::<usize>();
        until("both have come", async || arrived() + gate.calls() == 3).await;
        gate.release(1);
        assert_eq!(holder.await, 1);
        assert_eq!(caches[1].get(&by.key()).await, None::<usize>, "{by:?}");
        gate.open();
        for caller in later {
            assert_eq!(caller.await, 2, "{by:?}");
        }
        assert_eq!(caches[0].stats().refused_fills, 1);
    }
}

async fn those_who_waited_before_the_compute_began_still_get_it(world: World) {
    // The one slot is taken, so all three are seated before their compute can begin.
    let cache = world.cache_with(|cache| cache.max_local_computes(1));
    let blocker = Gate::closed();
    let gate = Gate::closed();
    let _blocking = count(&cache, "blocker", &blocker);
    blocker.reached(1).await;
    let herd = [(); 3].map(|()| count(&cache, "key", &gate));
    until_waiting(std::slice::from_ref(&cache), 3).await;
    blocker.open();
    gate.reached(1).await;
    cache.invalidate("key").await.unwrap();
    gate.open();
    assert_eq!(futures_util::future::join_all(herd).await, [1; 3]);
    assert_eq!(count(&cache, "key", &gate).await, 2);
}

async fn unrelated_keys_are_untouched(world: World) {
    let cache = world.cache();
    let gate = Gate::default();
    count_tagged(&cache, "cached", &["other"], &gate).await;
    gate.close();
    let flying = count_tagged(&cache, "flying", &["other"], &gate);
    gate.reached(2).await;
    for by in By::BOTH {
        by.invalidate(&cache).await;
    }
    gate.open();
    flying.await;
    let reader = world.cache();
    assert_eq!((reader.get("cached").await, reader.get("flying").await), (Some(1), Some(2)));
}

async fn softly_invalidated(world: &World) -> [Cache; 2] {
    let caches = [(); 2].map(|()| world.cache_with(|cache| cache.near_size(0)));
    caches[0].set("key", Policy::fresh_for(HOUR), 0).await.unwrap();
    caches[0].mark_stale("key").await.unwrap();
    caches
}

async fn a_soft_invalidation_serves_the_old_value_during_one_refresh(world: World) {
    let caches = softly_invalidated(&world).await;
    let gate = Gate::closed();
    for index in 0..10 {
        assert_eq!(count(&caches[index % 2], "key", &gate).await, 0);
    }
    gate.open();
    until("it is refreshed", async || count(&caches[1], "key", &gate).await == 1).await;
    assert_eq!(gate.calls(), 1);
}

async fn a_refresh_lands_though_it_is_marked_stale_meanwhile(world: World) {
    for by in By::BOTH {
        let (caches, gate) =
            ([(); 2].map(|()| world.cache_with(|cache| cache.near_size(0))), Gate::default());
        by.ask(&caches[0], &gate).await;
        gate.close();
        by.mark_stale(&caches[1]).await;
        for refresh in 2..5 {
            until("a refresh runs", async || {
                by.ask(&caches[0], &gate).await == refresh - 1 && gate.calls() == refresh
            })
            .await;
            by.mark_stale(&caches[1]).await;
            assert_eq!(by.ask(&caches[1], &gate).await, refresh - 1);
            gate.release(refresh);
        }
        gate.open();
        until("it is fresh", async || by.ask(&caches[1], &gate).await == 5).await;
        assert_eq!(gate.peak(), 1, "{by:?}");
    }
}

#[tokio::test]
async fn a_lost_message_costs_near_ttl_and_with_the_near_cache_off_nothing() {
    let world = World::new(true, Default::default()).await;
    let wire = Wire::to(world.redis.as_ref().unwrap()).await;
    wire.lose_messages();
    let near_off = Cache::builder(&wire.store, "test").near_size(0).build().unwrap();
    let near_on = cache_on(&wire, BRIEF);
    let writer = world.cache();
    for by in By::BOTH {
        let gate = Gate::default();
        assert_eq!((by.ask(&near_on, &gate).await, by.ask(&near_off, &gate).await), (1, 1));
        by.invalidate(&writer).await;
        assert_eq!(by.ask(&near_off, &gate).await, 2);
        outlast(BRIEF).await;
        assert_eq!(by.ask(&near_on, &gate).await, 2);
    }
}

#[tokio::test]
async fn a_reply_overtaken_by_an_invalidation_serves_nobody_who_came_later() {
    let world = World::new(true, Default::default()).await;
    let wire = Wire::to(world.redis.as_ref().unwrap()).await;
    wire.lose_messages();
    let reader = cache_on(&wire, HOUR);
    for (key, comes_before_the_reply) in [("shared read", true), ("near copy", false)] {
        let gate = Gate::default();
        count(&world.cache(), key, &gate).await;
        wire.hold_replies_with("msgpack");
        let early = count(&reader, key, &gate);
        wire.a_reply_is_held().await;
        reader.invalidate(key).await.unwrap();

        let late = comes_before_the_reply.then(|| count(&reader, key, &gate));
        tokio::task::yield_now().await;
        wire.release_replies();
        early.await;
        assert_eq!(late.unwrap_or_else(|| count(&reader, key, &gate)).await, 2, "{key}");
    }
}

#[tokio::test]
async fn a_caller_who_joins_a_voided_flight_unawares_gets_a_new_value() {
    let world = World::new(true, Default::default()).await;
    let wire = Wire::to(world.redis.as_ref().unwrap()).await;
    wire.lose_messages();
    let deaf = [cache_on(&wire, HOUR)];
    for by in By::BOTH {
        let gate = Gate::closed();
        let holder = by.ask(&deaf[0], &gate);
        gate.reached(1).await;
        by.invalidate(&world.cache()).await;
        let late = by.ask(&deaf[0], &gate);
        until_waiting(&deaf, 1).await;
        gate.open();
        assert_eq!((holder.await, late.await), (1, 2), "{by:?}");
    }
}

#[tokio::test]
async fn lost_bookkeeping_never_brings_an_entry_back() {
    let world = World::new(true, Default::default()).await;
    let redis = world.redis.as_ref().unwrap();
    let cache = world.cache_with(|cache| cache.near_size(0));
    let gate = Gate::default();
    By::Tag.ask(&cache, &gate).await;
    By::Tag.invalidate(&cache).await;
    redis.run("DEL stampede:1:test:tags");
    count_tagged(&cache, "makes a new record", &["row"], &Gate::default()).await;
    assert_eq!(By::Tag.ask(&cache, &gate).await, 2);

    // An invalidation of a URL leaves its variants in place, as this does.
    let entries: Vec<_> = redis.keys("*:entry:*");
    entries.iter().for_each(|entry| redis.run(&format!("COPY {entry} saved:{entry}")));
    cache.invalidate(&By::Tag.key()).await.unwrap();
    gate.close();
    let _new_epoch = By::Tag.ask(&cache, &gate);
    gate.reached(3).await;
    entries.iter().for_each(|entry| redis.run(&format!("RENAME saved:{entry} {entry}")));
    assert_eq!(cache.get(&By::Tag.key()).await, None::<usize>);
}

#[tokio::test]
async fn a_trimmed_stamp_never_brings_an_entry_back() {
    let world = World::new(true, Default::default()).await;
    let redis = world.redis.as_ref().unwrap();
    let cache = world.cache_with(|cache| cache.near_size(0));
    let gate = Gate::default();
    By::Tag.ask(&cache, &gate).await;
    By::Tag.invalidate(&cache).await;
    let fill = "local last = redis.call('ZREVRANGE', KEYS[1], 0, 0, 'WITHSCORES')[2] \
                for n = 1, 99999 do redis.call('ZADD', KEYS[1], string.format('%.0f', last + n), n) end";
    redis.try_run::<()>(&["EVAL", fill, "1", "stampede:1:test:tags"]).unwrap();
    cache.invalidate_tag("one too many").await.unwrap();

    assert_eq!(redis.ask::<usize>("ZCARD stampede:1:test:tags"), 100_002);
    assert_eq!((By::Tag.ask(&cache, &gate).await, By::Tag.ask(&cache, &gate).await), (2, 2));
}

#[tokio::test]
async fn a_tag_costs_the_same_however_many_entries_have_it() {
    let world = World::new(true, Default::default()).await;
    // Without a near cache there are no heartbeats, which would add to the count.
    let redis = world.redis.as_ref().unwrap();
    let cache = world.cache_with(|it| it.near_size(0));
    cache.invalidate_tag("loads the script").await.unwrap();
    let mut costs = Vec::new();
    for entries in [10, 1000] {
        // All at once, they could lose their leases on a busy machine, and would then be handed over.
        for key in 0..entries {
            count_tagged(&cache, &key.to_string(), &["row"], &Gate::default()).await;
        }
        let commands = redis.monitor();
        cache.invalidate_tag("row").await.unwrap();
        costs.push(commands().iter().filter(|line| !line.contains("PING")).count());
        assert_eq!(world.cache_with(|it| it.near_size(0)).get("9").await, None::<usize>);
    }
    assert!(costs[0] == costs[1] && costs[0] <= 14, "{costs:?}");
}

#[tokio::test]
async fn a_second_cache_in_the_calling_process_knows_at_once() {
    let redis = Redis::start().await;
    let wire = Wire::to(&redis).await;
    wire.lose_messages();
    let ([writer, reader], gate) = ([(); 2].map(|()| cache_on(&wire, HOUR)), Gate::default());
    count(&reader, "key", &gate).await;
    writer.invalidate("key").await.unwrap();
    assert_eq!(count(&reader, "key", &gate).await, 2);
}

#[tokio::test(start_paused = true)]
async fn a_hot_key_is_invalidated_and_expires_like_any_other() {
    use tower::{Layer, ServiceExt};

    let cache = Cache::builder(&tower_stampede::Store::memory(), "test").near_ttl(2 * HOUR);
    let cache = cache.build().unwrap();
    let gate = Gate::default();
    let inner = gate.clone();
    let router = axum::Router::new().fallback(async move || inner.pass().await.to_string());
    let service = Site::layer(&cache).layer(router);
    let calls_after = async |requests| {
        for _ in 0..requests {
            let request = http::Request::get("http://shop.example/").body(String::new());
            service.clone().oneshot(request.unwrap()).await.unwrap();
        }
        gate.calls()
    };
    assert_eq!(calls_after(3000).await, 1);
    cache.invalidate_url("http://shop.example/").await.unwrap();
    assert_eq!((calls_after(1).await, calls_after(3000).await), (2, 2));
    tokio::time::advance(HOUR).await;
    assert_eq!(calls_after(1).await, 3);
}
