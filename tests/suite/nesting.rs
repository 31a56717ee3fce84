//! A layer inside other layers.

use axum::body::Body;
use axum::extract::Request;
use axum::middleware::map_request;
use axum::routing::{get, get_service};
use axum::{Extension, Router};
use futures_util::future::{FutureExt, join_all};
use http::{HeaderMap, HeaderName, StatusCode};
use http_body_util::BodyExt;
use tower::ServiceExt;
use tower_stampede::{Cache, CacheBuilder, Credentials, Policy, StampedeLayer, Store};

use crate::support::*;

crate::on_both_stores!(
    an_inner_layer_passes_through_and_its_policy_applies,
    an_outer_layer_never_shares_what_an_inner_one_keeps_for_each_user,
    an_inner_layer_keeps_the_outer_key_parts,
    an_inner_layer_bypasses_on_the_outer_credentials,
    an_inner_layers_credential_keeps_the_outer_layer_from_storing,
    anonymous_requests_are_cached_under_an_outer_per_user,
    an_inner_layers_omitted_header_is_not_stored,
    an_entry_behind_authentication_is_not_found_from_outside_it,
    the_answer_to_a_head_never_fills_an_inner_layers_get,
    an_outer_per_tenant_does_not_waive_the_credentials_of_a_middle_layer,
    one_users_failure_does_not_reach_another_through_an_outer_layer,
    an_inner_layers_query_rules_hold,
    a_route_can_have_longer_timeouts_than_the_layer_around_it,
    routes_that_take_over_keep_to_the_cap,
);

const SESSION: HeaderName = HeaderName::from_static("x-session");

fn numbering(gate: Gate) -> Router {
    Router::new().fallback(async move || gate.pass().await.to_string())
}

async fn an_inner_layer_passes_through_and_its_policy_applies(world: World) {
    let site = world.routed(defaults, |cache, gate| {
        let outer = StampedeLayer::new(cache, Policy::fresh_for(secs(0)));
        numbering(gate).layer(Site::layer(cache)).layer(outer)
    });
    assert_eq!(site.get("/").await.outcome(), "fwd=miss; stored");
    site.herd(2, "/").all_get("1").await;
}

async fn an_outer_layer_never_shares_what_an_inner_one_keeps_for_each_user(world: World) {
    let site = world.routed(defaults, |cache, _| {
        Router::new()
            .fallback(async |Extension(User(name))| name)
            .layer(Site::layer(cache).per_user(|user: &User| user.0.clone()))
            .layer(map_request(sign_in))
            .layer(Site::layer(cache))
    });
    assert_eq!(site.get("/").header("x-name", "ann").await.outcome(), "fwd=miss; detail=nested");
    for name in ["ann", "bob", "ann"] {
        assert_eq!(site.get("/").header("x-name", name).await.text(), name);
    }
}

async fn an_entry_behind_authentication_is_not_found_from_outside_it(world: World) {
    let site = world.routed(defaults, |cache, gate| {
        let authenticate = async |request: Request| match request.headers().contains_key("cookie") {
            true => Ok(request),
            false => Err(StatusCode::UNAUTHORIZED),
        };
        let members = numbering(gate).layer(Site::layer(cache).credentials(Credentials::Shared));
        members.layer(map_request(authenticate)).layer(Site::layer(cache))
    });
    Herd::of(2, |index| site.at(index, "/").header("cookie", "member=1")).all_get("1").await;
    assert_eq!((site.get("/").await.status, site.at(1, "/").await.status), (401, 401));
}

async fn an_inner_layer_keeps_the_outer_key_parts(world: World) {
    let site = world.routed(defaults, |cache, gate| {
        let keyed = |name| Site::layer(cache).key_header(HeaderName::from_static(name));
        numbering(gate).layer(keyed("x-role")).layer(keyed("x-tenant"))
    });
    for _ in 0..2 {
        for ((tenant, role), call) in [("1", "1"), ("1", "2"), ("2", "1")].into_iter().zip(1..) {
            let reply = site.get("/").header("x-tenant", tenant).header("x-role", role).await;
            assert_eq!(reply.text(), call.to_string());
        }
    }
}

async fn an_inner_layer_bypasses_on_the_outer_credentials(world: World) {
    for is_removed in [false, true] {
        let between = move |mut request: Request| async move {
            is_removed.then(|| request.headers_mut().remove(SESSION));
            request
        };
        let site = world.routed(defaults, |cache, gate| {
            let inner = numbering(gate).layer(Site::layer(cache)).layer(map_request(between));
            inner.layer(Site::layer(cache).credential_header(SESSION))
        });
        let path = &format!("/{is_removed}");
        assert_eq!(site.get(path).header("x-session", "a").await.text(), "1");
        assert_eq!(site.get(path).header("x-session", "b").await.text(), "2");
        site.herd(2, path).all_get("3").await;
    }
}

async fn an_inner_layers_credential_keeps_the_outer_layer_from_storing(world: World) {
    let site = world.routed(defaults, |cache, gate| {
        numbering(gate)
            .layer(Site::layer(cache).credential_header(SESSION))
            .layer(Site::layer(cache))
    });
    site.herd(4, "/").all_get("1").await;
    assert_eq!(site.get("/").header("x-session", "a").await.text(), "2");
}

async fn anonymous_requests_are_cached_under_an_outer_per_user(world: World) {
    let site = world.routed(defaults, |cache, gate| {
        let outer = Site::layer(cache).per_user(|user: &User| user.0.clone());
        numbering(gate).layer(Site::layer(cache)).layer(outer).layer(map_request(sign_in))
    });
    site.herd(4, "/").all_get("1").await;
    let ann = |index| site.at(index, "/").header("x-name", "ann").header("cookie", "id=1");
    Herd::of(4, ann).all_get("2").await;
    site.herd(4, "/").all_get("1").await;
}

async fn an_inner_layers_omitted_header_is_not_stored(world: World) {
    let site = world.routed(defaults, |cache, _| {
        let inner = Site::layer(cache).omit_header(HeaderName::from_static("x-own"));
        Router::new().fallback([("x-own", "1")]).layer(inner).layer(Site::layer(cache))
    });
    assert_eq!(site.get("/").await.header("x-own"), "1");
    assert_eq!(site.get("/").await.header("x-own"), "");
}

async fn the_answer_to_a_head_never_fills_an_inner_layers_get(world: World) {
    let site = world.routed(defaults, |cache, _| {
        let inner = Site::layer(cache).key_header(SESSION);
        Router::new().route("/", get("page").head("OK")).layer(inner).layer(Site::layer(cache))
    });
    assert_eq!(site.get("/").method("HEAD").await.header("content-length"), "2");
    site.herd(2, "/").all_get("page").await;
}

async fn an_outer_per_tenant_does_not_waive_the_credentials_of_a_middle_layer(world: World) {
    for header in ["x-session", "cookie"] {
        let site = world.routed(defaults, |cache, gate| {
            let middle = match header {
                "cookie" => Site::layer(cache).credentials(Credentials::Separate),
                _ => Site::layer(cache).credential_header(SESSION),
            };
            numbering(gate)
                .layer(Site::layer(cache).key_header(HeaderName::from_static("x-currency")))
                .layer(middle)
                .layer(Site::layer(cache).per_tenant(|tenant: &User| tenant.0.clone()))
                .layer(map_request(sign_in))
        });
        let ask = || site.get(&format!("/{header}")).header("x-name", "shop");
        assert_eq!(ask().header(header, "id=a").await.text(), "1");
        assert_eq!(ask().header(header, "id=b").await.text(), "2");
        assert_eq!((ask().await.text(), ask().await.text()), ("3", "3"));
    }
}

async fn one_users_failure_does_not_reach_another_through_an_outer_layer(world: World) {
    let site = world.routed(defaults, |cache, gate| {
        let answer = async |Extension(User(name))| match &*name {
            "ann" => StatusCode::TOO_MANY_REQUESTS,
            _ => StatusCode::OK,
        };
        let hold = move |request: Request| {
            let gate = gate.clone();
            async move { gate.pass().map(|_| request).await }
        };
        Router::new()
            .fallback(answer)
            .layer(Site::layer(cache).per_user(|user: &User| user.0.clone()))
            .layer(map_request(sign_in))
            .layer(map_request(hold))
            .layer(Site::layer(cache))
    });
    let ann = site.held(1, |_| site.get("/").header("x-name", "ann")).await;
    let bob = Herd::of(2, |index| site.at(index, "/").header("x-name", "bob"));
    site.waiting(2).await;
    site.gate.open();
    assert_eq!(ann.replies().await[0].status, 429);
    bob.all_get("").await;
}

async fn an_inner_layers_query_rules_hold(world: World) {
    let site = world.routed(defaults, |cache, gate| {
        let outer = Site::layer(cache).only_query(["page"]);
        let search = numbering(gate.clone()).layer(outer.clone().only_query(["q"]));
        let others = numbering(gate).layer(Site::layer(cache));
        others.route("/search", get_service(search).post("written")).layer(outer)
    });
    let calls = ["/search?q=a", "/search?q=b", "/search?q=a&x", "/?q=a", "/?q=b"]
        .into_iter()
        .zip([1, 2, 1, 3, 3]);
    for (target, call) in calls {
        assert_eq!(site.get(target).await.text(), call.to_string(), "{target}");
    }
    // The write passes only the outer layer, for which `q` does not count.
    assert_eq!(site.get("/search").method("POST").await.text(), "written");
    assert_eq!(site.get("/search?q=a").await.text(), "4");
}

async fn a_route_can_have_longer_timeouts_than_the_layer_around_it(world: World) {
    let short = ms(500);
    let settings = |cache: CacheBuilder| cache.compute_timeout(short).wait(short);
    let site = world.routed(settings, |cache, gate| {
        let patient = cache.with_compute_timeout(HOUR).unwrap().with_wait(HOUR).unwrap();
        numbering(gate).layer(Site::layer(&patient)).layer(Site::layer(cache))
    });
    let herd = site.held(1, |_| site.get("/")).await;
    let later = site.herd(4, "/");
    outlast(2 * short).await;
    site.gate.open();
    herd.all_get("1").await;
    later.all_get("1").await;
}

async fn routes_that_take_over_keep_to_the_cap(world: World) {
    let site = world.routed(
        |cache| cache.max_recomputes(1),
        |cache, gate| {
            numbering(gate).layer(Site::layer(cache).key_header(SESSION)).layer(Site::layer(cache))
        },
    );
    let herd = site.held(6, |index| site.at(index, &format!("/{index}"))).await;
    site.gate.open();
    herd.replies().await;
    assert_eq!((site.gate.calls(), site.gate.peak()), (6, 1));
}

/// One layer of a random stack.
#[derive(Debug)]
struct Choice {
    cache: usize,
    key_header: Option<&'static str>,
    per_user: bool,
    refuses_previews: bool,
    declares_session: bool,
    ignores_cookies: bool,
    mode: Credentials,
}

impl Choice {
    fn random(rng: &mut fastrand::Rng) -> Self {
        let mut chance = || rng.u8(..4) == 0;
        Self {
            per_user: chance(),
            refuses_previews: chance(),
            declares_session: chance(),
            ignores_cookies: chance(),
            cache: rng.usize(..2),
            key_header: rng.choice([None, None, Some("x-tenant"), Some("x-role")]).unwrap(),
            mode: [Credentials::Separate, Credentials::Shared]
                .get(rng.usize(..5))
                .copied()
                .unwrap_or_default(),
        }
    }

    fn layer(&self, caches: &[Cache]) -> StampedeLayer {
        let mut layer = Site::layer(&caches[self.cache]).credentials(self.mode);
        if let Some(name) = self.key_header {
            layer = layer.key_header(HeaderName::from_static(name));
        }
        if self.per_user {
            layer = layer.per_user(|user: &User| user.0.clone());
        }
        if self.refuses_previews {
            layer = layer.key_with(|it| (!it.headers.contains_key("x-preview")).then_some(""));
        }
        if self.declares_session {
            layer = layer.credential_header(SESSION);
        }
        if self.ignores_cookies { layer.ignore_cookies(["theme"]) } else { layer }
    }
}

/// Whether `receiver` may get the answer to `producer`. The stack starts with the innermost layer.
fn may_share(stack: &[Choice], producer: &HeaderMap, receiver: &HeaderMap) -> bool {
    let any = |holds: fn(&Choice) -> bool| stack.iter().any(holds);
    let same = |name: &str| producer.get(name) == receiver.get(name);
    let neither = |name: &str| same(name) && !producer.contains_key(name);
    let has_user = any(|it| it.per_user) && producer.contains_key("x-name");
    let inner = &stack[0];
    let session = any(|it| it.declares_session).then_some("x-session");
    let mut credentials = session.into_iter().chain((!inner.ignores_cookies).then_some("cookie"));
    // An outer layer that ignores a credential answers from its own entry before the inner one runs.
    let is_ignored_outside = |name| {
        let ignores = |it: &Choice| {
            it.mode == Credentials::Shared || (it.ignores_cookies && name == "cookie")
        };
        stack[1..].iter().any(ignores)
    };
    stack.iter().flat_map(|it| it.key_header).all(same)
        && (!any(|it| it.per_user) || same("x-name"))
        && (!inner.per_user || has_user)
        && (!any(|it| it.refuses_previews) || neither("x-preview"))
        && credentials.all(|name| match inner.mode {
            Credentials::Separate => same(name),
            Credentials::Bypass if !has_user => {
                neither(name) || (!producer.contains_key(name) && is_ignored_outside(name))
            }
            _ => true,
        })
}

fn random_headers(rng: &mut fastrand::Rng) -> HeaderMap {
    let names = ["x-tenant", "x-role", "x-name", "x-preview", "x-session", "cookie"];
    let line = |name| {
        let value = ["theme=a", "theme=b"].get(rng.usize(..6))?;
        Some((HeaderName::from_static(name), value.parse().unwrap()))
    };
    names.into_iter().filter_map(line).collect()
}

#[tokio::test(start_paused = true)]
async fn requests_that_any_layer_keeps_apart_never_share_an_answer() {
    let mut shared = 0;
    for seed in 0..600 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let store = Store::memory();
        let caches = ["a", "b"].map(|name| Cache::builder(&store, name).near_size(1 << 16));
        let caches = caches.map(|cache| cache.build().unwrap());
        let stack: Vec<_> = (0..rng.u8(1..=3)).map(|_| Choice::random(rng)).collect();
        let handler = async |Extension(index): Extension<usize>| {
            tokio::time::sleep(ms(10)).await;
            index.to_string()
        };
        let router = Router::new().fallback(handler);
        let router = stack.iter().fold(router, |router, it| router.layer(it.layer(&caches)));
        let router = router.layer(map_request(sign_in));

        // Some requests overlap with a compute, and some find its entry.
        let requests: Vec<_> = (0..30).map(|_| (rng.u64(..60), random_headers(rng))).collect();
        let answers = requests.iter().enumerate().map(async |(index, (delay, headers))| {
            tokio::time::sleep(ms(*delay)).await;
            let mut request = Request::builder().extension(index).body(Body::empty()).unwrap();
            *request.headers_mut() = headers.clone();
            let body = router.clone().oneshot(request).await.unwrap().collect().await.unwrap();
            str::from_utf8(&body.to_bytes()).unwrap().parse::<usize>()
        });
        for (receiver, producer) in join_all(answers).await.into_iter().enumerate() {
            let producer = producer.unwrap_or_else(|_| panic!("seed {seed}: no answer"));
            let from = &requests[producer].1;
            let to = &requests[receiver].1;
            let is_allowed = producer == receiver || may_share(&stack, from, to);
            assert!(is_allowed, "seed {seed}: {to:?} got {from:?} through {stack:#?}");
            shared += usize::from(producer != receiver);
        }
    }
    assert!(shared > 4000, "only {shared} answers were shared");
}
