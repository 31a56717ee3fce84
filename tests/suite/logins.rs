//! Passwords that change while the store is in use.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tower_stampede::{Cache, Login, Store};

use crate::support::*;

/// Each token is a user of its own. Removing the user closes the connections that are still logged
/// in as it, as a managed service does when a token expires.
fn issue(servers: &[&Redis], token: usize) {
    servers
        .iter()
        .for_each(|it| it.run(&format!("ACL SETUSER app{token} on >secret{token} ~* &* +@all")));
}

fn is_in_use(servers: &[&Redis], token: usize) -> bool {
    servers.iter().any(|it| it.ask::<String>("CLIENT LIST").contains(&format!("user=app{token} ")))
}

async fn rotate_under_load(url: &str, servers: &[&Redis]) {
    let token = Arc::new(AtomicUsize::new(0));
    issue(servers, 0);
    let stores = [(); 2].map(|()| {
        let token = token.clone();
        let login = move || {
            let token = token.load(SeqCst);
            let login = Login::new(format!("app{token}"), format!("secret{token}"));
            std::future::ready(Ok::<_, String>(login.valid_for(secs(1))))
        };
        Store::builder(url).login_with(login).build().unwrap()
    });
    let caches = stores.each_ref().map(|store| Cache::new(store, "load").unwrap());
    let mut keys = 0..;
    let mut load = async || {
        let key = keys.next().unwrap().to_string();
        let gate = Gate::default();
        let values = tokio::join!(count(&caches[0], &key, &gate), count(&caches[1], &key, &gate));
        assert_eq!(values, (1, 1));
        caches[0].invalidate(&key).await.unwrap();
    };
    load().await;
    for next in 1..=2 {
        assert!(is_in_use(servers, next - 1));
        issue(servers, next);
        token.store(next, SeqCst);
        until("all connections have the new login", async || {
            load().await;
            !is_in_use(servers, next - 1)
        })
        .await;
        servers.iter().for_each(|it| it.run(&format!("ACL DELUSER app{}", next - 1)));
    }
    assert!(caches.iter().all(|cache| cache.stats().redis_errors == 0));

    // New connections need the newest login too.
    servers.iter().for_each(|it| it.run("CLIENT KILL USER app2"));
    exercise(&stores, "after").await;
}

#[tokio::test]
async fn on_one_server() {
    let redis = Redis::start().await;
    rotate_under_load(&redis.url(), &[&redis]).await;
}

#[tokio::test]
async fn with_sentinel() {
    let servers = Sentinels::start().await;
    rotate_under_load(&servers.url(), &[&servers.primary]).await;
}

#[tokio::test]
async fn in_a_cluster() {
    let cluster = Cluster::start().await;
    rotate_under_load(&cluster.url(), &cluster.nodes.iter().collect::<Vec<_>>()).await;
}

#[tokio::test]
async fn a_source_that_fails_is_named_and_asked_again() {
    let (_redis, url) = Outage::redis().await;
    let works = Arc::new(AtomicUsize::new(0));
    let source = works.clone();
    let store = Store::builder(&url).login_with(move || {
        std::future::ready(match source.load(SeqCst) {
            0 => Err("the token service is down"),
            _ => Ok(Login::new("app", Outage::PASSWORD)),
        })
    });
    let store = store.build().unwrap();
    let why = store.check().await.unwrap_err().to_string();
    assert!(why.contains("the token service is down"), "{why}");
    works.store(1, SeqCst);
    until("it connects", async || store.check().await.is_ok()).await;
}

#[tokio::test]
async fn a_large_value_needs_no_new_login_while_the_connections_work() {
    let redis = Redis::start().await;
    let token = Arc::new(AtomicUsize::new(0));
    issue(&[&redis], 0);
    let current = token.clone();
    let login = move || {
        let is_up = current.load(SeqCst) == 0;
        std::future::ready(
            is_up.then(|| Login::new("app0", "secret0")).ok_or("the service is down"),
        )
    };
    let store = Store::builder(&redis.url()).login_with(login).build().unwrap();
    let cache = Cache::builder(&store, "test").near_size(0).build().unwrap();
    store.check().await.unwrap();
    token.store(1, SeqCst);
    let large = bytes::Bytes::from(vec![7; 1 << 19]);
    cache.set("key", LASTING, large.clone()).await.unwrap();
    assert_eq!((cache.get("key").await, cache.stats().degraded), (Some(large), false));
}

#[tokio::test]
async fn a_password_file_opens_as_people_save_it_or_its_fault_is_named() {
    let redis = Redis::configured("user app on >hunter2 ~* &* +@all", &[]).await;
    let file = tempfile::NamedTempFile::new().unwrap();
    let url = redis.url().replace("//", "//app@");
    let open = |content: &[u8], password: Option<&str>| {
        std::fs::write(&file, content).unwrap();
        let settings =
            serde_json::json!({ "url": url, "password_file": file.path(), "password": password });
        serde_json::from_value::<tower_stampede::StoreBuilder>(settings).unwrap().build()
    };
    for content in ["hunter2", "\u{feff}hunter2\r\n", "\n hunter2 \t\r\n\r\n", "hunter2\r"] {
        open(content.as_bytes(), None).unwrap().check().await.unwrap();
    }
    let utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    for (content, password, fault) in [
        (&b""[..], None, "is empty"),
        ("\u{feff} \r\n".as_bytes(), None, "is empty"),
        (&utf16("\u{feff}hunter2\r\n"), None, "UTF-16"),
        (&utf16("hunter2"), None, "UTF-16"),
        (b"hunter2\xe9", None, "not UTF-8"),
        (b"app\nhunter2\n", None, "several lines"),
        (b"hunter2", Some("hunter2"), "not both"),
    ] {
        let error = open(content, password).unwrap_err().to_string();
        assert!(error.contains(fault) && !error.contains("hunter2"), "{error}");
    }
}
