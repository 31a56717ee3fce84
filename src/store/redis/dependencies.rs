//! The calls that name many records at once. A single server takes them in one command, and a
//! cluster in one for each hash slot.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{join_all, try_join_all};
use redis::Value;

use super::script::{Eval, script};
use crate::redis::{Link, StoreError, Traffic};
use crate::store::call::InUse;
use crate::store::keys::{Digest, Key, Namespace};

/// Lua cannot pass many more arguments to one command.
const MAX_KEYS: usize = 5000;

/// Returns the epoch of each resource, and makes it last for `keep`.
pub(super) async fn epochs(
    link: &Link,
    namespace: &Namespace,
    resources: &[Digest],
    keep: Duration,
) -> Result<Vec<Bytes>, StoreError> {
    let key = |resource: &Digest| Key::plain(namespace.clone(), *resource).epoch();
    let keys: Vec<_> = resources.iter().map(key).collect();
    let per_call = if link.is_known_one_server() { MAX_KEYS } else { 1 };
    let calls = keys.chunks(per_call).map(|keys| epochs_of_one_call(link, keys, keep));
    Ok(try_join_all(calls).await?.concat())
}

async fn epochs_of_one_call(
    link: &Link,
    keys: &[String],
    keep: Duration,
) -> Result<Vec<Bytes>, StoreError> {
    let reply = if keep.is_zero() {
        let replies =
            link.send(&keys[0], Traffic::Values, redis::pipe().cmd("MGET").arg(keys)).await;
        link.value(replies?.values.pop())?
    } else {
        let eval = Eval::new(script!("epochs"), keys[0].clone()).keys(keys[1..].iter().cloned());
        eval.time(keep).run(link, Traffic::Values).await?.value
    };
    let epoch = |value| match value {
        Value::BulkString(epoch) => Bytes::from(epoch),
        _ => Bytes::new(),
    };
    match reply {
        Value::Array(epochs) if epochs.len() == keys.len() => {
            Ok(epochs.into_iter().map(epoch).collect())
        }
        _ => Err(StoreError::odd_reply()),
    }
}

/// Returns `false` if the user may not run TOUCH.
pub(super) async fn touch(link: &Link, all: &[InUse]) -> Result<bool, StoreError> {
    let Some(first) = all.first() else { return Ok(true) };
    // The loss of the first two invalidates entries that are in use, and of the last hides a failover.
    let namespace = &first.key.namespace;
    let shared = [namespace.tags(), namespace.generation(), namespace.runs()];
    let mut scripts = Vec::new();
    if link.is_known_one_server() {
        for entries in all.chunks(MAX_KEYS) {
            scripts.push(touch_entries(entries).keys(shared.clone()));
        }
    } else {
        scripts.extend(all.chunks(1).map(touch_entries));
        // The heartbeats' calls are enough for this, and a variant's first hit stays one call.
        if first.promote_for.is_none() {
            scripts.extend(shared.map(|record| Eval::new(script!("touch"), record)));
        }
    }
    // A shard that is down must not cancel the calls to the others.
    let mut is_allowed = true;
    for returned in join_all(scripts.iter().map(|eval| eval.run(link, Traffic::Values))).await {
        is_allowed &= returned?.value == Value::Int(1);
    }
    Ok(is_allowed)
}

fn touch_entries(entries: &[InUse]) -> Eval {
    let mut eval = Eval::without_keys(script!("touch"));
    for entry in entries {
        if let Some(left) = entry.promote_for {
            eval = eval.keys([entry.key.variants()]).text(entry.key.variant).time(left);
        }
    }
    eval.keys(entries.iter().flat_map(|entry| [entry.key.entry(), entry.key.epoch()]))
}
