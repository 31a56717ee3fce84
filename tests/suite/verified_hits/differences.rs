//! What counts as a difference.

use std::collections::{HashMap, HashSet};
use std::io::Write;

use axum::response::{IntoResponse, Response};
use flate2::Compression;
use flate2::write::GzEncoder;
use http::StatusCode;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::reader::*;
use super::{checking, in_memory};
use crate::support::*;

/// Repeats `read` until ten hits are the same or one is an alarm. Returns the alarm's `differs`.
async fn difference(cache: &tower_stampede::Cache, read: impl AsyncFn()) -> Option<String> {
    let log = Log::capture();
    until("there is a result", async || {
        read().await;
        verified(cache, "same") >= 10 || alarms(cache) > 0
    })
    .await;
    let warning = log.lines_with("differs=").pop()?;
    Some(warning.split_once("differs=\"")?.1.split('"').next()?.to_owned())
}

/// `answer` gets the number of its call.
async fn of_values<T>(answer: fn(usize) -> T) -> Option<String>
where
    T: Serialize + DeserializeOwned + Send + 'static,
{
    let cache = in_memory(checking);
    let gate = Gate::default();
    difference(&cache, async || {
        let gate = gate.clone();
        let compute = async move || Ok::<_, ()>(answer(gate.pass().await));
        cache.get_or_compute("key", LASTING, compute).await.unwrap();
    })
    .await
}

async fn of_pages(answer: fn(usize) -> Response) -> Option<String> {
    let world = World::new(false, http::Version::HTTP_11).await;
    let site = world.site_with(checking, Site::layer, move |call, _| answer(call));
    difference(&site.caches[0], async || drop(site.get("/").await)).await
}

fn gzip(text: &str, level: u32) -> Response {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::new(level));
    encoder.write_all(text.repeat(100).as_bytes()).unwrap();
    let headers = [("content-encoding", "gzip"), ("content-type", "text/plain; charset=utf-8")];
    (headers, encoder.finish().unwrap()).into_response()
}

fn json(text: &'static str) -> Response {
    ([("content-type", "application/json")], text).into_response()
}

#[tokio::test(start_paused = true)]
async fn the_order_of_a_map_or_a_set_is_no_difference() {
    assert_eq!(of_values(|_| (0..50).zip(0..).collect::<HashMap<u8, u8>>()).await, None);
    assert_eq!(of_values(|_| vec![(0..50).collect::<HashSet<u8>>()]).await, None);
    assert_eq!(of_values(|_| HashSet::from([1, 2])).await, None);
}

#[tokio::test(start_paused = true)]
async fn the_order_of_a_list_and_a_missing_row_are_differences() {
    let reordered = of_values(|call| if call == 1 { vec![1, 2] } else { vec![2, 1] }).await;
    assert_eq!(reordered.unwrap(), "order of a list");
    assert_eq!(of_values(|call| (call == 1).then_some(7)).await.unwrap(), "value");
    let swapped = |call| HashMap::from([(1, call == 1), (2, call != 1)]);
    assert_eq!(of_values(swapped).await.unwrap(), "value");
}

#[tokio::test(start_paused = true)]
async fn a_key_that_a_batch_now_leaves_out_is_outdated() {
    let cache = in_memory(checking);
    let gate = Gate::default();
    let read = async || {
        let gate = gate.clone();
        let load = move |keys: Vec<String>| {
            let gate = gate.clone();
            async move {
                let is_first = gate.pass().await == 1;
                let rows = keys.into_iter().filter(move |key| is_first || key == "kept");
                Ok::<_, ()>(rows.map(|key| (key, 7)))
            }
        };
        cache.get_or_compute_many(["kept", "deleted"], LASTING, load).await.unwrap()
    };
    until_verified(&cache, "outdated", async || drop(read().await)).await;
    assert_eq!(read().await, HashMap::from([("kept".to_owned(), 7)]));
    assert_eq!(alarms(&cache), 1);
}

#[tokio::test]
async fn headers_about_one_response_are_no_difference() {
    let answer = |call: usize| {
        let date = format!("Thu, 01 Jan 2099 00:00:{:02} GMT", call % 60);
        ([("date", date), ("x-request-id", call.to_string())], "page").into_response()
    };
    assert_eq!(of_pages(answer).await, None);
}

#[tokio::test]
async fn compression_and_the_order_of_a_json_map_are_no_difference() {
    assert_eq!(of_pages(|call| gzip("page", if call == 1 { 0 } else { 9 })).await, None);
    let compressed_later =
        |call| if call == 1 { "page".repeat(100).into_response() } else { gzip("page", 9) };
    assert_eq!(of_pages(compressed_later).await, None);
    let map = |call| json(if call == 1 { r#"{"a":1,"b":2}"# } else { r#"{"b":2,"a":1}"# });
    assert_eq!(of_pages(map).await, None);
}

#[tokio::test]
async fn a_compressed_body_and_the_order_of_a_json_list_are_compared() {
    let compressed = of_pages(|call| gzip(if call == 1 { "old" } else { "new" }, 9)).await;
    assert_eq!(compressed.unwrap(), "body");
    let list = of_pages(|call| json(if call == 1 { "[1,2]" } else { "[2,1]" })).await;
    assert_eq!(list.unwrap(), "body");
}

#[tokio::test]
async fn the_status_and_the_content_type_are_differences() {
    fn first_or(call: usize, later: impl IntoResponse) -> Response {
        if call == 1 { "1".into_response() } else { later.into_response() }
    }
    let gone = of_pages(|call| first_or(call, (StatusCode::NOT_FOUND, "1"))).await;
    assert_eq!(gone.unwrap(), "status");
    let unstorable = of_pages(|call| first_or(call, (StatusCode::FORBIDDEN, "1"))).await;
    assert_eq!(unstorable.unwrap(), "status");
    assert_eq!(of_pages(|call| first_or(call, json("1"))).await.unwrap(), "content-type");
}
