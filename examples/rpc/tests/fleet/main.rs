//! What reaches the catalog from four server processes.

mod support;

use rpc::grpc::{NewPrice, Product};
use serde_json::{Value, json};
use tonic::Code;

use crate::support::{Fleet, Server, until};

async fn query_price(server: &Server, id: u32) -> Value {
    let query = "query Price($id: Int!) { price(id: $id) }";
    server.graphql(json!({ "query": query, "variables": { "id": id } })).await
}

async fn get_price(server: &Server, id: u32) -> Result<u32, Code> {
    let answer = server.grpc().await.get_price(Product { id }).await;
    answer.map(|price| price.into_inner().cents).map_err(|status| status.code())
}

/// Other processes learn of a write through pub/sub, so this waits for each of them.
async fn until_all_serve(fleet: &Fleet, cents: u32) {
    for server in &fleet.servers {
        until(&format!("both protocols serve {cents}"), async || {
            query_price(server, 7).await["data"]["price"] == cents
                && get_price(server, 7).await == Ok(cents)
        })
        .await;
    }
}

#[tokio::test]
async fn a_graphql_herd_makes_one_call() {
    let fleet = Fleet::start().await;
    let answers = fleet.herd(100, async |server| query_price(&server, 7).await).await;
    assert_eq!(answers, vec![json!({ "data": { "price": 500 } }); 100]);
    for server in &fleet.servers {
        assert_eq!(query_price(server, 7).await, answers[0]);
    }
    assert_eq!(fleet.count("reads"), 1);
}

#[tokio::test]
async fn a_grpc_herd_makes_one_call() {
    let fleet = Fleet::start().await;
    let answers = fleet.herd(100, async |server| get_price(&server, 7).await).await;
    assert_eq!(answers, [Ok(500); 100]);
    for server in &fleet.servers {
        assert_eq!(get_price(server, 7).await, Ok(500));
    }
    assert_eq!(fleet.count("reads"), 1);
}

#[tokio::test]
async fn a_graphql_error_is_neither_shared_nor_stored() {
    let fleet = Fleet::start().await;
    for answer in fleet.herd(8, async |server| query_price(&server, 8).await).await {
        assert_eq!(answer["errors"][0]["message"], "no such product");
    }
    assert_eq!(fleet.count("reads"), 8);

    // This goes round the layer, so it invalidates nothing.
    fleet.catalog.ask::<()>("HSET prices 8 900");
    for server in &fleet.servers {
        assert_eq!(query_price(server, 8).await, json!({ "data": { "price": 900 } }));
    }
}

#[tokio::test]
async fn a_grpc_error_is_neither_shared_nor_stored() {
    let fleet = Fleet::start().await;
    let answers = fleet.herd(8, async |server| get_price(&server, 8).await).await;
    assert_eq!((answers, fleet.count("reads")), (vec![Err(Code::NotFound); 8], 8));

    // This goes round the layer, so it invalidates nothing.
    fleet.catalog.ask::<()>("HSET prices 8 900");
    for server in &fleet.servers {
        assert_eq!(get_price(server, 8).await, Ok(900));
    }
}

#[tokio::test]
async fn every_graphql_mutation_runs_and_invalidates() {
    let fleet = Fleet::start().await;
    until_all_serve(&fleet, 500).await;
    let mutation = json!({ "query": "mutation { setPrice(id: 7, cents: 600) }" });
    for server in fleet.servers.iter().cycle().take(8) {
        assert_eq!(server.graphql(mutation.clone()).await, json!({ "data": { "setPrice": 600 } }));
    }
    assert_eq!(fleet.count("writes"), 8);
    until_all_serve(&fleet, 600).await;
}

#[tokio::test]
async fn every_grpc_write_runs_and_invalidates() {
    let fleet = Fleet::start().await;
    until_all_serve(&fleet, 500).await;
    for server in fleet.servers.iter().cycle().take(8) {
        let answer = server.grpc().await.set_price(NewPrice { id: 7, cents: 600 }).await;
        assert_eq!(answer.unwrap().into_inner().cents, 600);
    }
    assert_eq!(fleet.count("writes"), 8);
    until_all_serve(&fleet, 600).await;
}

#[tokio::test]
async fn the_operation_name_tells_a_query_from_a_mutation() {
    let fleet = Fleet::start().await;
    let document = "query Read { price(id: 7) } mutation Write { setPrice(id: 7, cents: 600) }";
    for name in ["Read", "Write"] {
        for server in &fleet.servers {
            server.graphql(json!({ "query": document, "operationName": name })).await;
        }
    }
    assert_eq!((fleet.count("reads"), fleet.count("writes")), (1, 4));
}

fn persisted(document: &str, sha256: &str) -> Value {
    let extensions = json!({ "persistedQuery": { "version": 1, "sha256Hash": sha256 } });
    json!({ "query": document, "extensions": extensions })
}

#[tokio::test]
async fn a_mutation_runs_and_invalidates_also_by_its_hash_or_in_a_batch() {
    let fleet = Fleet::start().await;
    let server = &fleet.servers[0];
    let document = "mutation { setPrice(id: 7, cents: 600) }";
    let hash = "64273dd395e0f914a9c994c591df61e98dc9f13c7461898faf5ed0e82c835183";
    let requests = [
        persisted(document, hash),
        persisted("", hash),
        persisted("", hash),
        json!([{ "query": document }]),
    ];
    query_price(server, 7).await;
    for (request, count) in requests.into_iter().zip(1..) {
        server.graphql(request).await;
        query_price(server, 7).await;
        assert_eq!((fleet.count("writes"), fleet.count("reads")), (count, count + 1));
    }
}

#[tokio::test]
async fn no_form_of_a_read_invalidates() {
    let fleet = Fleet::start().await;
    let server = &fleet.servers[0];
    let document = "{ price(id: 7) }";
    let hash = "64b9e016c9f8f68a2434178bb7bfebdad227b7fd1ec4a83c172d54bfe231f55a";
    query_price(server, 7).await;
    for request in [
        persisted(document, hash),
        json!({ "extensions": persisted("", hash)["extensions"] }),
        json!([{ "query": document }, { "query": document }]),
        json!({ "query": "{ mutation: price(id: 7) }" }),
    ] {
        let answer = server.graphql(request).await.to_string();
        assert!(answer.contains("500"), "{answer}");
    }
    let event = server.first_event(json!({ "query": "subscription { price(id: 7) }" })).await;
    assert!(str::from_utf8(&event).unwrap().contains("500"), "{event:?}");

    // This goes round the layer, so only a cached query still has the old price.
    fleet.catalog.ask::<()>("HSET prices 7 900");
    assert_eq!(query_price(server, 7).await["data"]["price"], 500);
}
