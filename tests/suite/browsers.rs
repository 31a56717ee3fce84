//! With no option, real browsers share a page that is the same for everyone.

use std::collections::BTreeSet;

use http::header::COOKIE;
use tower_stampede::{Cache, CacheBuilder, Credentials, StampedeLayer};

use crate::support::*;

crate::on_both_stores!(
    two_herds_of_visitors_make_one_call,
    a_shared_compute_gets_no_analytics_cookies_and_a_bypass_gets_all,
    a_cookie_that_the_key_needs_stays,
    vary_cookie_is_not_about_analytics_cookies,
    requests_that_forbid_storing_share_a_compute_and_store_nothing,
    a_header_that_never_repeats_pushes_out_no_variant_that_is_in_use,
);

async fn two_herds_of_visitors_make_one_call(world: World) {
    type Dress = fn(Ask, usize) -> Ask;
    let kinds: [(Dress, usize); 5] = [
        (|ask, visitor| ask.header("cookie", &analytics_cookies(visitor)), 1),
        (|ask, _| ask.header("range", "bytes=0-"), 1),
        (Ask::in_chrome, 1),
        (|ask, visitor| ask.in_chrome(visitor).header("x-app-build", "7"), 1),
        (|ask, visitor| ask.header("accept-language", ["de", "fr", "en"][visitor % 3]), 3),
    ];
    for (kind, (dress, calls)) in kinds.into_iter().enumerate() {
        let site = world.site(|_, _| "the page");
        let visit = |visitor| dress(site.at(visitor, &format!("/{kind}")), visitor);
        site.gate.close();
        let herd = Herd::of(100, visit);
        site.gate.reached(calls).await;
        site.waiting(100 - calls).await;
        site.gate.open();
        let mut replies = herd.replies().await;
        replies.extend(Herd::of(100, |index| visit(100 + index)).replies().await);
        assert!(replies.iter().all(|reply| reply.text() == "the page"));
        assert_eq!(site.gate.calls(), calls, "kind {kind}");
    }
}

async fn a_shared_compute_gets_no_analytics_cookies_and_a_bypass_gets_all(world: World) {
    let layer = |cache: &Cache| Site::layer(cache).ignore_cookies(["theme"]);
    let site = world.site_with(defaults, layer, |_, request| {
        format!("{} {}", header_of(request, "cookie"), header_of(request, "x-request-id"))
    });
    for (path, cookies, seen) in [
        ("/a", "_ga=1; _ga_X7=2;AWSALB=3", ""),
        ("/b", "_ga=1; theme=dark", "theme=dark"),
        ("/c", "_ga=1; session=ann", "_ga=1; session=ann"),
        ("/d", "_ga=1; OptanonConsent=1", "_ga=1; OptanonConsent=1"),
    ] {
        let reply = site.get(path).header("cookie", cookies).header("x-request-id", "7").await;
        assert_eq!(reply.text(), format!("{seen} 7"));
    }
}

async fn a_cookie_that_the_key_needs_stays(world: World) {
    fn by_ga(cache: &Cache) -> StampedeLayer {
        Site::layer(cache).key_with(|request| {
            let cookies = header_of(request, "cookie");
            Some(cookies.split("; ").find(|it| it.starts_with("_ga=")).unwrap_or("").to_owned())
        })
    }
    type Make = fn(&Cache) -> StampedeLayer;
    let cases: [(Make, &str); 3] = [
        (by_ga, ""),
        (|cache| Site::layer(cache).only_cookies(["_ga"]).credentials(Credentials::Separate), ""),
        (|cache| Site::layer(cache).key_header(COOKIE), "; _gid=9"),
    ];
    for (layer, rest) in cases {
        let site = world.site_with(defaults, layer, |_, request| header_of(request, "cookie"));
        for id in [1, 2, 1] {
            let reply = site.get("/").header("cookie", &format!("_ga={id}; _gid=9")).await;
            assert_eq!(reply.text(), format!("_ga={id}{rest}"));
        }
        assert_eq!(site.gate.calls(), 2);
    }
}

async fn vary_cookie_is_not_about_analytics_cookies(world: World) {
    let site = world.site(|call, _| ([("vary", "Cookie")], call.to_string()));
    assert_eq!(site.get("/").await.text(), "1");
    Herd::of(4, |index| site.at(index, "/").header("cookie", &analytics_cookies(index)))
        .all_get("1")
        .await;
}

async fn requests_that_forbid_storing_share_a_compute_and_store_nothing(world: World) {
    let site = world.site(numbered);
    for call in ["1", "2"] {
        let herd = site.held(50, |_| site.get("/").header("cache-control", "No-Store")).await;
        site.gate.open();
        herd.all_get(call).await;
    }
    assert_eq!(site.get("/").await.outcome(), "fwd=miss; stored");
    assert_eq!(site.get("/").header("cache-control", "no-store").await.text(), "3");
}

async fn a_header_that_never_repeats_pushes_out_no_variant_that_is_in_use(world: World) {
    for (path, vary) in [("/plain", "accept-language"), ("/indexed", "accept-encoding")] {
        // With an index, each language takes two places.
        let places = if path == "/plain" { 2 } else { 4 };
        let settings = move |cache: CacheBuilder| cache.max_variants(places).near_size(0);
        let page = move |call: usize, _: &_| ([("vary", vary)], call.to_string());
        let site = world.site_with(settings, Site::layer, page);
        let ask = |language| site.get(path).header("accept-language", language);
        for (language, call) in [("de", "1"), ("fr", "2")].repeat(2) {
            assert_eq!(ask(language).await.text(), call);
        }
        site.caches[0].catch_up().await.unwrap();

        let mut answers = BTreeSet::new();
        for nonce in 0..100 {
            let reply = ask("de").header("x-nonce", &nonce.to_string()).await;
            answers.insert(reply.text().to_owned());
        }
        assert_eq!(answers.len(), 100);
        assert_eq!((ask("de").await.text(), ask("fr").await.text()), ("1", "2"));
        if let Some(redis) = &world.redis {
            let entries = redis.keys("*:entry:*");
            assert_eq!(entries.len(), places + places / 2, "{entries:?}");
            redis.run("FLUSHALL");
        }
    }
}

#[tokio::test]
async fn the_proxy_with_no_flag_caches_browsers_and_keeps_members_apart() {
    let world = World::new(true, Default::default()).await;
    let gate = Gate::default();
    let calls = gate.clone();
    let upstream =
        Server::start(axum::Router::new().fallback(async move |head: http::request::Parts| {
            calls.pass().await;
            format!("{} for {}", head.uri.path(), header_of(&head, "x-session-id"))
        }));
    let redis = world.redis.as_ref().unwrap().url();
    let proxy = Proxy::start(&upstream, &format!("--redis {redis}")).await;
    let mut needed = BTreeSet::new();
    for visitor in (0..60).cycle().take(300) {
        let path = format!("/{}", fastrand::usize(..5));
        let member = if visitor % 10 == 0 { visitor.to_string() } else { String::new() };
        let mut ask = proxy.client.get(&path).in_chrome(visitor);
        if !member.is_empty() {
            ask = ask.header("x-session-id", &member);
        }
        let right = format!("{path} for {member}");
        assert_eq!(ask.await.text(), right);
        needed.insert(right);
    }
    assert_eq!(gate.calls(), needed.len());

    for (index, flag) in ["--trust-vary", "--ignore-header X-Session-*"].into_iter().enumerate() {
        let proxy = Proxy::start(&upstream, flag).await;
        for member in ["1", "2"] {
            let reply = proxy.client.get(&format!("/{index}")).header("x-session-id", member).await;
            assert_eq!(reply.text(), format!("/{index} for 1"));
        }
    }
}
