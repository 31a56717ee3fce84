//! Who may share an answer.

use axum::response::AppendHeaders;
use axum::{Extension, Router};
use http::HeaderName;
use http::request::Parts;
use tower_http::compression::CompressionLayer;
use tower_stampede::{Cache, Credentials, StampedeLayer};

use crate::support::*;

crate::on_both_stores_and_versions!(
    credentials_bypass_and_touch_nothing_shared,
    a_sensitive_header_is_a_credential,
    separate_credentials_have_an_entry_each,
    shared_credentials_share_all_but_private_answers,
    only_the_cookies_that_count_defeat_the_cache,
    each_user_has_an_entry_and_a_stranger_none,
    waiters_never_get_an_unshareable_answer,
    each_variant_is_computed_once_from_a_cold_start,
    ordinary_forms_of_a_header_select_one_variant,
    a_new_variant_replaces_the_one_that_expires_first,
    a_changed_vary_never_serves_anothers_variant,
    compression_works_inside_and_outside,
);

const CREDENTIALS: [&str; 7] = [
    "authorization",
    "proxy-authorization",
    "cookie",
    "x-api-key",
    "x-auth-token",
    "x-forwarded-user",
    "x-declared",
];

fn declaring(cache: &Cache) -> StampedeLayer {
    Site::layer(cache).credential_header(HeaderName::from_static("x-declared"))
}

fn value_of(request: &Parts, name: &str) -> String {
    request.headers.get(name).map_or("none", |value| value.to_str().unwrap()).to_owned()
}

async fn credentials_bypass_and_touch_nothing_shared(world: World) {
    let site = world.site_with(defaults, declaring, |call, _| match call {
        1 => ([("cache-control", "public")], call.to_string()),
        _ => ([("cache-control", "private")], call.to_string()),
    });
    let holder = site.held(1, |_| site.get("/")).await;
    for (name, call) in CREDENTIALS.into_iter().zip(2..) {
        site.gate.release(call);
        let reply = site.get("/").header(name, "a=b").await;
        assert_eq!(reply.text(), call.to_string(), "{name}");
        assert_eq!(reply.outcome(), "fwd=bypass; detail=credentials");
    }
    site.gate.open();
    holder.all_get("1").await;
    assert_eq!(site.get("/").header("cookie", "a=b").await.text(), "9");
    site.herd(2, "/").all_get("1").await;
}

async fn a_sensitive_header_is_a_credential(world: World) {
    let mark = async |mut request: axum::extract::Request| {
        request.headers_mut().get_mut("x-secret").unwrap().set_sensitive(true);
        request
    };
    let site = world.routed(defaults, |cache, _| {
        let router = Router::new().fallback("hello").layer(Site::layer(cache));
        router.layer(axum::middleware::map_request(mark))
    });
    let reply = site.get("/").header("x-secret", "1").await;
    assert_eq!(reply.outcome(), "fwd=bypass; detail=credentials");
}

async fn separate_credentials_have_an_entry_each(world: World) {
    let layer = |cache: &Cache| declaring(cache).credentials(Credentials::Separate);
    let site = world
        .site_with(defaults, layer, |call, _| ([("cache-control", "private")], call.to_string()));
    let mut calls = 1..;
    for name in CREDENTIALS {
        for secret in ["id=hunter2", "id=other"] {
            let own = calls.next().unwrap().to_string();
            Herd::of(2, |index| site.at(index, "/").header(name, secret)).all_get(&own).await;
        }
    }
    assert_eq!(site.get("/").await.outcome(), "fwd=miss; detail=private");

    let joined = site.get("/").header("cookie", "a=1; b=2").await;
    let split = site.get("/").header("cookie", "b=2").header("cookie", "a=1").await;
    assert_eq!(joined.body, split.body);

    let Some(redis) = &world.redis else { return };
    for key in redis.keys("*:entry:*") {
        let stored: Vec<u8> = redis.ask(&format!("GET {key}"));
        assert!(!(key + &String::from_utf8_lossy(&stored)).contains("hunter2"));
    }
}

async fn shared_credentials_share_all_but_private_answers(world: World) {
    let layer = |cache: &Cache| Site::layer(cache).credentials(Credentials::Shared);
    let site = world.site_with(defaults, layer, |call, request| {
        ([("cache-control", request.uri.path()[1..].to_owned())], call.to_string())
    });
    for (path, expected) in [("/public", ["1", "1"]), ("/private", ["2", "3"])] {
        for (secret, expected) in ["ann", "bob"].into_iter().zip(expected) {
            assert_eq!(site.get(path).header("authorization", secret).await.text(), expected);
        }
    }
}

async fn only_the_cookies_that_count_defeat_the_cache(world: World) {
    let layers: [fn(&Cache) -> StampedeLayer; 2] = [
        |cache| Site::layer(cache).only_cookies(["session"]),
        |cache| Site::layer(cache).ignore_cookies(["_ga*", "theme"]),
    ];
    for layer in layers {
        let site = world.site_with(defaults, layer, |_, _| ());
        site.get("/").await;
        for (cookies, counts) in [
            ("_ga=1; _ga_X=2;theme=dark", false),
            ("_ga=1; session=7", true),
            ("Session=7", true),
            ("sessio%6e=7", true),
            ("_ga=1, session=7", true),
            ("_ga=1 session=7", true),
        ] {
            let reply = site.get("/").header("cookie", cookies).await;
            assert_eq!(reply.outcome() != "hit", counts, "{cookies}");
        }
    }
}

async fn each_user_has_an_entry_and_a_stranger_none(world: World) {
    let site = world.routed(defaults, |cache, gate| {
        let handler = async move |user: Option<Extension<User>>| {
            gate.pass().await;
            ([("cache-control", "private")], user.map(|user| user.0.0).unwrap_or_default())
        };
        Router::new()
            .fallback(handler)
            .layer(Site::layer(cache).per_user(|user: &User| user.0.clone()))
            .layer(axum::middleware::map_request(sign_in))
    });
    for name in ["ann", "bob"] {
        let ask = |index| site.at(index, "/").header("x-name", name).header("cookie", "id=1");
        Herd::of(6, ask).all_get(name).await;
    }
    assert_eq!(site.gate.calls(), 2);
    assert_eq!(site.get("/").await.outcome(), "fwd=bypass; detail=declined");
}

async fn waiters_never_get_an_unshareable_answer(world: World) {
    for (index, header) in [
        ("set-cookie", "id=1"),
        ("cache-control", "private"),
        ("cache-control", "max-age=60, Private=\"x-own\""),
        ("cache-control", "no-store"),
        ("cache-control", "no-cache"),
        ("cache-control", "max-age=60, no-cache=\"x-own\""),
        ("cache-control", "max-age=0"),
        ("vary", "*"),
        ("vary", "accept, *"),
    ]
    .into_iter()
    .enumerate()
    {
        let site = world.trusting_site(move |_, request| {
            ([header, ("etag", "\"1\"")], value_of(request, "x-own"))
        });
        let ask = |own| site.at(own, &format!("/{index}")).header("x-own", &own.to_string());
        let herd = site.held(4, ask).await;
        site.gate.open();
        let mut replies = herd.replies().await;
        replies.push(ask(4).await);
        let texts: Vec<_> = replies.iter().map(Reply::text).collect();
        assert_eq!(texts, ["0", "1", "2", "3", "4"], "{header:?}");
    }
}

fn by_language(_: usize, request: &Parts) -> ([(&'static str, &'static str); 1], String) {
    ([("vary", "Accept-Language")], value_of(request, "accept-language"))
}

async fn each_variant_is_computed_once_from_a_cold_start(world: World) {
    let site = world.trusting_site(by_language);
    let language = |index: usize| ["en", "de", "fr"][index % 3];
    let ask = |index| site.at(index, "/").header("accept-language", language(index));
    let herd = site.held(30, ask).await;
    site.gate.release(1);
    // The other two compute side by side.
    site.gate.reached(3).await;
    site.gate.open();
    for replies in [herd.replies().await, Herd::of(30, ask).replies().await] {
        assert!(replies.iter().enumerate().all(|(index, reply)| reply.text() == language(index)));
    }
    assert_eq!(site.gate.calls(), 3);
    assert_eq!(site.get("/").await.text(), "none");
    assert_eq!(site.get("/").header("accept-language", "").await.text(), "");
}

async fn ordinary_forms_of_a_header_select_one_variant(world: World) {
    let site = world.trusting_site(by_language);
    site.get("/").header("accept-language", "en-GB, de").await;
    assert_eq!(site.get("/").header("accept-language", "en-gb,de").await.outcome(), "hit");
    let split = site.get("/").header("accept-language", "en-GB").header("accept-language", "de");
    assert_eq!(split.await.outcome(), "hit");
    assert_ne!(site.get("/").header("accept-language", "en-GB, d e").await.outcome(), "hit");
}

async fn a_new_variant_replaces_the_one_that_expires_first(world: World) {
    let layer = |cache: &Cache| StampedeLayer::new(cache, LASTING.jitter(0.0).unwrap());
    let site = world.site_with(|cache| cache.max_variants(2).near_size(0), layer, by_language);
    let ask = |index, language| site.at(index, "/").header("accept-language", language);
    for rare in ["en", "de"] {
        ask(0, rare).await;
        outlast(ms(2)).await;
    }
    for _ in 0..3 {
        Herd::of(100, |index| ask(index, "fr")).all_get("fr").await;
    }
    assert_eq!(site.gate.calls(), 3);
    assert_eq!(
        (ask(0, "de").await.outcome(), ask(0, "en").await.outcome()),
        ("hit", "fwd=miss; stored")
    );
    // Two variants, and the Vary index.
    assert!(world.redis.iter().all(|redis| redis.keys("*:entry:*").len() == 3));
}

async fn a_changed_vary_never_serves_anothers_variant(world: World) {
    // Only requests with `x-a: 2` depend on `x-b` as well.
    let site = world.trusting_site(|_, request| match &*value_of(request, "x-a") {
        "2" => (AppendHeaders(vec![("vary", "x-b"), ("vary", "X-A")]), value_of(request, "x-b")),
        _ => (AppendHeaders(vec![("vary", "x-a")]), "plain".to_owned()),
    });
    for round in 0..4 {
        for (a, b, expected) in [("1", "p", "plain"), ("2", "p", "p"), ("2", "q", "q")] {
            let reply = site.at(round, "/").header("x-a", a).header("x-b", b).await;
            assert_eq!(reply.text(), expected);
        }
    }
}

async fn compression_works_inside_and_outside(world: World) {
    let text = "words ".repeat(500);
    for inside in [true, false] {
        let site = world.routed(defaults, |cache, gate| {
            let text = text.clone();
            let router = Router::new().fallback(async move || (gate.pass().await, text).1);
            match inside {
                true => router.layer(CompressionLayer::new()).layer(Site::layer(cache)),
                false => router.layer(Site::layer(cache)).layer(CompressionLayer::new()),
            }
        });
        let path = format!("/{inside}");
        for index in 0..4 {
            let packed = site.at(index, &path).header("accept-encoding", "gzip").await;
            assert_eq!(packed.header("content-encoding"), "gzip");
            assert!(packed.body.starts_with(&[0x1f, 0x8b]));
            let plain = site.at(index, &path).await;
            assert_eq!((plain.header("content-encoding"), plain.text()), ("", &*text));
        }
        assert_eq!(site.gate.calls(), if inside { 2 } else { 1 });
    }
}
