//! Types that change with a deploy, and several types under one key.

use std::collections::BTreeMap;
use std::net::IpAddr;

use futures_util::future::join_all;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tower_stampede::{Cache, Computed, EntryState, Policy};

use crate::support::*;

crate::on_both_stores!(
    a_new_field_is_a_miss_wherever_it_is,
    a_new_field_is_a_miss_where_deserialize_hides_it,
    a_refactoring_keeps_the_entry,
    a_value_that_was_set_opens_for_every_type_that_decodes_it,
    each_type_has_its_own_entry_and_an_invalidation_covers_all,
    a_cold_herd_of_two_types_computes_once_for_each,
    the_second_types_entry_is_refreshed_and_stands_in_for_errors,
    the_second_types_entry_outlives_the_first,
    a_refresh_may_look_at_the_second_types_value,
    a_batch_of_the_second_type_is_loaded_and_refreshed_together,
);

trait Stored: Serialize + DeserializeOwned + Send + Sync + 'static {}

impl<T: Serialize + DeserializeOwned + Send + Sync + 'static> Stored for T {}

#[derive(Serialize, Deserialize)]
struct Old {
    price: u32,
}

#[derive(Serialize, Deserialize)]
struct New {
    price: u32,
    discount: Option<u32>,
}

/// Asks for `key`, whose compute passes `gate` and reads `row` as a `T`. Returns the value as JSON.
async fn ask<T: Stored>(cache: &Cache, key: &str, row: &Value, gate: &Gate) -> Value {
    let value: T = serde_json::from_value(row.clone()).unwrap();
    let gate = gate.clone();
    let compute = async move || {
        gate.pass().await;
        Ok::<_, ()>(value)
    };
    json!(cache.get_or_compute(key, LASTING, compute).await.unwrap())
}

fn product() -> Value {
    json!({ "price": 10, "discount": 2 })
}

/// Runs an old and a new build side by side, and returns the key.
async fn assert_builds_stay_apart<O: Stored, N: Stored>(world: &World, row: Value) -> String {
    let key = std::any::type_name::<N>();
    let gate = Gate::default();
    for _ in 0..2 {
        let old = ask::<O>(&world.cache(), key, &row, &gate).await;
        assert!(!old.to_string().contains("discount"), "{key}");
        assert_eq!(ask::<N>(&world.cache(), key, &row, &gate).await, row, "{key}");
    }
    assert_eq!(gate.calls(), 2, "{key}");
    key.to_owned()
}

async fn assert_get_tells_builds_apart<O: Stored, N: Stored>(world: &World, row: Value) {
    let key = assert_builds_stay_apart::<O, N>(world, row.clone()).await;
    assert_eq!(json!(world.cache().get::<N>(&key).await), row, "{key}");
}

async fn a_new_field_is_a_miss_wherever_it_is(world: World) {
    #[derive(Serialize, Deserialize)]
    enum Offer<T> {
        None,
        Pair(u8, T),
        Named { seller: IpAddr, item: Option<Box<T>> },
    }
    #[derive(Serialize, Deserialize)]
    struct Tree<T> {
        children: Vec<Tree<T>>,
        offer: Offer<T>,
    }
    macro_rules! check {
        ($type:ty, $($row:tt)+) => {{
            type Around<T> = $type;
            let row = json!($($row)+);
            assert_get_tells_builds_apart::<Around<Old>, Around<New>>(&world, row).await;
        }};
    }
    check!(T, product());
    check!(Option<T>, product());
    check!(Vec<T>, [product()]);
    check!(BTreeMap<IpAddr, T>, { "192.0.2.1": product() });
    check!(Vec<(String, IpAddr, T)>, [["a", "192.0.2.1", product()]]);
    check!(Offer<T>, { "Pair": [1, product()] });
    let offer = json!({ "Named": { "seller": "192.0.2.1", "item": product() } });
    check!(Tree<T>, { "children": [{ "children": [], "offer": offer }], "offer": "None" });
}

async fn a_new_field_is_a_miss_where_deserialize_hides_it(world: World) {
    #[derive(Serialize, Deserialize)]
    struct Flat<T> {
        #[serde(flatten)]
        item: T,
    }
    #[derive(Serialize, Deserialize)]
    #[serde(tag = "kind")]
    enum Tagged<T> {
        Item(T),
    }
    #[derive(Serialize, Deserialize)]
    #[serde(untagged)]
    enum Untagged<T> {
        Number(u8),
        Item(T),
    }
    #[derive(Serialize, Deserialize)]
    struct Sparse {
        price: u32,
        #[serde(skip_serializing_if = "Option::is_none")]
        discount: Option<u32>,
    }
    /// Panics at any text but its own.
    #[derive(Serialize, Deserialize)]
    #[serde(from = "String")]
    struct Trusting(String);
    impl From<String> for Trusting {
        fn from(text: String) -> Self {
            assert_eq!(text, "sku");
            Self(text)
        }
    }
    let tagged = json!({ "kind": "Item", "price": 10, "discount": 2 });
    assert_builds_stay_apart::<Flat<Old>, Flat<New>>(&world, product()).await;
    assert_builds_stay_apart::<Untagged<Old>, Untagged<New>>(&world, product()).await;
    assert_builds_stay_apart::<Tagged<Old>, Tagged<New>>(&world, tagged.clone()).await;
    assert_builds_stay_apart::<Tagged<Old>, Tagged<Sparse>>(&world, tagged).await;
    let pair = json!(["sku", product()]);
    assert_builds_stay_apart::<(Trusting, Old), (Trusting, New)>(&world, pair).await;
}

async fn a_refactoring_keeps_the_entry(world: World) {
    #[derive(Serialize, Deserialize)]
    struct Before {
        first: Old,
        second: Old,
        next: Option<Box<Before>>,
    }
    #[derive(Serialize, Deserialize)]
    struct Cents(u32);
    #[derive(Serialize, Deserialize)]
    struct Renamed {
        #[serde(rename = "price")]
        cost: Cents,
    }
    #[derive(Serialize, Deserialize)]
    struct After {
        next: Option<Box<After>>,
        second: Renamed,
        first: Old,
    }
    let row = json!({ "first": product(), "second": product(), "next": null });
    let gate = Gate::default();
    let before = ask::<Before>(&world.cache(), "key", &row, &gate).await;
    assert_eq!(ask::<After>(&world.cache(), "key", &row, &gate).await, before);
    assert_eq!(gate.calls(), 1);
}

async fn a_value_that_was_set_opens_for_every_type_that_decodes_it(world: World) {
    let cache = world.cache();
    let gate = Gate::default();
    ask::<Old>(&cache, "key", &product(), &gate).await;
    ask::<New>(&cache, "key", &product(), &gate).await;
    cache.set("key", LASTING, New { price: 7, discount: Some(1) }).await.unwrap();
    assert_eq!(ask::<String>(&cache, "key", &json!("text"), &gate).await, "text");
    assert_eq!(ask::<Old>(&cache, "key", &product(), &gate).await["price"], 7);
    assert_eq!(ask::<New>(&cache, "key", &product(), &gate).await["discount"], 1);
    assert_eq!(gate.calls(), 3);
}

async fn each_type_has_its_own_entry_and_an_invalidation_covers_all(world: World) {
    let gate = Gate::default();
    for (round, near_size) in [(1, 1 << 20), (2, 0)] {
        let cache = world.cache_with(|cache| cache.near_size(near_size).max_variants(1));
        for _ in 0..10 {
            assert_eq!(ask::<String>(&cache, "key", &json!("text"), &gate).await, "text");
            assert_eq!(ask::<u32>(&cache, "key", &json!(round), &gate).await, round);
            assert_eq!(ask::<i64>(&cache, "key", &json!(-round), &gate).await, -round);
            assert_eq!(ask::<New>(&cache, "key", &product(), &gate).await, product());
        }
        assert_eq!(gate.calls(), 4 * round as usize);
        if near_size > 0 {
            assert_eq!(cache.get::<i64>("key").await, Some(-round));
        }
        assert_eq!(cache.get::<bool>("key").await, None);
        assert_eq!(cache.stats().unreadable_values, 0);
        let shared = cache.get_or_compute_arc::<u32, (), _, _>("key", async || Err(())).await;
        assert_eq!(i64::from(*shared.unwrap()), round);
        assert_eq!(cache.inspect("key").await.unwrap().len(), 4);
        cache.invalidate("key").await.unwrap();
        assert_eq!(cache.inspect("key").await.unwrap(), []);
    }
}

async fn a_cold_herd_of_two_types_computes_once_for_each(world: World) {
    let caches = [world.cache(), world.cache()];
    let gate = Gate::closed();
    let row = product();
    let old = join_all((0..10).map(|index| ask::<Old>(&caches[index % 2], "key", &row, &gate)));
    let new = join_all((0..10).map(|index| ask::<New>(&caches[index % 2], "key", &row, &gate)));
    let open = async {
        until_waiting(&caches, 19).await;
        gate.open();
    };
    let (old, new, ()) = tokio::join!(old, new, open);
    assert_eq!(old, vec![json!({ "price": 10 }); 10]);
    assert_eq!(new, vec![row; 10]);
    assert_eq!(gate.calls(), 2);
}

async fn fill<T: Stored>(cache: &Cache, key: &str, policy: Policy, value: T) -> T {
    cache.get_or_compute(key, policy, async || Ok::<_, ()>(value)).await.unwrap()
}

async fn the_second_types_entry_is_refreshed_and_stands_in_for_errors(world: World) {
    let cache = world.cache_with(|cache| cache.near_size(0));
    let revalidated = Policy::fresh_for(BRIEF).stale_while_revalidate(HOUR);
    let guarded = Policy::fresh_for(BRIEF).stale_if_error(HOUR);
    for (key, policy) in [("revalidated", revalidated), ("guarded", guarded)] {
        fill(&cache, key, guarded, true).await;
        fill(&cache, key, policy, 0_usize).await;
    }
    outlast(BRIEF).await;
    assert_eq!(cache.get_or_compute("guarded", LASTING, async || Err(())).await, Ok(0_usize));
    assert_eq!(cache.get_or_compute("guarded", LASTING, async || Err(())).await, Ok(true));

    let gate = Gate::closed();
    assert_eq!(cache.get("revalidated").await, Some(0_usize));
    assert_eq!(count(&cache, "revalidated", &gate).await, 0);
    gate.open();
    until("it is refreshed", async || count(&cache, "revalidated", &gate).await == 1).await;
    assert_eq!(cache.get_or_compute("revalidated", LASTING, async || Err(())).await, Ok(true));
}

async fn the_second_types_entry_outlives_the_first(world: World) {
    let cache = world.cache_with(|cache| cache.near_ttl(HOUR));
    let gate = Gate::default();
    if let Some(redis) = &world.redis {
        until_listening(redis, 1).await;
    }
    cache.catch_up().await.unwrap();
    fill(&cache, "key", Policy::fresh_for(ms(500)), true).await;
    count(&cache, "key", &gate).await;
    until("the first entry is gone", async || cache.inspect("key").await.unwrap().len() == 1).await;
    assert_eq!(count(&cache, "key", &gate).await, 1);
    assert_eq!(cache.get("key").await, Some(1_usize));
}

async fn a_refresh_may_look_at_the_second_types_value(world: World) {
    let cache = world.cache_with(|cache| cache.track_dependencies(true));
    let policy = LASTING.stale_while_revalidate(HOUR);
    fill(&cache, "key", policy, true).await;
    fill(&cache, "key", policy, 1_u8).await;
    let same = cache.clone();
    let add_one = async move || {
        let old: u8 = same.get("key").await.ok_or("no old value")?;
        Ok::<_, &str>(Computed::new(policy, old + 1))
    };
    assert_eq!(cache.refresh("key", add_one).await, Ok(2));
    let found = cache.inspect("key").await.unwrap();
    assert_eq!(found.iter().filter(|entry| entry.state == EntryState::Fresh).count(), 1);
    assert_eq!(world.cache().get("key").await, Some(2_u8));
    assert_eq!(world.cache().get("key").await, Some(true));
}

async fn a_batch_of_the_second_type_is_loaded_and_refreshed_together(world: World) {
    let cache = world.cache_with(|cache| cache.near_size(0));
    let keys: Vec<_> = (0..20).map(|key| key.to_string()).collect();
    for key in &keys[..15] {
        fill(&cache, key, LASTING, true).await;
    }
    let gate = Gate::default();
    let batch = async |keys: &[String], policy| {
        let gate = gate.clone();
        let load = move |keys: Vec<String>| {
            let gate = gate.clone();
            async move {
                let run = gate.pass().await;
                Ok::<_, ()>(keys.into_iter().map(move |key| (key, run)))
            }
        };
        let values = cache.get_or_compute_many(keys, policy, load).await.unwrap();
        values.into_values().collect::<Vec<usize>>()
    };
    assert_eq!(batch(&keys, Policy::fresh_for(BRIEF).stale_while_revalidate(HOUR)).await, [1; 20]);
    outlast(BRIEF).await;
    until("they are refreshed", async || batch(&keys[..15], LASTING).await == [2; 15]).await;
    assert_eq!(cache.get("0").await, Some(true));
}

#[tokio::test]
async fn two_types_share_a_key_on_a_cluster() {
    let cluster = Cluster::start().await;
    let open =
        || Cache::new(&tower_stampede::Store::open(&cluster.url()).unwrap(), "test").unwrap();
    let gate = Gate::default();
    for calls in [2, 4] {
        for cache in [open(), open()] {
            ask::<Old>(&cache, "key", &product(), &gate).await;
            assert_eq!(ask::<New>(&cache, "key", &product(), &gate).await, product());
        }
        assert_eq!(gate.calls(), calls);
        open().invalidate("key").await.unwrap();
    }
}
