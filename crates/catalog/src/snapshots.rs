//! Snapshots, and how safe each one is.

use std::collections::BTreeMap;

use aenv_types::{BlobId, Manifest, SandboxId, SnapshotId};

use crate::database::{Result, Tx, damaged, decode, encode, parse};
use crate::holds::{hold, release};
use crate::{Catalog, Garbage, Holder, Level, merges};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snapshot {
    pub manifest: Manifest,
    pub level: Level,
}

impl Catalog {
    /// Records a snapshot that is no sandbox's capture, made during the host's boot `boot`.
    pub async fn add_snapshot(
        &self,
        manifest: &Manifest,
        boot: &str,
        holder: &Holder,
    ) -> Result<()> {
        let mut tx = self.begin().await?;
        add(&mut tx, manifest, boot).await?;
        hold(&mut tx, holder, &[manifest.id.as_str()]).await?;
        // The disk of a paused sandbox, taken alone, is still that sandbox's own chain.
        if manifest.parent.is_none() || manifest.memory.is_some() {
            merges::pin(&mut tx, manifest).await?;
        }
        Ok(tx.commit().await?)
    }

    pub async fn snapshot(&self, id: &SnapshotId) -> Result<Option<Snapshot>> {
        let query = sqlx::query_as("SELECT record, level FROM snapshots WHERE id = $1");
        let row: Option<(String, String)> =
            query.bind(id.as_str()).fetch_optional(&self.readers).await?;
        row.map(|(record, level)| read(id.as_str(), &record, &level)).transpose()
    }

    pub async fn level(&self, id: &SnapshotId) -> Result<Option<Level>> {
        let query = sqlx::query_scalar("SELECT level FROM snapshots WHERE id = $1");
        let level: Option<String> = query.bind(id.as_str()).fetch_optional(&self.readers).await?;
        level.map(|level| read_level(id.as_str(), &level)).transpose()
    }

    /// The level of each sandbox's latest capture. One that does not exist is left out.
    pub async fn sandbox_levels(&self, ids: &[SandboxId]) -> Result<BTreeMap<SandboxId, Level>> {
        let query = sqlx::query_as(
            "SELECT x.id, s.level FROM sandboxes x JOIN snapshots s
             ON s.id = CASE WHEN json_valid(x.record) THEN x.record ->> 'snapshot' END
             WHERE x.id IN (SELECT value FROM json_each($1))",
        );
        let rows: Vec<(String, String)> = query.bind(encode(&ids)).fetch_all(&self.readers).await?;
        rows.iter().map(|(id, level)| Ok((parse(id)?, read_level(id, level)?))).collect()
    }

    /// Records that the snapshot's blobs are on the disk. That frees the generations before it,
    /// but for the latest that is stored, which is kept until this one is stored too.
    pub async fn mark_synced(&self, id: &SnapshotId) -> Result<Garbage> {
        let mut tx = self.begin().await?;
        let update = "UPDATE snapshots SET level = 'synced' WHERE id = $1 AND level = 'written'";
        if sqlx::query(update).bind(id.as_str()).execute(&mut *tx).await?.rows_affected() == 0 {
            return Ok(Garbage::default());
        }
        let keep_stored = sqlx::query(
            "WITH RECURSIVE earlier (id, level) AS (
                 SELECT $1, 'synced' UNION
                 SELECT s.id, s.level FROM earlier e
                 CROSS JOIN holds h ON h.holder IN ('unsynced:' || e.id, 'unstored:' || e.id)
                 CROSS JOIN snapshots s ON s.id = h.item WHERE e.level <> 'stored')
             INSERT INTO holds (holder, item)
             SELECT 'unstored:' || $1, id FROM earlier WHERE level = 'stored'
             ON CONFLICT DO NOTHING",
        );
        keep_stored.bind(id.as_str()).execute(&mut *tx).await?;
        let garbage = release(&mut tx, vec![Holder::unsynced(id.as_str())]).await?;
        tx.commit().await?;
        Ok(garbage)
    }

    /// Marks as torn what an earlier boot left unsynced, and returns what this boot has yet to sync.
    pub async fn unsynced_snapshots(&self, boot: &str) -> Result<Vec<SnapshotId>> {
        let tear = "UPDATE snapshots SET level = 'torn' WHERE level = 'written' AND boot <> $1";
        sqlx::query(tear).bind(boot).execute(self.writer()).await?;
        let query = sqlx::query_scalar("SELECT id FROM snapshots WHERE level = 'written'");
        let ids: Vec<String> = query.fetch_all(&self.readers).await?;
        ids.iter().map(|id| parse(id)).collect()
    }
}

pub(crate) async fn add(tx: &mut Tx, manifest: &Manifest, boot: &str) -> Result<()> {
    let id = manifest.id.as_str();
    sqlx::query("INSERT INTO snapshots (id, record, level, boot) VALUES ($1, $2, 'written', $3)")
        .bind(id)
        .bind(encode(manifest))
        .bind(boot)
        .execute(&mut **tx)
        .await?;
    let blobs: Vec<_> = manifest.blobs().map(BlobId::as_str).collect();
    hold(tx, &Holder::snapshot(id), &blobs).await
}

pub(crate) fn read(id: &str, record: &str, level: &str) -> Result<Snapshot> {
    let manifest: Manifest = decode(id, record)?;
    if manifest.version > Manifest::VERSION {
        return Err(damaged(id, format!("its format {} is a newer aenv's", manifest.version)));
    }
    Ok(Snapshot { manifest, level: read_level(id, level)? })
}

fn read_level(id: &str, level: &str) -> Result<Level> {
    if level == Level::Torn.name() {
        return Ok(Level::Torn);
    }
    level.parse().map_err(|_| damaged(id, format!("`{level}` is not a level")))
}
