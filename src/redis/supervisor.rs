//! Keeps a node connected, and finds out when a server in trouble has recovered.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::{Fuse, FutureExt, try_join};
use futures_util::stream::FuturesUnordered;
use redis::{RedisError, RedisResult};
use tokio::sync::{OnceCell, watch};
use tokio::time::{Instant, sleep};

use super::activity::Activity;
use super::address::Endpoint;
use super::connection::Connection;
use super::dial::{back_off, within_limit};
use super::error::{StoreError, StoreErrorKind};
use super::health::{Health, Trouble};
use super::node::{Connections, Node, State};
use super::probe;
use super::sentinel::{Move, Sentinels};

/// Refusals that the probe does not meet are logged at most this often.
const WARNING_PAUSE: Duration = Duration::from_secs(60);

/// Where a node's server is.
pub(super) enum Locator {
    Fixed(Endpoint),
    Sentinels(Sentinels),
}

/// Connections to a server that has been probed.
struct Dialed {
    connections: Arc<Connections>,
    /// The reason, if the server refuses what the scripts need.
    refusal: Option<RedisError>,
}

pub(super) struct Supervisor {
    pub node: Arc<Node>,
    pub locator: Locator,
    /// Changes whenever the server may be another one, so that the subscriber follows.
    pub server: watch::Sender<Option<Endpoint>>,
}

impl Supervisor {
    pub(super) fn new(node: Arc<Node>, locator: Locator) -> Self {
        Self { node, locator, server: watch::Sender::new(None) }
    }

    pub(super) async fn run(&self) {
        let mut states = self.node.state.subscribe();
        loop {
            let state = states.borrow_and_update().clone();
            match state {
                State::Up(connections) => tokio::select! {
                    _ = states.changed() => {}
                    () = self.answer_pings(&connections) => {}
                    () = self.watch_health(&connections) => {}
                    () = self.follow_sentinels(&connections) => {}
                },
                State::Connecting => self.connect(None).await,
                State::Down { silent, .. } => self.connect(silent).await,
            }
        }
    }

    /// Pings on two connections, so that a single stuck one does not make the server seem dead.
    async fn answer_pings(&self, connections: &Connections) {
        loop {
            self.node.ping.notified().await;
            tokio::select! {
                () = ping(&connections.control) => {}
                () = ping(&connections.values) => {}
            }
        }
    }

    /// Probes a server that has refused a command, until the server passes.
    async fn watch_health(&self, connections: &Arc<Connections>) {
        let node = &self.node;
        for failures in (0..1000).cycle() {
            let was_healthy = node.health() == Health::Healthy;
            if was_healthy {
                node.suspect.notified().await;
            } else {
                sleep(back_off(failures + 2)).await;
            }
            let checked =
                within_limit(probe::check(&connections.control, node.probe_commands())).await;
            let Err(error) = checked else {
                if was_healthy {
                    self.warn_of_refusal();
                }
                node.set_health(Health::Healthy, "");
                sleep(back_off(0)).await;
                continue;
            };
            let trouble = Trouble::of(&error);
            if matches!(trouble, Trouble::Closed | Trouble::Unusable) {
                return node.leave(Some(connections), State::Connecting);
            }
            node.set_health(Health::Refusing, &node.context.cause(&error));
            // The name may lead to the new primary by now. Meanwhile the replica serves reads.
            if trouble == Trouble::Replica
                && let Ok(dialed) = within_limit(self.dial(failures)).await
                && dialed.refusal.is_none()
            {
                return self.install(dialed);
            }
        }
    }

    fn warn_of_refusal(&self) {
        let node = &self.node;
        let logged_at = *node.logged_at.lock();
        if logged_at.is_none_or(|at| at.elapsed() > WARNING_PAUSE) {
            let cause = node.last_refusal.lock().clone();
            tracing::warn!(server = node.name, %cause, "redis refused a command");
            *node.logged_at.lock() = Some(Instant::now());
        }
    }

    /// Leaves a primary that was replaced, though it may still take writes.
    async fn follow_sentinels(&self, connections: &Arc<Connections>) {
        let Locator::Sentinels(sentinels) = &self.locator else {
            return std::future::pending().await;
        };
        loop {
            let primary = match sentinels.next_move(&connections.endpoint).await {
                Move::Announced => return self.node.leave(Some(connections), State::Connecting),
                Move::Voted(primary) => primary,
            };
            if let Ok(dialed) = within_limit(self.dial_to(primary, &Activity::new())).await
                && dialed.refusal.is_none()
            {
                return self.install(dialed);
            }
        }
    }

    /// Attempts overlap, so that one that hangs does not put off the next. `silent` are the old
    /// connections, which are taken back if they answer first.
    async fn connect(&self, silent: Option<Arc<Connections>>) {
        let mut revived = std::pin::pin!(match silent {
            Some(old) => self.revive(old).fuse(),
            None => Fuse::terminated(),
        });
        let mut attempts = FuturesUnordered::new();
        let mut started = 0;
        let mut pause = Box::pin(sleep(back_off(0)));
        // After a closed connection callers are waiting. After an outage the whole fleet reconnects.
        let is_urgent = matches!(*self.node.state.borrow(), State::Connecting);
        if is_urgent {
            attempts.push(within_limit(self.dial(0)));
            started = 1;
            pause = Box::pin(sleep(back_off(4)));
        }
        loop {
            tokio::select! {
                biased;
                Ok(old) = &mut revived => return self.node.install(old.connections, old.refusal.as_ref()),
                Some(result) = attempts.next() => match result {
                    Ok(dialed) => return self.install(dialed),
                    Err(error) => {
                        self.note_failed_attempt(&error);
                        pause = Box::pin(sleep(back_off(started - 1)));
                    }
                },
                () = &mut pause => {
                    attempts.push(within_limit(self.dial(started)));
                    started = started.saturating_add(1);
                    pause = Box::pin(sleep(back_off(started + 2)));
                }
            }
        }
    }

    async fn revive(&self, connections: Arc<Connections>) -> RedisResult<Dialed> {
        let checked = probe::check(&connections.control, self.node.probe_commands()).await;
        Ok(Dialed { connections, refusal: probe::refusal(checked)? })
    }

    fn note_failed_attempt(&self, error: &RedisError) {
        let node = &self.node;
        let mut failure = StoreError::new(StoreErrorKind::NotSent, node.context.cause(error));
        failure.is_silence = error.is_timeout() || error.code() == Some("BUSY");
        node.set_health(Health::Unreachable, &failure.cause);
        node.state.send_replace(State::down(failure));
    }

    async fn dial(&self, attempt: u32) -> RedisResult<Dialed> {
        // A frozen server's kernel still accepts connections, and its sentinels still answer. If every
        // attempt counted as a sign of life, callers would wait for as long as attempts are made.
        let progress = if attempt == 0 { self.node.activity.clone() } else { Activity::new() };
        match &self.locator {
            Locator::Fixed(endpoint) => self.dial_to(endpoint.clone(), &progress).await,
            Locator::Sentinels(sentinels) => {
                self.dial_to(sentinels.primary(attempt, &progress).await?, &progress).await
            }
        }
    }

    async fn dial_to(&self, endpoint: Endpoint, progress: &Activity) -> RedisResult<Dialed> {
        let Node { context, activity, .. } = &*self.node;
        let open = || context.dialer.data(&endpoint, activity, progress);
        let (control, values) = try_join(open(), open()).await?;
        let moved_key = self.node.moved_key.lock().clone();
        let (checked, is_one_server) = tokio::join!(
            probe::check(&control, self.node.probe_commands()),
            probe::is_one_server(&values, &context.dialer.address, &context.probe, moved_key)
        );
        let refusal = probe::refusal(checked)?;
        let is_one_server = is_one_server?;
        let connections =
            Connections { endpoint, control, values, bulk: OnceCell::new(), is_one_server };
        Ok(Dialed { connections: Arc::new(connections), refusal })
    }

    fn install(&self, dialed: Dialed) {
        let endpoint = Some(dialed.connections.endpoint.clone());
        if self.node.health() != Health::Healthy || *self.server.borrow() != endpoint {
            self.server.send_replace(endpoint);
        }
        self.node.install(dialed.connections, dialed.refusal.as_ref());
    }
}

/// Any reply is a sign of life, an error too.
async fn ping(connection: &Connection) {
    let _ = connection.query::<()>(&redis::cmd("PING")).await;
}
