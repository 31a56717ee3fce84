//! The contenders that are written in Rust, each on axum. Most have one thread.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::error_handling::HandleError;
use axum::extract::{Request, State};
use axum::response::Response;
use axum::serve::{Listener, ListenerExt};
use bytes::Bytes;
use hitbox::concurrency::BroadcastConcurrencyManager;
use hitbox::policy::{ConcurrencyLimit, PolicyConfig};
use hitbox_backend::format::BincodeFormat;
use hitbox_http::extractors::{Method, path::PathExtractor};
use hitbox_http::predicates::request::Method as HitboxMethod;
use hitbox_http::predicates::response::StatusCode as HitboxStatus;
use http::{HeaderValue, StatusCode, Uri};
use http_body_util::{BodyExt, Full};
use hyper_util::client::legacy::{self, connect::HttpConnector};
use tower::make::Shared;
use tower::util::MapResponseLayer;
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_http_cache::prelude::{CacheLayer, InMemoryBackend, RedisBackend};
use tower_stampede::{Cache, Policy, StampedeLayer, Store};

use crate::contender::Kind;
use crate::recipe::Recipe;
use crate::support::ms;

static KIBIBYTE: [u8; 1024] = [b'x'; 1024];

#[derive(clap::Args)]
pub struct Flags {
    kind: Kind,
    listen: SocketAddr,
    redis: String,
    /// Without it, the origin is a constant
    #[arg(long)]
    upstream: Option<SocketAddr>,
    #[arg(long, default_value_t = 3_600_000)]
    ttl_ms: u64,
    #[arg(long)]
    max_recomputes: Option<usize>,
    /// Serves the lock's routes in place of a cache
    #[arg(long)]
    lock: Option<crate::locks::Kind>,
}

#[derive(Clone)]
pub struct Origin(Option<std::sync::Arc<(legacy::Client<HttpConnector, String>, SocketAddr)>>);

impl Origin {
    pub async fn fetch(&self, method: &http::Method, uri: &Uri) -> Result<Bytes, StatusCode> {
        let Some((client, address)) = self.0.as_deref() else {
            return Ok(Bytes::from_static(&KIBIBYTE));
        };
        let request = http::Request::builder().method(method).uri(format!("http://{address}{uri}"));
        let response = client.request(request.body(String::new()).unwrap()).await;
        match response.or(Err(StatusCode::BAD_GATEWAY))?.into_parts() {
            (head, _) if head.status != 200 => Err(head.status),
            (_, body) => Ok(body.collect().await.or(Err(StatusCode::BAD_GATEWAY))?.to_bytes()),
        }
    }

    /// For the layers that cannot take axum's body. One of them does not cache axum's content type.
    fn service<B>(
        self,
    ) -> impl Service<
        http::Request<B>,
        Response = http::Response<Full<Bytes>>,
        Error = Infallible,
        Future: Send,
    > + Clone {
        service_fn(move |request: http::Request<B>| {
            let (origin, head) = (self.clone(), request.into_parts().0);
            async move {
                let fetched = origin.fetch(&head.method, &head.uri).await;
                let status = fetched.as_ref().err().copied().unwrap_or_default();
                let head = http::Response::builder()
                    .status(status)
                    .header("content-type", "application/json");
                Ok(head.body(Full::new(fetched.unwrap_or_default())).unwrap())
            }
        })
    }
}

fn constant(_: Request) -> Ready<Result<Response, Infallible>> {
    let mut response = Response::new(Body::from(&KIBIBYTE[..]));
    let kind = HeaderValue::from_static("application/octet-stream");
    response.headers_mut().insert(http::header::CONTENT_TYPE, kind);
    ready(Ok(response))
}

async fn handler(State(origin): State<Origin>, request: Request) -> Result<Bytes, StatusCode> {
    let (head, _) = request.into_parts();
    origin.fetch(&head.method, &head.uri).await
}

fn behind<S, B>(service: S) -> Router
where
    S: Service<Request, Response = http::Response<B>, Error: Send, Future: Send>
        + Clone
        + Send
        + Sync
        + 'static,
    B: http_body::Body<Data: Into<Bytes>, Error: Into<tower::BoxError>> + Send + 'static,
{
    let answer = |response: http::Response<B>| {
        response.map(|body| Body::new(body.map_frame(|frame| frame.map_data(Into::into))))
    };
    let failed = async |_| StatusCode::INTERNAL_SERVER_ERROR;
    Router::new().fallback_service(HandleError::new(service.map_response(answer), failed))
}

macro_rules! hitbox {
    ($backend:expr, $ttl:expr, $origin:expr) => {{
        let one = ConcurrencyLimit::new(1).unwrap();
        let config = hitbox::Config::builder()
            .request_predicate(HitboxMethod::new(http::Method::GET).unwrap())
            .response_predicate(HitboxStatus::new(StatusCode::OK))
            .extractor(Method::new().path("/{path}"))
            .policy(PolicyConfig::builder().ttl($ttl).concurrency(one).build());
        let layer = hitbox_tower::Cache::builder().backend($backend).config(config.build());
        let layer = layer.concurrency_manager(BroadcastConcurrencyManager::new()).build();
        behind(layer.layer($origin.service()))
    }};
}

fn uncached(origin: Origin) -> Router {
    Router::new().fallback(handler).with_state(origin)
}

fn stampede(flags: &Flags) -> anyhow::Result<StampedeLayer> {
    let mut cache = Cache::builder(&Store::open(&flags.redis)?, "bench");
    if flags.kind == Kind::StampedeNearOff {
        cache = cache.near_size(0);
    }
    if let Some(cap) = flags.max_recomputes {
        cache = cache.max_recomputes(cap);
    }
    Ok(StampedeLayer::new(&cache.build()?, Policy::fresh_for(ms(flags.ttl_ms))))
}

async fn router(flags: &Flags, origin: Origin) -> anyhow::Result<Router> {
    let (ttl, redis) = (ms(flags.ttl_ms), redis::Client::open(&*flags.redis)?);
    let plain = uncached(origin.clone());
    Ok(match flags.kind {
        Kind::Stampede | Kind::StampedeNearOff | Kind::OneCache | Kind::TwoCaches => {
            plain.layer(stampede(flags)?)
        }
        Kind::HeaderOnly => plain.layer(MapResponseLayer::new(|mut response: Response| {
            let status = HeaderValue::from_static("stampede; fwd=bypass; detail=credentials");
            response.headers_mut().append(http::header::CACHE_STATUS, status);
            response
        })),
        Kind::AxumResponseCache => plain.layer(axum_response_cache::CacheLayer::with_lifespan(ttl)),
        Kind::Moka => moka(ttl, origin),
        Kind::TowerHttpCacheMemory => behind(
            CacheLayer::new(InMemoryBackend::new(10_000)).with_ttl(ttl).layer(origin.service()),
        ),
        Kind::TowerHttpCacheRedis => {
            let backend = RedisBackend::new(redis.get_connection_manager().await?);
            behind(CacheLayer::new(backend).with_ttl(ttl).layer(origin.service()))
        }
        Kind::HitboxMemory => {
            hitbox!(
                hitbox_moka::MokaBackend::builder()
                    .max_entries(10_000)
                    .value_format(BincodeFormat)
                    .build(),
                ttl,
                origin
            )
        }
        Kind::HitboxRedis => {
            let connection = hitbox_redis::ConnectionMode::single(&flags.redis);
            hitbox!(
                hitbox_redis::RedisBackend::builder().connection(connection).build()?,
                ttl,
                origin
            )
        }
        Kind::Recipe | Kind::CacheAside => {
            let (redis, locks) =
                (redis.get_connection_manager().await?, flags.kind == Kind::Recipe);
            Router::new().fallback(Recipe::answer).with_state(Recipe { redis, origin, ttl, locks })
        }
        Kind::Bare | Kind::Handler | Kind::Proxy | Kind::Nginx | Kind::Varnish => plain,
    })
}

/// `try_get_with` is `get_with` for a query that can fail.
fn moka(ttl: Duration, origin: Origin) -> Router {
    type Pages = moka::future::Cache<String, Bytes>;
    let answer = async |State((pages, origin)): State<(Pages, Origin)>, request: Request| {
        let (head, _) = request.into_parts();
        let page =
            pages.try_get_with_by_ref(head.uri.path(), origin.fetch(&head.method, &head.uri));
        page.await.map_err(|status| *status)
    };
    let pages = Pages::builder().max_capacity(10_000).time_to_live(ttl).build();
    Router::new().fallback(answer).with_state((pages, origin))
}

pub async fn serve(flags: Flags) -> anyhow::Result<()> {
    // Some peers open spans on each request, and a subscriber would slow those peers down.
    if matches!(flags.kind, Kind::Stampede | Kind::StampedeNearOff) {
        tracing_subscriber::fmt().with_ansi(false).init();
    }
    if matches!(flags.kind, Kind::OneCache | Kind::TwoCaches) {
        return serve_on_two_threads(&flags).await;
    }
    let client = || legacy::Client::builder(hyper_util::rt::TokioExecutor::new()).build_http();
    let router = match flags.lock {
        Some(kind) => crate::locks::router(kind, &flags.redis)?,
        None => {
            router(&flags, Origin(flags.upstream.map(|address| (client(), address).into()))).await?
        }
    };
    let listener = listen(flags.listen)?;
    if flags.kind == Kind::Bare {
        return Ok(axum::serve(listener, Shared::new(service_fn(constant))).await?);
    }
    Ok(axum::serve(listener, router).await?)
}

/// Each thread has its own runtime, listener and `Router`, so the layer is all that they can share.
async fn serve_on_two_threads(flags: &Flags) -> anyhow::Result<()> {
    let first = stampede(flags)?;
    let second = if flags.kind == Kind::OneCache { first.clone() } else { stampede(flags)? };
    let address = flags.listen;
    let serve =
        async move |layer| axum::serve(listen(address)?, uncached(Origin(None)).layer(layer)).await;
    let other = tokio::task::spawn_blocking(move || {
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(serve(second))
    });
    tokio::select! {
        ended = serve(first) => Ok(ended?),
        ended = other => Ok(ended??),
    }
}

/// The kernel spreads connections over the listeners of one address.
fn listen(address: SocketAddr) -> std::io::Result<impl Listener<Addr = SocketAddr>> {
    let socket = tokio::net::TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.set_reuseport(true)?;
    socket.bind(address)?;
    Ok(socket.listen(4096)?.tap_io(|io| drop(io.set_nodelay(true))))
}
