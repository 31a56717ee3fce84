//! Caches and servers within the test's process, on either store.

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::response::IntoResponse;
use http::Version;
use http::request::Parts;
use tower_stampede::{Cache, CacheBuilder, StampedeLayer, Store};

use super::{Ask, Client, Gate, Herd, LASTING, Redis, Server, until_waiting};

pub struct World {
    pub redis: Option<Redis>,
    pub version: Version,
    memory: Store,
}

impl World {
    pub async fn new(on_redis: bool, version: Version) -> Self {
        let redis = if on_redis { Some(Redis::start().await) } else { None };
        Self { redis, version, memory: Store::memory() }
    }

    /// On Redis each has connections of its own, as another process would.
    pub fn store(&self) -> Store {
        self.redis.as_ref().map_or(self.memory.clone(), Redis::store)
    }

    pub fn cache(&self) -> Cache {
        self.cache_with(defaults)
    }

    pub fn cache_with(&self, settings: impl Fn(CacheBuilder) -> CacheBuilder) -> Cache {
        settings(Cache::builder(&self.store(), "test")).build().unwrap()
    }

    /// A site whose handler is `answer`, which gets the number of the call.
    pub fn site<R: IntoResponse + 'static>(
        &self,
        answer: impl Fn(usize, &Parts) -> R + Send + Sync + 'static,
    ) -> Site {
        self.site_with(defaults, Site::layer, answer)
    }

    /// Like [`Self::site`], but request headers stay out of the key, so that they can steer `answer`.
    pub fn trusting_site<R: IntoResponse + 'static>(
        &self,
        answer: impl Fn(usize, &Parts) -> R + Send + Sync + 'static,
    ) -> Site {
        self.site_with(defaults, |cache| Site::layer(cache).trust_vary(true), answer)
    }

    pub fn site_with<R: IntoResponse + 'static>(
        &self,
        settings: impl Fn(CacheBuilder) -> CacheBuilder,
        layer: impl Fn(&Cache) -> StampedeLayer,
        answer: impl Fn(usize, &Parts) -> R + Send + Sync + 'static,
    ) -> Site {
        let answer = Arc::new(answer);
        self.routed(settings, |cache, gate| {
            let answer = answer.clone();
            let handler = async move |request: Request| {
                let request = request.into_parts().0;
                answer(gate.pass().await, &request).into_response()
            };
            Router::new().fallback(handler).layer(layer(cache))
        })
    }

    pub fn routed(
        &self,
        settings: impl Fn(CacheBuilder) -> CacheBuilder,
        router: impl Fn(&Cache, Gate) -> Router,
    ) -> Site {
        let (gate, caches) = (Gate::default(), [(); 2].map(|()| self.cache_with(&settings)));
        let servers = caches.each_ref().map(|cache| Server::start(router(cache, gate.clone())));
        let clients = servers.each_ref().map(|server| server.client(self.version));
        Site { gate, caches, servers, clients }
    }
}

/// Two servers with one handler, each with a cache of its own.
pub struct Site {
    pub gate: Gate,
    pub caches: [Cache; 2],
    pub servers: [Server; 2],
    clients: [Client; 2],
}

impl Site {
    pub fn layer(cache: &Cache) -> StampedeLayer {
        StampedeLayer::new(cache, LASTING)
    }

    pub fn get(&self, target: &str) -> Ask {
        self.at(0, target)
    }

    /// Odd numbers go to the second server.
    pub fn at(&self, index: usize, target: &str) -> Ask {
        self.clients[index % 2].get(target)
    }

    pub fn herd(&self, count: usize, target: &str) -> Herd {
        Herd::of(count, |index| self.at(index, target))
    }

    /// Closes the gate, and gives the herd once one of it computes and the others wait.
    pub async fn held(&self, count: usize, ask: impl FnMut(usize) -> Ask) -> Herd {
        let before = self.gate.calls();
        self.gate.close();
        let herd = Herd::of(count, ask);
        self.gate.reached(before + 1).await;
        self.waiting(count - 1).await;
        herd
    }

    pub async fn waiting(&self, count: usize) {
        until_waiting(&self.caches, count).await;
    }
}

/// A handler that answers with the number of its call.
pub fn numbered(call: usize, _: &Parts) -> String {
    call.to_string()
}

/// The lines of a request header, joined by `|`.
pub fn header_of(request: &Parts, name: &str) -> String {
    let lines = request.headers.get_all(name).iter();
    lines.map(|line| line.to_str().unwrap()).collect::<Vec<_>>().join("|")
}

pub fn defaults(settings: CacheBuilder) -> CacheBuilder {
    settings
}

#[derive(Clone)]
pub struct User(pub String);

/// Stands for authentication: it believes `X-Name`.
pub async fn sign_in(mut request: Request) -> Request {
    if let Some(name) = request.headers().get("x-name") {
        let user = User(name.to_str().unwrap().to_owned());
        request.extensions_mut().insert(user);
    }
    request
}

/// Makes tests of `async fn(World)`s: one on the memory store and one on Redis.
#[macro_export]
macro_rules! on_both_stores {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            $crate::in_world!($name: memory false HTTP_11, redis true HTTP_11);
        }
    )+};
}

/// Like [`on_both_stores`], over both versions of HTTP.
#[macro_export]
macro_rules! on_both_stores_and_versions {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            $crate::in_world!(
                $name: memory_http1 false HTTP_11, memory_http2 false HTTP_2,
                redis_http1 true HTTP_11, redis_http2 true HTTP_2
            );
        }
    )+};
}

#[macro_export]
macro_rules! in_world {
    ($name:ident: $($test:ident $on_redis:literal $version:ident),+) => {$(
        #[tokio::test]
        async fn $test() {
            let world = $crate::support::World::new($on_redis, ::http::Version::$version).await;
            let test: ::futures_util::future::LocalBoxFuture<()> = Box::pin(super::$name(world));
            tokio::time::timeout(4 * $crate::support::PATIENCE, test).await.expect("it hangs");
        }
    )+};
}
