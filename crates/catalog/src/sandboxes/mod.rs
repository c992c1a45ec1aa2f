//! The records of sandboxes, from their admission to their end.

mod admission;

pub use self::admission::Admission;

use aenv_types::disturbance::Disturbance;
use aenv_types::end::{End, Ended};
use aenv_types::event::Event;
use aenv_types::history::LastState;
use aenv_types::sandbox::{Journal, Sandbox, State};
use aenv_types::{Blame, Manifest, SandboxId, Team, TemplateId, Time};

use crate::database::{Database, On, Result, Tx, decode, encode, indexable, parse, set_aside, sql};
use crate::error::CatalogError;
use crate::holds::{Garbage, Holder, hand_over, hold, hold_snapshot, release};
use crate::page::{Page, PageRequest, begins_with};
use crate::quotas::{Quotas, counts_until};
use crate::teams::Teams;
use crate::{disturbances, ends, events, last_states, snapshots};

/// A sandbox that is still starting matches no filter.
#[derive(Debug, Default)]
pub struct SandboxFilter {
    /// `Some(true)` for running ones only, `Some(false)` for paused ones only.
    pub running: Option<bool>,
    pub template: Option<TemplateId>,
    pub started_from: Option<Time>,
    pub id_prefix: Option<String>,
    pub metadata: Vec<(String, String)>,
}

/// What a sandbox's task hands over to be recorded together with the sandbox's end.
#[derive(Debug, Default)]
pub struct FinalRecords {
    /// The part of its journal that is not yet saved.
    pub journal: Journal,
    pub last_state: Option<LastState>,
    /// The disturbances that are not yet saved.
    pub disturbances: Vec<Disturbance>,
}

async fn journal(on: impl Into<On<'_>>, id: &SandboxId) -> Result<Journal> {
    let query = sql("SELECT record FROM sandbox_journals WHERE sandbox = $1");
    let record: Option<String> = query.bind(id).value(on).await?;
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

/// The sandboxes that exist, running or paused.
#[derive(Clone, Debug)]
pub struct Sandboxes {
    pub(crate) db: Database,
    pub(crate) teams: Teams,
    pub(crate) quotas: Quotas,
}

impl Sandboxes {
    pub async fn get(&self, id: &SandboxId) -> Result<Option<Sandbox>> {
        let query = sql("SELECT record FROM sandboxes WHERE id = $1");
        query.bind(id).record(id.as_str(), self.db.reader()).await
    }

    /// Like [`Self::get`], but fails if another node owns the sandbox.
    pub async fn get_own(&self, id: &SandboxId) -> Result<Option<Sandbox>> {
        let query = sql("SELECT record, node FROM sandboxes WHERE id = $1").bind(id);
        match query.row::<(String, String)>(self.db.reader()).await? {
            Some((_, owner)) if owner != self.db.here() => Err(CatalogError::Fenced(id.clone())),
            found => found.map(|(record, _)| decode(id.as_str(), &record)).transpose(),
        }
    }

    pub async fn update(&self, sandbox: &Sandbox) -> Result<()> {
        let mut tx = self.db.begin().await?;
        update(&mut tx, sandbox).await?;
        tx.commit().await
    }

    /// Records a capture and the sandbox that it leaves, as one step. `also` holds it too.
    pub async fn record_capture(
        &self,
        sandbox: &Sandbox,
        manifest: &Manifest,
        boot: &str,
        also: Option<&Holder>,
    ) -> Result<()> {
        let mut tx = self.db.begin().await?;
        update(&mut tx, sandbox).await?;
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

    /// Deletes a sandbox, and records its end if it had started. `None` if there is no such sandbox.
    pub async fn remove(&self, id: &SandboxId, end: &End) -> Result<Option<Garbage>> {
        Ok(self.end(id, end, FinalRecords::default()).await?.map(|(garbage, _)| garbage))
    }

    /// Like [`Self::remove`], for the sandbox's own task. It also returns the end that it has recorded.
    pub async fn end(
        &self,
        id: &SandboxId,
        end: &End,
        last_records: FinalRecords,
    ) -> Result<Option<(Garbage, Option<Ended>)>> {
        let mut tx = self.db.begin().await?;
        let mut whole = journal(&mut tx, id).await?;
        whole.append(last_records.journal);
        let delete = sql("DELETE FROM sandboxes WHERE id = $1 AND node = $2 RETURNING record");
        let delete = delete.bind(id).bind(self.db.here());
        let Some(record) = delete.value::<String>(&mut tx).await? else {
            let elsewhere = sql("SELECT 1 FROM sandboxes WHERE id = $1").bind(id);
            let is_elsewhere = elsewhere.exists(&mut tx).await?;
            return if is_elsewhere { Err(CatalogError::Fenced(id.clone())) } else { Ok(None) };
        };
        let sandbox = set_aside(decode::<Sandbox>(id.as_str(), &record));
        let started = sandbox.filter(|sandbox| sandbox.state != State::Starting);
        for disturbance in &last_records.disturbances {
            disturbances::add(&mut tx, id, disturbance).await?;
        }
        let mut disturbed = Vec::new();
        if end.blame() == Blame::Agent {
            disturbed = disturbances::of(&mut tx, id).await?;
        }
        let ended = started.clone().and_then(|sandbox| Ended::new(sandbox, end, &disturbed));
        if let Some((sandbox, ended)) = started.zip(ended.as_ref()) {
            ends::record(&mut tx, ended).await?;
            ends::record_history(&mut tx, ended, whole).await?;
            if let Some(last) = &last_records.last_state {
                last_states::record(&mut tx, last).await?;
            }
            if self.teams.webhook(&sandbox.team).is_some() {
                events::add(&mut tx, &Event::end(&sandbox, ended)).await?;
            }
        }
        let garbage = release(&mut tx, vec![Holder::sandbox(id)]).await?;
        tx.commit().await?;
        Ok(Some((garbage, ended)))
    }

    pub async fn list(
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
        let by_metadata = !self.db.is_shared() && !filter.metadata.is_empty();
        query.push(if by_metadata { " AND team || '' = " } else { " AND team = " });
        query.push_bind(team);
        if let Some(template) = &filter.template {
            query.push(" AND template = ").push_bind(template);
        }
        if let Some(from) = filter.started_from {
            query.push(" AND started_at >= ").push_bind(from);
        }
        begins_with(&mut query, "id", filter.id_prefix.as_deref());
        for (key, value) in &filter.metadata {
            query.push(" AND id IN (SELECT sandbox FROM sandbox_metadata WHERE key = ");
            query.push_bind(indexable(key)).push(" AND value = ");
            query.push_bind(indexable(value)).push(")");
        }
        page.records(query, "started_at", "id", &self.db).await
    }

    /// This node's sandboxes that are recorded as having a guest, or as about to have one.
    pub async fn unpaused(&self) -> Result<Vec<SandboxId>> {
        let query = sql(
            "SELECT id FROM sandboxes WHERE state IN ('starting', 'running', 'asleep') AND node = $1",
        );
        let ids: Vec<String> = query.bind(self.db.here()).values(self.db.reader()).await?;
        Ok(ids.iter().filter_map(|id| set_aside(parse(id))).collect())
    }

    /// This node's paused sandboxes whose [`Sandbox::due_at`] has come.
    pub async fn due(&self, now: Time) -> Result<Vec<SandboxId>> {
        let query = sql("SELECT id FROM sandboxes WHERE due_at <= $1 AND node = $2");
        let ids: Vec<String> =
            query.bind(now).bind(self.db.here()).values(self.db.reader()).await?;
        Ok(ids.iter().filter_map(|id| set_aside(parse(id))).collect())
    }

    pub async fn journal(&self, id: &SandboxId) -> Result<Journal> {
        journal(self.db.reader(), id).await
    }

    pub async fn set_journal(&self, id: &SandboxId, journal: &Journal) -> Result<()> {
        let insert = sql(
            "INSERT INTO sandbox_journals (sandbox, record) SELECT id, $2 FROM sandboxes WHERE id = $1 AND node = $3 FOR KEY SHARE
             ON CONFLICT (sandbox) DO UPDATE SET record = excluded.record",
        );
        insert.bind(id).bind(encode(journal)).bind(self.db.here()).execute(self.db.writer()).await
    }

    /// Records a sandbox as having another snapshot, and gives what it held to `leftovers`. False
    /// if that snapshot has gone.
    pub async fn roll_back(&self, sandbox: &Sandbox, leftovers: &Holder) -> Result<bool> {
        let (mut tx, holder) = (self.db.begin().await?, Holder::sandbox(&sandbox.id));
        update(&mut tx, sandbox).await?;
        hand_over(&mut tx, &holder, leftovers).await?;
        if !hold_snapshot(&mut tx, &holder, &sandbox.snapshot).await? {
            return Ok(false);
        }
        tx.commit().await?;
        Ok(true)
    }

    /// The team's sandboxes in a tree of checkpoints, oldest first.
    pub async fn in_tree(&self, team: &Team, tree: &SandboxId, limit: u32) -> Result<Vec<Sandbox>> {
        let query = sql("SELECT id, record FROM sandboxes WHERE tree = $1 AND team || '' = $2
             AND state <> 'starting' ORDER BY started_at, id LIMIT $3");
        let query = query.bind(tree).bind(team).bind(limit);
        let rows: Vec<(String, String)> = query.rows(self.db.reader()).await?;
        Ok(rows.iter().filter_map(|(id, record)| set_aside(decode(id, record))).collect())
    }
}

/// Writes the record of a sandbox that this node owns.
pub(crate) async fn update(tx: &mut Tx, sandbox: &Sandbox) -> Result<()> {
    let update = sql(
        "UPDATE sandboxes SET state = $1, started_at = $2, due_at = $3, record = $4, snapshot = $5,
             counts_until = $8, cpus = $9, memory_mib = $10
             WHERE id = $6 AND node = $7",
    );
    let Sandbox { id, state, started_at, snapshot, machine, .. } = sandbox;
    let due_at = sandbox.due_at().map(|at| at.timestamp_micros());
    let update = update.bind(state_name(state)).bind(*started_at).bind(due_at);
    let update = update.bind(encode(sandbox)).bind(snapshot).bind(id).bind(tx.here());
    let update = update.bind(counts_until(sandbox)).bind(machine.cpus).bind(machine.memory_mib);
    if update.run(&mut *tx).await? == 0 && tx.is_shared() {
        return Err(CatalogError::Fenced(sandbox.id.clone()));
    }
    Ok(())
}
