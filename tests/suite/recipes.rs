//! The recipes of the manual do what they say. Each file in `recipes/` is the text of one.

use crate::support::*;

#[test]
fn the_manual_has_the_recipes_that_are_tested() {
    let manual = include_str!("../../docs/recipes.md");
    assert!(manual.contains(include_str!("recipes/graphql.rs")));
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
