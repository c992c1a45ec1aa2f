//! What is in the shared store, and what has yet to go there.

use aenv_types::storage::Tally;
use aenv_types::{BlobId, SnapshotId};

use crate::database::{Database, Result, parse, sql};
use crate::holds::{Garbage, Holder, is_held, release_and_commit};

/// Of the items that a snapshot holds, only blobs have a hyphen.
const NOT_UPLOADED: &str = "SELECT item FROM holds WHERE holder = $1 AND item LIKE '%-%'
                            AND NOT EXISTS (SELECT 1 FROM uploads WHERE blob = item)";

/// The record of which blobs are in the shared store.
#[derive(Clone, Debug)]
pub struct Uploads {
    pub(crate) db: Database,
}

impl Uploads {
    /// This node's snapshots that are synced and not stored, oldest first, each with the `after` that skips it.
    pub async fn unstored_snapshots(
        &self,
        after: i64,
        limit: u32,
    ) -> Result<Vec<(i64, SnapshotId)>> {
        let query = sql(
            "SELECT rowid, id FROM snapshots WHERE level = 'synced' AND node = $3 AND rowid > $1
             ORDER BY rowid LIMIT $2",
        );
        let rows: Vec<(i64, String)> =
            query.bind(after).bind(limit).bind(self.db.here()).rows(self.db.reader()).await?;
        rows.iter().map(|(position, id)| Ok((*position, parse(id)?))).collect()
    }

    pub async fn missing_of(&self, snapshot: &SnapshotId) -> Result<Vec<BlobId>> {
        let query = sql(NOT_UPLOADED).bind(Holder::snapshot(snapshot.as_str()).0);
        query.ids(self.db.reader()).await
    }

    /// The blobs that keep any of this node's snapshots from being stored.
    pub async fn pending(&self) -> Result<Vec<BlobId>> {
        let query = sql(
            "SELECT DISTINCT item FROM snapshots s CROSS JOIN holds
             WHERE holder = 'snapshot:' || s.id AND s.node = $1 AND s.level IN ('written', 'synced') AND item LIKE '%-%'
             AND NOT EXISTS (SELECT 1 FROM uploads WHERE blob = item)",
        );
        query.bind(self.db.here()).ids(self.db.reader()).await
    }

    pub async fn has(&self, blob: &BlobId) -> Result<bool> {
        sql("SELECT 1 FROM uploads WHERE blob = $1").bind(blob).exists(self.db.reader()).await
    }

    /// Records an upload. False if the blob has lost its last holder, and must be deleted again.
    pub async fn add(&self, blob: &BlobId, bytes: u64) -> Result<bool> {
        let mut tx = self.db.begin().await?;
        let insert =
            sql("INSERT INTO uploads (blob, bytes) VALUES ($1, $2) ON CONFLICT DO NOTHING");
        insert.bind(blob).bind(bytes.cast_signed()).run(&mut tx).await?;
        let held = is_held(&mut tx, blob.as_str()).await?;
        tx.commit().await?;
        Ok(held)
    }

    /// Marks a snapshot as stored, and frees the one before. `None` if a blob is not uploaded yet.
    pub async fn mark_stored(&self, id: &SnapshotId) -> Result<Option<Garbage>> {
        let mut tx = self.db.begin_serial().await?;
        let missing = sql(NOT_UPLOADED).bind(Holder::snapshot(id.as_str()).0);
        if missing.exists(&mut tx).await? {
            return Ok(None);
        }
        let update = "UPDATE snapshots SET level = 'stored' WHERE id = $1 AND level = 'synced'";
        sql(update).bind(id).run(&mut tx).await?;
        release_and_commit(tx, vec![Holder::unstored(id.as_str())]).await.map(Some)
    }

    /// The size that each of `blobs` had here, for those that are uploaded, in the same order.
    pub async fn sizes(&self, blobs: &[BlobId]) -> Result<Vec<(BlobId, u64)>> {
        let query = "SELECT blob, bytes FROM each($1) JOIN uploads ON blob = value ORDER BY key";
        let rows: Vec<(String, i64)> = sql(query).bind_list(blobs).rows(self.db.reader()).await?;
        rows.iter().map(|(blob, bytes)| Ok((parse(blob)?, bytes.cast_unsigned()))).collect()
    }

    /// Blobs in the shared store that nothing holds.
    pub async fn abandoned(&self) -> Result<Vec<BlobId>> {
        let query = sql(
            "SELECT blob FROM uploads WHERE NOT EXISTS (SELECT 1 FROM holds WHERE item = blob)",
        );
        query.ids(self.db.reader()).await
    }

    /// Records that they have been deleted from the shared store.
    pub async fn forget(&self, blobs: &[BlobId]) -> Result<()> {
        let delete = sql("DELETE FROM uploads WHERE blob = ANY($1)");
        delete.bind_list(blobs).execute(self.db.writer()).await
    }

    /// Forgets that a blob is uploaded. False, with no change, if a snapshot needs it or it is kept.
    pub async fn withdraw(&self, blob: &BlobId) -> Result<bool> {
        let mut tx = self.db.begin_serial().await?;
        let needed = sql(
            "SELECT 1 FROM holds WHERE item = $1 AND (holder LIKE 'snapshot:%' OR holder = 'kept:') LIMIT 1",
        );
        if needed.bind(blob).exists(&mut tx).await? {
            return Ok(false);
        }
        sql("DELETE FROM uploads WHERE blob = $1").bind(blob).run(&mut tx).await?;
        tx.commit().await?;
        Ok(true)
    }

    pub async fn has_any(&self) -> Result<bool> {
        sql("SELECT 1 FROM uploads LIMIT 1").exists(self.db.reader()).await
    }

    pub async fn tally(&self) -> Result<Tally> {
        let query = sql("SELECT COUNT(*), CAST(COALESCE(SUM(bytes), 0) AS BIGINT) FROM uploads");
        let (blobs, bytes): (i64, i64) = query.row(self.db.reader()).await?.unwrap_or_default();
        Ok(Tally { blobs: blobs.cast_unsigned(), bytes: bytes.cast_unsigned() })
    }
}
