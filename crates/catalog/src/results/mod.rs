//! Work that need not be done twice. A result is remembered for as long as something holds it.

mod merges;
mod steps;

pub use self::merges::Tier;

use aenv_types::{BlobId, NodeId, SnapshotId};

use crate::database::{Database, On, Result, Tx, indexable, parse, sql};
use crate::holds::{Holder, hold};

/// The layers and snapshots that are remembered under a key for the work that made them.
#[derive(Clone, Debug)]
pub struct Results {
    pub(crate) db: Database,
}

impl Results {
    /// The layer remembered under `key`, which `holder` then holds.
    pub async fn reuse_layer(&self, key: &str, holder: &Holder) -> Result<Option<BlobId>> {
        let mut tx = self.db.begin_serial().await?;
        let Some(item) = lookup(&mut tx, key).await? else { return Ok(None) };
        hold(&mut tx, holder, &[&item]).await?;
        tx.commit().await?;
        parse(&item).map(Some)
    }

    pub async fn remember_layer(&self, key: &str, layer: &BlobId, holder: &Holder) -> Result<()> {
        let mut tx = self.db.begin().await?;
        remember(&mut tx, key, layer.as_str(), holder).await?;
        if let Some(node) = self.db.node() {
            let insert = sql("INSERT INTO makers (blob, node) VALUES ($1, $2)");
            insert.bind(layer).bind(node).run(&mut tx).await?;
        }
        tx.commit().await
    }

    /// Remembers a layer under one more key. `holder` must be holding it already.
    pub async fn alias_layer(&self, key: &str, layer: &BlobId, holder: &Holder) -> Result<()> {
        let mut tx = self.db.begin().await?;
        remember(&mut tx, key, layer.as_str(), holder).await?;
        tx.commit().await
    }

    /// The snapshot that stands in for `original` on the machine that `key` describes.
    pub async fn variant(&self, original: &SnapshotId, key: &str) -> Result<Option<SnapshotId>> {
        let item = lookup(self.db.reader(), &format!("{original} {key}")).await?;
        item.as_deref().map(parse).transpose()
    }

    /// The variant then lives as long as `original`, which the caller must be holding.
    pub async fn remember_variant(
        &self,
        original: &SnapshotId,
        key: &str,
        variant: &SnapshotId,
    ) -> Result<()> {
        let mut tx = self.db.begin().await?;
        let holder = Holder::snapshot(original.as_str());
        remember(&mut tx, &format!("{original} {key}"), variant.as_str(), &holder).await?;
        tx.commit().await
    }

    /// The other node that made a remembered layer, if it is not uploaded.
    pub async fn layer_whereabouts(&self, layer: &BlobId) -> Result<Option<NodeId>> {
        let query = sql("SELECT node FROM makers WHERE blob = $1 AND node <> $2
             AND NOT EXISTS (SELECT 1 FROM uploads WHERE uploads.blob = $1)");
        query.bind(layer).bind(self.db.here()).id(self.db.reader()).await
    }
}

pub(crate) async fn lookup(on: impl Into<On<'_>>, key: &str) -> Result<Option<String>> {
    sql("SELECT item FROM results WHERE key = $1").bind(indexable(key)).value(on).await
}

pub(crate) async fn remember(tx: &mut Tx, key: &str, item: &str, holder: &Holder) -> Result<()> {
    let insert = sql("INSERT INTO results (key, item) VALUES ($1, $2)
         ON CONFLICT (key) DO UPDATE SET item = excluded.item");
    insert.bind(indexable(key)).bind(item).run(&mut *tx).await?;
    hold(tx, holder, &[item]).await
}
