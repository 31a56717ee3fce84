//! Temporary files for the part of a body that slow clients have yet to read.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::task::spawn_blocking;

/// The most that all temporary files of this process may hold.
const MAX_ON_DISK: u64 = 4 << 30;

/// A body goes on in a new file beyond this size, so that the files that were read can be deleted.
const FILE_SIZE: u64 = 64 << 20;

/// The most that a client gets in one frame. The pump sees a client's progress only when it takes a
/// frame, so a slow client would seem to have stalled while it received a much larger one.
pub(super) const MAX_FRAME_SIZE: u64 = 128 << 10;

pub(super) static ON_DISK: AtomicU64 = AtomicU64::new(0);

/// Room within [`MAX_ON_DISK`]. It is taken before a write, so that concurrent writes cannot exceed
/// the limit, and is given back if the write fails.
struct DiskReservation(u64);

impl DiskReservation {
    fn take(len: u64) -> io::Result<Self> {
        let add = |held: u64| Some(held + len).filter(|total| *total <= MAX_ON_DISK);
        match ON_DISK.fetch_update(Relaxed, Relaxed, add) {
            Ok(_) => Ok(Self(len)),
            Err(_) => Err(io::Error::other("temporary files already hold 4 GiB")),
        }
    }
}

impl Drop for DiskReservation {
    fn drop(&mut self) {
        ON_DISK.fetch_sub(self.0, Relaxed);
    }
}

/// Logs that a temporary file could not be written, at most once a minute.
pub(super) fn warn_of_failure(error: &io::Error) {
    static LOGGED: Mutex<Option<Instant>> = Mutex::new(None);
    let mut logged = LOGGED.lock();
    if logged.is_none_or(|logged| logged.elapsed() >= Duration::from_secs(60)) {
        *logged = Some(Instant::now());
        tracing::warn!(
            %error,
            directory = %tempfile::env::temp_dir().display(),
            "cannot write a temporary file, so slow clients may be cut off; check TMPDIR"
        );
    }
}

/// A file without a name, which holds a body from the offset `start` on.
pub(super) struct SpillFile {
    pub start: u64,
    len: AtomicU64,
    file: Mutex<File>,
}

impl SpillFile {
    pub(super) fn end(&self) -> u64 {
        self.start + self.len.load(Relaxed)
    }

    /// Writes the chunks, which begin at `offset`, to the end of `last` or to a new file.
    pub(super) async fn append(
        last: Option<Arc<Self>>,
        offset: u64,
        chunks: Vec<Bytes>,
    ) -> io::Result<Arc<Self>> {
        let len: u64 = chunks.iter().map(|chunk| chunk.len() as u64).sum();
        let reservation = DiskReservation::take(len)?;
        let write = move || {
            let spill =
                match last.filter(|last| last.end() == offset && offset - last.start < FILE_SIZE) {
                    Some(last) => last,
                    None => Arc::new(Self {
                        start: offset,
                        len: 0.into(),
                        file: tempfile::tempfile()?.into(),
                    }),
                };
            let mut file = spill.file.lock();
            file.seek(SeekFrom::Start(offset - spill.start))?;
            let mut writer = io::BufWriter::new(&mut *file);
            for chunk in &chunks {
                writer.write_all(chunk)?;
            }
            writer.flush()?;
            drop(writer);
            drop(file);
            spill.len.fetch_add(len, Relaxed);
            // From here on the file gives these bytes back, when it is dropped.
            std::mem::forget(reservation);
            Ok(spill)
        };
        spawn_blocking(write).await?
    }

    pub(super) async fn read(self: Arc<Self>, offset: u64, max_len: u64) -> io::Result<Bytes> {
        let read = move || {
            let mut data = vec![0; (self.end() - offset).min(max_len) as usize];
            let mut file = self.file.lock();
            file.seek(SeekFrom::Start(offset - self.start))?;
            file.read_exact(&mut data)?;
            Ok(data.into())
        };
        spawn_blocking(read).await?
    }
}

impl Drop for SpillFile {
    fn drop(&mut self) {
        ON_DISK.fetch_sub(*self.len.get_mut(), Relaxed);
    }
}
