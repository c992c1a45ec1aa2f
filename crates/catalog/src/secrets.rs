//! Secrets. A value leaves the catalog only on its way into a request header.

use std::collections::BTreeMap;

use aenv_types::{Time, now, random_hex};
use sqlx::QueryBuilder;

use crate::database::{Result, decode, encode, set_aside, time};
use crate::{Catalog, Cursor, Page, PageRequest};

/// Everything about a secret but its value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Secret {
    pub id: String,
    pub name: String,
    pub version: i64,
    pub metadata: BTreeMap<String, String>,
    pub created_at: Time,
    pub updated_at: Time,
}

impl Secret {
    /// Starts every id and no name, so that either can stand for a secret.
    pub const ID_PREFIX: &str = "sec_";
}

type Row = (String, String, i64, String, i64, i64);

macro_rules! with_columns {
    ($before:literal, $after:literal) => {
        concat!($before, " id, name, version, metadata, created_at, updated_at ", $after)
    };
}

fn read((id, name, version, metadata, created_at, updated_at): Row) -> Result<Secret> {
    let metadata = decode(&id, &metadata)?;
    Ok(Secret {
        id,
        name,
        version,
        metadata,
        created_at: time(created_at),
        updated_at: time(updated_at),
    })
}

impl Catalog {
    /// `None` if the name is taken.
    pub async fn add_secret(
        &self,
        name: &str,
        value: &str,
        metadata: &BTreeMap<String, String>,
    ) -> Result<Option<Secret>> {
        let rows = sqlx::query_as(with_columns!(
            "INSERT INTO secrets (id, name, value, version, metadata, created_at, updated_at)
             VALUES ($1, $2, $3, 1, $4, $5, $5) ON CONFLICT DO NOTHING RETURNING",
            ""
        ))
        .bind(format!("{}{}", Secret::ID_PREFIX, random_hex::<12>()))
        .bind(name)
        .bind(value)
        .bind(encode(metadata))
        .bind(now().timestamp_micros());
        rows.fetch_all(self.writer()).await?.pop().map(read).transpose()
    }

    /// `which` is an id or a name, here and below.
    pub async fn secret(&self, which: &str) -> Result<Option<Secret>> {
        let query =
            sqlx::query_as(with_columns!("SELECT", "FROM secrets WHERE id = $1 OR name = $1"));
        query.bind(which).fetch_optional(&self.readers).await?.map(read).transpose()
    }

    pub async fn secret_value(&self, name: &str) -> Result<Option<String>> {
        let query = sqlx::query_scalar("SELECT value FROM secrets WHERE name = $1");
        Ok(query.bind(name).fetch_optional(&self.readers).await?)
    }

    pub async fn update_secret(
        &self,
        which: &str,
        value: &str,
        metadata: Option<&BTreeMap<String, String>>,
    ) -> Result<Option<Secret>> {
        let rows = sqlx::query_as(with_columns!(
            "UPDATE secrets SET value = $2, version = version + 1, metadata = COALESCE($3, metadata),
             updated_at = $4 WHERE id = $1 OR name = $1 RETURNING",
            ""
        ))
        .bind(which)
        .bind(value)
        .bind(metadata.map(encode))
        .bind(now().timestamp_micros());
        rows.fetch_all(self.writer()).await?.pop().map(read).transpose()
    }

    pub async fn remove_secret(&self, which: &str) -> Result<bool> {
        let delete = sqlx::query("DELETE FROM secrets WHERE id = $1 OR name = $1").bind(which);
        Ok(delete.execute(self.writer()).await?.rows_affected() > 0)
    }

    pub async fn secrets(&self, page: &PageRequest) -> Result<Page<Secret>> {
        let mut query = QueryBuilder::new(with_columns!("SELECT", "FROM secrets WHERE TRUE"));
        page.finish(&mut query, "created_at", "id");
        Ok(page.page(
            query.build_query_as().fetch_all(&self.readers).await?,
            |row: &Row| Cursor { micros: row.4, id: row.0.clone() },
            |row| set_aside(read(row)),
        ))
    }
}
