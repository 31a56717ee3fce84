//! The layer, with its defaults, in front of any HTTP server, so that any HTTP tool can try it.
//!
//! ```text
//! cargo run --release --example proxy -- --listen 127.0.0.1:8080 --upstream http://127.0.0.1:3000
//! ```

use std::convert::Infallible;
use std::net::SocketAddr;
use std::num::NonZero;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use axum::Router;
use axum::body::{Body, HttpBody, to_bytes};
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use axum::serve::ListenerExt;
use clap::Parser;
use http::header::{CONNECTION, CONTENT_LENGTH, COOKIE, HOST, TE, TRANSFER_ENCODING, UPGRADE};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Uri, Version};
use humantime::parse_duration;
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioIo};
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{SignalKind, signal};
use tower::{ServiceBuilder, make::Shared};
use tower_stampede::{Cache, Policy, RequestBody, StampedeLayer, Store};

/// How long fills, and then responses, may take to finish after SIGTERM or SIGINT.
const GRACE: Duration = Duration::from_secs(5);

/// The largest body of a read that is kept for a second attempt.
const MAX_RETRIED_BODY: u64 = 16 << 10;

/// A caching reverse proxy. Durations are written like 500ms, 30s or 5m.
#[derive(Parser)]
struct Flags {
    #[arg(long, value_name = "ADDR")]
    listen: SocketAddr,
    /// Such as http://127.0.0.1:3000
    #[arg(long, value_name = "URL")]
    upstream: Uri,
    /// Without it, the store is in memory
    #[arg(long, value_name = "URL")]
    redis: Option<String>,
    /// Worker threads [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<NonZero<usize>>,
    /// The lifetime of responses that state none; with 0s those are not stored
    #[arg(long, default_value = "60s", value_parser = parse_duration)]
    ttl: Duration,
    /// The stale-while-revalidate window
    #[arg(long, default_value = "0s", value_parser = parse_duration)]
    stale: Duration,
    #[arg(long, default_value = "0s", value_parser = parse_duration)]
    stale_if_error: Duration,
    #[arg(long, default_value = "3s", value_parser = parse_duration)]
    lease: Duration,
    #[arg(long, default_value = "30s", value_parser = parse_duration)]
    wait: Duration,
    #[arg(long, default_value = "30s", value_parser = parse_duration)]
    compute_timeout: Duration,
    /// After a recompute has taken this long, callers get the copy that --stale-if-error allows
    #[arg(long, value_parser = parse_duration)]
    soft_timeout: Option<Duration>,
    /// The largest body that is stored
    #[arg(long, value_name = "BYTES", default_value_t = 8 << 20)]
    max_body: usize,
    /// How long a body may take and still be stored
    #[arg(long, default_value = "5s", value_parser = parse_duration)]
    max_body_time: Duration,
    #[arg(long, default_value = "50ms", value_parser = parse_duration)]
    poll: Duration,
    #[arg(long, default_value = "250ms", value_parser = parse_duration)]
    redis_timeout: Duration,
    /// The most requests at the upstream at once, across all proxies; with `auto` they find it out
    #[arg(long, value_name = "N|auto", value_parser = parse_cap)]
    max_recomputes: Option<Cap>,
    /// A response that is fetched within this time after a write is fetched again when it is over
    #[arg(long, value_parser = parse_duration)]
    replica_lag: Option<Duration>,
    /// POST and QUERY requests under this path are reads, keyed on their body; may be repeated
    #[arg(long, value_name = "PREFIX")]
    cache_post: Vec<String>,
    /// Gives an ETag to stored responses that have none
    #[arg(long)]
    etags: bool,
    /// A field such as CDN-Cache-Control, which is obeyed in place of Cache-Control and Expires
    #[arg(long, value_name = "NAME")]
    control_header: Option<HeaderName>,
    /// A request header that does not change the answer; a final * matches any ending; may be repeated
    #[arg(long, value_name = "NAME")]
    ignore_header: Vec<String>,
    /// The upstream's Vary names every request header that its answer depends on
    #[arg(long)]
    trust_vary: bool,
    /// The upstream's build; each has its own entries, and all share their invalidations
    #[arg(long, value_name = "TEXT")]
    app_version: Option<String>,
    /// The share of hits that are compared with the upstream's answer, from 0 to 1
    #[arg(long, value_name = "SHARE", default_value_t = 0.0)]
    verify_hits: f64,
    /// Every request gets the upstream's own answer, and the hits that it would have had are compared
    #[arg(long)]
    shadow: bool,
    /// Serves Prometheus text here
    #[arg(long, value_name = "ADDR")]
    metrics: Option<SocketAddr>,
}

#[derive(Clone, Copy)]
enum Cap {
    Fixed(usize),
    Auto,
}

fn parse_cap(text: &str) -> anyhow::Result<Cap> {
    if text.eq_ignore_ascii_case("auto") {
        return Ok(Cap::Auto);
    }
    text.parse().map(Cap::Fixed).context("must be a number or `auto`")
}

fn main() -> anyhow::Result<()> {
    let flags = Flags::parse();
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_ansi(false).init();
    let mut runtime = match flags.threads {
        // This scheduler is cheaper, as it hands no task from thread to thread.
        Some(NonZero::<usize>::MIN) => tokio::runtime::Builder::new_current_thread(),
        _ => tokio::runtime::Builder::new_multi_thread(),
    };
    if let Some(threads) = flags.threads {
        runtime.worker_threads(threads.get());
    }
    runtime.enable_all().build()?.block_on(run(flags))
}

async fn run(flags: Flags) -> anyhow::Result<()> {
    let upstream = &flags.upstream;
    ensure!(
        upstream.scheme_str() == Some("http")
            && upstream.path() == "/"
            && upstream.query().is_none(),
        "--upstream must look like http://host:port"
    );
    if let Some(address) = flags.metrics {
        serve_metrics(address)?;
    }
    let store = match &flags.redis {
        Some(url) => Store::builder(url).redis_timeout(flags.redis_timeout).build()?,
        None => Store::memory(),
    };
    let mut cache = Cache::builder(&store, "proxy")
        .lease(flags.lease)
        .wait(flags.wait)
        .compute_timeout(flags.compute_timeout)
        .max_body(flags.max_body)
        .max_body_time(flags.max_body_time)
        .poll(flags.poll)
        .verify_hits(flags.verify_hits)
        .shadow(flags.shadow);
    if let Some(version) = &flags.app_version {
        cache = cache.version(version);
    }
    if let Some(soft_timeout) = flags.soft_timeout {
        cache = cache.soft_timeout(soft_timeout);
    }
    match flags.max_recomputes {
        Some(Cap::Fixed(cap)) => cache = cache.max_recomputes(cap),
        Some(Cap::Auto) => cache = cache.adaptive_recomputes(true),
        None => {}
    }
    if let Some(lag) = flags.replica_lag {
        cache = cache.replica_lag(lag);
    }
    let cache = cache.build()?;
    let policy = Policy::fresh_for(flags.ttl)
        .stale_while_revalidate(flags.stale)
        .stale_if_error(flags.stale_if_error);
    let mut layer = StampedeLayer::new(&cache, policy)
        .generate_etags(flags.etags)
        .ignore_headers(flags.ignore_header)
        .trust_vary(flags.trust_vary);
    if let Some(name) = flags.control_header {
        layer = layer.cache_control_header(name);
    }

    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    let upstream = Arc::new(Upstream {
        pooled: Client::builder(TokioExecutor::new()).build(connector.clone()),
        unpooled: Client::builder(TokioExecutor::new()).pool_max_idle_per_host(0).build(connector),
        uri: flags.upstream,
        read_prefixes: flags.cache_post,
    });
    let is_read = {
        let upstream = upstream.clone();
        move |request: &Parts| upstream.has_reads_at(request)
    };
    let app = ServiceBuilder::new()
        .map_request(without_hop_by_hop)
        .map_response(|response: http::Response<_>| response.map(Body::new))
        .layer(layer.body_reads(is_read))
        .service_fn(move |request: http::Request<RequestBody>| {
            Box::pin(forward(upstream.clone(), request.map(Body::new)))
        });

    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let listener = bind(flags.listen)?;
    println!("listening on {}", listener.local_addr()?);
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let server =
        axum::serve(listener.tap_io(|stream| drop(stream.set_nodelay(true))), Shared::new(app))
            .with_graceful_shutdown(async { drop(stopped.await) });
    let server = tokio::spawn(server.into_future());

    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    drop(stop);
    let _ = tokio::join!(cache.shutdown(GRACE), tokio::time::timeout(GRACE, server));
    Ok(())
}

/// With room in the backlog for a herd.
fn bind(address: SocketAddr) -> anyhow::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    socket.set_reuseaddr(true)?;
    socket.bind(address).with_context(|| format!("cannot listen on {address}"))?;
    Ok(socket.listen(4096)?)
}

fn serve_metrics(address: SocketAddr) -> anyhow::Result<()> {
    let seconds = [0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 30.0];
    let recorder = PrometheusBuilder::new().set_buckets(&seconds)?.install_recorder()?;
    let upkeep = recorder.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            upkeep.run_upkeep();
        }
    });
    let listener = bind(address)?;
    println!("metrics on {}", listener.local_addr()?);
    let page = Router::new().fallback(move || std::future::ready(recorder.render()));
    tokio::spawn(axum::serve(listener, page).into_future());
    Ok(())
}

/// Runs outside the layer. Inside it, `Connection: accept-language` would take a header away from
/// the upstream that the cache has in its key.
fn without_hop_by_hop(mut request: Request) -> Request {
    remove_hop_by_hop(request.headers_mut());
    request
}

/// `/search` covers `/search/books`, and not `/searches` or `/search/../orders`.
fn is_under(path: &str, prefix: &str) -> bool {
    let rest = path.strip_prefix(prefix.trim_end_matches('/'));
    let is_dots = |segment: &str| segment.to_ascii_lowercase().replace("%2e", ".") == "..";
    rest.is_some_and(|rest| {
        (rest.is_empty() || rest.starts_with('/')) && !rest.split('/').any(is_dots)
    })
}

struct Upstream {
    pooled: Client<HttpConnector, Body>,
    /// Opens a new connection for each request.
    unpooled: Client<HttpConnector, Body>,
    uri: Uri,
    read_prefixes: Vec<String>,
}

impl Upstream {
    /// Whether `--cache-post` covers the request's path.
    fn has_reads_at(&self, request: &Parts) -> bool {
        self.read_prefixes.iter().any(|prefix| is_under(request.uri.path(), prefix))
    }

    /// The upstream may close an idle connection just as it is reused. A whole herd may wait for a
    /// read, so a read gets a second attempt on a new connection. A write might then run twice.
    async fn send(&self, request: Request) -> anyhow::Result<http::Response<Incoming>> {
        let (head, body) = request.into_parts();
        let is_read = head.method.is_safe()
            || head.method == "QUERY"
            || (head.method == Method::POST && self.has_reads_at(&head));
        if !is_read {
            return Ok(self.pooled.request(Request::from_parts(head, body)).await?);
        }
        if body.size_hint().exact().is_none_or(|len| len > MAX_RETRIED_BODY) {
            return Ok(self.unpooled.request(Request::from_parts(head, body)).await?);
        }
        let body = to_bytes(body, usize::MAX).await?;
        let request = || Request::from_parts(head.clone(), body.clone().into());
        match self.pooled.request(request()).await {
            Err(error) if !error.is_connect() => Ok(self.unpooled.request(request()).await?),
            result => Ok(result?),
        }
    }
}

async fn forward(upstream: Arc<Upstream>, request: Request) -> Result<Response, Infallible> {
    Ok(exchange(&upstream, request).await.unwrap_or_else(|error| {
        tracing::warn!("the upstream failed: {error:#}");
        StatusCode::BAD_GATEWAY.into_response()
    }))
}

async fn exchange(upstream: &Upstream, mut request: Request) -> anyhow::Result<Response> {
    // HTTP/2 has the host in the URI, and may split the cookies over several lines.
    if let Some(host) = request.uri().authority().map(|host| HeaderValue::try_from(host.as_str())) {
        request.headers_mut().insert(HOST, host?);
    }
    let cookies: Vec<_> =
        request.headers().get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if cookies.len() > 1 {
        let joined = HeaderValue::from_bytes(&cookies.join(&b"; "[..]))?;
        request.headers_mut().insert(COOKIE, joined);
    }
    let mut uri = upstream.uri.clone().into_parts();
    uri.path_and_query = request.uri().path_and_query().cloned().or(uri.path_and_query);
    *request.uri_mut() = Uri::from_parts(uri)?;
    *request.version_mut() = Version::HTTP_11;
    request.headers_mut().insert(TE, HeaderValue::from_static("trailers"));
    // Otherwise hyper takes it that a GET has no body.
    if request.body().size_hint().exact().is_none()
        && !request.headers().contains_key(CONTENT_LENGTH)
    {
        request.headers_mut().insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }

    let client_side = hyper::upgrade::on(&mut request);
    let mut response = upstream.send(request).await?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        tokio::spawn(tunnel(client_side, hyper::upgrade::on(&mut response)));
    }
    remove_hop_by_hop(response.headers_mut());
    *response.version_mut() = Version::HTTP_11;
    Ok(response.map(Body::new))
}

async fn tunnel(client: OnUpgrade, upstream: OnUpgrade) -> anyhow::Result<()> {
    let (client, upstream) = tokio::try_join!(client, upstream)?;
    tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(upstream)).await?;
    Ok(())
}

/// An upgrade is the exception: it is passed on, and the connection then tunnelled.
fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let always = ["connection", "keep-alive", "proxy-connection", "te", "transfer-encoding"];
    // This runs before every hit, and most requests have none of them.
    if !headers.keys().any(|name| always.contains(&name.as_str())) {
        return;
    }
    let upgrade = headers.get(UPGRADE).cloned();
    let lines = headers.get_all(CONNECTION).iter().flat_map(HeaderValue::to_str);
    let named: Vec<_> =
        lines.flat_map(|line| line.split(',')).map(|name| name.trim().to_owned()).collect();
    for name in named.iter().map(String::as_str).chain(always) {
        headers.remove(name);
    }
    if let Some(protocol) = upgrade {
        headers.insert(UPGRADE, protocol);
        headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
    }
}
