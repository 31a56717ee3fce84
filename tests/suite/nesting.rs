//! A layer inside other layers.

use axum::body::Body;
use axum::extract::Request;
use axum::middleware::{map_request, map_response};
use axum::response::Response;
use axum::routing::{get, get_service};
use axum::{Extension, Router};
use futures_util::future::{FutureExt, join_all};
use http::{HeaderMap, HeaderName, StatusCode};
use http_body_util::BodyExt;
use tower::ServiceExt;
use tower_stampede::{Cache, CacheBuilder, Credentials, Policy, StampedeLayer, Store};

use crate::support::*;

crate::on_both_stores!(
    the_innermost_layer_alone_stores_counts_and_writes_its_status,
    a_middleware_between_the_layers_runs_for_each_request,
    an_inner_layer_takes_over_the_outer_limits_on_storing,
    a_write_that_passes_only_the_outer_layer_reaches_the_entry,
    what_a_middleware_learns_between_the_layers_does_not_leak,
    an_inner_layer_sees_the_request_as_its_client_sent_it,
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

async fn the_innermost_layer_alone_stores_counts_and_writes_its_status(world: World) {
    let site = world.routed(defaults, |cache, gate| {
        let outer = StampedeLayer::new(cache, Policy::fresh_for(secs(0)));
        let inner = Site::layer(cache).credentials(Credentials::Shared);
        numbering(gate).layer(inner).layer(outer.clone()).layer(outer)
    });
    let herd = site.held(4, |_| site.get("/")).await;
    site.gate.open();
    let mut replies = herd.replies().await;
    replies.push(site.get("/").header("cookie", "id=1").await);
    assert!(replies.iter().all(|reply| reply.text() == "1"));
    assert_eq!(site.caches[0].inspect_url("http://shop.example/").await.unwrap().len(), 1);
    replies.push(site.get("/").method("POST").await);
    for reply in replies {
        assert_eq!(reply.headers.get_all("cache-status").iter().count(), 1, "{reply:?}");
    }
    let stats = site.caches[0].stats();
    assert_eq!((stats.computed, stats.computes, stats.collapsed), (1, 1, 3));
    assert_eq!((stats.near_hits + stats.hits, stats.bypassed.values().sum::<u64>()), (1, 1));
    assert_eq!(stats.unstored_computes.values().sum::<u64>(), 0);
}

async fn a_middleware_between_the_layers_runs_for_each_request(world: World) {
    let site = world.routed(defaults, |cache, gate| {
        let add_cookie = async |response: Response| ([("set-cookie", "visit=1")], response);
        let inner = numbering(gate).layer(Site::layer(cache));
        inner.layer(map_response(add_cookie)).layer(Site::layer(cache))
    });
    let herd = site.held(20, |index| site.at(index, "/")).await;
    site.gate.open();
    for reply in herd.replies().await.into_iter().chain(site.herd(4, "/").replies().await) {
        assert_eq!((reply.text(), reply.header("set-cookie")), ("1", "visit=1"));
    }
}

async fn an_inner_layer_takes_over_the_outer_limits_on_storing(world: World) {
    let site = world.routed(defaults, |cache, gate| {
        let outer = Site::layer(&Cache::new(cache.store(), "other").unwrap())
            .omit_header(HeaderName::from_static("x-own"))
            .store_if(|_, body, _| body != b"1")
            .ignore_headers(["x-device"])
            .ignore_cookies(["theme"])
            .ignore_extension::<u8>()
            .tag_with(|_| ["outer"]);
        let page = async move || ([("x-own", "1")], gate.pass().await.to_string());
        Router::new().fallback(page).layer(Site::layer(cache)).layer(outer).layer(Extension(7_u8))
    });
    for (device, text, own) in [("a", "1", "1"), ("b", "2", "1"), ("c", "2", "")] {
        let reply = site.get("/").header("x-device", device).header("cookie", "theme=a").await;
        assert_eq!((reply.text(), reply.header("x-own")), (text, own));
    }
    site.caches[0].invalidate_tag("outer").await.unwrap();
    assert_eq!(site.get("/").await.text(), "3");
}

async fn a_write_that_passes_only_the_outer_layer_reaches_the_entry(world: World) {
    let site = world.routed(defaults, |cache, gate| {
        // It also loses the original URI.
        let rewrite = async |mut request: Request| {
            request.extensions_mut().remove::<axum::extract::OriginalUri>();
            *request.uri_mut() = "http://elsewhere/rewritten".parse().unwrap();
            request.headers_mut().remove("host");
            request
        };
        let inner = numbering(gate).layer(Site::layer(cache)).layer(map_request(rewrite));
        let outer = Site::layer(cache).ignore_query(["utm"]);
        Router::new().route("/page", get_service(inner).post("written")).layer(outer)
    });
    for target in ["/page?utm=a", "/page?utm=b"] {
        assert_eq!(site.get(target).await.text(), "1");
    }
    site.get("/page?utm=c").method("POST").await;
    assert_eq!(site.get("/page").await.text(), "2");
}

#[derive(Clone)]
struct Tenant;

/// Turns `Authorization` or `X-Session` into an extension, or into another header.
async fn learn_user(mut request: Request) -> Request {
    let headers = request.headers_mut();
    let token = headers.remove("authorization").or_else(|| headers.remove(SESSION));
    match (token, request.uri().path().rsplit('/').next().unwrap()) {
        (None, _) => {}
        (Some(token), "extension") => {
            request.extensions_mut().insert(User(token.to_str().unwrap().to_owned()));
        }
        (Some(token), header) => {
            let header = HeaderName::try_from(header).unwrap();
            request.headers_mut().insert(header, token);
        }
    }
    request
}

async fn what_a_middleware_learns_between_the_layers_does_not_leak(world: World) {
    let outers: [fn(&Cache) -> StampedeLayer; 4] = [
        |cache| Site::layer(cache).ignore_extension::<Tenant>(),
        |cache| Site::layer(cache).credentials(Credentials::Shared),
        |cache| Site::layer(cache).per_tenant(|_: &Tenant| "shop"),
        |cache| Site::layer(cache).per_tenant(|_: &Tenant| "shop").trust_vary(true),
    ];
    for (index, outer) in outers.into_iter().enumerate() {
        let site = world.routed(defaults, |cache, _| {
            let page = async |head: http::request::Parts| match head.extensions.get() {
                Some(User(name)) => name.clone(),
                None => header_of(&head, head.uri.path().rsplit('/').next().unwrap()),
            };
            let inner = Router::new().fallback(page).layer(Site::layer(cache));
            inner.layer(map_request(learn_user)).layer(outer(cache)).layer(Extension(Tenant))
        });
        // A harmless header hides the user from the inner layer, but the outer one saw the session.
        for (sent, learnt) in [
            ("authorization", "extension"),
            ("authorization", "x-user"),
            ("authorization", "x-forwarded-user"),
            ("x-session", "referer"),
        ] {
            for name in ["ann", "bob", "ann"] {
                let reply = site.get(&format!("/{index}/{learnt}")).header(sent, name).await;
                assert_eq!(reply.text(), name, "outer {index}, {learnt}");
            }
        }
    }
}

async fn an_inner_layer_sees_the_request_as_its_client_sent_it(world: World) {
    let site = world.routed(defaults, |cache, _| {
        let page = async |head: http::request::Parts| {
            format!("{} {}", header_of(&head, "cookie"), header_of(&head, "range"))
        };
        let inner = Site::layer(cache).only_cookies(["_ga"]);
        Router::new().fallback(page).layer(inner).layer(Site::layer(cache))
    });
    let reply = site.get("/").header("cookie", "_ga=1").header("range", "bytes=0-1").await;
    assert_eq!((reply.status, reply.text()), (200, "_ga=1 bytes=0-1"));
}

async fn an_outer_layer_never_shares_what_an_inner_one_keeps_for_each_user(world: World) {
    let site = world.routed(defaults, |cache, _| {
        Router::new()
            .fallback(async |Extension(User(name))| name)
            .layer(Site::layer(cache).per_user(|user: &User| user.0.clone()))
            .layer(map_request(sign_in))
            .layer(Site::layer(cache))
    });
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
            .layer(Site::layer(cache).trust_vary(true))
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
    mode: Option<Credentials>,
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
            mode: [Credentials::Separate, Credentials::Shared, Credentials::Bypass]
                .get(rng.usize(..6))
                .copied(),
        }
    }

    fn layer(&self, caches: &[Cache]) -> StampedeLayer {
        // Otherwise every header would be in the key, and the other options would not show.
        let layer = Site::layer(&caches[self.cache]).ignore_headers(["x-*"]);
        let mut layer = layer.ignore_extension::<usize>().ignore_extension::<User>();
        if let Some(mode) = self.mode {
            layer = layer.credentials(mode);
        }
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
    let has_user = |it: &Choice| it.per_user && producer.contains_key("x-name");
    let session = any(|it| it.declares_session).then_some("x-session");
    let cookie = (!any(|it| it.ignores_cookies)).then_some("cookie");
    let may_differ = |name: &&str| {
        // A layer's word covers a header only if the layer takes it for a credential.
        let knows =
            |at: usize| *name == "cookie" || stack[at..].iter().any(|it| it.declares_session);
        let mut layers = stack.iter().enumerate().filter(|(at, _)| knows(*at)).map(|(_, it)| it);
        match layers.find(|it| it.mode.is_some() || has_user(it)) {
            Some(it) if it.mode == Some(Credentials::Separate) => same(name),
            Some(it) if it.mode == Some(Credentials::Shared) || has_user(it) => true,
            _ => neither(name),
        }
    };
    stack.iter().flat_map(|it| it.key_header).all(same)
        && (!any(|it| it.per_user) || same("x-name"))
        && (!stack[0].per_user || has_user(&stack[0]))
        && (!any(|it| it.refuses_previews) || neither("x-preview"))
        && session.iter().chain(&cookie).all(may_differ)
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
