//! The Redis back end. No other module names the `redis` crate.

mod address;
mod commands;
mod dial;
mod health;
mod link;
mod subscriber;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use self::address::{Address, Topology};
pub(super) use self::dial::Certificates;
use self::dial::Dialer;
use self::link::Link;
use super::{Backend, Call, Fault, Health, Hub, Reply};
use crate::Error;

pub(super) struct Redis {
    link: Arc<Link>,
    hub: Arc<Hub>,
    background: Mutex<Option<AbortOnDropHandle<()>>>,
}

impl Redis {
    pub(super) fn open(
        url: &str,
        certificates: Certificates,
        timeout: Duration,
    ) -> Result<Self, Error> {
        let dialer = Dialer::new(Address::parse(url)?, certificates)?;
        let link = Arc::new(Link::new(dialer, timeout));
        let redis = Self { link, hub: Arc::default(), background: Mutex::new(None) };
        redis.start();
        Ok(redis)
    }

    /// A store may be opened before any runtime exists, and may outlive its first one.
    fn start(&self) {
        let mut background = self.background.lock();
        if background.as_ref().is_none_or(AbortOnDropHandle::is_finished)
            && let Ok(runtime) = Handle::try_current()
        {
            let task = runtime.spawn(maintain(self.link.clone(), self.hub.clone()));
            *background = Some(AbortOnDropHandle::new(task));
        }
    }
}

async fn maintain(link: Arc<Link>, hub: Arc<Hub>) {
    let messages = subscriber::run(&hub, || link.dialer.messages(), link.moved.subscribe());
    tokio::join!(link.supervise(), messages, follow_sentinels(&link));
}

async fn follow_sentinels(link: &Arc<Link>) {
    if !matches!(link.dialer.address.topology, Topology::Sentinel { .. }) {
        return;
    }
    let hub = Arc::new(Hub::default());
    let hearer = link.clone();
    let _switches = hub.listen("+switch-master".to_owned(), move |message| {
        if hearer.dialer.hear_switch(message) {
            hearer.follow_switch();
        }
    });
    let (_never_moves, moved) = watch::channel(());
    subscriber::run(&hub, || link.dialer.sentinel_messages(), moved).await;
}

impl Backend for Redis {
    fn call(&self, call: Call) -> BoxFuture<'_, Result<Reply, Fault>> {
        self.start();
        Box::pin(async move { self.link.call(&call).await })
    }

    fn hub(&self) -> &Arc<Hub> {
        &self.hub
    }

    fn health(&self) -> Health {
        self.link.health.get()
    }
}
