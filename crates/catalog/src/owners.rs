//! Which node owns a sandbox. It changes when the owner gives it away, or is no longer live.

use aenv_types::sandbox::Sandbox;
use aenv_types::{NodeId, SandboxId};

use crate::database::{Database, Result, Tx, decode, parse, set_aside, sql};
use crate::holds::{Holder, hand_over, hold_snapshot, release};
use crate::sandboxes;

/// A sandbox, and its owner unless that is a gateway which is ending it.
type Owned = (Sandbox, Option<NodeId>);

fn read((id, record, node): (String, String, String)) -> Result<Owned> {
    Ok((decode(&id, &record)?, (!node.is_empty()).then(|| parse(&node)).transpose()?))
}

/// Which node owns each sandbox.
#[derive(Clone, Debug)]
pub struct Owners {
    pub(crate) db: Database,
}

impl Owners {
    pub async fn of(&self, id: &SandboxId) -> Result<Option<Owned>> {
        let query = sql("SELECT id, record, node FROM sandboxes WHERE id = $1").bind(id);
        query.row(self.db.reader()).await?.map(read).transpose()
    }

    /// A node's sandboxes, in the order of their ids. `None` gives those that a gateway is ending.
    pub async fn sandboxes_of(
        &self,
        node: Option<&NodeId>,
        after: Option<&SandboxId>,
        limit: u32,
    ) -> Result<Vec<Sandbox>> {
        let query = sql(
            "SELECT id, record FROM sandboxes WHERE node = $1 AND id > $2 ORDER BY id LIMIT $3",
        );
        let query = query.bind(node.map_or("", NodeId::as_str));
        let query = query.bind(after.map_or("", SandboxId::as_str)).bind(limit);
        let rows: Vec<(String, String)> = query.rows(self.db.reader()).await?;
        Ok(rows.iter().filter_map(|(id, record)| set_aside(decode(id, record))).collect())
    }

    /// Gives a sandbox to the node `to`. False unless the sandbox is this node's and has no guest.
    pub async fn give(&self, id: &SandboxId, to: &NodeId) -> Result<bool> {
        let update = sql(
            "UPDATE sandboxes SET node = $3 WHERE id = $1 AND node = $2 AND state IN ('paused', 'asleep')",
        );
        Ok(update.bind(id).bind(self.db.here()).bind(to).run(self.db.writer()).await? == 1)
    }

    /// Makes a sandbox of the node `from` this one's, as `new`. False if that node is live, or the
    /// sandbox is no longer `old`.
    pub async fn take(&self, from: &NodeId, old: &Sandbox, new: &Sandbox) -> Result<bool> {
        let goes_back = new.snapshot != old.snapshot;
        let mut tx =
            if goes_back { self.db.begin_serial().await? } else { self.db.begin().await? };
        if is_live(&mut tx, from).await? {
            return Ok(false);
        }
        // The sandbox's end may have it locked, and be waiting for the serial lock.
        let take = sql("UPDATE sandboxes SET node = $3 WHERE id = (
                 SELECT id FROM sandboxes WHERE id = $1 AND node = $2 FOR UPDATE SKIP LOCKED)
             RETURNING record");
        let take = take.bind(&old.id).bind(from).bind(self.db.here());
        let Some(record) = take.value::<String>(&mut tx).await? else { return Ok(false) };
        if decode::<Sandbox>(old.id.as_str(), &record)? != *old {
            return Ok(false);
        }
        sandboxes::update(&mut tx, new).await?;
        if goes_back {
            let (holder, lost) = (Holder::sandbox(&old.id), Holder::work());
            hand_over(&mut tx, &holder, &lost).await?;
            if !hold_snapshot(&mut tx, &holder, &new.snapshot).await? {
                return Ok(false);
            }
            // Whoever has the blobs finds that nothing holds them.
            let _ = release(&mut tx, vec![lost]).await?;
        }
        tx.commit().await?;
        Ok(true)
    }

    /// Releases the operations of a node, unless it is live.
    pub async fn release_work_of(&self, node: &NodeId) -> Result<()> {
        let work = || sql("SELECT DISTINCT holder FROM holds WHERE node = $1").bind(node);
        if !work().exists(self.db.reader()).await? {
            return Ok(());
        }
        let mut tx = self.db.begin_serial().await?;
        if !is_live(&mut tx, node).await? {
            let holders = work().values(&mut tx).await?;
            let _ = release(&mut tx, holders.into_iter().map(Holder).collect()).await?;
        }
        tx.commit().await
    }
}

/// Whether the node is live. One that is not cannot enrol again before the transaction ends.
async fn is_live(tx: &mut Tx, node: &NodeId) -> Result<bool> {
    let query = sql("SELECT state NOT IN ('dead', 'stopped') FROM nodes WHERE id = $1 FOR SHARE");
    Ok(query.bind(node).value(tx).await?.unwrap_or(false))
}
