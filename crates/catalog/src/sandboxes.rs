//! Sandboxes.

use aenv_types::disturbance::Disturbance;
use aenv_types::end::{End, Ended};
use aenv_types::event::Event;
use aenv_types::history::LastState;
use aenv_types::sandbox::{Journal, Sandbox, State};
use aenv_types::{Blame, Manifest, SandboxId, Team, TemplateId, Time};

use crate::database::{CatalogError, On, Result, decode, encode, indexable, parse, set_aside, sql};
use crate::holds::{hand_over, hold, release};
use crate::quotas::counts_until;
use crate::{
    Catalog, Cursor, Garbage, Holder, Page, PageRequest, disturbances, ends, events, histories,
    last_states, snapshots,
};

/// A sandbox that is still starting matches no filter.
#[derive(Debug, Default)]
pub struct SandboxFilter {
    /// `Some(true)` for running ones only, `Some(false)` for paused ones only.
    pub running: Option<bool>,
    pub template: Option<TemplateId>,
    pub started_from: Option<Time>,
    pub metadata: Vec<(String, String)>,
}

/// What is kept of a sandbox, beside its end.
#[derive(Debug, Default)]
pub struct Remains {
    /// The part that is not yet saved.
    pub journal: Journal,
    pub last_state: Option<LastState>,
    /// Those that are not yet saved.
    pub disturbances: Vec<Disturbance>,
}

async fn journal(on: impl Into<On<'_>>, id: &SandboxId) -> Result<Journal> {
    let query = sql("SELECT record FROM sandbox_journals WHERE sandbox = $1");
    let record: Option<String> = query.bind(id.as_str()).value(on).await?;
    Ok(record.and_then(|record| set_aside(decode(id.as_str(), &record))).unwrap_or_default())
}

pub(crate) fn state_name(state: &State) -> &'static str {
    match state {
        State::Starting => "starting",
        State::Running => "running",
        State::Paused(pause) if pause.asleep && !pause.by_shutdown => "asleep",
        State::Paused(_) => "paused",
    }
}

impl Catalog {
    pub async fn sandbox(&self, id: &SandboxId) -> Result<Option<Sandbox>> {
        let query = sql("SELECT record FROM sandboxes WHERE id = $1");
        let record: Option<String> = query.bind(id.as_str()).value(self.reader()).await?;
        record.map(|record| decode(id.as_str(), &record)).transpose()
    }

    /// The same for the one node that may act on it.
    pub async fn own_sandbox(&self, id: &SandboxId) -> Result<Option<Sandbox>> {
        match self.owned_sandbox(id).await? {
            Some((_, owner)) if owner.as_ref() != self.node() => {
                Err(CatalogError::Fenced(id.clone()))
            }
            found => Ok(found.map(|(sandbox, _)| sandbox)),
        }
    }

    pub async fn update_sandbox(&self, sandbox: &Sandbox) -> Result<()> {
        self.update(self.writer(), sandbox).await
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
        self.update(&mut tx, sandbox).await?;
        snapshots::add(&mut tx, manifest, boot).await?;
        let (holder, id) = (Holder::sandbox(&sandbox.id), manifest.id.as_str());
        // A guest that goes on after a capture of its disk alone still reads its older memory.
        if manifest.memory.is_some() || sandbox.state != State::Running {
            hand_over(&mut tx, &holder, &Holder::unsynced(id)).await?;
        }
        for holder in [Some(&holder), also].into_iter().flatten() {
            hold(&mut tx, holder, &[id]).await?;
        }
        tx.commit().await
    }

    /// Records its end, if it had started. `None` if there is no such sandbox.
    pub async fn remove_sandbox(&self, id: &SandboxId, end: &End) -> Result<Option<Garbage>> {
        Ok(self.end_sandbox(id, end, Remains::default()).await?.map(|(garbage, _)| garbage))
    }

    /// The same, by the task that has had it. It also gives the end that it has recorded.
    pub async fn end_sandbox(
        &self,
        id: &SandboxId,
        end: &End,
        remains: Remains,
    ) -> Result<Option<(Garbage, Option<Ended>)>> {
        let mut tx = self.begin().await?;
        let mut whole = journal(&mut tx, id).await?;
        whole.append(remains.journal);
        let delete = sql("DELETE FROM sandboxes WHERE id = $1 AND node = $2 RETURNING record");
        let delete = delete.bind(id.as_str()).bind(self.here());
        let Some(record) = delete.value::<String>(&mut tx).await? else {
            let elsewhere = sql("SELECT 1 FROM sandboxes WHERE id = $1").bind(id.as_str());
            let is_elsewhere = elsewhere.exists(&mut tx).await?;
            return if is_elsewhere { Err(CatalogError::Fenced(id.clone())) } else { Ok(None) };
        };
        let sandbox = set_aside(decode::<Sandbox>(id.as_str(), &record));
        let started = sandbox.filter(|sandbox| sandbox.state != State::Starting);
        for disturbance in &remains.disturbances {
            disturbances::add(&mut tx, id, disturbance).await?;
        }
        let mut disturbed = Vec::new();
        if end.blame() == Blame::Agent {
            disturbed = disturbances::of(&mut tx, id).await?;
        }
        let ended = started.clone().and_then(|sandbox| Ended::new(sandbox, end, &disturbed));
        if let Some((sandbox, ended)) = started.zip(ended.as_ref()) {
            ends::record(&mut tx, ended).await?;
            histories::record(&mut tx, ended, whole).await?;
            if let Some(last) = &remains.last_state {
                last_states::record(&mut tx, last).await?;
            }
            if self.webhook(&sandbox.team).is_some() {
                events::add(&mut tx, &Event::end(&sandbox, ended)).await?;
            }
        }
        let garbage = release(&mut tx, vec![Holder::sandbox(id)]).await?;
        tx.commit().await?;
        Ok(Some((garbage, ended)))
    }

    pub async fn sandboxes(
        &self,
        team: &Team,
        filter: &SandboxFilter,
        page: &PageRequest,
    ) -> Result<Page<Sandbox>> {
        let mut query = sql("SELECT started_at, id, record FROM sandboxes WHERE ");
        query.push(match filter.running {
            None => "state <> 'starting'",
            Some(true) => "state IN ('running', 'asleep')",
            Some(false) => "state = 'paused'",
        });
        // SQLite would walk the whole team's index in place of the metadata's.
        let by_metadata = !self.is_shared() && !filter.metadata.is_empty();
        query.push(if by_metadata { " AND team || '' = " } else { " AND team = " });
        query.push_bind(team.as_str());
        if let Some(template) = &filter.template {
            query.push(" AND template = ").push_bind(template.as_str());
        }
        if let Some(from) = filter.started_from {
            query.push(" AND started_at >= ").push_bind(from.timestamp_micros());
        }
        for (key, value) in &filter.metadata {
            query.push(" AND id IN (SELECT sandbox FROM sandbox_metadata WHERE key = ");
            query.push_bind(indexable(key)).push(" AND value = ");
            query.push_bind(indexable(value)).push(")");
        }
        page.finish(&mut query, "started_at", "id");
        let rows: Vec<(i64, String, String)> = query.rows(self.reader()).await?;
        Ok(page.page(
            rows,
            |(micros, id, _)| Cursor { micros: *micros, id: id.clone() },
            |(_, id, record)| set_aside(decode(&id, &record)),
        ))
    }

    /// This node's sandboxes that are recorded as having a guest, or as about to have one.
    pub async fn unpaused_sandboxes(&self) -> Result<Vec<SandboxId>> {
        let query = sql(
            "SELECT id FROM sandboxes WHERE state IN ('starting', 'running', 'asleep') AND node = $1",
        );
        let ids: Vec<String> = query.bind(self.here()).values(self.reader()).await?;
        Ok(ids.iter().filter_map(|id| set_aside(parse(id))).collect())
    }

    /// This node's paused sandboxes whose [`Sandbox::due_at`] has come.
    pub async fn due_sandboxes(&self, now: Time) -> Result<Vec<SandboxId>> {
        let query = sql("SELECT id FROM sandboxes WHERE due_at <= $1 AND node = $2");
        let ids: Vec<String> =
            query.bind(now.timestamp_micros()).bind(self.here()).values(self.reader()).await?;
        Ok(ids.iter().filter_map(|id| set_aside(parse(id))).collect())
    }

    pub async fn journal(&self, id: &SandboxId) -> Result<Journal> {
        journal(self.reader(), id).await
    }

    pub async fn set_journal(&self, id: &SandboxId, journal: &Journal) -> Result<()> {
        let insert = sql(
            "INSERT INTO sandbox_journals (sandbox, record) SELECT id, $2 FROM sandboxes WHERE id = $1 AND node = $3 FOR KEY SHARE
             ON CONFLICT (sandbox) DO UPDATE SET record = excluded.record",
        );
        insert.bind(id.as_str()).bind(encode(journal)).bind(self.here()).run(self.writer()).await?;
        Ok(())
    }

    pub(crate) async fn update(&self, on: impl Into<On<'_>>, sandbox: &Sandbox) -> Result<()> {
        let update = sql(
            "UPDATE sandboxes SET state = $1, started_at = $2, due_at = $3, record = $4, snapshot = $5,
             counts_until = $8, cpus = $9, memory_mib = $10
             WHERE id = $6 AND node = $7",
        )
        .bind(state_name(&sandbox.state))
        .bind(sandbox.started_at.timestamp_micros())
        .bind(sandbox.due_at().map(|at| at.timestamp_micros()))
        .bind(encode(sandbox))
        .bind(sandbox.snapshot.as_str())
        .bind(sandbox.id.as_str())
        .bind(self.here())
        .bind(counts_until(sandbox))
        .bind(sandbox.machine.cpus)
        .bind(sandbox.machine.memory_mib);
        if update.run(on).await? == 0 && self.is_shared() {
            return Err(CatalogError::Fenced(sandbox.id.clone()));
        }
        Ok(())
    }
}
