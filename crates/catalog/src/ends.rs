//! How sandboxes have ended.

use aenv_types::end::{Cause, Ended};
use aenv_types::history::Report;
use aenv_types::sandbox::Journal;
use aenv_types::{SandboxId, Team, Time};

use crate::database::{
    Database, FORGOTTEN_AT_ONCE, Result, Tx, decode, encode, indexable, set_aside, sql,
};
use crate::page::{Cursor, Page, PageRequest};

#[derive(Debug, Default)]
pub struct EndFilter {
    pub cause: Option<Cause>,
    pub ended_from: Option<Time>,
    /// Every pair must match.
    pub metadata: Vec<(String, String)>,
}

pub(crate) async fn record(tx: &mut Tx, ended: &Ended) -> Result<()> {
    let id = ended.sandbox.as_str();
    sql("INSERT INTO ends (sandbox, team, cause, ended_at, record) VALUES ($1, $2, $3, $4, $5)")
        .bind(id)
        .bind(ended.team.as_str())
        .bind(ended.cause.name())
        .bind(ended.ended_at.timestamp_micros())
        .bind(encode(ended))
        .run(&mut *tx)
        .await?;
    crate::metadata::insert(tx, "end_metadata", id, &ended.metadata).await
}

/// The cause and the history of each sandbox that has ended.
#[derive(Clone, Debug)]
pub struct Ends {
    pub(crate) db: Database,
}

impl Ends {
    pub async fn get(&self, id: &SandboxId) -> Result<Option<Ended>> {
        let query = sql("SELECT record FROM ends WHERE sandbox = $1").bind(id.as_str());
        let record: Option<String> = query.value(self.db.reader()).await?;
        record.map(|record| decode(id.as_str(), &record)).transpose()
    }

    pub async fn list(
        &self,
        team: &Team,
        filter: &EndFilter,
        page: &PageRequest,
    ) -> Result<Page<Ended>> {
        let mut query =
            sql("SELECT ended_at, sandbox, record FROM ends WHERE team = $1").bind(team.as_str());
        if let Some(cause) = filter.cause {
            query.push(" AND cause = ").push_bind(cause.name());
            // A planner takes a partial index only if it sees its condition.
            query.push(if cause == Cause::Killed { "" } else { " AND cause <> 'killed'" });
        }
        if let Some(from) = filter.ended_from {
            query.push(" AND ended_at >= ").push_bind(from.timestamp_micros());
        }
        for (key, value) in &filter.metadata {
            query.push(" AND sandbox IN (SELECT sandbox FROM end_metadata WHERE key = ");
            query.push_bind(indexable(key)).push(" AND value = ");
            query.push_bind(indexable(value)).push(")");
        }
        page.finish(&mut query, "ended_at", "sandbox");
        let rows: Vec<(i64, String, String)> = query.rows(self.db.reader()).await?;
        Ok(page.page(
            rows,
            |(micros, id, _)| Cursor { micros: *micros, id: id.clone() },
            |(_, id, record)| set_aside(decode(&id, &record)),
        ))
    }

    pub async fn forget(&self, before: Time) -> Result<()> {
        let delete = sql("DELETE FROM ends WHERE sandbox IN
             (SELECT sandbox FROM ends WHERE ended_at < $1 LIMIT $2 FOR UPDATE SKIP LOCKED)");
        let delete = delete.bind(before.timestamp_micros()).bind(FORGOTTEN_AT_ONCE);
        while delete.clone().run(self.db.writer()).await? > 0 {}
        Ok(())
    }

    /// The caller must have found its end within the team.
    pub async fn history(&self, id: &SandboxId) -> Result<Option<Report>> {
        let query = sql("SELECT record FROM histories WHERE sandbox = $1").bind(id.as_str());
        let record: Option<String> = query.value(self.db.reader()).await?;
        Ok(record.and_then(|record| set_aside(decode(id.as_str(), &record))))
    }

    pub async fn forget_histories(&self, before: Time) -> Result<()> {
        let delete = sql("DELETE FROM histories WHERE sandbox IN
             (SELECT sandbox FROM histories WHERE ended_at < $1 LIMIT $2 FOR UPDATE SKIP LOCKED)");
        let delete = delete.bind(before.timestamp_micros()).bind(FORGOTTEN_AT_ONCE);
        while delete.clone().run(self.db.writer()).await? > 0 {}
        Ok(())
    }
}

pub(crate) async fn record_history(tx: &mut Tx, ended: &Ended, journal: Journal) -> Result<()> {
    if !journal.history.is_empty() {
        let insert = sql("INSERT INTO histories (sandbox, ended_at, record) VALUES ($1, $2, $3)");
        let insert = insert.bind(ended.sandbox.as_str()).bind(ended.ended_at.timestamp_micros());
        insert.bind(encode(&journal.into_report())).run(tx).await?;
    }
    Ok(())
}
