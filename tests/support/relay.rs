//! A network between the processes and Redis, with a delay and a limited bandwidth.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until};

const FINEST_SLEEP: Duration = Duration::from_micros(200);

/// Tokio's timers round up to this, so a shorter delay needs a thread that sleeps.
const FINEST_TIMER: Duration = Duration::from_millis(1);

/// One direction of the link, which all connections share.
struct Direction {
    delay: Duration,
    megabits: u32,
    free_at: Mutex<Instant>,
    bytes: AtomicUsize,
}

/// It has a thread of its own, so that a busy test does not slow the network down.
pub struct Relay {
    pub port: u16,
    /// Towards Redis, and back.
    directions: Arc<[Direction; 2]>,
    _stop: oneshot::Sender<()>,
}

impl Relay {
    pub fn to(port: u16, round_trip: Duration, megabits: u32) -> Self {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let direction = |()| Direction {
            delay: round_trip / 2,
            megabits,
            free_at: Instant::now().into(),
            bytes: 0.into(),
        };
        let (directions, (stop, stopped)) = (Arc::new([(); 2].map(direction)), oneshot::channel());
        let relay = Self {
            port: listener.local_addr().unwrap().port(),
            directions: directions.clone(),
            _stop: stop,
        };
        let accept = async move {
            let listener = TcpListener::from_std(listener).unwrap();
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(connect(client, port, directions.clone()));
            }
        };
        std::thread::spawn(|| {
            let runtime =
                tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            runtime.spawn(accept);
            runtime.block_on(stopped)
        });
        relay
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn bytes_from_redis(&self) -> usize {
        self.directions[1].bytes.load(Relaxed)
    }
}

async fn connect(
    client: TcpStream,
    port: u16,
    directions: Arc<[Direction; 2]>,
) -> anyhow::Result<()> {
    let server = TcpStream::connect(("127.0.0.1", port)).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let client = client.into_split();
    let server = server.into_split();
    tokio::select! {
        ended = carry(client.0, server.1, &directions[0]) => ended,
        ended = carry(server.0, client.1, &directions[1]) => ended,
    }
}

async fn carry(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    direction: &Direction,
) -> anyhow::Result<()> {
    let (sent, mut under_way) = mpsc::unbounded_channel();
    let send = async move {
        let mut packet = vec![0; 64 << 10];
        while let len @ 1.. = from.read(&mut packet).await? {
            direction.bytes.fetch_add(len, Relaxed);
            let passed = {
                let mut free_at = direction.free_at.lock();
                *free_at = Instant::now().max(*free_at)
                    + Duration::from_micros(8 * len as u64) / direction.megabits;
                *free_at
            };
            sent.send((passed + direction.delay, packet[..len].to_vec()))?;
            // Timers are no finer than a millisecond, so the link has a queue of a few.
            wait_until(passed - Duration::from_millis(3)).await;
        }
        anyhow::Ok(())
    };
    let receive = async {
        while let Some((arrival, packet)) = under_way.recv().await {
            if (FINEST_SLEEP..FINEST_TIMER).contains(&direction.delay) {
                let left = arrival.saturating_duration_since(Instant::now());
                tokio::task::spawn_blocking(move || std::thread::sleep(left)).await?;
            } else {
                wait_until(arrival).await;
            }
            to.write_all(&packet).await?;
        }
        Ok(())
    };
    tokio::try_join!(send, receive).map(drop)
}

async fn wait_until(time: Instant) {
    if time > Instant::now() + FINEST_SLEEP {
        sleep_until(time).await;
    }
}
