//! Snapshots, and how safe each one is.

use aenv_types::{BlobId, Manifest, SnapshotId};

use crate::database::{Result, Tx, damaged, decode, encode, parse};
use crate::holds::{hold, release};
use crate::{Catalog, Garbage, Holder};

/// What a snapshot survives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    /// A crash of any aenv process.
    Written,
    /// A loss of power.
    Synced,
    /// Nothing: the host went down before it was synced, so any part of it may be missing.
    Torn,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snapshot {
    pub manifest: Manifest,
    pub level: Level,
}

impl Catalog {
    /// Records a capture made during the host's boot `boot`.
    pub async fn add_snapshot(
        &self,
        manifest: &Manifest,
        boot: &str,
        holder: &Holder,
    ) -> Result<()> {
        let mut tx = self.begin().await?;
        add(&mut tx, manifest, boot).await?;
        hold(&mut tx, holder, &[manifest.id.as_str()]).await?;
        Ok(tx.commit().await?)
    }

    pub async fn snapshot(&self, id: &SnapshotId) -> Result<Option<Snapshot>> {
        let query = sqlx::query_as("SELECT record, level FROM snapshots WHERE id = $1");
        let row: Option<(String, String)> =
            query.bind(id.as_str()).fetch_optional(&self.readers).await?;
        row.map(|(record, level)| read(id.as_str(), &record, &level)).transpose()
    }

    /// Records that the snapshot's blobs are on the disk, which frees the generation before it.
    pub async fn mark_synced(&self, id: &SnapshotId) -> Result<Garbage> {
        let mut tx = self.begin().await?;
        let update = sqlx::query("UPDATE snapshots SET level = 'synced' WHERE id = $1");
        update.bind(id.as_str()).execute(&mut *tx).await?;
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
    let level = match level {
        "written" => Level::Written,
        "synced" => Level::Synced,
        "torn" => Level::Torn,
        other => return Err(damaged(id, format!("`{other}` is not a level"))),
    };
    Ok(Snapshot { manifest, level })
}
