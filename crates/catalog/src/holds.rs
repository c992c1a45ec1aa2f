//! Who needs which snapshots and blobs, and what is left when they let go.
//!
//! ```text
//! sandbox ─┐              ┌─▶ blob ─▶ blob (a merged run that ends with it)
//! build ───┼─▶ snapshot ──┼─▶ snapshot (a variant of it)
//! work ────┘              └─▶ snapshot (the one before, until this one is as safe)
//! ```

use std::collections::HashSet;

use aenv_types::{BlobId, BuildId, SandboxId, SnapshotId, random_hex};
use sqlx::QueryBuilder;

use crate::Catalog;
use crate::database::{Result, Tx, encode};

const WORK: &str = "work:";
/// Well under the number of parameters that a statement may have.
const ROWS_PER_INSERT: usize = 1000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holder(pub(crate) String);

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

    pub(crate) fn unstored(id: &str) -> Self {
        Self(format!("unstored:{id}"))
    }

    pub(crate) fn blob(id: &str) -> Self {
        Self(format!("blob:{id}"))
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

    /// Holds all of `blobs`, or none if one of them has lost its last holder.
    pub async fn hold_living(&self, holder: &Holder, blobs: &[BlobId]) -> Result<bool> {
        let mut tx = self.begin().await?;
        let blobs: Vec<_> = blobs.iter().map(BlobId::as_str).collect();
        let orphan = sqlx::query(
            "SELECT 1 FROM json_each($1) WHERE NOT EXISTS (SELECT 1 FROM holds WHERE item = value)",
        );
        if orphan.bind(encode(&blobs)).fetch_optional(&mut *tx).await?.is_some() {
            return Ok(false);
        }
        hold(&mut tx, holder, &blobs).await?;
        tx.commit().await?;
        Ok(true)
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

pub(crate) async fn is_held(on: impl sqlx::SqliteExecutor<'_>, item: &str) -> Result<bool> {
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
    while !holders.is_empty() {
        let names: Vec<_> = holders.drain(..).map(|Holder(name)| name).collect();
        let delete = sqlx::query_scalar(
            "DELETE FROM holds WHERE holder IN (SELECT value FROM json_each($1)) RETURNING item",
        );
        let freed: Vec<String> = delete.bind(encode(&names)).fetch_all(&mut **tx).await?;
        if freed.is_empty() {
            break;
        }
        let orphans = sqlx::query_scalar(
            "SELECT DISTINCT value FROM json_each($1)
             WHERE NOT EXISTS (SELECT 1 FROM holds WHERE item = value)",
        );
        let orphans: Vec<String> = orphans.bind(encode(&freed)).fetch_all(&mut **tx).await?;
        if orphans.is_empty() {
            break;
        }
        for delete in [
            "DELETE FROM results WHERE item IN (SELECT value FROM json_each($1))",
            "DELETE FROM snapshots WHERE id IN (SELECT value FROM json_each($1))",
            "DELETE FROM tiers WHERE blob IN (SELECT value FROM json_each($1))",
        ] {
            sqlx::query(delete).bind(encode(&orphans)).execute(&mut **tx).await?;
        }
        for item in orphans {
            if let Ok(blob) = item.parse() {
                garbage.push(blob);
                holders.push(Holder::blob(&item));
            } else {
                holders.extend(
                    [Holder::snapshot, Holder::unsynced, Holder::unstored].map(|of| of(&item)),
                );
            }
        }
    }
    Ok(Garbage(garbage))
}
