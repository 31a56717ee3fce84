//! HTTP over real sockets.

use std::net::SocketAddr;

use axum::Router;
use axum::body::Body;
use axum::serve::ListenerExt;
use bytes::Bytes;
use futures_util::future::{BoxFuture, join_all};
use http::{HeaderMap, HeaderValue, Request, Response, Version};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::client::legacy::{self, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use tokio::net::{TcpSocket, TcpStream};
use tokio_util::task::AbortOnDropHandle;

use super::soon;

pub struct Server {
    pub address: SocketAddr,
    _task: AbortOnDropHandle<std::io::Result<()>>,
}

impl Server {
    pub fn start(router: Router) -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let address = socket.local_addr().unwrap();
        let listener = socket.listen(4096).unwrap().tap_io(|io| drop(io.set_nodelay(true)));
        let service = router.into_make_service_with_connect_info::<SocketAddr>();
        let task = tokio::spawn(axum::serve(listener, service).into_future());
        Self { address, _task: AbortOnDropHandle::new(task) }
    }

    pub fn client(&self, version: Version) -> Client {
        Client::new(self.address, version)
    }
}

/// Reaches one server, whatever host a URL names, as a load balancer does.
#[derive(Clone)]
struct Pinned(SocketAddr);

impl tower::Service<http::Uri> for Pinned {
    type Response = hyper_util::rt::TokioIo<TcpStream>;
    type Error = <HttpConnector as tower::Service<http::Uri>>::Error;
    type Future = <HttpConnector as tower::Service<http::Uri>>::Future;

    fn poll_ready(
        &mut self,
        _: &mut std::task::Context,
    ) -> std::task::Poll<Result<(), Self::Error>> {
        Ok(()).into()
    }

    fn call(&mut self, _: http::Uri) -> Self::Future {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        connector.call(format!("http://{}", self.0).parse().unwrap())
    }
}

#[derive(Clone)]
pub struct Client(legacy::Client<Pinned, Body>);

impl Client {
    pub fn new(server: SocketAddr, version: Version) -> Self {
        let mut builder = legacy::Client::builder(TokioExecutor::new());
        Self(builder.http2_only(version == Version::HTTP_2).build(Pinned(server)))
    }

    /// A bare path is one of `shop.example`.
    pub fn get(&self, target: &str) -> Ask {
        let origin = if target.starts_with('/') { "http://shop.example" } else { "" };
        let request = Request::get(format!("{origin}{target}")).body(Body::empty()).unwrap();
        Ask { client: self.clone(), request }
    }
}

/// A request. Awaiting it gives the whole [`Reply`].
pub struct Ask {
    client: Client,
    request: Request<Body>,
}

impl Ask {
    pub fn header(mut self, name: &'static str, value: &str) -> Self {
        self.request.headers_mut().append(name, HeaderValue::from_bytes(value.as_bytes()).unwrap());
        self
    }

    /// As that visitor's Chrome would ask, behind a CDN and with analytics cookies.
    pub fn in_chrome(self, visitor: usize) -> Self {
        let headers = super::chrome_headers(visitor).into_iter();
        let ask = headers.fold(self, |ask, (name, value)| ask.header(name, &value));
        ask.header("cookie", &super::analytics_cookies(visitor))
    }

    pub fn method(mut self, method: &str) -> Self {
        *self.request.method_mut() = method.parse().unwrap();
        self
    }

    pub fn body(mut self, body: impl Into<Body>) -> Self {
        *self.request.body_mut() = body.into();
        self
    }

    /// Gives the response as soon as its head is there.
    pub async fn stream(self) -> anyhow::Result<Response<Incoming>> {
        Ok(soon(self.client.0.request(self.request)).await?)
    }

    pub async fn attempt(self) -> anyhow::Result<Reply> {
        let (head, body) = self.stream().await?.into_parts();
        let body = soon(body.collect()).await?;
        let status = head.status.as_u16();
        let trailers = body.trailers().cloned();
        Ok(Reply { status, headers: head.headers, trailers, body: body.to_bytes() })
    }

    /// Dropping the handle hangs up.
    pub fn spawn(self) -> AbortOnDropHandle<Reply> {
        AbortOnDropHandle::new(tokio::spawn(self.into_future()))
    }
}

impl IntoFuture for Ask {
    type Output = Reply;
    type IntoFuture = BoxFuture<'static, Reply>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async { self.attempt().await.unwrap() })
    }
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub trailers: Option<HeaderMap>,
}

impl Reply {
    pub fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }

    /// Empty if it is absent.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or(Ok(""), HeaderValue::to_str).unwrap()
    }

    /// The parameters of the outermost layer's `Cache-Status`.
    pub fn outcome(&self) -> &str {
        let last = self.headers.get_all("cache-status").iter().next_back();
        last.map_or("", |status| status.to_str().unwrap().trim_start_matches("stampede; "))
    }
}

/// Requests under way.
pub struct Herd(Vec<AbortOnDropHandle<Reply>>);

impl Herd {
    pub fn of(count: usize, ask: impl FnMut(usize) -> Ask) -> Self {
        Self((0..count).map(ask).map(Ask::spawn).collect())
    }

    pub async fn replies(self) -> Vec<Reply> {
        join_all(self.0).await.into_iter().map(Result::unwrap).collect()
    }

    pub async fn all_get(self, text: &str) {
        for reply in self.replies().await {
            assert_eq!((reply.status, reply.text()), (200, text), "{reply:?}");
        }
    }
}
