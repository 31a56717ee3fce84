//! The one list of the commands that the crate uses, and which of them a user may not run.

use redis::Value;

use super::query::query;
use crate::redis::{Link, Node, StoreError, Traffic, within_limit};
use crate::store::keys::{Digest, Key, Namespace, lock_channel};
use crate::store::token::Token;

/// How a command is tried.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    InScript,
    Alone,
    AloneOnCluster,
    /// With each of the crate's channels.
    Subscriber,
    /// A diagnosis runs it anyway: to connect, for the probe, or to describe the server.
    Already,
}

/// Each command with harmless arguments. `key` and `channel` stand for those of the probe.
const COMMANDS: &[(Way, &str)] = &[
    (Way::InScript, "DEL key"),
    (Way::InScript, "GET key"),
    (Way::InScript, "GETRANGE key 0 0"),
    (Way::InScript, "INCR key"),
    (Way::InScript, "MGET key"),
    (Way::InScript, "PEXPIRE key 1000"),
    (Way::InScript, "PTTL key"),
    (Way::InScript, "PUBLISH channel probe"),
    (Way::InScript, "PUBSUB NUMSUB"),
    (Way::InScript, "RENAME key key"),
    (Way::InScript, "SET key 1 PX 1000"),
    (Way::InScript, "SETRANGE key 0 1"),
    (Way::InScript, "TIME"),
    (Way::InScript, "TOUCH key"),
    (Way::InScript, "UNLINK key"),
    (Way::InScript, "ZADD key 0 a"),
    (Way::InScript, "ZCARD key"),
    (Way::InScript, "ZMSCORE key a"),
    (Way::InScript, "ZRANGEBYSCORE key 0 0"),
    (Way::InScript, "ZREM key a"),
    (Way::InScript, "ZREMRANGEBYSCORE key 0 0"),
    (Way::InScript, "ZREVRANGE key 0 0"),
    (Way::InScript, "ZSCORE key a"),
    (Way::Alone, "PING"),
    (Way::Alone, "PUBSUB CHANNELS none"),
    (Way::Alone, "SCAN 0"),
    (Way::AloneOnCluster, "ASKING"),
    (Way::Subscriber, "SUBSCRIBE"),
    (Way::Subscriber, "UNSUBSCRIBE"),
    (Way::Already, "AUTH"),
    (Way::Already, "CLUSTER SLOTS"),
    (Way::Already, "EVAL"),
    (Way::Already, "EVALSHA"),
    (Way::Already, "INFO"),
    (Way::Already, "SELECT"),
    (Way::Already, "SENTINEL GET-MASTER-ADDR-BY-NAME"),
];

fn commands(way: Way) -> impl Iterator<Item = &'static str> {
    COMMANDS.iter().filter(move |(tried, _)| *tried == way).map(|(_, command)| *command)
}

fn name_of(command: &str) -> &str {
    command.split(' ').next().unwrap_or(command)
}

/// Returns the commands, keys and channels that `node` refuses.
pub(super) async fn missing(
    link: &Link,
    node: &Node,
    namespace: &Namespace,
) -> Result<Vec<String>, StoreError> {
    let sample = Key::plain(namespace.clone(), Digest::of(Token::new().to_string()));
    let mut script = redis::cmd("EVAL");
    script.arg(include_str!("../scripts/rights.lua")).arg(1).arg(node.probe_key());
    // Nobody listens on the sample's channel, so publishing there disturbs nobody.
    script.arg(sample.lease()).arg(commands(Way::InScript).collect::<Vec<_>>());
    let mut missing: Vec<String> = query(link, node, &script).await?;

    let record = redis::pipe().cmd("PTTL").arg(sample.epoch()).clone();
    if link.send(&sample.epoch(), Traffic::Values, &record).await.is_err() {
        missing.push(format!("the keys stampede:1:{}:*", namespace.as_str()));
    }
    let on_cluster = commands(Way::AloneOnCluster).filter(|_| link.is_cluster());
    for command in commands(Way::Alone).chain(on_cluster) {
        let mut words = redis::Cmd::new();
        words.arg(command.split(' ').collect::<Vec<_>>());
        if query::<Value>(link, node, &words).await.is_err() {
            missing.push(name_of(command).to_owned());
        }
    }
    missing.extend(missing_channels(node, &sample).await);
    Ok(missing)
}

async fn missing_channels(node: &Node, sample: &Key) -> Vec<String> {
    let namespace = &sample.namespace;
    let channels = [
        ("invalidations", namespace.channel()),
        ("announcements", namespace.announcements()),
        ("heartbeats", namespace.presence_channel()),
        ("releases", namespace.releases()),
        ("shortages of slots", namespace.shortages()),
        ("a lease", sample.lease()),
        ("a lock", lock_channel(&sample.lease())),
    ];
    let Ok(mut subscriber) = node.subscribe_apart().await else {
        return vec!["a connection for messages".to_owned()];
    };
    let mut missing = Vec::new();
    for (purpose, channel) in channels {
        if within_limit(subscriber.subscribe(&channel)).await.is_err() {
            missing.push(format!("SUBSCRIBE to the channel of {purpose}"));
        } else if within_limit(subscriber.unsubscribe(&channel)).await.is_err() {
            missing.push("UNSUBSCRIBE".to_owned());
        }
    }
    missing
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::path::Path;

    use super::{COMMANDS, name_of};

    /// What stands in front of a command's name, in Lua and in Rust.
    const CALLS: [&str; 3] = ["('", "cmd(\"", "traffic, \""];

    /// The `redis` crate sends these for the method of that name.
    const METHODS: [(&str, &str); 3] =
        [(".set_db(", "SELECT"), (".subscribe(", "SUBSCRIBE"), (".unsubscribe(", "UNSUBSCRIBE")];

    fn add_commands(path: &Path, used: &mut BTreeSet<String>) {
        if path.is_dir() {
            for entry in path.read_dir().unwrap() {
                add_commands(&entry.unwrap().path(), used);
            }
            return;
        }
        if path.ends_with("rights.rs") {
            return;
        }
        let source = std::fs::read_to_string(path).unwrap();
        for call in CALLS {
            for rest in source.split(call).skip(1) {
                let word = rest.split(['\'', '"']).next().unwrap();
                if word.len() > 2 && word.bytes().all(|letter| letter.is_ascii_uppercase()) {
                    used.insert(word.to_owned());
                }
            }
        }
        for (method, command) in METHODS {
            if source.contains(method) {
                used.insert(command.to_owned());
            }
        }
    }

    #[test]
    fn the_list_has_exactly_the_commands_of_the_scripts_and_the_client() {
        let mut used = BTreeSet::new();
        for folder in ["src/store/redis", "src/redis"] {
            add_commands(&Path::new(env!("CARGO_MANIFEST_DIR")).join(folder), &mut used);
        }
        let listed = COMMANDS.iter().map(|(_, command)| name_of(command).to_owned()).collect();
        assert_eq!(used, listed);
    }
}
