//! Taking, renewing and losing a lease. The crate `cluster` says why these rules are safe.

use std::time::Duration;

use aenv_types::NodeId;
use aenv_types::fleet::{NodeState, Report};
use aenv_types::peers::Peer;

use super::Nodes;
use crate::database::{Result, encode, sql};

#[derive(Clone, Debug)]
pub struct Enrolment {
    pub id: NodeId,
    pub name: String,
    pub address: String,
    pub lease: Duration,
}

#[derive(Debug)]
pub struct Renewal<'a> {
    /// As given to [`Nodes::enrol`].
    pub run: &'a str,
    /// Higher than any before, so that one which was delayed on its way does nothing.
    pub number: i64,
    pub state: NodeState,
    pub witnesses: Vec<&'a str>,
    /// It has told another node that it was cut off.
    pub after_break: bool,
    pub report: Option<Report>,
}

impl Nodes {
    /// Takes the lease from any earlier run. False if a node of another name is renewing it.
    pub async fn enrol(&self, node: &Enrolment, run: &str) -> Result<bool> {
        let insert = sql(
            "INSERT INTO nodes (id, name, address, state, run, lease, renewals, renewed_at, steady_since, witnesses)
             VALUES ($1, $2, $3, 'starting', $4, $5, 0, clock_micros(), clock_micros(), '')
             ON CONFLICT (id) DO UPDATE SET name = $2, address = $3, state = 'starting', run = $4,
                 lease = $5, renewals = 0, renewed_at = clock_micros(), steady_since = clock_micros(),
                 witnesses = '', fenced = FALSE, given_up = FALSE
             WHERE nodes.name = $2 OR nodes.state IN ('dead', 'stopped')
                 OR nodes.renewed_at < clock_micros() - nodes.lease",
        );
        let lease = i64::try_from(node.lease.as_micros()).unwrap_or(i64::MAX);
        let insert = insert.bind(node.id.as_str()).bind(&node.name).bind(&node.address);
        Ok(insert.bind(run).bind(lease).run(self.db.writer()).await? == 1)
    }

    /// Says whether the node is drained, or `None` if this run has lost the lease.
    pub async fn renew(&self, node: &NodeId, renewal: Renewal<'_>) -> Result<Option<bool>> {
        sql(
            "UPDATE nodes SET renewals = $3, state = $4, witnesses = $5, report = COALESCE($7, report),
                 steady_since = CASE WHEN $6 OR renewed_at < clock_micros() - lease * 3 / 4
                     THEN clock_micros() ELSE steady_since END,
                 renewed_at = clock_micros()
             WHERE id = $1 AND run = $2 AND renewals < $3 AND state <> 'dead' RETURNING drained",
        )
        .bind(node.as_str())
        .bind(renewal.run)
        .bind(renewal.number)
        .bind(renewal.state.name())
        .bind(renewal.witnesses.join(" "))
        .bind(renewal.after_break)
        .bind(renewal.report.as_ref().map(encode))
        .value(self.db.unsure_writer())
        .await
    }

    /// Up to `count` ready nodes that follow this one in the ring of ids.
    pub async fn neighbours(&self, node: &NodeId, count: u32) -> Result<Vec<Peer>> {
        let query = sql(
            "(SELECT id, address FROM nodes WHERE id > $1 AND state = 'ready' ORDER BY id LIMIT $2)
             UNION ALL
             (SELECT id, address FROM nodes WHERE id < $1 AND state = 'ready' ORDER BY id LIMIT $2)
             LIMIT $2",
        );
        self.peers(query.bind(node.as_str()).bind(count)).await
    }

    /// False if it has renewed its lease within twice its length.
    pub async fn declare_dead(&self, node: &NodeId) -> Result<bool> {
        let update = sql(
            "UPDATE nodes SET state = 'dead' WHERE id = $1 AND state NOT IN ('dead', 'stopped')
             AND renewed_at < clock_micros() - 2 * lease",
        );
        Ok(update.bind(node.as_str()).run(self.db.writer()).await? == 1)
    }

    /// Marks the dead nodes that a witness has left without its word for longer than their lease.
    pub async fn fence(&self) -> Result<()> {
        let update =
            sql("UPDATE nodes n SET fenced = TRUE WHERE state = 'dead' AND NOT fenced AND EXISTS (
                 SELECT 1 FROM nodes w WHERE w.id = ANY(string_to_array(n.witnesses, ' '))
                 AND w.renewed_at - GREATEST(w.steady_since, n.renewed_at) > n.lease + w.lease)");
        update.run(self.db.writer()).await.map(drop)
    }
}
