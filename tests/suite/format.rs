//! Format 1 stays readable. `format-1.txt` holds a sample of each record, and must never change.
//!
//! Each line is a key, its time to live in milliseconds, and the command that made its value, with
//! arguments percent-encoded. Tokens, epochs and times are those of the run that wrote them.

use std::collections::BTreeSet;

use axum::response::IntoResponse;
use bytes::Bytes;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use tower_stampede::{Cache, ComputeError, Computed, Credentials, Error, Lock, Policy};

use crate::support::*;

const SAMPLES: &str = include_str!("format-1.txt");
const CENTURY: std::time::Duration = secs(100 * 365 * 24 * 3600);

fn site(world: &World) -> Site {
    world.site_with(
        |cache| cache.near_size(0).pass_for(HOUR).retry_after(HOUR).lease(HOUR).max_variants(1),
        |cache| Site::layer(cache).credentials(Credentials::Separate),
        |call, request| match request.uri.path() {
            "/private" => [("cache-control", "private")].into_response(),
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

fn capped(world: &World) -> Cache {
    world.cache_with(|cache| cache.lease(CENTURY / 10).max_recomputes(1).wait(BRIEF))
}

/// Writes one of each record, and gives them as lines.
async fn write_samples() -> String {
    let world = World::new(true, Default::default()).await;
    let site = site(&world);
    let redis = world.redis.as_ref().unwrap();
    let cache = &site.caches[0];
    page(&site, "text/html").await;
    site.get("/private").await;
    cache.set("serde", LASTING, (7, "seven")).await.unwrap();
    cache.set("raw", LASTING, Bytes::from_static(b"\0\xff")).await.unwrap();
    cache.set("marked", LASTING, 1).await.unwrap();
    cache.mark_stale("marked").await.unwrap();
    count_tagged(cache, "outdated", &["old"], &Gate::default()).await;
    cache.invalidate_tag("old").await.unwrap();
    cache.set("failing", Policy::fresh_for(BRIEF).stale_if_error(HOUR), 1).await.unwrap();
    outlast(BRIEF).await;
    cache.get_or_compute("failing", LASTING, async || Err::<u8, _>(())).await.unwrap();
    let gate = Gate::closed();
    let _holder = count(&capped(&world), "held", &gate);
    gate.reached(1).await;
    let _guard = Lock::new(&world.store(), "room").lease(HOUR).acquire().await.unwrap();

    const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%');
    let line = |key: String| {
        let (command, words): (_, Vec<Vec<u8>>) =
            match &*redis.ask::<String>(&format!("TYPE {key}")) {
                "string" => ("SET", vec![redis.ask(&format!("GET {key}"))]),
                _ => (
                    "ZADD",
                    redis
                        .ask::<Vec<Vec<u8>>>(&format!("ZRANGE {key} 0 -1 WITHSCORES"))
                        .into_iter()
                        .rev()
                        .collect(),
                ),
            };
        let words: Vec<_> =
            words.iter().map(|word| percent_encode(word, ESCAPED).to_string()).collect();
        format!(
            "{key} {} {command} {}\n",
            redis.ask::<u64>(&format!("PTTL {key}")),
            words.join(" ")
        )
    };
    // These records are newer than the samples, and no release needs them to be there.
    let is_newer = |key: &String| key.ends_with(":invalidations") || key.ends_with(":generation");
    let keys = redis.keys("*").into_iter().filter(|key| !is_newer(key));
    BTreeSet::from_iter(keys).into_iter().map(line).collect()
}

#[tokio::test]
async fn todays_records_have_the_names_and_types_of_the_samples() {
    let shapes = |lines: &str| -> Vec<String> {
        let shape = |line: &str| line.split(' ').step_by(2).take(2).collect::<Vec<_>>().join(" ");
        lines.lines().map(shape).collect()
    };
    let written = write_samples().await;
    assert_eq!(shapes(&written), shapes(SAMPLES), "today's records are:\n{written}");
}

#[tokio::test]
async fn every_sample_still_means_what_it_did() {
    let world = World::new(true, Default::default()).await;
    let site = site(&world);
    let redis = world.redis.as_ref().unwrap();
    for line in SAMPLES.lines() {
        let [key, ttl, command, words @ ..] = &line.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        let words: Vec<Vec<u8>> =
            words.iter().map(|word| percent_decode_str(word).collect()).collect();
        redis::cmd(command).arg(key).arg(words).exec(&mut redis.connection().unwrap()).unwrap();
        redis.run(&format!("PEXPIRE {key} {ttl}"));
        if key.contains(":variants:") || key.ends_with(":deadlines") {
            // Their scores are times of day, which have passed since.
            let members: Vec<String> = redis.ask(&format!("ZRANGE {key} 0 -1"));
            members.iter().for_each(|member| {
                redis.run(&format!("ZINCRBY {key} {} {member}", CENTURY.as_millis()))
            });
        }
    }

    let cache = &site.caches[0];
    let hit = page(&site, "text/html").await;
    assert_eq!((hit.text(), hit.header("vary"), hit.outcome()), ("1", "accept", "hit"));
    assert_eq!(site.get("/private").await.outcome(), "fwd=bypass; detail=unshareable");
    assert_eq!(cache.get("serde").await, Some((7, "seven".to_owned())));
    assert_eq!(cache.get("raw").await, Some(Bytes::from_static(b"\0\xff")));
    assert_eq!((cache.get("marked").await, cache.stats().stale), (Some(1), 1));
    assert_eq!(cache.get("outdated").await, None::<u8>);
    assert_eq!(count(cache, "failing", &Gate::closed()).await, 1);

    let impatient = world.cache_with(|cache| cache.wait(BRIEF));
    for (cache, key) in [(impatient, "held"), (capped(&world), "needs a slot")] {
        let result =
            cache.get_or_compute_with(key, async || Ok::<_, ()>(Computed::unshared(1))).await;
        assert_eq!(result, Err(ComputeError::Cache(Error::Refused)), "{key}");
    }
    assert!(Lock::new(&world.store(), "room").try_acquire().await.unwrap().is_none());
    cache.invalidate_tag("row").await.unwrap();
    // The hit has marked the listed variant as in use, and such a one makes no room.
    let list = &redis.keys("*:variants:*")[0];
    let listed: Vec<String> = redis.ask(&format!("ZRANGE {list} 0 0"));
    redis.run(&format!("ZADD {list} {} {}", CENTURY.as_millis(), listed[0]));
    let entries = redis.keys("*:entry:*").len();
    assert_eq!(page(&site, "one/too-many").await.outcome(), "fwd=miss; stored");
    assert_eq!(redis.keys("*:entry:*").len(), entries, "the listed variant makes room");
    assert_ne!(page(&site, "text/html").await.outcome(), "hit");
}

#[tokio::test]
async fn invalidation_messages_keep_their_form() {
    use sha2::Digest;

    let redis = Redis::start().await;
    let cache = Cache::new(&redis.store(), "test").unwrap();
    let mut connection = redis.connection().unwrap();
    let mut messages = connection.as_pubsub();
    messages.subscribe("stampede:1:test:invalidated").unwrap();
    cache
        .invalidate("a")
        .await
        .and(cache.mark_stale("a").await)
        .and(cache.invalidate_tag("a").await)
        .unwrap();
    for (kind, name) in [(b"r", &b"k\x01\0\0\0\0a"[..]), (b"s", b"k\x01\0\0\0\0a"), (b"t", b"a")] {
        let expected = [kind, &sha2::Sha256::digest(name)[..20]].concat();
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
        r"msgpack\x00\x00\x00\x00\x00\x00\x00\x1e",
        r"\x91\x07",
        r"\xc1SHP\xbf\xc4\xfcf\x02\xc336\x9c\xb4\x1d\xbd\xa6\x1d\xd4\xfa\x00\x00\x00\x00\x00\x00\x00\x00",
    );
    assert_eq!(stored, [tokens, plain]);
}
