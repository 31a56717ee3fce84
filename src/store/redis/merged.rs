//! The calls that one script can make for many keys. A single call is the case of one key.
//!
//! Only one server can take several, since a cluster keeps each key in a hash slot of its own.

use std::collections::HashSet;

use redis::Value::{self, Array, BulkString as Text, Int};

use super::client::{Lane, Link};
use super::commands::reply;
use super::leases;
use super::script::{Eval, script};
use super::transfer::{self, SMALL};
use crate::store::{Call, Found, ID_LEN, Key, MergedReply, Reply, StoreError, StoreErrorKind};

/// An entry of this size or more is slow through Lua, so it is read by itself.
const LARGEST_READ: usize = 16 << 10;

pub(super) fn is_mergeable(call: &Call) -> bool {
    match call {
        Call::Read { .. } | Call::Acquire(_) | Call::CheckTags { .. } => true,
        Call::Finish(call) => call.writes.iter().all(|write| write.encoded.len() <= SMALL),
        _ => false,
    }
}

/// Runs calls of one kind and one namespace. Returns `None` for each that has to be sent alone.
pub(super) async fn run(link: &Link, calls: &[&Call]) -> Vec<MergedReply> {
    let merged = match link.is_one_server().await {
        Ok(true) if calls.len() > 1 && has_distinct_resources(calls) => send(link, calls).await,
        Ok(_) => return vec![None; calls.len()],
        Err(error) => Err(StoreError { kind: StoreErrorKind::NotSent, ..error }),
    };
    match merged {
        Ok(results) => results,
        // A server that refuses scripts may still answer plain reads.
        Err(error)
            if error.kind == StoreErrorKind::Refused && matches!(calls[0], Call::Read { .. }) =>
        {
            vec![None; calls.len()]
        }
        Err(error) => vec![Some(Err(error)); calls.len()],
    }
}

/// A script reads all records before it writes any, so a call would not see what another has done.
fn has_distinct_resources(calls: &[&Call]) -> bool {
    let mut seen = HashSet::new();
    calls.iter().all(|call| match call {
        Call::Acquire(call) => seen.insert(call.key.resource),
        Call::Finish(call) => seen.insert(call.key.resource),
        _ => true,
    })
}

async fn send(link: &Link, calls: &[&Call]) -> Result<Vec<MergedReply>, StoreError> {
    let mut reads = Vec::new();
    let mut acquires = Vec::new();
    let mut finishes = Vec::new();
    for call in calls {
        match call {
            Call::Read { key, id_only } => {
                reads.push(Read { key, len: if *id_only { ID_LEN } else { LARGEST_READ } });
            }
            Call::Acquire(call) => acquires.push(call),
            Call::Finish(call) => finishes.push(leases::Fill { call, is_uploaded: false }),
            _ => {}
        }
    }
    let returned = match calls[0] {
        Call::Read { .. } => return read(link, &reads).await,
        Call::Acquire(_) => {
            leases::acquire(link, &acquires).await?.run(link, Lane::Control).await?
        }
        Call::Finish(_) => leases::finish(link, &finishes).run(link, Lane::Values).await?,
        _ => check_tags(calls)?.run(link, Lane::Control).await?,
    };
    let values = one_for_each(returned.value, calls.len())?;
    Ok(calls.iter().zip(values).map(|(call, value)| Some(result(call, value))).collect())
}

/// Runs one of these scripts for a single call.
pub(super) async fn run_alone(
    link: &Link,
    lane: Lane,
    eval: Eval,
    call: &Call,
) -> Result<Reply, StoreError> {
    let mut values = one_for_each(eval.run(link, lane).await?.value, 1)?;
    result(call, values.remove(0))
}

fn one_for_each(returned: Value, calls: usize) -> Result<Vec<Value>, StoreError> {
    match returned {
        Array(values) if values.len() == calls => Ok(values),
        _ => Err(StoreError::odd_reply()),
    }
}

fn result(call: &Call, value: Value) -> Result<Reply, StoreError> {
    if let Some([Text(word), Text(cause)]) = value.as_sequence()
        && word == b"error"
    {
        return Err(StoreError::new(StoreErrorKind::Refused, String::from_utf8_lossy(cause)));
    }
    reply(call, value).ok_or_else(StoreError::odd_reply)
}

pub(super) fn check_tags(calls: &[&Call]) -> Result<Eval, StoreError> {
    let Some(Call::CheckTags { namespace, .. }) = calls.first() else {
        return Err(StoreError::odd_reply());
    };
    let mut eval = Eval::new(script!("calls", "check_tags"), namespace.tags());
    for call in calls {
        if let Call::CheckTags { position, tags, keep, .. } = call {
            eval = eval
                .text(position.record)
                .text(position.sequence)
                .time(*keep)
                .text(tags.len())
                .texts(tags);
        }
    }
    Ok(eval)
}

struct Read<'a> {
    key: &'a Key,
    /// The most bytes of the entry to read.
    len: usize,
}

async fn read(link: &Link, reads: &[Read<'_>]) -> Result<Vec<MergedReply>, StoreError> {
    let generation = reads[0].key.namespace.generation();
    let eval = Eval::new(script!("read"), generation)
        .keys(reads.iter().map(|read| read.key.epoch()))
        .keys(reads.iter().map(|read| read.key.entry()))
        .text(LARGEST_READ)
        .texts(reads.iter().map(|read| read.len - 1));
    let mut values = one_for_each(eval.run(link, Lane::Values).await?.value, reads.len() + 1)?;
    let generation = transfer::bytes(link, values.pop())?;
    let found = |value| {
        let Array(parts) = value else { return None };
        let [Text(epoch), Text(stored), Int(left)] = <[Value; 3]>::try_from(parts).ok()? else {
            return None;
        };
        let left = transfer::time_left(left);
        let generation = Some(generation.clone());
        Some(Ok(Reply::Found(Found {
            epoch: epoch.into(),
            stored: stored.into(),
            generation,
            left,
        })))
    };
    Ok(values.into_iter().map(found).collect())
}
