//! The warning that names what costs a route its hits.

use axum::body::Body;
use axum::extract::Request;
use axum::routing::get;
use axum::{Extension, Router};
use tower::ServiceExt;
use tower_stampede::{Cache, Store};

use crate::support::*;

fn app() -> Router {
    let cache = Cache::new(&Store::memory(), "test").unwrap();
    let token = get([("x-csrf-token", "SECRET")]);
    let routes = Router::new().route("/page", get("page")).route("/form", token);
    routes.fallback("other").layer(Site::layer(&cache))
}

/// Sends 1,000 requests, each with the path and the header that `make` returns for its number.
async fn warnings(app: Router, make: impl Fn(usize) -> [String; 3]) -> Vec<String> {
    let log = Log::capture();
    for number in 0..1000 {
        let [path, name, value] = make(number);
        let request = Request::get(path).header(name, value).body(Body::empty()).unwrap();
        app.clone().oneshot(request).await.unwrap();
    }
    log.lines_with("WARN")
}

#[tokio::test]
async fn one_warning_names_the_cause_and_the_line_to_add_and_no_value() {
    let with_user = app().layer(Extension(User("SECRET".into())));
    for (app, path, name, value, line) in [
        (app(), "/page", "cookie", "_ga=1; consent=SECRET", r#".ignore_cookies(["consent"])"#),
        (app(), "/page", "cookie", "SECRET", r#""(no name)""#),
        (app(), "/page", "authorization", "SECRET", ".per_user("),
        (app(), "/page", "x-device", "SECRET", r#".ignore_headers(["x-device"])"#),
        (app(), "/form", "referer", "", r#".omit_header(HeaderName::from_static("x-csrf-token"))"#),
        (with_user, "/page", "referer", "", ".ignore_extension::<suite::support::site::User>()"),
    ] {
        let lines = warnings(app, |n| [path.into(), name.into(), format!("{value}{n}")]).await;
        assert_eq!(lines.len(), 1, "{lines:?}");
        assert!(lines[0].contains(line) && lines[0].contains(path), "{lines:?}");
        assert!(!lines[0].contains("SECRET"), "{lines:?}");
    }
}

#[tokio::test]
async fn a_route_that_mostly_hits_and_urls_that_never_repeat_get_no_warning() {
    let a_tenth_signed_in = |number: usize| {
        let cookie = if number.is_multiple_of(10) { "session=1" } else { "_ga=1" };
        ["/page", "cookie", cookie].map(String::from)
    };
    assert_eq!(warnings(app(), a_tenth_signed_in).await, [""; 0]);
    let crawler = |n: usize| [format!("/page?{n}"), "accept-language".into(), n.to_string()];
    assert_eq!(warnings(app(), crawler).await, [""; 0]);
}

#[tokio::test]
async fn clients_cannot_make_the_warnings_many_or_long() {
    let long = "n".repeat(5000);
    let invented = |n: usize| [format!("/{}{long}", n / 50), "cookie".into(), format!("{long}=1")];
    let lines = warnings(app(), invented).await;
    assert_eq!(lines.len(), 10);
    assert!(lines.iter().all(|line| line.len() < 600), "{lines:?}");
}
