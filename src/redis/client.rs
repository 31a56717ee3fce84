//! The client, which keeps a link to the servers for each runtime.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::RwLock;
use tokio::runtime::{self, Handle};
use tokio_util::task::AbortOnDropHandle;

use super::address::Address;
use super::dial::Dialer;
use super::health::HealthLog;
use super::hub::Hub;
use super::link::Link;
use super::login::LoginSource;
use super::node::Context;
use super::probe::Probe;
use super::tls::TlsOptions;
use crate::error::Error;

pub(crate) struct Options {
    /// Takes the place of the URL's password.
    pub password: Option<String>,
    pub login_source: Option<LoginSource>,
    pub tls: TlsOptions,
    pub timeout: Duration,
}

pub(crate) struct Client {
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
    pub(crate) fn open(url: &str, options: Options, probe: Probe) -> Result<Self, Error> {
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

    pub(crate) fn hub(&self) -> &Arc<Hub> {
        &self.hub
    }

    /// A number that changes whenever the client has connected anew.
    pub(crate) fn connects(&self) -> u64 {
        self.connects.load(SeqCst)
    }

    /// Returns the current runtime's link, and starts it if need be.
    pub(crate) fn link(&self) -> Arc<Link> {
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
    pub(crate) fn existing_link(&self) -> Option<Arc<Link>> {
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
