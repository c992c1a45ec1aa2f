//! The disturbances of sandboxes. They are kept for as long as a sandbox or its end is.

use aenv_types::disturbance::Disturbance;
use aenv_types::{SandboxId, Time};

use crate::database::{Database, On, Result, Tx, decode, encode, set_aside, sql};

/// How many of a sandbox's newest disturbances are read. Sleeps are the first to be left out.
const MOST_READ: u32 = 1000;

/// Records a disturbance. It replaces a shorter one of the same kind that began at the same time.
pub(crate) async fn add(tx: &mut Tx, sandbox: &SandboxId, new: &Disturbance) -> Result<()> {
    let insert = sql("INSERT INTO disturbances (sandbox, kind, began, ended, record)
         VALUES ($1, $2, $3, $4, $5) ON CONFLICT (sandbox, kind, began)
         DO UPDATE SET ended = excluded.ended, record = excluded.record
         WHERE disturbances.ended < excluded.ended");
    let insert = insert.bind(sandbox).bind(new.kind.name()).bind(new.from).bind(new.until);
    insert.bind(encode(new)).execute(tx).await
}

pub(crate) async fn of(on: impl Into<On<'_>>, sandbox: &SandboxId) -> Result<Vec<Disturbance>> {
    let query = sql("SELECT record FROM disturbances WHERE sandbox = $1
         ORDER BY kind = 'sleep', ended DESC LIMIT $2");
    let records: Vec<String> = query.bind(sandbox).bind(MOST_READ).values(on).await?;
    let read = |record: &String| set_aside(decode::<Disturbance>(sandbox.as_str(), record));
    let mut all = Vec::from_iter(records.iter().filter_map(read));
    all.sort_by_key(|disturbance| disturbance.from);
    Ok(all)
}

/// What the platform did to sandboxes that their programs may have felt.
#[derive(Clone, Debug)]
pub struct Disturbances {
    pub(crate) db: Database,
}

impl Disturbances {
    pub async fn add(&self, all: &[(&SandboxId, Disturbance)]) -> Result<()> {
        let mut tx = self.db.begin().await?;
        for (sandbox, disturbance) in all {
            add(&mut tx, sandbox, disturbance).await?;
        }
        tx.commit().await
    }

    /// Oldest first. The caller must have found the sandbox or its end within the team.
    pub async fn list(&self, sandbox: &SandboxId) -> Result<Vec<Disturbance>> {
        of(self.db.reader(), sandbox).await
    }

    /// Forgets those that ended before `before`, unless their sandbox or its end is still known.
    pub async fn forget(&self, before: Time) -> Result<()> {
        let delete = sql("DELETE FROM disturbances WHERE ended < $1
             AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE id = disturbances.sandbox)
             AND NOT EXISTS (SELECT 1 FROM ends WHERE ends.sandbox = disturbances.sandbox)");
        delete.bind(before).execute(self.db.writer()).await
    }
}
