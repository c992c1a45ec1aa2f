//! A build's state and its log, which outlast it by a week whether or not it succeeds.

use aenv_types::build::{LogLine, State};
use aenv_types::{BuildId, Machine, SnapshotId, TemplateId, Time, now};
use serde::{Deserialize, Serialize};

use crate::database::{Result, Tx, decode, encode, parse, set_aside};
use crate::templates::{add_build, claim_name, prune};
use crate::{Catalog, Garbage, TemplateKind};

const KEPT_MICROS: i64 = 7 * 24 * 3600 * 1_000_000;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attempt {
    pub id: BuildId,
    pub template: TemplateId,
    pub name: String,
    /// Those that it takes if it succeeds.
    pub tags: Vec<String>,
    pub machine: Machine,
    pub state: State,
    /// The run of the server that is building it.
    pub server: Option<String>,
    pub snapshot: Option<SnapshotId>,
    pub created_at: Time,
    pub updated_at: Time,
}

impl Catalog {
    /// Makes the template if the name is new. `None` if a snapshot has the name.
    pub async fn add_attempt(
        &self,
        name: &str,
        tags: Vec<String>,
        machine: Machine,
    ) -> Result<Option<Attempt>> {
        let (mut tx, time) = (self.begin().await?, now());
        forget_old(&mut tx, time).await?;
        let Some(template) = claim_name(&mut tx, Some(name), TemplateKind::Image).await? else {
            return Ok(None);
        };
        let attempt = Attempt {
            id: BuildId::random(),
            template: parse(&template)?,
            name: name.to_owned(),
            tags,
            machine,
            state: State::Waiting,
            server: None,
            snapshot: None,
            created_at: time,
            updated_at: time,
        };
        let insert = sqlx::query(
            "INSERT INTO attempts (id, template, ended, updated_at, record)
             VALUES ($1, $2, FALSE, $3, $4)",
        );
        let insert = insert.bind(attempt.id.as_str()).bind(&template);
        insert.bind(time.timestamp_micros()).bind(encode(&attempt)).execute(&mut *tx).await?;
        tx.commit().await?;
        Ok(Some(attempt))
    }

    pub async fn attempt(&self, id: &BuildId) -> Result<Option<Attempt>> {
        let query =
            sqlx::query_scalar("SELECT record FROM attempts WHERE id = $1").bind(id.as_str());
        let record: Option<String> = query.fetch_optional(&self.readers).await?;
        record.map(|record| decode(id.as_str(), &record)).transpose()
    }

    /// Those of the template with this id or name, newest first.
    pub async fn attempts(&self, template: &str, ended_too: bool) -> Result<Vec<Attempt>> {
        let query = sqlx::query_as(
            "SELECT a.id, a.record FROM templates t JOIN attempts a ON a.template = t.id
             WHERE (t.id = $1 OR t.name = $1) AND ($2 OR NOT a.ended) ORDER BY a.updated_at DESC",
        );
        let rows: Vec<(String, String)> =
            query.bind(template).bind(ended_too).fetch_all(&self.readers).await?;
        Ok(rows.iter().filter_map(|(id, record)| set_aside(decode(id, record))).collect())
    }

    /// False if the record is no longer `old`: another call came first, or it was deleted.
    pub async fn update_attempt(&self, old: &Attempt, new: &Attempt) -> Result<bool> {
        let mut tx = self.begin().await?;
        let updated = update(&mut tx, old, new).await?;
        tx.commit().await?;
        Ok(updated)
    }

    /// The same, and points the attempt's tags at `snapshot`, which the caller must be holding.
    pub async fn publish_attempt(
        &self,
        old: &Attempt,
        new: &Attempt,
        source: &str,
        snapshot: &SnapshotId,
    ) -> Result<Option<Garbage>> {
        let mut tx = self.begin().await?;
        if !update(&mut tx, old, new).await? {
            return Ok(None);
        }
        let tags: Vec<_> = new.tags.iter().map(String::as_str).collect();
        add_build(&mut tx, new.template.as_str(), &new.id, &tags, source, snapshot).await?;
        let garbage = prune(&mut tx, new.template.as_str()).await?;
        tx.commit().await?;
        Ok(Some(garbage))
    }

    /// `first` is how many lines it has already.
    pub async fn append_log(&self, id: &BuildId, first: u32, lines: &[LogLine]) -> Result<()> {
        let insert = sqlx::query(
            "INSERT INTO attempt_logs (attempt, position, record)
             SELECT a.id, $2 + line.key, line.value FROM attempts a, json_each($3) line WHERE a.id = $1",
        );
        insert.bind(id.as_str()).bind(first).bind(encode(&lines)).execute(self.writer()).await?;
        Ok(())
    }

    pub async fn log(&self, id: &BuildId, first: u32, limit: u32) -> Result<Vec<LogLine>> {
        let query = sqlx::query_scalar(
            "SELECT record FROM attempt_logs WHERE attempt = $1 AND position >= $2
             ORDER BY position LIMIT $3",
        );
        let records: Vec<String> =
            query.bind(id.as_str()).bind(first).bind(limit).fetch_all(&self.readers).await?;
        records.iter().map(|record| decode(id.as_str(), record)).collect()
    }
}

async fn update(tx: &mut Tx, old: &Attempt, new: &Attempt) -> Result<bool> {
    let update = sqlx::query(
        "UPDATE attempts SET ended = $1, updated_at = $2, record = $3 WHERE id = $4 AND record = $5",
    );
    let update = update.bind(new.state.is_final()).bind(new.updated_at.timestamp_micros());
    let update = update.bind(encode(new)).bind(old.id.as_str()).bind(encode(old));
    Ok(update.execute(&mut **tx).await?.rows_affected() == 1)
}

async fn forget_old(tx: &mut Tx, time: Time) -> Result<()> {
    let delete =
        sqlx::query_scalar("DELETE FROM attempts WHERE updated_at < $1 RETURNING template");
    let templates: Vec<String> =
        delete.bind(time.timestamp_micros() - KEPT_MICROS).fetch_all(&mut **tx).await?;
    let empty = sqlx::query(
        "DELETE FROM templates WHERE id IN (SELECT value FROM json_each($1))
         AND NOT EXISTS (SELECT 1 FROM builds WHERE template = templates.id)
         AND NOT EXISTS (SELECT 1 FROM attempts WHERE template = templates.id)",
    );
    empty.bind(encode(&templates)).execute(&mut **tx).await?;
    Ok(())
}
