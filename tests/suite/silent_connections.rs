//! One connection goes silent while the server answers on the others. All settings are the defaults.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;
use tower_stampede::{Cache, Lock, Store};

use crate::support::*;

/// A relay that can drop all packets of one connection, as a NAT does that has forgotten it.
struct Nat {
    store: Store,
    state: Arc<State>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct State {
    /// The next connection that sends this goes silent.
    trigger: Mutex<Option<&'static str>>,
    silenced: AtomicUsize,
}

impl Nat {
    async fn to(redis: &Redis) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let store = Store::open(&format!("redis://{}", listener.local_addr().unwrap())).unwrap();
        let state = Arc::new(State::default());
        let shared = state.clone();
        let port = redis.port;
        let task = tokio::spawn(async move {
            let mut relays = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                relays.spawn(relay(client, port, shared.clone()));
            }
        });
        until("it connects", async || store.check().await.is_ok()).await;
        Self { store, state, _task: AbortOnDropHandle::new(task) }
    }

    fn cache(&self) -> Cache {
        Cache::new(&self.store, "test").unwrap()
    }

    fn silence_the_sender_of(&self, text: &'static str) {
        *self.state.trigger.lock() = Some(text);
    }

    fn silenced(&self) -> usize {
        self.state.silenced.load(SeqCst)
    }
}

async fn relay(mut client: TcpStream, port: u16, state: Arc<State>) -> anyhow::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", port)).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let mut asked = vec![0; 1 << 16];
    let mut answered = vec![0; 1 << 16];
    loop {
        tokio::select! {
            len = client.read(&mut asked) => {
                let bytes = &asked[..len?];
                anyhow::ensure!(!bytes.is_empty());
                let is_sent = |text: &mut &str| String::from_utf8_lossy(bytes).contains(*text);
                if state.trigger.lock().take_if(is_sent).is_some() {
                    state.silenced.fetch_add(1, SeqCst);
                    return std::future::pending().await;
                }
                server.write_all(bytes).await?;
            }
            len = server.read(&mut answered) => {
                let bytes = &answered[..len?];
                anyhow::ensure!(!bytes.is_empty());
                client.write_all(bytes).await?;
            }
        }
    }
}

#[tokio::test]
async fn a_lease_outlives_the_connection_of_its_renewals() {
    let redis = Redis::start().await;
    let nat = Nat::to(&redis).await;
    let caches = [nat.cache(), Cache::new(&redis.store(), "test").unwrap()];
    let gate = Gate::closed();
    let holder = count(&caches[0], "key", &gate);
    gate.reached(1).await;
    let waiter = count(&caches[1], "key", &gate);
    nat.silence_the_sender_of(":lease:");
    let other_traffic = async {
        loop {
            caches[0].get::<u8>("other").await;
            outlast(ms(20)).await;
        }
    };
    tokio::select! {
        () = outlast(ms(3500)) => {}
        () = other_traffic => {}
    }
    assert_eq!((nat.silenced(), gate.calls()), (1, 1));
    gate.open();
    assert_eq!((holder.await, waiter.await), (1, 1));
}

#[tokio::test]
async fn a_silent_connection_of_a_quiet_process_is_no_outage() {
    let redis = Redis::start().await;
    let nat = Nat::to(&redis).await;
    nat.silence_the_sender_of("lock:room");
    assert!(Lock::new(&nat.store, "room").try_acquire().await.unwrap().is_some());
    assert_eq!(nat.silenced(), 1);
}

#[tokio::test]
async fn a_fill_outlives_the_connection_of_small_values_or_of_pieces() {
    for len in [100, 1 << 20] {
        let redis = Redis::start().await;
        let nat = Nat::to(&redis).await;
        // The waiter gives up well before a call would.
        let other = Cache::builder(&redis.store(), "test").wait(secs(5)).build().unwrap();
        let cache = nat.cache();
        let gate = Gate::closed();
        let ask = async |cache: &Cache| {
            let gate = gate.clone();
            let compute = async move || {
                gate.pass().await;
                Ok::<_, ()>(Bytes::from("value".repeat(len / 5)))
            };
            cache.get_or_compute("key", LASTING, compute).await.unwrap().len()
        };
        let (held, waited) = tokio::join!(ask(&cache), async {
            gate.reached(1).await;
            nat.silence_the_sender_of("valuevalue");
            gate.open();
            ask(&other).await
        });
        assert_eq!((held, nat.silenced(), gate.calls()), (waited, 1, 1));
        assert_eq!(cache.stats().redis_errors, 0);
    }
}

#[tokio::test]
async fn reads_outlive_the_connection_of_small_values_or_of_pieces() {
    let redis = Redis::start().await;
    let value = Bytes::from(vec![7; 1 << 20]);
    Cache::new(&redis.store(), "test").unwrap().set("key", LASTING, value.clone()).await.unwrap();
    // The second is the offset of the first piece.
    for text in ["MGET", "65536"] {
        let nat = Nat::to(&redis).await;
        let cache = nat.cache();
        nat.silence_the_sender_of(text);
        let read = tokio::time::timeout(secs(5), cache.get::<Bytes>("key")).await;
        assert!(read.expect(text) == Some(value.clone()));
        assert_eq!((nat.silenced(), cache.stats().redis_errors), (1, 0));
    }
}

#[tokio::test]
async fn a_silent_subscriber_is_replaced_within_a_lease() {
    let redis = Redis::start().await;
    let nat = Nat::to(&redis).await;
    let _cache = nat.cache();
    let subscribers = || redis.subscribers("stampede:1:test:invalidated");
    until("it listens", async || subscribers() == 1).await;
    nat.silence_the_sender_of("PING");
    until("it is silent", async || nat.silenced() == 1).await;
    // Redis still counts the silent one.
    let replaced = until("another listens", async || subscribers() == 2);
    tokio::time::timeout(secs(3), replaced).await.unwrap();
}

#[tokio::test]
async fn a_lock_whose_reply_was_slow_is_renewed_in_time() {
    let redis = Redis::start().await;
    let wire = Wire::to(&redis).await;
    let lock = Lock::new(&wire.store, "room");
    wire.hold_replies_with("won");
    // The lease is 3 s. A third of it after this reply, it has run out.
    let (guard, ()) = tokio::join!(lock.try_acquire(), async {
        wire.a_reply_is_held().await;
        outlast(ms(2050)).await;
        wire.release_replies();
    });
    outlast(ms(1100)).await;
    assert_eq!(guard.unwrap().unwrap().release().await, Ok(true));
}
