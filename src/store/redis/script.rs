//! Runs the Lua scripts.

use std::time::Duration;

use bytes::Bytes;
use redis::Value;

use crate::policy::millis;
use crate::redis::{Link, Replies, StoreError, Traffic};

pub(super) struct Script {
    pub source: &'static str,
    pub hash: String,
}

/// The script in the files of these names, after the prelude.
macro_rules! script {
    ($($name:literal),+) => {{
        use $crate::store::redis::script::Script;
        static SCRIPT: std::sync::LazyLock<Script> = std::sync::LazyLock::new(|| {
            let source = concat!(
                include_str!("scripts/prelude.lua"),
                $(include_str!(concat!("scripts/", $name, ".lua"))),+
            );
            Script { source, hash: redis::Script::new(source).get_hash().to_owned() }
        });
        &*SCRIPT
    }};
}
pub(super) use script;

/// One run of a script.
pub(super) struct Eval {
    script: &'static Script,
    keys: Vec<String>,
    args: Vec<Bytes>,
}

/// What a script returned.
pub(super) struct Returned {
    pub value: Value,
    /// The script was sent twice, and may have run twice.
    pub was_resent: bool,
}

impl Eval {
    /// The first key says which node of a cluster runs the script.
    pub(super) fn new(script: &'static Script, first_key: String) -> Self {
        Self { script, keys: vec![first_key], args: Vec::new() }
    }

    /// The first key has yet to be added.
    pub(super) fn without_keys(script: &'static Script) -> Self {
        Self { script, keys: Vec::new(), args: Vec::new() }
    }

    pub(super) fn keys(mut self, keys: impl IntoIterator<Item = String>) -> Self {
        self.keys.extend(keys);
        self
    }

    pub(super) fn bytes(mut self, arg: impl Into<Bytes>) -> Self {
        self.args.push(arg.into());
        self
    }

    pub(super) fn text(self, arg: impl ToString) -> Self {
        self.bytes(arg.to_string())
    }

    pub(super) fn texts(mut self, args: impl IntoIterator<Item = impl ToString>) -> Self {
        for arg in args {
            self = self.text(arg);
        }
        self
    }

    pub(super) fn time(self, arg: Duration) -> Self {
        self.text(millis(arg))
    }

    pub(super) async fn run(&self, link: &Link, traffic: Traffic) -> Result<Returned, StoreError> {
        let mut replies = self.send(link, traffic, "EVALSHA", &self.script.hash).await?;
        let mut was_resent = replies.was_resent;
        if is_unknown_script(&replies.values) {
            replies = Box::pin(self.send(link, traffic, "EVAL", self.script.source)).await?;
            was_resent |= replies.was_resent;
        }
        let value = link.value(replies.values.pop())?;
        Ok(Returned { value, was_resent })
    }

    async fn send(
        &self,
        link: &Link,
        traffic: Traffic,
        name: &str,
        script: &str,
    ) -> Result<Replies, StoreError> {
        let mut command = redis::pipe();
        command.cmd(name).arg(script).arg(self.keys.len()).arg(&self.keys);
        for arg in &self.args {
            command.arg(&arg[..]);
        }
        link.send(&self.keys[0], traffic, &command).await
    }
}

/// A random id that Lua's numbers hold exactly, which they do up to 53 bits.
pub(super) fn new_record_id() -> u64 {
    (uuid::Uuid::new_v4().as_u64_pair().1 & ((1 << 52) - 1)) + 1
}

fn is_unknown_script(replies: &[Value]) -> bool {
    matches!(replies, [Value::ServerError(error)] if error.code() == "NOSCRIPT")
}
