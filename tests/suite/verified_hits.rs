//! `verify_hits`: the three results, and the differences that are no alarm.

mod differences;
mod load;
pub mod reader;
mod requests;

use tokio::time::{Instant, sleep};
use tower_stampede::{Cache, CacheBuilder, Store};

use self::reader::*;
use crate::support::*;

crate::on_both_stores!(
    a_sound_entry_is_the_same_and_stays,
    a_forgotten_invalidation_is_reported_and_healed,
    an_unstable_route_is_reported_once_and_keeps_its_entries,
    an_outdated_value_heals_the_page_that_shows_it,
    hits_are_checked_without_a_near_cache,
);

fn checking(settings: CacheBuilder) -> CacheBuilder {
    settings.verify_hits(1.0)
}

/// For tests on a paused clock.
fn in_memory(settings: impl Fn(CacheBuilder) -> CacheBuilder) -> Cache {
    settings(Cache::builder(&Store::memory(), "test")).build().unwrap()
}

/// Reads 50 times a second.
async fn read_for(reader: &Reader, time: std::time::Duration) -> Vec<String> {
    let end = Instant::now() + time;
    let mut answers = Vec::new();
    while Instant::now() < end {
        answers.push(reader.read().await);
        sleep(ms(20)).await;
    }
    answers
}

async fn a_sound_entry_is_the_same_and_stays(world: World) {
    for way in WAYS {
        let reader = Reader::new(&world.cache_with(checking), way);
        reader.read_until("same").await;
        reader.read_until("same").await;
        assert_eq!((alarms(&reader.cache), reader.cache.stats().computes), (0, 1), "{way:?}");
    }
}

async fn a_forgotten_invalidation_is_reported_and_healed(world: World) {
    for (way, route, part) in [
        (Way::Page, "/pages/{key}", "body"),
        (Way::Value, "Value", "value"),
        (Way::Batch, "Batch", "value"),
    ] {
        let log = Log::capture();
        let reader = Reader::new(&world.cache_with(checking), way);
        reader.write(Answer::Text("first secret"));
        reader.read().await;
        reader.write(Answer::Text("second secret"));
        assert_eq!(reader.read().await, "first secret");
        reader.read_until("outdated").await;
        assert_eq!(reader.on(&world.cache()).read().await, "second secret");
        assert_eq!(reader.read().await, "second secret");

        let warnings = log.lines_with("was outdated");
        let [warning] = &warnings[..] else { panic!("{warnings:?}") };
        for text in
            ["WARN", &format!("route=\"{route}"), "age=", "row", &format!("differs=\"{part}\"")]
        {
            assert!(warning.contains(text), "{text} in {warning}");
        }
        assert_eq!(log.lines_with("secret"), [""; 0]);
    }
}

async fn an_unstable_route_is_reported_once_and_keeps_its_entries(world: World) {
    for way in WAYS {
        let log = Log::capture();
        let reader = Reader::new(&world.cache_with(checking), way);
        reader.write(Answer::Clock);
        reader.read_until("unstable").await;
        reader.read_until("unstable").await;
        assert_eq!(reader.read().await, "1");
        assert_eq!(log.lines_with("is unstable").len(), 1, "{way:?}");
        assert_eq!(log.lines_with("a clock").len(), 1, "{way:?}");
        assert_eq!(verified(&reader.cache, "outdated"), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_second_run_that_gives_the_entrys_answer_points_to_the_caller() {
    let log = Log::capture();
    let reader = Reader::new(&in_memory(checking), Way::Page);
    reader.write(Answer::Text("desktop"));
    reader.read().await;
    reader.write(Answer::Text("phone"));
    read_for(&reader, ms(500)).await;
    assert_eq!(log.lines_with("a run differs from its entry").len(), 1);
    reader.write(Answer::Text("desktop"));
    reader.read_until("unstable").await;
    assert_eq!(log.lines_with("one run gave the entry's answer").len(), 1);
}

async fn an_outdated_value_heals_the_page_that_shows_it(world: World) {
    for via in Via::ALL {
        let chain = Chain::new(&world.cache_with(checking), via);
        chain.cache.clear().await.unwrap();
        let server = chain.serve(1);
        assert_eq!(shown_by(&server).await, 0);
        chain.row.write();
        until_verified(&chain.cache, "outdated", async || _ = shown_by(&server).await).await;
        assert_eq!(shown_by(&server).await, 1);
        assert_eq!(alarms(&chain.cache), 1, "only the value is to blame");
    }
}

async fn hits_are_checked_without_a_near_cache(world: World) {
    for way in WAYS {
        let reader = Reader::new(&world.cache_with(|it| checking(it).near_size(0)), way);
        reader.read_until("same").await;
        reader.write(Answer::Text("new"));
        reader.read_until("outdated").await;
        assert_eq!(reader.read().await, "new");
    }
}

#[tokio::test(start_paused = true)]
async fn a_fifth_of_fifty_hits_a_second_heals_within_a_few_seconds() {
    for way in WAYS {
        let reader = Reader::new(&in_memory(|it| it.verify_hits(0.2)), way);
        reader.read().await;
        reader.write(Answer::Text("new"));
        assert_eq!(read_for(&reader, secs(4)).await.last().unwrap(), "new");
        assert_eq!(verified(&reader.cache, "outdated"), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn an_invalidation_may_come_900_ms_after_its_write() {
    for way in WAYS {
        let store = Store::memory();
        let open = || checking(Cache::builder(&store, "test")).build().unwrap();
        let reader = Reader::new(&open(), way);
        let writer = reader.on(&open());
        reader.read().await;
        for text in ["a", "b", "c"] {
            writer.write(Answer::Text(text));
            read_for(&reader, ms(900)).await;
            writer.invalidate().await;
            assert_eq!(read_for(&reader, secs(2)).await.last().unwrap(), text);
        }
        assert_eq!(alarms(&reader.cache), 0, "{way:?}");
    }
}

/// Each kind of invalidation comes as late as it can: while the second run is at the origin.
async fn each_invalidation_explains_a_difference(cache: &Cache, writer: &Cache, way: Way) {
    let reader = Reader::new(cache, way);
    for kind in ["key", "tag", "stale tag", "clear", "set"] {
        if kind == "set" && way == Way::Page {
            continue;
        }
        reader.read_until("same").await;
        reader.write(Answer::Text(kind));
        reader.read_until_run().await;
        reader.gate.close();
        reader.read_until_run().await;
        match kind {
            "key" => reader.on(writer).invalidate().await,
            "tag" => writer.invalidate_tag("row").await.unwrap(),
            "stale tag" => writer.mark_tag_stale("row").await.unwrap(),
            "clear" => writer.clear().await.unwrap(),
            _ => writer.set(&reader.key("key"), LASTING, kind.to_owned()).await.unwrap(),
        }
        reader.gate.open();
        reader.read_until("same").await;
        assert_eq!(alarms(cache), 0, "{way:?} {kind}");
    }
}

#[tokio::test]
async fn an_invalidation_whose_message_is_lost_is_no_alarm() {
    let tests = WAYS.map(async |way| {
        let redis = Redis::start().await;
        let wire = Wire::to(&redis).await;
        wire.lose_messages_with(":invalidated");
        let cache = checking(Cache::builder(&wire.store, "test")).near_ttl(ms(200));
        let writer = Cache::new(&redis.store(), "test").unwrap();
        each_invalidation_explains_a_difference(&cache.build().unwrap(), &writer, way).await;
    });
    futures_util::future::join_all(tests).await;
}

#[tokio::test]
async fn an_invalidation_on_a_cluster_is_no_alarm() {
    let cluster = Cluster::start().await;
    let tests = WAYS.map(async |way| {
        let open = || Cache::builder(&Redis::patient_store(&cluster.url()), &format!("{way:?}"));
        let cache = checking(open()).build().unwrap();
        each_invalidation_explains_a_difference(&cache, &open().build().unwrap(), way).await;
    });
    futures_util::future::join_all(tests).await;
}

#[tokio::test(start_paused = true)]
async fn the_invalidation_of_an_input_is_no_alarm() {
    let cache = in_memory(checking);
    let row = Row::default();
    let read = async || {
        let owner = cache.clone();
        let row = row.clone();
        let compute = async move || {
            owner.get::<usize>("input").await;
            row.query().await
        };
        cache.get_or_compute("key", LASTING, compute).await.unwrap()
    };
    read().await;
    row.write();
    read().await;
    outlast(SECOND_RUN + ms(100)).await;
    row.queries.close();
    read().await;
    row.queries.reached(3).await;
    cache.invalidate("input").await.unwrap();
    row.queries.open();
    until_verified(&cache, "same", async || assert_eq!(read().await, 1)).await;
    assert_eq!(alarms(&cache), 0);
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_lags_behind_a_set_is_no_alarm() {
    for way in [Way::Value, Way::Batch] {
        let reader = Reader::new(&in_memory(|it| checking(it).replica_lag(secs(5))), way);
        reader.cache.set(&reader.key("key"), LASTING, "new".to_owned()).await.unwrap();
        read_for(&reader, ms(4900)).await;
        assert!(reader.gate.calls() >= 4);
        reader.write(Answer::Text("new"));
        read_for(&reader, secs(3)).await;
        assert_eq!(alarms(&reader.cache), 0, "{way:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_run_that_fails_panics_or_times_out_is_no_alarm() {
    for way in WAYS {
        for failure in [Answer::Error, Answer::Panic, Answer::Never] {
            let reader = Reader::new(&in_memory(|it| checking(it).compute_timeout(ms(500))), way);
            reader.read().await;
            // The failures follow a first run that differs, and then each other.
            reader.write(Answer::Text("new"));
            read_for(&reader, ms(100)).await;
            reader.write(failure);
            for _ in 0..4 {
                outlast(SECOND_RUN).await;
                assert_eq!(reader.read().await, "old");
            }
            outlast(SECOND_RUN).await;
            assert_eq!((alarms(&reader.cache), reader.gate.calls()), (0, 6), "{way:?} {failure:?}");
        }
    }
}

#[tokio::test]
async fn without_redis_there_is_no_alarm() {
    let mut redis = Redis::start().await;
    let cache = checking(Cache::builder(&redis.store(), "test")).build().unwrap();
    let reader = Reader::new(&cache, Way::Value);
    let log = Log::capture();
    reader.read().await;
    reader.write(Answer::Text("new"));
    reader.read_until_run().await;
    reader.gate.close();
    reader.read_until_run().await;
    redis.process.kill();
    reader.gate.open();
    until("the outage is noticed", async || cache.stats().degraded).await;
    redis.restart().await;
    reader.read_until("same").await;
    assert_eq!((alarms(&cache), log.lines_with("was outdated").len()), (0, 0));
}
