//! Quotas. Each is checked under a lock, in the transaction that takes the place, and a team
//! without any pays nothing.

mod stored;

use aenv_types::access::{Quota, TeamUsage};
use aenv_types::sandbox::{Sandbox, State};
use aenv_types::{MIB, Machine, SandboxId, Team, now};

use crate::database::{Database, On, Result, Tx, sql};
use crate::error::OverQuota;
use crate::teams::Teams;

const FOR_GOOD: i64 = i64::MAX;
/// So that a server that dies while it resumes a sandbox does not keep the place for ever.
const RESERVED_MICROS: i64 = 15 * 60 * 1_000_000;

/// What a team keeps until it deletes it.
#[derive(Clone, Copy)]
pub(crate) enum Stock {
    Sandboxes,
    Templates,
    Volumes,
    Secrets,
}

impl Stock {
    fn limit(self, quota: &Quota) -> (&'static str, Option<u32>) {
        match self {
            Self::Sandboxes => ("sandboxes, running or paused", quota.total_sandboxes),
            Self::Templates => ("templates and snapshots", quota.templates),
            Self::Volumes => ("volumes", quota.volumes),
            Self::Secrets => ("secrets", quota.secrets),
        }
    }

    async fn count(self, on: impl Into<On<'_>>, team: &Team) -> Result<i64> {
        let query = sql(match self {
            Self::Sandboxes => "SELECT COUNT(*) FROM sandboxes WHERE team = $1",
            // Each build that a tag keeps has its own layers. A first one counts from its request.
            Self::Templates => {
                "SELECT COUNT(*) + (SELECT COUNT(*) FROM checkpoints WHERE team = $1)
                 FROM templates t LEFT JOIN builds b ON b.template = t.id
                 WHERE t.team = $1 AND (b.id IS NOT NULL
                 OR EXISTS (SELECT 1 FROM attempts a WHERE a.template = t.id AND NOT a.ended))"
            }
            Self::Volumes => "SELECT COUNT(*) FROM volumes WHERE team = $1",
            Self::Secrets => "SELECT COUNT(*) FROM secrets WHERE team = $1",
        });
        Ok(query.bind(team).value(on).await?.unwrap_or(0))
    }
}

/// Until when a sandbox counts as running. One that a shutdown has paused still counts, so that
/// the next instance can resume it.
pub(crate) fn counts_until(sandbox: &Sandbox) -> i64 {
    match &sandbox.state {
        State::Paused(pause) if !pause.asleep && !pause.by_shutdown => 0,
        _ => FOR_GOOD,
    }
}

async fn running(on: impl Into<On<'_>>, team: &Team, but: &str) -> Result<(i64, i64, i64)> {
    let query = sql("SELECT COUNT(*), CAST(COALESCE(SUM(cpus), 0) AS BIGINT), CAST(COALESCE(SUM(memory_mib), 0) AS BIGINT)
         FROM sandboxes WHERE team = $1 AND counts_until > $2");
    let mut query = query.bind(team).bind(now());
    if !but.is_empty() {
        query.push(" AND id <> ").push_bind(but);
    }
    Ok(query.row(on).await?.unwrap_or_default())
}

fn limits_running(quota: &Quota) -> bool {
    quota.sandboxes.or(quota.cpus).or(quota.memory_mib).is_some()
}

/// Whether `sandbox` fits beside the team's others. `but` is its id if it has a row already.
async fn check_running(tx: &mut Tx, quota: &Quota, sandbox: &Sandbox, but: &str) -> Result<()> {
    let others = running(tx, &sandbox.team, but).await?;
    fits(quota, &sandbox.team, sandbox.machine, others)
}

fn fits(quota: &Quota, team: &Team, machine: Machine, others: (i64, i64, i64)) -> Result<()> {
    let (count, cpus, memory_mib) = others;
    let over = [
        ("sandboxes", quota.sandboxes, count, 1),
        ("vCPUs", quota.cpus, cpus, machine.cpus),
        ("MiB of memory", quota.memory_mib, memory_mib, machine.memory_mib),
    ]
    .into_iter()
    .filter_map(|(what, most, used, more)| {
        let most = most.filter(|&most| used + i64::from(more) > most.into())?;
        Some(OverQuota { team: team.clone(), what, most, may_pass: more <= most })
    });
    over.min_by_key(|over| over.may_pass).map_or(Ok(()), |over| Err(over.into()))
}

async fn lock(tx: &mut Tx, team: &Team) -> Result<()> {
    tx.lock(&format!("quota {team}")).await
}

/// What each team uses, checked against what it may have.
#[derive(Clone, Debug)]
pub struct Quotas {
    pub(crate) db: Database,
    pub(crate) teams: Teams,
}

impl Quotas {
    /// Whether a sandbox of this size would fit if the team had no other.
    pub fn check_size(&self, team: &Team, machine: Machine) -> Result<()> {
        fits(&self.teams.roster().quota(team), team, machine, (0, 0, 0))
    }

    pub(crate) fn limits_sandboxes(&self, team: &Team) -> bool {
        let quota = self.teams.roster().quota(team);
        limits_running(&quota) || quota.total_sandboxes.or(quota.stored_mib).is_some()
    }

    /// Refuses a sandbox that the team's quota has no room for. Call it before the insert.
    pub(crate) async fn admit_sandbox(&self, tx: &mut Tx, sandbox: &Sandbox) -> Result<()> {
        let quota = self.teams.roster().quota(&sandbox.team);
        if limits_running(&quota) {
            lock(tx, &sandbox.team).await?;
            check_running(tx, &quota, sandbox, "").await?;
        }
        self.admit(tx, &sandbox.team, Stock::Sandboxes).await
    }

    /// Refuses one more of `stock` if the team's quota has no room. Call it before the insert.
    pub(crate) async fn admit(&self, tx: &mut Tx, team: &Team, stock: Stock) -> Result<()> {
        if !matches!(stock, Stock::Secrets) {
            self.check_stored(&mut *tx, team).await?;
        }
        let (what, Some(most)) = stock.limit(&self.teams.roster().quota(team)) else {
            return Ok(());
        };
        lock(tx, team).await?;
        if stock.count(tx, team).await? < most.into() {
            return Ok(());
        }
        let may_pass = matches!(stock, Stock::Sandboxes) && most > 0;
        Err(OverQuota { team: team.clone(), what, most, may_pass }.into())
    }

    /// Refuses if the team's quota has no room for one more template. It reserves nothing.
    pub async fn check_room_for_template(&self, team: &Team) -> Result<()> {
        self.check_stored(self.db.reader(), team).await?;
        let (what, Some(most)) = Stock::Templates.limit(&self.teams.roster().quota(team)) else {
            return Ok(());
        };
        if Stock::Templates.count(self.db.reader(), team).await? >= most.into() {
            return Err(OverQuota::for_good(team, what, most).into());
        }
        Ok(())
    }

    /// How many templates the team has, if it has a quota of them. `tx` must be a serial one.
    pub(crate) async fn templates_counted(&self, tx: &mut Tx, team: &Team) -> Result<Option<i64>> {
        match self.teams.roster().quota(team).templates {
            Some(_) => Stock::Templates.count(tx, team).await.map(Some),
            None => Ok(None),
        }
    }

    /// Refuses a change that has raised the number of templates above both `before` and the quota.
    pub(crate) async fn check_templates(
        &self,
        tx: &mut Tx,
        team: &Team,
        before: Option<i64>,
    ) -> Result<()> {
        self.check_stored(&mut *tx, team).await?;
        let (what, most) = Stock::Templates.limit(&self.teams.roster().quota(team));
        let Some((most, before)) = most.zip(before) else { return Ok(()) };
        if Stock::Templates.count(tx, team).await? > before.max(most.into()) {
            return Err(OverQuota::for_good(team, what, most).into());
        }
        Ok(())
    }

    /// Takes a place for a paused sandbox that is about to resume, in the size that `sandbox` has.
    /// If this gives true and the resume fails, [`Self::unreserve`] must follow.
    pub async fn reserve(&self, sandbox: &Sandbox) -> Result<bool> {
        let quota = self.teams.roster().quota(&sandbox.team);
        if !limits_running(&quota) || sandbox.is_asleep() {
            return Ok(false);
        }
        let mut tx = self.db.begin().await?;
        lock(&mut tx, &sandbox.team).await?;
        let reserve = sql("UPDATE sandboxes SET counts_until = $2, cpus = $3, memory_mib = $4
             WHERE id = $1 AND (counts_until < $5 OR cpus <> $3 OR memory_mib <> $4)");
        let reserve = reserve.bind(&sandbox.id).bind(now().timestamp_micros() + RESERVED_MICROS);
        let reserve = reserve.bind(sandbox.machine.cpus).bind(sandbox.machine.memory_mib);
        if reserve.bind(FOR_GOOD).run(&mut tx).await? == 0 {
            return Ok(false);
        }
        check_running(&mut tx, &quota, sandbox, sandbox.id.as_str()).await?;
        tx.commit().await?;
        Ok(true)
    }

    pub async fn unreserve(&self, id: &SandboxId) -> Result<()> {
        let release =
            sql("UPDATE sandboxes SET counts_until = 0 WHERE id = $1 AND counts_until < $2");
        release.bind(id).bind(FOR_GOOD).execute(self.db.writer()).await
    }

    pub async fn usage(&self, team: &Team) -> Result<TeamUsage> {
        let (sandboxes, cpus, memory_mib) = running(self.db.reader(), team, "").await?;
        Ok(TeamUsage {
            sandboxes,
            cpus,
            memory_mib,
            total_sandboxes: Stock::Sandboxes.count(self.db.reader(), team).await?,
            templates: Stock::Templates.count(self.db.reader(), team).await?,
            volumes: Stock::Volumes.count(self.db.reader(), team).await?,
            secrets: Stock::Secrets.count(self.db.reader(), team).await?,
            stored_mib: match self.teams.roster().quota(team).stored_mib {
                Some(_) => Some(self.stored_bytes(team).await? / MIB),
                None => None,
            },
        })
    }
}
