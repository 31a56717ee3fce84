//! The recipes that keep data fresh after a write.

use crate::support::*;

#[test]
fn the_manual_has_these_recipes() {
    let manual = include_str!("../../docs/recipes.md");
    assert!(manual.contains(include_str!("recipes/own_writes.rs")));
    assert!(manual.contains(include_str!("recipes/outbox.rs")));
}

mod own_writes {
    use axum::routing::get;

    use super::*;

    include!("recipes/own_writes.rs");

    #[tokio::test]
    async fn the_author_sees_the_write_before_its_message_arrives() {
        let redis = Redis::start().await;
        let wire = Wire::to(&redis).await;
        let row = Row::default();
        let servers = [redis.store(), wire.store.clone()].map(|store| {
            let cache = Cache::builder(&store, "test").near_ttl(HOUR).build().unwrap();
            let read = async |State(row): State<Row>| row.query().await.unwrap().to_string();
            let write = async |State(row): State<Row>| row.write().to_string();
            let routes = Router::new().route("/", get(read).put(write)).with_state(row.clone());
            Server::start(with_own_writes(routes, cache.clone(), Site::layer(&cache)))
        });
        let [first, second] = servers.each_ref().map(|server| server.client(Default::default()));
        until_listening(&redis, 2).await;
        assert_eq!(second.get("/").await.text(), "0");

        wire.hold_messages();
        let saved = first.get("/").method("PUT").await;
        let cookie = saved.header("set-cookie").split(';').next().unwrap();
        assert_eq!(second.get("/").await.text(), "0");
        assert_eq!(second.get("/").header("cookie", cookie).await.text(), "1");
        assert_eq!(second.get("/").header("cookie", cookie).await.outcome(), "hit");
    }
}

mod outbox {
    use tower_stampede::Computed;

    use super::*;

    include!("recipes/outbox.rs");

    #[tokio::test]
    async fn a_write_whose_process_died_is_invalidated_by_another_even_after_an_outage() {
        let redis = Redis::start().await;
        let folder = tempfile::tempdir().unwrap();
        let url = format!("sqlite://{}/shop.db?mode=rwc", folder.path().display());
        let pool = SqlitePool::connect(&url).await.unwrap();
        for statement in [OUTBOX, "CREATE TABLE products AS SELECT 7 AS id, 100 AS cents"] {
            sqlx::query(statement).execute(&pool).await.unwrap();
        }
        let cache = Cache::new(&redis.store(), "test").unwrap();
        let price = async || {
            let pool = pool.clone();
            let query = async move || {
                let cents = sqlx::query_scalar("SELECT cents FROM products").fetch_one(&pool).await;
                cents.map(|cents: i64| Computed::new(LASTING, cents).tag("product:7"))
            };
            cache.get_or_compute_with("price", query).await.unwrap()
        };
        assert_eq!(price().await, 100);

        // The writer commits, and does nothing more.
        save_price(&pool, 7, 250).await.unwrap();
        assert_eq!(price().await, 100);
        redis.process.freeze();
        assert!(drain_outbox(&cache, &pool).await.is_err());
        redis.process.thaw();
        until("the outbox is empty", async || {
            let _ = drain_outbox(&cache, &pool).await;
            sqlx::query("SELECT 1 FROM outbox").fetch_all(&pool).await.unwrap().is_empty()
        })
        .await;
        assert_eq!(price().await, 250);
    }
}
