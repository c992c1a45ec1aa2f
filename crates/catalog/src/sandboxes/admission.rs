//! Recording a new sandbox.

use aenv_types::sandbox::Sandbox;
use aenv_types::{SandboxId, random_bytes};

use super::{Sandboxes, state_name};
use crate::database::{Query, Result, encode, indexable, parse, sql};
use crate::holds::{Holder, hold_snapshot};
use crate::quotas::counts_until;
use crate::{metadata, volumes};

/// How many rows count a template's starts, so that a cluster's starts do not queue for one.
const STRIPES: u8 = 64;

const INSERT: &str = "INSERT INTO sandboxes (id, state, node, snapshot, template, started_at,
    idempotency_key, record, team, counts_until, cpus, memory_mib, tree)
    SELECT $1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13";

/// The answer to [`Sandboxes::add`].
#[derive(Debug, PartialEq, Eq)]
pub enum Admission {
    Added,
    SnapshotGone,
    /// The volume of this name has been deleted.
    VolumeGone(String),
    /// This sandbox was added under the same idempotency key.
    Repeats(SandboxId),
}

/// The statement that counts a template's start. The arguments are its parameters' numbers.
macro_rules! count_spawn {
    ($template:literal, $stripe:literal, $time:literal) => {
        concat!(
            "INSERT INTO spawns (template, stripe, count, last_at) SELECT id, $",
            $stripe,
            ", 1, $",
            $time,
            " FROM templates WHERE id = $",
            $template,
            " FOR KEY SHARE ON CONFLICT (template, stripe)
            DO UPDATE SET count = spawns.count + 1, last_at = excluded.last_at"
        )
    };
}

/// All the steps of [`Sandboxes::add`] but the last, in the same order.
const BEFORE_INSERT: &str = concat!(
    "WITH counted AS (",
    count_spawn!(5, 14, 6),
    " RETURNING 1),
    held AS (INSERT INTO holds (holder, item) SELECT $15, id FROM snapshots
        WHERE id = $4 AND (SELECT COUNT(*) FROM counted) >= 0 FOR KEY SHARE RETURNING 1),
    labelled AS (INSERT INTO sandbox_metadata (sandbox, key, value)
        SELECT $1, key, value FROM held, unnest($16, $17) AS pairs (key, value)) "
);

impl Sandboxes {
    pub async fn add(&self, sandbox: &Sandbox, key: Option<&str>) -> Result<Admission> {
        let needs_locks = key.is_some() || self.quotas.limits_sandboxes(&sandbox.team);
        if self.db.is_shared() && !needs_locks && sandbox.settings.mounts.is_empty() {
            return self.add_in_one_statement(sandbox).await;
        }
        let mut tx = self.db.begin().await?;
        let key = key.map(|key| indexable(&format!("{} {key}", sandbox.team)));
        if let Some(key) = &key {
            tx.lock(&format!("key {key}")).await?;
            let query = sql("SELECT id FROM sandboxes WHERE idempotency_key = $1").bind(key);
            if let Some(id) = query.value::<String>(&mut tx).await? {
                return Ok(Admission::Repeats(parse(&id)?));
            }
        }
        self.quotas.admit_sandbox(&mut tx, sandbox).await?;
        // The template before its snapshot: the order in which deleting them locks them.
        let count = sql(count_spawn!(1, 2, 3)).bind(&sandbox.template).bind(self.stripe());
        count.bind(sandbox.started_at).run(&mut tx).await?;
        if !hold_snapshot(&mut tx, &Holder::sandbox(&sandbox.id), &sandbox.snapshot).await? {
            return Ok(Admission::SnapshotGone);
        }
        self.bind_row(sql(INSERT), sandbox, key).run(&mut tx).await?;
        for mount in &sandbox.settings.mounts {
            if !volumes::attach(&mut tx, &sandbox.id, &mount.volume).await? {
                return Ok(Admission::VolumeGone(mount.name.clone()));
            }
        }
        let labels = &sandbox.settings.metadata;
        metadata::insert(&mut tx, "sandbox_metadata", sandbox.id.as_str(), labels).await?;
        tx.commit().await?;
        Ok(Admission::Added)
    }

    /// For PostgreSQL, where the round trips of a transaction cost more than its writes.
    async fn add_in_one_statement(&self, sandbox: &Sandbox) -> Result<Admission> {
        let mut query = sql(BEFORE_INSERT);
        query.push(INSERT).push(" FROM held");
        let labels = sandbox.settings.metadata.iter();
        let (keys, values): (Vec<_>, Vec<_>) =
            labels.map(|(key, value)| (indexable(key), indexable(value))).unzip();
        let query = self.bind_row(query, sandbox, None).bind(self.stripe());
        let query = query.bind(Holder::sandbox(&sandbox.id).0).bind_list(&keys).bind_list(&values);
        let is_added = query.run(self.db.writer()).await? == 1;
        Ok(if is_added { Admission::Added } else { Admission::SnapshotGone })
    }

    fn stripe(&self) -> i64 {
        if self.db.is_shared() { (random_bytes::<1>()[0] % STRIPES).into() } else { 0 }
    }

    fn bind_row(&self, query: Query, sandbox: &Sandbox, key: Option<String>) -> Query {
        query
            .bind(&sandbox.id)
            .bind(state_name(&sandbox.state))
            .bind(self.db.here())
            .bind(&sandbox.snapshot)
            .bind(&sandbox.template)
            .bind(sandbox.started_at)
            .bind(key)
            .bind(encode(sandbox))
            .bind(&sandbox.team)
            .bind(counts_until(sandbox))
            .bind(sandbox.machine.cpus)
            .bind(sandbox.machine.memory_mib)
            .bind(sandbox.tree())
    }
}
