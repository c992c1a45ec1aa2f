//! Queries, written once for both databases in the SQL that they share, and these:
//!
//! | Written | Means |
//! |---|---|
//! | `x = ANY($1)` | `x` is in a bound list |
//! | `FROM each($1)` | a bound list as a table of `value` and `key`, its position from 0 |
//! | `FOR UPDATE`, `FOR SHARE`, `FOR KEY SHARE`, `SKIP LOCKED` | nothing in SQLite, which has one writer |
//! | `GREATEST(a, b)` | of values that are not NULL |
//!
//! Columns are read as `String`, `i64`, `bool`, or an `Option` of one. A sum needs
//! `CAST(… AS BIGINT)`.

use std::str::FromStr;
use std::sync::Arc;

use aenv_types::{BlobId, BuildId, CheckpointId, KeyId, NodeId, SandboxId, SnapshotId};
use aenv_types::{Team, TemplateId, Time, VolumeId};
use serde::de::DeserializeOwned;
use sqlx::postgres::{PgArguments, PgRow};
use sqlx::sqlite::{SqliteArguments, SqliteRow};
use sqlx::{Arguments, AssertSqlSafe, FromRow, SqlitePool};

use super::postgres::Pool;
use super::tx::{Open, Tx};
use super::{Database, Result, decode, encode, parse};

#[derive(Clone, Debug)]
pub(crate) enum Value {
    Text(Option<String>),
    Integer(Option<i64>),
    Truth(bool),
    List(Vec<String>),
}

macro_rules! values {
    ($($($from:ty),+ => |$it:ident| $value:expr;)*) => {$($(
        impl From<$from> for Value {
            fn from($it: $from) -> Self {
                $value
            }
        }
    )+)*};
}

values! {
    &str, &String, &Team, &BlobId, &BuildId, &CheckpointId, &KeyId, &NodeId, &SandboxId,
    &SnapshotId, &TemplateId, &VolumeId => |it| Self::Text(Some(it.to_string()));
    String => |it| Self::Text(Some(it));
    Option<String> => |it| Self::Text(it);
    Option<&str> => |it| Self::Text(it.map(str::to_owned));
    i64 => |it| Self::Integer(Some(it));
    u32 => |it| Self::Integer(Some(it.into()));
    Option<i64> => |it| Self::Integer(it);
    Option<u32> => |it| Self::Integer(it.map(i64::from));
    Time => |it| Self::Integer(Some(it.timestamp_micros()));
    bool => |it| Self::Truth(it);
}

/// Where a query runs: [`super::Database::reader`], [`super::Database::writer`] or `&mut` a [`Tx`].
pub(crate) enum On<'a> {
    Sqlite(&'a SqlitePool),
    Postgres(&'a Arc<Pool>),
    Tx(&'a mut Tx),
    NewTx(&'a Database),
}

impl<'a> From<&'a mut Tx> for On<'a> {
    fn from(tx: &'a mut Tx) -> Self {
        Self::Tx(tx)
    }
}

/// A tuple of columns.
pub(crate) trait Row: for<'r> FromRow<'r, SqliteRow> + for<'r> FromRow<'r, PgRow> {}
impl<T: for<'r> FromRow<'r, SqliteRow> + for<'r> FromRow<'r, PgRow>> Row for T {}

enum Rows {
    Sqlite(Vec<SqliteRow>),
    Postgres(Vec<PgRow>),
}

#[must_use]
#[derive(Clone, Debug)]
pub(crate) struct Query {
    text: String,
    values: Vec<Value>,
}

/// Begins a query. The text is `'static`, so a user's text can enter only as a bound value.
pub(crate) fn sql(text: &'static str) -> Query {
    Query { text: text.to_owned(), values: Vec::new() }
}

impl Query {
    /// Gives the next of `$1`, `$2`, … its value.
    pub fn bind(mut self, value: impl Into<Value>) -> Self {
        self.values.push(value.into());
        self
    }

    pub fn bind_list(self, items: impl IntoIterator<Item: ToString>) -> Self {
        self.bind(Value::List(items.into_iter().map(|item| item.to_string()).collect()))
    }

    pub fn push(&mut self, text: &'static str) -> &mut Self {
        self.text += text;
        self
    }

    /// Appends a parameter that has this value.
    pub fn push_bind(&mut self, value: impl Into<Value>) -> &mut Self {
        self.values.push(value.into());
        self.text += &format!("${}", self.values.len());
        self
    }

    /// Returns how many rows it changed.
    pub async fn run(self, on: impl Into<On<'_>>) -> Result<u64> {
        self.change(on.into()).await
    }

    /// Like [`Self::run`], for a caller that does not need the count.
    pub async fn execute(self, on: impl Into<On<'_>>) -> Result<()> {
        self.change(on.into()).await.map(drop)
    }

    /// Repeats a change that has a `LIMIT`, each time in a new transaction, until no row is left.
    pub async fn run_in_batches(self, db: &Database) -> Result<()> {
        while self.clone().run(db.writer()).await? > 0 {}
        Ok(())
    }

    pub async fn rows<T: Row>(self, on: impl Into<On<'_>>) -> Result<Vec<T>> {
        let rows: sqlx::Result<_> = match self.fetch(on.into()).await? {
            Rows::Sqlite(rows) => rows.iter().map(T::from_row).collect(),
            Rows::Postgres(rows) => rows.iter().map(T::from_row).collect(),
        };
        Ok(rows?)
    }

    /// For a query that gives one row at most.
    pub async fn row<T: Row>(self, on: impl Into<On<'_>>) -> Result<Option<T>> {
        Ok(self.rows(on).await?.pop())
    }

    /// For a query that gives one column.
    pub async fn values<T>(self, on: impl Into<On<'_>>) -> Result<Vec<T>>
    where
        (T,): Row,
    {
        Ok(self.rows(on).await?.into_iter().map(|(value,)| value).collect())
    }

    pub async fn value<T>(self, on: impl Into<On<'_>>) -> Result<Option<T>>
    where
        (T,): Row,
    {
        Ok(self.values(on).await?.pop())
    }

    /// Decodes the one JSON record that the query gives. `id` names the record in an error.
    pub async fn record<T: DeserializeOwned>(self, id: &str, on: On<'_>) -> Result<Option<T>> {
        self.value::<String>(on).await?.map(|record| decode(id, &record)).transpose()
    }

    /// Parses the one id that the query gives.
    pub async fn id<T: FromStr<Err: ToString>>(self, on: On<'_>) -> Result<Option<T>> {
        self.value::<String>(on).await?.as_deref().map(parse).transpose()
    }

    /// Parses a column of ids.
    pub async fn ids<T: FromStr<Err: ToString>>(self, on: On<'_>) -> Result<Vec<T>> {
        self.values::<String>(on).await?.iter().map(|id| parse(id)).collect()
    }

    /// Whether it gives a row. All are fetched, so it needs a `LIMIT 1` if there can be many.
    pub async fn exists(self, on: impl Into<On<'_>>) -> Result<bool> {
        Ok(match self.fetch(on.into()).await? {
            Rows::Sqlite(rows) => !rows.is_empty(),
            Rows::Postgres(rows) => !rows.is_empty(),
        })
    }

    async fn change(self, on: On<'_>) -> Result<u64> {
        match on {
            On::Sqlite(pool) => Ok(self.for_sqlite()?.execute(pool).await?.rows_affected()),
            On::Postgres(pool) => {
                let (text, values) = self.for_postgres()?;
                pool.lend().await?.run(text, values).await
            }
            On::Tx(tx) => self.change_in(tx).await,
            On::NewTx(database) => {
                let mut tx = database.begin().await?;
                let changed = self.change_in(&mut tx).await?;
                tx.commit().await.map(|()| changed)
            }
        }
    }

    async fn change_in(self, tx: &mut Tx) -> Result<u64> {
        match &mut tx.open {
            Open::Sqlite(tx) => Ok(self.for_sqlite()?.execute(&mut **tx).await?.rows_affected()),
            Open::Postgres(lent) => {
                let (text, values) = self.for_postgres()?;
                lent.run(text, values).await
            }
        }
    }

    async fn fetch(self, on: On<'_>) -> Result<Rows> {
        match on {
            On::Sqlite(pool) => Ok(Rows::Sqlite(self.for_sqlite()?.fetch_all(pool).await?)),
            On::Postgres(pool) => {
                let (text, values) = self.for_postgres()?;
                Ok(Rows::Postgres(pool.lend().await?.rows(text, values).await?))
            }
            On::Tx(tx) => self.fetch_in(tx).await,
            On::NewTx(database) => {
                let mut tx = database.begin().await?;
                let rows = self.fetch_in(&mut tx).await?;
                tx.commit().await.map(|()| rows)
            }
        }
    }

    async fn fetch_in(self, tx: &mut Tx) -> Result<Rows> {
        match &mut tx.open {
            Open::Sqlite(tx) => Ok(Rows::Sqlite(self.for_sqlite()?.fetch_all(&mut **tx).await?)),
            Open::Postgres(lent) => {
                let (text, values) = self.for_postgres()?;
                Ok(Rows::Postgres(lent.rows(text, values).await?))
            }
        }
    }

    fn for_sqlite(
        self,
    ) -> sqlx::Result<sqlx::query::Query<'static, sqlx::Sqlite, SqliteArguments>> {
        let (mut text, mut values) = (self.text, SqliteArguments::default());
        for (written, meant) in [
            (" FOR UPDATE", ""),
            (" FOR SHARE", ""),
            (" FOR KEY SHARE", ""),
            (" SKIP LOCKED", ""),
            (" GREATEST(", " MAX("),
        ] {
            if text.contains(written) {
                text = text.replace(written, meant);
            }
        }
        for (n, value) in (1..).zip(self.values) {
            let added = match value {
                Value::Text(text) => Arguments::add(&mut values, text),
                Value::Integer(integer) => Arguments::add(&mut values, integer),
                Value::Truth(truth) => Arguments::add(&mut values, truth),
                Value::List(items) => {
                    let within = format!("IN (SELECT value FROM json_each(${n}))");
                    text = text.replace(&format!("= ANY(${n})"), &within);
                    // Its other columns, such as `id`, would clash with those of a table beside it.
                    let table = format!(" (SELECT value, key FROM json_each(${n})) AS list{n}");
                    text = text.replace(&format!(" each(${n})"), &table);
                    Arguments::add(&mut values, encode(&items))
                }
            };
            added.map_err(sqlx::Error::Encode)?;
        }
        Ok(sqlx::query_with(AssertSqlSafe(text), values))
    }

    fn for_postgres(self) -> sqlx::Result<(String, PgArguments)> {
        // It refuses a NUL even in a search. Records are JSON, which escapes them.
        let storable = |text: String| {
            if text.contains('\0') { text.replace('\0', "\u{fffd}") } else { text }
        };
        let (mut text, mut values) = (self.text, PgArguments::default());
        for (n, value) in (1..).zip(self.values) {
            let added = match value {
                Value::Text(text) => Arguments::add(&mut values, text.map(storable)),
                Value::Integer(integer) => Arguments::add(&mut values, integer),
                Value::Truth(truth) => Arguments::add(&mut values, truth),
                Value::List(items) => {
                    let table = format!(
                        " (SELECT value, n - 1 AS key FROM unnest(${n}) WITH ORDINALITY AS u (value, n)) AS list{n}"
                    );
                    text = text.replace(&format!(" each(${n})"), &table);
                    Arguments::add(&mut values, items.into_iter().map(storable).collect::<Vec<_>>())
                }
            };
            added.map_err(sqlx::Error::Encode)?;
        }
        Ok((text, values))
    }
}
