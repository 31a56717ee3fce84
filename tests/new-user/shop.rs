//! Protects a route, caches for each user, invalidates after a write, caches a query, takes a lock.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use axum::extract::Request;
use axum::routing::get;
use axum::{Extension, Router, middleware};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tower_stampede::{Cache, Lock, Policy, StampedeLayer, Store};

#[derive(Clone)]
struct User {
    name: String,
}

async fn authenticate(mut request: Request) -> Request {
    let name = request.headers()["authorization"].to_str().unwrap().to_owned();
    request.extensions_mut().insert(User { name });
    request
}

async fn query() -> std::io::Result<u32> {
    static QUERIES: AtomicU32 = AtomicU32::new(1);
    Ok(QUERIES.fetch_add(1, SeqCst))
}

async fn stock() -> String {
    query().await.unwrap().to_string()
}

async fn orders(Extension(user): Extension<User>) -> String {
    format!("{} {}", user.name, stock().await)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let store = Store::memory();
    let cache = Cache::new(&store, "shop")?;
    let policy = Policy::fresh_for(Duration::from_secs(600));
    let layer = StampedeLayer::new(&cache, policy);
    let account = Router::new()
        .route("/orders", get(orders))
        .layer(layer.clone().per_user(|user: &User| user.name.clone()))
        .layer(middleware::map_request(authenticate));
    let app = Router::new().route("/stock", get(stock).put("saved")).layer(layer).merge(account);

    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(axum::serve(listener, app).into_future());
    for (request, expected) in [
        ("GET /stock HTTP/1.0", "1"),
        ("GET /stock HTTP/1.0", "1"),
        ("PUT /stock HTTP/1.0", "saved"),
        ("GET /stock HTTP/1.0", "2"),
        ("GET /orders HTTP/1.0\r\nAuthorization: a", "a 3"),
        ("GET /orders HTTP/1.0\r\nAuthorization: b", "b 4"),
        ("GET /orders HTTP/1.0\r\nAuthorization: a", "a 3"),
    ] {
        let (mut socket, mut response) = (TcpStream::connect(address).await?, String::new());
        socket.write_all(format!("{request}\r\n\r\n").as_bytes()).await?;
        socket.read_to_string(&mut response).await?;
        assert_eq!(response.lines().last(), Some(expected), "{request}");
    }

    assert_eq!(cache.get_or_compute("top", policy, query).await?, 5);
    assert_eq!(cache.get_or_compute("top", policy, query).await?, 5);
    cache.invalidate("top").await?;
    assert_eq!(cache.get_or_compute("top", policy, query).await?, 6);

    let guard = Lock::new(&store, "room:7").acquire().await?;
    assert!(Lock::new(cache.store(), "room:7").try_acquire().await?.is_none());
    assert!(guard.release().await?);
    println!("all five work");
    Ok(())
}
