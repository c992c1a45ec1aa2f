//! Secrets. A value leaves the catalog only on its way into a request header or to a registry.

use std::collections::BTreeMap;

use aenv_types::{Team, Time, now, random_hex};

use crate::database::{Database, Query, Result, Tx, decode, encode, set_aside, sql, time};
use crate::page::{Cursor, Page, PageRequest};
use crate::quotas::{Quotas, Stock};
use crate::teams;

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

async fn change(mut tx: Tx, team: &Team, query: Query) -> Result<Option<Secret>> {
    let Some(row) = query.bind(team.as_str()).row(&mut tx).await? else { return Ok(None) };
    teams::secrets_changed(&mut tx, team).await?;
    tx.commit().await?;
    read(row).map(Some)
}

/// Every team's secrets.
#[derive(Clone, Debug)]
pub struct Secrets {
    pub(crate) db: Database,
    pub(crate) quotas: Quotas,
}

impl Secrets {
    /// `None` if the name is taken.
    pub async fn add(
        &self,
        team: &Team,
        name: &str,
        value: &str,
        metadata: &BTreeMap<String, String>,
    ) -> Result<Option<Secret>> {
        let mut tx = self.db.begin().await?;
        self.quotas.admit(&mut tx, team, Stock::Secrets).await?;
        let rows = sql(with_columns!(
            "INSERT INTO secrets (id, name, value, version, metadata, created_at, updated_at, team)
             VALUES ($1, $2, $3, 1, $4, $5, $5, $6) ON CONFLICT DO NOTHING RETURNING",
            ""
        ))
        .bind(format!("{}{}", Secret::ID_PREFIX, random_hex::<12>()))
        .bind(name)
        .bind(value)
        .bind(encode(metadata))
        .bind(now().timestamp_micros());
        change(tx, team, rows).await
    }

    /// `which` is an id or a name, here and below.
    pub async fn get(&self, team: &Team, which: &str) -> Result<Option<Secret>> {
        let query =
            sql(with_columns!("SELECT", "FROM secrets WHERE (id = $1 OR name = $1) AND team = $2"));
        query.bind(which).bind(team.as_str()).row(self.db.reader()).await?.map(read).transpose()
    }

    pub async fn value(&self, team: &Team, name: &str) -> Result<Option<String>> {
        let query = sql("SELECT value FROM secrets WHERE name = $1 AND team = $2");
        query.bind(name).bind(team.as_str()).value(self.db.reader()).await
    }

    pub async fn update(
        &self,
        team: &Team,
        which: &str,
        value: &str,
        metadata: Option<&BTreeMap<String, String>>,
    ) -> Result<Option<Secret>> {
        let tx = self.db.begin().await?;
        let rows = sql(with_columns!(
            "UPDATE secrets SET value = $2, version = version + 1, metadata = COALESCE($3, metadata),
             updated_at = $4 WHERE (id = $1 OR name = $1) AND team = $5 RETURNING",
            ""
        ))
        .bind(which)
        .bind(value)
        .bind(metadata.map(encode))
        .bind(now().timestamp_micros());
        change(tx, team, rows).await
    }

    pub async fn remove(&self, team: &Team, which: &str) -> Result<bool> {
        let delete = sql(with_columns!(
            "DELETE FROM secrets WHERE (id = $1 OR name = $1) AND team = $2 RETURNING",
            ""
        ));
        Ok(change(self.db.begin().await?, team, delete.bind(which)).await?.is_some())
    }

    pub async fn list(&self, team: &Team, page: &PageRequest) -> Result<Page<Secret>> {
        let mut query =
            sql(with_columns!("SELECT", "FROM secrets WHERE team = $1")).bind(team.as_str());
        page.finish(&mut query, "created_at", "id");
        Ok(page.page(
            query.rows(self.db.reader()).await?,
            |row: &Row| Cursor { micros: row.4, id: row.0.clone() },
            |row| set_aside(read(row)),
        ))
    }
}
