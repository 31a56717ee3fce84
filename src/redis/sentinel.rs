//! Asks the sentinels where the primary is. They can disagree, so no single answer counts for good.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use redis::{ErrorKind, RedisError, RedisResult};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout_at};

use super::activity::Activity;
use super::address::Endpoint;
use super::connection::Connection;
use super::dial::{CONNECT_LIMIT, Dialer, Messages, timed_out, within_limit};
use super::hub::Hub;
use super::login::Login;
use super::subscriber;

/// How long the other sentinels have after the first has answered.
const VOTE_TIME: Duration = Duration::from_millis(80);

/// About how often the sentinels are asked while all is well, in case an announcement was lost.
const RECHECK: Duration = Duration::from_secs(5);

pub(super) struct Sentinels {
    dialer: Arc<Dialer>,
    name: String,
    /// The primary that a sentinel has just announced. The others may not know it yet.
    announced: watch::Sender<Option<Announcement>>,
}

struct Announcement {
    primary: Endpoint,
    at: Instant,
}

/// How many sentinels name this primary.
struct Votes {
    primary: Endpoint,
    count: usize,
}

/// How the sentinels came to name another primary.
pub(super) enum Move {
    /// One of them has announced a failover.
    Announced,
    /// More of them name this one than the present one.
    Voted(Endpoint),
}

/// A connection to a sentinel, and the login that the sentinel took.
struct LoggedIn {
    connection: Connection,
    login: Login,
}

impl Sentinels {
    pub(super) fn new(dialer: &Arc<Dialer>, name: &str) -> Self {
        Self { dialer: dialer.clone(), name: name.to_owned(), announced: watch::Sender::new(None) }
    }

    /// The first attempt gets the address that most sentinels name. Later ones get each in turn.
    pub(super) async fn primary(&self, attempt: u32, activity: &Activity) -> RedisResult<Endpoint> {
        if let Some(announced) = self.announcement() {
            return Ok(announced);
        }
        let mut votes = self.votes(activity).await?;
        Ok(votes.swap_remove(attempt as usize % votes.len()).primary)
    }

    /// Resolves when the sentinels name a primary other than `current`.
    pub(super) async fn next_move(&self, current: &Endpoint) -> Move {
        let mut announcements = self.announced.subscribe();
        loop {
            if self.announcement().is_some_and(|announced| announced != *current) {
                return Move::Announced;
            }
            tokio::select! {
                _ = announcements.changed() => {}
                voted = self.recheck(current) => {
                    if let Some(primary) = voted {
                        return Move::Voted(primary);
                    }
                }
            }
        }
    }

    /// After a pause, returns a primary that has more votes than `current`.
    async fn recheck(&self, current: &Endpoint) -> Option<Endpoint> {
        sleep(RECHECK.mul_f64(0.5 + fastrand::f64())).await;
        let all = within_limit(self.votes(&Activity::new())).await.ok()?;
        let for_current = all.iter().find(|votes| votes.primary == *current);
        let to_beat = for_current.map_or(0, |votes| votes.count);
        all.into_iter().find(|votes| votes.count > to_beat).map(|votes| votes.primary)
    }

    /// Listens for `+switch-master` until it is aborted.
    pub(super) async fn listen(&self, redis_timeout: Duration) {
        let hub = Arc::new(Hub::default());
        let name = self.name.clone();
        let announced = self.announced.clone();
        let _switches = hub.listen("+switch-master".to_owned(), move |message, _| {
            if let Some(primary) = new_primary(&String::from_utf8_lossy(message), &name) {
                announced.send_replace(Some(Announcement { primary, at: Instant::now() }));
            }
        });
        subscriber::run(&hub, redis_timeout, || self.messages(), std::future::pending).await;
    }

    fn announcement(&self) -> Option<Endpoint> {
        match &*self.announced.borrow() {
            Some(recent) if recent.at.elapsed() < CONNECT_LIMIT => Some(recent.primary.clone()),
            _ => None,
        }
    }

    /// The addresses that the sentinels name, with the most votes first. Never empty.
    async fn votes(&self, activity: &Activity) -> RedisResult<Vec<Votes>> {
        let sentinels = &self.dialer.address.nodes;
        let mut answers: FuturesUnordered<_> =
            sentinels.iter().map(|sentinel| self.ask(sentinel, activity)).collect();
        let mut all: Vec<Votes> = Vec::new();
        let mut failure = None;
        let mut deadline = Instant::now() + CONNECT_LIMIT;
        while let Ok(Some(answer)) = timeout_at(deadline, answers.next()).await {
            match answer {
                Err(error) => failure = Some(error),
                Ok(primary) => {
                    deadline = deadline.min(Instant::now() + VOTE_TIME);
                    match all.iter_mut().find(|votes| votes.primary == primary) {
                        Some(votes) => votes.count += 1,
                        None => all.push(Votes { primary, count: 1 }),
                    }
                }
            }
        }
        if all.is_empty() {
            return Err(failure.unwrap_or_else(timed_out));
        }
        all.sort_by_key(|votes| std::cmp::Reverse(votes.count));
        Ok(all)
    }

    async fn ask(&self, sentinel: &Endpoint, activity: &Activity) -> RedisResult<Endpoint> {
        let mut question = redis::cmd("SENTINEL");
        question.arg("GET-MASTER-ADDR-BY-NAME").arg(&self.name);
        match self.connect(sentinel, activity).await?.connection.query(&question).await? {
            Some((host, port)) => Ok(Endpoint::Tcp(host, port)),
            None => Err(RedisError::from((
                ErrorKind::InvalidClientConfig,
                "the sentinels know no primary by that name",
                self.name.clone(),
            ))),
        }
    }

    async fn messages(&self) -> RedisResult<Messages> {
        let sentinels = &self.dialer.address.nodes;
        let sentinel = &sentinels[fastrand::usize(..sentinels.len())];
        let login = self.connect(sentinel, &Activity::new()).await?.login;
        self.dialer.messages(sentinel, &login).await
    }

    /// Sentinels often have no password, and otherwise often the primary's.
    async fn connect(&self, sentinel: &Endpoint, activity: &Activity) -> RedisResult<LoggedIn> {
        let attempt = async |login: Login| {
            let connection = self.dialer.connect(sentinel, &login, 0, activity, activity).await?;
            connection.query::<()>(&redis::cmd("PING")).await?;
            RedisResult::Ok(LoggedIn { connection, login })
        };
        match attempt(self.dialer.address.sentinel_login.clone()).await {
            Err(error) if error.code() == Some("NOAUTH") => {
                attempt(self.dialer.login().await?).await
            }
            result => result,
        }
    }
}

/// Reads a `+switch-master` message, if it is about the primary called `name`.
fn new_primary(message: &str, name: &str) -> Option<Endpoint> {
    match message.split(' ').collect::<Vec<_>>()[..] {
        [about, _old_host, _old_port, host, port] if about == name => {
            Some(Endpoint::Tcp(host.to_owned(), port.parse().ok()?))
        }
        _ => None,
    }
}
