//! With no option, nobody gets another caller's answer.

use std::net::SocketAddr;

use axum::extract::{ConnectInfo, Request};
use axum::middleware::map_request;
use axum::routing::get;
use axum::{Extension, Router};
use http::HeaderName;
use tower_http::request_id::{MakeRequestUuid, SetRequestIdLayer};
use tower_stampede::{Cache, Credentials, StampedeLayer};

use crate::support::*;

crate::on_both_stores!(
    a_page_that_depends_on_any_other_header_is_each_callers_own,
    callers_who_differ_by_a_header_share_no_failure,
    one_invalidation_covers_every_callers_variant,
    an_encoded_response_varies_by_what_the_caller_accepts,
    an_extension_of_an_unknown_type_bypasses_unless_the_layer_knows_its_users,
    known_extensions_do_not_stop_the_caching,
    a_token_in_the_response_is_not_shared,
    headers_about_one_request_are_left_out,
    lists_of_names_add_up,
    ignored_headers_and_a_trusted_vary_leave_the_other_rules,
);

type Make = fn(&Cache) -> StampedeLayer;

fn per_user(cache: &Cache) -> StampedeLayer {
    Site::layer(cache).per_user(|user: &User| user.0.clone())
}

async fn a_page_that_depends_on_any_other_header_is_each_callers_own(world: World) {
    let site = world.site(|_, request| header_of(request, &request.uri.path()[1..]));
    let names = "x-user-id api-key remote-user x-forwarded-client-cert x-session-id x-auth-request-email \
                 cf-access-jwt-assertion x-amzn-oidc-identity x-goog-authenticated-user-id sec-username \
                 x-ms-client-principal ssl-client-cert x-forwarded-email x-zz-7 accept accept-language \
                 origin cf-ipcountry content-type";
    for name in names.split(' ') {
        let path = &format!("/{name}");
        let calls = site.gate.calls();
        for (index, who) in ["alice", "bob", "", "alice", "bob", ""].into_iter().enumerate() {
            let ask = site.at(index, path);
            let ask = if who.is_empty() { ask } else { ask.header(name, who) };
            assert_eq!(ask.await.text(), who, "{name}");
        }
        assert_eq!(site.gate.calls() - calls, 3, "{name}");
    }
}

async fn callers_who_differ_by_a_header_share_no_failure(world: World) {
    let site = world.site(|_, request| match &*header_of(request, "x-user-id") {
        "alice" => http::StatusCode::TOO_MANY_REQUESTS,
        _ => http::StatusCode::OK,
    });
    let alice = site.held(1, |_| site.get("/").header("x-user-id", "alice")).await;
    let bob = site.get("/").header("x-user-id", "bob").spawn();
    site.gate.reached(2).await;
    site.gate.open();
    assert_eq!((alice.replies().await[0].status, bob.await.unwrap().status), (429, 200));
}

async fn one_invalidation_covers_every_callers_variant(world: World) {
    let site = world.site(numbered);
    for (language, call) in [("de", "1"), ("fr", "2"), (" DE ", "1")] {
        assert_eq!(site.get("/").header("accept-language", language).await.text(), call);
    }
    site.caches[0].invalidate_url("http://shop.example/").await.unwrap();
    assert_eq!(site.get("/").header("accept-language", "fr").await.text(), "3");
}

async fn an_encoded_response_varies_by_what_the_caller_accepts(world: World) {
    let site = world.site(|_, request| {
        let coding = header_of(request, "accept-encoding");
        ([("content-encoding", coding.clone())], coding)
    });
    for language in [None, Some("de")] {
        let calls = site.gate.calls();
        for (index, coding) in ["gzip", "br", "br", "gzip"].into_iter().enumerate() {
            let ask = site.at(index, "/").header("accept-encoding", coding);
            let ask = language.into_iter().fold(ask, |ask, it| ask.header("accept-language", it));
            assert_eq!(ask.await.text(), coding);
        }
        assert_eq!(site.gate.calls() - calls, 2);
    }
}

/// Checks the token, and leaves only the extension.
async fn authenticate(mut request: Request) -> Request {
    if let Some(token) = request.headers_mut().remove("authorization") {
        request.extensions_mut().insert(User(token.to_str().unwrap().to_owned()));
    }
    request
}

async fn an_extension_of_an_unknown_type_bypasses_unless_the_layer_knows_its_users(world: World) {
    let cases: [(Make, [&str; 3]); 6] = [
        (Site::layer, ["1", "2", "3"]),
        (|cache| Site::layer(cache).trust_vary(true), ["1", "2", "3"]),
        (per_user, ["1", "2", "1"]),
        (|cache| Site::layer(cache).key_extension(|user: &User| user.0.clone()), ["1", "2", "1"]),
        (|cache| Site::layer(cache).credentials(Credentials::Shared), ["1", "1", "1"]),
        (|cache| Site::layer(cache).ignore_extension::<User>(), ["1", "1", "1"]),
    ];
    for (index, (layer, expected)) in cases.into_iter().enumerate() {
        let site = world.routed(defaults, |cache, gate| {
            let page = Router::new().fallback(async move || gate.pass().await.to_string());
            page.layer(layer(cache)).layer(map_request(authenticate))
        });
        for (who, call) in ["alice", "bob", "alice"].into_iter().zip(expected) {
            let reply = site.get(&format!("/{index}")).header("authorization", who).await;
            assert_eq!(reply.text(), call, "case {index}");
        }
    }

    // Whole names count, and `per_user` does not cover the entry of anonymous requests.
    #[derive(Clone)]
    struct Certificate;
    for layer in [Site::layer, |cache: &Cache| per_user(cache).share_anonymous(true)] {
        let site = world.routed(defaults, |cache, _| {
            let page = Router::new().fallback("page").layer(layer(cache));
            page.layer(Extension(ConnectInfo(Certificate)))
        });
        assert_eq!(site.get("/").await.outcome(), "fwd=bypass; detail=extension");
        assert_eq!(site.caches[0].stats().bypassed["extension"], 1);
    }
}

async fn known_extensions_do_not_stop_the_caching(world: World) {
    let pool = sqlx::SqlitePool::connect_lazy("sqlite::memory:").unwrap();
    let site = world.routed(defaults, |cache, gate| {
        let page = async move |_: ConnectInfo<SocketAddr>, _: Extension<User>| {
            gate.pass().await.to_string()
        };
        let products = Router::new()
            .route("/{id}", get(page))
            .layer(Extension(User("added inside".into())))
            .layer(Site::layer(cache));
        Router::new()
            .nest("/{shop}", products.clone())
            .nest_service("/mounted/here", products)
            .layer(Extension(pool.clone()))
            .layer(Extension(std::sync::Arc::new(pool.clone())))
            .layer(Extension(cache.clone()))
            .layer(Extension(tracing::Span::none()))
            .layer(axum::extract::DefaultBodyLimit::max(100))
            .layer(SetRequestIdLayer::x_request_id(MakeRequestUuid))
    });
    site.herd(4, "/main/7").all_get("1").await;
    site.herd(4, "/mounted/here/7").all_get("2").await;
    let offer = site.get("/main/7").header("connection", "upgrade").header("upgrade", "h2c");
    assert_eq!(offer.await.text(), "1");
}

async fn a_token_in_the_response_is_not_shared(world: World) {
    let headers = [
        ("authorization", "Bearer 1"),
        ("x-auth-token", "1"),
        ("x-csrf-token", "1"),
        ("x-xsrf-token", "1"),
        ("x-session-id", "1"),
        ("x-refresh-token", "1"),
        ("content-security-policy", "default-src 'self'; script-src 'NONCE-abc'"),
        ("content-security-policy-report-only", "script-src 'nonce-abc'"),
    ];
    for (name, value) in headers {
        let site = world.routed(defaults, |cache, gate| {
            let page = get(async move || ([(name, value)], gate.pass().await.to_string()));
            let omitting = Site::layer(cache).omit_header(HeaderName::from_static(name));
            Router::new()
                .route("/plain/{name}", page.clone().layer(Site::layer(cache)))
                .route("/omitted/{name}", page.clone().layer(omitting))
                .route("/own/{name}", page.layer(per_user(cache)))
                .layer(map_request(authenticate))
        });
        let herd = site.held(4, |index| site.at(index, &format!("/plain/{name}"))).await;
        site.gate.open();
        let replies = herd.replies().await;
        assert!(replies.iter().any(|reply| reply.outcome() == "fwd=miss; detail=token"));
        assert_eq!(site.gate.calls(), 4, "{name}");

        for (index, sent) in [value, ""].into_iter().enumerate() {
            let reply = site.at(index, &format!("/omitted/{name}")).await;
            assert_eq!((reply.text(), reply.header(name)), ("5", sent));
        }
        for index in 0..2 {
            let reply =
                site.at(index, &format!("/own/{name}")).header("authorization", "ann").await;
            assert_eq!((reply.text(), reply.header(name)), ("6", value));
        }
    }
    let harmless = [("content-security-policy", "default-src 'self'"), ("x-next-page-token", "2")];
    assert_eq!(world.site(move |_, _| harmless).get("/").await.outcome(), "fwd=miss; stored");
}

async fn headers_about_one_request_are_left_out(world: World) {
    let names =
        ["x-request-id", "ratelimit-remaining", "x-ratelimit-reset", "ratelimit", "traceparent"];
    let site = world.site(move |_, _| (names.map(|name| (name, "1")), [("x-kept", "1")]));
    let herd = site.held(4, |index| site.at(index, "/")).await;
    site.gate.open();
    let mut replies = herd.replies().await;
    replies.push(site.get("/").await);
    for name in names {
        assert_eq!(replies.iter().filter(|reply| reply.header(name) == "1").count(), 1, "{name}");
    }
    assert!(replies.iter().all(|reply| reply.header("x-kept") == "1"));
}

async fn lists_of_names_add_up(world: World) {
    let cases: [(Make, &[&str], &[&str]); 3] = [
        (
            |cache| Site::layer(cache).only_cookies(["session"]).only_cookies(["cart"]),
            &["session=1", "cart=1", "theme=x session=alice", "theme=x,Session =alice"],
            &["theme=dark", "consent=groups=A:1,B:1&hosts=", "a=b c=d"],
        ),
        (
            |cache| Site::layer(cache).ignore_cookies(["theme"]).ignore_cookies(["font"]),
            &["session=1", "theme=x session=alice", "_ga=1, session=alice"],
            &["theme=a; font=b; _ga=1", "theme=dark blue"],
        ),
        (
            |cache| Site::layer(cache).only_cookies(["_ga", "id"]).ignore_cookies(["id"]),
            &["_ga=1", "id=1"],
            &["_gid=1"],
        ),
    ];
    for (layer, credentials, others) in cases {
        let site = world.site_with(defaults, layer, numbered);
        site.get("/").await;
        for cookie in credentials {
            let reply = site.get("/").header("cookie", cookie).await;
            assert_eq!(reply.outcome(), "fwd=bypass; detail=credentials", "{cookie}");
        }
        for cookie in others {
            assert_eq!(site.get("/").header("cookie", cookie).await.outcome(), "hit", "{cookie}");
        }
    }
}

async fn ignored_headers_and_a_trusted_vary_leave_the_other_rules(world: World) {
    let layers: [Make; 2] = [
        |cache| {
            Site::layer(cache).ignore_headers([" X-Device-* "]).ignore_headers(["x-a*", "x-own"])
        },
        |cache| Site::layer(cache).trust_vary(true),
    ];
    for (index, layer) in layers.into_iter().enumerate() {
        let site =
            world.site_with(defaults, layer, |call, _| ([("vary", "x-own")], call.to_string()));
        let ask = || site.get(&format!("/{index}"));
        assert_eq!(ask().header("x-device-id", "1").header("x-app", "1").await.text(), "1");
        assert_eq!(ask().header("x-device-id", "2").header("x-app", "2").await.text(), "1");
        assert_eq!(ask().header("x-own", "1").await.text(), "2");
        assert_eq!(
            ask().header("x-api-key", "1").await.outcome(),
            "fwd=bypass; detail=credentials"
        );
    }
}

#[tokio::test]
async fn only_a_declared_route_goes_to_redis_as_text() {
    let redis = Redis::start().await;
    let commands = redis.monitor();
    let cache = Cache::builder(&redis.store(), "test").adaptive_recomputes(true).build().unwrap();
    let routes = Router::new().route("/products/{id}", get("page")).fallback("other");
    let server = Server::start(routes.layer(Site::layer(&cache)));
    let client = server.client(Default::default());
    for number in 0..20 {
        client.get(&format!("/SECRET/{number}")).await;
        count(&cache, &format!("SECRET:{number}"), &Gate::default()).await;
        client.get(&format!("/products/{number}")).await;
    }
    cache.shutdown(PATIENCE).await;
    let commands = commands().concat();
    assert!(commands.contains("/products/{id}"));
    assert!(!commands.contains("SECRET"));
}
