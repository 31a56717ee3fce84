//! Format 1 stays readable. `format-1.txt` holds what `write_samples` stored when it ran on commit
//! 28a3719, and must never change.
//!
//! Each line is a key, its time to live in milliseconds, and the command that made its value, with
//! arguments percent-encoded. Tokens, epochs and times are those of the run that wrote them.

use std::collections::BTreeSet;
use std::net::IpAddr;

use axum::response::IntoResponse;
use bytes::Bytes;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use tower_stampede::{
    Cache, CacheBuilder, ComputeError, Computed, Credentials, Error, Lock, Policy,
};

use crate::support::*;

const SAMPLES: &str = include_str!("format-1.txt");
const CENTURY: std::time::Duration = secs(100 * 365 * 24 * 3600);
const ADDRESS: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 1));

fn site(world: &World) -> Site {
    world.site_with(
        |cache| {
            let cache = cache.near_size(0).track_dependencies(true).max_variants(1).max_body(1000);
            cache.pass_for(HOUR).retry_after(HOUR).lease(HOUR)
        },
        |cache| Site::layer(cache).credentials(Credentials::Separate),
        |call, request| match request.uri.path() {
            "/private" => [("cache-control", "private")].into_response(),
            "/large" => "x".repeat(2000).into_response(),
            "/plain" => call.to_string().into_response(),
            "/agent" => ([("vary", "user-agent")], call.to_string()).into_response(),
            _ => {
                let headers = [("vary", "accept"), ("cache-groups", "\"row\"")];
                (axum::Extension(LASTING), headers, call.to_string()).into_response()
            }
        },
    )
}

fn page(site: &Site, accept: &str) -> Ask {
    let ask = site.get("/page?id=7").header("accept", accept).header("cookie", "id=1");
    ask.header("x-forwarded-proto", "https")
}

fn agent_page(site: &Site, agent: &str) -> Ask {
    site.get("/agent").header("user-agent", agent)
}

fn builder(world: &World, namespace: &str) -> CacheBuilder {
    Cache::builder(&world.store(), namespace)
}

fn open(world: &World, namespace: &str) -> Cache {
    builder(world, namespace).build().unwrap()
}

fn capped(world: &World) -> Cache {
    world.cache_with(|cache| cache.lease(CENTURY / 10).max_recomputes(1).wait(BRIEF))
}

/// Makes Redis lose the count of an invalidation, so that the cache sends it again.
async fn write_replay(world: &World, redis: &Redis) {
    let cache = open(world, "replay");
    count(&cache, "key", &Gate::default()).await;
    until("the proof holds", async || cache.stats().has_proof).await;
    cache.invalidate("other").await.unwrap();
    cache.catch_up().await.unwrap();
    redis.run("DECR stampede:1:replay:invalidations");
    redis.run("CLIENT KILL TYPE normal");
    until("it is replayed", async || !redis.keys("*:replayed").is_empty()).await;
}

async fn write_values(cache: &Cache) {
    cache.set("serde", LASTING, (7, "seven")).await.unwrap();
    cache.set("readable", LASTING, ADDRESS).await.unwrap();
    cache.set("raw", LASTING, Bytes::from_static(b"\0\xff")).await.unwrap();
    cache.set("marked", LASTING, 1).await.unwrap();
    cache.mark_stale("marked").await.unwrap();
    count_tagged(cache, "outdated", &["old"], &Gate::default()).await;
    cache.invalidate_tag("old").await.unwrap();
    count_tagged(cache, "marked by tag", &["aging"], &Gate::default()).await;
    cache.mark_tag_stale("aging").await.unwrap();
    cache.set("failing", Policy::fresh_for(BRIEF).stale_if_error(HOUR), 1).await.unwrap();
    outlast(BRIEF).await;
    cache.get_or_compute("failing", LASTING, async || Err::<u8, _>(())).await.unwrap();

    let inner = cache.clone();
    let outer = async move || inner.get_or_compute("inner", LASTING, async || Ok::<_, ()>(5)).await;
    cache.get_or_compute("outer", LASTING, outer).await.unwrap();
}

/// Leaves a voided value, and the outcome record that points to it. Both expire within seconds.
async fn write_handover(world: &World, redis: &Redis) {
    let cache = open(world, "handover");
    let gate = Gate::closed();
    let holder = count(&cache, "busy", &gate);
    gate.reached(1).await;
    cache.invalidate("busy").await.unwrap();
    gate.open();
    holder.await;
    until("it is handed over", async || !redis.keys("*:handover:*:outcome:*").is_empty()).await;
}

/// Writes one of each record, and returns them as lines.
async fn write_samples() -> String {
    let world = World::new(true, Default::default()).await;
    let redis = world.redis.as_ref().unwrap();
    write_replay(&world, redis).await;

    let site = site(&world);
    page(&site, "text/html").await;
    agent_page(&site, "browser").await;
    for path in ["/plain", "/private", "/large"] {
        site.get(path).await;
    }
    write_values(&site.caches[0]).await;
    site.caches[0].catch_up().await.unwrap();

    let cleared = open(&world, "cleared");
    cleared.set("before", LASTING, 1).await.unwrap();
    cleared.clear().await.unwrap();
    cleared.set("after", LASTING, 2).await.unwrap();
    cleared.catch_up().await.unwrap();

    let lagging = builder(&world, "lag").near_size(0).replica_lag(secs(5)).build().unwrap();
    lagging.invalidate("key").await.unwrap();

    let gate = Gate::closed();
    let _holder = count(&capped(&world), "held", &gate);
    gate.reached(1).await;
    let _guard = Lock::new(&world.store(), "room").lease(HOUR).acquire().await.unwrap();

    let adaptive = builder(&world, "adaptive").adaptive_recomputes(true).build().unwrap();
    for _ in 0..20 {
        adaptive.invalidate("key").await.unwrap();
        count(&adaptive, "key", &Gate::default()).await;
    }
    write_handover(&world, redis).await;
    dump(redis)
}

/// Reads all records in one script, so that none expires halfway.
fn dump(redis: &Redis) -> String {
    const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%');
    const SCRIPT: &str = r"
        local lines = {}
        for _, key in ipairs(redis.call('KEYS', '*')) do
          local words = {key, string.format('%.0f', redis.call('PTTL', key))}
          if redis.call('TYPE', key).ok == 'string' then
            table.insert(words, 'SET')
            table.insert(words, redis.call('GET', key))
          else
            table.insert(words, 'ZADD')
            local members = redis.call('ZRANGE', key, 0, -1, 'WITHSCORES')
            for index = #members, 1, -1 do
              table.insert(words, members[index])
            end
          end
          table.insert(lines, words)
        end
        return lines";
    let records: Vec<Vec<Vec<u8>>> = redis.try_run(&["EVAL", SCRIPT, "0"]).unwrap();
    let line = |words: &Vec<Vec<u8>>| {
        let words = words.iter().map(|word| percent_encode(word, ESCAPED).to_string());
        Vec::from_iter(words).join(" ") + "\n"
    };
    BTreeSet::from_iter(records.iter().map(line)).into_iter().collect()
}

struct Sample {
    key: String,
    ttl: u64,
    command: String,
    words: Vec<Vec<u8>>,
}

fn parse(lines: &str) -> Vec<Sample> {
    let sample = |line: &str| {
        let [key, ttl, command, words @ ..] = &line.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        Sample {
            key: key.to_string(),
            ttl: ttl.parse().unwrap(),
            command: command.to_string(),
            words: words.iter().map(|word| percent_decode_str(word).collect()).collect(),
        }
    };
    lines.lines().map(sample).collect()
}

fn load(redis: &Redis, sample: &Sample) {
    let Sample { key, ttl, command, words } = sample;
    redis::cmd(command).arg(key).arg(words).exec(&mut redis.connection().unwrap()).unwrap();
    redis.run(&format!("PEXPIRE {key} {ttl}"));
    if key.contains(":variants:") || key.ends_with(":deadlines") {
        // Their scores are times of day, which have passed since.
        for member in redis.ask::<Vec<String>>(&format!("ZRANGE {key} 0 -1")) {
            redis.run(&format!("ZINCRBY {key} {} {member}", CENTURY.as_millis() / 10));
        }
    }
}

async fn world_with_samples() -> World {
    let world = World::new(true, Default::default()).await;
    for sample in parse(SAMPLES) {
        load(world.redis.as_ref().unwrap(), &sample);
    }
    world
}

/// The names and types of the records that 28a3719 and this version must agree on.
fn shared_names(samples: &[Sample]) -> BTreeSet<String> {
    let is_shared = |sample: &&Sample| {
        let key = &sample.key;
        // Each version has a limit of its own, whose records have the namespace as their hash tag.
        let is_of_limit = key.starts_with("stampede:1:{");
        let is_brief = key.contains(":handover:");
        // 28a3719 keeps no run ids, and notes writes only under `replica_lag`.
        let is_new =
            key.ends_with(":runs") || (key.ends_with(":written") && !key.contains(":lag:"));
        !is_of_limit && !is_brief && !is_new
    };
    let name = |sample: &Sample| format!("{} {}", sample.key, sample.command);
    samples.iter().filter(is_shared).map(name).collect()
}

#[tokio::test]
async fn todays_records_have_the_names_and_types_of_the_samples() {
    let written = parse(&write_samples().await);
    let samples = parse(SAMPLES);
    let todays_names = shared_names(&written);
    let old_names = shared_names(&samples);
    assert_eq!(Vec::from_iter(todays_names.difference(&old_names)), [""; 0]);
    // `Accept` selects the variant of `/page` by itself, so that page needs no Vary index.
    assert_eq!(Vec::from_iter(old_names.difference(&todays_names)), [INDEX_OF_PAGE]);

    let last_write = |all: &[Sample]| {
        let record = all.iter().find(|sample| sample.key.ends_with(":lag:written")).unwrap();
        (record.words[0].len(), record.words[1].clone())
    };
    assert_eq!(last_write(&written), last_write(&samples), "the time's unit, and the member");
}

const INDEX_OF_PAGE: &str = "stampede:1:test:{91000c1bf0a69c481c7970a34beccbb9b3fb3392}:entry:\
    7b2116f43391bc48b60dba18664804df8ecd03c4 SET";

#[tokio::test]
async fn the_sampled_responses_still_mean_what_they_did() {
    let world = world_with_samples().await;
    let site = site(&world);
    let hit = page(&site, "text/html").await;
    assert_eq!((hit.text(), hit.header("vary"), hit.outcome()), ("1", "accept", "hit"));
    let hit = agent_page(&site, "browser").await;
    assert_eq!((hit.text(), hit.outcome()), ("2", "hit"));
    let hit = site.get("/plain").await;
    assert_eq!((hit.text(), hit.outcome()), ("3", "hit"));
    assert_eq!(site.get("/private").await.outcome(), "fwd=bypass; detail=unshareable");
    site.caches[0].invalidate_tag("row").await.unwrap();
    assert_ne!(page(&site, "text/html").await.outcome(), "hit");
}

#[tokio::test]
async fn a_sampled_variant_that_was_never_hit_makes_room_for_another() {
    let world = world_with_samples().await;
    let redis = world.redis.as_ref().unwrap();
    let site = site(&world);
    let entries = redis.keys("*:test:*:entry:*").len();
    assert_eq!(agent_page(&site, "one too many").await.outcome(), "fwd=miss; stored");
    assert_eq!(redis.keys("*:test:*:entry:*").len(), entries);
    assert_ne!(agent_page(&site, "browser").await.outcome(), "hit");
}

#[tokio::test]
async fn the_sampled_values_still_mean_what_they_did() {
    let world = world_with_samples().await;
    let site = site(&world);
    let cache = &site.caches[0];
    assert_eq!(cache.get("serde").await, Some((7, "seven".to_owned())));
    assert_eq!(cache.get("readable").await, Some(ADDRESS));
    assert_eq!(cache.get("raw").await, Some(Bytes::from_static(b"\0\xff")));
    assert_eq!((cache.get("marked").await, cache.stats().stale), (Some(1), 1));
    assert_eq!((cache.get("marked by tag").await, cache.stats().stale), (Some(1), 2));
    assert_eq!(cache.get("outdated").await, None::<u8>);
    assert_eq!(count(cache, "failing", &Gate::closed()).await, 1);

    assert_eq!(count(cache, "outer", &Gate::closed()).await, 5);
    cache.invalidate("inner").await.unwrap();
    assert_eq!(cache.get("outer").await, None::<u8>);

    let cleared = open(&world, "cleared");
    assert_eq!(cleared.get("before").await, None::<u8>);
    assert_eq!(cleared.get("after").await, Some(2));
}

#[tokio::test]
async fn the_sampled_lease_lock_and_counter_still_count_and_the_slots_do_not() {
    let world = world_with_samples().await;
    let redis = world.redis.as_ref().unwrap();
    let impatient = world.cache_with(|cache| cache.wait(BRIEF));
    let unshared = async || Ok::<_, ()>(Computed::unshared(1));
    let result = impatient.get_or_compute_with("held", unshared).await;
    assert_eq!(result, Err(ComputeError::Cache(Error::Refused)));
    assert!(Lock::new(&world.store(), "room").try_acquire().await.unwrap().is_none());

    let counter = "GET stampede:1:test:invalidations";
    let sample = parse(SAMPLES).into_iter().find(|sample| counter.ends_with(&sample.key)).unwrap();
    let sampled_count: u64 = str::from_utf8(&sample.words[0]).unwrap().parse().unwrap();
    impatient.invalidate("key").await.unwrap();
    assert_eq!(redis.ask::<u64>(counter), sampled_count + 1);

    let capped = world.cache_with(|cache| cache.max_recomputes(1));
    assert_eq!(count(&capped, "needs a slot", &Gate::default()).await, 1);
}

#[tokio::test]
async fn the_sampled_handover_reaches_a_waiter() {
    let world = World::new(true, Default::default()).await;
    let redis = world.redis.as_ref().unwrap();
    let gate = Gate::closed();
    let _holder = count(&open(&world, "handover"), "busy", &gate);
    gate.reached(1).await;
    let cache = open(&world, "handover");
    let waiter = count(&cache, "busy", &gate);
    until_waiting(std::slice::from_ref(&cache), 1).await;
    // The value is only for callers who arrived before its compute began.
    outlast(ms(500)).await;

    let samples = parse(SAMPLES);
    for kind in [":voided:", ":outcome:"] {
        let is_wanted = |key: &str| key.contains(":handover:") && key.contains(kind);
        let sample = samples.iter().find(|sample| is_wanted(&sample.key)).unwrap();
        load(redis, sample);
    }
    redis.run(&format!("PUBLISH {} released", redis.keys("*:lease:*")[0]));
    assert_eq!((waiter.await, gate.calls()), (1, 1));
}

#[tokio::test]
async fn invalidation_messages_keep_their_form() {
    use sha2::Digest;

    let redis = Redis::start().await;
    let cache = Cache::new(&redis.store(), "test").unwrap();
    let mut connection = redis.connection().unwrap();
    let mut messages = connection.as_pubsub();
    messages.subscribe("stampede:1:test:invalidated:counted").unwrap();
    cache
        .invalidate("a")
        .await
        .and(cache.mark_stale("a").await)
        .and(cache.invalidate_tag("a").await)
        .unwrap();
    for (kind, name) in [(b"r", &b"k\x01\0\0\0\0a"[..]), (b"s", b"k\x01\0\0\0\0a"), (b"t", b"a")] {
        let invalidation = [kind, &sha2::Sha256::digest(name)[..20]].concat();
        // No heartbeat has started the counter, so the count is zero.
        let expected = [b"0 ", &invalidation[..]].concat();
        assert_eq!(messages.get_message().unwrap().get_payload_bytes(), expected);
    }
}

/// If a shape's digest changed, a deploy would miss every computed value.
#[tokio::test]
async fn a_computed_value_is_messagepack_and_then_its_shape() {
    let redis = Redis::start().await;
    let cache = Cache::new(&redis.store(), "test").unwrap();
    let value = (Some(None::<u8>), serde_json::json!({ "a": 1 }));
    cache.get_or_compute("plain", LASTING, async || Ok::<_, ()>(vec![7_u8])).await.unwrap();
    cache.get_or_compute("tokens", LASTING, async || Ok::<_, ()>(value)).await.unwrap();
    let meta_and_body = |key: String| {
        let entry: Vec<u8> = redis.ask(&format!("GET {key}"));
        let start = entry.windows(7).position(|word| word == b"msgpack").unwrap();
        entry[start..].escape_ascii().to_string()
    };
    let mut stored: Vec<_> = redis.keys("*:entry:*").into_iter().map(meta_and_body).collect();
    stored.sort();
    let tokens = concat!(
        r"msgpack-tokens\x00\x00\x00\x00\x00\x00\x001",
        r"\xa1[\xa1?\xa1n\xa1{\x81\xa1s\xa1a\x81\xa1u\x01\xa1.\xa1.",
        r"\xc1SHP:g\x17v\x02Q\xae\xfd\xe1\x13\xf6|\x1ec\x9f\xb6\xafc\xdcL\x86\x01\xec\x8c",
    );
    let plain = concat!(
        r"msgpack-readable\x00\x00\x00\x00\x00\x00\x00\x1e",
        r"\x91\x07",
        r"\xc1SHP\xbf\xc4\xfcf\x02\xc336\x9c\xb4\x1d\xbd\xa6\x1d\xd4\xfa\x00\x00\x00\x00\x00\x00\x00\x00",
    );
    assert_eq!(stored, [plain, tokens]);
}

/// If either changed, the processes of one version would not share their entries during a deploy.
#[tokio::test]
async fn a_version_is_in_the_entrys_name_and_in_notes_among_its_tags() {
    use sha2::Digest;

    let redis = Redis::start().await;
    let cache = Cache::builder(&redis.store(), "test").version("v1").build().unwrap();
    count_tagged(&cache, "a", &["product:7"], &Gate::default()).await;
    let digest = |bytes: &[u8]| sha2::Sha256::digest(bytes)[..20].to_vec();
    let hex = |bytes| digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    let resource = hex(b"k\x01\0\0\0\0a");
    let variant = hex(b"\0v1\0k\x01\0\0\0\0a");
    let entry: Vec<u8> = redis.ask(&format!("GET stampede:1:test:{{{resource}}}:entry:{variant}"));
    let tags = [
        &60_u64.to_be_bytes()[..],
        &digest(b"product:7"),
        b"STPnotes\0v1\nproduct:",
        b"STPnotes\x017\0\0\0\0\0\0\0\0\0\0",
    ];
    let tags = tags.concat();
    assert!(entry.windows(tags.len()).any(|field| field == tags), "{}", entry.escape_ascii());
}

/// 28a3719 shares such an entry and would take notes for tags, whose record nobody keeps.
#[tokio::test]
async fn an_untagged_page_that_only_vary_selects_has_no_notes() {
    let world = World::new(true, Default::default()).await;
    let redis = world.redis.as_ref().unwrap();
    let site = world.site(|_, _| ([("vary", "accept")], "page"));
    let has_notes = |key: &String| {
        redis.ask::<Vec<u8>>(&format!("GET {key}")).windows(8).any(|word| word == b"STPnotes")
    };
    site.get("/").header("accept", "text/html").await;
    assert_eq!(redis.keys("*:entry:*").iter().map(has_notes).collect::<Vec<_>>(), [false]);
    site.get("/").header("accept-language", "de").await;
    assert!(redis.keys("*:entry:*").iter().any(has_notes));
}
