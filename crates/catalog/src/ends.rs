//! How sandboxes have ended.

use aenv_types::end::{Cause, Ended};
use aenv_types::history::Report;
use aenv_types::sandbox::Journal;
use aenv_types::{SandboxId, Team, Time};

use crate::database::{
    Database, FORGOTTEN_AT_ONCE, Result, Tx, decode, encode, indexable, set_aside, sql,
};
use crate::page::{Page, PageRequest, begins_with};

#[derive(Debug, Default)]
pub struct EndFilter {
    pub cause: Option<Cause>,
    pub ended_from: Option<Time>,
    pub id_prefix: Option<String>,
    /// Every pair must match.
    pub metadata: Vec<(String, String)>,
}

pub(crate) async fn record(tx: &mut Tx, ended: &Ended) -> Result<()> {
    let id = ended.sandbox.as_str();
    let insert = sql(
        "INSERT INTO ends (sandbox, team, cause, ended_at, record) VALUES ($1, $2, $3, $4, $5)",
    );
    let insert = insert.bind(id).bind(&ended.team).bind(ended.cause.name()).bind(ended.ended_at);
    insert.bind(encode(ended)).run(&mut *tx).await?;
    crate::metadata::insert(tx, "end_metadata", id, &ended.metadata).await
}

/// The cause and the history of each sandbox that has ended.
#[derive(Clone, Debug)]
pub struct Ends {
    pub(crate) db: Database,
}

impl Ends {
    pub async fn get(&self, id: &SandboxId) -> Result<Option<Ended>> {
        let query = sql("SELECT record FROM ends WHERE sandbox = $1").bind(id);
        query.record(id.as_str(), self.db.reader()).await
    }

    pub async fn list(
        &self,
        team: &Team,
        filter: &EndFilter,
        page: &PageRequest,
    ) -> Result<Page<Ended>> {
        let mut query =
            sql("SELECT ended_at, sandbox, record FROM ends WHERE team = $1").bind(team);
        if let Some(cause) = filter.cause {
            query.push(" AND cause = ").push_bind(cause.name());
            // A planner takes a partial index only if it sees its condition.
            query.push(if cause == Cause::Killed { "" } else { " AND cause <> 'killed'" });
        }
        if let Some(from) = filter.ended_from {
            query.push(" AND ended_at >= ").push_bind(from);
        }
        begins_with(&mut query, "sandbox", filter.id_prefix.as_deref());
        for (key, value) in &filter.metadata {
            query.push(" AND sandbox IN (SELECT sandbox FROM end_metadata WHERE key = ");
            query.push_bind(indexable(key)).push(" AND value = ");
            query.push_bind(indexable(value)).push(")");
        }
        page.records(query, "ended_at", "sandbox", &self.db).await
    }

    pub async fn forget(&self, before: Time) -> Result<()> {
        let delete = sql("DELETE FROM ends WHERE sandbox IN
             (SELECT sandbox FROM ends WHERE ended_at < $1 LIMIT $2 FOR UPDATE SKIP LOCKED)");
        delete.bind(before).bind(FORGOTTEN_AT_ONCE).run_in_batches(&self.db).await
    }

    /// Gives an ended sandbox's history in any team. Callers must check access themselves.
    pub async fn history(&self, id: &SandboxId) -> Result<Option<Report>> {
        let query = sql("SELECT record FROM histories WHERE sandbox = $1").bind(id);
        let record: Option<String> = query.value(self.db.reader()).await?;
        Ok(record.and_then(|record| set_aside(decode(id.as_str(), &record))))
    }

    pub async fn forget_histories(&self, before: Time) -> Result<()> {
        let delete = sql("DELETE FROM histories WHERE sandbox IN
             (SELECT sandbox FROM histories WHERE ended_at < $1 LIMIT $2 FOR UPDATE SKIP LOCKED)");
        delete.bind(before).bind(FORGOTTEN_AT_ONCE).run_in_batches(&self.db).await
    }
}

pub(crate) async fn record_history(tx: &mut Tx, ended: &Ended, journal: Journal) -> Result<()> {
    if !journal.history.is_empty() {
        let insert = sql("INSERT INTO histories (sandbox, ended_at, record) VALUES ($1, $2, $3)");
        let insert = insert.bind(&ended.sandbox).bind(ended.ended_at);
        insert.bind(encode(&journal.into_report())).run(tx).await?;
    }
    Ok(())
}
