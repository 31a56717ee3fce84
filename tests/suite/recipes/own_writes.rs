use axum::extract::{Request, State};
use axum::http::{HeaderValue, header};
use axum::{Router, middleware, middleware::Next, response::Response};
use tower_stampede::{Cache, StampedeLayer};

fn with_own_writes(routes: Router, cache: Cache, layer: StampedeLayer) -> Router {
    routes
        .layer(layer.ignore_cookies(["wrote"])) // or a request with this cookie would bypass the cache
        .layer(middleware::from_fn_with_state(cache, read_own_writes))
}

async fn read_own_writes(State(cache): State<Cache>, request: Request, next: Next) -> Response {
    let mut cookies = request.headers().get_all(header::COOKIE).iter();
    if cookies.any(|line| line.to_str().is_ok_and(|line| line.contains("wrote=1"))) {
        let _ = cache.catch_up().await; // without Redis, an old page is better than none
    }
    let is_write = !request.method().is_safe();
    let mut response = next.run(request).await;
    if is_write {
        let cookie = HeaderValue::from_static("wrote=1; Max-Age=5; Path=/");
        response.headers_mut().append(header::SET_COOKIE, cookie);
    }
    response
}
