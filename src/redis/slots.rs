//! Hash slots, and what a cluster's replies say about who serves them.

use std::ops::RangeInclusive;

use redis::{ErrorKind, RedisResult, ServerError, Value};

use super::address::Endpoint;

pub(crate) const SLOTS: u16 = 16384;

/// A range of slots as `CLUSTER SLOTS` gives it.
pub(super) struct Shard {
    pub slots: RangeInclusive<u16>,
    pub primary: Endpoint,
    pub replicas: Vec<Endpoint>,
}

pub(crate) fn slot_of(key: &str) -> u16 {
    let hashed = hash_tag(key).unwrap_or(key);
    crc16::State::<crc16::XMODEM>::calculate(hashed.as_bytes()) % SLOTS
}

fn hash_tag(key: &str) -> Option<&str> {
    let (_, rest) = key.split_once('{')?;
    let (tag, _) = rest.split_once('}')?;
    if tag.is_empty() { None } else { Some(tag) }
}

/// Whether the reply says that the key's slot has no primary. The node that says so is sound.
pub(super) fn is_unserved(code: &str, details: Option<&str>) -> bool {
    code == "CLUSTERDOWN" && details.is_some_and(|details| details.contains("slot not served"))
}

/// Whether the reply says that the key is not this node's to serve.
pub(super) fn is_elsewhere(reply: &Value) -> bool {
    let Value::ServerError(error) = reply else { return false };
    matches!(error.code(), "MOVED" | "ASK") || is_unserved(error.code(), error.details())
}

/// The node that a MOVED or an ASK names. `asked` is the address of the node that replied.
pub(super) fn redirect_target(error: &ServerError, asked: &str) -> Option<Endpoint> {
    let (_slot, address) = error.details()?.split_once(' ')?;
    let (host, port) = address.rsplit_once(':')?;
    Some(endpoint(host, port.parse().ok()?, asked))
}

/// Reads the reply to `CLUSTER SLOTS`.
pub(super) fn shards(mut replies: Vec<Value>, asked: &str) -> RedisResult<Vec<Shard>> {
    let reply = replies.pop().unwrap_or(Value::Nil).extract_error()?;
    let listed = reply.as_sequence().unwrap_or_default();
    let shards: Vec<_> = listed.iter().filter_map(|value| shard(value, asked)).collect();
    if shards.is_empty() {
        return Err((ErrorKind::InvalidClientConfig, "the cluster has no slots").into());
    }
    Ok(shards)
}

fn shard(value: &Value, asked: &str) -> Option<Shard> {
    let [Value::Int(first), Value::Int(last), primary, replicas @ ..] = value.as_sequence()? else {
        return None;
    };
    Some(Shard {
        slots: (*first).try_into().ok()?..=(*last).try_into().ok()?,
        primary: node(primary, asked)?,
        replicas: replicas.iter().filter_map(|replica| node(replica, asked)).collect(),
    })
}

fn node(value: &Value, asked: &str) -> Option<Endpoint> {
    let [host, Value::Int(port), ..] = value.as_sequence()? else { return None };
    let host = match host {
        Value::BulkString(host) => str::from_utf8(host).ok()?,
        Value::Nil => "",
        _ => return None,
    };
    Some(endpoint(host, (*port).try_into().ok()?, asked))
}

/// A node that does not know its own address names no host, and means the one that was asked.
fn endpoint(host: &str, port: u16, asked: &str) -> Endpoint {
    let asked_host = asked.rsplit_once(':').map_or(asked, |(host, _)| host);
    let host = if matches!(host, "" | "?") { asked_host } else { host };
    Endpoint::Tcp(host.to_owned(), port)
}
