//! The command-line tool, as a process.

use tower_stampede::Cache;

use crate::support::*;

/// Returns the exit code, and all that was printed.
pub async fn stampede(url: &str, words: &str) -> (i32, String) {
    let mut command = tokio::process::Command::new(env!("CARGO_BIN_EXE_stampede"));
    command.env("STAMPEDE_REDIS", url).args(["--namespace", "test"]).args(words.split_whitespace());
    let output = soon(command.kill_on_drop(true).output()).await.unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(!text.contains(Outage::PASSWORD), "{text}");
    (output.status.code().unwrap(), text)
}

#[track_caller]
fn assert_prints((code, text): (i32, String), expected_code: i32, expected: &str) {
    assert!(code == expected_code && text.contains(expected), "exit code {code}:\n{text}");
}

#[tokio::test]
async fn it_shows_each_variant_and_purges_a_url() {
    let world = World::new(true, Default::default()).await;
    let url = world.redis.as_ref().unwrap().url();
    let site = world.site(|call, _| ([("vary", "accept")], format!("hunter2 {call}")));
    let page = "--url https://shop.example/page";
    assert_prints(stampede(&url, &format!("inspect {page}")).await, 1, "nothing is stored");
    for variant in ["a", "b"] {
        site.get("/page").header("accept", variant).await;
    }
    let (code, json) = stampede(&url, &format!("inspect --json {page}")).await;
    // The reasons are on stderr, which follows.
    let (list, reasons) = json.split_once("\n]\n").unwrap();
    assert_eq!(reasons, "a reason for a miss: another variant, selected by accept\n");
    let variants: Vec<serde_json::Value> = serde_json::from_str(&format!("{list}]")).unwrap();
    assert_eq!((code, variants.len()), (0, 2), "{json}");
    assert!(variants.iter().all(|it| it["state"] == "fresh" && it["size"] == 9), "{json}");

    let wrong_host = stampede(&url, "invalidate --url https://other.example/page").await;
    assert_prints(wrong_host, 0, "nothing was stored");
    assert_prints(stampede(&url, &format!("invalidate --soft {page}")).await, 0, "2 variants were");
    assert_prints(stampede(&url, &format!("inspect {page}")).await, 0, "stale, age");
    assert_prints(stampede(&url, &format!("invalidate {page}")).await, 0, "2 variants were");
    assert_prints(stampede(&url, &format!("inspect {page}")).await, 1, "nothing is stored");
    let ask = async || site.get("/page").header("accept", "a").await.text() == "hunter2 3";
    until("the service has the new page", ask).await;
}

async fn keys_leases_tags_and_clear(url: &str) {
    let cache = Cache::new(&tower_stampede::Store::open(url).unwrap(), "test").unwrap();
    let gate = Gate::closed();
    let holder = count_tagged(&cache, "key", &["row"], &gate);
    gate.reached(1).await;
    let process = std::process::id().to_string();
    let names_the_holder = async || stampede(url, "inspect --key key").await.1.contains(&process);
    until("the holder is named", names_the_holder).await;
    gate.open();
    holder.await;
    for purge in ["invalidate --key other --tag row", "invalidate --key key", "clear"] {
        until("it is stored", async || {
            count_tagged(&cache, "key", &["row"], &gate).await;
            stampede(url, "inspect --key key").await.0 == 0
        })
        .await;
        assert_eq!(stampede(url, purge).await.0, 0);
        assert_prints(stampede(url, "inspect --key key").await, 1, "nothing is stored");
    }
    assert_prints(stampede(url, "check").await, 0, "eviction policy: noeviction");
}

#[tokio::test]
async fn it_works_on_one_server() {
    keys_leases_tags_and_clear(&Redis::start().await.url()).await;
}

#[tokio::test]
async fn it_works_with_sentinel() {
    keys_leases_tags_and_clear(&Sentinels::start().await.url()).await;
}

#[tokio::test]
async fn it_works_in_a_cluster() {
    keys_leases_tags_and_clear(&Cluster::start().await.url()).await;
}

#[tokio::test]
async fn check_names_what_is_missing() {
    let (redis, url) = Outage::redis().await;
    let manual = include_str!("../../docs/operations.md");
    let user = manual.lines().find(|line| line.starts_with("ACL SETUSER ")).unwrap();
    let commands = user.split(' ').filter_map(|rule| rule.strip_prefix('+'));
    // Only other databases need SELECT, and a lack of INFO is only a warning.
    let commands = commands.filter(|command| !["select", "info"].contains(command));
    let mut rules: Vec<_> = commands.map(|command| (format!("-{command}"), command)).collect();
    rules.push(("-scan".to_owned(), "scan"));
    rules.push(("resetchannels".to_owned(), "channel"));
    for (rule, missing) in rules {
        redis.run(&format!("ACL SETUSER app +@all &* {rule}"));
        let (code, text) = stampede(&url, "check").await;
        assert_prints((code, text.to_lowercase()), 2, missing);
        redis.run("ACL SETUSER app resetchannels");
    }
    redis.run("ACL SETUSER app +@all &* -info");
    assert_prints(stampede(&url, "check").await, 0, "warning: redis refuses INFO");
    redis.add_the_manuals_user("+scan +info");
    let url = redis.url().replace("//", "//stampede:PASSWORD@");
    assert_prints(stampede(&url, "check").await, 0, "every command and channel works");
}

#[tokio::test]
async fn a_purge_that_redis_did_not_take_is_an_error_without_the_password() {
    for outage in [Outage::Killed, Outage::ReadOnly, Outage::PasswordRefused] {
        let (mut redis, url) = Outage::redis().await;
        outage.begin(&mut redis);
        for words in ["invalidate --key a", "invalidate --tag a", "clear", "check", &url, "inspect"]
        {
            assert_prints(stampede(&url, words).await, 2, "error");
        }
        assert_prints(stampede(&url, "--help").await, 0, "STAMPEDE_REDIS");
    }
}

#[tokio::test]
async fn check_tries_what_only_a_cluster_needs() {
    let cluster = Cluster::configured("user app on >hunter2 ~* &* +@all -asking").await;
    cluster.nodes[0].run("CONFIG SET maxmemory-policy allkeys-lfu");
    let checked = stampede(&cluster.url().replace("//", "//app:hunter2@"), "check").await;
    assert_prints(checked.clone(), 2, "redis refuses ASKING");
    assert_prints(checked, 2, "warning: allkeys-lfu");
}

#[tokio::test]
async fn check_warns_of_each_policy_that_is_not_safe() {
    let redis = Redis::start().await;
    let safe = ["noeviction", "allkeys-lru", "volatile-lru"];
    let others = ["allkeys-lfu", "volatile-lfu", "allkeys-random", "volatile-ttl"];
    for policy in safe.into_iter().chain(others) {
        redis.run(&format!("CONFIG SET maxmemory-policy {policy}"));
        let (code, text) = stampede(&redis.url(), "check").await;
        assert_eq!(code, 0, "{text}");
        assert_eq!(
            text.contains("use allkeys-lru or noeviction"),
            others.contains(&policy),
            "{text}"
        );
    }
}

#[tokio::test]
async fn a_purge_goes_out_before_any_scan() {
    let world = World::new(true, Default::default()).await;
    let redis = world.redis.as_ref().unwrap();
    let site = world.site(|call, _| call.to_string());
    site.get("/page").await;
    count(&site.caches[0], "key", &Gate::default()).await;
    for (words, printed, write) in [
        ("invalidate --url https://shop.example/page", "page: 1 variant was stored", "\"UNLINK\""),
        ("invalidate --key other --key key", "key key: 1 variant was stored", "\"UNLINK\""),
        ("invalidate --key key", "key key: nothing was stored", "\"UNLINK\""),
        ("clear", "cleared", "\"SET\""),
    ] {
        let commands = redis.monitor();
        assert_prints(stampede(&redis.url(), words).await, 0, printed);
        let commands = commands();
        let is_purge = |line: &String| line.contains(write) && line.contains("stampede:1:test:");
        let last_purge = commands.iter().rposition(is_purge).unwrap();
        assert!(!commands[..last_purge].iter().any(|line| line.contains("\"SCAN\"")), "{words}");
    }
}

#[tokio::test]
async fn a_url_of_the_wrong_kind_of_server_is_named() {
    let sentinel = Redis::configured("", &["--sentinel"]).await;
    let url = sentinel.url();
    for url in [url.clone(), format!("{url}/1"), url.replace("redis:", "redis+cluster:")] {
        assert_prints(stampede(&url, "check").await, 2, "whose URL is `redis+sentinel://");
    }
    let redis = Redis::start().await;
    let url = redis.url().replace("redis:", "redis+sentinel:") + "/main";
    assert_prints(stampede(&url, "check").await, 2, "lists the sentinels");
}

#[tokio::test]
async fn the_entry_of_another_version_is_listed_but_does_not_count_as_stored() {
    let world = World::new(true, Default::default()).await;
    let url = world.redis.as_ref().unwrap().url();
    let inspect = async |flags| stampede(&url, &format!("inspect --key key {flags}")).await;
    count(&world.cache_with(|cache| cache.version("old")), "key", &Gate::default()).await;
    assert_prints(inspect("").await, 0, "no lease, version \"old\"");
    assert_prints(inspect("--app-version old").await, 0, "no lease, version \"old\"");
    assert_prints(inspect("--app-version new").await, 1, "no lease, version \"old\"");
    assert_prints(inspect("--app-version new --json").await, 1, "\"version\": \"old\"");
    assert_prints(inspect("--app-version=").await, 2, "`version`");
}
