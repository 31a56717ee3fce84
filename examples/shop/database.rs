//! The shop's tables and queries, on SQLite or PostgreSQL.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use sqlx::AnyPool;
use sqlx::any::AnyPoolOptions;

/// As many as `SEED` makes.
pub const PRODUCTS: i64 = 5000;

const SEED: &str = "
    DROP TABLE IF EXISTS stampede_shop_products;
    DROP TABLE IF EXISTS stampede_shop_sales;
    CREATE TABLE stampede_shop_products (id BIGINT PRIMARY KEY, name TEXT, cents BIGINT);
    CREATE TABLE stampede_shop_sales (product BIGINT, customer BIGINT);
    WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 5000)
    INSERT INTO stampede_shop_products SELECT i, 'product ' || i, 500 + i * 37 % 9000 FROM n;
    WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 200000)
    INSERT INTO stampede_shop_sales SELECT 1 + i % 997 % (10 + i % 991), i % 49999 * 7919 % 49999 FROM n;
    ANALYZE stampede_shop_sales";

/// Goes through every sale to count each product's distinct customers.
macro_rules! bestsellers {
    ($condition:literal) => {
        concat!(
            "SELECT p.id, p.name, p.cents, COUNT(DISTINCT s.customer) AS customers
             FROM stampede_shop_sales s JOIN stampede_shop_products p ON p.id = s.product ",
            $condition,
            " GROUP BY p.id, p.name, p.cents ORDER BY customers DESC, p.id LIMIT 10"
        )
    };
}

/// Goes through every sale twice: for the customers of a product's range, and for what else they bought.
const ALSO_BOUGHT: &str = "
    SELECT product FROM stampede_shop_sales
    WHERE customer IN (SELECT customer FROM stampede_shop_sales WHERE product = 1 + $1 % 100)
    GROUP BY product ORDER BY COUNT(*) DESC, product LIMIT 5";

#[derive(serde::Serialize)]
pub struct Product {
    name: String,
    cents: i64,
    also_bought: Vec<i64>,
}

#[derive(serde::Serialize)]
pub struct Bestseller {
    pub id: i64,
    name: String,
    cents: i64,
    customers: i64,
}

#[derive(Clone)]
pub struct Database {
    pool: AnyPool,
    is_postgres: bool,
    queries: Arc<AtomicI64>,
}

impl Database {
    pub async fn open(url: &str) -> sqlx::Result<Self> {
        sqlx::any::install_default_drivers();
        let options =
            AnyPoolOptions::new().max_connections(10).acquire_timeout(Duration::from_secs(10));
        let pool = options.connect(url).await?;
        Ok(Self { pool, is_postgres: url.starts_with("postgres"), queries: Arc::default() })
    }

    pub async fn seed(&self) -> sqlx::Result<()> {
        sqlx::raw_sql(SEED).execute(&self.pool).await?;
        if self.is_postgres {
            let counter = "CREATE SEQUENCE IF NOT EXISTS stampede_shop_queries;
                           SELECT nextval('stampede_shop_queries')";
            sqlx::raw_sql(counter).execute(&self.pool).await?;
        }
        Ok(())
    }

    pub async fn bestsellers(&self) -> sqlx::Result<Vec<Bestseller>> {
        // PostgreSQL runs the subquery once for each query, and so counts them itself.
        let sql = if self.is_postgres {
            bestsellers!("WHERE (SELECT nextval('stampede_shop_queries')) > 0")
        } else {
            bestsellers!("")
        };
        let rows = sqlx::query_as(sql).fetch_all(&self.pool).await?;
        self.queries.fetch_add(1, Relaxed);
        let product = |(id, name, cents, customers)| Bestseller { id, name, cents, customers };
        Ok(rows.into_iter().map(product).collect())
    }

    pub async fn product(&self, id: i64) -> sqlx::Result<Option<Product>> {
        let mut connection = self.pool.acquire().await?;
        let row = sqlx::query_as("SELECT name, cents FROM stampede_shop_products WHERE id = $1");
        let Some((name, cents)) = row.bind(id).fetch_optional(&mut *connection).await? else {
            return Ok(None);
        };
        let also_bought =
            sqlx::query_scalar(ALSO_BOUGHT).bind(id).fetch_all(&mut *connection).await?;
        Ok(Some(Product { name, cents, also_bought }))
    }

    /// Says whether the product exists.
    pub async fn set_price(&self, id: i64, cents: i64) -> sqlx::Result<bool> {
        let update = sqlx::query("UPDATE stampede_shop_products SET cents = $1 WHERE id = $2");
        Ok(update.bind(cents).bind(id).execute(&self.pool).await?.rows_affected() > 0)
    }

    /// The expensive queries that this process has run.
    pub fn queries_run(&self) -> i64 {
        self.queries.load(Relaxed)
    }

    /// The expensive queries that the database has counted, if it can.
    pub async fn queries_counted(&self) -> sqlx::Result<Option<i64>> {
        if !self.is_postgres {
            return Ok(None);
        }
        let count = sqlx::query_scalar("SELECT last_value FROM stampede_shop_queries");
        count.fetch_optional(&self.pool).await
    }
}
