//! Relays a body at its clients' pace, and keeps the buffer within its limits meanwhile.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::buffer::{CHUNK_OVERHEAD, MAX_IN_MEMORY, ReaderRange, State};
use super::pump::{COLLECTING, MAX_COLLECTING, Pump, Reservation};
use super::spill::{self, SpillFile};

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

/// Where the readers were at the last look for stalled ones.
struct StallCheck {
    readers: BTreeMap<u64, usize>,
    next_at: Instant,
}

impl Pump {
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

    /// Whether the origin has more to send, and someone is ready for it.
    fn is_more_wanted(&self, state: &State) -> bool {
        let is_caught_up = |readers: ReaderRange| state.len - readers.fastest < READ_AHEAD;
        self.body.is_some() && (state.is_draining || state.reader_range().is_some_and(is_caught_up))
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
