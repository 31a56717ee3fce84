//! GraphQL. Queries and mutations are both `POST /graphql`, and errors come with status 200.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use async_graphql::extensions::apollo_persisted_queries::{
    ApolloPersistedQueries, LruCacheStorage,
};
use async_graphql::futures_util::stream::{self, Stream, StreamExt};
use async_graphql::parser::parse_query;
use async_graphql::parser::types::{DocumentOperations, OperationType};
use async_graphql::{BatchRequest, Context, Object, Request, Result, Schema, Subscription};
use axum::extract::State;
use axum::http::header::ACCEPT;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Extension, Json, Router};
use serde_json::Value;
use tower_stampede::{Invalidations, StampedeLayer};

use crate::{Catalog, PRICES};

type Shop = Schema<Query, Mutation, Feed>;

/// Only what is provably a query is cached. All else passes and invalidates nothing by itself,
/// because only the server knows what a persisted document or a batch has run.
pub fn router(layer: StampedeLayer, catalog: Catalog) -> Router {
    let layer = layer
        .invalidate_on_write(false)
        .finish_writes(true)
        .key_header(ACCEPT)
        .store_if(|_, body, _| has_no_errors(body))
        .body_reads(|request| request.uri.path() == "/graphql")
        .body_key(|_, body| is_query(body).then(|| body.clone()));
    let schema = Schema::build(Query(catalog.clone()), Mutation(catalog.clone()), Feed(catalog))
        .extension(ApolloPersistedQueries::new(LruCacheStorage::new(1000)))
        .finish();
    Router::new().route("/graphql", post(execute)).layer(layer).with_state(schema)
}

/// A mutation sets this in its request's data.
#[derive(Clone, Default)]
struct HasMutated(Arc<AtomicBool>);

async fn execute(State(schema): State<Shop>, Json(requests): Json<BatchRequest>) -> Response {
    match requests {
        BatchRequest::Single(request)
            if operation_type(&request) == Some(OperationType::Subscription) =>
        {
            let events = schema
                .execute_stream(request)
                .map(|answer| Event::default().event("next").json_data(answer));
            Sse::new(events).into_response()
        }
        requests => {
            let has_mutated = HasMutated::default();
            let answers = schema.execute_batch(requests.data(has_mutated.clone())).await;
            let changed =
                has_mutated.0.load(Relaxed).then(|| Extension(Invalidations::new().tag(PRICES)));
            (changed, Json(answers)).into_response()
        }
    }
}

fn is_query(body: &[u8]) -> bool {
    let Ok(request) = serde_json::from_slice::<Request>(body) else { return false };
    // With a hash, the server runs a document that the request need not hold, or has to learn one.
    !request.extensions.contains_key("persistedQuery")
        && operation_type(&request) == Some(OperationType::Query)
}

/// A document may hold several operations, of which `operationName` picks one, so its first word
/// does not tell.
fn operation_type(request: &Request) -> Option<OperationType> {
    let document = parse_query(&request.query).ok()?;
    let operation = match (&document.operations, request.operation_name.as_deref()) {
        (DocumentOperations::Single(only), None) => only,
        (DocumentOperations::Multiple(all), None) if all.len() == 1 => all.values().next()?,
        (DocumentOperations::Multiple(all), Some(name)) => all.get(name)?,
        _ => return None,
    };
    Some(operation.node.ty)
}

fn has_no_errors(body: &[u8]) -> bool {
    serde_json::from_slice::<Value>(body).is_ok_and(|answer| answer.get("errors").is_none())
}

struct Query(Catalog);

#[Object]
impl Query {
    async fn price(&self, id: u32) -> Result<u32> {
        Ok(self.0.price(id).await?)
    }
}

struct Mutation(Catalog);

#[Object]
impl Mutation {
    async fn set_price(&self, context: &Context<'_>, id: u32, cents: u32) -> Result<u32> {
        // This comes first, since a write that reports an error may have committed.
        context.data::<HasMutated>()?.0.store(true, Relaxed);
        self.0.set_price(id, cents).await?;
        Ok(cents)
    }
}

struct Feed(Catalog);

#[Subscription]
impl Feed {
    /// The price now, and again after each second.
    async fn price(&self, id: u32) -> impl Stream<Item = Result<u32>> {
        let ticks = tokio::time::interval(Duration::from_secs(1));
        let catalog = self.0.clone();
        stream::unfold(ticks, move |mut ticks| {
            let catalog = catalog.clone();
            async move {
                ticks.tick().await;
                let price = catalog.price(id).await.map_err(Into::into);
                Some((price, ticks))
            }
        })
    }
}
