//! Opening the database, and what all queries share.

mod ballast;
mod locking;
mod postgres;
mod query;
mod schema;
mod sqlite;
mod tx;

use std::path::Path;
use std::sync::Arc;

use aenv_types::{NodeId, Time};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

pub use self::postgres::DatabaseUrl;
pub(crate) use self::query::{On, Query, sql};
pub(crate) use self::sqlite::copy;
pub(crate) use self::tx::Tx;
pub(crate) use crate::error::Result;
use crate::error::{CatalogError, OpenError};

/// The connections to SQLite or PostgreSQL, and the node on whose behalf they are used.
#[derive(Clone, Debug)]
pub(crate) struct Database {
    engine: Engine,
    node: Option<Arc<NodeId>>,
}

#[derive(Clone, Debug)]
enum Engine {
    Sqlite(Arc<sqlite::File>),
    Postgres(Arc<postgres::Pool>),
}

impl Database {
    pub async fn open(path: &Path) -> Result<Self, OpenError> {
        Ok(Self { engine: Engine::Sqlite(sqlite::File::open(path).await?.into()), node: None })
    }

    pub async fn connect(url: &DatabaseUrl, size: usize) -> Result<Self, OpenError> {
        let pool = postgres::Pool::open(url, size).await?;
        Ok(Self { engine: Engine::Postgres(pool.into()), node: None })
    }

    pub fn for_node(&self, node: NodeId) -> Self {
        Self { node: Some(node.into()), ..self.clone() }
    }

    pub fn with_own_connection(&self) -> Self {
        let Engine::Postgres(pool) = &self.engine else { return self.clone() };
        Self { engine: Engine::Postgres(pool.apart().into()), ..self.clone() }
    }

    /// `None` on a single machine and on a gateway.
    pub fn node(&self) -> Option<&NodeId> {
        self.node.as_deref()
    }

    /// This node's id as the columns named `node` store it. It is empty if there is no node.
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

/// Logs and skips a damaged record, which must not hide the rest of a list.
pub(crate) fn set_aside<T>(record: Result<T>) -> Option<T> {
    record.inspect_err(|error| tracing::error!("{error}")).ok()
}

pub(crate) fn time(micros: i64) -> Time {
    Time::from_timestamp_micros(micros).unwrap_or_default()
}

/// How many old rows one statement deletes: few, so that starts soon get SQLite's one writer.
pub(crate) const FORGOTTEN_AT_ONCE: u32 = 500;
