//! Reads the primaries' run ids, and holds them against the namespace's record.

use std::time::Duration;

use futures_util::future::join_all;
use redis::Value::{self, Array, BulkString as Text, Int};

use super::script::{Eval, script};
use crate::redis::{Link, StoreError, Traffic};
use crate::store::keys::Namespace;
use crate::store::reply::{Failover, Runs};

pub(super) async fn runs(
    link: &Link,
    namespace: &Namespace,
    known: &[String],
    keep: Duration,
) -> Result<Runs, StoreError> {
    let mut eval =
        Eval::new(script!("run_id", "runs"), namespace.runs()).time(keep).text(known.join(" "));
    if link.is_cluster() {
        eval = eval.text(cluster_run_ids(link).await?.join(" "));
    }
    let Array(reply) = eval.run(link, Traffic::Control).await?.value else {
        return Err(StoreError::odd_reply());
    };
    parse(&reply).ok_or_else(StoreError::odd_reply)
}

/// Leaves out a primary that is down. Its successor gives this process a new connection, and so
/// another check.
async fn cluster_run_ids(link: &Link) -> Result<Vec<String>, StoreError> {
    let nodes = link.primaries().await?;
    let ask = nodes.iter().map(async |node| {
        let eval = Eval::new(script!("run_id", "own_run_id"), node.probe_key());
        match eval.run(link, Traffic::Control).await.ok()?.value {
            Text(id) => String::from_utf8(id).ok(),
            _ => None,
        }
    });
    Ok(join_all(ask).await.into_iter().flatten().collect())
}

fn parse(reply: &[Value]) -> Option<Runs> {
    let [Text(ids), Int(left), Int(now), times @ ..] = reply else {
        return reply.is_empty().then(Runs::default);
    };
    let failover = |time: &Value| {
        let Int(time) = time else { return None };
        let age = Duration::from_micros(now.saturating_sub(*time).try_into().unwrap_or(0));
        Some(Failover { id: time.unsigned_abs(), age })
    };
    Some(Runs {
        ids: str::from_utf8(ids).ok()?.split(' ').map(str::to_owned).collect(),
        failovers: times.iter().map(failover).collect::<Option<_>>()?,
        left: Duration::from_millis((*left).try_into().unwrap_or(0)),
    })
}
