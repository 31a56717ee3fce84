//! `Lock`.

use std::process::Command;

use futures_util::FutureExt;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;
use tower_stampede::{Error, Lock, Store};

use crate::support::*;

crate::on_both_stores!(
    one_holds_at_a_time_and_fences_only_grow,
    a_busy_lock_is_tried_once_retried_or_waited_for,
    renewal_outlasts_the_lease,
    a_late_holder_cannot_free_its_successors_lock,
    extend_lengthens_the_hold_within_max_hold,
    run_cancels_its_work_when_the_lock_is_lost,
    dropping_the_guard_releases,
    workers_who_come_back_at_once_take_turns,
);

fn lock(store: &Store) -> Lock {
    Lock::new(store, "room").lease(HOUR)
}

async fn one_holds_at_a_time_and_fences_only_grow(world: World) {
    let stores = [world.store(), world.store()];
    let gate = Gate::default();
    let fences = parking_lot::Mutex::new(Vec::new());
    let holders = (0..100).map(async |index| {
        let guard = lock(&stores[index % 2]).acquire().await.unwrap();
        let inside = gate.enter().await;
        fences.lock().push(guard.fence());
        tokio::task::yield_now().await;
        drop(inside);
        assert!(guard.release().await.unwrap());
    });
    futures_util::future::join_all(holders).await;
    assert_eq!(gate.peak(), 1);
    assert!(fences.lock().is_sorted_by(|earlier, later| earlier < later));
    assert!(world.redis.iter().all(|redis| redis.keys("*").is_empty()));
}

async fn a_busy_lock_is_tried_once_retried_or_waited_for(world: World) {
    let guard = lock(&world.store()).acquire().await.unwrap();
    let other = lock(&world.store());
    assert!(other.try_acquire().await.unwrap().is_none());
    assert_eq!(other.clone().wait(BRIEF).acquire().await.unwrap_err(), Error::Busy);

    let commands = world.redis.as_ref().map(Redis::monitor);
    assert_eq!(other.clone().retry(2, ms(1)).acquire().await.unwrap_err(), Error::Busy);
    if let Some(commands) = commands {
        assert_eq!(commands().iter().filter(|line| line.contains("\"SET\"")).count(), 3);
    }
    let (waited, released) = tokio::join!(other.acquire(), guard.release());
    assert!(waited.is_ok() && released.unwrap());
}

async fn renewal_outlasts_the_lease(world: World) {
    let guard = lock(&world.store()).lease(secs(1)).acquire().await.unwrap();
    outlast(secs(3)).await;
    assert!(guard.lost().now_or_never().is_none());
    assert!(guard.release().await.unwrap());
}

async fn a_late_holder_cannot_free_its_successors_lock(world: World) {
    let late = lock(&world.store()).lease(BRIEF).renew(false).acquire().await.unwrap();
    let successor = lock(&world.store()).acquire().await.unwrap();
    assert!(late.lost().now_or_never().is_some(), "it knows before another can hold");
    assert_eq!(late.extend(HOUR).await, Err(Error::LockLost));
    assert!(!late.release().await.unwrap());
    assert!(successor.release().await.unwrap());
}

async fn extend_lengthens_the_hold_within_max_hold(world: World) {
    let unrenewed = lock(&world.store()).lease(secs(1)).renew(false).max_hold(secs(3));
    let guard = unrenewed.acquire().await.unwrap();
    guard.extend(HOUR).await.unwrap();
    outlast(secs(1)).await;
    assert!(lock(&world.store()).try_acquire().await.unwrap().is_none());
    soon(guard.lost()).await;
    assert!(lock(&world.store()).acquire().await.is_ok());
}

async fn run_cancels_its_work_when_the_lock_is_lost(world: World) {
    let lock = lock(&world.store());
    let gate = Gate::closed();
    assert_eq!(lock.run(async { 7 }).await, Ok(7));
    assert_eq!(lock.max_hold(BRIEF).run(gate.pass()).await, Err(Error::LockLost));
    assert_eq!(gate.inside(), 0);
}

async fn dropping_the_guard_releases(world: World) {
    let lock = lock(&world.store());
    drop(lock.acquire().await.unwrap());
    let guard = lock.acquire().await.unwrap();
    std::thread::spawn(|| drop(guard)).join().unwrap();
    assert!(lock.acquire().await.is_ok());
}

#[test]
fn a_guard_may_outlive_its_runtime() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let lock = lock(&Store::memory()).lease(BRIEF);
    let guard = runtime.block_on(lock.acquire()).unwrap();
    drop(runtime);
    drop(guard);
    assert!(tokio::runtime::Runtime::new().unwrap().block_on(lock.acquire()).is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_waiter_is_woken_by_message() {
    let lock = lock(&Store::memory());
    let guard = lock.acquire().await.unwrap();
    let waiter = tokio::spawn(async move { lock.acquire().await });
    outlast(ms(1)).await;
    let released = tokio::time::Instant::now();
    guard.release().await.unwrap();
    assert!(waiter.await.unwrap().is_ok());
    assert_eq!(released.elapsed(), secs(0));
}

#[tokio::test]
async fn the_key_is_prefix_and_name_and_holds_a_token_with_an_expiry() {
    let redis = Redis::start().await;
    let lock = lock(&redis.store()).prefix("game/");
    let commands = redis.monitor();
    let guard = lock.acquire().await.unwrap();
    let token: uuid::Uuid = redis.ask::<String>("GET game/room").parse().unwrap();
    assert_eq!(token.get_version_num(), 4);
    let set = format!(r#""SET" "game/room" "{token}" "NX" "PX" "3600000""#);
    assert!(commands().iter().any(|line| line.ends_with(&set)));

    redis.run("PEXPIRE game/room 60000");
    assert!(lock.try_acquire().await.unwrap().is_none());
    assert!(redis.ask::<u64>("PTTL game/room") <= 60_000, "a loser leaves the expiry alone");
    guard.release().await.unwrap();
}

#[tokio::test]
async fn a_lock_that_changes_hands_during_a_release_stays() {
    let redis = Redis::start().await;
    let wire = Wire::to(&redis).await;
    lock(&wire.store).run(async {}).await.unwrap();
    let guard = lock(&wire.store).acquire().await.unwrap();

    // A release in two steps would now have seen its own token, and be about to delete.
    wire.hold_replies_with("");
    let release = tokio::spawn(guard.release());
    wire.a_reply_is_held().await;
    redis.run("SET lock:room successor");
    wire.release_replies();
    assert!(release.await.unwrap().unwrap());
    assert_eq!(redis.ask::<String>("GET lock:room"), "successor");
}

#[tokio::test]
async fn a_lock_that_is_taken_away_is_reported_lost_and_left_alone() {
    let redis = Redis::start().await;
    let guard = lock(&redis.store()).lease(secs(1)).acquire().await.unwrap();
    redis.run("SET lock:room another");
    soon(guard.lost()).await;
    assert!(!guard.release().await.unwrap());
    assert_eq!(
        (redis.ask("GET lock:room"), redis.ask("PTTL lock:room")),
        ("another".to_owned(), -1)
    );
}

#[tokio::test]
async fn without_redis_a_lock_is_unavailable_and_a_held_one_is_lost() {
    for outage in Outage::ALL {
        let (mut redis, url) = Outage::redis().await;
        let store = Store::open(&url).unwrap();
        let guard = lock(&store).lease(secs(1)).acquire().await.unwrap();
        outage.begin(&mut redis);
        let attempt = Lock::new(&store, "other").lease(HOUR).acquire().await;
        assert!(matches!(attempt, Err(Error::Unavailable { .. })), "{outage:?}: {attempt:?}");
        // A full Redis still renews.
        if outage != Outage::Full {
            soon(guard.lost()).await;
        }
        outage.end(&mut redis).await;
        let is_free =
            async || matches!(Lock::new(&store, "other").try_acquire().await, Ok(Some(_)));
        until("an unanswered acquire is undone", is_free).await;
    }
}

#[tokio::test]
async fn cancelled_cycles_leave_no_key_and_no_task() {
    let redis = Redis::start().await;
    let store = redis.store();
    store.check().await.unwrap();
    until("all is connected", async || redis.info("connected_clients") == "4").await;
    outlast(BRIEF).await;
    let tasks = || Handle::current().metrics().num_alive_tasks();
    let before = tasks();
    let mut rng = fastrand::Rng::with_seed(1);

    for cycle in 0..1000 {
        let lock = Lock::new(&store, (cycle % 7).to_string()).lease(HOUR);
        let mut run = std::pin::pin!(lock.run(tokio::task::yield_now()));
        let mut polls = rng.u8(1..7);
        let cut_short = std::future::poll_fn(|cx| {
            polls -= 1;
            if run.poll_unpin(cx).is_ready() || polls == 0 {
                ().into()
            } else {
                std::task::Poll::Pending
            }
        });
        soon(cut_short).await;
    }
    until("no key remains", async || redis.keys("*").is_empty()).await;
    until("no task remains", async || tasks() <= before).await;
}

#[tokio::test]
#[ignore = "needs php-cli and php-redis"]
async fn a_lock_in_php_and_ours_exclude_each_other() {
    let redis = Redis::start().await;
    let php = |action| {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/suite/lock.php");
        let mut php = Command::new("php");
        let output = php.args([script, &redis.port.to_string(), action]).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    let lock = lock(&redis.store());
    let guard = lock.acquire().await.unwrap();
    assert_eq!([php("acquire"), php("release")], ["no", "no"]);
    assert!(guard.release().await.unwrap());

    assert_eq!(php("acquire"), "yes");
    assert!(lock.try_acquire().await.unwrap().is_none());
    let waiter = tokio::spawn(async move { lock.acquire().await });
    until("ours waits", async || redis.ask::<Vec<String>>("PUBSUB CHANNELS").len() == 1).await;
    assert_eq!(php("release"), "yes");
    assert!(waiter.await.unwrap().is_ok());
}

#[tokio::test]
async fn a_waiter_outlasts_an_outage() {
    let (mut redis, url) = Outage::redis().await;
    let store = Store::open(&url).unwrap();
    for outage in [Outage::Frozen, Outage::PasswordRefused] {
        for waiting in [lock(&store), lock(&store).retry(1000, ms(20))] {
            until("redis works", async || store.check().await.is_ok()).await;
            redis.run("SET lock:room another");
            redis.run("CONFIG RESETSTAT");
            let waiter = tokio::spawn(async move { waiting.acquire().await });
            let has_asked_twice = || {
                let stats: String = redis.ask("INFO commandstats");
                stats.contains("cmdstat_pttl") && !stats.contains("cmdstat_pttl:calls=1,")
            };
            until("it has seen the lock busy", async || has_asked_twice()).await;
            outage.begin(&mut redis);
            until("the outage shows", async || store.check().await.is_err()).await;
            outlast(ms(400)).await;
            outage.end(&mut redis).await;
            redis.run("DEL lock:room");
            assert_eq!(waiter.await.unwrap().unwrap().release().await, Ok(true));
        }
    }
}

#[tokio::test]
async fn a_guard_can_keep_the_lock_until_its_lease_ends() {
    let redis = Redis::start().await;
    let lock = Lock::new(&redis.store(), "tick").lease(HOUR);
    lock.acquire().await.unwrap().keep_until_expiry();
    // A release in the background would be sent before the second of these.
    for _ in 0..2 {
        assert!(lock.try_acquire().await.unwrap().is_none());
    }
    let brief = Lock::new(&redis.store(), "brief").lease(ms(300));
    brief.acquire().await.unwrap().keep_until_expiry();
    assert!(brief.acquire().await.is_ok());
}

async fn workers_who_come_back_at_once_take_turns(world: World) {
    let lock = lock(&world.store());
    let turns = parking_lot::Mutex::new(Vec::new());
    let workers = (0..8).map(async |worker| {
        for _ in 0..4 {
            let guard = lock.acquire().await.unwrap();
            turns.lock().push(worker);
            outlast(ms(20)).await;
            guard.release().await.unwrap();
        }
    });
    futures_util::future::join_all(workers).await;
    let turns = turns.into_inner();
    let has_all = |round: &[u8]| (0..8).all(|worker| round.contains(&worker));
    assert!(turns.chunks(8).all(has_all), "{turns:?}");
}

#[tokio::test]
async fn a_wait_ends_while_redis_pauses_writes_and_leaves_no_lock() {
    let redis = Redis::start().await;
    let store = Store::builder(&redis.url()).redis_timeout(secs(2)).build().unwrap();
    let lock = lock(&store);
    lock.run(async {}).await.unwrap();
    redis.run("CLIENT PAUSE 3600000 WRITE");
    // The paused server answers pings, so only the lock's own bound can end this call.
    let impatient = lock.clone().wait(ms(200));
    let error = soon(impatient.acquire()).await.unwrap_err();
    assert!(error.to_string().contains("within the lock's `wait`"), "{error}");
    redis.run("CLIENT UNPAUSE");
    until("the late lock is undone", async || matches!(lock.try_acquire().await, Ok(Some(_))))
        .await;
}

/// Hides the microseconds of `TIME` from the script that follows.
const MILLISECOND_CLOCK: &str = "local real = redis
local redis = setmetatable({call = function(name, ...)
  local reply = real.call(name, ...)
  return name == 'TIME' and {reply[1], reply[2] - reply[2] % 1000} or reply
end}, {__index = real})
";

/// Passes a client's commands on, with [`MILLISECOND_CLOCK`] in front of each script.
async fn relay_with_millisecond_clock(client: TcpStream, port: u16) -> std::io::Result<()> {
    let server = TcpStream::connect(("127.0.0.1", port)).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (from_client, mut to_client) = client.into_split();
    let (mut from_server, mut to_server) = server.into_split();
    tokio::spawn(async move { tokio::io::copy(&mut from_server, &mut to_client).await });
    let mut input = BufReader::new(from_client);
    let read_length = async |input: &mut BufReader<_>| {
        let mut line = String::new();
        input.read_line(&mut line).await?;
        line.trim_matches(['*', '$', '\r', '\n']).parse::<usize>().map_err(std::io::Error::other)
    };
    // With a whole script in each call, no two holders would be within one millisecond.
    let mut hashes = std::collections::HashMap::<Vec<u8>, Vec<u8>>::new();
    let hash =
        |script: &[u8]| Vec::from(redis::Script::new(&String::from_utf8_lossy(script)).get_hash());
    loop {
        let mut words = Vec::new();
        for _ in 0..read_length(&mut input).await? {
            let len = read_length(&mut input).await?;
            let mut word = vec![0; len + 2];
            input.read_exact(&mut word).await?;
            word.truncate(len);
            words.push(word);
        }
        if words[0] == b"EVAL" {
            let plain_hash = hash(&words[1]);
            words[1].splice(..0, MILLISECOND_CLOCK.bytes());
            hashes.insert(plain_hash, hash(&words[1]));
        } else if words[0] == b"EVALSHA"
            && let Some(hash) = hashes.get(&words[1])
        {
            words[1] = hash.clone();
        }
        to_server.write_all(&redis::Cmd::new().arg(words).get_packed_command()).await?;
    }
}

#[tokio::test]
async fn fences_grow_on_a_server_whose_time_counts_milliseconds() {
    let redis = Redis::start().await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let store = Redis::patient_store(&format!("redis://{}", listener.local_addr().unwrap()));
    let port = redis.port;
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(relay_with_millisecond_clock(client, port));
        }
    });
    let mut last = 0;
    for _ in 0..500 {
        let guard = lock(&store).acquire().await.unwrap();
        let fence = guard.fence();
        assert!(fence > last && fence % 1000 == 0, "{fence} after {last}");
        last = fence;
        guard.release().await.unwrap();
    }
}
