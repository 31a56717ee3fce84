//! A Redis client: connections, Sentinel, Cluster, TLS, health and subscriptions.
//!
//! It knows nothing of caches. What it needs from its user is a [`Probe`].

mod activity;
mod address;
mod cluster;
mod connection;
mod dial;
mod health;
mod hub;
mod link;
mod login;
mod node;
mod probe;
mod sentinel;
mod slots;
mod subscriber;
mod supervisor;
mod tls;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::RwLock;
use tokio::runtime::{self, Handle};
use tokio_util::task::AbortOnDropHandle;

use self::address::Address;
use self::dial::Dialer;
pub(super) use self::dial::within_limit;
use self::health::HealthLog;
pub(crate) use self::hub::{Hub, Subscription, Watch};
pub(super) use self::link::Link;
pub use self::login::Login;
pub(crate) use self::login::LoginSource;
use self::node::Context;
pub(super) use self::node::{Node, Replies, Traffic};
pub(super) use self::probe::Probe;
pub(super) use self::slots::{SLOTS, slot_of};
pub(crate) use self::tls::{ClientCertificate, Pem, TlsOptions, read_file};
use crate::error::Error;

pub(crate) struct Options {
    /// Takes the place of the URL's password.
    pub password: Option<String>,
    pub login_source: Option<LoginSource>,
    pub tls: TlsOptions,
    pub timeout: Duration,
}

pub(super) struct Client {
    dialer: Arc<Dialer>,
    probe: Arc<Probe>,
    timeout: Duration,
    hub: Arc<Hub>,
    connects: Arc<AtomicU64>,
    /// A connection works only while the runtime that opened it runs, so each runtime has its own.
    links: RwLock<Vec<RuntimeLink>>,
}

struct RuntimeLink {
    runtime: runtime::Id,
    link: Arc<Link>,
    task: AbortOnDropHandle<()>,
}

impl Client {
    pub(super) fn open(url: &str, options: Options, probe: Probe) -> Result<Self, Error> {
        let mut address = Address::parse(url)?;
        address.login.password = options.password.or(address.login.password);
        let client = Self {
            dialer: Arc::new(Dialer::new(address, options.login_source, options.tls)?),
            probe: Arc::new(probe),
            timeout: options.timeout,
            hub: Arc::default(),
            connects: Arc::default(),
            links: RwLock::default(),
        };
        // A store may be opened before any runtime exists.
        if Handle::try_current().is_ok() {
            client.link();
        }
        Ok(client)
    }

    pub(super) fn hub(&self) -> &Arc<Hub> {
        &self.hub
    }

    /// A number that changes whenever the client has connected anew.
    pub(super) fn connects(&self) -> u64 {
        self.connects.load(SeqCst)
    }

    /// Returns the current runtime's link, and starts it if need be.
    pub(super) fn link(&self) -> Arc<Link> {
        let runtime = Handle::current();
        if let Some(link) = running_link(&self.links.read(), &runtime) {
            return link;
        }
        let mut links = self.links.write();
        if let Some(link) = running_link(&links, &runtime) {
            return link;
        }
        let started = self.start_link(&runtime);
        let link = started.link.clone();
        links.retain(|other| !other.task.is_finished());
        links.push(started);
        link
    }

    /// Returns the link whose health counts for the caller, and starts none.
    ///
    /// An idle runtime's link does not learn of changes, so only a caller outside any runtime is
    /// told about another runtime's.
    pub(super) fn existing_link(&self) -> Option<Arc<Link>> {
        let links = self.links.read();
        let found = match Handle::try_current() {
            Ok(runtime) => links.iter().rfind(|other| other.runtime == runtime.id()),
            Err(_) => links.last(),
        };
        found.map(|found| found.link.clone())
    }

    fn start_link(&self, runtime: &Handle) -> RuntimeLink {
        let link = Arc::new(Link::new(Arc::new(Context {
            dialer: self.dialer.clone(),
            probe: self.probe.clone(),
            timeout: self.timeout,
            health: HealthLog::new(),
            connects: self.connects.clone(),
        })));
        let maintained = link.clone();
        let hub = self.hub.clone();
        let task = runtime.spawn(async move { maintained.maintain(&hub).await });
        RuntimeLink { runtime: runtime.id(), link, task: AbortOnDropHandle::new(task) }
    }
}

fn running_link(links: &[RuntimeLink], runtime: &Handle) -> Option<Arc<Link>> {
    let is_running = |own: &&RuntimeLink| own.runtime == runtime.id() && !own.task.is_finished();
    links.iter().find(is_running).map(|own| own.link.clone())
}
