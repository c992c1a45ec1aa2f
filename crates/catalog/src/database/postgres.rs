//! A cluster's catalog, and the connections to it.
//!
//! sqlx's own pool pings each connection that comes back, without a time limit: that doubles the
//! round trips, and a server that vanishes keeps the whole pool for as long as TCP tries.
//!
//! A connection can break after a commit has been sent and before its reply has come. So every
//! transaction begins by writing its number into its connection's row of `receipts`. Whoever loses
//! a reply reads that row through another connection, which waits for the transaction to end, and
//! finds the number there only if it was committed. PostgreSQL's own `pg_xact_status` would not do,
//! because a server that has crashed can give the same id to another transaction.
//!
//! A pooler in transaction mode lends another session to each transaction. So behind one, every
//! statement is in a transaction, which carries the settings, and no statement stays prepared.

use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io};

use aenv_types::random_hex;
use parking_lot::Mutex;
use sqlx::postgres::{PgArguments, PgConnectOptions, PgDatabaseError, PgRow, PgSeverity};
use sqlx::{AssertSqlSafe, ConnectOptions, Connection, PgConnection, Row};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Result, schema};
use crate::error::{CatalogError, OpenError};

const TO_CONNECT: Duration = Duration::from_secs(5);
const TO_ANSWER: Duration = Duration::from_secs(10);
/// A connection that has been idle for longer is tried before it is trusted.
const FRESH: Duration = Duration::from_secs(1);
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(500);

/// A client that is cut off must not keep its locks. And a plan that was made while a table was
/// small is kept, so it must not be one that scans the table.
const SETTINGS: [(&str, &str); 4] = [
    ("idle_in_transaction_session_timeout", "10s"),
    ("lock_timeout", "9s"),
    ("enable_seqscan", "off"),
    ("jit", "off"),
];

/// Behind a pooler, `pg_dump` leaves its empty search path on a session that others then get.
const BEGIN_ANEW: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL search_path TO DEFAULT;";

/// The statements that apply the settings for a `scope` of `SESSION` or `LOCAL`.
fn settings(scope: &str) -> String {
    SETTINGS.map(|(name, value)| format!("SET {scope} {name} = '{value}';")).concat()
}

/// Where a PostgreSQL database is. It is shown without its password.
#[derive(Clone)]
pub struct DatabaseUrl(Box<PgConnectOptions>);

impl FromStr for DatabaseUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if !["postgres://", "postgresql://"].iter().any(|scheme| text.starts_with(scheme)) {
            return Err("it must look like postgres://USER:PASSWORD@HOST/DATABASE".to_owned());
        }
        let options = PgConnectOptions::from_str(text).map_err(|error| error.to_string())?;
        // PgBouncer refuses a connection that sets this, and no column is a float.
        let options = options.extra_float_digits(None);
        Ok(Self(options.application_name("aenv").disable_statement_logging().into()))
    }
}

impl DatabaseUrl {
    pub fn host_and_port(&self) -> (&str, u16) {
        (self.0.get_host(), self.0.get_port())
    }

    /// A pooler refuses or drops a setting that comes with the connection. Where PostgreSQL itself
    /// refuses that connection, the next one says why.
    async fn is_pooled(&self) -> bool {
        let ask = async {
            let mut connection = self.0.clone().options([("aenv.direct", "yes")]).connect().await?;
            let row = sqlx::Executor::fetch_one(&mut connection, "SHOW aenv.direct").await;
            connection.close().await.and(row?.try_get::<String, _>(0))
        };
        match within(TO_CONNECT, ask).await {
            Ok(value) => value != "yes",
            Err(_) => true,
        }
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
    is_pooled: bool,
    idle: Mutex<Vec<(PgConnection, Receipt, Instant)>>,
    permits: Arc<Semaphore>,
}

/// Names a connection's latest transaction.
#[derive(Clone, Debug)]
struct Receipt {
    connection: String,
    number: i64,
}

impl Pool {
    pub(super) async fn open(url: &DatabaseUrl, size: usize) -> Result<Self, OpenError> {
        let place = url.to_string();
        let failed = |source| OpenError::Database { place: place.clone(), source };
        let mut connection = within(TO_CONNECT, url.0.connect()).await.map_err(failed)?;
        let (found, recorded) = lock_version(&mut connection).await.map_err(failed)?;
        if let Some(statements) = schema::upgrade(found, &recorded, &place)? {
            let (statements, version) = (schema::for_postgres(&statements), schema::VERSION);
            let script = format!("{statements}INSERT INTO versions VALUES ({version}); COMMIT");
            let migrate = sqlx::raw_sql(AssertSqlSafe(script));
            sqlx::Executor::execute(&mut connection, migrate).await.map_err(failed)?;
        } else {
            // A pooler would discard a connection that is closed within a transaction.
            sqlx::Executor::execute(&mut connection, "ROLLBACK").await.map_err(failed)?;
        }
        connection.close().await.map_err(failed)?;
        let is_pooled = url.is_pooled().await;
        if is_pooled {
            tracing::info!("{place} is behind a pooler");
        }
        Ok(Self::new(url, is_pooled, size))
    }

    /// Another pool of one connection to the same database.
    pub(super) fn apart(&self) -> Self {
        Self::new(&self.url, self.is_pooled, 1)
    }

    fn new(url: &DatabaseUrl, is_pooled: bool, size: usize) -> Self {
        let (idle, permits) = (Mutex::default(), Semaphore::new(size).into());
        Self { url: url.clone(), is_pooled, idle, permits }
    }

    pub(super) async fn lend(self: &Arc<Self>) -> Result<Lent> {
        let lend = async {
            let permit = Arc::clone(&self.permits).acquire_owned().await;
            let permit = permit.map_err(|_| sqlx::Error::PoolClosed)?;
            let (connection, receipt) = self.connection().await?;
            let (connection, pool, permit) = (Some(connection), Arc::clone(self), Some(permit));
            Ok(Lent { connection, receipt, pool, in_transaction: false, permit })
        };
        within(TO_CONNECT, lend).await.map_err(CatalogError::Unreachable)
    }

    async fn connection(&self) -> sqlx::Result<(PgConnection, Receipt)> {
        let idle = self.idle.lock().pop();
        if let Some((mut connection, receipt, since)) = idle {
            if since.elapsed() < FRESH || within(TO_CONNECT / 2, connection.ping()).await.is_ok() {
                return Ok((connection, receipt));
            }
            self.idle.lock().clear();
        }
        let mut connection = self.url.0.connect().await?;
        if !self.is_pooled {
            let session =
                settings("SESSION") + "SET default_transaction_isolation = 'read committed'";
            sqlx::Executor::execute(&mut connection, sqlx::raw_sql(AssertSqlSafe(session))).await?;
        }
        Ok((connection, Receipt { connection: random_hex::<16>(), number: 0 }))
    }

    /// The statements that begin a transaction.
    fn begin(&self) -> String {
        match self.is_pooled {
            true => format!("{BEGIN_ANEW} {}", settings("LOCAL")),
            false => "BEGIN;".to_owned(),
        }
    }

    /// Asks until the database has said whether the transaction was committed.
    async fn was_committed(&self, receipt: &Receipt) -> bool {
        // Unlike a SELECT, this waits for a row that the transaction is inserting, and a standby
        // that may be behind refuses it.
        let read = format!(
            "{} INSERT INTO receipts VALUES ('{}', 0, 0) ON CONFLICT (id)
             DO UPDATE SET at = receipts.at RETURNING number; ROLLBACK",
            self.begin(),
            receipt.connection
        );
        loop {
            let ask = async {
                let (mut connection, _) = self.connection().await?;
                let read = sqlx::raw_sql(AssertSqlSafe(read.clone()));
                let rows = sqlx::Executor::fetch_all(&mut connection, read).await?;
                rows.first().ok_or(sqlx::Error::RowNotFound)?.try_get::<i64, _>(0)
            };
            match within(TO_CONNECT + TO_ANSWER, ask).await {
                Ok(number) => return number == receipt.number,
                Err(error) => tracing::debug!("cannot yet tell whether a commit was made: {error}"),
            }
            tokio::time::sleep(ASK_AGAIN_AFTER).await;
        }
    }

    pub(super) async fn close(&self) {
        self.permits.close();
        let idle = std::mem::take(&mut *self.idle.lock());
        for (connection, ..) in idle {
            let _ = within(FRESH, connection.close()).await;
        }
    }
}

/// Begins a transaction in which no other server migrates. Returns the schema's version, and the
/// checksums of its migrations.
async fn lock_version(connection: &mut PgConnection) -> sqlx::Result<(u32, Vec<String>)> {
    let begin = format!(
        "{BEGIN_ANEW} SET LOCAL client_min_messages = warning;
        SELECT pg_advisory_xact_lock(hashtextextended('migrations', 0));
        CREATE TABLE IF NOT EXISTS versions (version INTEGER PRIMARY KEY)"
    );
    sqlx::Executor::execute(&mut *connection, sqlx::raw_sql(AssertSqlSafe(begin))).await?;
    let found =
        sqlx::query_scalar("SELECT COALESCE(MAX(version), 0) FROM versions").persistent(false);
    let found = i32::cast_unsigned(found.fetch_one(&mut *connection).await?);
    if found < schema::HAS_CHECKSUMS {
        return Ok((found, Vec::new()));
    }
    Ok((
        found,
        sqlx::query_scalar(schema::READ_CHECKSUMS).persistent(false).fetch_all(connection).await?,
    ))
}

async fn within<T>(
    limit: Duration,
    work: impl Future<Output = sqlx::Result<T>>,
) -> sqlx::Result<T> {
    let late = || io::Error::new(io::ErrorKind::TimedOut, format!("no answer within {limit:?}"));
    tokio::time::timeout(limit, work).await.map_err(|_| late())?
}

/// A connection that is borrowed from the pool. One that breaks, or whose caller gives up half way, is closed.
#[derive(Debug)]
pub(super) struct Lent {
    connection: Option<PgConnection>,
    receipt: Receipt,
    pool: Arc<Pool>,
    in_transaction: bool,
    permit: Option<OwnedSemaphorePermit>,
}

impl Lent {
    pub async fn begin(&mut self) -> Result<()> {
        self.in_transaction = true;
        self.receipt.number += 1;
        let Receipt { connection, number } = &self.receipt;
        let begin = format!(
            "{} INSERT INTO receipts VALUES ('{connection}', {number}, clock_micros())
             ON CONFLICT (id) DO UPDATE SET number = excluded.number, at = excluded.at",
            self.pool.begin()
        );
        self.command(begin).await
    }

    pub async fn commit(mut self) -> Result<()> {
        self.in_transaction = false;
        let Err(error) = self.command("COMMIT".into()).await else { return Ok(()) };
        if !error.is_unreachable() {
            return Err(error);
        }
        tracing::warn!("the reply to a commit was lost, so its outcome is being read back");
        if self.pool.was_committed(&self.receipt).await { Ok(()) } else { Err(error) }
    }

    async fn command(&mut self, text: String) -> Result<()> {
        let (mut connection, text) = (self.take()?, sqlx::raw_sql(AssertSqlSafe(text)));
        let done = within(TO_ANSWER, sqlx::Executor::execute(&mut connection, text)).await;
        self.settle(connection, done).map(drop)
    }

    pub async fn run(&mut self, text: String, values: PgArguments) -> Result<u64> {
        let (has_begun, mut connection) = (self.begin_if_pooled().await?, self.take()?);
        let query = sqlx::query_with(AssertSqlSafe(text), values).persistent(!self.pool.is_pooled);
        let done = within(TO_ANSWER, query.execute(&mut connection)).await;
        let count = self.settle(connection, done)?.rows_affected();
        self.commit_if(has_begun).await.map(|()| count)
    }

    pub async fn rows(&mut self, text: String, values: PgArguments) -> Result<Vec<PgRow>> {
        let (has_begun, mut connection) = (self.begin_if_pooled().await?, self.take()?);
        let query = sqlx::query_with(AssertSqlSafe(text), values).persistent(!self.pool.is_pooled);
        let rows = within(TO_ANSWER, query.fetch_all(&mut connection)).await;
        let rows = self.settle(connection, rows)?;
        self.commit_if(has_begun).await.map(|()| rows)
    }

    /// Begins a transaction for one statement if that needs one, and says whether it did.
    async fn begin_if_pooled(&mut self) -> Result<bool> {
        if self.in_transaction || !self.pool.is_pooled {
            return Ok(false);
        }
        self.in_transaction = true;
        self.command(self.pool.begin()).await.map(|()| true)
    }

    async fn commit_if(&mut self, has_begun: bool) -> Result<()> {
        if !has_begun {
            return Ok(());
        }
        self.in_transaction = false;
        self.command("COMMIT".into()).await
    }

    fn take(&mut self) -> Result<PgConnection> {
        self.connection.take().ok_or(CatalogError::Unreachable(sqlx::Error::PoolClosed))
    }

    fn settle<T>(&mut self, connection: PgConnection, result: sqlx::Result<T>) -> Result<T> {
        match result {
            Err(error) if is_loss(&error) => {
                self.pool.idle.lock().clear();
                Err(CatalogError::Unreachable(error))
            }
            result => {
                self.connection = Some(connection);
                Ok(result?)
            }
        }
    }
}

fn is_loss(error: &sqlx::Error) -> bool {
    /// The codes for a lock that a vanished client still has, and for a primary turned standby.
    const PASSING: [&str; 2] = ["55P03", "25006"];
    let refusal = error.as_database_error().and_then(|e| e.try_downcast_ref::<PgDatabaseError>());
    refusal.is_none_or(|e| e.severity() != PgSeverity::Error || PASSING.contains(&e.code()))
}

impl Drop for Lent {
    fn drop(&mut self) {
        let Some(connection) = self.connection.take() else { return };
        let receipt = self.receipt.clone();
        if !self.in_transaction {
            return self.pool.idle.lock().push((connection, receipt, Instant::now()));
        }
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let (pool, permit) = (Arc::clone(&self.pool), self.permit.take());
            runtime.spawn(async move {
                let connection = Some(connection);
                let mut lent = Self { connection, receipt, pool, in_transaction: false, permit };
                let _ = lent.command("ROLLBACK".into()).await;
            });
        }
    }
}
