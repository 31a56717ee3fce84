use std::future::ready;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::cache::{Cache, CacheBuilder};
use crate::policy::Policy;
use crate::redis::Hub;
use crate::store::memory::State;
use crate::store::{Backend, Call, Name, Reply, Store, StoreError, StoreErrorKind};
use crate::values::Computed;

/// A store whose messages are all lost.
struct Mute {
    state: Arc<Mutex<State>>,
    hub: Arc<Hub>,
    faults: Arc<Faults>,
}

#[derive(Default)]
struct Faults {
    /// As on a cluster whose shard with the generation fails.
    hides_generation: AtomicBool,
    /// The next read finds no entry, as if it had overtaken the fill.
    hides_entry: AtomicBool,
}

impl Backend for Mute {
    fn call(&self, call: Call) -> BoxFuture<'_, Result<Reply, StoreError>> {
        let Faults { hides_generation, hides_entry } = &*self.faults;
        if matches!(call, Call::ReadGeneration(_) | Call::KeepGeneration { .. })
            && hides_generation.load(SeqCst)
        {
            return Box::pin(ready(Err(StoreError::new(StoreErrorKind::Refused, "it is busy"))));
        }
        let mut reply = self.state.lock().apply(call);
        if let Ok(Reply::Found(found)) = &mut reply
            && hides_entry.swap(false, SeqCst)
        {
            found.stored.clear();
        }
        Box::pin(ready(reply))
    }

    fn is_one_server(&self) -> bool {
        false
    }

    fn hub(&self) -> &Arc<Hub> {
        &self.hub
    }
}

fn two_processes(settings: impl Fn(CacheBuilder) -> CacheBuilder) -> [Cache; 2] {
    two_stores(&Arc::default())
        .map(|store| settings(Cache::builder(&store, "test")).build().unwrap())
}

fn two_stores(faults: &Arc<Faults>) -> [Store; 2] {
    let state = Arc::new(Mutex::new(State::new(1 << 20)));
    std::array::from_fn(|_| {
        Store::with_backend(Mute {
            state: state.clone(),
            hub: Arc::new(Hub::direct()),
            faults: faults.clone(),
        })
    })
}

#[tokio::test(start_paused = true)]
async fn a_caller_who_joins_after_the_awaited_value_has_expired_gets_a_new_one() {
    let ms = Duration::from_millis;
    let [holder, other] = two_processes(|cache| cache.lease(ms(600)));
    let ask = async |cache: &Cache, arrival: u64| {
        sleep(ms(arrival)).await;
        let compute = async move || {
            sleep(ms(100)).await;
            Ok::<_, ()>(arrival)
        };
        cache.get_or_compute("key", Policy::fresh_for(ms(10)), compute).await.unwrap()
    };

    // The value expires after 110 ms, and the other process finds it at its poll, after 325 ms.
    let values = tokio::join!(ask(&holder, 0), ask(&other, 50), ask(&other, 200));
    assert_eq!(values, (0, 0, 200));
}

#[tokio::test(start_paused = true)]
async fn a_caller_turns_down_its_near_copy_and_the_stored_value_and_the_one_under_way() {
    let ms = Duration::from_millis;
    let [writer, reader] = two_processes(|cache| cache.serve_marked_stale(false));
    let ask = async |cache: &Cache, value: u8| {
        let policy = Policy::fresh_for(ms(60_000)).stale_while_revalidate(ms(60_000));
        let compute = async move || {
            sleep(ms(100)).await;
            Ok::<_, ()>(value)
        };
        cache.get_or_compute("key", policy, compute).await.unwrap()
    };
    ask(&writer, 0).await;
    writer.mark_stale("key").await.unwrap();
    assert_eq!(reader.get::<u8>("key").await, None);
    ask(&writer, 1).await;
    writer.mark_stale("key").await.unwrap();

    let after_a_mark = async {
        sleep(ms(10)).await;
        writer.mark_stale("key").await.unwrap();
        ask(&reader, 3).await
    };
    assert_eq!(tokio::join!(ask(&writer, 2), after_a_mark), (2, 3));
}

#[tokio::test(start_paused = true)]
async fn a_fill_that_could_not_look_for_a_clear_is_not_covered_by_the_proof() {
    let secs = Duration::from_secs;
    let faults = Arc::default();
    let [holder, writer] = two_stores(&faults).map(|store| Cache::new(&store, "test").unwrap());
    let policy = Policy::fresh_for(secs(600));
    holder.set("keeps the heartbeats going", policy, 0).await.unwrap();
    // This is long enough for the heartbeats to give up on the clear's message.
    let compute = async move || {
        sleep(secs(5)).await;
        Ok::<_, ()>(1_u8)
    };
    let clear = async {
        sleep(secs(1)).await;
        writer.clear().await.unwrap();
        faults.hides_generation.store(true, SeqCst);
    };
    let (value, ()) = tokio::join!(holder.get_or_compute("key", policy, compute), clear);
    assert_eq!(value, Ok(1));
    faults.hides_generation.store(false, SeqCst);

    sleep(secs(2)).await;
    assert!(holder.stats().has_proof);
    assert_eq!(holder.get::<u8>("key").await, None);
}

#[tokio::test(start_paused = true)]
async fn a_refresh_also_turns_down_an_earlier_compute_that_had_no_lease() {
    let ms = Duration::from_millis;
    let [own, other] = two_processes(|cache| cache.max_body(1024).pass_for(ms(100)));
    let policy = Policy::fresh_for(ms(60_000)).stale_while_revalidate(ms(60_000));
    let refresh = async |cache: &Cache, arrival: u64, length: u64| {
        sleep(ms(arrival)).await;
        let compute = async move || {
            sleep(ms(length)).await;
            Ok::<_, ()>(Computed::new(policy, arrival.to_string()))
        };
        cache.refresh("key", compute).await.unwrap()
    };
    own.set("key", policy, "stored".to_owned()).await.unwrap();
    // For `pass_for` after this, a process does not wait for the holder of the lease.
    let large = Computed::new(policy, "large".repeat(1024));
    own.refresh("key", async || Ok::<_, ()>(large)).await.unwrap();

    let (.., last) =
        tokio::join!(refresh(&other, 10, 500), refresh(&own, 20, 200), refresh(&own, 50, 10));
    assert_eq!(last, "50");
}

#[tokio::test(start_paused = true)]
async fn a_read_that_overtakes_the_fill_causes_no_second_compute() {
    let faults = Arc::default();
    let [cache, _] = two_stores(&faults).map(|store| Cache::new(&store, "test").unwrap());
    let minute = Duration::from_secs(60);
    let policy = Policy::fresh_for(minute).stale_if_error(minute);
    let ask = |key, value: u8| cache.get_or_compute(key, policy, async move || Ok::<_, ()>(value));
    ask("starts the heartbeats", 0).await.unwrap();
    sleep(Duration::from_secs(1)).await;
    ask("key", 1).await.unwrap();

    // The near copy is now taken for evicted, and is only a fallback.
    faults.hides_entry.store(true, SeqCst);
    cache.engine.parts.reader.read(&Name::of_value("key").target(&cache.engine.namespace)).await;
    faults.hides_entry.store(true, SeqCst);
    assert_eq!(ask("key", 2).await, Ok(1));
}
