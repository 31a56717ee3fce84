//! What happens just beyond the limits on memory and temporary files.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{join, join_all};
use futures_util::{StreamExt, stream};
use http_body::Frame;
use http_body_util::{BodyExt, Empty, StreamBody};
use parking_lot::Mutex;
use tokio::runtime::Builder;
use tokio::time::{Instant, sleep};
use tower::BoxError;

use super::buffer::Reader;
use super::pump::{Collected, Pump};
use super::spill::{ON_DISK, SpillFile};
use super::whole::{PINNED, WholeBody};
use crate::config::Config;
use crate::http::body::ResponseBody;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
const AT_ONCE: Duration = Duration::ZERO;

/// Runs a test on a paused clock, as if other responses had `bytes` in temporary files.
fn with_on_disk(bytes: u64, test: impl Future<Output = ()>) {
    // `ON_DISK` is global, so the lock is held until the runtime and its files are dropped.
    static LOCK: Mutex<()> = Mutex::new(());
    let _lock = LOCK.lock();
    ON_DISK.store(bytes, Relaxed);
    Builder::new_current_thread().enable_time().start_paused(true).build().unwrap().block_on(test);
    assert_eq!(ON_DISK.load(Relaxed), bytes);
}

fn mebibyte() -> Bytes {
    vec![7; MIB as usize].into()
}

/// Starts on a body that is too large to store, with the default limits.
async fn oversize(chunk: Bytes, len: u64) -> (Pump, Reader) {
    let count = len as usize / chunk.len();
    let frames = stream::repeat(chunk).take(count).map(|chunk| Ok(Frame::data(chunk)));
    let body = Box::pin(StreamBody::new(frames));
    let (mut pump, reader) = Pump::new(body, None, &Config::default(), Duration::MAX);
    assert!(matches!(pump.collect().await, Collected::Oversize));
    (pump, reader)
}

struct Client {
    body: ResponseBody<Empty<Bytes>>,
    offset: u64,
}

impl Client {
    async fn at(reader: &Reader, offset: u64) -> Self {
        let mut client = Self { body: reader.clone().into_body(), offset: 0 };
        client.read_to(offset).await;
        client
    }

    async fn read_to(&mut self, offset: u64) {
        while self.offset < offset {
            self.read_frame().await.unwrap().unwrap();
        }
    }

    async fn read_frame(&mut self) -> Option<Result<u64, BoxError>> {
        let len = self.body.frame().await?.map(|frame| frame.data_ref().unwrap().len() as u64);
        Some(len.inspect(|len| self.offset += len))
    }

    /// Returns the body's length, or `None` if the client was cut off.
    async fn finish(mut self, time_per_mib: Duration) -> Option<u64> {
        while let Some(len) = self.read_frame().await {
            let pause = time_per_mib.mul_f64(len.ok()? as f64 / MIB as f64);
            if !pause.is_zero() {
                sleep(pause).await;
            }
        }
        Some(self.offset)
    }
}

/// Shares a body among clients that start at these offsets.
async fn share<const N: usize>(len: u64, offsets: [u64; N]) -> [Client; N] {
    let (pump, reader) = oversize(mebibyte(), len).await;
    let clients = join_all(offsets.map(|offset| Client::at(&reader, offset))).await;
    tokio::spawn(pump.relay());
    clients.try_into().ok().unwrap()
}

#[test]
fn concurrent_writes_keep_to_the_limit_on_disk() {
    with_on_disk(4 * GIB - 3 * MIB, async {
        let chunk = mebibyte();
        let files =
            join_all((0..50).map(|_| SpillFile::append(None, 0, vec![chunk.clone()]))).await;
        assert_eq!(files.iter().flatten().count(), 3);
    });
}

#[test]
fn with_the_disk_full_stalled_clients_do_not_cost_a_wait_each() {
    with_on_disk(4 * GIB, async {
        let offsets = [0, 0, 1, 2, 3, 4, 5, 6, 7].map(|count| count * MIB);
        let [fast, stalled @ ..] = share(40 * MIB, offsets).await;
        let began = Instant::now();
        assert_eq!(fast.finish(AT_ONCE).await, Some(40 * MIB));
        assert!(began.elapsed() < 3 * Config::default().max_body_time, "{:?}", began.elapsed());
        for client in stalled {
            assert_eq!(client.finish(AT_ONCE).await, None);
        }
    });
}

#[test]
fn a_client_that_pauses_near_the_end_is_not_cut_off_with_a_stalled_one() {
    with_on_disk(4 * GIB, async {
        let [stalled, paused, fast] = share(20 * MIB, [0, 8 * MIB, 9 * MIB]).await;
        let fast = tokio::spawn(fast.finish(AT_ONCE));
        sleep(Duration::from_secs(7)).await;
        assert_eq!(stalled.finish(AT_ONCE).await, None);
        assert_eq!(paused.finish(AT_ONCE).await, Some(20 * MIB));
        assert_eq!(fast.await.unwrap(), Some(20 * MIB));
    });
}

#[test]
fn clients_that_move_to_each_others_places_are_not_taken_for_stalled() {
    with_on_disk(4 * GIB, async {
        let [stalled, mut first, mut second, fast] =
            share(20 * MIB, [0, MIB, 2 * MIB, 9 * MIB]).await;
        let fast = tokio::spawn(fast.finish(AT_ONCE));
        // The pump begins to wait after one second, and cuts off after five more.
        sleep(Duration::from_secs(3)).await;
        join(first.read_to(2 * MIB), second.read_to(3 * MIB)).await;
        sleep(Duration::from_secs(4)).await;
        let lens = join_all([stalled, first, second].map(|client| client.finish(AT_ONCE))).await;
        assert_eq!(lens, [None, Some(20 * MIB), Some(20 * MIB)]);
        assert_eq!(fast.await.unwrap(), Some(20 * MIB));
    });
}

#[test]
fn a_client_that_takes_long_over_one_large_chunk_has_not_stalled() {
    with_on_disk(4 * GIB, async {
        let [slow, fast] = share(20 * MIB, [0, 0]).await;
        let lens = join_all([slow.finish(Duration::from_secs(12)), fast.finish(AT_ONCE)]).await;
        assert_eq!(lens, [Some(20 * MIB); 2]);
    });
}

#[test]
fn clients_that_were_cut_off_keep_no_part_of_the_body() {
    with_on_disk(4 * GIB, async {
        let chunk = mebibyte();
        let (pump, _stalled) = oversize(chunk.clone(), 20 * MIB).await;
        let (is_whole, ()) = join(pump.drain(), pump.relay()).await;
        assert!(!is_whole && chunk.is_unique());
    });
}

#[test]
fn a_client_may_fall_a_gibibyte_behind_and_no_further() {
    with_on_disk(0, async {
        // For its first second, a body may also keep in memory what was collected of it.
        for (len, is_served) in [(GIB, true), (GIB + 16 * MIB, false)] {
            let [stalled, fast] = share(len, [0, 0]).await;
            assert_eq!(fast.finish(AT_ONCE).await, Some(len));
            assert_eq!(stalled.finish(AT_ONCE).await, is_served.then_some(len));
        }
    });
}

#[test]
fn a_stalled_client_loses_a_finished_bodys_files_and_a_slow_one_does_not() {
    with_on_disk(0, async {
        let [stalled, slow, fast] = share(20 * MIB, [0, 0, 0]).await;
        assert_eq!(fast.finish(AT_ONCE).await, Some(20 * MIB));
        // Each frame takes 30 s.
        assert_eq!(slow.finish(Duration::from_secs(240)).await, Some(20 * MIB));
        assert_eq!(ON_DISK.load(Relaxed), 0);
        assert_eq!(stalled.finish(AT_ONCE).await, None);
    });
}

#[test]
fn small_frames_and_trailers_keep_no_read_buffer_alive() {
    with_on_disk(0, async {
        let read_buffer = mebibyte();
        let text = Bytes::from(vec![b'x'; 8192]);
        let value = http::HeaderValue::from_maybe_shared(text.slice(..5)).unwrap();
        let trailers = [(http::header::ETAG, value)].into_iter().collect();
        let frames = [Frame::data(read_buffer.slice(..50)), Frame::trailers(trailers)];
        let body = Box::pin(StreamBody::new(stream::iter(frames.map(Ok))));
        let (mut pump, _reader) = Pump::new(body, None, &Config::default(), Duration::MAX);
        let collected = pump.collect().await;
        assert!(matches!(collected, Collected::Whole(_, Some(_))));
        assert!(read_buffer.is_unique() && text.is_unique());
    });
}

#[test]
fn beyond_the_limit_on_pinned_bodies_a_large_one_moves_to_a_file() {
    type Sent = crate::ResponseBody<Empty<Bytes>>;
    with_on_disk(0, async {
        let config = &Config::default();
        let filler = Bytes::from(vec![0; 128 << 20]);
        let stalled: Sent = WholeBody::new(filler, None).send(config);

        let data: Bytes = (0..MIB).map(|index| (index % 251) as u8).collect();
        let body = WholeBody::new(data.clone(), None);
        let mut whole: Sent = body.send(config);
        let part: Sent = body.send_range(1000..300_000, config);
        let first = whole.frame().await.unwrap().unwrap().into_data().unwrap();
        sleep(Duration::from_secs(2)).await;
        assert_eq!(ON_DISK.load(Relaxed), 0, "the near cache still has the body");

        drop(body);
        sleep(Duration::from_millis(1)).await;
        assert!(data.is_unique());
        assert_eq!([first, whole.collect().await.unwrap().to_bytes()].concat(), data);
        assert_eq!(part.collect().await.unwrap().to_bytes(), data[1000..300_000]);

        drop(stalled);
        assert_eq!(PINNED.load(Relaxed), 0);
    });
}
