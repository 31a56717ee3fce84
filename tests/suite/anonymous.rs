//! Pages where signing in is optional.

use axum::extract::Request;
use axum::middleware::map_request;
use axum::{Extension, Router};
use tower_stampede::{Cache, Credentials, StampedeLayer};

use crate::support::*;

crate::on_both_stores!(
    a_herd_of_anonymous_requests_makes_one_call,
    the_shared_entry_holds_no_private_response,
    each_tenant_has_its_own_anonymous_entry,
);

#[derive(Clone)]
struct Tenant(String);

async fn find_tenant(mut request: Request) -> Request {
    let name = request.headers().get("x-tenant").map_or("main", |name| name.to_str().unwrap());
    let tenant = Tenant(name.to_owned());
    if tenant.0 != "unknown" {
        request.extensions_mut().insert(tenant);
    }
    request
}

fn optional(cache: &Cache) -> StampedeLayer {
    Site::layer(cache)
        .per_user(|user: &User| user.0.clone())
        .share_anonymous(true)
        .ignore_extension::<Tenant>()
}

fn per_tenant(layer: StampedeLayer) -> StampedeLayer {
    layer.per_tenant(|tenant: &Tenant| tenant.0.clone())
}

fn site(world: &World, control: &'static str, layer: fn(&Cache) -> StampedeLayer) -> Site {
    world.routed(defaults, |cache, gate| {
        Router::new()
            .fallback(async move || ([("cache-control", control)], gate.pass().await.to_string()))
            .layer(layer(cache))
            .layer(map_request(sign_in))
            .layer(map_request(find_tenant))
    })
}

async fn a_herd_of_anonymous_requests_makes_one_call(world: World) {
    let site = site(&world, "", optional);
    let herd = site.held(20, |index| site.at(index, "/")).await;
    site.gate.open();
    herd.all_get("1").await;
    assert_eq!(site.get("/").header("cookie", "_ga=1").await.text(), "1");
    for (name, call) in [("ann", "2"), ("", "3"), ("ann", "2")] {
        assert_eq!(site.get("/").header("x-name", name).await.text(), call);
    }
    for call in ["4", "5"] {
        assert_eq!(site.get("/").header("cookie", "session=expired").await.text(), call);
    }
    site.get("/").method("POST").await;
    assert_eq!(site.get("/").await.text(), "7");
}

async fn the_shared_entry_holds_no_private_response(world: World) {
    let site = site(&world, "private", optional);
    assert_eq!(site.get("/").await.outcome(), "fwd=miss; detail=private");
    assert_eq!(site.get("/").header("x-name", "ann").await.outcome(), "fwd=miss; stored");
}

async fn each_tenant_has_its_own_anonymous_entry(world: World) {
    let site = site(&world, "", |cache| per_tenant(optional(cache)));
    for (tenant, call) in [("a", "1"), ("b", "2"), ("a", "1"), ("unknown", "3"), ("unknown", "4")] {
        assert_eq!(site.get("/").header("x-tenant", tenant).await.text(), call);
    }
}

/// What the handler learns of credentials that a middleware has removed.
#[derive(Clone)]
struct Token;

async fn remove_credentials(mut request: Request) -> Request {
    if request.headers_mut().remove("authorization").is_some() {
        request.extensions_mut().insert(Token);
    }
    request
}

#[tokio::test]
async fn no_stack_gives_one_kind_of_request_the_answer_of_another() {
    type Make = fn(&Cache) -> StampedeLayer;
    let optionals: [Make; 4] = [
        optional,
        |cache| optional(cache).credentials(Credentials::Shared),
        |cache| optional(cache).credentials(Credentials::Separate),
        |cache| per_tenant(optional(cache)),
    ];
    let others: [Make; 5] = [
        Site::layer,
        |cache| {
            Site::layer(cache).credentials(Credentials::Shared).key_header(http::header::ACCEPT)
        },
        |cache| Site::layer(cache).credentials(Credentials::Shared),
        |cache| per_tenant(Site::layer(cache)),
        optional,
    ];
    let mut stacks = Vec::new();
    for optional in optionals {
        stacks.extend(others.map(|other| [other, optional]));
        stacks.extend(others.map(|other| [optional, other]));
    }
    for (index, [outer, inner]) in stacks.into_iter().enumerate() {
        let world = World::new(false, Default::default()).await;
        let site = world.routed(defaults, |cache, gate| {
            let answer = async move |user: Option<Extension<User>>,
                                     token: Option<Extension<Token>>| {
                gate.pass().await;
                let stranger = if token.is_some() { "token" } else { "nobody" };
                user.map_or(stranger.to_owned(), |user| user.0.0)
            };
            Router::new()
                .fallback(answer)
                .layer(inner(cache))
                .layer(map_request(remove_credentials))
                .layer(outer(cache))
                .layer(map_request(sign_in))
                .layer(map_request(find_tenant))
        });
        for order in
            [["nobody", "token", "ann"], ["token", "ann", "nobody"], ["ann", "nobody", "token"]]
        {
            let path = format!("/{}", order[0]);
            for who in order.repeat(2) {
                let ask = match who {
                    "nobody" => site.get(&path),
                    "token" => site.get(&path).header("authorization", "x"),
                    _ => site.get(&path).header("authorization", "x").header("x-name", who),
                };
                assert_eq!(ask.await.text(), who, "stack {index}, {order:?}");
            }
            let calls = site.gate.calls();
            site.get(&path).await;
            assert_eq!(site.gate.calls(), calls, "stack {index} does not cache");
        }
    }
}

#[tokio::test]
async fn an_outer_layer_that_cannot_see_the_user_stores_no_anonymous_answer() {
    let world = World::new(false, Default::default()).await;
    let site = world.routed(defaults, |cache, _| {
        let layer = optional(cache);
        Router::new()
            .fallback(async |user: Option<Extension<User>>| {
                user.map(|user| user.0.0).unwrap_or_default()
            })
            .layer(layer.clone())
            .layer(map_request(sign_in))
            .layer(layer)
    });
    for _ in 0..2 {
        assert_eq!(site.get("/").await.text(), "");
        assert_eq!(site.get("/").header("x-name", "ann").await.text(), "ann");
    }
}
