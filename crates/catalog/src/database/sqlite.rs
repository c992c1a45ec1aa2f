//! A single machine's catalog.

use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{ConnectOptions, Connection, SqlitePool};

use super::ballast::Ballast;
use super::schema;
use crate::error::OpenError;

#[derive(Debug)]
pub(super) struct File {
    /// SQLite has one writer. Queueing for it here is fair, and quicker than its own retries.
    pub writer: SqlitePool,
    pub readers: SqlitePool,
    pub ballast: Arc<Ballast>,
    log: PathBuf,
}

impl File {
    pub async fn open(path: &Path) -> Result<Self, OpenError> {
        let place = path.display().to_string();
        let failed = |source| OpenError::Database { place: place.clone(), source };
        let file = Self::connect(path).await.map_err(failed)?;
        let (found, recorded) = file.version().await.map_err(failed)?;
        if let Some(statements) = schema::upgrade(found, &recorded, &place)? {
            file.migrate(statements).await.map_err(failed)?;
        }
        Ok(file)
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
        let (writer, readers) = (pool(1).await?, pool(4).await?);
        let ballast = Ballast::in_dir(&std::path::absolute(path)?.with_file_name(""))?;
        Ok(Self { writer, readers, ballast, log: log.into() })
    }

    /// The schema's version, and the checksums of its migrations.
    async fn version(&self) -> sqlx::Result<(u32, Vec<String>)> {
        let found = sqlx::query_scalar("PRAGMA user_version").fetch_one(&self.writer).await?;
        if found < schema::HAS_CHECKSUMS {
            return Ok((found, Vec::new()));
        }
        Ok((found, sqlx::query_scalar(schema::READ_CHECKSUMS).fetch_all(&self.writer).await?))
    }

    async fn migrate(&self, statements: String) -> sqlx::Result<()> {
        let statements = format!("{statements}PRAGMA user_version = {}", schema::VERSION);
        let mut tx = self.writer.begin().await?;
        sqlx::raw_sql(sqlx::AssertSqlSafe(statements)).execute(&mut *tx).await?;
        tx.commit().await
    }

    pub async fn sync(&self) -> sqlx::Result<()> {
        Ok(tokio::fs::File::open(&self.log).await?.sync_data().await?)
    }

    pub async fn close(&self) {
        self.readers.close().await;
        self.writer.close().await;
    }
}

pub(crate) async fn copy(from: &Path, to: &Path) -> sqlx::Result<()> {
    let mut source = SqliteConnectOptions::new().filename(from).read_only(true).connect().await?;
    // This refuses a database that is no catalog.
    sqlx::query("SELECT 1 FROM holds LIMIT 1").execute(&mut source).await?;
    sqlx::query("VACUUM INTO $1").bind(to.to_string_lossy()).execute(&mut source).await?;
    source.close().await
}
