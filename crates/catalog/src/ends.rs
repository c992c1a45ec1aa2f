//! How sandboxes have ended.

use aenv_types::end::{Cause, Ended};
use aenv_types::{SandboxId, Team, Time};

use crate::database::{Result, Tx, decode, encode, indexable, set_aside, sql};
use crate::{Catalog, Cursor, Page, PageRequest};

/// Few enough that starts do not wait long for SQLite's one writer.
pub(crate) const FORGOTTEN_AT_ONCE: u32 = 500;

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

impl Catalog {
    pub async fn end_of(&self, id: &SandboxId) -> Result<Option<Ended>> {
        let query = sql("SELECT record FROM ends WHERE sandbox = $1").bind(id.as_str());
        let record: Option<String> = query.value(self.reader()).await?;
        record.map(|record| decode(id.as_str(), &record)).transpose()
    }

    pub async fn ends(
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
        let rows: Vec<(i64, String, String)> = query.rows(self.reader()).await?;
        Ok(page.page(
            rows,
            |(micros, id, _)| Cursor { micros: *micros, id: id.clone() },
            |(_, id, record)| set_aside(decode(&id, &record)),
        ))
    }

    pub async fn forget_ends(&self, before: Time) -> Result<()> {
        let delete = sql("DELETE FROM ends WHERE sandbox IN
             (SELECT sandbox FROM ends WHERE ended_at < $1 LIMIT $2 FOR UPDATE SKIP LOCKED)");
        let delete = delete.bind(before.timestamp_micros()).bind(FORGOTTEN_AT_ONCE);
        while delete.clone().run(self.writer()).await? > 0 {}
        Ok(())
    }
}
