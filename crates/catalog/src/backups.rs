//! Noticing that the catalog was restored from a backup, and keeping the blobs that it may not know.

use aenv_types::BlobId;

use crate::database::{Database, Result, sql};
use crate::holds::{Garbage, Holder, hold, release_and_commit};

/// What lets a server run safely on a catalog that was restored from a backup.
#[derive(Clone, Debug)]
pub struct Backups {
    pub(crate) db: Database,
}

impl Backups {
    /// Whether any server has started with this catalog.
    pub async fn has_been_used(&self) -> Result<bool> {
        sql("SELECT 1 FROM holds LIMIT 1").exists(self.db.reader()).await
    }

    /// This node's generation, which only ever grows in a catalog that is never restored.
    pub async fn generation(&self) -> Result<i64> {
        let query = sql("SELECT number FROM generations WHERE node = $1").bind(self.db.here());
        Ok(query.value(self.db.reader()).await?.unwrap_or(0))
    }

    /// Begins a generation that is later than both the current one and `other`, and returns it.
    pub async fn next_generation(&self, other: i64) -> Result<i64> {
        let next =
            sql("INSERT INTO generations (node, number) VALUES ($1, $2 + 1) ON CONFLICT (node)
             DO UPDATE SET number = GREATEST(generations.number, $2) + 1 RETURNING number");
        let number = next.bind(self.db.here()).bind(other).value(self.db.writer()).await?;
        Ok(number.ok_or(sqlx::Error::RowNotFound)?)
    }

    /// Holds `blobs` until [`Self::release_kept`].
    pub async fn keep(&self, blobs: &[BlobId]) -> Result<()> {
        for blobs in blobs.chunks(10_000) {
            let mut tx = self.db.begin_serial().await?;
            hold(&mut tx, &Holder::kept(), blobs).await?;
            tx.commit().await?;
        }
        Ok(())
    }

    /// Keeps every blob that this catalog knows, as a newer catalog may need any of them.
    pub async fn keep_all_known(&self) -> Result<()> {
        let mut tx = self.db.begin_serial().await?;
        let keep = sql("INSERT INTO holds (holder, item) SELECT $1, item
             FROM (SELECT item FROM holds UNION SELECT blob FROM uploads) AS known
             WHERE item LIKE '%-%' ON CONFLICT DO NOTHING");
        keep.bind(Holder::kept().0).run(&mut tx).await?;
        tx.commit().await
    }

    /// How many blobs are held only because they are kept.
    pub async fn count_kept(&self) -> Result<u64> {
        let count = sql("SELECT COUNT(*) FROM holds k WHERE holder = $1
             AND NOT EXISTS (SELECT 1 FROM holds h WHERE h.item = k.item AND h.holder <> $1)");
        let count = count.bind(Holder::kept().0).value::<i64>(self.db.reader()).await?;
        Ok(count.unwrap_or(0).cast_unsigned())
    }

    pub async fn release_kept(&self) -> Result<Garbage> {
        release_and_commit(self.db.begin_serial().await?, vec![Holder::kept()]).await
    }
}
