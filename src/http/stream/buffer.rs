//! The part of a body that some client has yet to read, and a client's position in it.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream;
use http::HeaderMap;
use http_body::Frame;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tower::BoxError;

use super::spill::{MAX_FRAME_SIZE, SpillFile};
use crate::http::body::ResponseBody;

/// What a chunk costs beside its bytes, so that tiny chunks are bounded too.
pub(super) const CHUNK_OVERHEAD: usize = 192;

/// Once a body is no longer collected, it keeps this much in memory and the rest in a file.
pub(super) const MAX_IN_MEMORY: usize = 256 << 10;

#[derive(Default)]
pub(super) struct Buffer {
    pub state: Mutex<State>,
    /// Notified when data arrives or the body ends.
    pub wake_readers: Notify,
    /// Notified when the slowest or the fastest reader moves.
    pub wake_pump: Notify,
}

#[derive(Default)]
pub(super) struct State {
    /// The older part of the body.
    pub files: VecDeque<Arc<SpillFile>>,
    /// The newer part.
    pub chunks: VecDeque<Chunk>,
    /// What `chunks` costs.
    pub in_memory: usize,
    /// How many bytes the origin has sent.
    pub len: u64,
    /// How many readers are at each offset.
    pub readers: BTreeMap<u64, usize>,
    /// Readers before this offset fell too far behind, and get an error.
    pub cut_off: u64,
    pub trailers: Option<HeaderMap>,
    /// Set when the body has ended. The first reader to reach an error takes it.
    pub end: Option<Result<(), Option<BoxError>>>,
    /// Whether to read at the origin's pace, and not at that of the fastest reader.
    pub is_draining: bool,
}

pub(super) struct Chunk {
    pub start: u64,
    pub data: Bytes,
}

/// The offsets of the slowest and the fastest reader.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct ReaderRange {
    pub slowest: u64,
    pub fastest: u64,
}

impl Chunk {
    /// The next frame for a reader at `offset`, of at most `max_len` bytes.
    fn frame_at(&self, offset: u64, max_len: u64) -> Bytes {
        let from = (offset - self.start) as usize;
        let to = self.data.len().min(from + max_len as usize);
        // A slice that waits in a stalled connection would keep the chunk alive after its spill.
        if self.data.len() > MAX_IN_MEMORY {
            Bytes::copy_from_slice(&self.data[from..to])
        } else {
            self.data.slice(from..to)
        }
    }
}

impl State {
    pub(super) fn push(&mut self, data: Bytes) {
        let start = self.len;
        self.len += data.len() as u64;
        self.in_memory += data.len() + CHUNK_OVERHEAD;
        self.chunks.push_back(Chunk { start, data });
    }

    /// Frees the chunks that end at or before `offset`.
    pub(super) fn drop_chunks(&mut self, offset: u64) {
        while let Some(chunk) =
            self.chunks.pop_front_if(|chunk| chunk.start + chunk.data.len() as u64 <= offset)
        {
            self.in_memory -= chunk.data.len() + CHUNK_OVERHEAD;
        }
    }

    pub(super) fn reader_range(&self) -> Option<ReaderRange> {
        let slowest = *self.readers.keys().next()?;
        let fastest = *self.readers.keys().next_back()?;
        Some(ReaderRange { slowest, fastest })
    }

    /// The offsets of the slowest readers, as far as none of them has moved since `before`. Readers
    /// only move forward, so nobody below the first difference has read.
    pub(super) fn unmoved_since(&self, before: &BTreeMap<u64, usize>) -> impl Iterator<Item = u64> {
        let unmoved = self.readers.iter().zip(before).take_while(|(now, then)| now == then);
        unmoved.map(|((offset, _), _)| *offset)
    }

    /// Cuts off the readers at or before `offset`, and returns how many they are.
    pub(super) fn cut_off_up_to(&mut self, offset: u64) -> usize {
        self.cut_off = offset + 1;
        let kept = self.readers.split_off(&self.cut_off);
        std::mem::replace(&mut self.readers, kept).into_values().sum()
    }
}

/// Changes each frame before a client gets it, or breaks the client's body off.
pub(crate) type FrameFilter = Arc<dyn Fn(&mut Frame<Bytes>) -> Result<(), BoxError> + Send + Sync>;

/// One client's position. A clone goes on from the same position.
pub(crate) struct Reader {
    buffer: Arc<Buffer>,
    offset: u64,
    /// Where the client's range ends, if it asked for one.
    stop: Option<u64>,
    /// How many bytes the client gets, if that is known.
    pub len: Option<u64>,
    pub filter: Option<FrameFilter>,
    is_done: bool,
}

impl Reader {
    pub(super) fn new(buffer: &Arc<Buffer>, offset: u64, len: Option<u64>) -> Self {
        let reader =
            Self { buffer: buffer.clone(), offset, stop: None, len, filter: None, is_done: false };
        reader.move_count(None, Some(offset));
        reader
    }

    /// A reader of a part of the body, without the trailers.
    pub(super) fn of_range(buffer: &Arc<Buffer>, range: Range<u64>) -> Self {
        let mut reader = Self::new(buffer, range.start, Some(range.end - range.start));
        reader.stop = Some(range.end);
        reader
    }

    pub(crate) fn into_body<B>(self) -> ResponseBody<B> {
        let len = self.len;
        let frames = stream::unfold(self, async |mut reader| Some((reader.next().await?, reader)));
        ResponseBody::streaming(Box::pin(frames), len)
    }

    async fn next(&mut self) -> Option<Result<Frame<Bytes>, BoxError>> {
        let mut frame = self.next_unfiltered().await?;
        if let (Ok(unfiltered), Some(filter)) = (&mut frame, &self.filter)
            && let Err(error) = filter(unfiltered)
        {
            self.is_done = true;
            return Some(Err(error));
        }
        Some(frame)
    }

    async fn next_unfiltered(&mut self) -> Option<Result<Frame<Bytes>, BoxError>> {
        let buffer = self.buffer.clone();
        let max_len = self.stop.map_or(u64::MAX, |stop| stop - self.offset).min(MAX_FRAME_SIZE);
        let data = loop {
            let changed = buffer.wake_readers.notified();
            let file = {
                let mut state = buffer.state.lock();
                if self.is_done || max_len == 0 {
                    return None;
                } else if self.offset < state.cut_off {
                    self.is_done = true;
                    return Some(Err("the client fell too far behind a shared response".into()));
                } else if self.offset == state.len && state.end.is_some() {
                    return self.last_frame(&mut state);
                }
                let index = state.chunks.partition_point(|chunk| chunk.start <= self.offset);
                if let Some(index) = index.checked_sub(1).filter(|_| self.offset < state.len) {
                    break state.chunks[index].frame_at(self.offset, max_len);
                }
                state
                    .files
                    .iter()
                    .find(|file| (file.start..file.end()).contains(&self.offset))
                    .cloned()
            };
            match file {
                Some(file) => match file.read(self.offset, max_len).await {
                    Ok(data) => break data,
                    Err(error) => return Some(Err(error.into())),
                },
                None => changed.await,
            }
        };
        let next = self.offset + data.len() as u64;
        // A reader that was cut off while it read from a file stays where it is, and so fails next.
        if self.move_count(Some(self.offset), Some(next)) {
            self.offset = next;
        }
        Some(Ok(Frame::data(data)))
    }

    fn last_frame(&mut self, state: &mut State) -> Option<Result<Frame<Bytes>, BoxError>> {
        self.is_done = true;
        if let Some(Err(error)) = &mut state.end {
            return Some(Err(error.take().unwrap_or_else(|| "the response body broke off".into())));
        }
        Some(Ok(Frame::trailers(state.trailers.clone()?)))
    }

    /// Returns `false` if the reader was cut off, and no longer counts.
    fn move_count(&self, from: Option<u64>, to: Option<u64>) -> bool {
        let mut state = self.buffer.state.lock();
        let before = state.reader_range();
        if self.offset < state.cut_off {
            return false;
        }
        if let Some(Entry::Occupied(mut count)) = from.map(|from| state.readers.entry(from)) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
        if let Some(to) = to {
            *state.readers.entry(to).or_default() += 1;
        }
        if state.reader_range() != before {
            self.buffer.wake_pump.notify_one();
        }
        true
    }
}

impl Clone for Reader {
    fn clone(&self) -> Self {
        let mut clone = Self::new(&self.buffer, self.offset, self.len);
        clone.stop = self.stop;
        clone.filter.clone_from(&self.filter);
        clone
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.move_count(Some(self.offset), None);
    }
}
