//! The calls that name many records at once. A single server takes them in one command, and a
//! cluster in one for each hash slot.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::try_join_all;
use redis::Value;

use super::client::{Lane, Link};
use super::script::{Eval, script};
use crate::policy::millis;
use crate::store::{Digest, InUse, Key, Namespace, StoreError};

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
        let replies = link.send(&keys[0], Lane::Values, redis::pipe().cmd("MGET").arg(keys)).await;
        link.value(replies?.values.pop())?
    } else {
        let eval = Eval::new(script!("epochs"), keys[0].clone()).keys(keys[1..].iter().cloned());
        eval.time(keep).run(link, Lane::Values).await?.value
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
    let is_one_server = link.is_known_one_server();
    let per_call = if is_one_server { MAX_KEYS } else { 1 };
    let calls = all.chunks(per_call).map(async |entries| {
        let promoted = || entries.iter().filter(|entry| entry.promote_for.is_some());
        let mut keys: Vec<_> = promoted().map(|entry| entry.key.variants()).collect();
        keys.extend(entries.iter().flat_map(|entry| [entry.key.entry(), entry.key.epoch()]));
        if is_one_server {
            let namespace = &entries[0].key.namespace;
            keys.extend([namespace.tags(), namespace.generation()]);
        }
        let mut eval = Eval::new(script!("touch"), keys.remove(0)).keys(keys);
        for entry in promoted() {
            eval = eval.text(entry.key.variant).text(entry.promote_for.map_or(0, millis));
        }
        Ok::<_, StoreError>(eval.run(link, Lane::Values).await?.value == Value::Int(1))
    });
    Ok(try_join_all(calls).await?.into_iter().all(|is_allowed| is_allowed))
}
