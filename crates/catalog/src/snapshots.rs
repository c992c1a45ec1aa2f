//! Snapshots, and how safe each one is.

use std::collections::BTreeMap;

use aenv_types::storage::Level;
use aenv_types::{BlobId, Manifest, NodeId, SandboxId, SnapshotId, Team};

use crate::database::{Database, Result, Tx, damaged, decode, encode, parse, set_aside, sql};
use crate::holds::{Garbage, Holder, hold, release_and_commit};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snapshot {
    pub manifest: Manifest,
    pub level: Level,
    /// In a cluster, the node that wrote it. No other has it until it is stored.
    pub node: Option<NodeId>,
}

/// The manifest and the level of every snapshot.
#[derive(Clone, Debug)]
pub struct Snapshots {
    pub(crate) db: Database,
}

impl Snapshots {
    /// Records a snapshot that is no sandbox's capture, made during the host's boot `boot`.
    pub async fn add(&self, manifest: &Manifest, boot: &str, holder: &Holder) -> Result<()> {
        let mut tx = self.db.begin_serial().await?;
        add(&mut tx, manifest, boot).await?;
        hold(&mut tx, holder, &[manifest.id.as_str()]).await?;
        // The disk of a paused sandbox, taken alone, is still that sandbox's own chain.
        if manifest.parent.is_none() || manifest.memory.is_some() {
            pin(&mut tx, manifest).await?;
        }
        tx.commit().await
    }

    pub async fn get(&self, id: &SnapshotId) -> Result<Option<Snapshot>> {
        let query = sql("SELECT record, level, node FROM snapshots WHERE id = $1");
        let row: Option<(String, String, String)> = query.bind(id).row(self.db.reader()).await?;
        row.map(|(record, level, node)| read(id.as_str(), &record, &level, &node)).transpose()
    }

    pub async fn level(&self, id: &SnapshotId) -> Result<Option<Level>> {
        let query = sql("SELECT level FROM snapshots WHERE id = $1");
        let level: Option<String> = query.bind(id).value(self.db.reader()).await?;
        level.map(|level| read_level(id.as_str(), &level)).transpose()
    }

    /// The level of each sandbox's latest capture. One that does not exist is left out.
    pub async fn sandbox_levels(
        &self,
        team: &Team,
        ids: &[SandboxId],
    ) -> Result<BTreeMap<SandboxId, Level>> {
        let query =
            sql("SELECT x.id, s.level FROM sandboxes x JOIN snapshots s ON s.id = x.snapshot
             WHERE x.id = ANY($1) AND x.team || '' = $2");
        let rows: Vec<(String, String)> =
            query.bind_list(ids).bind(team).rows(self.db.reader()).await?;
        rows.iter().map(|(id, level)| Ok((parse(id)?, read_level(id, level)?))).collect()
    }

    /// Records that the snapshot's blobs are on the disk. That frees the generations before it,
    /// but for the latest that is stored, which is kept until this one is stored too.
    pub async fn mark_synced(&self, id: &SnapshotId) -> Result<Garbage> {
        let mut tx = self.db.begin_serial().await?;
        let update = "UPDATE snapshots SET level = 'synced' WHERE id = $1 AND level = 'written'";
        if sql(update).bind(id).run(&mut tx).await? == 0 {
            return Ok(Garbage::default());
        }
        let keep_stored = sql("WITH RECURSIVE earlier (id, level) AS (
                 SELECT id, level FROM snapshots WHERE id = $1 UNION
                 SELECT s.id, s.level FROM earlier e
                 CROSS JOIN holds h CROSS JOIN snapshots s
                 WHERE h.holder IN ('unsynced:' || e.id, 'unstored:' || e.id)
                 AND s.id = h.item AND e.level <> 'stored')
             INSERT INTO holds (holder, item)
             SELECT 'unstored:' || $1, id FROM earlier WHERE level = 'stored'
             ON CONFLICT DO NOTHING");
        keep_stored.bind(id).run(&mut tx).await?;
        release_and_commit(tx, vec![Holder::unsynced(id.as_str())]).await
    }

    /// Marks as torn what an earlier boot left unsynced, and returns what this boot has yet to sync.
    pub async fn unsynced(&self, boot: &str) -> Result<Vec<SnapshotId>> {
        let tear = "UPDATE snapshots SET level = 'torn' WHERE level = 'written' AND boot <> $1 AND node = $2";
        sql(tear).bind(boot).bind(self.db.here()).run(self.db.writer()).await?;
        let query = sql("SELECT id FROM snapshots WHERE level = 'written' AND node = $1");
        let ids: Vec<String> = query.bind(self.db.here()).values(self.db.reader()).await?;
        Ok(ids.iter().filter_map(|id| set_aside(parse(id))).collect())
    }

    /// A snapshot's level, and the other node that has it if this one cannot read it yet.
    pub async fn whereabouts(&self, id: &SnapshotId) -> Result<Option<(Level, Option<NodeId>)>> {
        let query = sql("SELECT level, node FROM snapshots WHERE id = $1").bind(id);
        let Some((level, node)) = query.row::<(String, String)>(self.db.reader()).await? else {
            return Ok(None);
        };
        let level = read_level(id.as_str(), &level)?;
        let elsewhere = level != Level::Stored && node != self.db.here();
        Ok(Some((level, elsewhere.then(|| parse(&node)).transpose()?)))
    }

    /// The nodes that have snapshots which are not stored.
    pub async fn unstored_nodes(&self) -> Result<Vec<NodeId>> {
        let query = sql("SELECT DISTINCT node FROM snapshots WHERE level IN ('written', 'synced')");
        query.ids(self.db.reader()).await
    }

    /// The snapshot itself if it is stored, or else the latest generation before it that is.
    pub async fn last_stored(&self, id: &SnapshotId) -> Result<Option<SnapshotId>> {
        let query = sql("WITH RECURSIVE earlier (id, level, position) AS (
                 SELECT id, level, rowid FROM snapshots WHERE id = $1 UNION
                 SELECT s.id, s.level, s.rowid FROM earlier e
                 CROSS JOIN holds h CROSS JOIN snapshots s
                 WHERE h.holder IN ('unsynced:' || e.id, 'unstored:' || e.id)
                 AND s.id = h.item AND e.level <> 'stored')
             SELECT id FROM earlier WHERE level = 'stored' ORDER BY position DESC LIMIT 1");
        query.bind(id).id(self.db.reader()).await
    }
}

pub(crate) async fn add(tx: &mut Tx, manifest: &Manifest, boot: &str) -> Result<()> {
    let id = manifest.id.as_str();
    let insert = sql(
        "INSERT INTO snapshots (id, record, level, boot, node) VALUES ($1, $2, 'written', $3, $4)",
    );
    insert.bind(id).bind(encode(manifest)).bind(boot).bind(tx.here()).run(&mut *tx).await?;
    let blobs: Vec<_> = manifest.blobs().map(BlobId::as_str).collect();
    hold(tx, &Holder::snapshot(id), &blobs).await
}

pub(crate) fn read(id: &str, record: &str, level: &str, node: &str) -> Result<Snapshot> {
    let manifest: Manifest = decode(id, record)?;
    if manifest.version > Manifest::VERSION {
        return Err(damaged(id, format!("its format {} is a newer aenv's", manifest.version)));
    }
    Ok(Snapshot { manifest, level: read_level(id, level)?, node: node.parse().ok() })
}

fn read_level(id: &str, level: &str) -> Result<Level> {
    if level == Level::Torn.name() {
        return Ok(Level::Torn);
    }
    level.parse().map_err(|_| damaged(id, format!("`{level}` is not a level")))
}

/// Keeps the layers of `manifest` out of all later merges.
async fn pin(tx: &mut Tx, manifest: &Manifest) -> Result<()> {
    let layers: Vec<_> = manifest.clone().stacks_mut().flat_map(std::mem::take).collect();
    let insert = sql(
        "INSERT INTO tiers (blob) SELECT DISTINCT value FROM each($1) WHERE TRUE ORDER BY value
         ON CONFLICT (blob) DO UPDATE SET tier = NULL WHERE tiers.tier IS NOT NULL",
    );
    insert.bind_list(layers).execute(tx).await
}
