//! Sandboxes as they were at their end, for the teams that keep them.

use aenv_types::history::LastState;
use aenv_types::{MIB, SandboxId, Team, now};

use crate::database::{Database, Result, Tx, encode, parse, set_aside, sql};
use crate::holds::{Garbage, Holder, hold, release_and_commit};
use crate::teams::Teams;

/// Records a last state. Its sandbox must still be holding the snapshot.
pub(crate) async fn record(tx: &mut Tx, last: &LastState) -> Result<()> {
    let insert = sql("INSERT INTO last_states (sandbox, team, ended_at, until, bytes, record)
         VALUES ($1, $2, $3, $4, $5, $6)");
    let insert = insert.bind(&last.sandbox).bind(&last.team).bind(now()).bind(last.until);
    insert.bind(last.bytes.cast_signed()).bind(encode(last)).run(&mut *tx).await?;
    hold(tx, &Holder::last_state(last.sandbox.as_str()), &[last.snapshot.as_str()]).await
}

/// The snapshots that were taken of sandboxes as they ended.
#[derive(Clone, Debug)]
pub struct LastStates {
    pub(crate) db: Database,
    pub(crate) teams: Teams,
}

impl LastStates {
    pub async fn get(&self, team: &Team, id: &SandboxId) -> Result<Option<LastState>> {
        let query =
            sql("SELECT record FROM last_states WHERE sandbox = $1 AND team = $2 AND until > $3");
        query.bind(id).bind(team).bind(now()).record(id.as_str(), self.db.reader()).await
    }

    /// Removes those of the team that are too old, or that newer ones leave no room for.
    pub async fn trim(&self, team: &Team) -> Result<Garbage> {
        let limits = self.teams.roster().settings(team).and_then(|settings| settings.last_states);
        let most = limits.map_or(-1, |limits| (u64::from(limits.mib) * MIB).cast_signed());
        let doomed = sql("SELECT sandbox FROM (SELECT sandbox, until,
                 SUM(bytes) OVER (ORDER BY ended_at DESC, sandbox) AS total
                 FROM last_states WHERE team = $1) AS kept
             WHERE total > $2 OR until <= $3");
        let doomed = doomed.bind(team).bind(most).bind(now());
        let doomed: Vec<String> = doomed.values(self.db.reader()).await?;
        if doomed.is_empty() {
            return Ok(Garbage::default());
        }
        let mut tx = self.db.begin_serial().await?;
        let delete = sql("DELETE FROM last_states WHERE sandbox = ANY($1)");
        delete.bind_list(&doomed).run(&mut tx).await?;
        release_and_commit(tx, doomed.iter().map(|id| Holder::last_state(id)).collect()).await
    }

    pub async fn teams(&self) -> Result<Vec<Team>> {
        let teams = sql("SELECT DISTINCT team FROM last_states").values::<String>(self.db.reader());
        Ok(teams.await?.iter().filter_map(|team| set_aside(parse(team))).collect())
    }
}
