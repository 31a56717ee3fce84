//! The calls for operators, which no request needs.

mod query;
mod rights;

use std::collections::BTreeSet;

use bytes::Bytes;
use redis::InfoDict;
use tokio::time::Instant;

use self::query::{answer, query};
use super::transfer;
use crate::redis::{Link, StoreError, Traffic};
use crate::store::diagnosis::Diagnosis;
use crate::store::keys::{Digest, Key, Namespace};

/// No record lists all of a resource's entries, so this scans the keys.
pub(super) async fn variants(link: &Link, key: &Key) -> Result<Vec<Digest>, StoreError> {
    let node = link.primary_of(&key.epoch()).await?;
    let connection = node.connect_apart().await?;
    let pattern = key.prefix() + "*";
    let mut cursor = 0;
    let mut found = Vec::new();
    loop {
        let mut scan = redis::cmd("SCAN");
        scan.arg(cursor).arg("MATCH").arg(&pattern).arg("COUNT").arg(1000);
        let (next, names): (u64, Vec<String>) =
            answer(link, connection.query(&scan)).await.map_err(|error| {
                StoreError::new(error.kind, format!("SCAN failed: {}", error.cause))
            })?;
        found.extend(names.iter().filter_map(|name| key.variant_of(name)));
        if next == 0 {
            return Ok(found);
        }
        cursor = next;
    }
}

/// Returns the epoch of the key's lease, and the name of the process that holds it.
pub(super) async fn holder(link: &Link, key: &Key) -> Result<Option<(Bytes, String)>, StoreError> {
    let lease = transfer::get(link, &key.lease()).await?;
    let Some((token, epoch)) = str::from_utf8(&lease).ok().and_then(|lease| lease.split_once(' '))
    else {
        return Ok(None);
    };
    let name = match process_name(link, &key.namespace, token).await? {
        Some(name) => name,
        None => format!("an unknown process, with token {token}"),
    };
    Ok(Some((epoch.to_owned().into(), name)))
}

/// The token ends in the id of its process, and that process listens on a channel that names it.
async fn process_name(
    link: &Link,
    namespace: &Namespace,
    token: &str,
) -> Result<Option<String>, StoreError> {
    let id = token.get(28..).filter(|id| id.bytes().all(|byte| byte.is_ascii_hexdigit()));
    let prefix = namespace.presence_prefix(id.unwrap_or_default());
    let mut command = redis::cmd("PUBSUB");
    command.arg("CHANNELS").arg(format!("{prefix}*"));
    for node in link.primaries().await? {
        let channels: Vec<String> = query(link, &node, &command).await.unwrap_or_default();
        if let Some(channel) = channels.first()
            && let Some(rest) = channel.strip_prefix(&prefix)
            && let Some((_cache, name)) = rest.split_once(':')
        {
            return Ok(Some(name.to_owned()));
        }
    }
    Ok(None)
}

pub(super) async fn diagnose(link: &Link, namespace: &Namespace) -> Result<Diagnosis, StoreError> {
    if let Err(error) = link.probe().await {
        return Err(name_refused_commands(link, namespace, &error).await.unwrap_or(error));
    }
    let mut diagnosis = Diagnosis::default();
    let mut policies = BTreeSet::new();
    for node in link.primaries().await? {
        let key = node.probe_key();
        let began = Instant::now();
        node.send(Traffic::Values, redis::pipe().cmd("PTTL").arg(&key)).await?;
        diagnosis.round_trip = diagnosis.round_trip.max(began.elapsed());
        if let Ok(info) = query::<InfoDict>(link, &node, &redis::cmd("INFO")).await {
            let version = |server| {
                Some(format!("{server} {}", info.get::<String>(&format!("{server}_version"))?))
            };
            diagnosis.version = version("valkey").or_else(|| version("redis"));
            policies.extend(info.get::<String>("maxmemory_policy"));
        }
        diagnosis.missing.extend(rights::missing(link, &node, namespace).await?);
    }
    // A cluster's primaries may differ.
    diagnosis.eviction_policy = policies.into_iter().reduce(|all, next| format!("{all}, {next}"));
    diagnosis.missing.sort();
    diagnosis.missing.dedup();
    diagnosis.other_namespaces = other_namespaces(link, namespace).await;
    Ok(diagnosis)
}

/// The probe stops at the first command that its user may not run, and Redis may not say which.
async fn name_refused_commands(
    link: &Link,
    namespace: &Namespace,
    error: &StoreError,
) -> Option<StoreError> {
    if !error.cause.contains("can't run this command") {
        return None;
    }
    for node in link.primaries().await.ok()? {
        let missing = rights::missing(link, &node, namespace).await.ok()?;
        if !missing.is_empty() {
            let cause = format!("the user may not run {}", missing.join(", "));
            return Some(StoreError::new(error.kind, cause));
        }
    }
    None
}

/// Returns `None` as soon as `namespace` has a record, and if the scan fails or gets too long.
///
/// Only the records of resources count, because a purge of a misspelt namespace leaves others.
async fn other_namespaces(link: &Link, namespace: &Namespace) -> Option<Vec<String>> {
    let mut others = BTreeSet::new();
    let mut scans_left = 1000_u32;
    for node in link.primaries().await.ok()? {
        let connection = node.connect_apart().await.ok()?;
        let mut cursor = 0;
        loop {
            scans_left = scans_left.checked_sub(1)?;
            let mut scan = redis::cmd("SCAN");
            scan.arg(cursor).arg("MATCH").arg(Namespace::any_record()).arg("COUNT").arg(1000);
            let (next, names): (u64, Vec<Vec<u8>>) =
                answer(link, connection.query(&scan)).await.ok()?;
            for found in names.iter().filter_map(|name| Namespace::of_record(name)) {
                if found == *namespace {
                    return None;
                }
                others.insert(found.as_str().to_owned());
            }
            if next == 0 {
                break;
            }
            cursor = next;
        }
    }
    Some(others.into_iter().collect())
}
