//! Reads the origin's body into the buffer, and collects it for storing.

use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::HeaderMap;
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};
use tower::BoxError;

use super::buffer::{Buffer, Reader};
use super::spill::MAX_FRAME_SIZE;
use crate::config::Config;
use crate::http::body::BoxBody;
use crate::http::rules::fields::copy_values;

/// The most memory that this process uses for bodies that it collects for storing. Each body counts
/// twice, because its entry is a copy of it.
pub(super) const MAX_COLLECTING: usize = 256 << 20;

/// A body of this size is collected even beyond `MAX_COLLECTING`, so that large pages cannot keep
/// small ones out of the cache.
const ALWAYS_COLLECTED: usize = 64 << 10;

pub(super) static COLLECTING: AtomicUsize = AtomicUsize::new(0);

/// A share of [`MAX_COLLECTING`].
#[derive(Default)]
pub(super) struct Reservation(pub usize);

impl Drop for Reservation {
    fn drop(&mut self) {
        COLLECTING.fetch_sub(self.0, Relaxed);
    }
}

pub(crate) enum Collected {
    Whole(Vec<Bytes>, Option<Box<HeaderMap>>),
    /// The body is too large or too slow to store.
    Oversize,
    Broken,
}

pub(crate) struct Pump {
    /// `None` once the body has ended.
    pub(super) body: Option<BoxBody>,
    pub(super) buffer: Arc<Buffer>,
    /// The `Content-Length`.
    promised: Option<u64>,
    max_body: usize,
    pub(super) max_body_time: Duration,
    /// A body with a `Content-Length` has stalled after this long without data.
    stall_limit: Duration,
    began: Instant,
    last_frame: watch::Sender<Instant>,
    /// Dropped when the origin no longer works on the body.
    pub(super) origin_busy: Option<watch::Sender<()>>,
    pub(super) reservation: Reservation,
    /// The body is already beyond a limit on memory, so its clients get no time to catch up.
    pub(super) is_surplus: bool,
}

impl Pump {
    /// Also returns the first reader.
    pub(crate) fn new(
        body: BoxBody,
        promised: Option<u64>,
        config: &Config,
        stall_limit: Duration,
    ) -> (Self, Reader) {
        let buffer = Arc::new(Buffer::default());
        let began = Instant::now();
        let reader = Reader::new(&buffer, 0, body.size_hint().exact());
        let pump = Self {
            body: Some(body),
            buffer,
            promised,
            max_body: config.max_body,
            max_body_time: config.max_body_time,
            stall_limit,
            began,
            last_frame: watch::Sender::new(began),
            origin_busy: Some(watch::Sender::new(())),
            reservation: Reservation::default(),
            is_surplus: false,
        };
        (pump, reader)
    }

    /// A pump whose [`relay`](Self::relay) moves a whole body out of memory at once.
    pub(super) fn of_surplus(buffer: Arc<Buffer>, max_body_time: Duration) -> Self {
        let began = Instant::now();
        Self {
            body: None,
            buffer,
            promised: None,
            max_body: 0,
            max_body_time,
            stall_limit: Duration::MAX,
            began,
            last_frame: watch::Sender::new(began),
            origin_busy: None,
            reservation: Reservation::default(),
            is_surplus: true,
        }
    }

    /// Reads at the origin's pace until the body ends or cannot be stored. If this is cancelled, it
    /// can be called again.
    pub(crate) async fn collect(&mut self) -> Collected {
        let deadline = self.began + self.max_body_time;
        loop {
            {
                let state = self.buffer.state.lock();
                match state.end {
                    Some(Err(_)) => return Collected::Broken,
                    _ if state.len > self.max_body as u64 => return Collected::Oversize,
                    Some(Ok(())) => {
                        let chunks = state.chunks.iter().map(|chunk| chunk.data.clone()).collect();
                        return Collected::Whole(chunks, state.trailers.clone().map(Box::new));
                    }
                    None => {}
                }
                let more = 2 * state.in_memory - self.reservation.0;
                self.reservation.0 += more;
                // One body of `max_body` always fits, whatever that setting is.
                let limit = MAX_COLLECTING.max(3 * self.max_body);
                let is_full = COLLECTING.fetch_add(more, Relaxed) + more > limit;
                if (is_full && state.in_memory > ALWAYS_COLLECTED) || Instant::now() >= deadline {
                    return Collected::Oversize;
                }
            }
            let _ = timeout_at(deadline, self.read_frame()).await;
        }
    }

    /// Has the pump read to the end at the origin's pace. Returns `false` if the body breaks, or
    /// stalls for `max_body_time`.
    pub(crate) fn drain(&self) -> impl Future<Output = bool> + use<> {
        let buffer = self.buffer.clone();
        let mut last_frame = self.last_frame.subscribe();
        let limit = self.max_body_time;
        async move {
            buffer.state.lock().is_draining = true;
            buffer.wake_pump.notify_one();
            loop {
                let deadline = *last_frame.borrow_and_update() + limit;
                let has_ended = buffer.state.lock().end.is_some();
                if has_ended
                    || !matches!(timeout_at(deadline, last_frame.changed()).await, Ok(Ok(())))
                {
                    let state = buffer.state.lock();
                    return matches!(state.end, Some(Ok(()))) && state.cut_off == 0;
                }
            }
        }
    }

    /// Resolves when the body has ended, or when its clients set the pace.
    pub(crate) fn origin_idle(&self) -> impl Future<Output = ()> + use<> {
        let busy = self.origin_busy.as_ref().map(watch::Sender::subscribe);
        async {
            if let Some(mut busy) = busy {
                let _ = busy.changed().await;
            }
        }
    }

    pub(super) async fn read_frame(&mut self) {
        tokio::task::coop::consume_budget().await;
        let Some(body) = &mut self.body else { return };
        let next = AssertUnwindSafe(poll_fn(|cx| body.as_mut().poll_frame(cx))).catch_unwind();
        // A body without a length may be a feed, which is quiet for as long as it likes.
        let limit = if self.promised.is_some() { self.stall_limit } else { Duration::MAX };
        let next = timeout(limit, next).await;
        let mut state = self.buffer.state.lock();
        let broken = |why: &str| Some(Err(Some(BoxError::from(why))));
        state.end = match next {
            Ok(Ok(Some(Ok(frame)))) => {
                match frame.into_data() {
                    Ok(data) if data.is_empty() => {}
                    // A small frame may be a slice that keeps a whole read buffer alive.
                    Ok(data) if data.len() < MAX_FRAME_SIZE as usize => {
                        state.push(Bytes::copy_from_slice(&data))
                    }
                    Ok(data) => state.push(data),
                    Err(mut frame) => {
                        if let Some(trailers) = frame.trailers_mut() {
                            copy_values(trailers);
                        }
                        state.trailers = frame.into_trailers().ok();
                    }
                }
                None
            }
            Ok(Ok(None)) if self.promised.is_none_or(|promised| promised == state.len) => {
                Some(Ok(()))
            }
            Ok(Ok(None)) => broken("the response body does not match its Content-Length"),
            Ok(Ok(Some(Err(error)))) => Some(Err(Some(error))),
            Ok(Err(_)) => broken("the response body panicked"),
            Err(_) => broken("the response body stalled"),
        };
        let has_ended = state.end.is_some();
        drop(state);
        if has_ended {
            self.body = None;
            self.origin_busy = None;
        }
        self.last_frame.send_replace(Instant::now());
        self.buffer.wake_readers.notify_waiters();
    }
}

impl Drop for Pump {
    /// The pump may be dropped with its runtime, and its readers must not wait for it.
    fn drop(&mut self) {
        self.buffer.state.lock().end.get_or_insert(Err(None));
        self.buffer.wake_readers.notify_waiters();
    }
}
