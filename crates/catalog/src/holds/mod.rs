//! Who needs which snapshots and blobs, and what is left when they let go.
//!
//! ```text
//! sandbox ────┐              ┌─▶ blob ─▶ blob (a merge of layers that end with it)
//! checkpoint ─┼─▶ snapshot ──┼─▶ snapshot (a variant of it)
//! last state ─┤              │
//! build ──────┤              └─▶ snapshot (the one before, until this one is as safe)
//! work ───────┘
//! ```
//!
//! On PostgreSQL only serial transactions collect. Any transaction may hold a snapshot, which it
//! locks against them, or what its caller is holding already.

mod holdings;
mod needs;

use std::fmt::Display;

use aenv_types::{BlobId, BuildId, SandboxId, SnapshotId, random_hex};

use crate::database::{Database, On, Result, Tx, sql};

pub use self::holdings::HeldBlobs;

const WORK: &str = "work:";
const ORPHANS: &str =
    "SELECT DISTINCT value FROM each($1) WHERE NOT EXISTS (SELECT 1 FROM holds WHERE item = value)";

/// The name under which a sandbox, a build or an operation holds snapshots and blobs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holder(pub(crate) String);

impl Holder {
    /// A new holder for an operation under way. A new instance releases those of the one before.
    pub fn work() -> Self {
        Self(format!("{WORK}{}", random_hex::<12>()))
    }

    pub(crate) fn sandbox(id: &SandboxId) -> Self {
        Self(format!("sandbox:{id}"))
    }

    pub(crate) fn checkpoint(id: &str) -> Self {
        Self(format!("checkpoint:{id}"))
    }

    pub(crate) fn last_state(sandbox: &str) -> Self {
        Self(format!("last-state:{sandbox}"))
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

    pub(crate) fn context(blob: &str) -> Self {
        Self(format!("context:{blob}"))
    }

    /// The holder of what the cluster has agreed on, which is never released.
    pub(crate) fn cluster() -> Self {
        Self("cluster:".to_owned())
    }

    /// The holder of the blobs that a newer catalog may need, until an operator gives them up.
    pub(crate) fn kept() -> Self {
        Self("kept:".to_owned())
    }

    /// The value of the column `node`, which only an operation's holds have.
    fn place(&self, tx: &Tx) -> Option<String> {
        self.0.starts_with(WORK).then(|| tx.here().to_owned())
    }
}

/// Blobs that nothing holds any more, for the caller to delete from the store.
#[must_use]
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Garbage(pub Vec<BlobId>);

/// The references that keep snapshots and blobs from being deleted.
#[derive(Clone, Debug)]
pub struct Holds {
    pub(crate) db: Database,
}

impl Holds {
    pub async fn hold_blob(&self, holder: &Holder, blob: &BlobId) -> Result<()> {
        let mut tx = self.db.begin().await?;
        hold(&mut tx, holder, &[blob.as_str()]).await?;
        tx.commit().await
    }

    /// Keeps blobs that something holds already until the sandbox's next capture or its end.
    pub async fn hold_for_sandbox(&self, id: &SandboxId, blobs: &[BlobId]) -> Result<()> {
        let mut tx = self.db.begin_serial().await?;
        hold(&mut tx, &Holder::sandbox(id), blobs).await?;
        tx.commit().await
    }

    /// Holds all of `blobs`, or none if one of them has lost its last holder.
    pub async fn hold_living(&self, holder: &Holder, blobs: &[BlobId]) -> Result<bool> {
        let mut tx = self.db.begin_serial().await?;
        if sql(ORPHANS).bind_list(blobs).exists(&mut tx).await? {
            return Ok(false);
        }
        hold(&mut tx, holder, blobs).await?;
        tx.commit().await?;
        Ok(true)
    }

    /// False if the snapshot has gone.
    pub async fn hold_snapshot(&self, holder: &Holder, snapshot: &SnapshotId) -> Result<bool> {
        let mut tx = self.db.begin().await?;
        let held = hold_snapshot(&mut tx, holder, snapshot).await?;
        tx.commit().await?;
        Ok(held)
    }

    pub async fn release(&self, holder: &Holder) -> Result<Garbage> {
        release_and_commit(self.db.begin().await?, vec![holder.clone()]).await
    }

    /// Releases the operations of this node, whose server is no longer running.
    pub async fn release_all_work(&self) -> Result<Garbage> {
        let mut tx = self.db.begin_serial().await?;
        let holders = sql("SELECT DISTINCT holder FROM holds WHERE node = $1").bind(self.db.here());
        let holders = holders.values(&mut tx).await?;
        release_and_commit(tx, holders.into_iter().map(Holder).collect()).await
    }

    /// Those of `blobs` that nothing holds.
    pub async fn unheld(&self, blobs: impl IntoIterator<Item = BlobId>) -> Result<Garbage> {
        let (blobs, mut garbage) = (Vec::from_iter(blobs), Vec::new());
        for blobs in blobs.chunks(1000) {
            garbage.extend(sql(ORPHANS).bind_list(blobs).ids::<BlobId>(self.db.reader()).await?);
        }
        Ok(Garbage(garbage))
    }
}

pub(crate) async fn is_held(on: impl Into<On<'_>>, item: &str) -> Result<bool> {
    sql("SELECT 1 FROM holds WHERE item = $1 LIMIT 1").bind(item).exists(on).await
}

pub(crate) async fn hold(tx: &mut Tx, holder: &Holder, items: &[impl Display]) -> Result<()> {
    let insert =
        sql("INSERT INTO holds (holder, item, node) SELECT $1, value, $3 FROM each($2) WHERE TRUE
         ON CONFLICT DO NOTHING");
    insert.bind(&holder.0).bind_list(items).bind(holder.place(tx)).execute(tx).await
}

pub(crate) async fn hold_snapshot(tx: &mut Tx, holder: &Holder, id: &SnapshotId) -> Result<bool> {
    let insert = sql(
        "INSERT INTO holds (holder, item, node) SELECT $1, id, $3 FROM snapshots WHERE id = $2 FOR KEY SHARE
         ON CONFLICT (holder, item) DO UPDATE SET node = excluded.node",
    );
    Ok(insert.bind(&holder.0).bind(id).bind(holder.place(tx)).run(tx).await? == 1)
}

/// Gives everything that `from` holds to `to`.
pub(crate) async fn hand_over(tx: &mut Tx, from: &Holder, to: &Holder) -> Result<()> {
    let update = sql("UPDATE holds SET holder = $1, node = $3 WHERE holder = $2");
    update.bind(&to.0).bind(&from.0).bind(to.place(tx)).execute(tx).await
}

/// Those of `freed` that have no holder, and can get none before the transaction ends.
async fn orphans(tx: &mut Tx, freed: &[String]) -> Result<Vec<String>> {
    // Most sandboxes end with one hold, on a template's snapshot. Whoever removes the hold that is
    // locked here must wait, and then sees that this one is gone.
    if let ([item], false) = (freed, tx.is_serial) {
        let other = sql(
            "SELECT 1 FROM holds WHERE item = $1 ORDER BY holder LIMIT 1 FOR KEY SHARE SKIP LOCKED",
        );
        if other.bind(item).exists(&mut *tx).await? {
            return Ok(Vec::new());
        }
    }
    tx.become_serial().await?;
    let orphans: Vec<String> = sql(ORPHANS).bind_list(freed).values(&mut *tx).await?;
    if orphans.is_empty() || !tx.is_shared() {
        return Ok(orphans);
    }
    let lock = sql("SELECT 1 FROM snapshots WHERE id = ANY($1) FOR UPDATE").bind_list(&orphans);
    if !lock.exists(&mut *tx).await? {
        return Ok(orphans);
    }
    sql(ORPHANS).bind_list(&orphans).values(tx).await
}

pub(crate) async fn release_and_commit(mut tx: Tx, holders: Vec<Holder>) -> Result<Garbage> {
    let garbage = release(&mut tx, holders).await?;
    tx.commit().await?;
    Ok(garbage)
}

/// Drops the holds of `holders`, and then those of each item that is left without a holder. For
/// any holder but a sandbox or work, the transaction must be serial from its start.
pub(crate) async fn release(tx: &mut Tx, mut holders: Vec<Holder>) -> Result<Garbage> {
    let mut garbage = Vec::new();
    while !holders.is_empty() {
        let names: Vec<_> = holders.drain(..).map(|Holder(name)| name).collect();
        let delete = sql("DELETE FROM holds WHERE holder = ANY($1) RETURNING item");
        let freed: Vec<String> = delete.bind_list(names).values(&mut *tx).await?;
        if freed.is_empty() {
            break;
        }
        let orphans = orphans(tx, &freed).await?;
        if orphans.is_empty() {
            break;
        }
        for delete in [
            "DELETE FROM results WHERE item = ANY($1)",
            "DELETE FROM snapshots WHERE id = ANY($1)",
            "DELETE FROM tiers WHERE blob = ANY($1)",
        ] {
            sql(delete).bind_list(&orphans).run(&mut *tx).await?;
        }
        if tx.is_shared() {
            let delete = "WITH login AS (DELETE FROM logins WHERE blob = ANY($1))
                          DELETE FROM makers WHERE blob = ANY($1)";
            sql(delete).bind_list(&orphans).run(&mut *tx).await?;
        }
        for item in orphans {
            if let Ok(blob) = item.parse() {
                garbage.push(blob);
                holders.push(Holder::blob(&item));
            } else {
                let roles = [Holder::snapshot, Holder::unsynced, Holder::unstored];
                holders.extend(roles.map(|role| role(&item)));
            }
        }
    }
    Ok(Garbage(garbage))
}
