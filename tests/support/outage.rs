//! The ways in which Redis fails. They need the ACL user that [`Outage::redis`] sets up.

use super::{Redis, free_port};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outage {
    Killed,
    Frozen,
    Full,
    ReadOnly,
    PasswordRefused,
}

impl Outage {
    pub const ALL: [Self; 5] =
        [Self::Killed, Self::Frozen, Self::Full, Self::ReadOnly, Self::PasswordRefused];

    pub const PASSWORD: &str = "hunter2";

    /// Gives a server and its URL.
    pub async fn redis() -> (Redis, String) {
        let user = format!("user app on >{} ~* &* +@all", Self::PASSWORD);
        let redis = Redis::configured(&user, &[]).await;
        let url = format!("redis://app:{}@127.0.0.1:{}", Self::PASSWORD, redis.port);
        (redis, url)
    }

    pub fn begin(self, redis: &mut Redis) {
        match self {
            Self::Killed => redis.process.kill(),
            Self::Frozen => redis.process.freeze(),
            Self::Full => redis.run("CONFIG SET maxmemory 1"),
            Self::ReadOnly => redis.run(&format!("REPLICAOF 127.0.0.1 {}", free_port())),
            Self::PasswordRefused => {
                redis.run("ACL SETUSER app resetpass >another");
                redis.run("CLIENT KILL USER app");
            }
        }
    }

    pub async fn end(self, redis: &mut Redis) {
        match self {
            Self::Killed => redis.restart().await,
            Self::Frozen => redis.process.thaw(),
            Self::Full => redis.run("CONFIG SET maxmemory 0"),
            Self::ReadOnly => redis.run("REPLICAOF NO ONE"),
            Self::PasswordRefused => redis.run(&format!("ACL SETUSER app >{}", Self::PASSWORD)),
        }
    }
}
