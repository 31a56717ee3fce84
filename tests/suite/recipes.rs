//! The recipes of the manual do what they say. Each file in `recipes/` is the text of one.

use crate::support::*;

#[test]
fn the_manual_has_the_recipes_that_are_tested() {
    let manual = include_str!("../../docs/recipes.md");
    assert!(manual.contains(include_str!("recipes/graphql.rs")));
    assert!(manual.contains(include_str!("recipes/cdn.rs")));
    assert!(manual.contains(include_str!("recipes/cdn.vcl")));
}

mod graphql {
    use axum::body::Body;
    use axum::response::IntoResponse;
    use axum::{Extension, Router, routing::post};
    use futures_util::{StreamExt, stream};
    use http_body_util::BodyExt;
    use tower_stampede::Invalidations;

    use super::*;

    include!("recipes/graphql.rs");

    /// The server knows the persisted documents `read` and `write`.
    fn site(world: &World) -> Site {
        world.routed(defaults, |cache, gate| {
            let server = async move |request: String| {
                let answer = format!(r#"{{"data":{}}}"#, gate.pass().await);
                if request.contains("subscription") {
                    let events =
                        stream::iter([std::io::Result::Ok(answer)]).chain(stream::pending());
                    return ([("content-type", "multipart/mixed")], Body::from_stream(events))
                        .into_response();
                }
                let changed =
                    request.contains("write").then(|| Invalidations::new().url("/graphql"));
                (changed.map(Extension), answer).into_response()
            };
            Router::new().route("/graphql", post(server).layer(graphql_layer(Site::layer(cache))))
        })
    }

    fn send(site: &Site, body: &'static str) -> Ask {
        site.get("/graphql").method("POST").body(body)
    }

    const QUERY: &str = r#"{"query":"{ price }","variables":{},"extensions":{"client":1}}"#;

    #[tokio::test]
    async fn every_mutation_runs_and_invalidates() {
        let site = site(&World::new(false, Default::default()).await);
        send(&site, QUERY).await;
        for mutation in [
            r#"{"query":"mutation{write}"}"#,
            r#"{"query":"","extensions":{"persistedQuery":{"sha256Hash":"write"}}}"#,
            r#"{"query":"{ price }","extensions":{"persistedQuery":{"sha256Hash":"write"}}}"#,
            r#"{"query":"{ price }","documentId":"write"}"#,
            r#"{"query":"mutation{write}","query":"{ price }"}"#,
            r#"[{"query":"mutation{write}"}]"#,
        ] {
            let before = site.gate.calls();
            for body in [mutation, mutation, QUERY, QUERY] {
                send(&site, body).await;
            }
            assert_eq!(site.gate.calls() - before, 3, "{mutation}");
        }
    }

    #[tokio::test]
    async fn a_mutation_whose_client_hangs_up_still_invalidates() {
        let site = site(&World::new(false, Default::default()).await);
        let cached = send(&site, QUERY).await.body;
        site.gate.close();
        let mutation = send(&site, r#"{"query":"mutation{write}"}"#).spawn();
        site.gate.reached(2).await;
        drop(mutation);
        outlast(BRIEF).await;
        site.gate.open();
        until("it is invalidated", async || send(&site, QUERY).await.body != cached).await;
    }

    #[tokio::test]
    async fn no_read_invalidates_and_a_subscription_streams() {
        let site = site(&World::new(false, Default::default()).await);
        let cached = send(&site, QUERY).await.body;
        send(&site, r#"{"extensions":{"persistedQuery":{"sha256Hash":"read"}}}"#).await;
        send(&site, r#"[{"query":"{ price }"},{"query":"{ name }"}]"#).await;
        send(&site, r#"{"query":"{ gene { mutation } }"}"#).await;
        let mut events =
            send(&site, r#"{"query":"subscription{ price }"}"#).stream().await.unwrap();
        assert_eq!(events.headers()["cache-status"], "stampede; fwd=method");
        assert!(soon(events.frame()).await.unwrap().unwrap().is_data());
        assert_eq!(send(&site, QUERY).await.body, cached);

        let other_format = send(&site, QUERY).header("accept", "application/graphql-response+json");
        assert_ne!(other_format.await.body, cached);
    }
}

mod cdn {
    use axum::Extension;
    use axum::extract::Path;
    use axum::routing::get;
    use hyper_util::rt::TokioExecutor;

    use crate::support::{self, Gate, Process, Server, Site, World, free_port, until};

    include!("recipes/cdn.rs");

    #[test]
    fn a_program_can_read_the_names_that_it_has_put_in() {
        let mut tags = Tags::new(["a b"]);
        tags.extend(["ü"]);
        assert_eq!(tags.names().collect::<Vec<_>>(), ["a b", "ü"]);
        assert_eq!(format!("{tags:?}"), r#"Tags(["a b", "ü"])"#);

        let all = Invalidations::new().key("k").url("/u").tag("t");
        let all = all.stale_key("K").stale_url("/U").stale_tag("T");
        assert_eq!(all.keys().collect::<Vec<_>>(), ["k", "K"]);
        assert_eq!(all.urls().collect::<Vec<_>>(), ["/u", "/U"]);
        assert_eq!(all.tags().collect::<Vec<_>>(), ["t", "T"]);
        assert!(format!("{all:?}").contains(r#"StaleTag("T")"#));
        assert_ne!(Invalidations::new().tag("t"), Invalidations::new().stale_tag("t"));
    }

    #[tokio::test]
    #[ignore = "needs varnish"]
    async fn a_write_purges_its_tag_from_varnish() {
        let world = World::new(true, Default::default()).await;
        let gate = Gate::default();
        let product = async move |Path(id): Path<u32>| {
            let control = [("surrogate-control", "max-age=3600"), ("cache-control", "no-cache")];
            let tags = Tags::new(["all products".to_owned(), format!("product:{id}")]);
            // As old as an entry that has outlived Varnish's default lifetime.
            (control, [("age", "600")], Extension(tags), gate.pass().await.to_string())
        };
        let change = async |Path(id): Path<u32>| {
            Extension(Invalidations::new().tag(format!("product:{id}")))
        };
        let routes = Router::new().route("/{id}", get(product).put(change));

        let address = format!("127.0.0.1:{}", free_port());
        let client = Client::builder(TokioExecutor::new()).build_http();
        let cdn = Cdn { client, purge_url: format!("http://{address}/").parse().unwrap() };
        let layer = Site::layer(&world.cache()).invalidate_on_write(false);
        let origin = Server::start(behind_cdn(routes, layer, cdn));

        let folder = tempfile::tempdir().unwrap();
        let vcl = folder.path().join("cdn.vcl");
        let backend = format!(r#"backend default {{ .host = "{}"; }}"#, origin.address);
        std::fs::write(&vcl, format!("vcl 4.1;\n{backend}\n{}", include_str!("recipes/cdn.vcl")))
            .unwrap();
        let mut command = std::process::Command::new("varnishd");
        command.args(["-F", "-j", "none", "-T", "none", "-a", &address, "-f"]).arg(vcl);
        let mut varnish = Process::spawn(command.arg("-n").arg(folder.path().join("work")));
        varnish.printed("Child starts").await;

        // Varnish fetches the first page from a hit of ours, and the second from a compute.
        origin.client(world.version).get("/7").await;
        let browser = support::Client::new(address.parse().unwrap(), world.version);
        for (path, call) in [("/7", "1"), ("/70", "2")].repeat(2) {
            let reply = browser.get(path).await;
            assert_eq!((reply.text(), reply.header("cache-control")), (call, "no-cache"));
        }
        // On a hit, Varnish names this request and the one that filled its entry.
        let is_varnish_hit = async |path| browser.get(path).await.header("x-varnish").contains(' ');
        assert!(is_varnish_hit("/7").await);

        browser.get("/7").method("PUT").await;
        until("the page is purged", async || browser.get("/7").await.text() == "3").await;
        assert!(is_varnish_hit("/70").await);

        // Its worker process would outlive a kill.
        varnish.terminate();
        until("varnish ends", async || varnish.has_ended()).await;
    }
}
