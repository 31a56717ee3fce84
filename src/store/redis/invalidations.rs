//! Makes invalidations in Redis, counts them, and reads those counts.
//!
//! A single server does all that in one script, with one counter. A script on a cluster can reach
//! only one hash slot, so there a second script counts. It picks, from a fixed set of counters, one
//! on the shard that took the invalidation. A shard that loses writes then loses their count too.
//! The set does not depend on the shards, so processes need not agree on where the slots are.

use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use futures_util::future::try_join_all;
use redis::Value::{self, Array, Int};

use super::script::{Eval, script};
use super::transfer;
use crate::redis::{Link, SLOTS, StoreError, Traffic, slot_of};
use crate::store::backend::{MAX_TAG_STAMPS, REPLAY_MEMORY, WRITE_MEMORY};
use crate::store::generation::{CLEARED_TTL, Generation};
use crate::store::invalidation::{Count, Heartbeat, Invalidation, Outgoing};
use crate::store::keys::{Key, Namespace};

const CLUSTER_COUNTERS: u16 = 16;

/// For each sixteenth of a cluster's hash slots, a hash tag that falls into it.
static COUNTER_TAGS: LazyLock<Vec<u32>> = LazyLock::new(|| {
    let part_of = |tag: &u32| slot_of(&tag.to_string()) / (SLOTS / CLUSTER_COUNTERS);
    (0..CLUSTER_COUNTERS).filter_map(|part| (0..).find(|tag| part_of(tag) == part)).collect()
});

fn cluster_counters(namespace: &Namespace) -> Vec<String> {
    COUNTER_TAGS.iter().map(|tag| format!("{}:{{{tag}}}", namespace.counter())).collect()
}

/// Returns the count after the last of them, if the store has made them all. On a cluster they must
/// all write to the same record.
pub(super) async fn invalidate(
    link: &Link,
    namespace: &Namespace,
    all: &[Outgoing],
) -> Result<Option<Count>, StoreError> {
    let Some(first) = all.first() else { return Ok(None) };
    let record = first.what.record(namespace);
    let is_one_server = link.is_one_server().await?;
    let script = script!("writes", "invalidate");
    let mut eval = if is_one_server {
        Eval::new(script, namespace.replays()).keys([namespace.counter(), namespace.writes()])
    } else {
        Eval::new(script, namespace.replays_beside(&record))
    };
    eval = eval
        .text(u8::from(is_one_server))
        .bytes(namespace.channel())
        .bytes(namespace.announcements())
        .text(MAX_TAG_STAMPS)
        .bytes(Generation::cleared().0)
        .time(CLEARED_TTL)
        .time(REPLAY_MEMORY)
        .time(WRITE_MEMORY);
    for Outgoing { what, lost_as } in all {
        let old_count = lost_as.map(|count| count.0.to_string()).unwrap_or_default();
        eval = eval
            .keys(records(namespace, *what))
            .bytes([&what.message()[..], old_count.as_bytes()].concat());
    }
    let made = Made::of(eval.run(link, Traffic::Control).await?.value)?;
    if made.invalidations > 0 && link.is_cluster() {
        return count_on_cluster(link, namespace, all.iter().map(|item| item.what).collect()).await;
    }
    Ok(made.count.filter(|_| made.invalidations == all.len()))
}

/// The keys that `invalidate.lua` expects for one invalidation.
fn records(namespace: &Namespace, what: Invalidation) -> Vec<String> {
    match what {
        Invalidation::Resource(resource) | Invalidation::MarkStale(resource) => {
            let key = Key::plain(namespace.clone(), resource);
            vec![key.epoch(), key.entry()]
        }
        Invalidation::Removed(_) => Vec::new(),
        Invalidation::Tag(_) | Invalidation::MarkTagStale(_) | Invalidation::Clear => {
            vec![what.record(namespace)]
        }
    }
}

/// The reply of a script that announces invalidations.
struct Made {
    invalidations: usize,
    count: Option<Count>,
}

impl Made {
    fn of(reply: Value) -> Result<Self, StoreError> {
        match numbers(reply)?[..] {
            [made, count] => {
                Ok(Self { invalidations: made as usize, count: Count::checked(count) })
            }
            _ => Err(StoreError::odd_reply()),
        }
    }
}

fn numbers(reply: Value) -> Result<Vec<u64>, StoreError> {
    let Array(values) = reply else { return Err(StoreError::odd_reply()) };
    let number = |value| match value {
        Int(number) => u64::try_from(number).map_err(|_| StoreError::odd_reply()),
        _ => Err(StoreError::odd_reply()),
    };
    values.into_iter().map(number).collect()
}

/// Counts and announces invalidations that one shard has just made.
pub(super) async fn count_on_cluster(
    link: &Link,
    namespace: &Namespace,
    all: Vec<Invalidation>,
) -> Result<Option<Count>, StoreError> {
    let Some(first) = all.first() else { return Ok(None) };
    let record = first.record(namespace);
    let mut counters = cluster_counters(namespace);
    // The search starts at the record's own part of the slots, and usually ends there.
    counters.rotate_left(usize::from(slot_of(&record) / (SLOTS / CLUSTER_COUNTERS)));
    let shard = link.primary_of(&record).await?;
    let mut chosen = &counters[0];
    for counter in &counters {
        if link.primary_of(counter).await.is_ok_and(|owner| Arc::ptr_eq(&owner, &shard)) {
            chosen = counter;
            break;
        }
    }
    let mut eval = Eval::new(script!("count"), chosen.clone()).bytes(namespace.announcements());
    for what in all {
        eval = eval.bytes(what.message());
    }
    Ok(Made::of(eval.run(link, Traffic::Control).await?.value)?.count)
}

/// Returns the value of each counter.
pub(super) async fn heartbeat(link: &Link, call: &Heartbeat) -> Result<Vec<Count>, StoreError> {
    let namespace = &call.namespace;
    if link.is_cluster() {
        let counters = cluster_counters(namespace).into_iter().zip(0..);
        let counts = counters.map(|(counter, index)| cluster_count(link, call, counter, index));
        return try_join_all(counts).await;
    }
    if !link.is_one_server().await? {
        // A caller still has to learn whether the store answers.
        transfer::get(link, &namespace.counter()).await?;
        return Ok(Vec::new());
    }
    let first = Count::first(call.new_counter);
    Ok(vec![keep_counter(link, call, namespace.counter(), first).await?])
}

/// Returns the counter's value. A counter that does not exist starts at `first`.
async fn keep_counter(
    link: &Link,
    call: &Heartbeat,
    counter: String,
    first: Count,
) -> Result<Count, StoreError> {
    let eval = Eval::new(script!("heartbeat"), counter)
        .text(first.0)
        .time(call.keep)
        .text(u8::from(call.extend));
    let Int(count) = eval.run(link, Traffic::Control).await?.value else {
        return Err(StoreError::odd_reply());
    };
    u64::try_from(count).ok().and_then(Count::checked).ok_or_else(StoreError::odd_reply)
}

/// A plain read will do unless the counter has to be started or extended.
async fn cluster_count(
    link: &Link,
    call: &Heartbeat,
    counter: String,
    index: u64,
) -> Result<Count, StoreError> {
    if !call.extend
        && let Some(count) = parse_count(&transfer::get(link, &counter).await?)
    {
        return Ok(count);
    }
    // The index keeps the ids of a namespace's counters apart.
    let counters = u64::from(CLUSTER_COUNTERS);
    let id = call.new_counter.max(counters) / counters * counters + index;
    keep_counter(link, call, counter, Count::first(id)).await
}

fn parse_count(text: &Bytes) -> Option<Count> {
    Count::checked(str::from_utf8(text).ok()?.parse().ok()?)
}
