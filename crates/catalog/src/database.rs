//! Opening the database, and what all queries share.

use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use aenv_types::Time;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{Sqlite, SqlitePool, Transaction};

/// Step `n` takes the schema from version `n` to `n + 1`. A released step is never edited.
const MIGRATIONS: &[&str] = &[concat!(
    include_str!("../migrations/1.sql"),
    include_str!("../migrations/1-builds.sql"),
    include_str!("../migrations/1-storage.sql"),
)];

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("cannot open the catalog {}", path.display())]
    Database { path: PathBuf, source: sqlx::Error },
    #[error("the catalog {} has format {found}, from a newer aenv; this one reads up to {}",
        path.display(), MIGRATIONS.len())]
    TooNew { path: PathBuf, found: u32 },
}

#[derive(Debug, thiserror::Error)]
pub enum CatalogError {
    #[error("the catalog failed")]
    Database(#[from] sqlx::Error),
    #[error("the catalog's record of {id} is damaged: {reason}")]
    Damaged { id: String, reason: String },
}

impl CatalogError {
    /// Its disk has no room for the change.
    pub fn is_full(&self) -> bool {
        const SQLITE_FULL: &str = "13";
        let Self::Database(sqlx::Error::Database(error)) = self else { return false };
        error.code().is_some_and(|code| code == SQLITE_FULL)
    }
}

pub(crate) type Result<T> = std::result::Result<T, CatalogError>;
pub(crate) type Tx = Transaction<'static, Sqlite>;

#[derive(Clone, Debug)]
pub struct Catalog {
    /// SQLite has one writer. Queueing for it here is fair, and quicker than its own retries.
    writer: SqlitePool,
    pub(crate) readers: SqlitePool,
    log: PathBuf,
}

impl Catalog {
    /// Opens the file at `path`, making or migrating it as needed.
    pub async fn open(path: &Path) -> std::result::Result<Self, OpenError> {
        let failed = |source| OpenError::Database { path: path.to_owned(), source };
        let catalog = Self::connect(path).await.map_err(failed)?;
        let version = sqlx::query_scalar("PRAGMA user_version").fetch_one(&catalog.writer).await;
        let found: u32 = version.map_err(failed)?;
        let Some(steps) = MIGRATIONS.get(found as usize..) else {
            return Err(OpenError::TooNew { path: path.to_owned(), found });
        };
        for (version, step) in (found + 1..).zip(steps) {
            catalog.migrate(version, step).await.map_err(failed)?;
        }
        Ok(catalog)
    }

    async fn connect(path: &Path) -> sqlx::Result<Self> {
        // It holds tokens and secrets, and SQLite gives its other files this one's mode.
        if !path.exists() {
            std::fs::File::options().create_new(true).write(true).mode(0o600).open(path)?;
        }
        let options = SqliteConnectOptions::new()
            .filename(path)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Normal)
            .busy_timeout(Duration::from_secs(5));
        let pool = |size| {
            let pool = SqlitePoolOptions::new().max_connections(size).test_before_acquire(false);
            pool.idle_timeout(None).max_lifetime(None).connect_with(options.clone())
        };
        let mut log = path.as_os_str().to_owned();
        log.push("-wal");
        Ok(Self { writer: pool(1).await?, readers: pool(4).await?, log: log.into() })
    }

    async fn migrate(&self, version: u32, step: &'static str) -> sqlx::Result<()> {
        let mut tx = self.writer.begin().await?;
        sqlx::raw_sql(step).execute(&mut *tx).await?;
        let mark = sqlx::AssertSqlSafe(format!("PRAGMA user_version = {version}"));
        sqlx::raw_sql(mark).execute(&mut *tx).await?;
        tx.commit().await
    }

    pub(crate) async fn begin(&self) -> Result<Tx> {
        Ok(self.writer.begin_with("BEGIN IMMEDIATE").await?)
    }

    pub(crate) fn writer(&self) -> &SqlitePool {
        &self.writer
    }

    /// Makes every commit so far survive a loss of power. A commit alone survives only a crash.
    pub async fn sync(&self) -> Result<()> {
        let log = tokio::fs::File::open(&self.log).await.map_err(sqlx::Error::from)?;
        Ok(log.sync_data().await.map_err(sqlx::Error::from)?)
    }

    pub async fn close(&self) {
        self.readers.close().await;
        self.writer.close().await;
    }
}

pub(crate) fn encode(record: &impl Serialize) -> String {
    serde_json::to_string(record).expect("records have only text as keys")
}

pub(crate) fn decode<T: DeserializeOwned>(id: &str, record: &str) -> Result<T> {
    serde_json::from_str(record).map_err(|error| damaged(id, error))
}

pub(crate) fn parse<T: std::str::FromStr<Err: ToString>>(text: &str) -> Result<T> {
    text.parse().map_err(|error| damaged(text, error))
}

pub(crate) fn damaged(id: &str, reason: impl ToString) -> CatalogError {
    CatalogError::Damaged { id: id.to_owned(), reason: reason.to_string() }
}

/// For lists, where one damaged record must not hide the rest.
pub(crate) fn set_aside<T>(record: Result<T>) -> Option<T> {
    record.inspect_err(|error| tracing::error!("{error}")).ok()
}

pub(crate) fn time(micros: i64) -> Time {
    Time::from_timestamp_micros(micros).unwrap_or_default()
}
