//! Which node of a cluster has what is not yet stored, and what any node needs to read the rest.

use aenv_types::{BlobId, NodeId, SnapshotId};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::database::{Result, decode, encode, parse, sql};
use crate::holds::hold;
use crate::snapshots::read_level;
use crate::{Catalog, Holder, Level};

impl Catalog {
    /// A snapshot's level, and the other node that has it if this one cannot read it yet.
    pub async fn whereabouts(&self, id: &SnapshotId) -> Result<Option<(Level, Option<NodeId>)>> {
        let query = sql("SELECT level, node FROM snapshots WHERE id = $1").bind(id.as_str());
        let Some((level, node)) = query.row::<(String, String)>(self.reader()).await? else {
            return Ok(None);
        };
        let level = read_level(id.as_str(), &level)?;
        let elsewhere = level != Level::Stored && node != self.here();
        Ok(Some((level, elsewhere.then(|| parse(&node)).transpose()?)))
    }

    /// The other node that made a remembered layer, if it is not uploaded.
    pub async fn layer_whereabouts(&self, layer: &BlobId) -> Result<Option<NodeId>> {
        let query = sql("SELECT node FROM makers WHERE blob = $1 AND node <> $2
             AND NOT EXISTS (SELECT 1 FROM uploads WHERE uploads.blob = $1)");
        let query = query.bind(layer.as_str()).bind(self.here());
        query.value::<String>(self.reader()).await?.as_deref().map(parse).transpose()
    }

    /// The nodes that have snapshots which are not stored.
    pub async fn unstored_nodes(&self) -> Result<Vec<NodeId>> {
        let query = sql("SELECT DISTINCT node FROM snapshots WHERE level IN ('written', 'synced')");
        query.values::<String>(self.reader()).await?.iter().map(|node| parse(node)).collect()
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
        let id: Option<String> = query.bind(id.as_str()).value(self.reader()).await?;
        id.as_deref().map(parse).transpose()
    }

    /// The caller must be holding `link`.
    pub async fn set_login(&self, link: &BlobId, login: &impl Serialize) -> Result<()> {
        let set = sql("INSERT INTO logins (blob, record) VALUES ($1, $2)
             ON CONFLICT (blob) DO UPDATE SET record = excluded.record");
        set.bind(link.as_str()).bind(encode(login)).run(self.writer()).await.map(drop)
    }

    /// Those of `blobs` that are uploaded links, with their logins.
    pub async fn logins<T: DeserializeOwned>(&self, blobs: &[BlobId]) -> Result<Vec<(BlobId, T)>> {
        let query = sql("SELECT l.blob, l.record FROM logins l JOIN uploads u ON u.blob = l.blob
             WHERE l.blob = ANY($1)");
        let rows: Vec<(String, String)> = query.bind_list(blobs).rows(self.reader()).await?;
        rows.iter().map(|(blob, record)| Ok((parse(blob)?, decode(blob, record)?))).collect()
    }

    /// As [`Catalog::agree`], and holds `proposal` for good if it is agreed.
    pub async fn agree_on_blob(&self, name: &str, proposal: &BlobId) -> Result<BlobId> {
        let mut tx = self.begin().await?;
        let insert =
            sql("INSERT INTO agreements (name, value) VALUES ($1, $2) ON CONFLICT DO NOTHING");
        if insert.bind(name).bind(proposal.as_str()).run(&mut tx).await? == 1 {
            hold(&mut tx, &Holder::cluster(), &[proposal.as_str()]).await?;
        }
        tx.commit().await?;
        parse(&self.agree(name, proposal.as_str()).await?)
    }

    pub async fn agreed(&self, name: &str) -> Result<Option<String>> {
        sql("SELECT value FROM agreements WHERE name = $1").bind(name).value(self.reader()).await
    }
}
