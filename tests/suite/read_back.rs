//! Every caller gets the same value, or else it is not stored.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt::Debug;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tower_stampede::{Cache, Computed};

use crate::support::*;

crate::on_both_stores!(
    an_empty_some_comes_back_wherever_it_is,
    a_null_that_a_field_reads_as_some_stays_so,
    collections_without_an_order_are_stored,
    a_value_that_would_come_back_as_another_is_not_stored,
    the_first_caller_too_gets_the_default_of_a_skipped_field,
);

trait Value: Serialize + DeserializeOwned + Clone + Debug + PartialEq + Send + Sync + 'static {}

impl<T> Value for T where
    T: Serialize + DeserializeOwned + Clone + Debug + PartialEq + Send + Sync + 'static
{
}

/// The calls that compute. Each is also the start of its key.
const CALLS: [&str; 4] = ["plain", "arc", "batch", "refresh"];

async fn compute_by<T: Value>(cache: &Cache, call: &str, key: &str, value: &T) -> T {
    let value = value.clone();
    let computed = Computed::new(LASTING, value.clone());
    let compute = async move || Ok::<_, ()>(computed);
    match call {
        "plain" => cache.get_or_compute_with(key, compute).await.unwrap(),
        "arc" => T::clone(&cache.get_or_compute_arc(key, compute).await.unwrap()),
        "refresh" => cache.refresh(key, compute).await.unwrap(),
        _ => {
            let load = move |keys: Vec<String>| {
                std::future::ready(Ok::<_, ()>([(keys[0].clone(), value.clone())]))
            };
            cache.get_or_compute_many([key], LASTING, load).await.unwrap()[key].clone()
        }
    }
}

async fn assert_all_get<T: Value>(world: &World, value: T, expected: T) {
    let writer = world.cache();
    let reader = world.cache();
    let unique = fastrand::u64(..);
    for call in CALLS {
        let key = format!("{call} {unique}");
        assert_eq!(compute_by(&writer, call, &key, &value).await, expected, "{call}");
        assert_eq!(reader.get(&key).await.as_ref(), Some(&expected), "{call}");
        assert_eq!(compute_by(&reader, "plain", &key, &value).await, expected, "{call}");
    }
    let key = format!("set {unique}");
    writer.set(&key, LASTING, value).await.unwrap();
    assert_eq!(reader.get(&key).await, Some(expected));
    assert_eq!(reader.stats().computes, 0);
}

async fn assert_comes_back<T: Value>(world: &World, value: T) {
    assert_all_get(world, value.clone(), value).await;
}

async fn an_empty_some_comes_back_wherever_it_is(world: World) {
    type Column = Option<Option<u32>>;
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Wrapped(Option<u8>);
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    enum Change {
        Nothing,
        One(Column),
        Two(Column, i128),
        Named { column: Column },
    }
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    #[serde(tag = "kind")]
    enum Tagged {
        Null { column: Column, peer: std::net::IpAddr },
    }
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Row {
        changes: Vec<Change>,
        by_id: BTreeMap<u8, Column>,
        others: (char, f32, f64, i8, u128, bool, Bytes),
        #[serde(flatten)]
        tagged: Tagged,
    }
    assert_comes_back(&world, Some(None::<String>)).await;
    assert_comes_back(&world, Some(())).await;
    assert_comes_back(&world, Some(Wrapped(None))).await;
    assert_comes_back(&world, Some(serde_json::Value::Null)).await;
    assert_comes_back(&world, [None, Some(None), Some(Some(None)), Some(Some(Some(1)))]).await;
    let column = Some(None);
    let row = Row {
        changes: vec![
            Change::Nothing,
            Change::One(column),
            Change::Two(None, i128::MIN),
            Change::Named { column },
        ],
        by_id: [(1, None), (2, column), (3, Some(Some(3)))].into(),
        others: ('é', 0.1, 0.1, -1, u128::MAX, true, Bytes::from_static(b"\xff")),
        tagged: Tagged::Null { column, peer: [192, 0, 2, 1].into() },
    };
    assert_comes_back(&world, row).await;
}

async fn a_null_that_a_field_reads_as_some_stays_so(world: World) {
    fn present<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Option<Option<u8>>, D::Error> {
        Option::deserialize(input).map(Some)
    }
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Patch {
        #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
        column: Option<Option<u8>>,
    }
    let patches = [None, Some(None), Some(Some(1))].map(|column| Patch { column });
    assert_comes_back(&world, patches).await;
}

async fn collections_without_an_order_are_stored(world: World) {
    let set: HashSet<u32> = (0..100).collect();
    let map: HashMap<_, _> = (0..100).map(|id| (id.to_string(), set.clone())).collect();
    assert_comes_back(&world, map).await;
}

async fn assert_is_not_stored<T: Value>(world: &World, value: T) {
    let log = Log::capture();
    let cache = world.cache();
    for call in CALLS {
        let key = format!("{call} {}", fastrand::u64(..));
        for _ in 0..2 {
            assert_eq!(compute_by(&cache, call, &key, &value).await, value, "{call}");
        }
        assert_eq!(cache.get::<T>(&key).await, None, "{call}");
    }
    let lines = log.lines_with("not as it was written");
    assert!(lines.len() == 1 && lines[0].contains(std::any::type_name::<T>()), "{lines:?}");
}

async fn a_value_that_would_come_back_as_another_is_not_stored(world: World) {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Cat {
        name: String,
    }
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Dog {
        name: String,
    }
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Untagged {
        Small(u8),
        Large(u64),
        Cat(Cat),
        Dog(Dog),
        Short { id: u8 },
        Long { id: u8, more: u8 },
    }
    assert_is_not_stored(&world, Untagged::Large(1)).await;
    assert_is_not_stored(&world, vec![Untagged::Dog(Dog { name: "Rex".into() })]).await;
    assert_is_not_stored(&world, BTreeMap::from([(1, Untagged::Long { id: 1, more: 2 })])).await;
    assert_comes_back(&world, [Untagged::Small(1), Untagged::Large(1000)]).await;

    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct WriteOnly {
        #[serde(skip_deserializing)]
        total: u8,
    }
    assert_is_not_stored(&world, Some(WriteOnly { total: 1 })).await;
}

async fn the_first_caller_too_gets_the_default_of_a_skipped_field(world: World) {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Row {
        id: u8,
        #[serde(skip)]
        scratch: u8,
    }
    assert_all_get(&world, vec![Row { id: 1, scratch: 9 }], vec![Row { id: 1, scratch: 0 }]).await;
}
