//! A build's state and its log, which outlast it by a week whether or not it succeeds.

use aenv_types::build::{LogLine, State};
use aenv_types::{BuildId, Machine, SnapshotId, Team, TemplateId, Time, now};
use serde::{Deserialize, Serialize};

use crate::database::{Database, On, Result, Tx, decode, encode, parse, set_aside, sql};
use crate::holds::Garbage;
use crate::page::{Page, PageRequest};
use crate::quotas::Quotas;
use crate::templates::{add_build, claim_name, prune};
use crate::{Owner, TemplateKind};

const KEPT_MICROS: i64 = 7 * 24 * 3600 * 1_000_000;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attempt {
    pub id: BuildId,
    pub team: Team,
    pub template: TemplateId,
    pub name: String,
    /// The tags that it takes if it succeeds.
    pub tags: Vec<String>,
    pub machine: Machine,
    pub state: State,
    /// The id of the server instance that is building it.
    pub server: Option<String>,
    pub snapshot: Option<SnapshotId>,
    pub created_at: Time,
    pub updated_at: Time,
}

/// The builds that have been requested, whether or not they succeed.
#[derive(Clone, Debug)]
pub struct Attempts {
    pub(crate) db: Database,
    pub(crate) quotas: Quotas,
}

impl Attempts {
    /// Makes the template if the name is new. `None` if a snapshot has the name.
    pub async fn add(
        &self,
        owner: Owner<'_>,
        name: &str,
        tags: Vec<String>,
        machine: Machine,
    ) -> Result<Option<Attempt>> {
        let (mut tx, time) = (self.db.begin_serial().await?, now());
        forget_old(&mut tx, time).await?;
        let before = self.quotas.templates_counted(&mut tx, owner.team).await?;
        let Some(template) = claim_name(&mut tx, owner, Some(name), TemplateKind::Image).await?
        else {
            return Ok(None);
        };
        let attempt = Attempt {
            id: BuildId::random(),
            team: owner.team.clone(),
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
        let insert = sql("INSERT INTO attempts (id, template, ended, updated_at, record)
             VALUES ($1, $2, FALSE, $3, $4)");
        let insert = insert.bind(&attempt.id).bind(&template).bind(time);
        insert.bind(encode(&attempt)).run(&mut tx).await?;
        self.quotas.check_templates(&mut tx, owner.team, before).await?;
        tx.commit().await?;
        Ok(Some(attempt))
    }

    pub async fn get(&self, id: &BuildId) -> Result<Option<Attempt>> {
        find(self.db.reader(), id).await
    }

    /// The builds of the team's template with this id or name, newest first.
    pub async fn list(&self, team: &Team, template: &str, ended_too: bool) -> Result<Vec<Attempt>> {
        let query =
            sql("SELECT a.id, a.record FROM templates t JOIN attempts a ON a.template = t.id
             WHERE (t.id = $1 OR t.name = $1) AND ($2 OR NOT a.ended) AND t.team = $3
             ORDER BY a.updated_at DESC");
        let rows: Vec<(String, String)> =
            query.bind(template).bind(ended_too).bind(team).rows(self.db.reader()).await?;
        Ok(rows.iter().filter_map(|(id, record)| set_aside(decode(id, record))).collect())
    }

    /// The team's builds. With `unbuilt`, only the latest of each template that has never been built.
    pub async fn page(
        &self,
        team: &Team,
        unbuilt: bool,
        page: &PageRequest,
    ) -> Result<Page<Attempt>> {
        let mut query = sql("SELECT a.updated_at, a.id, a.record
             FROM attempts a JOIN templates t ON t.id = a.template WHERE t.team = $1")
        .bind(team);
        if unbuilt {
            query.push(" AND NOT EXISTS (SELECT 1 FROM builds WHERE template = t.id)
                AND NOT EXISTS (SELECT 1 FROM attempts WHERE template = t.id AND updated_at > a.updated_at)");
        }
        page.records(query, "a.updated_at", "a.id", &self.db).await
    }

    /// False if the record is no longer `old`: another call came first, or it was deleted.
    pub async fn update(&self, old: &Attempt, new: &Attempt) -> Result<bool> {
        let mut tx = self.db.begin_serial().await?;
        let updated = update(&mut tx, old, new).await?;
        tx.commit().await?;
        Ok(updated)
    }

    /// Like [`Self::update`], and points the attempt's tags at `snapshot`, which the caller must hold.
    pub async fn publish(
        &self,
        old: &Attempt,
        new: &Attempt,
        source: &str,
        snapshot: &SnapshotId,
    ) -> Result<Option<Garbage>> {
        let mut tx = self.db.begin_serial().await?;
        let before = self.quotas.templates_counted(&mut tx, &new.team).await?;
        if !update(&mut tx, old, new).await? {
            return Ok(None);
        }
        let tags: Vec<_> = new.tags.iter().map(String::as_str).collect();
        add_build(&mut tx, new.template.as_str(), &new.id, &tags, source, snapshot).await?;
        let garbage = prune(&mut tx, new.template.as_str()).await?;
        self.quotas.check_templates(&mut tx, &new.team, before).await?;
        tx.commit().await?;
        Ok(Some(garbage))
    }

    /// Appends `lines` to a build's log, which has `first` lines already.
    pub async fn append_log(&self, id: &BuildId, first: u32, lines: &[LogLine]) -> Result<()> {
        let insert = sql("INSERT INTO attempt_logs (attempt, position, record)
             SELECT id, $2 + key, value FROM attempts, each($3) WHERE id = $1");
        let insert = insert.bind(id).bind(first).bind_list(lines.iter().map(encode));
        insert.execute(self.db.writer()).await
    }

    pub async fn log_length(&self, id: &BuildId) -> Result<u32> {
        let last = sql(
            "SELECT position FROM attempt_logs WHERE attempt = $1 ORDER BY position DESC LIMIT 1",
        );
        let last: Option<i64> = last.bind(id).value(self.db.reader()).await?;
        Ok(last.map_or(0, |last| u32::try_from(last + 1).unwrap_or(u32::MAX)))
    }

    pub async fn log(&self, id: &BuildId, first: u32, limit: u32) -> Result<Vec<LogLine>> {
        let query = sql("SELECT record FROM attempt_logs WHERE attempt = $1 AND position >= $2
             ORDER BY position LIMIT $3");
        let records: Vec<String> =
            query.bind(id).bind(first).bind(limit).values(self.db.reader()).await?;
        records.iter().map(|record| decode(id.as_str(), record)).collect()
    }
}

/// The transaction must be a serial one, so that the record cannot change after it has been compared.
async fn update(tx: &mut Tx, old: &Attempt, new: &Attempt) -> Result<bool> {
    if find(On::Tx(tx), &old.id).await?.as_ref() != Some(old) {
        return Ok(false);
    }
    let update = sql("UPDATE attempts SET ended = $1, updated_at = $2, record = $3 WHERE id = $4");
    let update = update.bind(new.state.is_final()).bind(new.updated_at);
    Ok(update.bind(encode(new)).bind(&old.id).run(tx).await? == 1)
}

async fn find(on: On<'_>, id: &BuildId) -> Result<Option<Attempt>> {
    let query = sql("SELECT record FROM attempts WHERE id = $1").bind(id);
    query.record(id.as_str(), on).await
}

async fn forget_old(tx: &mut Tx, time: Time) -> Result<()> {
    let delete = sql("DELETE FROM attempts WHERE updated_at < $1 RETURNING template");
    let templates: Vec<String> =
        delete.bind(time.timestamp_micros() - KEPT_MICROS).values(&mut *tx).await?;
    let empty = sql("DELETE FROM templates WHERE id = ANY($1)
         AND NOT EXISTS (SELECT 1 FROM builds WHERE template = templates.id)
         AND NOT EXISTS (SELECT 1 FROM attempts WHERE template = templates.id)");
    empty.bind_list(templates).execute(tx).await
}
