//! Real servers, processes and clients for the tests and the benchmarks.

// Each binary uses a part of this.
#![allow(dead_code, unused_imports)]

mod browser;
mod chain;
mod client;
mod exercise;
mod fleet;
mod gate;
mod load;
mod log;
mod outage;
mod process;
mod redis_server;
mod relay;
mod site;
mod topology;
mod values;
mod wire;

use std::time::Duration;

pub use self::browser::{analytics_cookies, chrome_headers};
pub use self::chain::{Chain, Row, Via, shown_by};
pub use self::client::{Ask, Client, Herd, Reply, Server};
pub use self::exercise::exercise;
pub use self::fleet::{Fleet, Proxy, Upstream};
pub use self::gate::Gate;
pub use self::load::{Database, Load};
pub use self::log::Log;
pub use self::outage::Outage;
pub use self::process::{Process, example, free_port, resident_bytes};
pub use self::redis_server::Redis;
pub use self::relay::Relay;
pub use self::site::{Site, User, World, defaults, header_of, numbered, sign_in};
pub use self::topology::{Cluster, Sentinels};
pub use self::values::{LASTING, count, count_tagged, until_listening, until_waiting};
pub use self::wire::Wire;

/// How long a test waits for what must happen, before it fails.
pub const PATIENCE: Duration = secs(25);

/// Longer than any test.
pub const HOUR: Duration = secs(3600);

/// A lifetime for a test to outlast.
pub const BRIEF: Duration = ms(30);

pub const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Lets a lifetime or a lease run out. Never a way to wait for an event.
pub async fn outlast(time: Duration) {
    tokio::time::sleep(time + ms(5)).await;
}

pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let waiting = async {
        while !holds().await {
            tokio::time::sleep(ms(5)).await;
        }
    };
    let timed_out = tokio::time::timeout(PATIENCE, waiting).await.is_err();
    assert!(!timed_out, "gave up waiting until {what}");
}

pub async fn soon<T>(work: impl IntoFuture<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, work).await.expect("gave up waiting")
}
