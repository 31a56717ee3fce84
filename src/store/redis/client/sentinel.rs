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
use super::dial::{CONNECT_LIMIT, Connection, Dialer, Messages, within_limit};
use super::subscriber;
use crate::Login;
use crate::store::Hub;

/// How long the other sentinels have after the first has answered.
const VOTE_TIME: Duration = Duration::from_millis(80);

/// About how often the sentinels are asked while all is well, in case an announcement was lost.
const RECHECK: Duration = Duration::from_secs(5);

pub(super) struct Sentinels {
    dialer: Arc<Dialer>,
    name: String,
    /// The primary that a sentinel has just announced. The others may not know it yet.
    announced: watch::Sender<Option<(Endpoint, Instant)>>,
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
        Ok(votes.swap_remove(attempt as usize % votes.len()).0)
    }

    /// Resolves with a primary other than `current`, and whether a sentinel has announced it.
    pub(super) async fn next_move(&self, current: &Endpoint) -> (Endpoint, bool) {
        let mut announcements = self.announced.subscribe();
        loop {
            if let Some(announced) = self.announcement().filter(|it| it != current) {
                return (announced, true);
            }
            let recheck = async {
                sleep(RECHECK.mul_f64(0.5 + fastrand::f64())).await;
                within_limit(self.votes(&Activity::new())).await.unwrap_or_default()
            };
            tokio::select! {
                _ = announcements.changed() => {}
                votes = recheck => {
                    let own = votes.iter().find(|(endpoint, _)| endpoint == current).map_or(0, |it| it.1);
                    if let Some((primary, _)) = votes.into_iter().find(|(_, count)| *count > own) {
                        return (primary, false);
                    }
                }
            }
        }
    }

    /// Listens for `+switch-master` until it is aborted.
    pub(super) async fn listen(&self) {
        let (hub, name, announced) =
            (Arc::new(Hub::default()), self.name.clone(), self.announced.clone());
        let _switches = hub.listen("+switch-master".to_owned(), move |message, _| {
            let message = String::from_utf8_lossy(message);
            if let [about, _, _, host, port] = message.split(' ').collect::<Vec<_>>()[..]
                && let Some(port) = port.parse().ok().filter(|_| about == name)
            {
                announced
                    .send_replace(Some((Endpoint::Tcp(host.to_owned(), port), Instant::now())));
            }
        });
        subscriber::run(&hub, || self.messages(), std::future::pending).await;
    }

    fn announcement(&self) -> Option<Endpoint> {
        self.announced
            .borrow()
            .clone()
            .filter(|(_, when)| when.elapsed() < CONNECT_LIMIT)
            .map(|it| it.0)
    }

    /// The addresses that the sentinels name, with the most votes first. Never empty.
    async fn votes(&self, activity: &Activity) -> RedisResult<Vec<(Endpoint, usize)>> {
        let sentinels = &self.dialer.address.nodes;
        let mut answers: FuturesUnordered<_> =
            sentinels.iter().map(|it| self.ask(it, activity)).collect();
        let (mut votes, mut failure) = (Vec::<(Endpoint, usize)>::new(), None);
        let mut deadline = Instant::now() + CONNECT_LIMIT;
        while let Ok(Some(answer)) = timeout_at(deadline, answers.next()).await {
            match answer {
                Err(error) => failure = Some(error),
                Ok(primary) => {
                    deadline = deadline.min(Instant::now() + VOTE_TIME);
                    match votes.iter_mut().find(|(endpoint, _)| *endpoint == primary) {
                        Some((_, count)) => *count += 1,
                        None => votes.push((primary, 1)),
                    }
                }
            }
        }
        votes.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
        let timed_out = || std::io::Error::from(std::io::ErrorKind::TimedOut).into();
        if votes.is_empty() { Err(failure.unwrap_or_else(timed_out)) } else { Ok(votes) }
    }

    async fn ask(&self, sentinel: &Endpoint, activity: &Activity) -> RedisResult<Endpoint> {
        let mut question = redis::cmd("SENTINEL");
        question.arg("GET-MASTER-ADDR-BY-NAME").arg(&self.name);
        match self.connect(sentinel, activity).await?.0.query(&question).await? {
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
        let (_, login) = self.connect(sentinel, &Activity::new()).await?;
        self.dialer.messages(sentinel, &login).await
    }

    /// Sentinels often have no password, and otherwise often the primary's.
    async fn connect(
        &self,
        sentinel: &Endpoint,
        activity: &Activity,
    ) -> RedisResult<(Connection, Login)> {
        let attempt = async |login: Login| {
            let connection = self.dialer.connect(sentinel, &login, 0, activity, activity).await?;
            connection.query::<()>(&redis::cmd("PING")).await?;
            RedisResult::Ok((connection, login))
        };
        match attempt(self.dialer.address.sentinel_login.clone()).await {
            Err(error) if error.code() == Some("NOAUTH") => {
                attempt(self.dialer.login().await?).await
            }
            result => result,
        }
    }
}
