//! One recompute among separate processes.

use crate::support::*;

async fn fleet(flags: &str) -> (Redis, Fleet) {
    let redis = Redis::start().await;
    let fleet = Fleet::of_four(&redis.url(), flags).await;
    (redis, fleet)
}

#[tokio::test]
async fn a_cold_herd_makes_one_call_and_fewer_commands_than_requests() {
    let (redis, fleet) = fleet("").await;
    let commands = redis.count_commands();
    fleet.gate.close();
    let herd = fleet.herd(400, "/");
    fleet.until_metric("stampede_waiters", 399).await;
    outlast(ms(400)).await;
    fleet.gate.open();

    herd.all_get("answer 1").await;
    assert_eq!(fleet.gate.calls(), 1);
    let commands = commands();
    assert!(commands < 400, "{commands} commands");
    assert_eq!(redis.leases(), [""; 0]);
}

#[tokio::test]
async fn waiters_are_woken_by_message_and_need_no_poll() {
    let (redis, fleet) = fleet("--poll 1h --lease 1h").await;
    fleet.gate.close();
    let herd = fleet.herd(4, "/");
    fleet.gate.reached(1).await;
    let lease = &redis.keys("*:lease:*")[0];
    until("three processes listen", async || redis.subscribers(lease) == 3).await;
    fleet.gate.open();
    herd.all_get("answer 1").await;
}

#[tokio::test]
async fn nobody_waits_inside_the_stale_window() {
    let (_redis, fleet) = fleet("--ttl 30ms --stale 1h").await;
    assert_eq!(fleet.proxies[0].client.get("/").await.text(), "answer 1");
    outlast(BRIEF).await;
    fleet.gate.close();

    fleet.herd(100, "/").all_get("answer 1").await;
    fleet.gate.reached(2).await;
    fleet.herd(100, "/").all_get("answer 1").await;
    assert_eq!(fleet.gate.calls(), 2);

    fleet.gate.release(2);
    for proxy in &fleet.proxies {
        until("it is refreshed", async || proxy.client.get("/").await.text() == "answer 2").await;
    }
}

#[tokio::test]
async fn a_compute_of_six_leases_keeps_its_lease() {
    let (_redis, fleet) = fleet("--lease 1s").await;
    fleet.gate.close();
    let herd = fleet.herd(100, "/");
    fleet.gate.reached(1).await;
    outlast(secs(6)).await;
    fleet.gate.open();
    herd.all_get("answer 1").await;
    assert_eq!(fleet.gate.calls(), 1);
}

#[tokio::test]
async fn one_process_takes_over_from_a_killed_holder() {
    let (_redis, mut fleet) = fleet("--lease 1s").await;
    fleet.gate.close();
    let mut holder = fleet.proxies.remove(0);
    let doomed = tokio::spawn(holder.client.get("/").attempt());
    fleet.gate.reached(1).await;
    let herd = fleet.herd(99, "/");
    fleet.until_metric("stampede_waiters", 99).await;

    holder.process.kill();
    fleet.gate.release(2);
    herd.all_get("answer 2").await;
    assert_eq!(fleet.gate.calls(), 2);
    assert_eq!(fleet.metric("stampede_takeovers_total").await, 1);
    assert!(doomed.await.unwrap().is_err());
}

/// Stops the first process past its lease, and gives both requests once the second computes.
async fn overtake(fleet: &Fleet) -> [tokio_util::task::AbortOnDropHandle<Reply>; 2] {
    fleet.gate.close();
    let first = fleet.proxies[0].client.get("/").spawn();
    fleet.gate.reached(1).await;
    fleet.proxies[0].process.freeze();
    let second = fleet.proxies[1].client.get("/").spawn();
    fleet.gate.reached(2).await;
    [first, second]
}

#[tokio::test]
async fn a_late_holder_leaves_its_successors_lease() {
    let (redis, fleet) = fleet("--lease 1s").await;
    let [first, second] = overtake(&fleet).await;
    let successors = redis.leases();
    assert_eq!(successors.len(), 1);

    fleet.gate.release(1);
    fleet.proxies[0].process.thaw();
    assert_eq!(first.await.unwrap().text(), "answer 1");
    fleet.until_metric("stampede_refused_fills_total", 1).await;
    assert_eq!(redis.leases(), successors);
    assert_eq!(redis.keys("*:entry:*"), [""; 0]);

    fleet.gate.release(2);
    assert_eq!(second.await.unwrap().text(), "answer 2");
    fleet.herd(8, "/").all_get("answer 2").await;
}

#[tokio::test]
async fn a_late_holder_leaves_its_successors_value() {
    let (_redis, fleet) = fleet("--lease 1s").await;
    let [first, second] = overtake(&fleet).await;
    fleet.gate.open();
    assert_eq!(second.await.unwrap().text(), "answer 2");

    fleet.proxies[0].process.thaw();
    assert_eq!(first.await.unwrap().text(), "answer 1");
    fleet.until_metric("stampede_refused_fills_total", 1).await;
    fleet.herd(8, "/").all_get("answer 2").await;
}

/// A flight subscribes only after Redis has told it of the holder.
async fn until_all_follow_the_holder(redis: &Redis, fleet: &Fleet, waiters: usize) {
    fleet.until_metric("stampede_waiters", waiters).await;
    let is_followed = |lease: &String| redis.subscribers(lease) == 3;
    until("three listen", async || redis.keys("*:lease:*").iter().any(is_followed)).await;
}

#[tokio::test]
async fn a_failure_is_told_to_the_whole_herd() {
    let (redis, fleet) = fleet("--poll 1h --lease 1h").await;
    fleet.upstream.set_status(500);
    fleet.gate.close();
    let herd = fleet.herd(100, "/");
    until_all_follow_the_holder(&redis, &fleet, 99).await;
    fleet.gate.open();

    let replies = herd.replies().await;
    assert!(replies.iter().all(|reply| reply.status == 500));
    let told = |reply: &&Reply| {
        (reply.text(), reply.header("x-call"), reply.header("retry-after")) == ("", "", "1")
    };
    assert_eq!(replies.iter().filter(told).count(), 99);
    assert_eq!(fleet.gate.calls(), 1);
}

#[tokio::test]
async fn a_failing_origin_with_a_stale_copy_is_tried_once_a_second() {
    let (_redis, fleet) = fleet("--ttl 30ms --stale-if-error 1h").await;
    assert_eq!(fleet.proxies[0].client.get("/").await.text(), "answer 1");
    fleet.upstream.set_status(500);
    outlast(BRIEF).await;

    let began = std::time::Instant::now();
    until("it is tried three times", async || {
        fleet.herd(20, "/").all_get("answer 1").await;
        fleet.gate.calls() > 3
    })
    .await;
    // A slow machine only makes the pauses longer.
    assert!(began.elapsed() >= secs(2));
}

#[tokio::test]
async fn polling_is_enough_where_pub_sub_is_forbidden() {
    let redis = Redis::configured("user app on >pw ~* resetchannels +@all -@pubsub", &[]).await;
    let url = format!("redis://app:pw@127.0.0.1:{}", redis.port);
    let fleet = Fleet::of_four(&url, "--lease 1h").await;
    assert_eq!(fleet.calls_for_herd(100, "/").await, 1);
    assert_eq!(redis.ask::<Vec<String>>("PUBSUB CHANNELS"), [""; 0]);
    assert_eq!(fleet.metric("stampede_degraded").await, 0);
}
