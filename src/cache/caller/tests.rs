use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::store::memory::State;
use crate::store::{Backend, Call, Hub, Reply, StoreError};
use crate::{Cache, CacheBuilder, Policy, Store};

/// A store whose messages are all lost.
struct Mute {
    state: Arc<Mutex<State>>,
    hub: Arc<Hub>,
}

impl Backend for Mute {
    fn call(&self, call: Call) -> BoxFuture<'_, Result<Reply, StoreError>> {
        Box::pin(std::future::ready(self.state.lock().apply(call)))
    }

    fn hub(&self) -> &Arc<Hub> {
        &self.hub
    }
}

fn two_processes(settings: impl Fn(CacheBuilder) -> CacheBuilder) -> [Cache; 2] {
    let state = Arc::new(Mutex::new(State::new(1 << 20)));
    std::array::from_fn(|_| {
        let store =
            Store::with_backend(Mute { state: state.clone(), hub: Arc::new(Hub::direct()) });
        settings(Cache::builder(&store, "test")).build().unwrap()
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
