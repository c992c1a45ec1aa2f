//! The files that were sent for builds, as blobs that any node of a cluster can read.

use aenv_types::{BlobId, Time, now};

use crate::database::{Database, Result, indexable, sql};
use crate::holds::{Garbage, Holder, hold, release_and_commit};

/// The build contexts of a cluster.
#[derive(Clone, Debug)]
pub struct Contexts {
    pub(crate) db: Database,
}

impl Contexts {
    /// The caller must be holding `blob`.
    pub async fn add(&self, key: &str, blob: &BlobId) -> Result<()> {
        let mut tx = self.db.begin().await?;
        let insert = sql("INSERT INTO contexts (blob, key, used_at) VALUES ($1, $2, $3)");
        insert.bind(blob).bind(indexable(key)).bind(now()).run(&mut tx).await?;
        hold(&mut tx, &Holder::context(blob.as_str()), &[blob.as_str()]).await?;
        tx.commit().await
    }

    /// Finds the newest context under `key`, and records that it was used now.
    pub async fn touch(&self, key: &str) -> Result<Option<BlobId>> {
        let touch = sql("UPDATE contexts SET used_at = $2 WHERE blob =
             (SELECT blob FROM contexts WHERE key = $1 ORDER BY used_at DESC LIMIT 1) RETURNING blob");
        touch.bind(indexable(key)).bind(now()).id(self.db.writer()).await
    }

    pub async fn forget(&self, unused_since: Time) -> Result<Garbage> {
        let mut tx = self.db.begin_serial().await?;
        let delete = sql("DELETE FROM contexts WHERE used_at < $1 RETURNING blob");
        let blobs: Vec<String> = delete.bind(unused_since).values(&mut tx).await?;
        release_and_commit(tx, blobs.iter().map(|blob| Holder::context(blob)).collect()).await
    }
}
