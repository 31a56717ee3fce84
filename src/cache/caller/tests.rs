use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::store::memory::State;
use crate::store::{Backend, Call, Hub, Reply, StoreError};
use crate::{Cache, Policy, Store};

/// A store whose messages are all lost.
struct Mute {
    state: Mutex<State>,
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

#[tokio::test(start_paused = true)]
async fn a_caller_who_joins_after_the_awaited_value_has_expired_gets_a_new_one() {
    let ms = Duration::from_millis;
    let state = Mutex::new(State::new(1 << 20));
    let store = Store::with_backend(Mute { state, hub: Arc::new(Hub::direct()) });
    let process = || Cache::builder(&store, "test").lease(ms(600)).build().unwrap();
    let holder = process();
    let other = process();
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
