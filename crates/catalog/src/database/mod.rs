//! Opening the database, and what all queries share.

mod ballast;
mod postgres;
mod query;
mod schema;
mod sqlite;
mod tx;

use std::path::Path;
use std::sync::Arc;

use aenv_types::storage::NO_ROOM_HINT;
use aenv_types::{Kind, NodeId, Refusable, SandboxId, Time};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

pub use self::postgres::DatabaseUrl;
pub(crate) use self::query::{On, Query, sql};
pub(crate) use self::tx::Tx;
use crate::OverQuota;
use crate::roster::Known;

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("cannot open the catalog {place}")]
    Database { place: String, source: sqlx::Error },
    #[error("the catalog {place} has format {found}, from a newer aenv; this one reads up to {}",
        schema::MIGRATIONS.len())]
    TooNew { place: String, found: u32 },
    #[error("cannot read the teams and keys")]
    Roster(#[source] CatalogError),
}

#[derive(Debug, thiserror::Error)]
pub enum CatalogError {
    #[error("the catalog failed")]
    Database(#[source] sqlx::Error),
    /// A change that met this was not made.
    #[error("the database cannot be reached")]
    Unreachable(#[source] sqlx::Error),
    #[error("the catalog's record of {id} is damaged: {reason}")]
    Damaged { id: String, reason: String },
    #[error("sandbox {0} is another node's")]
    Fenced(SandboxId),
    #[error(transparent)]
    OverQuota(#[from] OverQuota),
}

impl Refusable for CatalogError {
    fn kind(&self) -> Kind {
        match self {
            Self::OverQuota(over) => over.kind(),
            Self::Fenced(_) => Kind::Elsewhere,
            Self::Unreachable(_) => Kind::Down,
            _ if self.is_full() => Kind::Full,
            Self::Database(_) | Self::Damaged { .. } => Kind::Fault,
        }
    }

    fn hint(&self) -> Option<String> {
        match self {
            Self::OverQuota(over) => over.hint(),
            _ => self.is_full().then(|| NO_ROOM_HINT.to_owned()),
        }
    }
}

impl From<sqlx::Error> for CatalogError {
    fn from(error: sqlx::Error) -> Self {
        Self::Database(error)
    }
}

impl CatalogError {
    /// Its disk has no room for the change.
    pub fn is_full(&self) -> bool {
        const SQLITE_FULL: &str = "13";
        const POSTGRES_FULL: &str = "53100";
        let Self::Database(sqlx::Error::Database(error)) = self else { return false };
        error.code().is_some_and(|code| code == SQLITE_FULL || code == POSTGRES_FULL)
    }

    pub fn is_unreachable(&self) -> bool {
        matches!(self, Self::Unreachable(_))
    }
}

pub(crate) type Result<T> = std::result::Result<T, CatalogError>;

#[derive(Clone, Debug)]
pub struct Catalog {
    engine: Engine,
    node: Option<Arc<NodeId>>,
    pub(crate) known: Arc<Known>,
}

#[derive(Clone, Debug)]
enum Engine {
    Sqlite(Arc<sqlite::File>),
    Postgres(Arc<postgres::Pool>),
}

impl Catalog {
    /// Opens the SQLite file at `path`, making or migrating it as needed.
    pub async fn open(path: &Path) -> std::result::Result<Self, OpenError> {
        let file = sqlite::File::open(path).await?;
        Self::on(Engine::Sqlite(file.into())).await
    }

    /// Writes a consistent copy of the SQLite file `from`, which may be in use, to the empty file `to`.
    pub async fn copy(from: &Path, to: &Path) -> std::result::Result<(), OpenError> {
        let failed = |source| OpenError::Database { place: from.display().to_string(), source };
        sqlite::copy(from, to).await.map_err(failed)
    }

    /// Opens a cluster's database, with at most so many connections to it.
    pub async fn connect(
        url: &DatabaseUrl,
        connections: usize,
    ) -> std::result::Result<Self, OpenError> {
        let pool = postgres::Pool::open(url, connections).await?;
        let catalog = Self::on(Engine::Postgres(pool.into())).await?;
        catalog.follow_roster();
        Ok(catalog)
    }

    async fn on(engine: Engine) -> std::result::Result<Self, OpenError> {
        let catalog = Self { engine, node: None, known: Arc::default() };
        catalog.read_roster().await.map_err(OpenError::Roster)?;
        Ok(catalog)
    }

    /// The same catalog and connections as `node` uses them. It owns the sandboxes, snapshots and
    /// work that it adds, and cannot change another's sandbox.
    pub fn for_node(&self, node: NodeId) -> Self {
        Self { node: Some(node.into()), ..self.clone() }
    }

    /// `None` on a single machine and on a gateway.
    pub fn node(&self) -> Option<&NodeId> {
        self.node.as_deref()
    }

    /// What columns named `node` hold for this one.
    pub(crate) fn here(&self) -> &str {
        self.node().map_or("", NodeId::as_str)
    }

    /// Whether other machines use it too.
    pub fn is_shared(&self) -> bool {
        matches!(self.engine, Engine::Postgres(_))
    }

    pub(crate) fn reader(&self) -> On<'_> {
        match &self.engine {
            Engine::Sqlite(file) => On::Sqlite(&file.readers),
            Engine::Postgres(pool) => On::Postgres(pool),
        }
    }

    /// For a change that is one statement. It gets a transaction of its own.
    pub(crate) fn writer(&self) -> On<'_> {
        On::NewTx(self)
    }

    /// For a change that is harmless if it is made although it was reported as failed. It saves
    /// the two round trips that a transaction needs to be sure of its outcome.
    pub(crate) fn unsure_writer(&self) -> On<'_> {
        match &self.engine {
            Engine::Sqlite(file) => On::Sqlite(&file.writer),
            Engine::Postgres(pool) => On::Postgres(pool),
        }
    }

    /// Makes every commit so far survive a loss of power. In SQLite a commit alone survives only a
    /// crash.
    pub async fn sync(&self) -> Result<()> {
        match &self.engine {
            Engine::Sqlite(file) => Ok(file.sync().await?),
            Engine::Postgres(_) => Ok(()),
        }
    }

    pub async fn close(&self) {
        match &self.engine {
            Engine::Sqlite(file) => file.close().await,
            Engine::Postgres(pool) => pool.close().await,
        }
    }
}

/// Stands for a user's text in an indexed column: PostgreSQL indexes nothing much longer than 2 KB,
/// and stores no NUL.
pub(crate) fn indexable(text: &str) -> String {
    const LONGEST: usize = 256;
    const HASHED: char = '\u{1}';
    if text.len() <= LONGEST && !text.contains(['\0', HASHED]) {
        return text.to_owned();
    }
    format!("{HASHED}{}", hex::encode(Sha256::digest(text)))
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
