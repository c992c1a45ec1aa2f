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
    /// The instance's id, as it was given to [`Nodes::enrol`].
    pub instance: &'a str,
    /// Each renewal has a higher number, so that one which was delayed on its way does nothing.
    pub number: i64,
    pub state: NodeState,
    pub witnesses: Vec<&'a str>,
    /// Whether the last renewal failed, so that the node may have told another that it is cut off.
    pub after_break: bool,
    pub report: Option<Report>,
}

impl Nodes {
    /// Takes the lease from any earlier instance. False if a node of another name is renewing it.
    pub async fn enrol(&self, node: &Enrolment, instance: &str) -> Result<bool> {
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
        let insert = insert.bind(&node.id).bind(&node.name).bind(&node.address);
        Ok(insert.bind(instance).bind(lease).run(self.db.writer()).await? == 1)
    }

    /// Says whether the node is drained, or `None` if this instance has lost the lease.
    pub async fn renew(&self, node: &NodeId, renewal: Renewal<'_>) -> Result<Option<bool>> {
        let renew = sql(
            "UPDATE nodes SET renewals = $3, state = $4, witnesses = $5, report = COALESCE($7, report),
                 steady_since = CASE WHEN $6 OR renewed_at < clock_micros() - lease * 3 / 4
                     THEN clock_micros() ELSE steady_since END,
                 renewed_at = clock_micros()
             WHERE id = $1 AND run = $2 AND renewals < $3 AND state <> 'dead' RETURNING drained",
        );
        let Renewal { instance, number, state, witnesses, after_break, report } = renewal;
        let renew = renew.bind(node).bind(instance).bind(number).bind(state.name());
        let renew =
            renew.bind(witnesses.join(" ")).bind(after_break).bind(report.as_ref().map(encode));
        renew.value(self.db.unsure_writer()).await
    }

    /// Up to `count` ready nodes that follow this one in the ring of ids.
    pub async fn neighbours(&self, node: &NodeId, count: u32) -> Result<Vec<Peer>> {
        let query = sql(
            "(SELECT id, address FROM nodes WHERE id > $1 AND state = 'ready' ORDER BY id LIMIT $2)
             UNION ALL
             (SELECT id, address FROM nodes WHERE id < $1 AND state = 'ready' ORDER BY id LIMIT $2)
             LIMIT $2",
        );
        self.peers(query.bind(node).bind(count)).await
    }

    /// Marks a node as dead. False if it has renewed its lease within twice the lease's length.
    pub async fn declare_dead(&self, node: &NodeId) -> Result<bool> {
        let update = sql(
            "UPDATE nodes SET state = 'dead' WHERE id = $1 AND state NOT IN ('dead', 'stopped')
             AND renewed_at < clock_micros() - 2 * lease",
        );
        Ok(update.bind(node).run(self.db.writer()).await? == 1)
    }

    /// Fences each dead node whose lease must have lapsed, as a witness has since renewed steadily.
    pub async fn fence(&self) -> Result<()> {
        let update =
            sql("UPDATE nodes n SET fenced = TRUE WHERE state = 'dead' AND NOT fenced AND EXISTS (
                 SELECT 1 FROM nodes w WHERE w.id = ANY(string_to_array(n.witnesses, ' '))
                 AND w.renewed_at - GREATEST(w.steady_since, n.renewed_at) > n.lease + w.lease)");
        update.execute(self.db.writer()).await
    }
}
