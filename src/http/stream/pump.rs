//! Reads the origin's body into the buffer, and keeps the buffer within its limits.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::HeaderMap;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};
use tower::BoxError;

use super::buffer::{Buffer, CHUNK_OVERHEAD, MAX_IN_MEMORY, Reader, ReaderRange, State};
use super::spill::{self, MAX_FRAME_SIZE, SpillFile};
use crate::config::Config;
use crate::http::body::BoxBody;
use crate::http::rules::fields::copy_values;

/// The most memory that this process uses for bodies that it collects for storing. Each body counts
/// twice, because its entry is a copy of it.
const MAX_COLLECTING: usize = 256 << 20;

/// A body of this size is collected even beyond `MAX_COLLECTING`, so that large pages cannot keep
/// small ones out of the cache.
const ALWAYS_COLLECTED: usize = 64 << 10;

/// How far the pump reads ahead of the fastest client.
const READ_AHEAD: u64 = 64 << 10;

/// How far the slowest client may fall behind the origin.
const MAX_LAG: u64 = 1 << 30;

/// How long clients have to catch up before a collected body moves to a file.
const CATCH_UP: Duration = Duration::from_secs(1);

/// Once the origin has waited this long for clients in all, they set the pace, and it counts as idle.
const WAIT_FOR_CLIENTS: Duration = Duration::from_millis(100);

/// How often the pump looks for clients that keep files or much memory, and have taken no frame
/// since it last looked.
const STALL_CHECK: Duration = Duration::from_secs(60);

static COLLECTING: AtomicUsize = AtomicUsize::new(0);

/// A share of [`MAX_COLLECTING`].
#[derive(Default)]
struct Reservation(usize);

impl Drop for Reservation {
    fn drop(&mut self) {
        COLLECTING.fetch_sub(self.0, Relaxed);
    }
}

/// Where the readers were at the last look for stalled ones.
struct StallCheck {
    readers: BTreeMap<u64, usize>,
    next_at: Instant,
}

pub(crate) enum Collected {
    Whole(Vec<Bytes>, Option<Box<HeaderMap>>),
    /// The body is too large or too slow to store.
    Oversize,
    Broken,
}

pub(crate) struct Pump {
    /// `None` once the body has ended.
    body: Option<BoxBody>,
    buffer: Arc<Buffer>,
    /// The `Content-Length`.
    promised: Option<u64>,
    max_body: usize,
    max_body_time: Duration,
    /// A body with a `Content-Length` has stalled after this long without data.
    stall_limit: Duration,
    began: Instant,
    last_frame: watch::Sender<Instant>,
    /// Dropped when the origin no longer works on the body.
    origin_busy: Option<watch::Sender<()>>,
    reservation: Reservation,
    /// The body is already beyond a limit on memory, so its clients get no time to catch up.
    is_surplus: bool,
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

    /// Whether [`relay`](Self::relay) has anything to do.
    pub(crate) fn needs_relay(&self) -> bool {
        self.body.is_some() || self.buffer.state.lock().in_memory > MAX_IN_MEMORY
    }

    /// Reads the rest at the pace of the fastest client, for as long as any client is left.
    pub(crate) async fn relay(mut self) {
        let buffer = self.buffer.clone();
        let catch_up_end = Instant::now() + if self.is_surplus { Duration::ZERO } else { CATCH_UP };
        let collected = buffer.state.lock().in_memory;
        let mut stall_check = StallCheck { readers: BTreeMap::new(), next_at: catch_up_end };
        let mut patience = WAIT_FOR_CLIENTS;
        loop {
            let is_catching_up = Instant::now() < catch_up_end;
            let slowest;
            let is_wanted;
            let in_memory;
            let has_files;
            {
                let mut state = buffer.state.lock();
                self.cut_off_stalled(&mut state, &mut stall_check);
                // Clients that were cut off still hold the buffer, so it is emptied before the pump ends.
                slowest = state.reader_range().map_or(state.len, |readers| readers.slowest);
                state.drop_chunks(slowest);
                state.files.retain(|file| file.end() > slowest);
                if state.readers.is_empty() {
                    return;
                }
                is_wanted = self.is_more_wanted(&state);
                in_memory = state.in_memory;
                has_files = !state.files.is_empty();
            }
            if in_memory > MAX_IN_MEMORY + if is_catching_up { collected } else { 0 } {
                if let Err(error) = self.spill(slowest).await {
                    self.wait_or_cut_off(slowest, &error).await;
                }
                continue;
            }
            if in_memory <= MAX_IN_MEMORY {
                self.reservation = Reservation::default();
                if self.body.is_none() && !has_files {
                    return;
                }
            }
            let began = Instant::now();
            let may_go_idle = !is_wanted && self.origin_busy.is_some();
            tokio::select! {
                biased;
                () = self.read_frame(), if is_wanted => {}
                () = buffer.wake_pump.notified() => {}
                () = sleep(patience), if may_go_idle => {}
                () = sleep_until(catch_up_end), if is_catching_up => {}
                () = sleep_until(stall_check.next_at), if !is_wanted || has_files => {}
            }
            if may_go_idle {
                patience = patience.saturating_sub(began.elapsed());
                self.origin_busy.take_if(|_| patience.is_zero());
            }
        }
    }

    /// Without this, clients that never read could fill the disk for good.
    fn cut_off_stalled(&self, state: &mut State, check: &mut StallCheck) {
        let now = Instant::now();
        if now < check.next_at {
            return;
        }
        let is_behind = |offset: &u64| {
            state.len - offset > MAX_IN_MEMORY as u64 / 2
                || state.files.back().is_some_and(|file| *offset < file.end())
        };
        if let Some(offset) = state.unmoved_since(&check.readers).take_while(is_behind).last() {
            let clients = state.cut_off_up_to(offset);
            tracing::warn!(clients, "clients that read nothing for a minute are cut off");
        }
        let keeps_much = !state.files.is_empty() || state.in_memory > MAX_IN_MEMORY;
        // While the body is drained, its clients are not yet allowed to read.
        let is_withheld = state.is_draining && self.body.is_some();
        check.readers =
            if keeps_much && !is_withheld { state.readers.clone() } else { BTreeMap::new() };
        check.next_at = now + STALL_CHECK.max(self.max_body_time);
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

    /// Whether the origin has more to send, and someone is ready for it.
    fn is_more_wanted(&self, state: &State) -> bool {
        let is_caught_up = |readers: ReaderRange| state.len - readers.fastest < READ_AHEAD;
        self.body.is_some() && (state.is_draining || state.reader_range().is_some_and(is_caught_up))
    }

    async fn read_frame(&mut self) {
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

    /// Moves the older chunks to a file.
    async fn spill(&mut self, slowest: u64) -> std::io::Result<()> {
        let append = {
            let state = self.buffer.state.lock();
            if state.len - slowest > MAX_LAG {
                return Err(std::io::Error::other("the client is 1 GiB behind"));
            }
            let mut left = state.in_memory;
            let mut older = Vec::new();
            for chunk in &state.chunks {
                if left <= MAX_IN_MEMORY / 2 {
                    break;
                }
                left -= chunk.data.len() + CHUNK_OVERHEAD;
                older.push(chunk.data.clone());
            }
            let offset = state.chunks.front().map_or(state.len, |chunk| chunk.start);
            SpillFile::append(state.files.back().cloned(), offset, older)
        };
        let file = append.await.inspect_err(spill::warn_of_failure)?;
        let mut state = self.buffer.state.lock();
        state.drop_chunks(file.end());
        if state.files.back().is_none_or(|last| !Arc::ptr_eq(last, &file)) {
            state.files.push_back(file);
        }
        Ok(())
    }

    /// No more can be buffered, so the origin waits for the slowest client. If that client does not
    /// read for `max_body_time` while a faster one waits, the slowest is cut off. The next slowest
    /// go with it if they did not read either, or each of them would cost the others another wait.
    async fn wait_or_cut_off(&mut self, slowest: u64, cause: &std::io::Error) {
        let buffer = &self.buffer;
        let readers_before = buffer.state.lock().readers.clone();
        let has_moved = async {
            while buffer
                .state
                .lock()
                .reader_range()
                .is_some_and(|readers| readers.slowest == slowest)
            {
                buffer.wake_pump.notified().await;
            }
        };
        if timeout(self.max_body_time, has_moved).await.is_ok() {
            return;
        }
        let mut state = buffer.state.lock();
        let is_wanted = self.is_more_wanted(&state);
        if !is_wanted {
            self.origin_busy = None;
        }
        // Memory that other responses need for their fills counts like a faster client.
        let keeps_others_out = self.is_surplus
            || (self.reservation.0 > 0 && COLLECTING.load(Relaxed) > MAX_COLLECTING / 2);
        if (is_wanted || keeps_others_out) && state.readers.contains_key(&slowest) {
            // A reader that is less than half as far behind as the slowest keeps nobody waiting yet.
            let halfway = slowest.midpoint(state.len);
            let stalled =
                state.unmoved_since(&readers_before).take_while(|offset| *offset <= halfway);
            let last_stalled = stalled.last().unwrap_or(slowest);
            let clients = state.cut_off_up_to(last_stalled);
            tracing::warn!(%cause, clients, "clients that stalled are cut off from a shared response");
        }
    }
}

impl Drop for Pump {
    /// The pump may be dropped with its runtime, and its readers must not wait for it.
    fn drop(&mut self) {
        self.buffer.state.lock().end.get_or_insert(Err(None));
        self.buffer.wake_readers.notify_waiters();
    }
}
