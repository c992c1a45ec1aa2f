//! The nodes of a cluster. Their leases exist only on PostgreSQL.

mod leases;

use aenv_types::NodeId;
use aenv_types::fleet::{NodeEntry, NodeState};
use aenv_types::peers::Peer;

pub use self::leases::{Enrolment, Renewal};
use crate::database::{Database, Query, Result, damaged, decode, parse, set_aside, sql};

const SELECT: &str = "SELECT id, name, address, state, drained, fenced, given_up, lease / 1000,
    (clock_micros() - renewed_at) / 1000, renewals, report FROM nodes";

type Row = (String, String, String, String, bool, bool, bool, i64, i64, i64, Option<String>);

fn read(row: Row) -> Result<NodeEntry> {
    let (id, name, address, state, drained, fenced, given_up, ..) = row;
    let (.., lease_ms, silent_ms, renewals, report) = row;
    let known = NodeState::ALL.into_iter().find(|known| known.name() == state);
    Ok(NodeEntry {
        state: known.ok_or_else(|| damaged(&id, format!("`{state}` is no state of a node")))?,
        report: report.and_then(|report| set_aside(decode(&id, &report))),
        id: parse(&id)?,
        name,
        address,
        drained,
        fenced,
        given_up,
        lease_ms,
        silent_ms,
        renewals,
    })
}

/// The nodes of a cluster, and their leases.
#[derive(Clone, Debug)]
pub struct Nodes {
    pub(crate) db: Database,
}

impl Nodes {
    pub async fn list(&self) -> Result<Vec<NodeEntry>> {
        let rows = sql(SELECT).rows(self.db.reader()).await?;
        Ok(rows.into_iter().filter_map(|row| set_aside(read(row))).collect())
    }

    /// The nodes that are serving.
    pub async fn live_peers(&self) -> Result<Vec<Peer>> {
        self.peers(sql("SELECT id, address FROM nodes WHERE state IN ('ready', 'leaving')")).await
    }

    async fn peers(&self, query: Query) -> Result<Vec<Peer>> {
        let rows: Vec<(String, String)> = query.rows(self.db.reader()).await?;
        rows.into_iter().map(|(id, address)| Ok(Peer { id: parse(&id)?, address })).collect()
    }

    pub async fn set_drained(&self, id: &NodeId, drained: bool) -> Result<()> {
        let update = sql("UPDATE nodes SET drained = $2 WHERE id = $1").bind(id);
        update.bind(drained).execute(self.db.writer()).await
    }

    /// Takes an operator's word that a node which is not live will never serve again.
    pub async fn give_up(&self, id: &NodeId) -> Result<bool> {
        let update = sql("UPDATE nodes SET state = 'dead', fenced = TRUE, given_up = TRUE
             WHERE id = $1 AND state IN ('dead', 'stopped')");
        Ok(update.bind(id).run(self.db.writer()).await? == 1)
    }

    /// The nodes that are not live, and still own a sandbox or an operation.
    pub async fn dead_owners(&self) -> Result<Vec<NodeId>> {
        let query = sql("SELECT id FROM nodes WHERE state IN ('dead', 'stopped')
             AND (EXISTS (SELECT 1 FROM sandboxes WHERE node = nodes.id)
                 OR EXISTS (SELECT 1 FROM holds WHERE node = nodes.id))");
        query.ids(self.db.reader()).await
    }

    /// Forgets the nodes that have been gone for a day, or given up, and own nothing.
    pub async fn forget(&self) -> Result<()> {
        let delete = sql("DELETE FROM nodes WHERE state IN ('dead', 'stopped')
             AND (given_up OR renewed_at < clock_micros() - 86400000000)
             AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE node = nodes.id)
             AND NOT EXISTS (SELECT 1 FROM holds WHERE node = nodes.id)");
        delete.execute(self.db.writer()).await
    }
}
