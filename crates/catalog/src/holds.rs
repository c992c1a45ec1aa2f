//! Who needs which snapshots and blobs, and what is left when they let go.
//!
//! ```text
//! sandbox ─┐              ┌─▶ blob
//! build ───┼─▶ snapshot ──┼─▶ snapshot (a variant of it)
//! work ────┘              └─▶ snapshot (the one before, until it is synced)
//! ```

use std::collections::HashSet;

use aenv_types::{BlobId, BuildId, SandboxId, SnapshotId, random_hex};
use sqlx::QueryBuilder;

use crate::Catalog;
use crate::database::{Result, Tx};

const WORK: &str = "work:";
/// Well under the number of parameters that a statement may have.
const ROWS_PER_INSERT: usize = 1000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holder(String);

impl Holder {
    /// An operation under way. A server that starts releases those of the one before.
    pub fn work() -> Self {
        Self(format!("{WORK}{}", random_hex::<12>()))
    }

    pub(crate) fn sandbox(id: &SandboxId) -> Self {
        Self(format!("sandbox:{id}"))
    }

    pub(crate) fn build(id: &BuildId) -> Self {
        Self(format!("build:{id}"))
    }

    pub(crate) fn snapshot(id: &str) -> Self {
        Self(format!("snapshot:{id}"))
    }

    pub(crate) fn unsynced(id: &str) -> Self {
        Self(format!("unsynced:{id}"))
    }
}

/// Blobs that nothing holds any more, for the caller to delete from the store.
#[must_use]
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Garbage(pub Vec<BlobId>);

impl Catalog {
    pub async fn hold_blob(&self, holder: &Holder, blob: &BlobId) -> Result<()> {
        let mut tx = self.begin().await?;
        hold(&mut tx, holder, &[blob.as_str()]).await?;
        Ok(tx.commit().await?)
    }

    /// False if the snapshot has gone.
    pub async fn hold_snapshot(&self, holder: &Holder, snapshot: &SnapshotId) -> Result<bool> {
        let mut tx = self.begin().await?;
        let held = hold_snapshot(&mut tx, holder, snapshot).await?;
        tx.commit().await?;
        Ok(held)
    }

    pub async fn release(&self, holder: &Holder) -> Result<Garbage> {
        let mut tx = self.begin().await?;
        let garbage = release(&mut tx, vec![holder.clone()]).await?;
        tx.commit().await?;
        Ok(garbage)
    }

    /// Releases the operations of a server that is no longer running.
    pub async fn release_all_work(&self) -> Result<Garbage> {
        let mut tx = self.begin().await?;
        let holders = sqlx::query_scalar("SELECT DISTINCT holder FROM holds WHERE holder LIKE $1");
        let holders = holders.bind(format!("{WORK}%")).fetch_all(&mut *tx).await?;
        let garbage = release(&mut tx, holders.into_iter().map(Holder).collect()).await?;
        tx.commit().await?;
        Ok(garbage)
    }

    /// Those of `blobs` that nothing holds.
    pub async fn unheld(&self, blobs: impl IntoIterator<Item = BlobId>) -> Result<Garbage> {
        let mut garbage = Vec::new();
        for blob in blobs.into_iter().collect::<HashSet<_>>() {
            if !is_held(&self.readers, blob.as_str()).await? {
                garbage.push(blob);
            }
        }
        Ok(Garbage(garbage))
    }
}

async fn is_held(on: impl sqlx::SqliteExecutor<'_>, item: &str) -> Result<bool> {
    let query = sqlx::query("SELECT 1 FROM holds WHERE item = $1 LIMIT 1").bind(item);
    Ok(query.fetch_optional(on).await?.is_some())
}

pub(crate) async fn hold(tx: &mut Tx, holder: &Holder, items: &[&str]) -> Result<()> {
    for items in items.chunks(ROWS_PER_INSERT) {
        let mut insert = QueryBuilder::new("INSERT INTO holds (holder, item) ");
        insert.push_values(items, |mut row, item| {
            row.push_bind(&holder.0).push_bind(*item);
        });
        insert.push(" ON CONFLICT DO NOTHING").build().execute(&mut **tx).await?;
    }
    Ok(())
}

pub(crate) async fn hold_snapshot(tx: &mut Tx, holder: &Holder, id: &SnapshotId) -> Result<bool> {
    let insert = sqlx::query(
        "INSERT INTO holds (holder, item) SELECT $1, id FROM snapshots WHERE id = $2
         ON CONFLICT (holder, item) DO UPDATE SET item = excluded.item",
    );
    Ok(insert.bind(&holder.0).bind(id.as_str()).execute(&mut **tx).await?.rows_affected() == 1)
}

/// Gives everything that `from` holds to `to`.
pub(crate) async fn hand_over(tx: &mut Tx, from: &Holder, to: &Holder) -> Result<()> {
    let update = sqlx::query("UPDATE holds SET holder = $1 WHERE holder = $2");
    update.bind(&to.0).bind(&from.0).execute(&mut **tx).await?;
    Ok(())
}

pub(crate) async fn release(tx: &mut Tx, mut holders: Vec<Holder>) -> Result<Garbage> {
    let mut garbage = Vec::new();
    while let Some(Holder(holder)) = holders.pop() {
        let orphans: Vec<String> = sqlx::query_scalar(
            "SELECT item FROM holds AS mine WHERE holder = $1 AND NOT EXISTS
             (SELECT 1 FROM holds WHERE item = mine.item AND holder <> $1)",
        )
        .bind(&holder)
        .fetch_all(&mut **tx)
        .await?;
        sqlx::query("DELETE FROM holds WHERE holder = $1").bind(&holder).execute(&mut **tx).await?;
        for item in orphans {
            sqlx::query("DELETE FROM results WHERE item = $1")
                .bind(&item)
                .execute(&mut **tx)
                .await?;
            if let Ok(blob) = item.parse() {
                garbage.push(blob);
                continue;
            }
            sqlx::query("DELETE FROM snapshots WHERE id = $1")
                .bind(&item)
                .execute(&mut **tx)
                .await?;
            holders.extend([Holder::snapshot(&item), Holder::unsynced(&item)]);
        }
    }
    Ok(Garbage(garbage))
}
