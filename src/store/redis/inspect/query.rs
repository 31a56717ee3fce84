//! Runs an operator's command, within a time limit.

use redis::{FromRedisValue, RedisResult};

use crate::redis::{Link, Node, StoreError, within_limit};

pub(super) async fn answer<T>(
    link: &Link,
    work: impl Future<Output = RedisResult<T>>,
) -> Result<T, StoreError> {
    within_limit(work).await.map_err(|error| link.refusal(&error))
}

/// Runs a command that a server may lack. A proxy such as twemproxy closes the connection at such a
/// command, which must not hit the connections that requests use.
pub(super) async fn query<T: FromRedisValue>(
    link: &Link,
    node: &Node,
    command: &redis::Cmd,
) -> Result<T, StoreError> {
    answer(link, node.connect_apart().await?.query(command)).await
}
