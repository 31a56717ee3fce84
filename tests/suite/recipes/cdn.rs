use axum::extract::State;
use axum::http::{HeaderName, HeaderValue, Request, Uri};
use axum::{Router, middleware, response::Response};
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use std::time::Duration;
use tower_stampede::{Invalidations, StampedeLayer, Tags};

#[derive(Clone)]
struct Cdn {
    client: Client<HttpConnector, String>,
    purge_url: Uri,
}

fn behind_cdn(routes: Router, layer: StampedeLayer, cdn: Cdn) -> Router {
    routes
        .layer(middleware::map_response(set_surrogate_key)) // inside, so that hits have the header
        .layer(layer.cache_control_header(HeaderName::from_static("surrogate-control")))
        .layer(middleware::map_response_with_state(cdn, forward_purges)) // outside, so ours go first
}

/// A tag may hold spaces, or characters that a header cannot.
fn surrogate_key(tag: &str) -> String {
    utf8_percent_encode(tag, NON_ALPHANUMERIC).to_string()
}

async fn set_surrogate_key(mut response: Response) -> Response {
    let names = response.extensions().get::<Tags>().into_iter().flat_map(Tags::names);
    let keys: Vec<_> = names.map(surrogate_key).collect();
    // A 304 need not name its tags again, and an empty header would replace the stored one.
    if !keys.is_empty()
        && let Ok(keys) = HeaderValue::try_from(keys.join(" "))
    {
        response.headers_mut().insert("surrogate-key", keys);
    }
    response
}

async fn forward_purges(State(cdn): State<Cdn>, response: Response) -> Response {
    if let Some(changed) = response.extensions().get::<Invalidations>() {
        let keys: Vec<_> = changed.tags().map(surrogate_key).collect();
        tokio::spawn(async move {
            purge(&cdn, &keys).await;
            // The CDN may have asked a process that had yet to hear of the write.
            tokio::time::sleep(Duration::from_secs(2)).await; // longer than `near_ttl`
            purge(&cdn, &keys).await;
        });
    }
    response
}

async fn purge(cdn: &Cdn, keys: &[String]) {
    for key in keys {
        let request = Request::builder().method("PURGE").uri(&cdn.purge_url);
        let Ok(request) = request.header("surrogate-key", key).body(String::new()) else { continue };
        match cdn.client.request(request).await {
            Ok(response) if response.status().is_success() => {}
            failure => tracing::warn!(key, ?failure, "the CDN has not purged a key"),
        }
    }
}
