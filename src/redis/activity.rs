//! When a server was last heard. That tells a late reply from a dead server.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::io::InspectReader;

#[derive(Clone)]
pub(super) struct Activity {
    heard: Arc<Mutex<Instant>>,
    /// A connection's activity is also its server's.
    server: Option<Arc<Mutex<Instant>>>,
}

impl Activity {
    pub(super) fn new() -> Self {
        Self { heard: Arc::new(Mutex::new(Instant::now())), server: None }
    }

    pub(super) fn of_one_connection(&self) -> Self {
        Self { server: Some(self.heard.clone()), ..Self::new() }
    }

    pub(super) fn note(&self) {
        let now = Instant::now();
        *self.heard.lock() = now;
        if let Some(server) = &self.server {
            *server.lock() = now;
        }
    }

    /// Notes each read. Writes do not count, since the kernel takes them for a frozen server too.
    pub(super) fn watch<S: Socket>(&self, socket: S) -> impl Socket + use<S> {
        let activity = self.clone();
        InspectReader::new(socket, move |read: &[u8]| {
            if !read.is_empty() {
                activity.note();
            }
        })
    }

    /// Resolves when nothing has been heard for `limit`.
    pub(super) async fn silence(&self, limit: Duration) {
        self.silence_despite(limit, || {}).await;
    }

    /// Like [`Self::silence`], but calls `ping` halfway there, so that a server that is only busy
    /// with one large call can show that it lives.
    pub(super) async fn silence_despite(&self, limit: Duration, ping: impl Fn()) {
        let began = Instant::now();
        loop {
            let quiet_since = began.max(*self.heard.lock());
            let is_quiet = || *self.heard.lock() <= quiet_since;
            sleep_until(quiet_since + limit / 2).await;
            if !is_quiet() {
                continue;
            }
            ping();
            // Each step goes once through the runtime's queue. If it is this process that is
            // overloaded, the ping and its reply thus get their turns too.
            let mut steps_left = 5;
            while is_quiet() {
                if steps_left == 0 {
                    return;
                }
                steps_left -= 1;
                sleep(limit / 9).await;
            }
        }
    }
}

pub(super) trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}
