//! Runs, and their leases.

use aenv_types::runs::{RUN_KEY, RunSummary};
use aenv_types::{Team, random_hex};

use crate::database::{Database, Result, indexable, parse, sql};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RunLease {
    pub team: Team,
    pub run: String,
    pub seconds: u64,
    renewal: String,
}

/// The lease of each run that has one.
#[derive(Clone, Debug)]
pub struct Runs {
    pub(crate) db: Database,
}

impl Runs {
    /// The team's runs that have a sandbox or a lease, by name.
    pub async fn list(&self, team: &Team) -> Result<Vec<RunSummary>> {
        let query = sql("SELECT run, COUNT(CASE WHEN state IN ('running', 'asleep') THEN 1 END),
                COUNT(CASE WHEN state = 'paused' THEN 1 END), MAX(seconds)
            FROM (SELECT value AS run, state, CAST(NULL AS BIGINT) AS seconds
                FROM sandbox_metadata JOIN sandboxes ON id = sandbox WHERE key = $2 AND team = $1
                UNION ALL SELECT run, '', seconds FROM run_leases WHERE team = $1) AS members
            GROUP BY run ORDER BY run");
        let rows: Vec<(String, i64, i64, Option<i64>)> =
            query.bind(team).bind(RUN_KEY).rows(self.db.reader()).await?;
        // A value that is stored as its hash is not a valid name of a run.
        let named = rows.into_iter().filter(|(name, ..)| indexable(name) == *name);
        Ok(named
            .map(|(name, running, paused, lease_seconds)| RunSummary {
                name,
                running,
                paused,
                lease_seconds,
            })
            .collect())
    }

    pub async fn renew(&self, team: &Team, run: &str, seconds: u32) -> Result<()> {
        let renew =
            sql("INSERT INTO run_leases (team, run, seconds, renewal) VALUES ($1, $2, $3, $4)
             ON CONFLICT (team, run) DO UPDATE SET seconds = $3, renewal = $4");
        let renew = renew.bind(team).bind(run).bind(seconds).bind(random_hex::<8>());
        renew.execute(self.db.writer()).await
    }

    pub async fn lease_seconds(&self, team: &Team, run: &str) -> Result<Option<i64>> {
        let query = sql("SELECT seconds FROM run_leases WHERE team = $1 AND run = $2");
        query.bind(team).bind(run).value(self.db.reader()).await
    }

    pub async fn release(&self, team: &Team, run: &str) -> Result<()> {
        let delete = sql("DELETE FROM run_leases WHERE team = $1 AND run = $2");
        delete.bind(team).bind(run).execute(self.db.writer()).await
    }

    /// Deletes a lease, unless it has been renewed since it was read.
    pub async fn forget(&self, lease: &RunLease) -> Result<()> {
        let delete = sql("DELETE FROM run_leases WHERE team = $1 AND run = $2 AND renewal = $3");
        let delete = delete.bind(&lease.team).bind(&lease.run).bind(&lease.renewal);
        delete.execute(self.db.writer()).await
    }

    pub async fn leases(&self) -> Result<Vec<RunLease>> {
        let query = sql("SELECT team, run, seconds, renewal FROM run_leases");
        let rows: Vec<(String, String, i64, String)> = query.rows(self.db.reader()).await?;
        let lease = |(team, run, seconds, renewal): (String, String, i64, String)| {
            Ok(RunLease { team: parse(&team)?, run, seconds: seconds.cast_unsigned(), renewal })
        };
        rows.into_iter().map(lease).collect()
    }
}
