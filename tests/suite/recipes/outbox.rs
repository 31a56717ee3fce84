use sqlx::SqlitePool;
use tower_stampede::{Cache, Invalidations, Lock};

const OUTBOX: &str = "CREATE TABLE outbox (id INTEGER PRIMARY KEY AUTOINCREMENT, tag TEXT NOT NULL)";

async fn save_price(pool: &SqlitePool, id: i64, cents: i64) -> sqlx::Result<()> {
    let mut transaction = pool.begin().await?;
    let update = sqlx::query("UPDATE products SET cents = ? WHERE id = ?");
    update.bind(cents).bind(id).execute(&mut *transaction).await?;
    let note = sqlx::query("INSERT INTO outbox (tag) VALUES (?)");
    note.bind(format!("product:{id}")).execute(&mut *transaction).await?;
    transaction.commit().await
}

/// Every process calls this about once a second.
async fn drain_outbox(cache: &Cache, pool: &SqlitePool) -> anyhow::Result<()> {
    let Some(_guard) = Lock::new(cache.store(), "outbox").try_acquire().await? else {
        return Ok(()); // another process is at it
    };
    let select = sqlx::query_as("SELECT id, tag FROM outbox ORDER BY id LIMIT 1000");
    let rows: Vec<(i64, String)> = select.fetch_all(pool).await?;
    let changed = rows.iter().fold(Invalidations::new(), |all, (_, tag)| all.tag(tag));
    cache.invalidate_all(changed).await?;
    // Only the rows that were read are deleted, since one with a lower id may have committed since.
    for (id, _) in rows {
        sqlx::query("DELETE FROM outbox WHERE id = ?").bind(id).execute(pool).await?;
    }
    Ok(())
}
