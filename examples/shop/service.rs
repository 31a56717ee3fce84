//! The shop's routes.

use std::time::Duration;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{get, put};
use axum::{Extension, Json, Router};
use tower_stampede::{Cache, Policy, StampedeLayer, Tags};

use crate::database::{Bestseller, Database, Product};

/// A change of price invalidates a product's page, so the page can last.
const PRODUCT_TTL: Duration = Duration::from_secs(600);

#[derive(Clone)]
struct Shop {
    database: Database,
    cache: Option<Cache>,
}

pub fn router(database: Database, cache: Option<Cache>, ttl: Duration) -> Router {
    let mut catalog = Router::new().route("/bestsellers", get(bestsellers));
    let mut products = Router::new().route("/products/{id}", get(product));
    if let Some(cache) = &cache {
        products = products.layer(StampedeLayer::new(cache, Policy::fresh_for(PRODUCT_TTL)));
        let policy = Policy::fresh_for(ttl).stale_while_revalidate(ttl);
        catalog = catalog.layer(StampedeLayer::new(cache, policy));
    }
    catalog
        .merge(products)
        .route("/products/{id}/price", put(set_price))
        .route("/queries", get(async |shop: State<Shop>| shop.database.queries_run().to_string()))
        .with_state(Shop { database, cache })
}

async fn bestsellers(
    State(shop): State<Shop>,
) -> Result<(Extension<Tags>, Json<Vec<Bestseller>>), StatusCode> {
    let products = shop.database.bestsellers().await.map_err(unavailable)?;
    // The tags come from the result: only a change to one of these products outdates the list.
    let tags = Tags::new(products.iter().map(|product| format!("product:{}", product.id)));
    Ok((Extension(tags), Json(products)))
}

async fn product(
    State(shop): State<Shop>,
    Path(id): Path<i64>,
) -> Result<(Extension<Tags>, Json<Product>), StatusCode> {
    let product = shop.database.product(id).await.map_err(unavailable)?;
    Ok((
        Extension(Tags::new([format!("product:{id}")])),
        Json(product.ok_or(StatusCode::NOT_FOUND)?),
    ))
}

async fn set_price(
    State(shop): State<Shop>,
    Path(id): Path<i64>,
    cents: String,
) -> Result<StatusCode, StatusCode> {
    let cents = cents.trim().parse().map_err(|_| StatusCode::BAD_REQUEST)?;
    if !shop.database.set_price(id, cents).await.map_err(unavailable)? {
        return Err(StatusCode::NOT_FOUND);
    }
    if let Some(cache) = &shop.cache
        && let Err(error) = cache.invalidate_tag(&format!("product:{id}")).await
    {
        // The price is saved, and the invalidation will be replayed, so the request succeeds.
        eprintln!("{error}");
    }
    Ok(StatusCode::NO_CONTENT)
}

fn unavailable(_: sqlx::Error) -> StatusCode {
    StatusCode::SERVICE_UNAVAILABLE
}
