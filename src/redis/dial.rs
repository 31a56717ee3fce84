//! Opens one connection to one server.

use std::time::Duration;

use redis::aio::{MultiplexedConnection, PubSub};
use redis::{AsyncConnectionConfig, ErrorKind, RedisConnectionInfo, RedisError, RedisResult};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio_util::task::AbortOnDropHandle;

use super::activity::{Activity, Socket};
use super::address::{Address, Endpoint};
use super::connection::Connection;
use super::login::{Login, LoginSource};
use super::tls::{Tls, TlsOptions};
use crate::error::Error;

/// How long connecting, or any other step in the background, may take.
pub(super) const CONNECT_LIMIT: Duration = Duration::from_secs(5);

pub(crate) async fn within_limit<T>(work: impl Future<Output = RedisResult<T>>) -> RedisResult<T> {
    tokio::time::timeout(CONNECT_LIMIT, work).await.unwrap_or_else(|_| Err(timed_out()))
}

pub(super) fn timed_out() -> RedisError {
    std::io::Error::from(std::io::ErrorKind::TimedOut).into()
}

/// The pause after so many failures in a row. It is jittered, so that a fleet does not reconnect
/// in step.
pub(super) fn back_off(failures: u32) -> Duration {
    let longest = Duration::from_millis((100 << failures.min(4)).min(1000));
    longest.mul_f64(0.5 + fastrand::f64() / 2.0)
}

pub(super) struct Dialer {
    pub address: Address,
    login_source: Option<LoginSource>,
    tls: Option<Tls>,
}

/// A connection for messages.
pub(super) struct Messages {
    pub connection: PubSub,
    pub activity: Activity,
    /// It cannot log in again while it is subscribed, so it is replaced before its password expires.
    pub lifetime: Duration,
}

impl Dialer {
    pub(super) fn new(
        address: Address,
        login_source: Option<LoginSource>,
        tls: TlsOptions,
    ) -> Result<Self, Error> {
        Ok(Self { tls: Tls::of(&address, tls)?, login_source, address })
    }

    pub(super) async fn login(&self) -> RedisResult<Login> {
        let Some(source) = &self.login_source else { return Ok(self.address.login.clone()) };
        source()
            .await
            .map_err(|cause| (ErrorKind::AuthenticationFailed, "`login_with` failed", cause).into())
    }

    /// What the server sends is noted in `activity`, and that it accepts the connection in `progress`.
    pub(super) async fn data(
        &self,
        endpoint: &Endpoint,
        activity: &Activity,
        progress: &Activity,
    ) -> RedisResult<Connection> {
        self.connect(endpoint, &self.login().await?, self.address.database, activity, progress)
            .await
    }

    pub(super) async fn data_messages(&self, endpoint: &Endpoint) -> RedisResult<Messages> {
        self.messages(endpoint, &self.login().await?).await
    }

    pub(super) async fn connect(
        &self,
        endpoint: &Endpoint,
        login: &Login,
        database: u32,
        activity: &Activity,
        progress: &Activity,
    ) -> RedisResult<Connection> {
        let activity = activity.of_one_connection();
        let socket = self.socket(endpoint, &activity, progress).await?;
        let config =
            AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let settings = settings(login).set_db(database.into());
        let (multiplexed, driver) =
            MultiplexedConnection::new_with_config(&settings, socket, config).await?;
        let renewal =
            stay_logged_in(multiplexed.clone(), self.login_source.clone(), login.renew_after());
        let driver = tokio::spawn(async {
            tokio::select! {
                () = driver => {}
                () = renewal => {}
            }
        });
        Ok(Connection::new(multiplexed, activity, AbortOnDropHandle::new(driver)))
    }

    pub(super) async fn messages(
        &self,
        endpoint: &Endpoint,
        login: &Login,
    ) -> RedisResult<Messages> {
        let activity = Activity::new();
        let socket = self.socket(endpoint, &activity, &activity).await?;
        let connection = PubSub::new(&settings(login), socket).await?;
        Ok(Messages { connection, activity, lifetime: login.renew_after() })
    }

    async fn socket(
        &self,
        endpoint: &Endpoint,
        activity: &Activity,
        progress: &Activity,
    ) -> RedisResult<Box<dyn Socket>> {
        let (host, port) = match endpoint {
            Endpoint::Tcp(host, port) => (host.as_str(), *port),
            #[cfg(unix)]
            Endpoint::Unix(path) => {
                let socket = tokio::net::UnixStream::connect(path).await?;
                return Ok(Box::new(activity.watch(socket)));
            }
            #[cfg(not(unix))]
            Endpoint::Unix(_) => {
                return Err(std::io::Error::from(std::io::ErrorKind::Unsupported).into());
            }
        };
        let socket = TcpStream::connect((host, port)).await?;
        progress.note();
        socket.set_nodelay(true)?;
        SockRef::from(&socket)
            .set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(30)))?;
        let socket = activity.watch(socket);
        match &self.tls {
            Some(tls) => Ok(tls.handshake(host, socket).await?),
            None => Ok(Box::new(socket)),
        }
    }
}

/// Logs in again before each password expires. Never ends.
async fn stay_logged_in(
    mut connection: MultiplexedConnection,
    source: Option<LoginSource>,
    mut pause: Duration,
) {
    let Some(source) = source else { return std::future::pending().await };
    let mut failures = 0;
    loop {
        tokio::time::sleep(pause).await;
        let renew = async {
            let login = source().await.map_err(std::io::Error::other)?;
            let mut auth = redis::cmd("AUTH");
            // The server's error is left out of the log, because some servers repeat the password.
            let accepted =
                auth.arg(&login.user).arg(&login.password).exec_async(&mut connection).await;
            accepted.map_err(|_| std::io::Error::other("redis refused the new login"))?;
            Ok(login.renew_after())
        };
        match within_limit(renew).await {
            Ok(renew_after) => {
                pause = renew_after;
                failures = 0;
            }
            Err(cause) => {
                if failures == 0 {
                    tracing::warn!(%cause, "a connection to redis could not log in again");
                }
                pause = back_off(failures);
                failures = failures.saturating_add(1);
            }
        }
    }
}

fn settings(login: &Login) -> RedisConnectionInfo {
    let mut settings = RedisConnectionInfo::default().set_skip_set_lib_name();
    if let Some(user) = &login.user {
        settings = settings.set_username(user).set_password("");
    }
    match &login.password {
        Some(password) => settings.set_password(password),
        None => settings,
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::back_off;

    #[test]
    fn pauses_are_spread_out_and_grow_from_50_ms_to_a_second() {
        for (failures, range) in [(0, 50..=100), (2, 200..=400), (u32::MAX, 500..=1000)] {
            let pauses: BTreeSet<_> = (0..1000).map(|_| back_off(failures).as_millis()).collect();
            assert!(pauses.len() > 25 && pauses.iter().all(|pause| range.contains(pause)));
        }
    }
}
