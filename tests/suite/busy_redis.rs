//! Promise 7 on Redis's side: a Redis that is busy, distant or partly failed is not a dead one. All
//! of this runs with the default `redis_timeout`.

use bytes::Bytes;
use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tower_stampede::{Cache, ComputeError, Error, Lock, Store};

use crate::support::*;

fn cache_at(url: &str) -> Cache {
    Cache::new(&Store::open(url).unwrap(), "test").unwrap()
}

/// Every four bytes differ, so that a piece in the wrong place shows.
fn page(len: usize) -> Bytes {
    let mut page = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut page);
    page.into()
}

async fn stored(cache: &Cache, key: &str) -> Bytes {
    let value = cache.get_or_compute(key, LASTING, async || Err("it must not compute")).await;
    value.unwrap_or_else(|error| panic!("{key}: {error:?} with {:?}", cache.stats()))
}

fn assert_no_outage(caches: &[Cache]) {
    let stats = caches.iter().map(Cache::stats);
    stats.for_each(|stats| assert!(stats.redis_errors == 0 && !stats.degraded, "{stats:?}"));
}

#[tokio::test]
async fn a_pause_of_redis_sends_no_waiter_to_the_origin() {
    let redis = Redis::start().await;
    let fleet = Fleet::of(8, &redis.url(), "").await;
    fleet.gate.close();
    let herd =
        Herd::of(160, |index| fleet.proxies[index % 8].client.get(&format!("/{}", index / 8)));
    let followers =
        || redis.keys("*:lease:*").iter().map(|it| redis.subscribers(it)).sum::<usize>();
    until("all follow a holder", async || followers() == 140).await;
    // The pauses together cover the time of a slow poll. The computes end during the last.
    for pause in 0..4 {
        redis.process.freeze();
        (pause == 3).then(|| fleet.gate.open());
        outlast(ms(400)).await;
        redis.process.thaw();
        outlast(ms(100)).await;
    }
    assert!(herd.replies().await.iter().all(|reply| reply.status == 200));
    assert_eq!(fleet.gate.calls(), 20);
}

#[tokio::test]
async fn another_clients_endless_script_sends_no_waiter_to_the_origin() {
    let redis = Redis::configured("lua-time-limit 10", &[]).await;
    let gate = Gate::closed();
    // A script that outlasts the lease or half of `wait` is an outage, so both are far off.
    let cache = || Cache::builder(&redis.store(), "test").lease(secs(60)).wait(secs(60));
    let caches = [(); 4].map(|()| cache().build().unwrap());
    let mut herd = vec![count(&caches[0], "key", &gate)];
    gate.reached(1).await;
    herd.extend((1..40).map(|index| count(&caches[index % 4], "key", &gate)));
    until_waiting(&caches, 39).await;

    let mut other = redis.connection().unwrap();
    let endless = redis::cmd("EVAL").arg("while true do end").arg(0).get_packed_command();
    other.send_packed_command(&endless).unwrap();
    until("it answers BUSY", async || redis.try_run::<()>(&["PING"]).is_err()).await;
    until("the waiters have polled", async || caches[1..].iter().all(|it| it.stats().degraded))
        .await;
    redis.run("SCRIPT KILL");
    until("it recovers", async || caches.iter().all(|it| !it.stats().degraded)).await;

    gate.open();
    assert_eq!((join_all(herd).await, gate.calls()), (vec![1; 40], 1));
}

#[tokio::test]
async fn a_new_process_reads_many_large_pages_at_once() {
    let redis = Redis::start().await;
    let large = page(1_000_000);
    let writer = cache_at(&redis.url());
    let relay = Relay::to(redis.port, ms(2), 1000);
    for key in 0..60 {
        writer.set(&key.to_string(), LASTING, large.clone()).await.unwrap();
    }
    let reader = [cache_at(&relay.url())];
    let pages = join_all((0..60).map(async |key| stored(&reader[0], &key.to_string()).await)).await;
    assert!(pages.iter().all(|page| *page == large));
    assert_no_outage(&reader);
}

#[tokio::test]
async fn callers_who_trickle_in_share_one_download() {
    let redis = Redis::start().await;
    let large = page(1 << 20);
    cache_at(&redis.url()).set("key", LASTING, large.clone()).await.unwrap();
    let relay = Relay::to(redis.port, ms(2), 100);
    let reader = [cache_at(&relay.url())];
    let callers = (0..20).map(async |index| {
        outlast(ms(2 * index)).await;
        assert!(stored(&reader[0], "key").await == large);
    });
    join_all(callers).await;
    assert!(relay.bytes_from_redis() < 3 << 19, "{} bytes", relay.bytes_from_redis());
    assert_no_outage(&reader);
}

/// Redis takes about 50 ms to make room for 64 MiB. With less than a quarter of a core it is really
/// silent for `redis_timeout`, and its `SLOWLOG` then shows that `SETRANGE`.
#[tokio::test]
async fn the_largest_values_move_beside_small_ones() {
    for (len, megabits) in [(8 << 20, 100), (64 << 20, 1000)] {
        let redis = Redis::start().await;
        let large = page(len);
        let relay = Relay::to(redis.port, ms(2), megabits);
        let gate = Gate::default();
        let cache = |()| Cache::builder(&Store::open(&relay.url()).unwrap(), "test").max_body(len);
        let caches = [(); 2].map(|()| cache(()).build().unwrap());
        let transfers = join_all(caches.iter().map(async |cache| {
            let gate = gate.clone();
            let value = large.clone();
            let compute = async move || Ok::<_, ()>((gate.pass().await, value).1);
            assert!(cache.get_or_compute("large", LASTING, compute).await.unwrap() == large);
        }));
        let mut small_keys = 0;
        let small = async {
            loop {
                let key = small_keys.to_string();
                let gate = Gate::default();
                let values = join_all(caches.iter().map(|it| count(it, &key, &gate))).await;
                assert_no_outage(&caches);
                assert_eq!(values, [1, 1]);
                small_keys += 1;
            }
        };
        tokio::select! { _ = transfers => {}, () = small => {} }
        assert!(gate.calls() == 1 && small_keys >= 2, "{} calls, {small_keys} keys", gate.calls());
        assert_no_outage(&caches);
        assert_eq!(redis.keys("*:upload:*"), [""; 0]);
    }
}

#[tokio::test]
async fn entries_around_the_sizes_of_the_pieces_come_back_whole() {
    let redis = Redis::configured("user old on >pw ~* &* +@all -setrange -rename", &[]).await;
    let old_rights = format!("redis://old:pw@127.0.0.1:{}", redis.port);
    let reader = Cache::builder(&redis.store(), "test").near_size(0).build().unwrap();
    for writer in [cache_at(&redis.url()), cache_at(&old_rights)] {
        writer.set("key", LASTING, Bytes::new()).await.unwrap();
        let head: usize = redis.ask(&format!("STRLEN {}", redis.keys("*:entry:*")[0]));
        for edge in [64 << 10, 256 << 10, 320 << 10, 512 << 10] {
            for len in edge - head - 1..=edge - head + 1 {
                writer.set("key", LASTING, page(len)).await.unwrap();
                assert!(stored(&reader, "key").await == page(len), "{len}");
            }
        }
        assert_no_outage(&[writer]);
    }
    let tagged = (0..5000)
        .fold(tower_stampede::Computed::new(LASTING, page(300 << 10)), |it, tag| {
            it.tag(tag.to_string())
        });
    cache_at(&redis.url()).get_or_compute_with("tags", async || Ok::<_, ()>(tagged)).await.unwrap();
    assert!(stored(&reader, "tags").await == page(300 << 10));
}

#[tokio::test]
async fn an_entry_that_is_replaced_during_its_download_is_never_mixed() {
    let redis = Redis::start().await;
    let writer = cache_at(&redis.url());
    let relay = Relay::to(redis.port, ms(2), 100);
    let (old, new) = (Bytes::from(vec![1; 4 << 20]), Bytes::from(vec![2; 4 << 20]));
    writer.set("key", LASTING, old.clone()).await.unwrap();
    let reader = cache_at(&relay.url());
    let (read, ()) = tokio::join!(reader.get::<Bytes>("key"), async {
        until("it downloads", async || relay.bytes_from_redis() > 100 << 10).await;
        writer.set("key", LASTING, new.clone()).await.unwrap();
    });
    assert!(read.is_none_or(|read| read == old || read == new));
    assert!(stored(&reader, "key").await == new);
}

#[tokio::test]
async fn a_cap_that_is_not_reached_takes_many_slots_in_one_call() {
    let redis = Redis::start().await;
    let gate = Gate::closed();
    let relay = Relay::to(redis.port, ms(30), 1000);
    let cache =
        Cache::builder(&Store::open(&relay.url()).unwrap(), "test").max_recomputes(500).lease(HOUR);
    let cache = cache.build().unwrap();
    let commands = redis.monitor();
    let herd: Vec<_> = (0..200).map(|key| count(&cache, &key.to_string(), &gate)).collect();
    gate.reached(200).await;
    let calls =
        commands().iter().filter(|it| it.contains("EVALSHA") && it.contains("}:cap")).count();
    assert!((1..=10).contains(&calls), "{calls} calls");
    gate.open();
    join_all(herd).await;
}

#[tokio::test]
async fn a_queued_key_sends_nothing_and_wait_bounds_the_queue() {
    let redis = Redis::start().await;
    let gate = Gate::closed();
    let cache =
        Cache::builder(&redis.store(), "test").max_recomputes(1).wait(secs(6)).build().unwrap();
    let _holder = count(&cache, "holder", &gate);
    gate.reached(1).await;
    let queued = (0..100).map(async |key: u8| {
        cache.get_or_compute(&key.to_string(), LASTING, async || Ok::<_, ()>(0)).await
    });
    let (results, ()) = tokio::join!(join_all(queued), async {
        until("it listens", async || redis.subscribers("stampede:1:test:leases") == 1).await;
        // Each key asks once when the queue turns out to be long.
        until("a whole second passes without a word on any key", async || {
            let commands = redis.monitor();
            outlast(secs(1)).await;
            !commands().iter().any(|line| line.contains(":entry:"))
        })
        .await;
        assert_eq!(cache.stats().waiters_now, 100);
    });
    assert_eq!(results, vec![Err(ComputeError::Cache(Error::Refused)); 100]);
}

#[tokio::test]
async fn a_waiting_process_polls_slowly_while_it_is_subscribed() {
    let redis = Redis::start().await;
    let gate = Gate::closed();
    let caches = [(); 2].map(|()| cache_at(&redis.url()));
    let _holder = count(&caches[0], "key", &gate);
    gate.reached(1).await;
    let _waiter = count(&caches[1], "key", &gate);
    until("it listens", async || redis.subscribers(&redis.keys("*:lease:*")[0]) == 1).await;
    let polls = async || {
        outlast(ms(100)).await;
        let commands = redis.monitor();
        let began = std::time::Instant::now();
        outlast(secs(2)).await;
        let polls = commands()
            .iter()
            .filter(|it| it.contains("EVALSHA") && it.contains(":outcome:"))
            .count();
        polls as f64 / began.elapsed().as_secs_f64()
    };
    assert!(polls().await <= 2.0);
    redis.run("ACL SETUSER default -subscribe");
    redis.run("CLIENT KILL TYPE pubsub");
    assert!(polls().await > 4.0);

    // A refused subscription is tried again.
    redis.run("ACL SETUSER default +subscribe");
    until("it listens again", async || redis.subscribers(&redis.keys("*:lease:*")[0]) == 1).await;
}

#[tokio::test]
async fn a_server_that_refuses_ping_still_serves_its_hits() {
    let redis = Redis::start().await;
    cache_at(&redis.url()).set("key", LASTING, page(10)).await.unwrap();
    redis.fail_a_snapshot().await;
    let cache = cache_at(&redis.url());
    assert_eq!(stored(&cache, "key").await, page(10));
    assert!(
        cache.stats().degraded
            && cache.store().check().await.unwrap_err().to_string().contains("MISCONF")
    );
}

#[tokio::test]
async fn a_missing_command_is_one_clear_error_and_leaves_no_lease() {
    for (config, command) in [
        ("user default on nopass ~* &* +@all -time", "TIME"),
        ("rename-command ZMSCORE \"\"", "ZMSCORE"),
    ] {
        let (redis, log) = (Redis::configured(config, &[]).await, Log::capture());
        let cache = cache_at(&redis.url());
        for key in 0..6 {
            let why = cache.store().check().await.unwrap_err().to_string();
            assert!(why.contains(command) && why.contains("6.2"), "{why}");
            assert_eq!(count_tagged(&cache, &key.to_string(), &["row"], &Gate::default()).await, 1);
            let _ = Lock::new(cache.store(), "room").lease(HOUR).run(async {}).await;
            outlast(ms(250)).await;
        }
        assert!(redis.leases().is_empty() && redis.keys("lock:*").is_empty());
        assert_eq!((log.lines_with("WARN").len(), log.lines_with("works again").len()), (1, 0));
    }
}

/// Stands for a proxy without a hash tag, which sends reads to another shard than scripts.
async fn split_proxy(
    reads: u16,
    scripts: u16,
) -> (String, tokio_util::task::AbortOnDropHandle<()>) {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("redis://{}", listener.local_addr().unwrap());
    let relay = move |mut client: tokio::net::TcpStream| async move {
        let connect = |port| tokio::net::TcpStream::connect(("127.0.0.1", port));
        let mut reads = connect(reads).await?;
        let mut scripts = connect(scripts).await?;
        let [mut asked, mut read, mut scripted] = [(); 3].map(|()| vec![0; 1 << 16]);
        loop {
            tokio::select! {
                Ok(len @ 1..) = client.read(&mut asked) => {
                    let is_script = asked[..len].windows(4).any(|word| word == b"EVAL");
                    if is_script { &mut scripts } else { &mut reads }.write_all(&asked[..len]).await?;
                }
                Ok(len @ 1..) = reads.read(&mut read) => client.write_all(&read[..len]).await?,
                Ok(len @ 1..) = scripts.read(&mut scripted) => client.write_all(&scripted[..len]).await?,
                else => return anyhow::Ok(()),
            }
        }
    };
    let task = tokio::spawn(async move {
        let mut relays = tokio::task::JoinSet::new();
        while let Ok((client, _)) = listener.accept().await {
            relays.spawn(relay(client));
        }
    });
    (url, tokio_util::task::AbortOnDropHandle::new(task))
}

#[tokio::test]
async fn a_read_and_a_script_that_disagree_cost_a_pause_and_a_log_line() {
    let (reads, scripts, log) = (Redis::start().await, Redis::start().await, Log::capture());
    let (url, _proxy) = split_proxy(reads.port, scripts.port).await;
    let cache = Cache::builder(&Store::open(&url).unwrap(), "test").near_size(0).build().unwrap();
    let gate = Gate::default();
    count(&cache, "key", &gate).await;
    let commands = scripts.count_commands();
    assert_eq!(join_all([(); 5].map(|()| count(&cache, "key", &gate))).await, [2; 5]);
    assert_eq!((commands(), log.lines_with("hash_tag").len()), (3, 1), "three attempts");
}

#[tokio::test]
async fn the_cap_holds_through_a_pause_of_redis() {
    let redis = Redis::start().await;
    let gate = Gate::closed();
    let caches =
        [(); 3].map(|()| Cache::builder(&redis.store(), "test").max_recomputes(2).build().unwrap());
    let keys: Vec<_> =
        (0..12).map(|key| count(&caches[key % 3], &key.to_string(), &gate)).collect();
    until_waiting(&caches, 10).await;
    redis.process.freeze();
    outlast(ms(600)).await;
    redis.process.thaw();
    until("all recover", async || caches.iter().all(|cache| !cache.stats().degraded)).await;
    assert_eq!(gate.calls(), 2);
    gate.open();
    assert_eq!(join_all(keys).await.len(), gate.calls());
}

#[tokio::test]
async fn an_upload_that_is_evicted_halfway_is_never_stored_with_a_hole() {
    let redis = Redis::start().await;
    let relay = Relay::to(redis.port, ms(2), 50);
    let cache = cache_at(&relay.url());
    let value = page(6 << 20);
    let evict = async {
        until("the upload is under way", async || {
            let is_begun = |key: &String| redis.ask::<usize>(&format!("STRLEN {key}")) > 1 << 20;
            let upload = redis.keys("*upload*").into_iter().find(is_begun);
            upload.is_some_and(|key| redis.ask(&format!("DEL {key}")))
        })
        .await;
    };
    let (was_set, ()) = tokio::join!(cache.set("key", LASTING, value.clone()), evict);
    let found = cache_at(&redis.url()).get::<Bytes>("key").await;
    assert!(found == was_set.ok().map(|()| value));
}

#[tokio::test]
async fn a_renewal_whose_reply_is_late_does_not_end_the_lease() {
    let redis = Redis::start().await;
    let gate = Gate::closed();
    let wire = Wire::to(&redis).await;
    let cache = Cache::builder(&wire.store, "test").near_size(0).build().unwrap();
    let holder = count(&cache, "key", &gate);
    gate.reached(1).await;
    // Redis renews the 3 s lease after 1 s, and the holder hears of that after more than 3 s.
    wire.hold_replies_with(":1\r\n");
    wire.a_reply_is_held().await;
    outlast(ms(2050)).await;
    wire.release_replies();
    outlast(secs(2)).await;
    assert_eq!(redis.leases().len(), 1);
    gate.open();
    assert_eq!((holder.await, cache.stats().refused_fills), (1, 0));
}
