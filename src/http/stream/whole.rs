//! Sends a body that is whole in memory, and bounds the memory that slow clients keep alive.
//!
//! A connection holds on to a body until it has sent the last byte. That costs nothing while the
//! near cache has the body too, so a body counts as *pinned* only once its [`WholeBody`] is dropped.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use tokio::runtime::Handle;

use super::buffer::{Buffer, MAX_IN_MEMORY, Reader};
use super::pump::Pump;
use crate::config::Config;
use crate::http::body::ResponseBody;

/// Beyond this many pinned bytes, new clients of a large body get it in small copies, so that the
/// body can move to a temporary file.
const MAX_PINNED: usize = 128 << 20;

pub(super) static PINNED: AtomicUsize = AtomicUsize::new(0);

pub(crate) struct WholeBody {
    data: Bytes,
    trailers: Option<Box<HeaderMap>>,
    /// `None` for a small body, which costs a connection no more than its own buffers do.
    pinned: Option<Arc<Pinned>>,
    surplus: OnceLock<Surplus>,
}

/// A share of [`PINNED`], which is given back when the last client has dropped the body.
#[derive(Default)]
struct Pinned(AtomicUsize);

/// What the clients' [`Bytes`] refer to.
struct Owner {
    data: Bytes,
    _pinned: Arc<Pinned>,
}

/// The body, for the clients that came while too much was pinned.
struct Surplus {
    buffer: Arc<Buffer>,
    max_body_time: Duration,
}

impl WholeBody {
    pub(crate) fn new(mut data: Bytes, trailers: Option<Box<HeaderMap>>) -> Self {
        let mut pinned = None;
        if !Self::is_small(&data) {
            let share = Arc::new(Pinned::default());
            data = Bytes::from_owner(Owner { data, _pinned: share.clone() });
            pinned = Some(share);
        }
        Self { data, trailers, pinned, surplus: OnceLock::new() }
    }

    pub(crate) fn is_small(data: &Bytes) -> bool {
        data.len() <= MAX_IN_MEMORY
    }

    pub(crate) fn len(&self) -> usize {
        self.data.len()
    }

    pub(crate) fn send<B>(&self, config: &Config) -> ResponseBody<B> {
        let Some(buffer) = self.surplus_buffer(config) else {
            return ResponseBody::whole(self.data.clone(), self.trailers.clone());
        };
        // With a known length, HTTP/1.1 would not be chunked and could carry no trailers.
        let len = self.trailers.is_none().then_some(self.len() as u64);
        Reader::new(buffer, 0, len).into_body()
    }

    pub(crate) fn send_range<B>(&self, range: Range<usize>, config: &Config) -> ResponseBody<B> {
        match self.surplus_buffer(config) {
            Some(buffer) => {
                Reader::of_range(buffer, range.start as u64..range.end as u64).into_body()
            }
            None => ResponseBody::whole(self.data.slice(range), None),
        }
    }

    /// Returns `None` if a client may have the body itself.
    fn surplus_buffer(&self, config: &Config) -> Option<&Arc<Buffer>> {
        if self.pinned.is_none() || PINNED.load(Relaxed) < MAX_PINNED {
            return None;
        }
        let surplus = self.surplus.get_or_init(|| {
            let mut buffer = Buffer::default();
            let state = buffer.state.get_mut();
            state.push(self.data.clone());
            state.trailers = self.trailers.as_deref().cloned();
            state.end = Some(Ok(()));
            Surplus { buffer: Arc::new(buffer), max_body_time: config.max_body_time }
        });
        Some(&surplus.buffer)
    }
}

impl Drop for WholeBody {
    fn drop(&mut self) {
        if let Some(pinned) = &self.pinned {
            pinned.0.store(self.len(), Relaxed);
            PINNED.fetch_add(self.len(), Relaxed);
        }
        if let Some(Surplus { buffer, max_body_time }) = self.surplus.take()
            && let Ok(runtime) = Handle::try_current()
        {
            runtime.spawn(Pump::of_surplus(buffer, max_body_time).relay());
        }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        PINNED.fetch_sub(*self.0.get_mut(), Relaxed);
    }
}

impl AsRef<[u8]> for Owner {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}
