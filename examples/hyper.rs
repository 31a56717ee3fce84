//! The layer on plain hyper, with no axum.
//!
//! ```text
//! cargo run --example hyper -- [ADDR]
//! curl -i http://127.0.0.1:3000/report     # a second the first time, and then a hit
//! ```

use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tower::ServiceBuilder;
use tower_stampede::{Cache, Policy, StampedeLayer, Store};

async fn report(request: Request<Incoming>) -> Result<Response<Full<Bytes>>, Infallible> {
    tokio::time::sleep(Duration::from_secs(1)).await;
    Ok(Response::new(format!("a slow report on {}\n", request.uri().path()).into()))
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let cache = Cache::new(&Store::memory(), "reports")?;
    let layer = StampedeLayer::new(&cache, Policy::fresh_for(Duration::from_secs(30)));
    let service = TowerToHyperService::new(ServiceBuilder::new().layer(layer).service_fn(report));

    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:3000".to_owned());
    let listener = TcpListener::bind(address).await?;
    println!("listening on {}", listener.local_addr()?);
    loop {
        let stream = TokioIo::new(listener.accept().await?.0);
        tokio::spawn(http1::Builder::new().serve_connection(stream, service.clone()));
    }
}
