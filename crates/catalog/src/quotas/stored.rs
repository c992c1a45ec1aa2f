//! What a team stores. Nodes measure it in the background, and quotas go by the last measurement.

use std::collections::HashSet;

use aenv_types::{BlobId, MIB, Team};

use super::Quotas;
use crate::database::{On, Result, parse, sql};
use crate::error::OverQuota;

/// The blobs under the holders that `$holders` selects.
macro_rules! blobs_under {
    ($holders:literal) => {
        concat!(
            "WITH RECURSIVE held (item) AS (SELECT item FROM holds WHERE holder IN (",
            $holders,
            ") UNION SELECT h.item FROM held JOIN holds h ON h.holder = 'snapshot:' || held.item)
            SELECT item FROM held WHERE item LIKE '%-%'"
        )
    };
}

const OWN: &str = blobs_under!(
    "SELECT 'sandbox:' || id FROM sandboxes WHERE team = $1
    UNION ALL SELECT 'checkpoint:' || id FROM checkpoints WHERE team = $1
    UNION ALL SELECT 'last-state:' || sandbox FROM last_states WHERE team = $1
    UNION ALL SELECT 'build:' || b.id FROM builds b JOIN templates t ON t.id = b.template WHERE t.team = $1"
);
const SHARED_BY_OTHERS: &str = blobs_under!(
    "SELECT 'build:' || b.id FROM builds b JOIN templates t ON t.id = b.template
    WHERE t.shared AND t.team <> $1"
);

async fn measured(on: impl Into<On<'_>>, team: &Team) -> Result<u64> {
    let query = sql("SELECT bytes FROM stored_bytes WHERE team = $1").bind(team);
    Ok(query.value::<i64>(on).await?.unwrap_or(0).cast_unsigned())
}

impl Quotas {
    /// The blobs that count against a team: all that it needs, less other teams' shared templates.
    pub async fn blobs_of_team(&self, team: &Team) -> Result<Vec<BlobId>> {
        let list = |query| sql(query).bind(team).values::<String>(self.db.reader());
        let own = list(OWN).await?;
        let free: HashSet<_> = list(SHARED_BY_OTHERS).await?.into_iter().collect();
        own.iter().filter(|blob| !free.contains(*blob)).map(|blob| parse(blob)).collect()
    }

    pub async fn stored_bytes(&self, team: &Team) -> Result<u64> {
        measured(self.db.reader(), team).await
    }

    pub async fn set_stored_bytes(&self, team: &Team, bytes: u64) -> Result<()> {
        let set = sql("INSERT INTO stored_bytes (team, bytes) VALUES ($1, $2)
             ON CONFLICT (team) DO UPDATE SET bytes = excluded.bytes");
        set.bind(team).bind(bytes.cast_signed()).execute(self.db.writer()).await
    }

    /// Refuses if the team has used up its quota of stored bytes.
    pub(crate) async fn check_stored(&self, on: impl Into<On<'_>>, team: &Team) -> Result<()> {
        let Some(most) = self.teams.roster().quota(team).stored_mib else { return Ok(()) };
        if measured(on, team).await? >= u64::from(most) * MIB {
            return Err(OverQuota::for_good(team, "MiB stored", most).into());
        }
        Ok(())
    }
}
