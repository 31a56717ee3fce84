use axum::http::request::Parts;
use serde::Deserialize;
use serde_json::{Map, Value};
use tower_stampede::{BodyReadLayer, StampedeLayer};

fn graphql_layer(layer: StampedeLayer) -> BodyReadLayer {
    layer
        .invalidate_on_write(false) // what passes may still be a read
        .store_if(|_head, body, _trailers| has_no_errors(body))
        .body_reads(|_| true)
        .body_key(|head, body| is_query(head, body).then(|| body.clone()))
}

/// An unknown field, such as `documentId`, may name another document than `query`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct GraphqlRequest {
    query: String,
    #[serde(rename = "operationName")]
    _operation_name: Option<String>,
    #[serde(rename = "variables")]
    _variables: Option<Value>,
    extensions: Option<Map<String, Value>>,
}

/// Whether the request is provably one query with one answer.
fn is_query(head: &Parts, body: &[u8]) -> bool {
    let Ok(request) = serde_json::from_slice::<GraphqlRequest>(body) else { return false };
    let is_persisted = request.extensions.is_some_and(|all| all.contains_key("persistedQuery"));
    let mut words = request.query.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    head.uri.query().is_none()
        && !is_persisted
        && request.query.contains('{')
        && !words.any(|word| ["mutation", "subscription", "defer", "stream"].contains(&word))
}

fn has_no_errors(body: &[u8]) -> bool {
    serde_json::from_slice::<Value>(body).is_ok_and(|response| response.get("errors").is_none())
}
