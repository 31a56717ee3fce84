//! Finds out whether a server has what the scripts need.

use redis::{ErrorKind, Pipeline, RedisError, RedisResult};

use super::address::{Address, Topology};
use super::connection::Connection;
use super::health::{Trouble, first_trouble};
use super::slots::is_elsewhere;

/// What a server must be able to do for the client's user.
pub(crate) struct Probe {
    /// A key that the script may write, as it may any key that starts with it.
    pub key: &'static str,
    /// Lua that takes one key, and fails on a server that lacks something.
    pub script: &'static str,
    /// Keys that no sharding would keep together. The first two are in different hash slots.
    pub scattered_keys: Vec<String>,
}

impl Probe {
    /// The first command is answered with NOSCRIPT, unless the user may not use EVALSHA.
    pub(super) fn commands(&self, key: &str) -> Pipeline {
        let mut commands = redis::pipe();
        commands.cmd("EVALSHA").arg("0".repeat(40)).arg(1).arg(key);
        commands.cmd("EVAL").arg(self.script).arg(1).arg(key);
        commands
    }
}

pub(super) async fn check(connection: &Connection, commands: Pipeline) -> RedisResult<()> {
    first_trouble(&connection.send(&commands).await?).map_or(Ok(()), Err)
}

/// Returns the refusal if the server is usable in spite of it, and fails if it is not.
pub(super) fn refusal(checked: RedisResult<()>) -> RedisResult<Option<RedisError>> {
    match checked {
        Err(error) if matches!(Trouble::of(&error), Trouble::Closed | Trouble::Unusable) => {
            Err(error)
        }
        checked => Ok(checked.err()),
    }
}

/// Whether one script may use any keys. It may not behind a proxy that spreads keys over shards.
///
/// Fails if the URL names no cluster, and the server sends some keys to another node. `moved_key`
/// is one that it has sent away before: a node that has lost few slots may still own all of the probe's.
pub(super) async fn is_one_server(
    connection: &Connection,
    address: &Address,
    probe: &Probe,
    moved_key: Option<String>,
) -> RedisResult<bool> {
    if address.topology == Topology::Cluster {
        return Ok(false);
    }
    let keys = &probe.scattered_keys;
    let mut two_slots = redis::cmd("EVAL");
    two_slots.arg("return 1").arg(2).arg(&keys[..2]);
    match connection.query::<()>(&two_slots).await {
        Ok(()) => return runs_all_scripts_itself(connection, keys).await,
        Err(error) if matches!(error.code(), Some("CROSSSLOT" | "CLUSTERDOWN")) => {}
        Err(_) => return Ok(false),
    }
    let replies = connection.send(&reads(keys.iter().chain(&moved_key))).await?;
    if replies.iter().any(is_elsewhere) {
        return Err(needs_cluster_url());
    }
    Ok(false)
}

/// Commands that change nothing, and show whether the server owns these keys.
pub(super) fn reads<'a>(keys: impl IntoIterator<Item = &'a String>) -> Pipeline {
    let mut reads = redis::pipe();
    for key in keys {
        reads.cmd("PTTL").arg(key);
    }
    reads
}

pub(super) fn needs_cluster_url() -> RedisError {
    let cure =
        "the server is a node of a Redis Cluster, so the URL must start with `redis+cluster://`";
    (ErrorKind::InvalidClientConfig, cure).into()
}

/// twemproxy and Envoy take a script with any keys, and send it to the shard of its first key. The
/// address of a Lua table tells one server from another, and needs no rights and no write.
async fn runs_all_scripts_itself(connection: &Connection, keys: &[String]) -> RedisResult<bool> {
    let mut scripts = redis::pipe();
    for key in keys {
        scripts.cmd("EVAL").arg("return tostring(redis)").arg(1).arg(key);
    }
    let addresses = connection.send(&scripts).await?;
    Ok(addresses.windows(2).all(|pair| pair[0] == pair[1]))
}
