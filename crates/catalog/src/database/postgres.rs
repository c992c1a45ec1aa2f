//! A cluster's catalog, and the connections to it.
//!
//! sqlx's own pool pings each connection that comes back, without a time limit: that doubles the
//! round trips, and a server that vanishes keeps the whole pool for as long as TCP tries.

use std::str::FromStr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{fmt, io};

use sqlx::postgres::{PgArguments, PgConnectOptions, PgDatabaseError, PgRow, PgSeverity};
use sqlx::{AssertSqlSafe, ConnectOptions, Connection, PgConnection};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Catalog, CatalogError, Engine, OpenError, Result, schema};

const TO_CONNECT: Duration = Duration::from_secs(5);
const TO_ANSWER: Duration = Duration::from_secs(10);
/// A connection that has been idle for longer is tried before it is trusted.
const FRESH: Duration = Duration::from_secs(1);

/// A client that is cut off must not keep its locks. And a plan that was made while a table was
/// small is kept, so it must not be one that scans the table.
const SESSION: &str = "SET idle_in_transaction_session_timeout = '10s'; SET lock_timeout = '9s';
    SET default_transaction_isolation = 'read committed'; SET enable_seqscan = off; SET jit = off";

/// Where a PostgreSQL database is. It is shown without its password.
#[derive(Clone)]
pub struct DatabaseUrl(Box<PgConnectOptions>);

impl FromStr for DatabaseUrl {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        if !["postgres://", "postgresql://"].iter().any(|scheme| text.starts_with(scheme)) {
            return Err("it must look like postgres://USER:PASSWORD@HOST/DATABASE".to_owned());
        }
        let options = PgConnectOptions::from_str(text).map_err(|error| error.to_string())?;
        Ok(Self(options.application_name("aenv").disable_statement_logging().into()))
    }
}

impl DatabaseUrl {
    pub fn host_and_port(&self) -> (&str, u16) {
        (self.0.get_host(), self.0.get_port())
    }
}

impl fmt::Display for DatabaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (user, host, port) = (self.0.get_username(), self.0.get_host(), self.0.get_port());
        write!(f, "postgres://{user}@{host}:{port}/{}", self.0.get_database().unwrap_or(user))
    }
}

impl fmt::Debug for DatabaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[derive(Debug)]
pub(crate) struct Pool {
    url: DatabaseUrl,
    idle: Mutex<Vec<(PgConnection, Instant)>>,
    permits: Arc<Semaphore>,
    /// A call has failed for want of the database.
    failed: AtomicBool,
}

impl Pool {
    pub(super) async fn open(
        url: &DatabaseUrl,
        size: usize,
    ) -> std::result::Result<Self, OpenError> {
        let place = url.to_string();
        let failed = |source| OpenError::Database { place: place.clone(), source };
        let mut connection = within(TO_CONNECT, url.0.connect()).await.map_err(failed)?;
        let found = lock_version(&mut connection).await.map_err(failed)?;
        let mut script = String::new();
        for (version, step) in schema::steps_after(found.cast_unsigned(), &place)? {
            script += &schema::for_postgres(step);
            script += &format!("INSERT INTO versions VALUES ({version});");
        }
        let migrate = sqlx::raw_sql(AssertSqlSafe(script + "COMMIT"));
        sqlx::Executor::execute(&mut connection, migrate).await.map_err(failed)?;
        connection.close().await.map_err(failed)?;
        Ok(Self::new(url, size))
    }

    fn new(url: &DatabaseUrl, size: usize) -> Self {
        let (idle, permits) = (Mutex::default(), Semaphore::new(size).into());
        Self { url: url.clone(), idle, permits, failed: false.into() }
    }

    fn idle(&self) -> MutexGuard<'_, Vec<(PgConnection, Instant)>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) async fn lend(self: &Arc<Self>) -> Result<Lent> {
        let lend = async {
            let permit = Arc::clone(&self.permits).acquire_owned().await;
            let permit = permit.map_err(|_| sqlx::Error::PoolClosed)?;
            let connection = Some(self.connection().await?);
            Ok(Lent {
                connection,
                pool: Arc::clone(self),
                in_transaction: false,
                permit: Some(permit),
            })
        };
        within(TO_CONNECT, lend).await.map_err(|error| self.unreachable(error))
    }

    fn unreachable(&self, error: sqlx::Error) -> CatalogError {
        self.failed.store(true, Ordering::Relaxed);
        CatalogError::Unreachable(error)
    }

    async fn connection(&self) -> sqlx::Result<PgConnection> {
        let idle = self.idle().pop();
        if let Some((mut connection, since)) = idle {
            if since.elapsed() < FRESH || within(TO_CONNECT / 2, connection.ping()).await.is_ok() {
                return Ok(connection);
            }
            self.idle().clear();
        }
        let mut connection = self.url.0.connect().await?;
        sqlx::Executor::execute(&mut connection, SESSION).await?;
        Ok(connection)
    }

    pub(super) async fn close(&self) {
        self.permits.close();
        let idle = std::mem::take(&mut *self.idle());
        for (connection, _) in idle {
            let _ = within(FRESH, connection.close()).await;
        }
    }
}

impl Catalog {
    /// The same catalog over one further connection, for what must not wait behind a burst.
    pub fn with_own_connection(&self) -> Self {
        let Engine::Postgres(pool) = &self.engine else { return self.clone() };
        Self { engine: Engine::Postgres(Pool::new(&pool.url, 1).into()), ..self.clone() }
    }

    /// Whether a call has found the database away since this was last asked.
    pub fn was_away(&self) -> bool {
        matches!(&self.engine, Engine::Postgres(pool) if pool.failed.swap(false, Ordering::Relaxed))
    }
}

/// Begins a transaction in which no other server migrates.
async fn lock_version(connection: &mut PgConnection) -> sqlx::Result<i32> {
    let begin = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL client_min_messages = warning;
        SELECT pg_advisory_xact_lock(hashtextextended('migrations', 0));
        CREATE TABLE IF NOT EXISTS versions (version INTEGER PRIMARY KEY)";
    sqlx::Executor::execute(&mut *connection, begin).await?;
    sqlx::query_scalar("SELECT COALESCE(MAX(version), 0) FROM versions").fetch_one(connection).await
}

async fn within<T>(
    limit: Duration,
    work: impl Future<Output = sqlx::Result<T>>,
) -> sqlx::Result<T> {
    let late = || io::Error::new(io::ErrorKind::TimedOut, format!("no answer within {limit:?}"));
    tokio::time::timeout(limit, work).await.map_err(|_| late())?
}

/// A connection on loan. One that breaks, or whose caller gives up half way, is closed.
#[derive(Debug)]
pub(super) struct Lent {
    connection: Option<PgConnection>,
    pool: Arc<Pool>,
    in_transaction: bool,
    permit: Option<OwnedSemaphorePermit>,
}

impl Lent {
    pub async fn begin(&mut self) -> Result<()> {
        self.in_transaction = true;
        self.command("BEGIN").await
    }

    pub async fn commit(mut self) -> Result<()> {
        self.in_transaction = false;
        self.command("COMMIT").await
    }

    async fn command(&mut self, text: &'static str) -> Result<()> {
        let mut connection = self.take()?;
        let done = within(TO_ANSWER, sqlx::Executor::execute(&mut connection, text)).await;
        self.settle(connection, done).map(drop)
    }

    pub async fn run(&mut self, text: String, values: PgArguments) -> Result<u64> {
        let mut connection = self.take()?;
        let query = sqlx::query_with(AssertSqlSafe(text), values);
        let done = within(TO_ANSWER, query.execute(&mut connection)).await;
        Ok(self.settle(connection, done)?.rows_affected())
    }

    pub async fn rows(&mut self, text: String, values: PgArguments) -> Result<Vec<PgRow>> {
        let mut connection = self.take()?;
        let query = sqlx::query_with(AssertSqlSafe(text), values);
        let rows = within(TO_ANSWER, query.fetch_all(&mut connection)).await;
        self.settle(connection, rows)
    }

    fn take(&mut self) -> Result<PgConnection> {
        self.connection.take().ok_or(CatalogError::Unreachable(sqlx::Error::PoolClosed))
    }

    fn settle<T>(&mut self, connection: PgConnection, result: sqlx::Result<T>) -> Result<T> {
        match result {
            Err(error) if is_loss(&error) => {
                self.pool.idle().clear();
                Err(self.pool.unreachable(error))
            }
            result => {
                self.connection = Some(connection);
                Ok(result?)
            }
        }
    }
}

fn is_loss(error: &sqlx::Error) -> bool {
    /// A lock that a vanished client still has, or a primary that has become a standby.
    const PASSING: [&str; 2] = ["55P03", "25006"];
    let refusal = error.as_database_error().and_then(|e| e.try_downcast_ref::<PgDatabaseError>());
    refusal.is_none_or(|e| e.severity() != PgSeverity::Error || PASSING.contains(&e.code()))
}

impl Drop for Lent {
    fn drop(&mut self) {
        let Some(connection) = self.connection.take() else { return };
        if !self.in_transaction {
            return self.pool.idle().push((connection, Instant::now()));
        }
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let (pool, permit) = (Arc::clone(&self.pool), self.permit.take());
            runtime.spawn(async move {
                let connection = Some(connection);
                let mut lent = Self { connection, pool, in_transaction: false, permit };
                let _ = lent.command("ROLLBACK").await;
            });
        }
    }
}
