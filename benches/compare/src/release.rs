//! Today's crate, or the revision that is its baseline.

use std::fmt;

use axum::Router;
use axum::response::Response;
use http::Method;
use tower::ServiceExt;

use crate::calls::request;
use crate::support::HOUR;

#[derive(Clone, Copy)]
pub enum Release {
    Today,
    Baseline,
}

/// Runs the block with `stampede` as the name of that release's crate.
macro_rules! with_crate {
    ($release:expr, $stampede:ident, $block:block) => {
        match $release {
            $crate::release::Release::Today => {
                use tower_stampede as $stampede;
                $block
            }
            $crate::release::Release::Baseline => {
                use baseline as $stampede;
                $block
            }
        }
    };
}

pub(crate) use with_crate;

impl Release {
    /// Puts a cache with the default settings in front of `origin`. The cache has connections of
    /// its own, so to Redis it is a process.
    pub fn process(self, redis: &str, origin: Router) -> Router {
        with_crate!(self, stampede, {
            let store = stampede::Store::open(redis).unwrap();
            let cache = stampede::Cache::new(&store, "bench").unwrap();
            origin.layer(stampede::StampedeLayer::new(&cache, stampede::Policy::fresh_for(HOUR)))
        })
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Today => "today",
            Self::Baseline => "baseline",
        })
    }
}

pub async fn call(process: Router, method: Method, path: String) -> Response {
    let mut request = request(path.parse().unwrap());
    *request.method_mut() = method;
    let Ok(response) = process.oneshot(request).await;
    response
}
