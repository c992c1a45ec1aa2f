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

const SELECT: &str = "SELECT id, name, version, metadata, created_at, updated_at FROM secrets ";
const RETURNING: &str = " RETURNING id, name, version, metadata, created_at, updated_at";

fn read((id, name, version, metadata, created_at, updated_at): Row) -> Result<Secret> {
    let metadata = decode(&id, &metadata)?;
    let (created_at, updated_at) = (time(created_at), time(updated_at));
    Ok(Secret { id, name, version, metadata, created_at, updated_at })
}

/// Runs and commits a change to one secret, binding `team` as the query's last parameter.
async fn change(mut tx: Tx, team: &Team, mut query: Query) -> Result<Option<Secret>> {
    query.push(RETURNING);
    let Some(row) = query.bind(team).row(&mut tx).await? else { return Ok(None) };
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
    /// Adds a secret. `None` if the name is taken.
    pub async fn add(
        &self,
        team: &Team,
        name: &str,
        value: &str,
        metadata: &BTreeMap<String, String>,
    ) -> Result<Option<Secret>> {
        let mut tx = self.db.begin().await?;
        self.quotas.admit(&mut tx, team, Stock::Secrets).await?;
        let insert = sql(
            "INSERT INTO secrets (id, name, value, version, metadata, created_at, updated_at, team)
             VALUES ($1, $2, $3, 1, $4, $5, $5, $6) ON CONFLICT DO NOTHING",
        );
        let id = format!("{}{}", Secret::ID_PREFIX, random_hex::<12>());
        let insert = insert.bind(id).bind(name).bind(value).bind(encode(metadata)).bind(now());
        change(tx, team, insert).await
    }

    /// `which` is an id or a name, here and below.
    pub async fn get(&self, team: &Team, which: &str) -> Result<Option<Secret>> {
        let mut query = sql(SELECT);
        query.push("WHERE (id = $1 OR name = $1) AND team = $2");
        query.bind(which).bind(team).row(self.db.reader()).await?.map(read).transpose()
    }

    pub async fn value(&self, team: &Team, name: &str) -> Result<Option<String>> {
        let query = sql("SELECT value FROM secrets WHERE name = $1 AND team = $2");
        query.bind(name).bind(team).value(self.db.reader()).await
    }

    pub async fn update(
        &self,
        team: &Team,
        which: &str,
        value: &str,
        metadata: Option<&BTreeMap<String, String>>,
    ) -> Result<Option<Secret>> {
        let tx = self.db.begin().await?;
        let update = sql(
            "UPDATE secrets SET value = $2, version = version + 1, metadata = COALESCE($3, metadata),
             updated_at = $4 WHERE (id = $1 OR name = $1) AND team = $5",
        );
        let update = update.bind(which).bind(value).bind(metadata.map(encode)).bind(now());
        change(tx, team, update).await
    }

    pub async fn remove(&self, team: &Team, which: &str) -> Result<bool> {
        let delete = sql("DELETE FROM secrets WHERE (id = $1 OR name = $1) AND team = $2");
        Ok(change(self.db.begin().await?, team, delete.bind(which)).await?.is_some())
    }

    pub async fn list(&self, team: &Team, page: &PageRequest) -> Result<Page<Secret>> {
        let mut query = sql(SELECT);
        query.push("WHERE team = ").push_bind(team);
        page.finish(&mut query, "created_at", "id");
        let cursor = |(id, .., micros, _): &Row| Cursor { micros: *micros, id: id.clone() };
        Ok(page.page(query.rows(self.db.reader()).await?, cursor, |row| set_aside(read(row))))
    }
}
