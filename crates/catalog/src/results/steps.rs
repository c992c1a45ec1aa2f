//! What a step of a build gave. Each result holds its inputs, so a template keeps all its steps.

use aenv_types::SnapshotId;
use aenv_types::storage::Level;

use super::{Results, remember};
use crate::database::{Result, indexable, sql};
use crate::holds::{Holder, hold, hold_snapshot};
use crate::snapshots::{self, Snapshot};

impl Results {
    /// The snapshot remembered under `key`, which `holder` then holds.
    pub async fn reuse_step(&self, key: &str, holder: &Holder) -> Result<Option<Snapshot>> {
        let query =
            sql("SELECT s.id, s.record, s.level, s.node FROM results r JOIN snapshots s ON s.id = r.item
             WHERE r.key = $1");
        let row =
            query.bind(indexable(key)).row::<(String, String, String, String)>(self.db.reader());
        let Some((id, record, level, node)) = row.await? else { return Ok(None) };
        let snapshot = snapshots::read(&id, &record, &level, &node)?;
        let whole = snapshot.level != Level::Torn;
        let mut tx = self.db.begin().await?;
        let is_held = whole && hold_snapshot(&mut tx, holder, &snapshot.manifest.id).await?;
        tx.commit().await?;
        Ok(is_held.then_some(snapshot))
    }

    /// `inputs` are the ids of snapshots and blobs. `holder` must be holding them and `result`.
    pub async fn remember_step(
        &self,
        key: &str,
        result: &SnapshotId,
        inputs: &[&str],
        holder: &Holder,
    ) -> Result<()> {
        let mut tx = self.db.begin().await?;
        remember(&mut tx, key, result.as_str(), holder).await?;
        hold(&mut tx, &Holder::snapshot(result.as_str()), inputs).await?;
        tx.commit().await
    }
}
