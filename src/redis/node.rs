//! The calls to one Redis server, and what they show about its health.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use redis::aio::PubSub;
use redis::{Pipeline, RedisError, Value};
use tokio::sync::{Notify, OnceCell, Semaphore, watch};
use tokio::time::Instant;

use super::activity::Activity;
use super::address::Endpoint;
use super::connection::Connection;
use super::dial::{Dialer, within_limit};
use super::error::{StoreError, StoreErrorKind};
use super::health::{Health, HealthLog, Trouble, first_trouble};
use super::probe::{Probe, needs_cluster_url};

/// A call to a server that keeps answering others fails after this many `redis_timeout`s.
const CALL_TIMEOUTS: u32 = 40;

/// How many pieces of large values may be on their way to or from one server.
const MAX_PIECES: usize = 4;

/// Each kind of traffic has a connection, so that small calls never queue behind large ones.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Traffic {
    /// Leases, locks and invalidations.
    Control,
    /// Reads and fills of small values.
    Values,
    /// The pieces of large values.
    Bulk,
}

/// What the nodes of one runtime share.
pub(super) struct Context {
    pub dialer: Arc<Dialer>,
    pub probe: Arc<Probe>,
    pub timeout: Duration,
    pub health: HealthLog,
    /// Counts the store's new connections, each of which may lead to a server that lost writes.
    pub connects: Arc<AtomicU64>,
}

impl Context {
    pub(super) fn cause(&self, error: &RedisError) -> Arc<str> {
        self.dialer.address.scrub(&error.to_string()).into()
    }

    pub(super) fn refusal(&self, error: &RedisError) -> StoreError {
        StoreError::new(StoreErrorKind::Refused, self.cause(error))
    }

    pub(super) fn silence_error(&self, kind: StoreErrorKind) -> StoreError {
        StoreError::silence(kind, format!("no answer within {:?}", self.timeout))
    }
}

pub(super) struct Connections {
    pub endpoint: Endpoint,
    pub control: Connection,
    pub values: Connection,
    /// Opened when it is first needed.
    pub bulk: OnceCell<Connection>,
    /// Whether a script may use keys of different hash slots.
    pub is_one_server: bool,
}

#[derive(Clone)]
pub(super) enum State {
    /// No trouble is known, so callers wait for the connections.
    Connecting,
    Up(Arc<Connections>),
    /// Callers fail at once.
    Down {
        error: StoreError,
        /// A silent server's connections are kept, since it may only have paused.
        silent: Option<Arc<Connections>>,
    },
}

impl State {
    pub(super) fn down(error: StoreError) -> Self {
        Self::Down { error, silent: None }
    }
}

pub(crate) struct Replies {
    pub values: Vec<Value>,
    /// The commands were sent twice, and may have run twice.
    pub was_resent: bool,
}

pub(crate) struct Node {
    pub(super) context: Arc<Context>,
    /// The name in the log.
    pub name: String,
    pub(super) state: watch::Sender<State>,
    pub(super) activity: Activity,
    /// A key that this server owns.
    probe_key: Mutex<String>,
    /// A key that this server has sent to another node, although the URL names no cluster.
    pub moved_key: Mutex<Option<String>>,
    /// Has the supervisor send a PING.
    pub ping: Notify,
    /// Has the supervisor run the probe.
    pub suspect: Notify,
    pub last_refusal: Mutex<Arc<str>>,
    /// When the log last told of trouble with this server, or of its end.
    pub logged_at: Mutex<Option<Instant>>,
    health: Mutex<Health>,
    is_retired: AtomicBool,
    pieces: Semaphore,
}

impl Node {
    pub(super) fn new(context: &Arc<Context>, name: String) -> Arc<Self> {
        Arc::new(Self {
            context: context.clone(),
            name,
            state: watch::Sender::new(State::Connecting),
            activity: Activity::new(),
            probe_key: Mutex::new(context.probe.key.to_owned()),
            moved_key: Mutex::default(),
            ping: Notify::new(),
            suspect: Notify::new(),
            last_refusal: Mutex::default(),
            logged_at: Mutex::default(),
            health: Mutex::new(Health::Healthy),
            is_retired: AtomicBool::new(false),
            pieces: Semaphore::new(MAX_PIECES),
        })
    }

    pub(super) fn probe_commands(&self) -> Pipeline {
        self.context.probe.commands(&self.probe_key.lock())
    }

    pub(crate) fn probe_key(&self) -> String {
        self.probe_key.lock().clone()
    }

    pub(super) fn set_probe_key(&self, key: String) {
        *self.probe_key.lock() = key;
    }

    /// Opens a connection that no other caller uses.
    pub(crate) async fn connect_apart(&self) -> Result<Connection, StoreError> {
        let endpoint = self.connections().await?.endpoint.clone();
        let activity = Activity::new();
        let connected = within_limit(self.context.dialer.data(&endpoint, &activity, &activity));
        connected.await.map_err(|error| self.context.refusal(&error))
    }

    /// Opens a connection for messages that no other caller uses.
    pub(crate) async fn subscribe_apart(&self) -> Result<PubSub, StoreError> {
        let endpoint = self.connections().await?.endpoint.clone();
        match within_limit(self.context.dialer.data_messages(&endpoint)).await {
            Ok(messages) => Ok(messages.connection),
            Err(error) => Err(self.context.refusal(&error)),
        }
    }

    pub(super) fn health(&self) -> Health {
        *self.health.lock()
    }

    pub(super) fn is_gone(&self) -> bool {
        self.is_retired.load(SeqCst) || self.health() == Health::Unreachable
    }

    pub(super) fn set_health(&self, health: Health, cause: &str) {
        let mut current = self.health.lock();
        if *current != health {
            *current = health;
            *self.logged_at.lock() = Some(Instant::now());
        }
        if !self.is_retired.load(SeqCst) {
            self.context.health.set(&self.name, health, cause);
        }
    }

    /// Takes a node that has left the cluster out of the log.
    pub(super) fn retire(&self) {
        let error = StoreError::new(StoreErrorKind::NotSent, "the node is no longer a primary");
        self.state.send_if_modified(|state| {
            if matches!(state, State::Up(_)) {
                return false;
            }
            *state = State::down(error);
            true
        });
        let _health = self.health.lock();
        self.is_retired.store(true, SeqCst);
        self.context.health.set(&self.name, Health::Healthy, "");
    }

    /// Gives up on a server that has sent `key` to another node, although the URL names no cluster.
    /// A process that starts now would not use the server either. Returns the error for the caller.
    pub(super) fn leave_cluster_node(&self, key: &str) -> StoreError {
        *self.moved_key.lock() = Some(key.to_owned());
        let cause = self.context.cause(&needs_cluster_url());
        let state = self.state.borrow().clone();
        if let State::Up(connections) = state {
            let error = StoreError::new(StoreErrorKind::NotSent, cause.clone());
            self.leave(Some(&connections), State::down(error));
        }
        StoreError::new(StoreErrorKind::Refused, cause)
    }

    pub(super) fn install(&self, connections: Arc<Connections>, refusal: Option<&RedisError>) {
        self.context.connects.fetch_add(1, SeqCst);
        self.state.send_modify(|state| {
            *state = State::Up(connections);
            match refusal {
                Some(error) => self.set_health(Health::Refusing, &self.context.cause(error)),
                None => self.set_health(Health::Healthy, ""),
            }
        });
    }

    /// A late reply is waited for as long as the server shows signs of life.
    pub(crate) async fn send(
        &self,
        traffic: Traffic,
        commands: &Pipeline,
    ) -> Result<Replies, StoreError> {
        let _piece = if traffic == Traffic::Bulk { self.pieces.acquire().await.ok() } else { None };
        let timeout = self.context.timeout;
        let mut used = None;
        let silence = self.activity.silence_despite(timeout, || self.ping.notify_one());
        let is_silent = tokio::select! {
            biased;
            result = self.exchange(traffic, commands, &mut used) => return result,
            silence = tokio::time::timeout(timeout * CALL_TIMEOUTS, silence) => silence.is_ok(),
        };
        let error = self.context.silence_error(StoreErrorKind::Unanswered);
        if is_silent {
            self.leave(used.as_ref(), State::Down { error: error.clone(), silent: used.clone() });
        }
        Err(error)
    }

    /// Sends once more on new connections if this one is stuck, or if the server had closed it, as it
    /// does to idle ones.
    async fn exchange(
        &self,
        traffic: Traffic,
        commands: &Pipeline,
        used: &mut Option<Arc<Connections>>,
    ) -> Result<Replies, StoreError> {
        let mut was_resent = false;
        loop {
            let kind =
                if was_resent { StoreErrorKind::Unanswered } else { StoreErrorKind::NotSent };
            let connections =
                self.connections().await.map_err(|error| StoreError { kind, ..error })?;
            *used = Some(connections.clone());
            let connection = self.connection(&connections, traffic).await;
            let error = match connection.send_unless_stuck(commands, self.context.timeout).await {
                Ok(values) => match first_trouble(&values) {
                    None => return Ok(Replies { values, was_resent }),
                    Some(error) => error,
                },
                Err(error) => error,
            };
            if was_resent || Trouble::of(&error) != Trouble::Closed {
                return Err(self.note_failure(&connections, traffic, &error));
            }
            self.leave(Some(&connections), State::Connecting);
            *used = None;
            was_resent = true;
        }
    }

    /// Draws from an error what it says about the server's health. Returns the error for the caller.
    fn note_failure(
        &self,
        connections: &Arc<Connections>,
        traffic: Traffic,
        error: &RedisError,
    ) -> StoreError {
        let cause = self.context.cause(error);
        let trouble = Trouble::of(error);
        if matches!(trouble, Trouble::Closed | Trouble::Unusable) {
            let mut failure = StoreError::new(StoreErrorKind::Unanswered, cause);
            // Another client's script holds the server up, which is a pause like any other.
            failure.is_silence = error.code() == Some("BUSY");
            self.leave(Some(connections), State::down(failure.clone()));
            return failure;
        }
        // A server may be too full for a large value, and still take all the others.
        if trouble == Trouble::Replica || (trouble == Trouble::NoWrites && traffic != Traffic::Bulk)
        {
            self.set_health(Health::Refusing, &cause);
        }
        *self.last_refusal.lock() = cause.clone();
        self.suspect.notify_one();
        StoreError::new(StoreErrorKind::Refused, cause)
    }

    async fn connection<'a>(
        &self,
        connections: &'a Connections,
        traffic: Traffic,
    ) -> &'a Connection {
        match traffic {
            Traffic::Control => &connections.control,
            Traffic::Values => &connections.values,
            Traffic::Bulk => {
                let dialer = &self.context.dialer;
                let open = || {
                    Box::pin(within_limit(dialer.data(
                        &connections.endpoint,
                        &self.activity,
                        &self.activity,
                    )))
                };
                // A login that fails for a moment must not take the working connections down.
                connections.bulk.get_or_try_init(open).await.unwrap_or(&connections.values)
            }
        }
    }

    pub(super) async fn connections(&self) -> Result<Arc<Connections>, StoreError> {
        let mut states = self.state.subscribe();
        loop {
            let state = states.borrow_and_update().clone();
            match state {
                State::Up(connections) => return Ok(connections),
                State::Down { error, .. } => {
                    // A runtime that runs only inside `block_on` would otherwise never reconnect.
                    tokio::task::yield_now().await;
                    return Err(error);
                }
                State::Connecting => {}
            }
            // The sender is ours, so the channel stays open.
            let _ = states.changed().await;
        }
    }

    /// Gives up the connections that `failed`, unless they were replaced already.
    pub(super) fn leave(&self, failed: Option<&Arc<Connections>>, next: State) {
        self.state.send_if_modified(|state| {
            let is_current = match (&*state, failed) {
                (State::Up(connections), Some(failed)) => Arc::ptr_eq(connections, failed),
                (State::Connecting, None) => true,
                _ => false,
            };
            if is_current {
                if let State::Down { error, .. } = &next {
                    self.set_health(Health::Unreachable, &error.cause);
                }
                *state = next;
            }
            is_current
        });
    }
}
