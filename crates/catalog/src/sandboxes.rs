//! Sandboxes.

use aenv_types::sandbox::{Journal, Sandbox, State};
use aenv_types::{Manifest, SandboxId, TemplateId, Time};
use sqlx::QueryBuilder;

use crate::database::{Result, Tx, decode, encode, parse, set_aside};
use crate::holds::{hand_over, hold, hold_snapshot, release};
use crate::{Catalog, Cursor, Garbage, Holder, Page, PageRequest, snapshots, volumes};

/// The answer to [`Catalog::add_sandbox`].
#[derive(Debug, PartialEq, Eq)]
pub enum Admission {
    Added,
    SnapshotGone,
    /// The volume of this name has been deleted.
    VolumeGone(String),
    /// This sandbox was added under the same idempotency key.
    Repeats(SandboxId),
}

/// A sandbox that is still starting matches no filter.
#[derive(Debug, Default)]
pub struct SandboxFilter {
    /// `Some(true)` for running ones only, `Some(false)` for paused ones only.
    pub running: Option<bool>,
    pub template: Option<TemplateId>,
    pub started_from: Option<Time>,
    pub metadata: Vec<(String, String)>,
}

fn state_name(state: &State) -> &'static str {
    match state {
        State::Starting => "starting",
        State::Running => "running",
        State::Paused(pause) if pause.asleep => "asleep",
        State::Paused(_) => "paused",
    }
}

impl Catalog {
    pub async fn add_sandbox(&self, sandbox: &Sandbox, key: Option<&str>) -> Result<Admission> {
        let mut tx = self.begin().await?;
        if let Some(key) = key {
            let query = sqlx::query_scalar("SELECT id FROM sandboxes WHERE idempotency_key = $1");
            let earlier: Option<String> = query.bind(key).fetch_optional(&mut *tx).await?;
            if let Some(id) = earlier {
                return Ok(Admission::Repeats(parse(&id)?));
            }
        }
        if !hold_snapshot(&mut tx, &Holder::sandbox(&sandbox.id), &sandbox.snapshot).await? {
            return Ok(Admission::SnapshotGone);
        }
        sqlx::query(
            "INSERT INTO sandboxes (id, state, template, started_at, idempotency_key, record)
             VALUES ($1, $2, $3, $4, $5, $6)",
        )
        .bind(sandbox.id.as_str())
        .bind(state_name(&sandbox.state))
        .bind(sandbox.template.as_str())
        .bind(sandbox.started_at.timestamp_micros())
        .bind(key)
        .bind(encode(sandbox))
        .execute(&mut *tx)
        .await?;
        for mount in &sandbox.settings.mounts {
            if !volumes::attach(&mut tx, &sandbox.id, &mount.volume).await? {
                return Ok(Admission::VolumeGone(mount.name.clone()));
            }
        }
        if !sandbox.settings.metadata.is_empty() {
            let mut insert =
                QueryBuilder::new("INSERT INTO sandbox_metadata (sandbox, key, value) ");
            insert.push_values(&sandbox.settings.metadata, |mut row, (key, value)| {
                row.push_bind(sandbox.id.as_str()).push_bind(key).push_bind(value);
            });
            insert.build().execute(&mut *tx).await?;
        }
        sqlx::query(
            "UPDATE templates SET spawn_count = spawn_count + 1, last_spawned_at = $1 WHERE id = $2",
        )
        .bind(sandbox.started_at.timestamp_micros())
        .bind(sandbox.template.as_str())
        .execute(&mut *tx)
        .await?;
        tx.commit().await?;
        Ok(Admission::Added)
    }

    pub async fn sandbox(&self, id: &SandboxId) -> Result<Option<Sandbox>> {
        let query = sqlx::query_scalar("SELECT record FROM sandboxes WHERE id = $1");
        let record: Option<String> = query.bind(id.as_str()).fetch_optional(&self.readers).await?;
        record.map(|record| decode(id.as_str(), &record)).transpose()
    }

    pub async fn update_sandbox(&self, sandbox: &Sandbox) -> Result<()> {
        update(self.writer(), sandbox).await
    }

    /// Records a capture and the sandbox that it leaves, as one step. `also` holds it too.
    pub async fn record_capture(
        &self,
        sandbox: &Sandbox,
        manifest: &Manifest,
        boot: &str,
        also: Option<&Holder>,
    ) -> Result<()> {
        let mut tx = self.begin().await?;
        snapshots::add(&mut tx, manifest, boot).await?;
        let (holder, id) = (Holder::sandbox(&sandbox.id), manifest.id.as_str());
        // A guest that goes on after a capture of its disk alone still reads its older memory.
        if manifest.memory.is_some() || sandbox.state != State::Running {
            hand_over(&mut tx, &holder, &Holder::unsynced(id)).await?;
        }
        for holder in [Some(&holder), also].into_iter().flatten() {
            hold(&mut tx, holder, &[id]).await?;
        }
        update(&mut *tx, sandbox).await?;
        Ok(tx.commit().await?)
    }

    /// `None` if there was no such sandbox.
    pub async fn remove_sandbox(&self, id: &SandboxId) -> Result<Option<Garbage>> {
        let mut tx: Tx = self.begin().await?;
        let delete = sqlx::query("DELETE FROM sandboxes WHERE id = $1").bind(id.as_str());
        if delete.execute(&mut *tx).await?.rows_affected() == 0 {
            return Ok(None);
        }
        let garbage = release(&mut tx, vec![Holder::sandbox(id)]).await?;
        tx.commit().await?;
        Ok(Some(garbage))
    }

    pub async fn sandboxes(
        &self,
        filter: &SandboxFilter,
        page: &PageRequest,
    ) -> Result<Page<Sandbox>> {
        let mut query = QueryBuilder::new("SELECT started_at, id, record FROM sandboxes WHERE ");
        query.push(match filter.running {
            None => "state <> 'starting'",
            Some(true) => "state IN ('running', 'asleep')",
            Some(false) => "state = 'paused'",
        });
        if let Some(template) = &filter.template {
            query.push(" AND template = ").push_bind(template.as_str());
        }
        if let Some(from) = filter.started_from {
            query.push(" AND started_at >= ").push_bind(from.timestamp_micros());
        }
        for (key, value) in &filter.metadata {
            query.push(" AND id IN (SELECT sandbox FROM sandbox_metadata WHERE key = ");
            query.push_bind(key).push(" AND value = ").push_bind(value).push(")");
        }
        page.finish(&mut query, "started_at", "id");
        let rows: Vec<(i64, String, String)> =
            query.build_query_as().fetch_all(&self.readers).await?;
        Ok(page.page(
            rows,
            |(micros, id, _)| Cursor { micros: *micros, id: id.clone() },
            |(_, id, record)| set_aside(decode(&id, &record)),
        ))
    }

    /// Sandboxes that are recorded as having a guest, or as about to have one.
    pub async fn unpaused_sandboxes(&self) -> Result<Vec<SandboxId>> {
        let query =
            sqlx::query_scalar("SELECT id FROM sandboxes WHERE state IN ('starting', 'running')");
        let ids: Vec<String> = query.fetch_all(&self.readers).await?;
        Ok(ids.iter().filter_map(|id| set_aside(parse(id))).collect())
    }

    /// Paused sandboxes whose [`Sandbox::due_at`] has come.
    pub async fn due_sandboxes(&self, now: Time) -> Result<Vec<SandboxId>> {
        let query = sqlx::query_scalar("SELECT id FROM sandboxes WHERE due_at <= $1");
        let ids: Vec<String> = query.bind(now.timestamp_micros()).fetch_all(&self.readers).await?;
        Ok(ids.iter().filter_map(|id| set_aside(parse(id))).collect())
    }

    pub async fn journal(&self, id: &SandboxId) -> Result<Journal> {
        let query = sqlx::query_scalar("SELECT record FROM sandbox_journals WHERE sandbox = $1");
        let record: Option<String> = query.bind(id.as_str()).fetch_optional(&self.readers).await?;
        Ok(record.and_then(|record| set_aside(decode(id.as_str(), &record))).unwrap_or_default())
    }

    pub async fn set_journal(&self, id: &SandboxId, journal: &Journal) -> Result<()> {
        let insert = sqlx::query(
            "INSERT INTO sandbox_journals (sandbox, record) SELECT id, $2 FROM sandboxes WHERE id = $1
             ON CONFLICT (sandbox) DO UPDATE SET record = excluded.record",
        );
        insert.bind(id.as_str()).bind(encode(journal)).execute(self.writer()).await?;
        Ok(())
    }
}

async fn update(on: impl sqlx::SqliteExecutor<'_>, sandbox: &Sandbox) -> Result<()> {
    sqlx::query(
        "UPDATE sandboxes SET state = $1, started_at = $2, due_at = $3, record = $4 WHERE id = $5",
    )
    .bind(state_name(&sandbox.state))
    .bind(sandbox.started_at.timestamp_micros())
    .bind(sandbox.due_at().map(|at| at.timestamp_micros()))
    .bind(encode(sandbox))
    .bind(sandbox.id.as_str())
    .execute(on)
    .await?;
    Ok(())
}
